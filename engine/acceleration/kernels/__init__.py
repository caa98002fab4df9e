"""The backbone of the CIFAR ResNets as fused Triton kernels, for NVIDIA GPUs with bfloat16.

With 16 to 64 channels, a layer is bound by kernel launches and memory traffic rather than by arithmetic. The fused
layer takes two launches in the forward pass, two in the backward pass, and one in evaluation.

`convolution`, `batch_norm` and `shortcut` define the kernels, `tiles` their launch configurations, and `backbone` the
order of the launches. `reference` checks that a model computes the function that the kernels implement.
"""

from importlib.util import find_spec

import torch
from torch import Tensor, nn

from ....models.resnet import CifarResNet

MAX_BATCH_SIZE = 2**16  # the kernels index the activations of a layer with 32-bit integers


def supports_model(model: nn.Module, image_size: tuple[int, int]) -> bool:
    """Return whether the kernels support this model type and `image_size`. `reference` detects an edited model."""
    is_narrow_resnet = type(model) is CifarResNet and model.linear.in_features == 64
    return is_narrow_resnet and tuple(image_size) == (32, 32) and find_spec("triton") is not None


def compute_fused_features(model: nn.Module, images: Tensor) -> Tensor:
    """Compute `model.features(images)` in float32, with activations in the dtype of `images`.

    In training mode, this updates the running statistics and is differentiable once with respect to the parameters.
    In evaluation mode, it is not differentiable. A CUDA graph can capture both.
    """
    if len(images) > MAX_BATCH_SIZE:
        raise ValueError(f"Fused kernels require a batch size of at most {MAX_BATCH_SIZE}, got {len(images)}.")

    from . import backbone  # imports Triton, which only a GPU run needs

    layers = backbone.list_layers(model)
    nhwc_images = images.permute(0, 2, 3, 1).contiguous()
    with torch.cuda.device_of(images):
        if model.training:
            return backbone.TrainingFunction.apply(layers, nhwc_images, *backbone.list_parameters(layers))
        return backbone.compute_inference_features(layers, nhwc_images)
