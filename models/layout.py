"""Convert a model to the channels_last memory format, with workarounds for two oneDNN bugs."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .classifier import Classifier
from .resnet import CifarResNet

# oneDNN processes blocks of 8 channels with AVX2, and of 16 with AVX-512.
_ONEDNN_CHANNEL_BLOCK_SIZE = 16


def convert_to_channels_last(model: Classifier) -> Classifier:
    """Convert `model` in place to channels_last, in which convolutions are fastest on both CPUs and GPUs."""
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    for layer in model.modules():
        if not isinstance(layer, nn.Conv2d):
            continue
        if _has_onednn_overflow(layer):
            # PyTorch selects channels_last if either the weight or the input has that format.
            layer.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
            _ensure_pre_hook(layer, _convert_input_to_contiguous)
        # In a CifarResNet, a strided convolution gets a single pixel only if the image is one or two pixels wide.
        if _is_strided_3x3(layer) and type(model) is not CifarResNet:
            _ensure_pre_hook(layer, pad_single_pixel)
    return model


def pad_single_pixel(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
    """Zero-pad a height or width of 1 to 2, which does not change the output of a strided 3×3 convolution.

    In bfloat16, oneDNN leaves the gradient of a weight uninitialized if that weight is only multiplied by padding.
    """
    height, width = inputs[0].shape[-2:]
    return F.pad(inputs[0], (0, int(width == 1), 0, int(height == 1))) if 1 in (height, width) else None


def _ensure_pre_hook(layer: nn.Module, hook: Callable[..., Tensor | None]) -> None:
    if hook not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(hook)


def _is_strided_3x3(layer: nn.Conv2d) -> bool:
    return (layer.kernel_size, layer.stride, layer.padding, layer.padding_mode) == ((3, 3), (2, 2), (1, 1), "zeros")


def _has_onednn_overflow(layer: nn.Conv2d) -> bool:
    """Return whether `layer` is a strided 1×1 convolution with less than one block of channels, as in RepVGG's stem.

    In channels_last, oneDNN overflows a buffer when it computes the weight gradient of such a layer. The process then
    crashes, hangs or gets a wrong gradient: https://github.com/uxlfoundation/oneDNN/issues/6035
    """
    is_depthwise = layer.groups == layer.in_channels == layer.out_channels > 1  # oneDNN uses a separate kernel.
    has_partial_block = layer.in_channels // layer.groups < _ONEDNN_CHANNEL_BLOCK_SIZE
    return layer.kernel_size == (1, 1) and max(layer.stride) > 1 and has_partial_block and not is_depthwise


def _convert_input_to_contiguous(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    # Unlike contiguous(), clone() also resets the strides of a single-channel input.
    return inputs[0].clone(memory_format=torch.contiguous_format)
