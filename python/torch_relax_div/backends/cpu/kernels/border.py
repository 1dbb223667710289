"""The border of a padded tensor, whose inside an epilogue writes."""

from ....ir.function import substitute
from ....ir.scalar import Scalar, literal, negate
from ..graph.nodes import Map
from .kernel import Kernel, to_storage
from .nest import Vector, cover, outer_loops


def write_border(kernel: Kernel, root: Map, pad: Map) -> None:
    """`root` is `pad`, or an elementwise map of it. Its innermost axis is not padded."""
    kernel.end_body()
    with kernel.case(literal(True, "bool")):
        code, axes = kernel.code, [kernel.axis(size) for size in root.shape]
        with kernel.replacing(pad, lambda reader, _: pad.frame.fill(reader)):
            value = kernel.value(lambda: to_storage(kernel.element(root, axes), root.dtype))
        (storage, offset), (*outer, line, last) = kernel.locate(root, axes), root.long_axes
        is_shared = kernel.takes_threads(root.numel - pad.frame.inner.numel)
        with (
            outer_loops(code, [root.shape[axis] for axis in outer], is_shared) as at,
            code.loop(root.shape[line]) as step,
        ):
            known: dict[Scalar, Scalar] = {axes[a]: i for a, i in zip([*outer, line], [*at, step])}

            def store(vector: Vector) -> None:
                with vector.lanes() as lane:
                    values = known | {axes[last]: vector.start + lane}
                    code.store(storage, [substitute(offset, values)], substitute(value, values))

            with code.when(negate(substitute(pad.frame.holds(axes), known))):
                cover(code, root.shape[last], kernel.machine.lanes(), store)
