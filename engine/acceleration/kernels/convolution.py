"""3×3 convolutions with padding 1, as matrix products with a patch matrix that is never stored (implicit GEMM).

Activations are (N, SIZE, SIZE, C) and weights are (C_OUT, 3, 3, C_IN). The patch matrix has a row for each output pixel
and a column for each (tap, input channel). A tap is a position in the 3×3 window, with coordinates from -1 to 1.
`batch_norm` defines y, z, the moments and the sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from triton.language import constexpr, tensor

from .batch_norm import accumulate_sums, relu, store_relu_gradient
from .shortcut import load_shortcut, load_shortcut_gradient
from .tiles import TILES


@triton.jit
def _gather(source: tensor, offsets: tensor, mask: tensor, VECTOR_SIZE: constexpr) -> tensor:
    """Load vectors of at most VECTOR_SIZE elements. Pipelined 16-byte loads bypass the L1 cache; shorter ones don't."""
    pointers = source + offsets
    if VECTOR_SIZE < 8:
        pointers = tl.max_contiguous(pointers, (1, VECTOR_SIZE))
    return tl.load(pointers, mask, 0.0)


@triton.jit
def _load_patches(
    x: tensor, pixel: tensor, k: tensor, mask: tensor,
    C: constexpr, SIZE: constexpr, STRIDE: constexpr, VECTOR_SIZE: constexpr,
) -> tensor:  # fmt: skip
    """Load rows `pixel` and columns `k` of the patch matrix of `x`, for an output of width SIZE."""
    INPUT_SIZE: constexpr = SIZE * STRIDE
    tl.static_assert(VECTOR_SIZE == 8 or C % VECTOR_SIZE == 0, "max_contiguous requires that VECTOR_SIZE divides C")
    tap_row, tap_column = k // (3 * C) - 1, k // C % 3 - 1
    row, column = pixel // SIZE % SIZE * STRIDE + tap_row, pixel % SIZE * STRIDE + tap_column
    in_bounds = (row >= 0) & (row < INPUT_SIZE) & (column >= 0) & (column < INPUT_SIZE)
    center = (pixel // SIZE * INPUT_SIZE + pixel % SIZE) * STRIDE
    offsets = center * C + ((tap_row * INPUT_SIZE + tap_column) * C + k % C)
    return _gather(x, offsets, mask & (k < 9 * C) & in_bounds, VECTOR_SIZE)


@triton.jit
def _compute_output_offset(tap: tensor, STRIDE: constexpr) -> tensor:
    """Return (p - tap) / STRIDE - p // STRIDE, which is equal for all input coordinates p where it is an integer."""
    return (STRIDE - 1 - tap) // STRIDE


@triton.jit
def _load_transposed_patches(
    dy: tensor, pixel: tensor, k: tensor, mask: tensor,
    C: constexpr, SIZE: constexpr, STRIDE: constexpr, VECTOR_SIZE: constexpr,
) -> tensor:  # fmt: skip
    """For each `pixel` of an input of width SIZE and each (tap, output channel) `k`, load dy where that tap read it."""
    OUTPUT_SIZE: constexpr = SIZE // STRIDE
    tap_row, tap_column = k // (3 * C) - 1, k // C % 3 - 1
    row, column = pixel // SIZE % SIZE - tap_row, pixel % SIZE - tap_column
    has_output = (row >= 0) & (row < SIZE) & (column >= 0) & (column < SIZE) & ((row | column) & (STRIDE - 1) == 0)
    center = pixel // SIZE // STRIDE * OUTPUT_SIZE + pixel % SIZE // STRIDE
    tap_offset = _compute_output_offset(tap_row, STRIDE) * OUTPUT_SIZE + _compute_output_offset(tap_column, STRIDE)
    return _gather(dy, center * C + (tap_offset * C + k % C), mask & (k < 9 * C) & has_output, VECTOR_SIZE)


@triton.jit
def _convolve_tile(
    x: tensor, weight: tensor, pixel: tensor, mask: tensor,
    C_IN: constexpr, C_OUT: constexpr, SIZE: constexpr, STRIDE: constexpr, COLUMNS: constexpr, VECTOR_SIZE: constexpr,
) -> tensor:  # fmt: skip
    filters = weight + tl.arange(0, C_OUT)[None, :] * (9 * C_IN)
    accumulator = tl.zeros((pixel.shape[0], C_OUT), tl.float32)
    for start in range(0, 9 * C_IN, COLUMNS):
        k = start + tl.arange(0, COLUMNS)
        patches = _load_patches(x, pixel, k[None, :], mask, C_IN, SIZE, STRIDE, VECTOR_SIZE)
        accumulator = tl.dot(patches, tl.load(filters + k[:, None], k[:, None] < 9 * C_IN, 0.0), accumulator)
    return accumulator


@triton.jit(do_not_specialize=["pixel_count"])
def _convolution_kernel(
    x: tensor, weight: tensor, y: tensor, sums: tensor, pixel_count: tensor,
    C_IN: constexpr, C_OUT: constexpr, SIZE: constexpr, STRIDE: constexpr, PIXELS: constexpr, COLUMNS: constexpr,
    VECTOR_SIZE: constexpr,
) -> None:  # fmt: skip
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    mask = pixel < pixel_count
    y_tile = _convolve_tile(x, weight, pixel, mask, C_IN, C_OUT, SIZE, STRIDE, COLUMNS, VECTOR_SIZE)
    y_tile = y_tile.to(y.dtype.element_ty)
    tl.store(y + pixel * C_OUT + tl.arange(0, C_OUT)[None, :], y_tile, mask)
    y_tile = y_tile.to(tl.float32)  # batch norm is applied to the rounded values, so it needs their statistics
    accumulate_sums(sums, y_tile, y_tile * y_tile, C_OUT)


def convolve(x: Tensor, weight: Tensor, stride: int, sums: Tensor) -> Tensor:
    """Return y = conv(x), and add Σ y and Σ y² to `sums`."""
    batch_size, input_size, _, c_in = x.shape
    size, c_out = input_size // stride, len(weight)
    y = x.new_empty(batch_size, size, size, c_out)
    tile = TILES["convolution", c_in, c_out]
    _convolution_kernel[tile.compute_grid(y)](
        x, weight, y, sums, batch_size * size**2, c_in, c_out, size, stride, **tile.get_launch_options()
    )
    return y


@triton.jit(do_not_specialize=["shortcut_type", "pixel_count"])
def _inference_kernel(
    x: tensor, weight: tensor, out: tensor, gamma: tensor, beta: tensor, running_mean: tensor, running_var: tensor,
    eps: tensor, block_input: tensor, shortcut_type: tensor, pixel_count: tensor,
    C_IN: constexpr, C_OUT: constexpr, SIZE: constexpr, STRIDE: constexpr, PIXELS: constexpr, COLUMNS: constexpr,
    VECTOR_SIZE: constexpr,
) -> None:  # fmt: skip
    pixel, channel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None], tl.arange(0, C_OUT)
    mask = pixel < pixel_count
    residual = load_shortcut(block_input, shortcut_type, pixel, mask, C_OUT, SIZE)
    y = _convolve_tile(x, weight, pixel, mask, C_IN, C_OUT, SIZE, STRIDE, COLUMNS, VECTOR_SIZE)
    scale = tl.load(gamma + channel) * tl.rsqrt(tl.load(running_var + channel) + eps)
    shift = tl.load(beta + channel) - tl.load(running_mean + channel) * scale
    z = y * scale[None, :] + shift[None, :] + residual
    tl.store(out + pixel * C_OUT + channel[None, :], relu(z), mask)


