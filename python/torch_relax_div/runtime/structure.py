"""The containers around a program's outputs, as plain data that can be saved."""

import json
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterator
from typing import Any

Structure = dict[str, Any] | None  # None is a leaf.

_SEQUENCES = {"builtins.tuple": tuple, "builtins.list": list}
_MAPPINGS = {"builtins.dict": dict, "collections.OrderedDict": OrderedDict}


class Record(dict[str, Any]):
    """Stands in for an output class that the loading process has not imported."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, position: Any) -> Any:
        if isinstance(position, str):
            raise KeyError(position)
        return tuple(self.values())[position]


def _class_name(cls: Any) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _as_json(value: Any) -> Any:
    """None for what JSON would not give back as it is."""
    try:
        return value if json.loads(json.dumps(value)) == value else None
    except TypeError:
        return None


def describe(spec: Any) -> Structure:
    """Of one of torch's `TreeSpec`s."""
    if spec.is_leaf():
        return None
    cls: Any = spec.context if spec.type is namedtuple else spec.type
    name, context = _class_name(cls), spec.context
    described = {"class": name, "children": [describe(child) for child in spec.children()]}
    if spec.type is namedtuple:
        return described | {"fields": list(cls._fields)}
    if name in _SEQUENCES:
        return described
    if name in _MAPPINGS:
        if _as_json(context) is None:
            raise ValueError(f"cannot save an output with the keys {context}")
        return described | {"keys": context}
    # A model output's context lists its fields; a dataclass's starts with that list.
    keys = (
        context[0]
        if isinstance(context, list) and context and isinstance(context[0], list)
        else context
    )
    if cls.__module__ == "torch.return_types":
        return described | {"fields": list(cls.__match_args__)}
    if _as_json(context) is None or len(keys) != spec.num_children:
        raise ValueError(f"cannot save an output of type {name}")
    return described | {"keys": keys, "context": context}


def _constructor(structure: dict[str, Any]) -> Callable[[list[Any]], Any]:
    name = structure["class"]
    if name in _SEQUENCES:
        return _SEQUENCES[name]
    if "fields" in structure:
        return namedtuple(name.rpartition(".")[2], structure["fields"])._make  # type: ignore[attr-defined]
    pytree = sys.modules.get("torch.utils._pytree")
    for cls, node in pytree.SUPPORTED_NODES.items() if pytree else ():
        if "context" in structure and _class_name(cls) == name:
            return lambda children: node.unflatten_fn(children, structure["context"])
    return lambda children: _MAPPINGS.get(name, Record)(zip(structure["keys"], children))


def rebuilder(structure: Structure) -> Callable[[Iterator[Any]], Any]:
    """A function that takes the outputs from an iterator and puts them in their containers."""
    if structure is None:
        return next
    construct, children = (
        _constructor(structure),
        [rebuilder(child) for child in structure["children"]],
    )
    return lambda outputs: construct([child(outputs) for child in children])
