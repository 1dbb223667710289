"""Instructions that add several products of narrow numbers to each 32-bit lane of a tile.

Without one, a tile takes one multiply-add for each step, on weights that are widened first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tvm import DataType, tirx

from ...ir.scalar import Scalar, to_bits


def packed_word(values: Sequence[Scalar], dtype: str) -> Scalar:
    """An int32 that holds them as that dtype, the first in its lowest bits."""
    width = DataType(dtype).bits
    codes = (to_bits(x) >> 16 if dtype == "bfloat16" else x.astype("int32") for x in values)
    return reduce(
        tirx.bitwise_or, ((x & (1 << width) - 1) << width * n for n, x in enumerate(codes))
    )


@dataclass(frozen=True)
class Dot:
    weight: str  # The dtype in memory.
    feature: str  # LLVM's name for the instruction set.
    vector_bytes: int
    left: str  # The dtype that the instruction reads. A narrower weight is widened to it.
    intrinsic: str
    accumulates: bool = True  # If not, it takes no total, and an addition follows.
    unless: str | None = None  # The feature of processors on which it is no quicker.

    @property
    def steps(self) -> int:
        return 4 // DataType(self.left).itemsize

    @property
    def total(self) -> str:
        return "float32" if self.weight == "bfloat16" else "int32"

    @property
    def word(self) -> str:
        """The dtype that holds a lane's weights."""
        return f"int{DataType(self.weight).bits * self.steps}"

    def add(self, total: Scalar, left: Scalar, right: Scalar) -> Scalar:
        """`left` and `right` are words."""
        return tirx.call_pure_extern(self.total, self.intrinsic, total, left, right)


# The first that fits is taken. AVX2's instruction for bytes is left out, as it saturates.
DOTS = [
    Dot("int8", "avx512vnni", 64, "uint8", "llvm.x86.avx512.vpdpbusd.512"),
    Dot("int8", "avx512bw", 64, "int16", "llvm.x86.avx512.pmaddw.d.512", accumulates=False),
    Dot("int8", "avxvnni", 32, "uint8", "llvm.x86.avx512.vpdpbusd.256"),
    Dot("int8", "avx2", 32, "int16", "llvm.x86.avx2.pmadd.wd", accumulates=False),
    Dot("int8", "dotprod", 16, "int8", "llvm.aarch64.neon.sdot.v4i32.v16i8"),
    Dot(
        "bfloat16", "avx512bf16", 64, "bfloat16", "llvm.x86.avx512bf16.dpbf16ps.512",
        unless="amx-bf16",
    ),
]  # fmt: skip
BY_INTRINSIC = {dot.intrinsic: dot for dot in DOTS}
