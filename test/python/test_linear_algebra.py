"""Operators that check their own results, and complex views that are conjugated lazily."""

import pytest
import torch

import lowtide
from support import assert_agrees, compiled, leaf


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.linalg.solve(a, b).tanh(),
        lambda a, b: torch.linalg.cholesky(a @ a.mT) @ b + torch.linalg.inv(a) @ b,
    ],
)
def test_checked_operators_are_planned(function, dynamic):
    a = (torch.randn(3, 6, 6) + 6 * torch.eye(6)).requires_grad_()
    assert_agrees(function, a, leaf(3, 6, 4), dynamic=dynamic, budget="min")


@pytest.mark.host_assertion
@pytest.mark.parametrize("trains", [False, True])
def test_a_singular_matrix_raises_as_in_eager(trains):
    invert = compiled(lambda a: torch.linalg.inv(a * 2).sum())
    assert invert(torch.eye(4, requires_grad=trains)).item() == 2
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        invert(torch.ones(4, 4, requires_grad=trains))


def test_another_effect_is_planned_and_runs_once():
    calls = []

    @torch.library.custom_op("lowtide_test::count", mutates_args=())
    def count(x: torch.Tensor) -> None:
        calls.append(x.shape)

    count.register_fake(lambda x: None)
    count.register_effect(torch._library.effects.EffectType.ORDERED)

    def function(x):
        count(x.detach())
        return x.sin()

    compiled(function)(leaf(4)).sum().backward()
    assert calls == [(4,)] and lowtide.plans()[0].planned_share == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda z: (z * z.conj()[:, :1]).real,
        lambda z: z.conj().imag[1:] * 3,  # A view that is negated lazily.
        lambda z: torch.nn.functional.softplus(z.conj().imag),  # An operator that decomposes.
        lambda z: torch.lerp(z.conj().imag, z.real, 0.25),
        lambda z: z.conj().conj().imag.sin(),
        lambda z: (z.mH @ z).abs(),
        lambda z: torch.fft.irfft(torch.fft.fft(z) * z.exp()),
        lambda z: z.exp().conj().mT,
        lambda z: z.exp().conj().imag,
        lambda z: torch.polar(z.real.abs(), z.imag),
        lambda z: (z.real * 2j).exp() + z.sum() * (1 - 1j) + torch.full_like(z, 3j) * z,
        lambda z: (z.real.sum() * 1j + z[0, 0] / (2 - 1j)).abs(),
    ],
)
def test_lazily_conjugated_views_are_planned(function):
    assert_agrees(lambda x, y: function(torch.complex(x, y)), leaf(5, 8), leaf(5, 8), budget="min")


def test_the_gradient_of_a_complex_weight():
    z, w = (leaf(5, 8, dtype=torch.complex64) for _ in range(2))
    assert_agrees(lambda z, w: ((z * w).abs(), (z.conj() + 1).imag), z, w)


def test_a_conjugated_view_of_an_input_stays_a_view():
    z = torch.randn(4, dtype=torch.complex64)
    with pytest.warns(lowtide.UnplannedWarning, match="lazily conjugated view"):
        view, _ = compiled(lambda z: (z.conj(), z * 2))(z)
    z.add_(1j)
    assert torch.equal(view, z.conj())


def test_a_conjugated_input_runs_unplanned():
    z = torch.randn(4, dtype=torch.complex64).conj()
    with pytest.warns(lowtide.UnplannedWarning, match="lazily conjugated"):
        assert torch.equal(compiled(lambda z: z.imag * 2)(z), z.imag * 2)
