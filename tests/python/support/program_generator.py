"""Seeded random programs, and smaller versions of them."""

import itertools
import math
import random
import re
import zlib
from dataclasses import dataclass, replace

import torch

from support.program_steps import FAMILIES, SCOPE

DTYPES = [torch.float32] * 8 + [torch.int64] * 2 + [torch.float64, torch.float16, torch.bfloat16]
DTYPES += [torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 31, 33, 48, 65, 130, 1100]
NUMBERS = [0, 1, -1, 2, 3, 7, -5, 100, 0.0, 0.5, 0.1, -2.5, 1e-3, 1e8, True]
FLAVOURS = ["normal"] * 5 + ["whole", "offset", "constant", "extreme", "extreme"]
LARGEST = 70_000  # Elements of a tensor: enough for threads.
_NAME = re.compile(r"\b[xwv]\d+\b")


@dataclass(frozen=True)
class Data:
    """A tensor whose values follow from a seed. A size that is a name is dynamic."""

    shape: tuple
    dtype: torch.dtype
    flavour: str = "normal"

    def make(self, sizes, seed):
        shape = [sizes.get(size, size) for size in self.shape]
        generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
        x = torch.randn(shape, generator=generator, dtype=torch.float64)
        if self.dtype is torch.bool:
            return x > 0
        if self.flavour == "whole" or not self.dtype.is_floating_point:
            x = (x * 9).long()
        x = {"offset": x + 1000, "constant": x * 0 + 77.7}.get(self.flavour, x)
        x = (x if self.dtype.is_floating_point else x.long()).to(self.dtype)
        if self.flavour != "extreme":
            return x
        if self.dtype.is_floating_point:
            info = torch.finfo(self.dtype)
            edges = [math.nan, math.inf, -math.inf, 0, -0.0, info.tiny / 4, info.tiny, 1e4]
        else:
            info, edges = torch.iinfo(self.dtype), [0, 1]
        edges = torch.tensor([*edges, info.max, info.min], dtype=self.dtype)
        picks = torch.randint(6 * len(edges), shape, generator=generator)
        return torch.where(picks < len(edges), edges[picks % len(edges)], x)


@dataclass(frozen=True)
class Program:
    tensors: dict  # Inputs are named x0, x1, ..., and weights w0, w1, ...
    steps: dict  # From v0, v1, ... to their expressions.
    outputs: tuple
    sizes: tuple  # For each call, the dynamic sizes. The first call is the example.

    @property
    def input_names(self):
        return [name for name in self.tensors if name.startswith("x")]

    def make(self, name, call):
        return self.tensors[name].make(self.sizes[call], f"{name} {call * name.startswith('x')}")

    def inputs(self, call):
        return tuple(self.make(name, call) for name in self.input_names)

    def source(self):
        lines = [f"{name} = {expression}" for name, expression in self.steps.items()]
        lines.append(f"return [{', '.join(self.outputs)}]")
        return "\n    ".join([f"def program({', '.join(self.input_names)}):", *lines])

    def function(self, **names):
        scope = {name: self.make(name, 0) for name in self.tensors if name.startswith("w")}
        scope |= SCOPE | names
        exec(self.source(), scope)
        return scope["program"]

    def __str__(self):
        tensors = [f"# {name}: {data}" for name, data in self.tensors.items()]
        return "\n".join([*tensors, f"# sizes: {self.sizes}", self.source()])

    def watched(self, copy="{name}.clone()"):
        """It also returns a copy of each step's value, as that was before any later write."""
        steps = {}
        for number, (name, expression) in enumerate(self.steps.items()):
            steps |= {name: expression, f"s{number}": copy.format(name=name, number=number)}
        copies = (f"s{number}" for number in range(len(self.steps)))
        return replace(self, steps=steps, outputs=(*self.outputs, *copies))

    def pruned(self):
        """Without the tensors and steps that nothing mentions. A write always stays."""
        used, steps = set(self.outputs), {}
        for name, expression in reversed(self.steps.items()):
            if name in used or "_(" in expression:
                steps = {name: expression} | steps
                used.update(_NAME.findall(expression))
        return replace(
            self, steps=steps, tensors={k: v for k, v in self.tensors.items() if k in used}
        )

    def smaller(self):
        """Candidates for a program that fails in the same way. Not all of them run."""
        names = list(self.steps)
        for length, last in enumerate(names, 1):
            if length < len(names) or self.outputs != (last,):
                steps = {name: self.steps[name] for name in names[:length]}
                yield replace(self, steps=steps, outputs=(last,)).pruned()
        for name in reversed(names):
            for operand in dict.fromkeys(_NAME.findall(self.steps[name])):

                def bypassed(text):
                    return re.sub(rf"\b{name}\b", operand, text)

                steps = {k: bypassed(v) for k, v in self.steps.items() if k != name}
                yield replace(
                    self, steps=steps, outputs=tuple(map(bypassed, self.outputs))
                ).pruned()
        for name, data in self.tensors.items():
            for simpler in (replace(data, flavour="normal"), replace(data, dtype=torch.float32)):
                if simpler != data:
                    yield replace(self, tensors=self.tensors | {name: simpler})


