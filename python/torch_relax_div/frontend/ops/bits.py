"""Views of another dtype, and the dtypes that are only stored: float8 and the wide unsigned ones.

Such a tensor is held as integers of its width. It moves as those, and is cast to compute.
"""

import math
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from tvm import tirx

from ...dtypes import CARRIERS, FLOAT8, UNSIGNED, tvm_name
from ..capture.program import schema_arguments
from ..registry import STORED_DECOMPOSITIONS, stored_decomposition
from ._prelude import (
    Tensor,
    Translator,
    Unsupported,
    aten,
    converter,
    decomposition,
    dtype_of,
    prims,
)
from .complex.structure import MOVING, POSITIONS, VALUES, copy, overloads_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@converter(aten.view.dtype, prims.view_of_dtype.default)
def view_as_dtype(t: Translator, x: Tensor, dtype: torch.dtype) -> Tensor:
    dtype = CARRIERS.get(dtype, dtype)
    if dtype is dtype_of(x):
        return x
    if dtype.itemsize != dtype_of(x).itemsize or {torch.bool, torch.bfloat16} & {
        dtype,
        dtype_of(x),
    }:
        raise Unsupported(f"viewing {dtype_of(x)} as {dtype} is not translated")
    return t.pointwise("reinterpret", lambda v: tirx.reinterpret(tvm_name(dtype), v), x)


