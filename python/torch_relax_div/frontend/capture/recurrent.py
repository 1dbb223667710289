"""Export finds a recurrent layer's shapes by running each step, which also fixes its length."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

aten, _COMPOSITE = torch.ops.aten, torch._C.DispatchKey.CompositeImplicitAutograd


def _shapes(steps: Callable[..., Any], x: torch.Tensor, start: Any, *others: Any) -> Any:
    if (
        get_proxy_mode() is not None
        or not isinstance(x, FakeTensor)
        or torch.is_autocast_enabled(x.device.type)
    ):
        return steps(x, start, *others)  # More than the shapes is wanted.
    *_, is_two_way, is_batch_first = others
    parts, order = (
        start if isinstance(start, list | tuple) else [start],
        (is_batch_first, not is_batch_first),
    )
    outputs = x.new_empty(*(x.shape[axis] for axis in order), parts[0].shape[2] * (1 + is_two_way))
    return outputs.permute(*map(int, order), 2), *(y.new_empty(y.shape) for y in parts)


@contextmanager
def shapes_at_once() -> Iterator[None]:
    with ExitStack() as stack:
        for operator in (x.input for x in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)):
            stack.callback(operator._dispatch_cache.clear)
            kernel = partial(_shapes, operator.py_kernels[_COMPOSITE])
            stack.enter_context(patch.dict(operator.py_kernels, {_COMPOSITE: kernel}))
            operator._dispatch_cache.clear()
        yield
