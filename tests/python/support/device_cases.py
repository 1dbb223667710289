"""The programs that are checked on a device, many to a module so that they build quickly."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.export import Dim

from support import benchmark_cases, dtype_sweep, zoo
from support.edge_values import all_pairs, edges, family, survivable
from support.function_module import Function
from support.harness import strided
from support.outcomes import expectation
from torch_relax_div.dtypes import FLOATS, INTEGERS, tvm_name


@dataclass(frozen=True)
class Case:
    module: torch.nn.Module
    calls: list[tuple]  # The first is the example. Where eager raises, the device must too.
    dynamic_shapes: Any = None
    is_exact: bool = False
    is_timed: bool = False

    def expected(self):
        """Eager's outcome of each call. Strided inputs keep it on its exact scalar path."""
        with torch.no_grad():
            calls = [list(map(strided, x)) for x in self.calls] if self.is_exact else self.calls
            return [expectation(self.module, args, self.is_exact) for args in calls]

    def export(self):
        return torch.export.export(self.module, self.calls[0], dynamic_shapes=self.dynamic_shapes)


def sweep(dtype, powers):
    """The valid programs of the dtype sweep. Powers stand apart, because they are not bit-exact."""
    x, programs = dtype_sweep.example(dtype), []
    for operator in (name for name in dtype_sweep.OPERATORS if (name == "x**s") == powers):
        for program in (dtype_sweep.Program(operator, scalar) for scalar in dtype_sweep.SCALARS):
            try:
                program(x)
            except RuntimeError:
                continue
            programs.append(program.forward)
    return Case(
        Function(lambda x: [program(x) for program in programs]), [(x,)], is_exact=not powers
    )


def edge_values(dtype):
    a, b = survivable(*all_pairs(edges(dtype), edges(dtype)))
    return Case(
        Function(family), [(a, b), (a[:0], b[:0])], (({0: Dim("n")}, {0: Dim("n")}),), is_exact=True
    )


