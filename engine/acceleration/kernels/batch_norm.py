"""Batch norm (Ioffe and Szegedy, 2015) fused with the shortcut and the ReLU, forward and backward.

A layer computes y = conv(x), z = γ (y - μ) / σ + β + shortcut, and out = relu(z). dy and dz are gradients of the loss.
Both passes need two sums per channel over the batch. The kernel that writes y or dz accumulates them, and the next
kernel reads them. The moments of a layer are μ and 1/σ.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from triton.language import constexpr, tensor

from .shortcut import load_shortcut
from .tiles import TILES

SLOTS = constexpr(8)  # partial sums per channel, which reduce contention between atomic additions


def allocate_sums(buffer_count: int, channels: int, device: torch.device) -> Tensor:
    """Allocate zeroed buffers, each for two sums per channel.

    Float64 accumulates float32 terms almost exactly, so the order of the atomic additions has no visible effect.
    """
    return torch.zeros(buffer_count, 2 * SLOTS.value * channels, dtype=torch.float64, device=device)


@triton.jit
def accumulate_sums(sums: tensor, first_terms: tensor, second_terms: tensor, C: constexpr) -> None:
    slot = sums + tl.program_id(0) % SLOTS * 2 * C + tl.arange(0, 2 * C)
    pairs = tl.interleave(tl.sum(first_terms, 0), tl.sum(second_terms, 0))
    tl.atomic_add(slot, pairs.to(tl.float64), sem="relaxed")


@triton.jit
def _load_partial_sums(sums: tensor, C: constexpr) -> tensor:
    """Load all slots. Call this before loading a tile, so that the compiler uses the tile's layout for the results."""
    return tl.load(sums + tl.arange(0, SLOTS * 2 * C).reshape(SLOTS, C, 2))


@triton.jit
def relu(z: tensor) -> tensor:
    return tl.maximum(z, 0.0, propagate_nan=tl.PropagateNan.ALL)  # NaN must propagate, or divergence goes undetected


@triton.jit
def store_relu_gradient(
    dz_pointers: tensor, d_out: tensor, out: tensor, y: tensor, mask: tensor, moments: tensor, sums: tensor,
    C: constexpr,
) -> None:  # fmt: skip
    """Store dz from `d_out`, and accumulate Σ dz and Σ dz (y - μ). `out` must be 0 where `mask` is false."""
    mean = tl.load(moments + tl.arange(0, C))
    dz = tl.where(out > 0, d_out, 0.0).to(out.dtype)
    tl.store(dz_pointers, dz, mask)
    dz = dz.to(tl.float32)
    accumulate_sums(sums, dz, dz * (y.to(tl.float32) - mean[None, :]), C)


@triton.jit(do_not_specialize=["shortcut_type", "pixel_count"])
def _batch_norm_kernel(
    y: tensor, out: tensor, sums: tensor, moments: tensor, gamma: tensor, beta: tensor, running_mean: tensor,
    running_var: tensor, momentum: tensor, eps: tensor, block_input: tensor, shortcut_type: tensor, pixel_count: tensor,
    C: constexpr, SIZE: constexpr, PIXELS: constexpr,
) -> None:  # fmt: skip
    pixel, channel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None], tl.arange(0, C)
    offsets, mask = pixel * C + channel[None, :], pixel < pixel_count
    partial_sums = _load_partial_sums(sums, C)
    y_tile = tl.load(y + offsets, mask)
    scale, shift = tl.load(gamma + channel), tl.load(beta + channel)
    residual = load_shortcut(block_input, shortcut_type, pixel, mask, C, SIZE)

    y_sum, y_squared_sum = tl.split(tl.sum(partial_sums, 0))
    inverse_count = 1.0 / pixel_count.to(tl.float64)
    mean = y_sum * inverse_count
    variance = relu((y_squared_sum * inverse_count - mean * mean).to(tl.float32))
    mean, inverse_std = mean.to(tl.float32), tl.rsqrt(variance + eps)
    z = (y_tile.to(tl.float32) - mean[None, :]) * (scale * inverse_std)[None, :] + shift[None, :] + residual
    tl.store(out + offsets, relu(z), mask)

    if tl.program_id(0) == 0:
        tl.store(moments + channel, mean)
        tl.store(moments + C + channel, inverse_std)
        old_mean, old_var = tl.load(running_mean + channel), tl.load(running_var + channel)
        tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean))
        tl.store(running_var + channel, old_var + momentum * (variance * pixel_count / (pixel_count - 1) - old_var))


