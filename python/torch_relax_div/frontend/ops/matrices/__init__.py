"""Factorisations of batches of matrices, real or complex, and what rests on them."""

from . import elimination, indefinite, reflections, spectral

__all__ = ["elimination", "indefinite", "reflections", "spectral"]
