"""Complex numbers. Each operator is written in real ones, or torch decomposes it into such."""

from . import arithmetic, fourier, functions, structure

__all__ = ["arithmetic", "fourier", "functions", "structure"]
