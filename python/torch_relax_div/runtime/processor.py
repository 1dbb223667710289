"""Compares the instructions that a library may use with those that this processor has."""

from collections.abc import Iterable

import torch


def _spelling(feature: str) -> str:
    """LLVM writes "sse4.1" and "fma" for torch's "sse4_1" and "fma3"."""
    return (
        "fma" if feature == "fma3" else feature.replace("_", "").replace(".", "").replace("-", "")
    )


def architecture() -> str:
    return str(torch.cpu.get_capabilities()["architecture"]).replace("arm64", "aarch64")


def missing_features(features: Iterable[str]) -> list[str]:
    absent = {
        _spelling(name) for name, value in torch.cpu.get_capabilities().items() if value is False
    }
    return sorted(feature for feature in features if _spelling(feature) in absent)
