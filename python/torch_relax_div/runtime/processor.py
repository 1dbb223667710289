"""Compares what a library needs with what this machine has."""

import re
from collections.abc import Iterable

from . import native

_FEATURES = native.features()


def architecture() -> str:
    return native.ARCHITECTURE


def missing_features(features: Iterable[str]) -> list[str]:
    return sorted(feature for feature in features if _FEATURES.get(feature) is False)


def instruction_sets(features: Iterable[str]) -> int:
    """LLVM's features also say what is quick, and those do not count."""
    return len(_FEATURES.keys() & features)


def libc_of(library: bytes) -> str | None:
    """The latest version of the C library that its symbols name."""
    versions = re.findall(rb"\0GLIBC_(\d+(?:\.\d+)+)(?=\0)", library)
    latest = max(versions, key=lambda x: list(map(int, x.split(b"."))), default=None)
    return latest and f"glibc {latest.decode()}"
