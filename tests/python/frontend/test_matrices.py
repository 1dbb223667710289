import math

import pytest
import torch
from torch import linalg
from torch.export import Dim

import torch_relax_div as trd
from support.harness import assert_like_eager, assert_matches, check


def test_factors_and_solutions_of_any_size():
    def program(a, b):
        positive = a @ a.mT + torch.eye(a.shape[1])
        return (
            (linalg.solve(positive, b), linalg.inv(positive), linalg.det(a), *linalg.slogdet(a)),
            (linalg.cholesky(positive), *linalg.qr(b), *linalg.lu(b), linalg.matrix_exp(a)),
        )

    sizes = {0: Dim.AUTO, 1: Dim.AUTO}
    check(
        program,
        torch.randn(2, 5, 5),
        torch.randn(2, 5, 3),
        dynamic_shapes=(sizes | {2: Dim.AUTO}, sizes),
        others=[(torch.randn(3, 9, 9), torch.randn(3, 9, 3))],
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_singular_vectors_and_eigenvectors_rebuild_the_matrix(dtype):
    def program(a):
        u, values, v = linalg.svd(a)
        spectrum, vectors = linalg.eigh(a @ a.mH - 1)
        rebuilt = (
            u[..., :4] * values[..., None, :] @ v,
            vectors * spectrum[..., None, :] @ vectors.mH,
        )
        return values, spectrum, *rebuilt, u.mH @ u, vectors.mH @ vectors, linalg.pinv(a, rtol=1e-4)

    a = torch.randn(4, 6, 4, dtype=dtype)
    a[1, :, 3], a[2], a[3] = a[1, :, 0], 0, torch.eye(6, 4)  # Too few ranks, and equal values.
    run, bound = trd.compile(program, (a,)), 200 * torch.finfo(dtype).eps
    torch.testing.assert_close(run(a), program(a), atol=bound, rtol=bound)
    with pytest.raises(RuntimeError, match="not finite"):
        run(a * math.nan)


def test_a_pseudoinverse_keeps_the_zeros_between_blocks():
    def program(a):
        return linalg.pinv(a) == 0

    a = torch.block_diag(torch.ones(1, 1), torch.tensor([[1.5, 0.5], [0.5, 1.5]]))
    assert torch.equal(trd.compile(program, (a,))(a), program(a))


@pytest.mark.parametrize("name", ["inv", "cholesky", "solve"])
def test_a_singular_matrix_raises_as_in_eager(name):
    def program(a):
        return linalg.solve(a, a[0, 0]) if name == "solve" else getattr(linalg, name)(a)

    good = torch.eye(2).repeat(3, 1, 1) * 2
    run, bad = trd.compile(program, (good,)), good.index_put((torch.tensor(1),), torch.ones(()))
    for attempt in (program, run):
        with pytest.raises(linalg.LinAlgError, match=r"singular|positive-definite"):
            attempt(bad)
    assert_like_eager(run, program, [good])


def test_failures_are_reported_by_the_forms_that_do_not_raise():
    a = torch.tensor([[[1.0, 2], [2, 4]], [[0, 0], [0, 1]], [[2, 1], [1, 2]]])
    check(lambda a: (linalg.inv_ex(a).info, linalg.cholesky_ex(a).info, linalg.det(a)), a)


@pytest.mark.parametrize(
    ("dtype", "hermitian"), [(torch.float32, False), (torch.cfloat, False), (torch.cfloat, True)]
)
def test_ldl_factors_have_lapacks_pivots(dtype, hermitian):
    def program(a, b):
        factors, pivots, info = linalg.ldl_factor_ex(a, hermitian=hermitian)
        solved = linalg.ldl_solve(factors[1:], pivots[1:], b, hermitian=hermitian)
        return factors, pivots, info, solved

    a, b = torch.randn(9, 7, 7, dtype=dtype), torch.randn(8, 7, 2, dtype=dtype)
    a[0, 2], a[0, :, 2] = 0, 0
    assert (program(a, b)[1] < 0).any()
    ours = trd.compile(program, (a, b))(a, b)
    torch.testing.assert_close(ours, program(a, b), atol=1e-4, rtol=1e-4)
    assert_matches(ours, lambda: program(a, b))


@pytest.mark.skipif(not hasattr(torch.ops.aten, "cholesky"), reason="this torch has removed it")
def test_the_older_cholesky():
    a = torch.randn(2, 4, 4)
    check(lambda a: (torch.cholesky(a), torch.cholesky(a, upper=True)), a @ a.mT + torch.eye(4))
