"""Discrete Fourier transforms.

A fixed length with small factors is an operator of its own. Any other takes Bluestein's chirp.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from tvm import tirx

from ....ir.function import LaneCode
from ....ir.number import Number
from ....ir.scalar import index, literal, product, select
from ....primitives.fourier import LARGEST_RADIX, factors, transform
from ...pairs import Pair, parts_of
from ...registry import complex_converter, complex_decomposition, converter, decomposition
from .._prelude import Scalar, Size, Translator, Unsupported, aten, dtype_of, shape_of
from ..matrices.numbers import Array
from .structure import parts

torch.library.define(
    "torch_relax_div::fourier", "(Tensor[] parts, int sign, int kept) -> (Tensor, Tensor)"
)
torch.library.register_fake("torch_relax_div::fourier")(
    lambda z, _, kept: tuple(z[0].new_empty(*z[0].shape[:-1], kept) for _ in range(2))
)
converter(torch.ops.torch_relax_div.fourier.default)(transform)


def _is_smooth(length: Any) -> bool:
    return isinstance(length, int) and factors(length, range(2, LARGEST_RADIX + 1)) is not None


def _transform(real: Any, imag: Any, sign: int, kept: Any) -> tuple[Any, Any]:
    """The first `kept` frequencies along the last axis. `imag` is None for a real signal."""
    if _is_smooth(real.shape[-1]):
        return torch.ops.torch_relax_div.fourier([real, imag][: 1 + (imag is not None)], sign, kept)
    z = torch.complex(real, torch.zeros_like(real) if imag is None else imag)
    return parts(aten._fft_c2c(z, [z.ndim - 1], 0, sign < 0).narrow(-1, 0, kept))


def _along(dim: int, real: Any, imag: Any, sign: int, kept: Any = None) -> tuple[Any, Any]:
    kept = real.shape[dim] if kept is None else kept
    turned = (x if x is None else x.movedim(dim, -1) for x in (real, imag))
    real, imag = (x.movedim(-1, dim) for x in _transform(next(turned), next(turned), sign, kept))
    return real, imag


def _normalised(x: torch.Tensor, lengths: Sequence[Any], normalization: int) -> torch.Tensor:
    count = torch.scalar_tensor(math.prod(lengths), dtype=torch.float64, device=x.device)
    return (
        x * (count.rsqrt() if normalization == 1 else 1 / count).to(x.dtype) if normalization else x
    )


def _finished(pair: Any, lengths: Sequence[Any], normalization: int) -> torch.Tensor:
    return torch.complex(*(_normalised(x, lengths, normalization) for x in pair))


@complex_decomposition(aten._fft_c2c.default)
def complex_to_complex(z: Any, dims: list[int], normalization: int, forward: bool) -> torch.Tensor:
    pair = parts(z)
    for dim in dims:
        pair = _along(dim, *pair, -1 if forward else 1)
    return _finished(pair, [z.shape[dim] for dim in dims], normalization)


@complex_decomposition(aten._fft_r2c.default)
def real_to_complex(x: Any, dims: list[int], normalization: int, is_half: bool) -> torch.Tensor:
    length = x.shape[dims[-1]]
    real, imag = _along(dims[-1], x, None, -1, length // 2 + 1 if is_half else length)
    is_real = torch.arange(real.shape[dims[-1]], device=x.device) * 2 % length == 0
    pair = real, imag.movedim(dims[-1], -1).masked_fill(is_real, 0).movedim(-1, dims[-1])
    for dim in dims[:-1]:
        pair = _along(dim, *pair, -1)
    return _finished(pair, [x.shape[dim] for dim in dims], normalization)


@complex_decomposition(aten._fft_c2r.default)
def complex_to_real(z: Any, dims: list[int], normalization: int, length: Any) -> torch.Tensor:
    pair = parts(z)
    for dim in dims[:-1]:
        pair = _along(dim, *pair, 1)
    steps = torch.arange(length, device=z.device)
    real, imag = (x.movedim(dims[-1], -1)[..., torch.minimum(steps, length - steps)] for x in pair)
    imag = torch.where(2 * steps < length, imag, -imag).masked_fill(steps * 2 % length == 0, 0)
    x = _transform(real, imag, 1, length)[0].movedim(-1, dims[-1])
    return _normalised(x, [x.shape[dim] for dim in dims], normalization)


@decomposition(aten.stft.default)
def short_time(
    x: Any, size: int, hop: Any = None, width: Any = None, window: Any = None,
    is_normalised: bool = False, is_half: Any = None, is_complex: Any = None,
    follows_window: Any = None,
) -> torch.Tensor:  # fmt: skip
    """Torch's own transposes in place, which newer versions cannot trace at a dynamic length."""
    width, pad = width or size, torch.nn.functional.pad
    window = x.new_ones(width) if window is None else window
    x = pad(x, [(size - width) // 2] * 2) if follows_window else x
    frames = x.unfold(-1, size, hop or size // 4)
    frames = frames * pad(window, [(size - width) // 2, (size - width + 1) // 2])
    of_frames = torch.fft.fft if frames.is_complex() or is_half is False else torch.fft.rfft
    spectrum = of_frames(frames, norm="ortho" if is_normalised else None).mT
    is_complex = frames.is_complex() if is_complex is None else is_complex
    return spectrum if is_complex else torch.view_as_real(spectrum)


def _root(code: LaneCode, numerator: Scalar, denominator: Size) -> Number:
    """`exp(i * pi * numerator / denominator)`."""
    # In cells, since TVM fails as it looks for the range of such a quotient.
    top, bottom = (code.cell(index(x).astype("float64")).value for x in (numerator, denominator))
    turn = code.bind(top / bottom * literal(math.pi, "float64"))
    return Number(tirx.cos(turn), tirx.sin(turn))


def _butterflies(code: LaneCode, x: Array, roots: Array, levels: Scalar, is_inverse: bool) -> None:
    """A transform of `2 ** levels`. The forward one leaves the order that the inverse one takes."""
    with code.loop(levels) as turn, code.loop(1 << levels - 1) as pair:
        level = code.bind(turn if is_inverse else levels - 1 - turn)
        step = code.bind(pair & (1 << level) - 1)
        low = code.bind(2 * pair - step)
        high, root = code.bind(low + (1 << level)), roots[step << levels - 1 - level]
        a, b = x[low], x[high] * root.conjugate() if is_inverse else x[high]
        x[low], x[high] = a + b, a - b if is_inverse else (a - b) * root


@complex_converter(aten._fft_c2c.default)
def by_chirp(t: Translator, z: Pair, dims: list[int], normalization: int, forward: bool) -> Pair:
    """As `jk = (j^2 + k^2 - (k - j)^2) / 2`, it is a convolution, which may have any length."""
    shape = shape_of(z.real)
    if list(dims) != [len(shape) - 1] or normalization or _is_smooth(shape[-1]):
        raise Unsupported("the transform cannot be decomposed")
    *batch, length = shape
    rows, dtype = product(batch), dtype_of(z.real)

    def write(code: LaneCode, *buffers: Any) -> None:
        source, result, chirp, roots, spectrum, work = (buffers[n : n + 2] for n in range(0, 12, 2))

        def padded_levels() -> Scalar:
            levels = code.cell(1)
            with code.repeat_while(1 << levels.value < 2 * length):
                levels.set(levels.value + 1)
            return code.bind(levels.value)

        with code.lanes([2 * length]) as (k,):
            Array(code, chirp)[k] = _root(
                code, k * k % (2 * length) * (-1 if forward else 1), length
            )
            Array(code, roots)[k] = _root(code, -k, 1 << padded_levels() - 1)
        with code.lanes([]):
            levels, x = padded_levels(), Array(code, spectrum)
            with code.loop(1 << levels) as k:
                lag = code.bind(tirx.min(k, (1 << levels) - k))
                scale = select(
                    lag < length, 1 / code.cell((1 << levels).astype("float64")).value, 0
                )
                x[k] = Array(code, chirp)[lag].conjugate() * Number(scale)
            _butterflies(code, x, Array(code, roots), levels, is_inverse=False)
        with code.lanes([rows]) as (row,):
            levels, x = padded_levels(), Array(code, work, row)
            with code.loop(1 << levels) as k:
                x[k] = Number(literal(0, "float64"))
            with code.loop(length) as k:
                x[k] = Array(code, source, row)[k] * Array(code, chirp)[k]
            _butterflies(code, x, Array(code, roots), levels, is_inverse=False)
            with code.loop(1 << levels) as k:
                x[k] *= Array(code, spectrum)[k]
            _butterflies(code, x, Array(code, roots), levels, is_inverse=True)
            with code.loop(length) as k:
                Array(code, result, row)[k] = x[k] * Array(code, chirp)[k]

    shapes = [rows, length], [2 * length], [2 * length], [4 * length], [rows, 4 * length]
    given = [t.reshape(t.cast(x, torch.float64), [rows, length]) for x in parts_of(z)]
    results = t.procedure(
        "chirp", write, given, [(x, torch.float64) for x in shapes for _ in range(2)]
    )
    return Pair(*(t.cast(t.reshape(x, shape), dtype) for x in results[:2]))
