"""The function that the kernels implement, in eager PyTorch. They replace a model only if it matches this reference."""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....models.batch_norm import list_batch_norms
from ....models.hooks import has_foreign_hooks
from ...training import rng
from ..equivalence import EquivalenceError, verify_equivalence

STAGE_CHANNELS = {"layer1": 16, "layer2": 32, "layer3": 64}
BLOCK_LAYERS = "conv1", "bn1", "conv2", "bn2"


def validate_layers(model: nn.Module) -> None:
    """Raise EquivalenceError if a layer has a hook, or the mode of a batch norm differs from `model.training`."""
    if has_foreign_hooks(model):
        raise EquivalenceError("a layer of the model has a hook, which the kernels would skip")
    for norm in list_batch_norms(model):
        if norm.training != model.training:
            name = next(name for name, module in model.named_modules() if module is norm)
            raise EquivalenceError(
                f"the kernels require {name}.training == model.training, got {norm.training} and {model.training}"
            )


def verify_matches_reference(model: nn.Module) -> None:
    """Raise EquivalenceError unless `model.features`, in the current mode, equals `compute_reference_features`.

    The comparison runs in float64 on the CPU, where even a small edit exceeds the rounding error.
    """
    validate_layers(model)
    model_copy: Any = copy.deepcopy(model).to("cpu", torch.float64)
    generator = torch.Generator().manual_seed(0)
    # At their initial values, the batch norms would hide edits such as a clipped ReLU or a missing bias.
    for norm in list_batch_norms(model_copy):
        for tensor in norm.state_dict().values():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 3, generator=generator)
    images = torch.randn(2, 3, 32, 32, dtype=torch.float64, generator=generator)
    reference = functools.partial(compute_reference_features, model_copy)
    verify_equivalence(reference, model_copy.features, model_copy, images, tolerance=1e-5)

    # An extra buffer or a random draw may have no effect now, but have one in a later step.
    supported_modules = model_copy.linear, *list_batch_norms(model_copy)
    supported_buffer_ids = {id(buffer) for module in supported_modules for buffer in module.buffers()}
    for name, buffer in model_copy.named_buffers():
        if id(buffer) not in supported_buffer_ids:
            raise EquivalenceError(f"the model has the buffer {name}, which the kernels would ignore")
    with rng.fork_rng(), torch.no_grad():
        rng_state = rng.get_state()
        model_copy.features(images)
        if rng.get_state() != rng_state:
            raise EquivalenceError("the model draws random numbers, which the kernels do not")


def compute_reference_features(model: Any, images: Tensor) -> Tensor:
    """Compute the features of an unedited CIFAR ResNet from the parameters and buffers of `model`."""
    x = _apply_conv_norm(images, model.conv1, model.bn1, 16, 1, model.training).relu()
    for stage_name, channels in STAGE_CHANNELS.items():
        for index, block in enumerate(getattr(model, stage_name)):
            if not all(hasattr(block, name) for name in BLOCK_LAYERS):
                raise EquivalenceError(
                    f"the kernels require {stage_name}.{index} to be a residual block, got {type(block).__name__}"
                )
            residual, stride = x, channels // x.shape[1]
            if stride == 2:
                residual = x[:, :, ::2, ::2] if block.shortcut == "subsample" else F.avg_pool2d(x, 2)
                residual = F.pad(residual, (0, 0, 0, 0, channels // 4, channels // 4))
            x = _apply_conv_norm(x, block.conv1, block.bn1, channels, stride, model.training).relu()
            x = (_apply_conv_norm(x, block.conv2, block.bn2, channels, 1, model.training) + residual).relu()
    return x.mean((2, 3))


def _apply_conv_norm(
    x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d, channels: int, stride: int, is_training: bool
) -> Tensor:
    expected_shape = (channels, x.shape[1], 3, 3)
    if conv.weight.shape != expected_shape:
        raise EquivalenceError(
            f"the kernels require a convolution weight of shape {expected_shape}, got {tuple(conv.weight.shape)}"
        )
    if norm.momentum is None:
        raise EquivalenceError("the kernels do not support batch norm with momentum=None")
    y = F.conv2d(x, conv.weight, stride=stride, padding=1)
    running_statistics = norm.running_mean, norm.running_var
    return F.batch_norm(y, *running_statistics, norm.weight, norm.bias, is_training, norm.momentum, norm.eps)
