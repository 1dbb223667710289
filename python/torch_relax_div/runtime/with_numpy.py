"""What a compiled module needs of its caller's tensors, for NumPy. `with_torch` has the same."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .stored import ALIGNMENT, Stored, is_beyond_numpy, zeroed
from .stored import address as address

Tensor = np.ndarray
device = str


def prepare_thread() -> None:
    """The runtime has threads of its own."""


def leaves_by_path(name: str, value: Any) -> dict[str, Any]:
    """The paths are those of torch's pytrees."""
    children: Iterable[tuple[str, Any]]
    if isinstance(value, Mapping):
        children = ((f"[{key!r}]", x) for key, x in value.items())
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        children = ((f".{key}", x) for key, x in zip(value._fields, value))
    elif isinstance(value, tuple | list):
        children = ((f"[{n}]", x) for n, x in enumerate(value))
    elif hasattr(value, "__dataclass_fields__"):
        children = ((f".{key}", x) for key, x in vars(value).items() if x is not None)
    else:
        return {name: value}
    return {
        path: x for key, child in children for path, x in leaves_by_path(name + key, child).items()
    }


def as_given(path: str, value: Any) -> Any:
    """An array in the caller's own memory."""
    if isinstance(value, np.ndarray):
        return value
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"{path}: expected a tensor, got {type(value).__name__}")
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{path}: NumPy cannot read it: {error}") from None


def as_tensor(x: np.ndarray) -> np.ndarray:
    is_plain = x.dtype.isnative and all(s >= 0 and s % x.itemsize == 0 for s in x.strides)
    return x if is_plain else np.array(x, x.dtype.newbyteorder("="), order="C")


def dtype_name(x: np.ndarray) -> str:
    return x.dtype.name


def device_of(_x: np.ndarray) -> str:
    return "cpu"


def layout_of(x: np.ndarray) -> tuple[tuple[int, ...], int, int]:
    """In elements: its strides, its offset in its memory, and the size of that."""
    strides = tuple(step // x.itemsize for step in x.strides)
    return strides, 0, 1 + sum(step * (n - 1) for step, n in zip(strides, x.shape))


def restrided(x: np.ndarray, strides: Sequence[int], _offset: int) -> np.ndarray:
    return np.lib.stride_tricks.as_strided(x, strides=[step * x.itemsize for step in strides])


def copied(x: np.ndarray) -> np.ndarray:
    copy: np.ndarray = np.ndarray(x.shape, x.dtype, zeroed(x.nbytes))
    np.copyto(copy, x)
    return copy


def is_passable(x: np.ndarray, alignment: int = ALIGNMENT) -> bool:
    return x.flags.c_contiguous and address(x) % alignment == 0


def as_reals(x: np.ndarray) -> np.ndarray:
    return x[..., None].view(x.real.dtype) if x.dtype.kind == "c" else x


def as_complex(x: np.ndarray) -> np.ndarray:
    return x.view(f"c{2 * x.itemsize}")[..., 0]


def from_bytes(data: Any, dtype: str, shape: Sequence[int]) -> np.ndarray:
    if is_beyond_numpy(dtype):
        import ml_dtypes  # noqa: F401  It gives NumPy that dtype.
    return np.ndarray(shape, dtype, data)


def from_stored(x: Stored, _device: str) -> np.ndarray:
    return from_bytes(x.data, x.dtype, x.shape)


def from_numpy(x: np.ndarray, _device: str) -> np.ndarray:
    return x


def to_floats(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32, copy=False)


def write(target: np.ndarray, value: np.ndarray) -> None:
    np.copyto(target, value)


def mark_written(_given: list[Any]) -> None:
    """Arrays have no versions."""
