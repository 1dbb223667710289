"""`linear_cross_entropy` in chunks. Torch defines its operators when it first uses them."""

from typing import Any

import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from ...dtypes import widened
from ._prelude import decomposition

_CHUNKED = "torch_nn._linear_cross_entropy_batch_chunked"


@decomposition(f"{_CHUNKED}_no_reduction.default")
def losses(x: Any, matrix: Any, target: Any, bias: Any, weight: Any, ignored: int, *_: Any) -> Any:
    *operands, weight = tree_map_only(torch.Tensor, widened, (x, matrix, bias, weight))
    logits = F.linear(*operands)
    return F.cross_entropy(logits, target, weight, ignore_index=ignored, reduction="none").to(
        x.dtype
    )


@decomposition(f"{_CHUNKED}.default")
def loss_and_gradients(
    given: Any, matrix: Any, target: Any, bias: Any, weight: Any, reduction: str, ignored: int,
    *options: Any,
) -> Any:  # fmt: skip
    """The last three options say which gradients are wanted."""
    x, matrix, bias, weight = tree_map_only(torch.Tensor, widened, (given, matrix, bias, weight))
    logits = F.linear(x, matrix, bias)
    loss = F.cross_entropy(logits, target, weight, ignore_index=ignored, reduction=reduction)
    is_target = (torch.arange(matrix.shape[0], device=x.device) == target[:, None]) & (
        target != ignored
    )[:, None]
    shares = (is_target.to(x.dtype) * (1 if weight is None else weight)).sum(1, True)
    shares = shares / shares.sum() if reduction == "mean" else shares
    slopes = (logits.softmax(1) - is_target.to(x.dtype)) * shares
    gradients = zip((slopes @ matrix, slopes.T @ x, slopes.sum(0)), options[-3:])
    results = loss, *(y if is_wanted else y.new_empty([0] * y.ndim) for y, is_wanted in gradients)
    return tuple(y.to(given.dtype) for y in results)
