"""Makes complex tensors and takes them apart, and moves or adds up both parts alike."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ...capture.program import schema_arguments
from ...pairs import Pair, joined, split
from ...registry import complex_converter, complex_decomposition
from .._prelude import R, Tensor, Translator, aten, decomposition, prims

# The names of arguments that say where, and of those that may be a number to store.
POSITIONS = {"index", "indices", "condition", "pred", "mask", "repeats"}
VALUES = {"value", "fill_value", "s", "self", "other", "a", "b"}

complex_converter(prims.real.default, aten.real.default)(lambda _, z: z.real)
complex_converter(prims.imag.default, aten.imag.default)(lambda _, z: z.imag)
complex_converter(aten.view_as_real.default, aten.view_as_real_copy.default)(joined)
complex_converter(aten.view_as_complex.default, aten.view_as_complex_copy.default)(split)
complex_converter(aten.resolve_conj.default, aten.resolve_neg.default)(lambda _, z: z)
decomposition(aten._neg_view.default)(torch.neg)


@complex_converter(aten.complex.default)
def from_reals(t: Translator, *parts: Tensor) -> Pair:
    return Pair(*(t.broadcast_to(x, t.result_shape()) for x in parts))


@complex_converter(aten._conj.default, aten._conj_physical.default, aten.conj_physical.default)
@complex_converter(prims.conj.default, prims.conj_physical.default)
def conjugate(t: Translator, z: Pair) -> Pair:
    return Pair(z.real, t.emit(R.negative(z.imag)))


def parts(z: Any, dtype: torch.dtype | None = None) -> tuple[Any, Any]:
    """Of a tensor or a number, real or complex. Tensors take the precision of `dtype`."""
    if not isinstance(z, torch.Tensor):
        return (z.real, z.imag) if isinstance(z, complex) else (z, 0)
    real, imag = (prims.real(z), prims.imag(z)) if z.is_complex() else (z, torch.zeros_like(z))
    return (real, imag) if dtype is None else (real.to(dtype.to_real()), imag.to(dtype.to_real()))


@complex_decomposition(aten._to_copy.default, prims.convert_element_type.default)
def cast(z: torch.Tensor, dtype: torch.dtype | None = None, **_storage: Any) -> torch.Tensor:
    dtype, (real, imag) = dtype or z.dtype, parts(z)
    if dtype is torch.bool:
        return (real != 0) | (imag != 0)
    return torch.complex(*parts(z, dtype)) if dtype.is_complex else real.to(dtype)


@complex_decomposition(aten.copy.default)
def copy(target: torch.Tensor, source: torch.Tensor, _non_blocking: bool = False) -> torch.Tensor:
    return source.to(target.dtype).expand(target.shape)


def _scattered_products(z: torch.Tensor, dim: int, index: torch.Tensor, given: Any) -> torch.Tensor:
    wide = z.to(torch.complex128)
    factors = given.to(wide.dtype) if torch.is_tensor(given) else wide.new_full(index.shape, given)
    lengths = wide.abs().scatter_reduce(dim, index, factors.abs(), "prod")
    products = torch.polar(lengths, wide.angle().scatter_add(dim, index, factors.angle()))
    return torch.where(torch.zeros_like(z.real).scatter(dim, index, 1) > 0, products.to(z.dtype), z)


def _on_each_part(operator: Any, *args: Any, **kwargs: Any) -> Any:
    first, *_ = pytree.tree_leaves(operator(*args, **kwargs))
    given = schema_arguments(operator, args, kwargs)
    if given.get("reduce") == "multiply":
        return _scattered_products(*args)

    def part(number: int, name: str, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return value.to_real()
        is_data = name in VALUES or (torch.is_tensor(value) and name not in POSITIONS)
        return parts(value, first.dtype)[number] if is_data and value is not None else value

    def call(number: int) -> Any:
        own = {name: pytree.tree_map(partial(part, number, name), x) for name, x in given.items()}
        return operator(*list(own.values())[: len(args)], **{name: own[name] for name in kwargs})

    if not first.is_complex():
        return call(0)
    return pytree.tree_map(torch.complex, call(0), call(1))


def _with_real_values(operator: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """It makes a tensor, and reads no values of those that it is given."""
    dtype = operator(*args, **kwargs).dtype
    reals = pytree.tree_map_only(torch.Tensor, lambda z: parts(z)[0], args)
    return operator(*reals, **kwargs | {"dtype": dtype.to_real()}).to(dtype)


def overloads_of(names: str) -> Iterator[Any]:
    for packet in (getattr(x, name, None) for x in (aten, prims) for name in names.split()):
        for operator in (getattr(packet, x) for x in (packet.overloads() if packet else ())):
            if not operator._schema.is_mutable:
                yield operator


MOVING = """
    alias broadcast_in_dim cat clone collapse_view constant_pad_nd detach diagonal diagonal_scatter
    expand fill flip full full_like gather index index_copy index_fill index_put index_select
    lift_fresh_copy masked_fill masked_scatter masked_select new_full permute put reflection_pad1d
    reflection_pad2d reflection_pad3d repeat replication_pad1d replication_pad2d replication_pad3d
    reshape rev roll scalar_tensor scatter select select_scatter slice slice_scatter split split_dim
    split_with_sizes squeeze t take transpose tril triu unbind unfold unsqueeze view_of where
    _unsafe_index _unsafe_index_put
"""
_ADDING = "cumsum diag_embed mean neg scatter_add sum trace"
_REAL_VALUES = """
    empty empty_like empty_permuted empty_strided eye new_empty new_empty_strided new_ones new_zeros
    ones ones_like zeros zeros_like
"""
for _names, _rule in ((MOVING + _ADDING, _on_each_part), (_REAL_VALUES, _with_real_values)):
    for _operator in overloads_of(_names):
        complex_decomposition(_operator)(partial(_rule, _operator))


@complex_decomposition(aten.view.default, aten._unsafe_view.default)
def view(z: torch.Tensor, shape: list[Any]) -> torch.Tensor:
    """The parts may have other strides than the whole."""
    return torch.complex(*(x.reshape(shape) for x in parts(z)))


@complex_decomposition(aten.index_add.default)
def index_add(z: Any, dim: int, index: Any, source: Any, alpha: Any = 1) -> torch.Tensor:
    return _on_each_part(
        aten.index_add.default, z, dim, index, source if alpha == 1 else source * alpha
    )


@complex_decomposition(aten.nonzero.default)
def nonzero(z: torch.Tensor) -> torch.Tensor:
    return z.bool().nonzero()


def _of_truth(operator: Any, z: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return operator(z.bool(), *args, **kwargs)


for _operator in (aten.any.default, aten.any.dim, aten.any.dims, aten.nonzero_static.default):
    complex_decomposition(_operator)(partial(_of_truth, _operator))
