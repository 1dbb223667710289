"""An operator that nothing translates."""

import torch


@torch.library.custom_op("trd_tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x + 1


mystery.register_fake(torch.empty_like)
