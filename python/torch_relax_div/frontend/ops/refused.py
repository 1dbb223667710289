"""Operators that are left out on purpose, with the reason that the user sees."""

from ..registry import refuse
from ._prelude import aten

refuse(
    "Poisson, binomial and gamma distributions are not sampled",
    *(aten.poisson, aten.binomial, aten._standard_gamma, aten._sample_dirichlet),
)
refuse(
    "general eigenvalues, least squares and LDL factors are not translated",
    *(aten.linalg_eig, aten._linalg_eigvals, aten.linalg_lstsq),
    *(aten.linalg_ldl_factor_ex, aten.linalg_ldl_solve),
)
