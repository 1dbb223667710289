import pytest


def exhaustive(names):
    """Parameters that run only with `-m exhaustive`."""
    return [pytest.param(name, marks=pytest.mark.exhaustive) for name in names]
