import numpy as np
import pytest
import torch
from scipy.special import gammaln, hyp0f1, ive

from longtail.methods.bessel import compute_log_scaled_bessel

DIMENSIONS = [2, 3, 4, 16, 33, 61, 62, 64, 128, 1024, 2048]


def compute_reference(order, x):
    """Compute log(I_order(x) / x^order) with SciPy, using the power series where I underflows float64."""
    values, underflows = np.empty_like(x), ive(order, x) < 1e-280
    small, large = x[underflows], x[~underflows]
    values[underflows] = np.log(hyp0f1(order + 1, small**2 / 4)) - order * np.log(2) - gammaln(order + 1)
    values[~underflows] = np.log(ive(order, large)) + large - order * np.log(large)
    return values


@pytest.mark.parametrize("dimension", DIMENSIONS)
def test_values_and_gradients_match_scipy(dimension):
    order, x = dimension / 2 - 1, np.geomspace(1e-3, 2e5, 300)
    inputs = torch.tensor(x, requires_grad=True)
    values = compute_log_scaled_bessel(order, inputs**2)
    values.sum().backward()
    np.testing.assert_allclose(values.detach(), compute_reference(order, x), rtol=0, atol=1e-7)
    np.testing.assert_allclose(
        inputs.grad, x * np.exp(compute_reference(order + 1, x) - compute_reference(order, x)), rtol=1e-7
    )


@pytest.mark.parametrize("dimension", DIMENSIONS)
def test_limit_at_zero(dimension):
    order, square = dimension / 2 - 1, torch.zeros((), dtype=torch.float64, requires_grad=True)
    value = compute_log_scaled_bessel(order, square)
    value.backward()
    assert value.item() == pytest.approx(-order * np.log(2) - gammaln(order + 1), abs=1e-7)
    assert square.grad.item() == pytest.approx(1 / (2 * dimension))
