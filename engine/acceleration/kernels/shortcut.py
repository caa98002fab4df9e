"""The shortcut of a residual block and its gradient, as device functions for the other kernels.

The shortcut type is a run-time argument, so that both layers of every block in a stage share one compiled kernel.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

NONE, IDENTITY, SUBSAMPLE, AVERAGE = map(constexpr, range(4))


@triton.jit
def _is_type(shortcut_type: tensor, EXPECTED_TYPE: constexpr, pixel: tensor) -> tensor:
    """Return `shortcut_type == EXPECTED_TYPE` in the shape of `pixel`.

    Triton's interpreter broadcasts a scalar comparison to int32, which version 3.9 rejects as a mask. Broadcasting
    before the comparison avoids that, and compiles to the same code.
    """
    return tl.full(pixel.shape, shortcut_type, tl.int32) == EXPECTED_TYPE


@triton.jit
def load_shortcut(
    block_input: tensor, shortcut_type: tensor, pixel: tensor, mask: tensor, C: constexpr, SIZE: constexpr
) -> tensor:
    """Load the residual that the shortcut adds at `pixel` of a block's output, which is (N, SIZE, SIZE, C)."""
    channel = tl.arange(0, C)[None, :]
    residual = tl.load(block_input + pixel * C + channel, mask & _is_type(shortcut_type, IDENTITY, pixel), 0.0)
    if C > 16:  # noqa: SIM102 (a compile-time condition: the first stage never downsamples)
        if shortcut_type >= SUBSAMPLE:
            # The input has twice the height and width, and its C/2 channels map to the central output channels.
            top_left = block_input + (pixel // SIZE * 4 * SIZE + pixel % SIZE * 2) * (C // 2) + (channel - C // 4)
            central_mask = mask & (channel >= C // 4) & (channel < 3 * C // 4)
            residual = tl.load(top_left, central_mask, 0.0)
            if shortcut_type == AVERAGE:
                window_sum = residual.to(tl.float32)
                for i in range(1, 4):
                    window_sum += tl.load(top_left + i // 2 * SIZE * C + i % 2 * (C // 2), central_mask, 0.0)
                residual = (window_sum / 4).to(residual.dtype)
    return residual


@triton.jit
def load_shortcut_gradient(
    d_block: tensor, shortcut_type: tensor, pixel: tensor, mask: tensor,
    C: constexpr, SIZE: constexpr, STRIDE: constexpr,
) -> tensor:  # fmt: skip
    """Load the gradient that the shortcut passes from `d_block` to `pixel` of the block's input, (N, SIZE, SIZE, C)."""
    channel = tl.arange(0, C)[None, :]
    if STRIDE == 1:
        gradient = tl.load(d_block + pixel * C + channel, mask & _is_type(shortcut_type, IDENTITY, pixel), 0.0)
    else:
        row, column = pixel // SIZE, pixel % SIZE
        output_pixel = row // 2 * (SIZE // 2) + column // 2
        is_used = _is_type(shortcut_type, AVERAGE, pixel) | ((row % 2 == 0) & (column % 2 == 0))
        gradient = tl.load(d_block + output_pixel * (2 * C) + C // 2 + channel, mask & is_used, 0.0).to(tl.float32)
        gradient *= tl.where(shortcut_type == AVERAGE, 0.25, 1.0)
    return gradient