class Draw:
    """Fills in one template. A name that the template repeats is drawn again, except for `x`."""

    def __init__(self, rng, scopes, tensors, sizes):
        self.rng, self.scopes, self.sizes = rng, scopes, sizes
        self.tensors = dict(tensors)
        self.names = [name for name in scopes[0] if name[0] in "xv"]
        self.name = rng.choice(self.names[-2:] if rng.random() < 0.7 else self.names)
        self.value = scopes[0][self.name]

    def __getitem__(self, key):
        return getattr(self, key)()

    def new(self, shape, dtype=None, kind=None):
        is_dynamic = any(isinstance(size, str) for size in shape)
        kind = kind or ("x" if is_dynamic or self.rng.random() < 0.3 else "w")
        name = f"{kind}{len(self.tensors)}"
        flavour = self.rng.choice(FLAVOURS) if kind == "x" else "normal"
        self.tensors[name] = Data(tuple(shape), dtype or self.rng.choice(DTYPES), flavour)
        return name

    def shape(self, name=None):
        """With the name of each dynamic size; 1 where it has none."""
        known = {(self.sizes[0][key], self.sizes[1][key]): key for key in self.sizes[0]}
        pairs = zip(*(scope[name or self.name].shape for scope in self.scopes))
        return [a if a == b else known.get((a, b), 1) for a, b in pairs]

    def _others(self, suits):
        return [
            name
            for name in self.names
            if all(suits(scope[name], scope[self.name]) for scope in self.scopes)
        ]

    def x(self):
        return self.name

    def f(self):
        return self.name if self.value.is_floating_point() else f"{self.name}.float()"

    def g(self, name=None):
        wide = "double" if self.value.dtype is torch.float64 else "float"
        return f"{name or self.name}.{wide}().nan_to_num(0, 9, -9).clamp(-1e4, 1e4)"

    def z(self):
        return f"(lambda a: torch.complex(a, a.roll(1)))({self.g(self.same())})"

    def square(self):
        """Positive-definite, and far from singular."""
        is_small = self.value.ndim > 1 and self.value.shape[-2] <= 20
        rows = f"{self.g()}.tanh()" if is_small else None
        return f"(lambda a: a @ a.mT / (a.shape[-1] + 1) + torch.eye(a.shape[-2]))({rows})"

    def regions(self):
        """Six boxes in the first image."""
        steps = f"({self.new([6, 2, 2], torch.int64)} % 7).cumsum(1).flatten(1)"
        return f"F.pad({steps}, (1, 0)).to({self.g()}.dtype)"

    def length(self):
        return self.rng.choice([None, None, None, 1, 12, 64, 67, 77, 400])

    def norm(self):
        return self.rng.choice([None, "'forward'", "'ortho'"])

    def smooth(self):
        return self.rng.choice(["'bilinear'", "'bicubic'"])

    def _float_dtype(self):
        return self.value.dtype if self.value.is_floating_point() else torch.float32

    def y(self):
        def broadcasts(a, b):
            return all(m == n or m == 1 for m, n in zip(a.shape[::-1], b.shape[::-1]))

        if self.rng.random() < 0.5:
            return self.rng.choice(self._others(broadcasts))
        shape = [size if self.rng.random() < 0.7 else 1 for size in self.shape()]
        dtype = self.value.dtype if self.rng.random() < 0.5 else None
        return self.new(shape[self.rng.randint(0, len(shape)) * self.rng.randint(0, 1) :], dtype)

    def same(self):
        return self.rng.choice(self._others(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype)))

    def fresh(self):
        return f"{self.y()}.clone()"

    def nonzero(self):
        y = self.y()
        return f"{y}.masked_fill({y} == 0, 3)"

    def not_minus_one(self):
        """Eager dies on the smallest integer over -1, and a wider divisor can wrap to that."""
        y = self.y()
        return f"{y}.masked_fill({y}.clamp(-999, 999).nan_to_num().long() % 256 == 255, 2)"

    def mask(self):
        return f"({self.y()} > 0)"

    def cast(self):
        dtype = self.rng.choice(DTYPES)
        is_defined = dtype.is_floating_point or not self.value.is_floating_point()
        return f"{self.name}{'' if is_defined else '.nan_to_num().clamp(0, 120)'}.to({dtype})"

    def number(self):
        return f"({self.rng.choice(NUMBERS)})"

    def small(self):
        return self.rng.randint(1, 3)

    def size(self):
        return self.rng.choice([size for size in self.value.shape if size] or [1])

    def flag(self):
        return self.rng.random() < 0.5

    def epsilon(self):
        return self.rng.choice([1e-5, 1e-12])

    def dim(self):
        rank = max(self.value.ndim, 1)
        return self.__dict__.setdefault("_dim", self.rng.randrange(-rank, rank))

    def other_dim(self):
        return self.rng.randrange(max(self.value.ndim, 1))

    def permutation(self):
        return self.rng.sample(range(self.value.ndim), self.value.ndim)

    def slices(self):
        kinds = [":", ":", "1:", ":-1", "::2", "1::3", ":2", "-2:", "2:9", "0", "-1", "None", "5:2"]
        return ", ".join(self.rng.choices(kinds, k=self.rng.randint(1, max(self.value.ndim, 1))))

    def positions(self):
        return f"{self.new([self.rng.choice(SIZES[:12])], torch.int64)} % {self.name}.shape[0]"

    def row(self):
        return self.new(self.shape()[-1:], self.value.dtype)

    def matrix(self):
        return self.new([*self.shape()[-1:], self.rng.choice(SIZES[:-1])], self.value.dtype)

    def _image_shape(self):
        return ([1] * 4 + self.shape())[-4:]

    def lift(self):
        return "[None]" * (4 - self.value.ndim)

    def image(self):
        return self.f() + self.lift()

    def channels(self):
        return self.new(self._image_shape()[1:2], self._float_dtype())

    def convolution(self):
        rng, rank, dtype = self.rng, self.rng.choice([1, 2, 2, 2, 3]), self._float_dtype()
        shape = ([1] * 5 + self.shape())[-rank - 2 :]
        channels = shape[1] if isinstance(shape[1], int) else 1
        groups = rng.choice([1, 1, *(g for g in (2, 3, channels) if g and channels % g == 0)])
        outputs, is_transposed = rng.choice([1, 1, 2, 5, 16]), rng.random() < 0.25
        window = [rng.choice([1, 2, 3, 3]) for _ in range(rank)]
        pair = (channels, outputs) if is_transposed else (groups * outputs, channels // groups)
        weight = self.new([*pair, *window], dtype)
        bias = self.new([groups * outputs], dtype) if self.flag() else None
        return (
            f"F.conv{'_transpose' * is_transposed}{rank}d("
            f"{self.f()}{'[None]' * (rank + 2 - self.value.ndim)}, {weight}, {bias}, "
            f"stride={rng.choice([1, 1, 2, 3])}, padding={rng.choice([0, 1, 1, 2])}, "
            f"dilation={rng.choice([1, 1, 2])}, groups={groups})"
        )


def _may_be_written(x, scope):
    """Not if elements share memory, where torch's result is undefined, nor if it is a weight's."""
    positions = torch.arange(x.untyped_storage().nbytes() // x.itemsize)
    positions = positions.as_strided(x.shape, x.stride(), x.storage_offset())
    weights = [value for name, value in scope.items() if name.startswith("w")]
    is_weight = any(x.untyped_storage() is weight.untyped_storage() for weight in weights)
    return positions.unique().numel() == x.numel() and not is_weight


def _shape(rng, dynamic):
    while True:
        shape = [rng.choice(SIZES) for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 4, 4]))]
        if shape and rng.random() < 0.02:
            shape[rng.randrange(len(shape))] = 0
        for name in dynamic if shape else ():
            shape[rng.randrange(len(shape))] = name
        if math.prod(20 if size in dynamic else size for size in shape) <= LARGEST // 2:
            return shape


