"""Compiles a causal language model of `transformers`, with a cache that is written in place."""

from typing import Any

import torch
from torch.export import Dim
from transformers import Cache, DynamicCache, StaticLayer
from transformers.cache_utils import DynamicLayer

from ..errors import TranslationError
from ..runtime.generation import TextGenerator
from .compiler import compile

_CAPACITY = 4096
_LONGEST_PIECE = 512  # Tokens. A longer prompt is read in pieces, which bounds the memory for it.


class _Layer(StaticLayer):
    """All layers write at one position, which the caller keeps."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, start: torch.Tensor):
        super().__init__(keys.shape[2])
        self.keys, self.values, self.cumulative_length = keys, values, start
        self.is_initialized = True

    def update(
        self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any
    ) -> tuple[Any, Any]:
        places = (
            torch.arange(key_states.shape[2], device=key_states.device) + self.cumulative_length
        )
        for held, new in ((self.keys, key_states), (self.values, value_states)):
            held[:, :, places] = new
        return self.keys, self.values


class _Step(torch.nn.Module):
    def __init__(self, model: Any, capacity: int):
        super().__init__()
        token, cache = (
            torch.zeros(1, 1, dtype=torch.int64, device=model.device),
            DynamicCache(config=model.config),
        )
        model(token, cache=cache, use_cache=True)
        if not all(isinstance(x, DynamicLayer) and x.is_initialized for x in cache.layers):
            raise TranslationError(
                f"the cache of {type(model).__name__} is not one of keys and values"
            )
        self.model, self.layers = model, range(len(cache.layers))
        for n, layer in enumerate(cache.layers):
            for name in ("keys", "values"):
                _, heads, _, width = (seen := getattr(layer, name)).shape
                self.register_buffer(f"{name}_{n}", seen.new_zeros(1, heads, capacity, width))

    def forward(self, tokens: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        """The logits of the token after these, which follow `start` others."""
        held = (map(self.get_buffer, (f"keys_{n}", f"values_{n}")) for n in self.layers)
        cache = Cache([_Layer(keys, values, start) for keys, values in held])
        return self.model(tokens, cache=cache, use_cache=True, logits_to_keep=1).logits[0, -1]


@torch.no_grad()
def compile_generator(
    model: Any, *, capacity: int | None = None, target: Any = None
) -> TextGenerator:
    """`capacity` is the most tokens of one request, its prompt included."""
    if capacity is None:
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", _CAPACITY)
        capacity = min(positions, _CAPACITY)
    if capacity < 4:
        raise ValueError(f"the capacity must be at least 4 tokens, got {capacity}")
    tokens, start = (torch.zeros(x, dtype=torch.int64, device=model.device) for x in ([1, 2], []))
    shapes = {1: Dim("length", min=1, max=min(capacity - 1, _LONGEST_PIECE))}, None
    exported = torch.export.export(_Step(model, capacity), (tokens, start), dynamic_shapes=shapes)
    return TextGenerator(compile(exported, target=target))
