"""Walks a captured graph and emits Relax."""
