"""The ResNet backbone as a list of layers, and the order of the kernel launches in its forward and backward passes."""

from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .batch_norm import allocate_sums, apply_batch_norm, compute_batch_norm_gradients, compute_pool_gradient
from .convolution import compute_inference_layer, compute_input_gradient, compute_weight_gradients, convolve
from .shortcut import AVERAGE, IDENTITY, NONE, SUBSAMPLE

DOWNSAMPLING_SHORTCUTS = {"subsample": SUBSAMPLE, "average": AVERAGE}


class Layer(NamedTuple):
    """relu(norm(conv(x)) + shortcut), where the shortcut starts at the input of the previous layer."""

    conv: nn.Conv2d
    norm: nn.BatchNorm2d
    shortcut_type: int = NONE.value


class SavedTensors(NamedTuple):
    """The tensors that the forward pass of a layer saves for its backward pass."""

    out: Tensor
    y: Tensor
    moments: Tensor
    backward_sums: Tensor


def list_layers(model: Any) -> list[Layer]:
    layers = [Layer(model.conv1, model.bn1)]
    for block in (*model.layer1, *model.layer2, *model.layer3):
        shortcut_type = IDENTITY if block.stride == 1 else DOWNSAMPLING_SHORTCUTS[block.shortcut]
        layers += [Layer(block.conv1, block.bn1), Layer(block.conv2, block.bn2, shortcut_type.value)]
    return layers


def list_parameters(layers: list[Layer]) -> list[Tensor]:
    return [parameter for conv, norm, _ in layers for parameter in (conv.weight, norm.weight, norm.bias)]


@torch.no_grad()
def compute_inference_features(layers: list[Layer], images: Tensor) -> Tensor:
    x = previous_input = images
    for (conv, norm, shortcut_type), weight in zip(layers, _cast_weights(layers, images.dtype), strict=True):
        out = compute_inference_layer(x, weight, conv.stride[0], norm, previous_input, shortcut_type)
        previous_input, x = x, out
    return _pool_features(x)


class TrainingFunction(torch.autograd.Function):
    """Computes the features from `(layers, images, *list_parameters(layers))`, normalized with batch statistics.

    No layer depends on a weight gradient, so those are computed last. Layers of equal shape store their x and dy in
    one stacked tensor each, so that a single launch covers all of them.
    """

    @staticmethod
    def forward(ctx: Any, layers: list[Layer], images: Tensor, *parameters: Tensor) -> Tensor:
        weights = _cast_weights(layers, images.dtype)
        x_stacks, last_output = _allocate_activations(layers, images)
        activations = [x for stack in x_stacks for x in stack] + [last_output]
        sums = allocate_sums(2 * len(layers), last_output.shape[3], images.device)
        saved = []
        for i, (conv, norm, shortcut_type) in enumerate(layers):
            forward_sums, backward_sums = sums[2 * i], sums[2 * i + 1]
            y = convolve(activations[i], weights[i], conv.stride[0], forward_sums)
            moments = apply_batch_norm(y, activations[i + 1], forward_sums, norm, activations[i - 1], shortcut_type)
            saved.append(SavedTensors(activations[i + 1], y, moments, backward_sums))
        batch_counters: list[Any] = [layer.norm.num_batches_tracked for layer in layers]
        torch._foreach_add_(batch_counters, 1)
        ctx.forward_state = layers, weights, x_stacks, saved
        return _pool_features(last_output)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_features: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.forward_state is None:
            raise RuntimeError("Fused kernels support only one backward pass per forward pass.")
        layers, weights, x_stacks, saved = ctx.forward_state
        ctx.forward_state = None
        stack_ends = accumulate(len(stack) for stack in x_stacks)
        dy_stacks = [x.new_empty(len(x), *saved[end - 1].y.shape) for x, end in zip(x_stacks, stack_ends, strict=True)]
        dys = [dy for stack in dy_stacks for dy in stack]

        d_norms: list[tuple[Tensor, Tensor]] = []
        dz = compute_pool_gradient(d_features.contiguous(), *saved[-1])
        next_dz, next_shortcut_type = dz, NONE.value
        for i in reversed(range(len(layers))):
            _, y, moments, sums = saved[i]
            d_norms.insert(0, compute_batch_norm_gradients(dz, dys[i], y, moments, sums, layers[i].norm.weight))
            if i > 0:
                previous_dz = compute_input_gradient(dys[i], weights[i], next_dz, next_shortcut_type, *saved[i - 1])
                next_dz, next_shortcut_type = dz, layers[i].shortcut_type
                dz = previous_dz

        d_weights = [d_weight for stack in map(compute_weight_gradients, x_stacks, dy_stacks) for d_weight in stack]
        gradients = []
        for d_weight, (d_gamma, d_beta) in zip(d_weights, d_norms, strict=True):
            # The permuted gradient has the strides of its channels_last parameter, so autograd does not copy it.
            gradients += [d_weight.permute(0, 3, 1, 2), d_gamma, d_beta]
        return None, None, *gradients


def _cast_weights(layers: list[Layer], dtype: torch.dtype) -> list[Tensor]:
    """Return every convolution weight as (C_OUT, 3, 3, C_IN) in `dtype`, using two launches in total."""
    weights = [layer.conv.weight.permute(0, 2, 3, 1) for layer in layers]
    flat_weights = torch.cat([weight.flatten() for weight in weights]).to(dtype)
    chunks = flat_weights.split([weight.numel() for weight in weights])
    return [chunk.view(weight.shape) for chunk, weight in zip(chunks, weights, strict=True)]


def _allocate_activations(layers: list[Layer], images: Tensor) -> tuple[list[Tensor], Tensor]:
    """Allocate the layer inputs, stacked by weight shape, and the last output. The first stack is `images` itself."""
    stacks, size = [images[None]], images.shape[1]
    for _, group in groupby((layer.conv for layer in layers[1:]), lambda conv: conv.weight.shape):
        convs = list(group)
        stacks.append(images.new_empty(len(convs), len(images), size, size, convs[0].in_channels))
        size //= convs[0].stride[0]
    return stacks, images.new_empty(len(images), size, size, layers[-1].conv.out_channels)


def _pool_features(out: Tensor) -> Tensor:
    return out.mean((1, 2), dtype=torch.float32)
