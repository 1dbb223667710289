"""Streams tokens from a compiled language model."""

import math
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from .module import CompiledModule


def _sample(
    logits: torch.Tensor, temperature: float, top_k: int | None, top_p: float, random: Any
) -> int:
    if temperature == 0:
        return int(logits.argmax())
    logits, tokens = logits.float().cpu().topk(min(top_k or len(logits), len(logits)))
    weights = ((logits - logits[0]) / temperature).softmax(0)
    weights[1:][weights.cumsum(0)[:-1] >= top_p] = 0
    return int(tokens[weights.multinomial(1, generator=random)])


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
        prompt: Sequence[int] | torch.Tensor,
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
        tokens = torch.as_tensor(prompt)
        tokens = tokens.squeeze(0) if tokens.ndim == 2 else tokens
        if tokens.ndim != 1 or not 0 < len(tokens) < self.capacity or tokens.is_floating_point():
            raise ValueError(
                f"expected one prompt of 1 to {self.capacity - 1} token numbers, "
                f"got {tokens.dtype} {list(tokens.shape)}"
            )
        if not (0 <= temperature < math.inf and 0 < top_p <= 1 and (top_k is None or top_k > 0)):
            raise ValueError("expected temperature >= 0, top_k > 0 and 0 < top_p <= 1")
        random = None if seed is None else torch.Generator().manual_seed(seed)
        room, stops = self.capacity - len(tokens), {stop} if isinstance(stop, int) else set(stop)

        def generate(new: torch.Tensor) -> Iterator[int]:
            step, start = self.module.with_fresh_state(), 0
            for _ in range(room if max_tokens is None else min(room, max_tokens)):
                for piece in new.to(step.device, torch.int64).split(self._longest_piece):
                    logits = step(piece[None], torch.tensor(start, device=step.device))
                    start += len(piece)
                if (token := _sample(logits, temperature, top_k, top_p, random)) in stops:
                    return
                yield token
                new = torch.tensor([token])

        return generate(tokens)
