"""Where a program that samples gets its seeds: from torch's generator, or else from NumPy's."""

import sys

import numpy as np

_BOUND = 2**63 - 1


def draw_seed() -> int:
    if torch := sys.modules.get("torch"):
        return int(torch.randint(_BOUND, (), device="cpu"))
    return int(np.random.randint(_BOUND, dtype=np.int64))
