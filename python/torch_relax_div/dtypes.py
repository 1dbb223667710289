"""Names and classes of the dtypes that can be translated."""

from functools import cache

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
COMPLEX = (torch.complex64, torch.complex128)
SUPPORTED = (torch.bool, *INTEGERS, *FLOATS)
# These are only stored, moved and cast. Inside a program they are the integers of their width.
UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
CARRIERS = dict(zip(UNSIGNED, INTEGERS[2:])) | dict.fromkeys(FLOAT8, torch.int8)


def carrier(dtype: torch.dtype) -> torch.dtype:
    """What holds a tensor of that dtype, or each part of a complex one."""
    return CARRIERS.get(dtype) or dtype.to_real()


def tvm_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


_BY_NAME = {tvm_name(dtype): dtype for dtype in (*SUPPORTED, *CARRIERS)}


def torch_dtype(name: object) -> torch.dtype:
    """The torch dtype for a TVM dtype or its name."""
    return _BY_NAME[str(name)]


def computation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that torch does the arithmetic of `dtype` in."""
    return torch.float32 if dtype in HALVES else dtype


def widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(computation_dtype(x.dtype))


@cache
def rounds_once(dtype: torch.dtype) -> bool:
    """Whether torch casts a float64 straight to a 16-bit dtype. Older ones go through float32."""
    above_tie = 1 + torch.finfo(dtype).eps / 2 + 2**-30
    return torch.tensor(above_tie, dtype=torch.float64, device="cpu").to(dtype).item() > 1


def wrap_scalar(value: bool | int | float, dtype: torch.dtype) -> bool | int | float:
    """A Python operand as torch's binary operators see it: rounded or wrapped, never refused."""
    exact = torch.float64 if isinstance(value, float) else torch.int64
    if isinstance(value, int) and value >= 2**63:
        exact = torch.uint64
    return torch.tensor(value, dtype=exact, device="cpu").to(dtype).item()
