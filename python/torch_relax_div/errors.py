"""The errors that translation raises, and the text of those raised at run time."""

import re
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass


class TranslationError(RuntimeError):
    """The program could not be translated faithfully."""


class Unsupported(Exception):
    """Raised by a converter to decline a node. The node is then decomposed, or reported."""


class Refused(Unsupported):
    """Declines a node for good, as when eager would not run it. No decomposition is tried."""


@dataclass(frozen=True)
class Refusal:
    """One node that cannot be translated."""

    operator: str
    reason: str
    location: str
    node: str  # Its name in the graph, or that of the branch or loop that holds it.


class UnsupportedOperatorError(TranslationError):
    """Lists every operator of a program that cannot be translated."""

    def __init__(self, refusals: Iterable[Refusal]):
        self.refusals = tuple(refusals)
        super().__init__(self.refusals)

    def __str__(self) -> str:
        groups: dict[tuple[str, str], Counter[str]] = {}
        for refusal in self.refusals:
            groups.setdefault((refusal.operator, refusal.reason), Counter())[refusal.location] += 1
        lines = ["These operators cannot be translated:"]
        for (operator, reason), locations in groups.items():
            count = locations.total()
            lines.append(f"  {operator} ({count} {'use' if count == 1 else 'uses'}): {reason}")
            lines.extend(f"    at {location}" for location in locations)
        return "\n".join(lines)


class DivisionByZero(ZeroDivisionError, RuntimeError):
    """Eager raises a RuntimeError that says "ZeroDivisionError"; either handler catches this."""


class IndexOutOfRange(IndexError, RuntimeError):
    """Eager raises IndexError from some operators and RuntimeError from others."""


_RUNTIME_ERRORS: dict[str, type[Exception]] = {
    "ZeroDivisionError": DivisionByZero,
    "IndexError": IndexOutOfRange,
    "LinAlgError": RuntimeError,  # Torch's, which is one, if torch is there.
    "ValueError": ValueError,
    **{x.__name__: x for x in (RuntimeError, NotImplementedError, MemoryError, OSError)},
}


def check_message(kind: str, text: str) -> str:
    """The message of a failed check, bracketed because TVM puts its own words around it."""
    assert kind in _RUNTIME_ERRORS
    return f"<<{kind}: {text}>>"


def failed_check(error: Exception) -> Exception | None:
    """The Python exception for an error of a runtime, if its text is bracketed so."""
    match = re.search(r"<<((\w+): (.*))>>", str(error), re.DOTALL)
    if match is None or match[2] not in _RUNTIME_ERRORS:
        return None
    if match[2] == "LinAlgError" and (torch := sys.modules.get("torch")):
        return torch.linalg.LinAlgError(match[3])
    return _RUNTIME_ERRORS[match[2]](match[1] if match[2] == "ZeroDivisionError" else match[3])
