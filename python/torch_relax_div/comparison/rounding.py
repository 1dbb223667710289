"""Runs a program in eager as if its kernels rounded differently.

An operator's own distance from float64 says how much each element of its result may move. At one
input that distance can be zero by luck, so each round measures it again at an input nearby.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type

from ..dtypes import FLOATS
from ..frontend.capture.program import schema_arguments
from ..frontend.pairs import is_complex

ROUNDS = 22
EXTREME_ROUNDS = {
    18: math.nan,
    19: math.inf,
    20: -math.inf,
    21: 0.0,
}  # What an overflow gives in each.
_NEARBY = 2.0**-5  # An input shrinks by up to this share, which changes even a bfloat16.
# By bits. Kernels differ in their order of summing, and in the last places of `exp`. Only the sums
# of float64 have no wider type to be added up in.
_AMPLITUDES = {16: 1, 32: 12, 64: 1024}

_RANDOM = {
    "rand",
    "randn",
    "randint",
    "rand_like",
    "randn_like",
    "normal",
    "uniform",
    "bernoulli",
    "multinomial",
    "randperm",
    "exponential",
    "native_dropout",
}
# These weigh pixels by positions that are rounded, and that no input nearby would change.
_BLENDS = {
    *(f"upsample_{x}" for x in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    *(f"_upsample_{x}2d_aa" for x in ("bilinear", "bicubic", "lanczos")),
    *("grid_sampler_2d", "grid_sampler_3d"),
}
_SUMS = {"sum", "nansum", "mean"}
_SUMS_OF_SQUARES = {
    *("norm", "linalg_vector_norm", "renorm", "_weight_norm_interface", "_fused_rms_norm"),
    *("native_layer_norm", "native_group_norm", "native_batch_norm", "_native_batch_norm_legit"),
    "_native_batch_norm_legit_no_training",
}
# Whether a kernel starts from zero or from its first term decides the sign of a zero result.
_PRODUCTS = {
    *("mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv", "convolution"),
    *("_fft_r2c", "_fft_c2c", "_fft_c2r"),
}
# IEEE arithmetic and torch's conversions have one right answer.
_MODULI = {"fmod", "remainder"}
_COMPOUND = {"mul", "div", "reciprocal"}  # On complex numbers they take several steps.
_EXACT = {
    *("add", "sub", "rsub", "mul", "div", "floor_divide", "reciprocal", *_MODULI),
    *("_to_copy", "copy", "clone", "fill", "full", "full_like", "scalar_tensor", "masked_fill"),
    *("new_full", "ones", "ones_like", "new_ones", "eye", "nan_to_num"),
}


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in FLOATS


def _recast(tree: Any, choose: Callable[[torch.dtype], torch.dtype]) -> Any:
    """Copies of the tensors, with another dtype for each float and for each name of one."""

    def recast(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(recast(value.dtype), copy=True)
        if isinstance(value, torch.dtype) and value.is_complex:
            return choose(value.to_real()).to_complex()
        is_float = isinstance(value, torch.dtype) and value in FLOATS
        return choose(value) if is_float else value

    return pytree.tree_map(recast, tree)


def _results(operator: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
    """What a call returns, and every tensor that it gives a value to."""
    returned = operator(*args, **kwargs)
    written = pytree.tree_leaves(returned)
    if operator is torch.ops.aten.native_batch_norm.default and args[5]:
        written += args[3:5]  # The running statistics, of which its schema says nothing.
    return returned, written


def _largest(x: torch.Tensor) -> float:
    """16-bit floats are added up in float32."""
    return torch.finfo(torch.promote_types(x.dtype, torch.float32)).max


def _magnitudes(x: Any, power: float) -> Any:
    if not _is_float(x):
        return x
    finite = x.nan_to_num(0, 0, 0).abs()
    return finite.masked_fill(finite.double() > _largest(x) ** power, math.inf)


def _leaves_range(product: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Whether some order of multiplying overflows, or underflows before a large factor."""
    sizes, limits = x.abs().nan_to_num(1, math.inf).masked_fill(x == 0, 1), torch.finfo(x.dtype)
    large, finite, small = (
        product(factors, *args, **kwargs)
        for factors in (
            sizes.clamp(min=1),
            sizes.nan_to_num(posinf=1).clamp(min=1),
            sizes.clamp(max=1),
        )
    )
    return finite.isinf() | ((small < limits.tiny) & (large > 4))