def guards():
    table, a, b = torch.randn(4), torch.tensor([6, -2]), torch.tensor([2, 1])
    calls = [(table, a, b), (table, a, b * 0), (table, a * 9, b), (table, a, b)]
    return Case(Function(lambda table, a, b: table[a // b]), calls, is_exact=True)


def beside_products(dtype):
    """TVM vectorises what it fuses with a product, and its vectors of narrow types are fragile."""

    def program(a, b, c, wide):
        def beside(product, other):
            narrowed = (product % 100).to(dtype)
            return [product * other, torch.where(other > 0, product, 1), narrowed, product > other]

        image, weight = a.T.reshape(1, 64, 4, 8), b.T.reshape(48, 64, 1, 1)
        return (
            beside(a @ b, c),
            beside((a + 1) @ b, c[0]),
            beside(a[:1] @ b, c[:1]),
            beside(torch.conv2d(image, weight), c.reshape(1, 48, 4, 8)),
            ((a + 2) @ b).abs().clamp(max=99).to(dtype),
            (a + 5) @ b > c,
            torch.where(c > 0, (a + 6) @ b, 1),
            (a + 3) @ b + c,
            (a + 4) @ b + c.float().neg()[0],
            (a[:, :48] * c[0]).sum(1),
            (a[:, :1] * c).sum(0),
            (wide * b.flatten()[:1024]).sum(1),
        )

    generator = torch.Generator().manual_seed(0)
    shapes = (32, 64), (64, 48), (32, 48), (64, 1024)
    a, b, c, wide = (torch.randint(-2, 3, shape, generator=generator) for shape in shapes)
    return Case(Function(program), [(a.float(), b.float(), c.to(dtype), wide.to(dtype))])


def around_products_and_sums():
    """What TVM would fuse with them, and then fail to schedule."""

    def program(a, b):
        return (
            (a @ b)[:1],
            ((a + 1) @ b)[:, :7] * 2,
            ((a + 2) @ b).expand(3, -1, -1),
            (a + 3) @ b + b[:2, None],
            ((a + 4) @ b).T,
            (a[:1] @ b)[0, :5],
            (a[:1] @ (b + 1)) + b,
            a.var(1),
            (a * a[:, :1]).sum(1),
            (a - a.amax(0)).mean(0),
            (a * b[:, 0]).sum(1),
            a[:30].reshape(2, 15, 64) @ b.T[:2, :, None] + 1,
            a[:5] @ b[:, 0],
            torch.conv2d(b[None, :, :1, None], a[:5, :, None, None], a[:5, 0]),
        )

    return Case(Function(program), [(torch.randn(32, 64), torch.randn(64, 48))])


def thin_reductions():
    """Those of one term, and those that look like a matrix times a vector."""

    def program(x, w):
        one, image = x[:, :1], x.reshape(2, 3, 5, 4)
        results = (
            one @ w[:1],
            torch.conv2d(image, w[:3, :1, None, None], groups=3),
            torch.conv2d(image[:, :1], w[:3, :1, None, None]),
            torch.conv1d(x[None], w[:, None], groups=6),
            torch.conv1d(x[None], w[:, None], padding=2, groups=6),
            torch.conv1d(x[None], w[None], stride=2),
            F.avg_pool2d(image, 1),
            F.max_pool2d(image, 1),
            F.interpolate(x[None, None], (6, 7), mode="bilinear", antialias=True),
            *(f(one, 1) for f in (torch.sum, torch.amax, torch.argmax, torch.logsumexp)),
            *(f(one, 1) for f in (torch.softmax, torch.log_softmax)),
            F.layer_norm(one, [1], bias=w[0, :1]),
            F.scaled_dot_product_attention(x[None], x[None, :1], x[None, :1]),
        )
        return [(result / 4 + 1).tanh() for result in results]

    return Case(Function(program), [(torch.randn(6, 20), torch.randn(6, 3))])


def elementary(x):
    names = [
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log10",
        "log1p",
        "sqrt",
        "rsqrt",
        "sigmoid",
        "erf",
        "erfc",
        "lgamma",
    ]
    names += [
        x for name in ("sin", "cos", "tan") for x in (name, f"{name}h", f"a{name}", f"a{name}h")
    ]
    pairs = torch.atan2, torch.hypot, torch.pow, torch.nextafter, torch.maximum, torch.xlogy
    return [getattr(torch, name)(x) for name in names] + [f(x, x.flip(0)) for f in pairs]


def subnormals():
    def program(x, tiny):
        totals = tiny.sum(0), (tiny / 3).amax(1), tiny @ torch.eye(8), tiny.bfloat16().cumsum(0)
        return elementary(x), totals, tiny.relu(), tiny > 0, tiny.bool(), tiny.sort().values

    x = torch.tensor([1e-40, -3e-42, 2e-38, 1e-25, 0, -88, -95, -103, -120, 0.3, 2, 3e4, 1e20])
    return Case(Function(program), [(x, torch.randint(-99, 99, (1100, 8)) * 2.0**-133)])


def long_scatters():
    """Many updates meet, and their order shows in the result."""

    def program(x, positions, values):
        rows, along = positions[:, 0], positions[:, :3]
        return (
            x.scatter(0, along, values),
            x.scatter_add(0, along, values),
            x.scatter_reduce(0, along, values, "amax"),
            x.index_put((rows,), values),
            x.index_put((rows, positions[:, 1] % 3), values[:, 0], accumulate=True),
            (values > 0).nonzero(),
        )

    calls = [
        (torch.randn(7, 3), torch.randint(0, 7, (n, 4)), torch.randn(n, 3)) for n in (300, 64, 1)
    ]
    return Case(Function(program), calls, ((None, *[{0: Dim("n", min=1)}] * 2),), is_exact=True)


def sizes_that_are_sums():
    """As those of a cache that has grown."""

    def program(x):
        y = torch.cat([x, x[:, :, :2]], 2)
        attended = F.scaled_dot_product_attention(y, y, y, is_causal=True)
        return (
            y.log1p() * 2,
            y.sum(1),
            x.sum(0),
            F.linear(y, x[0, :, 0]),
            attended.transpose(1, 2).flatten(2) + 1,
        )

    return Case(Function(program), [(torch.rand(3, 4, n, 8),) for n in (5, 6)], (({2: Dim.AUTO},),))


def model(name):
    case = zoo.MODELS[name]()
    return Case(case.module, list(filter(None, (case.args, case.other_args))), case.dynamic_shapes)


def timed(name):
    case = benchmark_cases.make_case(name)
    return Case(case.module, [case.args], case.dynamic_shapes, case.is_exact, is_timed=True)


SWEEP = {
    f"sweep {tvm_name(dtype)}{' powers' * powers}": partial(sweep, dtype, powers)
    for dtype in dtype_sweep.DTYPES
    for powers in (False, True)
}
EDGES = {f"edges {tvm_name(dtype)}": partial(edge_values, dtype) for dtype in (*INTEGERS, *FLOATS)}
FUSED = {
    f"fused {tvm_name(dtype)}": partial(beside_products, dtype)
    for dtype in (torch.bool, *INTEGERS, *FLOATS)
} | {
    "fused shapes": around_products_and_sums,
    "fused thin": thin_reductions,
    "fused sums": sizes_that_are_sums,
}
OTHERS = {"guards": guards, "edges subnormal": subnormals, "edges scatter": long_scatters}
ZOO = {f"zoo {name}": partial(model, name) for name in zoo.MODELS}
TIMED = {f"time {name}": partial(timed, name) for name in benchmark_cases.SUITES["division"]}
PRETRAINED = {f"time {name}": partial(timed, name) for name in benchmark_cases.SUITES["models"]}
CASES = SWEEP | EDGES | FUSED | OTHERS | ZOO | TIMED
