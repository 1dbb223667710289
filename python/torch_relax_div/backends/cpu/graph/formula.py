"""What an element function computes, whichever tensors it reads. Equal ones are analysed once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ....ir.function import collect
from ....ir.scalar import Scalar, Size, index, kind, scope
from .sizes import is_unit, same_size, variables

_QUICK = tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, tirx.Select, tirx.Cast, tirx.LT, tirx.LE
_SLOW = ir.Call, tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod


def value_dtype(dtype: str) -> str:
    return "float32" if dtype == "bfloat16" else dtype


@cache
def stand_in(name: str, number: int, dtype: str = "int64") -> Scalar:
    """Always the same variable, so that expressions over it can be compared."""
    return tirx.Var(f"{name}{number}", dtype)


def axes_of(domain: Sequence[Size], name: str = "axis") -> list[Scalar]:
    return [index(0) if is_unit(size) else stand_in(name, n) for n, size in enumerate(domain)]


class _Probe:
    """Records the reads of an element function."""

    def __init__(self) -> None:
        self.reads: dict[Any, tuple[Any, list[Scalar], Scalar]] = {}
        self.conditions: list[Scalar] = []

    def read(self, node: Any, position: Sequence[Scalar]) -> Scalar:
        indices = [index(i) for i in position]
        entry = node, indices, stand_in("read", len(self.reads), value_dtype(node.dtype))
        return self.reads.setdefault((node, tvm_ffi.StructuralKey(indices)), entry)[2]

    def choose(
        self, condition: Scalar, chosen: Callable[[], Scalar], otherwise: Callable[[], Scalar]
    ) -> Scalar:
        self.conditions.append(condition)
        return tirx.Select(condition, chosen(), otherwise())


@dataclass(frozen=True)
class Read:
    is_flat: bool  # Element i in row-major order reads element i.
    repeats: bool  # It may read an element many times.
    slides: bool  # Neighbouring positions read overlapping windows.
    axes: list[list[int]]  # For each of the operand's, those of the result that move along it.


class Formula:
    def __init__(self, value: Scalar, domain: list[Size], rank: int, reads: list[Any]):
        """The axes of `domain` after the first `rank` are reduced."""
        axes, loaded = axes_of(domain), {variable for *_, variable in reads}
        own = {x: size for x, size in zip(axes, domain) if not is_unit(size)}
        kept = {x: n for n, x in enumerate(axes[:rank]) if x in own}
        reduced = own.keys() - kept.keys()

        def read(shape: Sequence[Size], position: Sequence[Scalar]) -> Read:
            long = [(i, n) for i, n in zip(position, shape) if not is_unit(n)]
            is_flat = (
                not reduced
                and len(long) == len(own)
                and all(i.same_as(x) and same_size(n, own[x]) for (i, n), x in zip(long, own))
            )
            each = list(map(variables, position))
            used = set().union(*each)
            slides = any(x & reduced and x & kept.keys() for x in each)
            repeats = slides or bool(used & loaded) or not used >= own.keys()
            moving = [sorted(kept[x] for x in found if x in kept) for found in each]
            return Read(is_flat, repeats, slides, moving)

        self.reads = [read(shape, position) for shape, position, _ in reads]
        self.converts = kind(value.value) if isinstance(value, tirx.Cast) else None  # From that.
        self.only_reads = len(loaded) == 1 and (value.value if self.converts else value) in loaded
        # Roughly the vector instructions that it takes.
        self.cost = 1 + len(collect(value, _QUICK)) + 8 * len(collect(value, _SLOW))
        used = variables([value, [position for _, position, _ in reads]]) - loaded - own.keys()
        self.is_static = all(isinstance(size, int) and size > 0 for size in domain) and used <= {
            let.var for let in collect(value, tirx.Let)
        }


@lru_cache(maxsize=4096)
def _formula(key: tvm_ffi.StructuralKey) -> Formula:
    value, domain, rank, reads, _ = key.key
    return Formula(value, list(domain), rank, list(reads))


def probe(element: Callable[..., Scalar], domain: list[Size], rank: int) -> tuple[Formula, list]:
    """Also the nodes that it reads, one for each read."""
    reader = _Probe()
    value = scope(lambda: element(reader, axes_of(domain)))
    reads = [[node.shape, *rest] for node, *rest in reader.reads.values()]
    key = tvm_ffi.StructuralKey([value, domain, rank, reads, reader.conditions])
    return _formula(key), [node for node, *_ in reader.reads.values()]
