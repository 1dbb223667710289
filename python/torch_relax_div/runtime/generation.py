"""Streams tokens from a compiled language model."""

import math
import os
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from .module import CompiledModule


def _sample(
    logits: np.ndarray, temperature: float, top_k: int | None, top_p: float, random: Any
) -> int:
    if temperature == 0:
        return int(logits.argmax())
    tokens = np.argsort(-logits)[:top_k]
    totals = np.exp((logits[tokens] - logits[tokens[0]]).astype(float) / temperature).cumsum()
    if not np.isfinite(totals[-1]):
        raise RuntimeError("the logits hold NaN or inf")
    totals = totals[: totals.searchsorted(top_p * totals[-1]) + 1]
    return int(tokens[totals.searchsorted(random.random() * totals[-1])])


class TextGenerator:
    """What `compile_generator` gives. A saved one opens as `TextGenerator(load(path))`."""

    def __init__(self, module: CompiledModule):
        if [x.path for x in module.signature.inputs] != ["tokens", "start"]:
            raise ValueError("the module was not made by compile_generator")
        self.module = module
        self.capacity: int = module.with_fresh_state().state["keys_0"].shape[2]
        self._longest_piece: int = module.signature.inputs[0].shape[1].upper  # type: ignore

    def save(self, path: str | os.PathLike[str]) -> None:
        self.module.save(path)

    def stream(
        self,
        prompt: Any,
        max_tokens: int | None = None,
        *,
        stop: int | Collection[int] = (),
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        seed: int | None = None,
    ) -> Iterator[int]:
        """The tokens that follow a prompt, until one of `stop`, `max_tokens` or a full cache.

        Each request has a cache of its own. A temperature of 0 takes the likeliest token.
        """
        tokens = np.array(prompt.tolist() if hasattr(prompt, "tolist") else prompt)
        tokens = tokens[0] if tokens.ndim == 2 and len(tokens) == 1 else tokens
        if tokens.ndim != 1 or not 0 < len(tokens) < self.capacity or tokens.dtype.kind not in "iu":
            raise ValueError(
                f"expected one prompt of 1 to {self.capacity - 1} token numbers, "
                f"got {tokens.dtype} {list(tokens.shape)}"
            )
        if not (0 <= temperature < math.inf and 0 < top_p <= 1 and (top_k is None or top_k > 0)):
            raise ValueError("expected temperature >= 0, top_k > 0 and 0 < top_p <= 1")
        random = np.random.default_rng(seed)
        room, stops = self.capacity - len(tokens), {stop} if isinstance(stop, int) else set(stop)

        def generate(new: np.ndarray) -> Iterator[int]:
            step, start, framework = self.module.with_fresh_state(), 0, self.module.framework
            for _ in range(room if max_tokens is None else min(room, max_tokens)):
                for first in range(0, len(new), self._longest_piece):
                    arrays = new[None, first : first + self._longest_piece], np.array(start + first)
                    logits = step(*(framework.from_numpy(x, step.device) for x in arrays))
                token = _sample(framework.to_floats(logits), temperature, top_k, top_p, random)
                if token in stops:
                    return
                yield token
                start, new = start + len(new), np.array([token])

        return generate(tokens.astype(np.int64))
