"""The CPU pipeline.

`graph` reads a dataflow block as index expressions, and decides which are stored, and how.
`kernels` writes their loops, `llvm` prints them, and `lower` puts them in place.
"""

from dataclasses import replace

from tvm import relax
from tvm.relax.backend import cpu_generic
from tvm.target import Target

from ...passes.shapes import ShareShapes
from ...primitives.traits import Traits, legalize
from ..phases import Phase
from .attention import RaiseAttention
from .fallback import ThreadOuterLoops
from .graph.lift import KEPT
from .lower import Announce, GenerateKernels
from .machine import Machine


def phases(target: Target, lift_params: bool, announce: Announce = lambda *_: None) -> list[Phase]:
    passes, traits = relax.transform, replace(Traits.of(target), fuses=False)
    return [
        Phase(
            "legalize",
            [
                *cpu_generic.library_dispatch_passes(target),
                RaiseAttention(),
                passes.DeadCodeElimination(),
                legalize(replace(traits, lowerings=KEPT)),
                passes.DeadCodeElimination(),
            ],
        ),
        Phase("generate_kernels", [GenerateKernels(Machine.of(target), announce)]),
        Phase(
            "legalize_the_rest",
            [legalize(traits), passes.DeadCodeElimination(), ThreadOuterLoops()],
        ),
        *([Phase("lift_params", [passes.LiftTransformParams()])] if lift_params else []),
        Phase(
            "plan_memory",
            [
                passes.ToNonDataflow(),
                passes.RemovePurityChecking(),
                passes.CallTIRRewrite(),
                passes.StaticPlanBlockMemory(),
                passes.LowerAllocTensor(),
                passes.KillAfterLastUse(),
                passes.LowerRuntimeBuiltin(),
                passes.ComputePrimValue(),
                passes.VMShapeLower(),
                passes.AttachGlobalSymbol(),
                ShareShapes(),
            ],
        ),
    ]
