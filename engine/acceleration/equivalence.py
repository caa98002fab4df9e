"""Verifies an optimized backbone against the eager model, so that an edit to the model is never silently ignored."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..training import rng

BackboneFunction = Callable[[Tensor], Tensor]

# Two correct implementations round differently. The default bound on their difference is
# ROUNDING_ERROR_FACTOR * (estimated rounding error) + RELATIVE_TOLERANCE * (norm of the expected value).
ROUNDING_ERROR_FACTOR = 2.0
RELATIVE_TOLERANCE = 0.01


class EquivalenceError(Exception):
    """The optimized backbone does not compute the same function as the model."""


def verify_equivalence(
    optimized: BackboneFunction,
    eager: BackboneFunction,
    model: nn.Module,
    images: Tensor,
    tolerance: float | None = None,
) -> None:
    """Raise EquivalenceError unless `optimized` gives the outputs, gradients and running statistics of `eager`.

    Both must use the parameters and buffers of `model`, which remains unchanged. `tolerance` is relative to the norm of
    each quantity. Without it, the rounding error is estimated by perturbing `images` by one machine epsilon.
    """
    expected = _compute_quantities(eager, model, images)
    actual = _compute_quantities(optimized, model, images)
    if tolerance:
        perturbed = expected
    else:
        perturbed = _compute_quantities(eager, model, images * (1 + torch.finfo(images.dtype).eps))
    for name, expected_value in expected.items():
        expected_norm = _compute_norm(expected_value)
        error = _compute_norm(actual[name] - expected_value)
        rounding_error = _compute_norm(perturbed[name] - expected_value)
        max_error = ROUNDING_ERROR_FACTOR * rounding_error + (tolerance or RELATIVE_TOLERANCE) * expected_norm
        if not error <= max_error:  # also true for NaN
            raise EquivalenceError(
                f"the {name} differ from those of the eager model by {error / (expected_norm or 1):.2%}"
            )


def _compute_norm(tensor: Tensor) -> float:
    # The squared outputs of a deep, untrained network can overflow float32.
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()


def _compute_quantities(backbone: BackboneFunction, model: nn.Module, images: Tensor) -> dict[str, Tensor]:
    """Run a forward and a backward pass, restore the buffers of `model`, and return each quantity as a flat vector."""
    dtype = torch.promote_types(images.dtype, torch.float32)
    # `.data` hides the in-place changes from autograd, which may have saved the buffers in a previous pass of the step.
    buffers = [buffer.data for buffer in model.buffers()]
    saved_buffers = [buffer.clone() for buffer in buffers]
    inputs = images.detach().requires_grad_(images.requires_grad)
    leaves = [tensor for tensor in (inputs, *model.parameters()) if tensor.requires_grad]
    try:
        with rng.fork_rng(images.device):
            features = backbone(inputs).to(dtype)
            direction = torch.randn(features.shape, generator=torch.Generator().manual_seed(0)).to(features)
            if features.requires_grad:
                # With `direction` as `grad_outputs`, PyTorch would import SymPy to check its shape, which is slow.
                gradients = list(torch.autograd.grad((features * direction).sum(), leaves, materialize_grads=True))
            else:
                gradients = [torch.zeros_like(tensor) for tensor in leaves]
        buffer_updates = [
            buffer - saved for buffer, saved in zip(buffers, saved_buffers, strict=True) if buffer.is_floating_point()
        ]
    finally:
        for buffer, saved in zip(buffers, saved_buffers, strict=True):
            buffer.copy_(saved)

    # The input gradient is compared separately, because the parameter gradients would dominate a joint norm.
    input_gradient_count = int(inputs.requires_grad)
    quantities = {
        "outputs": [features.detach()],
        "input gradients": gradients[:input_gradient_count],
        "parameter gradients": gradients[input_gradient_count:],
        "running statistics": buffer_updates,
    }
    return {
        name: torch.cat([tensor.flatten().to(dtype) for tensor in tensors])
        for name, tensors in quantities.items()
        if tensors
    }
