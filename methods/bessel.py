"""The modified Bessel function of the first kind, for the von Mises-Fisher distribution.

PyTorch implements only orders 0 and 1. This version has no data-dependent branch, so it never synchronizes the device.
"""

import functools
import math
from typing import Any

import torch
from numpy.polynomial import Polynomial
from torch import Tensor

# From this order on, the error of the expansion is below 1e-7. Lower orders use a downward recurrence.
MIN_EXPANSION_ORDER = 30


def compute_log_scaled_bessel(order: float, squares: Tensor) -> Tensor:
    """Return log(I_order(x) / x^order) for `squares` = x². It is finite and smooth at 0. Use float64 for large x."""
    return _LogBessel.apply(order, squares)


class _LogBessel(torch.autograd.Function):
    """With G_v = I_v(x) / x^v, the derivative of log G_v with respect to x² is G_(v+1) / (2 G_v)."""

    @staticmethod
    def forward(ctx: Any, order: float, squares: Tensor) -> Tensor:
        step_count = max(0, math.ceil(MIN_EXPANSION_ORDER - order))
        value = _evaluate_debye_expansion(order + step_count, squares)
        ratio = (_evaluate_debye_expansion(order + step_count + 1, squares) - value).exp_()
        for step in range(step_count, 0, -1):  # G_(v−1) = 2v G_v + x² G_(v+1)
            ratio = (2 * (order + step) + squares * ratio).reciprocal_()
            value -= ratio.log()
        ctx.save_for_backward(ratio)
        return value

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        (ratio,) = ctx.saved_tensors
        return None, gradient * ratio / 2


def _evaluate_debye_expansion(order: float, squares: Tensor) -> Tensor:
    """Evaluate Debye's expansion for a large order, which is uniform in x (DLMF, section 10.41)."""
    root = (squares + order**2).sqrt_()
    p = order / root
    series = torch.zeros_like(p)
    for coefficient in reversed(_compute_series_coefficients(order)):
        series.mul_(p).add_(coefficient)
    return root - order * (order + root).log_() + (series / (2 * math.pi * root).sqrt_()).log_()


@functools.cache
def _compute_series_coefficients(order: float) -> list[float]:
    """Return the coefficients of Σ_k U_k(p) / order^k for k ≤ 3, in ascending powers of p."""
    p = Polynomial([0, 1])
    total = term = Polynomial([1])
    for _ in range(3):
        term = (p**2 * (1 - p**2) * term.deriv() / 2 + ((1 - 5 * p**2) * term).integ() / 8) / order
        total = total + term
    return total.coef.astype(float).tolist()
