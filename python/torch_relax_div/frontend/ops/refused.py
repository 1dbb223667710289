"""Operators that are left out on purpose, with the reason that the user sees."""

from ..registry import refuse
from ._prelude import aten

refuse(
    "eager's eigenvalues come in an order that only LAPACK's own rounding decides; "
    "eigh and svd sort theirs, and are translated",
    aten.linalg_eig,
    aten._linalg_eigvals,
)