def apply_batch_norm(
    y: Tensor, out: Tensor, sums: Tensor, norm: nn.BatchNorm2d, block_input: Tensor, shortcut_type: int
) -> Tensor:
    """Write `out` from `y` and its `sums`, update the running statistics, and return the moments."""
    batch_size, size, _, channels = y.shape
    moments = y.new_empty(2, channels, dtype=torch.float32)
    tile = TILES["batch_norm", channels]
    _batch_norm_kernel[tile.compute_grid(y)](
        y, out, sums, moments, norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.momentum, norm.eps,
        block_input, shortcut_type, batch_size * size**2, channels, size, **tile.get_launch_options(),
    )  # fmt: skip
    return moments


@triton.jit(do_not_specialize=["pixel_count"])
def _batch_norm_gradient_kernel(
    dz: tensor, dy: tensor, y: tensor, moments: tensor, sums: tensor, gamma: tensor, d_gamma: tensor, d_beta: tensor,
    pixel_count: tensor,
    C: constexpr, PIXELS: constexpr,
) -> None:  # fmt: skip
    pixel, channel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None], tl.arange(0, C)
    offsets, mask = pixel * C + channel[None, :], pixel < pixel_count
    partial_sums = _load_partial_sums(sums, C)
    dz_tile, y_tile = tl.load(dz + offsets, mask), tl.load(y + offsets, mask)
    mean, inverse_std = tl.load(moments + channel), tl.load(moments + C + channel)
    scale = tl.load(gamma + channel) * inverse_std

    dz_sum, dz_centered_y_sum = tl.split(tl.sum(partial_sums, 0))
    d_shift, d_scale = dz_sum.to(tl.float32), dz_centered_y_sum.to(tl.float32) * inverse_std
    dz_mean, slope = d_shift / pixel_count, d_scale * inverse_std / pixel_count
    centered_y = y_tile.to(tl.float32) - mean[None, :]
    dy_pointers = dy + offsets
    dy_tile = scale[None, :] * (dz_tile.to(tl.float32) - dz_mean[None, :] - slope[None, :] * centered_y)
    tl.store(dy_pointers, dy_tile, mask)

    if tl.program_id(0) == 0:
        tl.store(d_gamma + channel, d_scale)
        tl.store(d_beta + channel, d_shift)


def compute_batch_norm_gradients(
    dz: Tensor, dy: Tensor, y: Tensor, moments: Tensor, sums: Tensor, gamma: Tensor
) -> tuple[Tensor, Tensor]:
    """Write dy = γ/σ (dz - mean(dz) - ŷ mean(dz ŷ)), where ŷ = (y - μ) / σ. Return the gradients of γ and β."""
    batch_size, size, _, channels = y.shape
    d_gamma, d_beta = torch.empty_like(gamma), torch.empty_like(gamma)
    tile = TILES["batch_norm_gradient", channels]
    _batch_norm_gradient_kernel[tile.compute_grid(y)](
        dz, dy, y, moments, sums, gamma, d_gamma, d_beta, batch_size * size**2, channels, **tile.get_launch_options()
    )
    return d_gamma, d_beta


@triton.jit(do_not_specialize=["pixel_count"])
def _pool_gradient_kernel(
    d_features: tensor, dz: tensor, out: tensor, y: tensor, moments: tensor, sums: tensor, pixel_count: tensor,
    C: constexpr, AREA: constexpr, PIXELS: constexpr,
) -> None:  # fmt: skip
    pixel, channel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None], tl.arange(0, C)[None, :]
    offsets, mask = pixel * C + channel, pixel < pixel_count
    d_out = tl.load(d_features + pixel // AREA * C + channel, mask, 0.0) / AREA
    dz_pointers = dz + offsets
    out_tile, y_tile = tl.load(out + offsets, mask, 0.0), tl.load(y + offsets, mask, 0.0)
    store_relu_gradient(dz_pointers, d_out, out_tile, y_tile, mask, moments, sums, C)


def compute_pool_gradient(d_features: Tensor, out: Tensor, y: Tensor, moments: Tensor, sums: Tensor) -> Tensor:
    """Return dz of the last layer from the gradient of its global average pooling. Accumulate its backward `sums`."""
    batch_size, size, _, channels = y.shape
    dz = torch.empty_like(y)
    tile = TILES["pool_gradient", channels]
    _pool_gradient_kernel[tile.compute_grid(y)](
        d_features, dz, out, y, moments, sums, batch_size * size**2, channels, size**2, **tile.get_launch_options()
    )
    return dz