@decomposition(aten.view.dtype, prims.view_of_dtype.default)
def view_by_shifts(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The least significant part comes first."""
    if x.is_complex():
        return torch.view_as_real(x).flatten(-2).view(dtype)
    if dtype.is_complex:
        return torch.view_as_complex(x.view(dtype.to_real()).unflatten(-1, (-1, 2)))
    own, wanted = _INTEGERS[x.itemsize], _INTEGERS[dtype.itemsize]
    if x.dtype is torch.bfloat16:
        bits = (x.float().view(torch.int32) >> 16).to(own)
    else:
        bits = x.to(own) if x.dtype is torch.bool else x.view(own)
    narrow, wide = sorted((8 * x.itemsize, 8 * dtype.itemsize))
    shifts = torch.arange(0, wide, narrow, device=x.device)
    if dtype.itemsize < x.itemsize:
        bits = (bits.long()[..., None] >> shifts).flatten(-2).to(wanted)
    elif dtype.itemsize > x.itemsize:
        parts = bits.long().unflatten(-1, (-1, wide // narrow)) & (1 << narrow) - 1
        bits = (parts << shifts).sum(-1).to(wanted)
    if dtype is torch.bfloat16:
        return (bits.int() << 16).view(torch.float32).to(dtype)
    return bits.bool() if dtype is torch.bool else bits.view(dtype)


@decomposition(aten.nextafter.default)
def next_of_16_bits(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    x, y = (value.to(torch.result_type(x, y)) for value in (x, y))
    bits = x.view(torch.int16).int() + torch.where((x < y) == (x > 0), 1, -1)
    moved = torch.where(x == 0, torch.where(y < 0, -32767, 1), bits).short().view(x.dtype)
    return torch.where(x.isnan() | y.isnan(), math.nan, torch.where(x == y, y, moved))


@decomposition(aten.hash_tensor.default)
def xor_of_all(x: torch.Tensor, dim: Any = (), *, keepdim: bool = False, mode: int = 0) -> Any:
    bits = x.double().view(torch.int64) if x.is_floating_point() else x.long()
    places, axes = (
        torch.arange(64, device=x.device),
        [n % max(x.ndim, 1) for n in dim] or range(x.ndim),
    )
    each = bits[..., None] >> places & 1
    return (
        ((each.sum(list(axes), keepdim) & 1 if x.ndim else each) << places)
        .sum(-1)
        .view(torch.uint64)
    )


def _format(dtype: torch.dtype) -> tuple[int, float, int]:
    """The digits after the point, the smallest normal number, and the code of the largest."""
    info = torch.finfo(dtype)
    digits = 2 if "m2" in str(dtype) else 3
    return digits, info.tiny, {torch.float8_e5m2: 0x7B, torch.float8_e4m3fn: 0x7E}.get(dtype, 0x7F)


def _from_float8(x: torch.Tensor) -> torch.Tensor:
    (digits, tiny, largest), bits = _format(x.dtype), x.view(torch.int8).int()
    code, bias = bits & 0x7F, int(math.log2(tiny)) + 126
    normal = ((code << 23 - digits) + (bias << 23)).view(torch.float32)
    size = torch.where(code >> digits == 0, code.float() * (tiny / 2**digits), normal)
    size = size.masked_fill((code > largest) | ((bits == -128) & (largest == 0x7F)), math.nan)
    size = size.masked_fill(code == 0x7C, math.inf) if x.dtype is torch.float8_e5m2 else size
    return torch.where(bits < 0, -size, size)


def _to_float8(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    digits, tiny, largest = _format(dtype)
    bits, dropped = x.abs().view(torch.int32).long(), 23 - digits
    rounded = (bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1)) >> dropped
    small = (x.abs().clamp(max=tiny).nan_to_num(0) * (2**digits / tiny)).round().long()
    code = torch.where(x.abs() < tiny, small, rounded - (int(math.log2(tiny)) + 126 << digits))
    code = torch.where(code > largest, _code_of(math.inf, dtype), code)
    code = torch.where(x.isnan(), _code_of(math.nan, dtype), code)
    is_negative = x.signbit() & ((code != 0) | (largest != 0x7F))
    return (code | is_negative.long() << 7).to(torch.int8).view(dtype)


def _code_of(value: Any, dtype: torch.dtype) -> int:
    """Versions of torch differ in whether an overflow saturates."""
    with _disable_current_modes():
        return int(torch.tensor(value, device="cpu").to(dtype).view(CARRIERS[dtype]))


@stored_decomposition(aten._to_copy.default, prims.convert_element_type.default)
def cast(x: torch.Tensor, dtype: torch.dtype | None = None, **_storage: Any) -> torch.Tensor:
    if dtype in (None, x.dtype):
        return x.clone()
    if x.dtype in FLOAT8:
        return _from_float8(x).to(dtype)
    if x.dtype is torch.uint64 and (dtype.is_floating_point or dtype.is_complex):
        bits, wide = (
            x.view(torch.int64),
            torch.promote_types(torch.float32 if dtype in FLOAT8 else dtype, torch.float32),
        )
        halved = (bits >> 1) & (2**63 - 1) | bits & 1  # The last bit keeps a tie from being one.
        return torch.where(bits < 0, halved.to(wide) * 2, bits.to(wide)).to(dtype)
    if x.dtype in UNSIGNED:
        bits = x.view(CARRIERS[x.dtype]).long()
        return (bits if x.itemsize == 8 else bits & (1 << 8 * x.itemsize) - 1).to(dtype)
    if dtype in FLOAT8:
        return _to_float8(x.float(), dtype)
    if dtype is torch.uint64 and x.is_floating_point():
        x = torch.where(x >= 2.0**63, x.double() - 2.0**64, x.double())
    return x.long().to(CARRIERS[dtype]).view(dtype)


stored_decomposition(aten.copy.default)(copy)


def _on_integers(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """For an operator that only moves elements, or whose bits do not depend on the sign."""
    first, *_ = pytree.tree_leaves(operator(*args, **kwargs))
    given = schema_arguments(operator, args, kwargs)
    if given.get("accumulate") or given.get("reduce"):
        raise NotImplementedError(f"{first.dtype} is scattered only by replacing")
    dtype = torch.result_type(*args[:2]) if first.dtype is torch.bool else first.dtype
    if dtype not in CARRIERS or (
        dtype in FLOAT8 and torch.Tag.pointwise in operator.tags and operator not in _MOVING
    ):
        wide = torch.float32 if dtype in FLOAT8 else dtype
        operands = pytree.tree_map_only(
            torch.Tensor, lambda x: x.to(wide) if x.dtype in CARRIERS else x, args
        )
        return operator(*operands, **kwargs).to(first.dtype)

    def held(name: str, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x if name in POSITIONS else x.to(dtype).view(CARRIERS[dtype])
        if isinstance(x, torch.dtype):
            return CARRIERS[dtype]
        return _code_of(x, dtype) if name in VALUES and x is not None else x

    own = {name: pytree.tree_map(partial(held, name), x) for name, x in given.items()}
    results = operator(*list(own.values())[: len(args)], **{name: own[name] for name in kwargs})
    return (
        results if first.dtype is torch.bool else pytree.tree_map(lambda x: x.view(dtype), results)
    )


_MOVING = set(
    overloads_of(f"{MOVING} view _unsafe_view empty empty_like zeros zeros_like new_zeros")
)
_ARITHMETIC = "add sub mul eq ne bitwise_and bitwise_or bitwise_xor"
for _operator in (*_MOVING, *overloads_of(_ARITHMETIC)):
    STORED_DECOMPOSITIONS[_operator] = partial(_on_integers, _operator)
