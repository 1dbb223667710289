"""The steps that generated programs are made of, as templates of Python source.

A name in braces is a method of `program_generator.Draw`. `x` is the main operand, `f` the same as a
float, `g` as a wide and moderate one, `z` as a complex number, and `y` anything that broadcasts
with it. Nothing here is a case that torch leaves open, such as a NaN cast to an integer, the order
of ties, or a write whose source overlaps its target.
"""

from contextlib import suppress
from itertools import accumulate

import torch
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops.map import map as each_row


def _each(template, names):
    return [template.replace("%%", name) for name in names.split()]


DIVISION = [
    *_each("{x} %% {y}", "/ // %"),
    *_each("{x} %% {number}", "/ // %"),
    *_each("{number} %% {x}", "/ // %"),
    *_each("{x} %% {nonzero}", "// %"),
    "torch.div({x}, {not_minus_one}, rounding_mode='trunc')",
    "torch.div({x}, {y}, rounding_mode='floor')",
    "torch.fmod({x}, {not_minus_one})",
    "{x}.reciprocal()",
    "{x} / {x}.shape[{dim}]",
    "{x} // max({x}.shape[{dim}], 1)",
]
ARITHMETIC = [
    *_each("{x} %% {y}", "+ - * + - * < <= > == != & | ^"),
    *_each("{x} %% {number}", "+ - * >= =="),
    *_each("torch.%%({x}, {y})", "maximum minimum atan2 hypot logical_and logical_or logical_xor"),
    *_each("torch.%%({x}, {y}, alpha={small})", "add sub"),
    *_each("{x} %% {small}", "** << >>"),
    "{number} - {x}",
    "{x} * {x} - {y}",
    "{f}.abs() ** {number}",
    "torch.where({x} > {number}, {x}, {y})",
    "{x}.masked_fill({mask}, {number})",
    "{x}.clamp(-{small}, {small})",
    "torch.addcmul({f}, {f}, {y})",
    "torch.lerp({f}, {f}.flip({dim}), 0.25)",
]
UNARY = [
    *_each("{x}.%%()", "neg abs sign floor ceil round trunc square isnan isinf logical_not"),
    *_each("{x}.%%()", "exp tanh sigmoid sin cos erf expm1 atan log sqrt nan_to_num relu"),
    *_each("{x}.abs().%%()", "sqrt rsqrt log log1p log2"),
    *_each("F.%%({f})", "gelu silu relu6 leaky_relu elu softplus hardswish hardsigmoid mish"),
    "F.gelu({f}, approximate='tanh')",
    "~{x}",
    *["{cast}"] * 6,
]
VIEWS = [
    *_each("{x}.%%({dim}, {other_dim})", "transpose transpose movedim flatten"),
    *_each("{x}.%%({dim})", "unsqueeze squeeze flip"),
    *_each("{x}.%%()", "flatten contiguous clone squeeze tril triu"),
    *["{x}[{slices}]"] * 5,
    "{x}.permute({permutation})",
    "{x}.reshape(-1, {size})",
    "{x}.reshape({x}.shape[0], -1)",
    "{x}.reshape({x}.shape[::-1])",
    "{x}.unflatten({dim}, (-1, {small}))",
    "{x}.expand({small}, *{x}.shape)",
    "{x}.diagonal({small} - 2, {dim}, {other_dim})",
    "{x}.unfold({dim}, {small}, {small})",
    "{x}.chunk({small}, {dim})[-1]",
    "{x}.repeat([{small}] + [1] * ({x}.ndim - 1) + [{small}])",
    "{x}.repeat_interleave({small}, {dim})",
    "{x}.roll({small}, {dim})",
    "torch.cat([{x}, {same}, {x}], {dim})",
    "torch.stack([{same}, {x}], {dim})",
    "F.pad({x}, ({small} - 2, {small}), value={small} - 1)",
    *_each("F.pad({image}, (1, {small}, 0, 1), mode='%%')", "reflect replicate circular"),
]
WRITES = [
    *_each("{x}.%%({fresh})", "add_ sub_ mul_ div_ copy_ floor_divide_ remainder_"),
    *_each("{x}.%%({number})", "add_ mul_ fill_ clamp_min_"),
    *_each("{x}[{slices}].%%({number})", "add_ mul_ fill_"),
    *_each("{x}.%%()", "neg_ relu_ tanh_"),
    "{x}.masked_fill_({mask}, {small})",
    "{x}.transpose({dim}, {other_dim}).add_(1)",
]
REDUCTIONS = [
    *_each("{x}.%%({dim}, keepdim={flag})", "sum sum amax amin argmax argmin any all prod"),
    *_each("{f}.%%({dim}, keepdim={flag})", "mean mean var std logsumexp"),
    *_each("{x}.%%()", "sum max min argmax count_nonzero"),
    *_each("{f}.%%({dim})", "softmax softmax log_softmax"),
    *_each("{x}.%%({dim}).values", "cummax sort median"),
    "{x}.sum(({dim}, {other_dim}))",
    "{x}.cumsum({dim})",
    "{x}.argsort(dim={dim}, descending={flag}, stable=True)",
    "{x}.topk({small}, {dim}).values",
    "{f}.mean()",
    "torch.linalg.vector_norm({f}, {small}, {dim})",
    "F.normalize({f}, dim={dim})",
    "F.layer_norm({f}, {f}.shape[-1:], eps={epsilon})",
    "F.layer_norm({f}, {f}.shape[-1:], {row}, {row})",
    "F.rms_norm({f}, {f}.shape[-1:], eps={epsilon})",
    "F.group_norm({f}, {small}, eps={epsilon})",
    "F.instance_norm({image})",
    "F.batch_norm({image}, {channels}, {channels}.abs(), {channels}, {channels})",
]
PRODUCTS = [
    *["{x} @ {matrix}", "F.linear({x}, {matrix}.T)", "{convolution}", "{convolution}"] * 2,
    "{x} @ {row}",
    "{x}.mT @ {same}",
    "{x} @ {same}.mT",
    "{x}.flatten() @ {same}.flatten()",
    "{x}[..., None] @ {same}[..., None, :]",
    "F.scaled_dot_product_attention({image}, {image}, {image}.flip(-1), is_causal={flag})",
    "F.max_pool2d({image}, {small}, {small}, {flag} + 0, {small}, {flag})",
    "F.max_pool2d({image}, 2, {small}, 1, {small}, return_indices=True)[1]",
    "F.avg_pool2d({image}, {small}, {small}, {flag} + 0, {flag}, {flag})",
    *_each("F.adaptive_%%_pool2d({image}, ({small}, {small}))", "avg max"),
    *_each("F.interpolate({image}, scale_factor={small}, mode='%%')", "nearest bilinear"),
]
INDEXING = [
    "{x}[{positions}]",
    "{x}.index_select(0, {positions})",
    "{x}.gather({dim}, {same}.argsort(dim={dim}, stable=True))",
    "{x}.scatter_add({dim}, {same}.argsort(dim={dim}, stable=True) // 2, {x})",
    "{x}.index_fill(0, {positions}, {small})",
    "{x}.index_put(({positions},), {x}[0], accumulate=True)",
    "{x}[{x} > {number}]",
    "{x}.nonzero()",
    "torch.arange({x}.shape[{dim}])",
    "torch.full_like({x}, {small})",
]
COMPLEX = [
    *_each("torch.view_as_real({z} %% {z})", "+ - * /"),
    *_each("torch.view_as_real({z} %% {y})", "+ * /"),
    *_each("torch.view_as_real({z}.%%())", "exp log sqrt reciprocal conj_physical sgn"),
    *_each("torch.view_as_real({z}.%%({dim}))", "sum cumsum flip mean"),
    *_each("{z}.%%()", "abs angle"),
    "({z} @ {z}.mH).real",
    "torch.polar({g}.abs(), {g}).imag",
    "torch.view_as_complex({g}.unflatten(-1, (-1, 2)).contiguous()).square().imag",
]
FOURIER = [
    *_each("torch.view_as_real(torch.fft.%%({g}, {length}, {dim}, {norm}))", "rfft rfft fft"),
    *_each("torch.fft.%%({z}, {length}, {dim}, {norm}).real", "fft ifft irfft hfft"),
    *_each("torch.fft.%%({g}, norm={norm}).abs()", "rfft2 fftn"),
    "torch.fft.irfft2({z})",
    "torch.stft({g}, 16 * {small}, 4 * {small}, center={flag}, return_complex=True).abs()",
]
MATRICES = [
    *_each("torch.linalg.%%({square})", "inv det svdvals eigvalsh matrix_exp pinv cholesky"),
    *_each("torch.linalg.%%({square})[1]", "slogdet qr lu"),
    "torch.linalg.solve({square}, {square}.flip(-1).cos())",
    "torch.linalg.solve_triangular({square}, {square}, upper={flag}, left={flag})",
    "torch.linalg.matrix_power({square}, {small} * 2 - 3)",
]
# Whatever is drawn, these have one answer.
SAMPLING = [
    "{x} * (torch.rand_like({g}) < 2)",
    "torch.randn_like({g}).isfinite()",
    "torch.randint_like({x}, {small}) // 3",
    "torch.bernoulli({mask}.float())",
    "torch.randperm({x}.shape[{dim}]).sort().values",
    "torch.multinomial(torch.eye({x}.shape[{dim}]), 1)",
]
VISION = [
    "vision.roi_align(filled({g}{lift}), {regions}, {small} / 2, {small}, 2, {small} - 1, {flag})",
    "vision.roi_pool(filled({g}{lift}), {regions}, {small} / 2, 2, {small})[0]",
    "vision.nms({regions}[:, 1:], torch.arange(6, dtype={g}.dtype), {small} / 8)",
]
LOOPS = [
    "scanned(lambda total, x: (total * 0.5 + x, total - x), {f})",
    "mapped(lambda x: x.flip(0) * 2, {x})",
    "accumulated(torch.maximum, {x})",
]
DTYPES_AND_THE_REST = [
    *_each("{g}.clamp(-400, 400).to(torch.%%).float()", "float8_e4m3fn float8_e5m2"),
    *_each("{g}.long().to(torch.%%).flip({dim}).long()", "uint16 uint32 uint64"),
    *_each("{g}.long().contiguous().view(torch.%%)", "uint8 int16 int32"),
    *_each("torch.special.%%({g})", "gammaln digamma i0e erfcx log_ndtr sinc"),
    "torch.histc({g}, 4 * {small}, -8, 8)",
    "{g}.abs().long().flatten().bincount()",
    "F.interpolate({g}{lift}.abs().long().byte(), ({size}, 5), mode={smooth}, antialias={flag})",
]
FAMILIES = [DIVISION, ARITHMETIC, ARITHMETIC, UNARY, VIEWS, VIEWS, WRITES]
FAMILIES += [REDUCTIONS, PRODUCTS, INDEXING]
FAMILIES += [COMPLEX + FOURIER, MATRICES + SAMPLING + VISION + LOOPS + DTYPES_AND_THE_REST]


def scanned(step, xs):
    """Here and below, eager takes a loop, since torch's own operator would compile each call."""
    total = xs.new_zeros(xs.shape[1:])
    if torch.compiler.is_exporting():
        return scan(step, total, xs)[1]
    rows = []
    for x in xs:
        total, row = step(total, x)
        rows.append(row)
    return torch.stack(rows) if rows else xs.clone()


def mapped(function, xs):
    return each_row(function, xs) if torch.compiler.is_exporting() else torch.vmap(function)(xs)


def accumulated(combine, xs):
    if torch.compiler.is_exporting():
        return associative_scan(
            combine, xs, 0, combine_mode="generic"
        ).clone()  # Or it may be `xs`.
    return torch.stack(list(accumulate(xs, combine))) if len(xs) else xs.clone()


def filled(image):
    """It raises for an empty image, from outside which torchvision would read."""
    return image.clamp(max=image.max())


with suppress(ImportError):  # Without it, its steps are never drawn.
    import torchvision  # noqa: F401

SCOPE = {"torch": torch, "F": torch.nn.functional, "vision": torch.ops.torchvision}
SCOPE |= {f.__name__: f for f in (scanned, mapped, accumulated, filled)}