def generate(seed):
    """A program of 3 to 30 steps that eager runs for the first two calls' sizes."""
    rng = random.Random(seed)
    dynamic = rng.choice([[], [], [], [], ["n"], ["n"], ["n", "m"]])
    drawn = rng.sample([2, 3, 4, 5, 6, 7, 9, 12, 16, 17, 20], 4)
    sizes = [dict(zip(dynamic, drawn[:2])), dict(zip(dynamic, drawn[2:]))]
    if dynamic:
        sizes += [sizes[1] | {rng.choice(dynamic): size} for size in (1, 0)]
    first = Data(tuple(_shape(rng, dynamic)), rng.choice(DTYPES), rng.choice(FLAVOURS))
    program = Program({"x0": first}, {}, (), tuple(sizes))
    scopes = [{"x0": program.make("x0", call)} for call in (0, 1)]
    length = round(3 * 10 ** rng.random() ** 2.5)  # Short ones find as much in less time.
    for _ in itertools.takewhile(lambda _: len(program.steps) < length, range(2000)):
        draw = Draw(rng, scopes, program.tensors, sizes)
        expression = rng.choice(rng.choice(FAMILIES)).format_map(draw)
        name = f"v{len(program.steps)}"
        longer = replace(program, tensors=draw.tensors, steps=program.steps | {name: expression})
        if "_(" in expression and not all(_may_be_written(s[draw.name], s) for s in scopes):
            continue
        if any(math.prod(x.shape) > LARGEST for x in _new_tensors(program, longer, 0).values()):
            continue
        try:
            extended = [scope | _new_tensors(program, longer, n) for n, scope in enumerate(scopes)]
            values = [eval(expression, dict(SCOPE), scope) for scope in extended]
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError, AttributeError):
            continue
        is_usual = all(x.numel() for x in values) or rng.random() < 0.1
        is_small = all(x.numel() <= LARGEST and x.ndim <= 5 for x in values)
        if "_(" in expression or (is_usual and is_small and values[0].ndim == values[1].ndim):
            program = longer
            scopes = [scope | {name: x} for scope, x in zip(extended, values)]
    read = set(_NAME.findall(" ".join(program.steps.values())))
    outputs = [name for name in program.steps if name not in read or rng.random() < 0.1]
    return replace(program, outputs=tuple(outputs)).pruned()


def _new_tensors(program, longer, call):
    return {name: longer.make(name, call) for name in longer.tensors if name not in program.tensors}


def shrink(program, fails):
    """A program from which no smaller one can be had that `fails` too."""
    while (found := next(filter(fails, program.smaller()), None)) is not None:
        program = found
    return program
