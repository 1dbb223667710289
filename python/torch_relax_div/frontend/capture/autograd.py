"""Gets the forward and backward ATen graphs of what dynamo captured, from AOTAutograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import is_parameter_freezing
from torch._functorch import config
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch.utils._python_dispatch import _disable_current_modes

from .decompose import without_mkldnn
from .strides import stride_corrections
from .writes import refusing_overlaps, require_faithful_writes


@refusing_overlaps()
def through_autograd(
    module: fx.GraphModule, inputs: Sequence[Any], compile_graph: Callable[[fx.GraphModule], Any]
) -> Callable[..., Any]:
    def compiler(graph: fx.GraphModule, _inputs: Sequence[torch.Tensor]) -> Any:
        with _disable_current_modes():  # Constants have to be real tensors.
            return make_boxed_func(compile_graph(graph))

    def forward(graph: fx.GraphModule, inputs: Sequence[torch.Tensor]) -> Any:
        require_faithful_writes(module, graph)
        return compiler(graph, inputs)

    def inference(graph: fx.GraphModule, inputs: Sequence[torch.Tensor]) -> Any:
        if not is_parameter_freezing():
            return forward(graph, inputs)
        from torch._inductor.freezing import replace_params_with_constants  # Slow to import.

        context: Any = TracingContext.get()
        weights = context.params_flat_unwrap_subclasses
        kept = replace_params_with_constants(graph, weights, context.fw_metadata)
        run = forward(graph, inputs)
        return make_boxed_func(lambda *given: run([given[n] for n in kept]))

    # A backward graph that was compiled later could no longer add guards on sizes.
    with config.patch(force_non_lazy_backward_lowering=True), without_mkldnn():
        return aot_autograd(
            fw_compiler=forward,
            bw_compiler=compiler,
            inference_compiler=inference,
            decompositions=stride_corrections(),
        )(module, inputs)
