"""Which tensors share memory."""

from typing import Any

import torch


def _span(tensor: torch.Tensor) -> range:
    """The addresses from a tensor's first byte to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(
        tensor.data_ptr(),
        tensor.data_ptr() + (last + 1) * tensor.element_size() * (tensor.numel() > 0),
    )


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    first, second = _span(a), _span(b)
    if max(first.start, second.start) >= min(first.stop, second.stop):
        return False
    # Interleaved views, such as two columns of a matrix, share a span but no element.
    start = min(first.start, second.start)
    marks = torch.zeros(max(first.stop, second.stop) - start, dtype=torch.bool, device="cpu")
    marked, probed = (
        marks.as_strided(
            (*x.shape, x.itemsize), (*(s * x.itemsize for s in x.stride()), 1), x.data_ptr() - start
        )
        for x in (a, b)
    )
    marked.fill_(True)
    return bool(probed.any())


def unaliased(results: list[Any], arguments: list[Any]) -> list[Any]:
    """`main` may hand back an argument, or one tensor twice. Each result gets memory of its own."""
    taken = {x.data_ptr() for x in arguments if isinstance(x, torch.Tensor)}
    for position, result in enumerate(results):
        if isinstance(result, torch.Tensor):
            if result.data_ptr() in taken:
                results[position] = result.detach().clone()
            taken.add(result.data_ptr())
    return results