def _terms_error(operator: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """In units of the last place: the size of the terms that are rounded on the way to a result."""
    if operator.overloadpacket.__name__.startswith("_fft_"):  # Every term reaches every result.
        sizes = operator(*args, **kwargs).abs().double().nan_to_num(0, 0)
        peaks = sizes.amax(args[1], True)  # Their root mean square, which must not overflow.
        return ((sizes / peaks).square().mean(args[1], True).sqrt() * peaks).nan_to_num(0)
    if operator.overloadpacket.__name__ == "gelu" and args[0].dtype is torch.float64:
        return (-args[0]).clamp(min=0).nan_to_num(0, 0)  # In float32, its `1 + tanh` is just 0.
    if operator.overloadpacket.__name__ not in _BLENDS:
        return 0
    image, *options = args  # Its pixels, and more so where their positions are large.
    blended = operator(image.nan_to_num(0, 0, 0).abs(), *options, **kwargs)
    return blended.double().abs().nan_to_num(0, 0) * (1 + max(image.shape[2:]) / 8)


def _on_scalar_path(operator: Any, *operands: Any) -> torch.Tensor:
    """Strided operands of more than one element keep eager off its vector path."""
    dtype = torch.result_type(*operands)
    strided = [
        torch.stack([x.to(dtype)] * 4, -1)[..., ::2] if torch.is_tensor(x) else x for x in operands
    ]
    return operator(*strided)[..., 0]


class OtherRounding(TorchDispatchMode):
    """Round 0 is eager. Round 1 computes each operator in float64, and rounds once.

    The others add errors. Round 0 fills in `masks`, by which all rounds then select elements, so
    that their results have the same shapes.
    """

    supports_higher_order_operators = True

    def __init__(self, number: int, masks: list[torch.Tensor]):
        super().__init__()
        self._number, self._masks, self._replayed = number, masks, iter(masks)
        self._random = torch.Generator().manual_seed(number)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Eager's `torch.cond` compiles its branches.

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented  # The subclass calls operators on its plain tensors.
        if isinstance(operator, torch._ops.HigherOrderOperator):
            wrapped = (partial(self._inside, x) if callable(x) else x for x in args)
            returned = operator(*wrapped, **kwargs)
            if operator.name() == "flex_attention" and self._number > 1:  # Its sums are not seen.
                places = returned[0].double().abs().nan_to_num(0, 0).amax(-1, True)
                self._move(returned[0], returned[0], returned[0].double(), places)
            return returned
        name = operator.overloadpacket.__name__
        if name.removesuffix("_") in _RANDOM:
            raise ValueError(f"the program calls {name}, so it has no one right result")
        if torch.Tag.dynamic_output_shape in operator.tags:
            args = (args[0] != 0,) if name == "nonzero" else args
            args = pytree.tree_map_only(torch.Tensor, self._as_in_eager, args)
        if self._number == 0:
            return operator(*args, **kwargs)
        if name.removesuffix("_") in _MODULI and self._number % 2:  # The vector path overflows.
            exact = _on_scalar_path(getattr(torch, name.removesuffix("_")), *args)
            return operator(*args, **kwargs).copy_(exact)
        is_scaled = schema_arguments(operator, args, kwargs).get("alpha", 1) != 1
        is_scaled |= name.removesuffix("_") in _COMPOUND and any(map(is_complex, args))
        if (name.removesuffix("_") in _EXACT and not is_scaled) or operator.is_view:
            return operator(*args, **kwargs)
        if torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if self._number in EXTREME_ROUNDS and torch.Tag.pointwise not in operator.tags:
            result = self._overflowing(operator, args, kwargs)
            if name in _PRODUCTS and (_is_float(result) or result.is_complex()):
                reals = torch.view_as_real(result) if result.is_complex() else result
                turns = torch.arange(reals.numel(), device=reals.device).view(reals.shape)
                signs = (-1) ** (turns * (self._number // 2) + self._number)  # Alike, or by turns.
                reals.copy_(torch.where(reals == 0, signs * 0.0, reals))
            return result
        measured = self._measure(operator, args, kwargs)
        returned, written = _results(operator, args, kwargs)
        for result, pair in zip(written, chain(measured, repeat(None))):
            if isinstance(result, torch.Tensor) and result.is_complex():
                self._move_complex(result, pair, _terms_error(operator, args, kwargs))
            elif _is_float(result):
                if pair is None or (pair[1].dtype, pair[1].shape) != (torch.float64, result.shape):
                    pair = result, result.double() * (1 + 2.0**-52)  # Only the last place moves.
                self._move(result, *pair, _terms_error(operator, args, kwargs))
        return returned

    def _as_in_eager(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype is torch.bool and self._number == 0:
            self._masks.append(x.clone())
        return next(self._replayed, x) if x.dtype is torch.bool else x

    def _inside(self, function: Callable[..., Any], *args: Any) -> Any:
        with self:
            return function(*args)

    def _overflowing(self, operator: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Where the magnitudes of a sum's terms overflow, its order decides what comes out."""
        if operator.overloadpacket is torch.ops.aten.prod and _is_float(args[0]):
            is_open = _leaves_range(operator, *args, **kwargs)
            return operator(*args, **kwargs).masked_fill_(is_open, EXTREME_ROUNDS[self._number])
        power = 0.5 if operator.overloadpacket.__name__ in _SUMS_OF_SQUARES else 1
        magnitudes = pytree.tree_map(partial(_magnitudes, power=power), (args, kwargs))
        floats = filter(_is_float, pytree.tree_leaves(magnitudes))
        if (
            not any((x.double() > _largest(x) ** 0.25).any() for x in floats)
            or operator._schema.is_mutable
        ):
            return operator(*args, **kwargs)
        totals, returned = operator(*magnitudes[0], **magnitudes[1]), operator(*args, **kwargs)
        for total, result in zip(*map(pytree.tree_leaves, (totals, returned))):
            if _is_float(result) and total.shape == result.shape:
                result.masked_fill_(~total.isfinite(), EXTREME_ROUNDS[self._number])
        return returned

    def _uniform(self, like: torch.Tensor, is_common: bool) -> torch.Tensor:
        shape = () if is_common else like.shape
        return torch.rand(shape, generator=self._random, device="cpu").to(like.device)

    def _nearby(self, x: Any) -> Any:
        """A common factor keeps ties and constant rows; separate ones undo lucky cancellations."""
        if not (_is_float(x) or (torch.is_tensor(x) and x.is_complex())) or self._number <= 3:
            return x
        return (x * (1 - _NEARBY * self._uniform(x, self._number % 2 == 1))).to(x.dtype)

    def _measure(self, operator: Any, args: tuple, kwargs: Any) -> list[tuple[Any, Any]]:
        """Each result in at most float32, and in float64."""
        nearby = pytree.tree_map(self._nearby, (args, kwargs))
        if operator.overloadpacket.__name__ in _SUMS and self._number > 3 and args[0].ndim:
            x, *rest = nearby[0]  # In one order, some terms add up exactly at every input nearby.
            axes = schema_arguments(operator, args, kwargs).get("dim") or list(range(x.ndim))
            nearby = (x.roll([self._number // 2] * len(axes), axes), *rest), nearby[1]
        narrow = _recast(nearby, lambda dtype: min(dtype, torch.float32, key=lambda x: x.itemsize))
        wide = _recast(narrow, lambda _: torch.float64)
        if operator.overloadpacket.__name__.startswith("special_"):  # Of integers too.
            wide = pytree.tree_map_only(torch.Tensor, torch.Tensor.double, wide)
        try:
            return list(zip(_results(operator, *narrow)[1], _results(operator, *wide)[1]))
        except (RuntimeError, TypeError, AssertionError):
            return []  # It has no kernel for float64, or refuses the input nearby.

    def _move_complex(self, result: torch.Tensor, pair: Any, places: Any) -> None:
        """The last place of either part is that of the whole number."""
        if pair is None or (pair[1].dtype, pair[1].shape) != (torch.complex128, result.shape):
            pair = result, result.to(torch.complex128) * (1 + 2.0**-52)
        places = places + (result.abs().double() * (pair[0] != pair[1])).nan_to_num(0, 0)
        for part in (torch.real, torch.imag):
            self._move(part(result), part(pair[0]), part(pair[1]), places)

    def _move(
        self, result: torch.Tensor, narrow: torch.Tensor, wide: torch.Tensor, places: Any
    ) -> None:
        is_exact = (narrow == wide) & wide.isfinite() & ((wide != 0) | (result == 0))
        is_exact &= places == 0
        if is_exact.all():
            return
        if self._number == 1:
            moved = wide if result.dtype is narrow.dtype else result
        else:
            info, own = torch.finfo(result.dtype), torch.finfo(narrow.dtype)
            error = (narrow - wide).abs().nan_to_num(0, 0) * (info.eps / own.eps)
            size = result.double().abs().nan_to_num(0, 0).clamp(min=info.tiny)
            last_place = size * info.eps + places * min(info.eps, torch.finfo(torch.float32).eps)
            # Errors that all have one sign add up, and take a value over any edge that it is near.
            sign = {2: 1, 3: -1}.get(self._number) or 2 * self._uniform(result, False) - 1
            reach = (error + last_place) * _AMPLITUDES.get(info.bits, 1)
            moved = result + reach * sign
            if self._number % 4 == 0:  # What cancels to within its error may cancel wholly.
                moved = moved.masked_fill(result.abs() <= reach, 0)
        result.copy_(torch.where(is_exact, result, moved))
