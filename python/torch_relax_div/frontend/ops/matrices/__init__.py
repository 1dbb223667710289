"""Factorisations of batches of matrices, real or complex, and what rests on them."""

from . import elimination, reflections, spectral

__all__ = ["elimination", "reflections", "spectral"]