def compute_inference_layer(
    x: Tensor, weight: Tensor, stride: int, norm: nn.BatchNorm2d, block_input: Tensor, shortcut_type: int
) -> Tensor:
    """Return relu(norm(conv(x)) + shortcut), normalized with the running statistics."""
    batch_size, input_size, _, c_in = x.shape
    size, c_out = input_size // stride, len(weight)
    out = x.new_empty(batch_size, size, size, c_out)
    tile = TILES["inference", c_in, c_out]
    _inference_kernel[tile.compute_grid(out)](
        x, weight, out, norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.eps, block_input,
        shortcut_type, batch_size * size**2, c_in, c_out, size, stride, **tile.get_launch_options(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["shortcut_type", "pixel_count"])
def _input_gradient_kernel(
    dy: tensor, weight: tensor, d_block: tensor, shortcut_type: tensor, dz: tensor, out: tensor, y: tensor,
    moments: tensor, sums: tensor, pixel_count: tensor,
    C_IN: constexpr, C_OUT: constexpr, SIZE: constexpr, STRIDE: constexpr, PIXELS: constexpr, COLUMNS: constexpr,
    VECTOR_SIZE: constexpr,
) -> None:  # fmt: skip
    pixel, channel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None], tl.arange(0, C_IN)[None, :]
    offsets, mask = pixel * C_IN + channel, pixel < pixel_count
    # These loads are issued before the loop, which hides their latency.
    out_tile, y_tile = tl.load(out + offsets, mask, 0.0), tl.load(y + offsets, mask, 0.0)
    d_residual = load_shortcut_gradient(d_block, shortcut_type, pixel, mask, C_IN, SIZE, STRIDE)
    accumulator = tl.zeros((PIXELS, C_IN), tl.float32)
    for start in range(0, 9 * C_OUT, COLUMNS):
        k = start + tl.arange(0, COLUMNS)
        patches = _load_transposed_patches(dy, pixel, k[None, :], mask, C_OUT, SIZE, STRIDE, VECTOR_SIZE)
        filters = weight + (k % C_OUT * 9 + k // C_OUT)[:, None] * C_IN + channel
        accumulator = tl.dot(patches, tl.load(filters, k[:, None] < 9 * C_OUT, 0.0), accumulator)
    store_relu_gradient(dz + offsets, accumulator + d_residual, out_tile, y_tile, mask, moments, sums, C_IN)


def compute_input_gradient(
    dy: Tensor, weight: Tensor, d_block: Tensor, shortcut_type: int,
    out: Tensor, y: Tensor, moments: Tensor, sums: Tensor,
) -> Tensor:  # fmt: skip
    """Return dz of the previous layer, given `dy` and `weight` of a layer.

    `out`, `y`, `moments` and `sums` belong to the previous layer. If a shortcut starts between the two layers,
    `d_block` is dz of the layer where it ends.
    """
    batch_size, size, _, c_in = y.shape
    c_out, stride = len(weight), size // dy.shape[1]
    dz = torch.empty_like(y)
    tile = TILES["input_gradient", c_in, c_out]
    _input_gradient_kernel[tile.compute_grid(dz)](
        dy, weight, d_block, shortcut_type, dz, out, y, moments, sums, batch_size * size**2,
        c_in, c_out, size, stride, **tile.get_launch_options(),
    )  # fmt: skip
    return dz


@triton.jit(do_not_specialize=["pixel_count"])
def _weight_gradients_kernel(
    x: tensor, dy: tensor, partial_gradients: tensor, pixel_count: tensor,
    C_IN: constexpr, C_OUT: constexpr, SIZE: constexpr, STRIDE: constexpr, ROWS: constexpr, PIXELS: constexpr,
    COLUMNS: constexpr, VECTOR_SIZE: constexpr,
) -> None:  # fmt: skip
    INPUT_SIZE: constexpr = SIZE * STRIDE
    COLUMN_BLOCKS: constexpr = (3 * C_IN + COLUMNS - 1) // COLUMNS
    i = tl.program_id(0) // COLUMN_BLOCKS * ROWS + tl.arange(0, ROWS)  # (tap row, output channel)
    j = tl.program_id(0) % COLUMN_BLOCKS * COLUMNS + tl.arange(0, COLUMNS)  # (tap column, input channel)
    tap_row, tap_column = i[None, :] // C_OUT - 1, j[None, :] // C_IN - 1
    split_index, split_count = tl.program_id(1), tl.num_programs(1)
    layer_index = tl.program_id(2).to(tl.int64)
    x += layer_index * pixel_count * (STRIDE * C_IN)
    dy += layer_index * (pixel_count // STRIDE) * C_OUT
    accumulator = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile_index in range(split_index, tl.cdiv(pixel_count, PIXELS), split_count):
        pixel = tile_index * PIXELS + tl.arange(0, PIXELS)[:, None]  # enumerates (image, row of x, column of dy)
        row, column = pixel // SIZE % INPUT_SIZE - tap_row, pixel % SIZE * STRIDE + tap_column
        dy_mask = (pixel < pixel_count) & (tap_row <= 1) & (row >= 0) & (row < INPUT_SIZE) & (row & (STRIDE - 1) == 0)
        x_mask = (pixel < pixel_count) & (tap_column <= 1) & (column >= 0) & (column < INPUT_SIZE)
        dy_pixel = (pixel // SIZE // STRIDE + _compute_output_offset(tap_row, STRIDE)) * SIZE + pixel % SIZE
        dy_tile = _gather(dy, dy_pixel * C_OUT + i[None, :] % C_OUT, dy_mask, VECTOR_SIZE)
        x_tile = _gather(x, (pixel * STRIDE - 1) * C_IN + j[None, :], x_mask, VECTOR_SIZE)
        accumulator = tl.dot(tl.trans(dy_tile), x_tile, accumulator)
    gradient = partial_gradients + (layer_index * split_count + split_index) * (C_OUT * 9 * C_IN)
    i, j = i[:, None], j[None, :]
    tl.store(gradient + (i % C_OUT * 3 + i // C_OUT) * (3 * C_IN) + j, accumulator, (i < 3 * C_OUT) & (j < 3 * C_IN))


def compute_weight_gradients(x: Tensor, dy: Tensor) -> Tensor:
    """Return the float32 weight gradients of several layers of equal shape, given their stacked `x` and `dy`.

    Shifting dy for the tap rows and x for the tap columns covers all nine taps with six loads per pixel instead of ten.
    """
    layer_count, batch_size, size, _, c_out = dy.shape
    c_in, stride = x.shape[4], x.shape[2] // size
    tile = TILES["weight_gradients", c_in, c_out]
    partial_gradients = x.new_empty(layer_count, tile.splits, c_out, 3, 3, c_in, dtype=torch.float32)
    row_count = max(tile.columns, 64)  # Hopper's matrix instruction requires at least 64 rows
    block_count = triton.cdiv(3 * c_out, row_count) * triton.cdiv(3 * c_in, tile.columns)
    _weight_gradients_kernel[block_count, tile.splits, layer_count](
        x, dy, partial_gradients, batch_size * stride * size**2,
        c_in, c_out, size, stride, row_count, **tile.get_launch_options(),
    )  # fmt: skip
    return partial_gradients.sum(1)
