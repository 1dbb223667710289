"""Complex numbers and Fourier transforms."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan
from torch.export import Dim

import torch_relax_div as trd
from support.c_driver import CModel
from support.harness import assert_like_eager, assert_matches, check, strided
from torch_relax_div.comparison import differences

EDGES = [0.0, -0.0, 1.0, -2.5, 1e-30, 3e38, -1e20, math.inf, -math.inf, math.nan]


def noise(*shape):
    return torch.randn(shape, dtype=torch.complex64)


def on_pairs(function):
    """As a plain build takes and gives complex tensors."""

    def paired(*pairs):
        results = function(*map(torch.view_as_complex, pairs))
        return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results]

    return paired


def test_arithmetic_and_movement():
    def program(a, b):
        moved = torch.cat([a, b.real]).T.flip(0)[1:].conj()
        return a * b + 2j, a / b - b.real, moved, a @ b.mH, a.sum(0), a == b, a.abs(), a.angle()

    check(on_pairs(program), torch.randn(3, 4, 2), torch.randn(3, 4, 2))


def test_division_overflows_where_eagers_does():
    z = torch.complex(*torch.cartesian_prod(*[torch.tensor(EDGES)] * 2).T)
    a, b = z.repeat_interleave(len(z)), z.repeat(len(z))
    ours, eager = map(
        torch.view_as_real, (trd.compile(torch.div, (a, b))(a, b), strided(a) / strided(b))
    )
    bound = eager.nan_to_num(0, 0, 0).abs().amax(1, True) * 3e-7
    assert not differences(ours, eager, [bound])


def test_functions_on_both_sides_of_their_cuts():
    names = "exp log sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh log1p expm1"
    z = torch.complex(*torch.cartesian_prod(*[torch.tensor([0.0, -0.0, 0.3, -0.7, 2, -3])] * 2).T)

    def program(z):
        return [getattr(torch, name)(z) for name in names.split()]

    run = trd.compile(program, (z,))
    for name, ours, wide in zip(names.split(), run(z), program(strided(z.cdouble()))):
        assert torch.allclose(ours, wide.cfloat(), 3e-7, 0, equal_nan=True), name
    with pytest.raises(RuntimeError, match="infinite or huge complex number"):
        run(z + math.inf)


class Rotor(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(noise(3))
        self.register_buffer("phase", torch.ones(3, dtype=torch.complex64))

    def forward(self, z):
        self.phase *= self.weight
        z.add_(1j)
        return z * self.phase, z.real


def test_complex_inputs_outputs_weights_and_state(tmp_path):
    trd.compile(model := Rotor(), (noise(2, 3),)).save(tmp_path / "file")
    run, arrays = trd.load(tmp_path / "file"), trd.load(tmp_path / "file", tensors="numpy")
    with CModel(tmp_path / "file") as in_c, torch.no_grad():
        for z in (noise(2, 3), noise(3, 2).T):
            given = [z.clone() for _ in range(3)]
            results = (
                run(given[0]),
                in_c(given[1]),
                list(map(torch.tensor, arrays(given[2].numpy()))),
            )
            torch.testing.assert_close(list(map(list, results)), [list(model(z))] * 3)
            assert_matches(given, [z] * 3)
    torch.testing.assert_close(run.state["phase"], model.phase)
    assert arrays.state["phase"].dtype == np.complex64
    z = noise(2, 3)
    assert_matches(trd.compile(torch.neg, (z,))(z.conj()), -z.conj())


@pytest.mark.parametrize("length", [1, 12, 61, 400, 1024, 2 * 67])
def test_transforms_of_fixed_lengths(length):
    def program(x):
        half = torch.fft.rfft(x)
        return half, torch.fft.irfft(half * 2, length), torch.fft.ifft(x + 1j, norm="ortho")

    x = torch.randn(3, length)
    others, shapes = [torch.randn(5, length)], [{0: Dim("batch", min=2)}]
    run = trd.compile(program, (x,), dynamic_shapes=shapes)
    for given in (x, *others):
        assert_like_eager(run, program, [given])


def test_an_infinite_term_reaches_both_parts_of_a_sum():
    def program(z, x):
        return [torch.view_as_real(y) for y in (z + x, x + z, z - x, z + math.inf)]

    z, x = noise(19), torch.tensor([1, math.inf, math.nan, -math.inf] * 5)[:19]
    assert_matches(trd.compile(program, (z, x))(z, x), program(z, x))


def test_a_padded_transform_of_a_dynamic_batch_beside_a_write():
    def program(x):
        return torch.fft.hfft(x.mul_(2), 12, 0), torch.fft.rfft(x, 12)

    run = trd.compile(program, (torch.ones(3, 5),), dynamic_shapes=[{1: Dim.AUTO}])
    x = torch.randn(3, 7)
    assert_matches(run(x.clone()), lambda: program(x.clone()))


def test_a_transform_over_no_axis():
    check(lambda x: torch.fft.fftn(x).real, torch.tensor(2.0), builds=["plain"])


def test_a_transform_of_any_length():
    def program(z):
        return [torch.fft.fft(z), torch.fft.irfft(torch.fft.rfft(z.real), z.shape[1])]

    others = [[torch.randn(2, n, 2)] for n in (4, 97, 256)]
    check(on_pairs(program), torch.randn(2, 9, 2), dynamic_shapes=[{1: Dim.AUTO}], others=others)


def test_a_spectrogram_and_back():
    def program(x):
        window = torch.hann_window(64)
        frames = torch.stft(x, 64, 16, window=window, return_complex=True)
        return frames.abs() ** 2, torch.istft(frames, 64, 16, window=window), torch.fft.fft2(x).imag

    check(program, torch.randn(2, 320), builds=["tuned"])


@pytest.mark.parametrize("n", [0, 1, 7, 400])
def test_windows_and_frequencies(n):
    def made(x):
        names = "hann", "hamming", "blackman", "bartlett", "kaiser"
        windows = [getattr(torch, f"{name}_window") for name in names]
        return [
            *(x * window(n, *periodic) for window in windows for periodic in ([], [False])),
            torch.hamming_window(n, True, 0.6, 0.4, dtype=torch.float64),
            torch.kaiser_window(n, False, 3.0, dtype=torch.bfloat16),
            torch.fft.fftfreq(n + 1, 0.3),
            torch.fft.rfftfreq(n + 1, dtype=torch.float64),
        ]

    check(made, torch.ones(n), exact=True)


def test_a_spectrogram_of_any_length():
    def program(x):
        return torch.stft(x, 32, 8, window=torch.hann_window(32), return_complex=True)

    run = trd.compile(program, (torch.randn(2, 90),), dynamic_shapes=[{1: Dim.AUTO}])
    assert_like_eager(run, program, [torch.randn(2, 133)])


@pytest.mark.parametrize("length", [77, 96, 130, 512])
def test_many_transforms_at_once(length):
    def program(x):
        columns = torch.fft.rfft(x.T.contiguous(), dim=0)
        return torch.fft.fft(x), torch.fft.ihfft(x * 2), torch.fft.ifft(x + x.flip(0) * 1j), columns

    x = torch.randn(11, length)
    run, x[3, 5] = trd.compile(program, (x,)), math.nan  # It must stay in its row.
    for ours, eager in zip(run(x), program(x)):
        is_finite = eager.isfinite()
        torch.testing.assert_close(ours.isfinite(), is_finite)
        torch.testing.assert_close(ours[is_finite], eager[is_finite], atol=5e-5, rtol=0)

    def with_one_nan(results):
        """Which part of a result is NaN is open."""
        return [y.masked_fill(y.isnan(), complex(math.nan, math.nan)) for y in results]

    assert_matches(with_one_nan(run(x)), lambda: with_one_nan(program(x)))


def test_complex_numbers_cross_into_branches_and_loops():
    def program(z, w):
        turned = torch.cond(z.real.sum() > 0, lambda x: x * w, lambda x: x + 1j, (z,))
        last, rows = scan(lambda total, x: (total * w + x, total + 1), w * 0, turned)
        return last, rows, z.logcumsumexp(0), z.as_strided((2, 2), (1, 3), 1)

    z, w = noise(4, 3), noise(3)
    run = trd.compile(program, (z, w))
    for given in (z, -z):
        torch.testing.assert_close(run(given, w), program(given, w))
