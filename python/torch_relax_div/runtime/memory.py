"""Which tensors share memory."""

from types import SimpleNamespace
from typing import Any

import numpy as np


def _addresses(x: Any) -> np.ndarray:
    """An array that lies where `x` does. It must not be read: the memory may be a GPU's."""
    if isinstance(x, np.ndarray):
        return x
    interface = {
        "version": 3,
        "data": (x.data_ptr() or 1, True),  # An empty tensor has no address.
        "typestr": f"|V{x.itemsize}",
        "shape": tuple(x.shape),
        "strides": tuple(stride * x.itemsize for stride in x.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlap(a: Any, b: Any) -> bool:
    """Interleaved views, such as two columns of a matrix, do not."""
    return np.shares_memory(_addresses(a), _addresses(b))


def repeats_elements(x: Any) -> bool:
    """Whether two of its elements are one in memory, as in an expanded view or in windows."""
    array = _addresses(x)
    return any(
        np.shares_memory(array[(0,) * axis + (slice(1),)], array[(0,) * axis + (slice(1, None),)])
        for axis in range(array.ndim if array.size else 0)
    )


def unaliased(framework: Any, results: list[Any], arguments: list[Any]) -> list[Any]:
    """`main` may hand back an argument, or one tensor twice. Each result gets memory of its own."""
    taken = {framework.address(x) for x in arguments if isinstance(x, framework.Tensor)}
    for position, result in enumerate(results):
        if isinstance(result, framework.Tensor):
            if (start := framework.address(result)) in taken:
                results[position] = framework.copied(result)
            taken.add(start)
    return results
