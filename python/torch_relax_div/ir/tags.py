"""What a kernel means, kept in its attributes. A back end reads this, and never a kernel's name."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from tvm import tirx

_KEY = "torch_relax_div.tag"
# An attribute of a Relax function: the positions of the inputs, the state and the loop carries
# whose new values are its last results.
WRITTEN = "torch_relax_div.written"


@dataclass(frozen=True)
class Tag:
    def attrs(self) -> dict[str, str]:
        """Plain text, since MetaSchedule sends kernels to processes that lack this package."""
        return {_KEY: json.dumps([type(self).__name__, dataclasses.asdict(self)])}


@dataclass(frozen=True)
class Aten(Tag):
    """An operator of torch's that Relax lacks, or a step of it."""

    operator: str
    arguments: dict[str, Any]  # Those that are known at translation, by their names in the schema.


@dataclass(frozen=True)
class MergeSort(Tag):
    """The positions that sort integer keys."""

    axis: int


@dataclass(frozen=True)
class Smallest(Tag):
    """The first few positions of a `MergeSort`."""

    axis: int


@dataclass(frozen=True)
class RunningSum(Tag):
    axis: int


@dataclass(frozen=True)
class ErrorFlag(Tag):
    """Non-zero if a run-time check has failed."""


@dataclass(frozen=True)
class Scatter(Tag):
    """Copies its first operand, and then makes one store at each step of each lane."""


@dataclass(frozen=True)
class InPlace(Tag):
    """Writes to its first operand, and sets its last if a value that it writes is not tame."""

    is_state: bool  # Then nothing else has written to the operand unseen.


@dataclass(frozen=True)
class Private(Tag):
    """A copy that shares its memory with nothing, since it may be written to in place."""


@dataclass(frozen=True)
class ForHost(Tag):
    """Copies a value that the host is about to read."""


@dataclass(frozen=True)
class AwaitsBias(Tag):
    """Rounds a product to 16 bits. A bias is added to the operand, as eager rounds only once."""


@dataclass(frozen=True)
class AwaitsCorrection(Tag):
    """Rounds a float64 variance or deviation. `unbiased` scales the operand, likewise."""


@dataclass(frozen=True)
class Dequantize(Tag):
    """`(codes - zero) * scale`, of operands in the order codes, scale, zero."""

    axis: int  # The one along which a scale or a zero point varies.


def tag_of(kernel: tirx.PrimFunc) -> Tag | None:
    if _KEY not in kernel.attrs:
        return None
    name, fields = json.loads(kernel.attrs[_KEY])
    return {kind.__name__: kind for kind in Tag.__subclasses__()}[name](**fields)
