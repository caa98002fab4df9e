"""The launch configuration of each kernel. It affects the speed, and the result only through rounding."""

from typing import Any, NamedTuple

import torch
import triton


class Tile(NamedTuple):
    pixels: int  # rows of the patch matrix per block
    num_warps: int
    columns: int = 0  # columns of the patch matrix per block; 0 for an elementwise kernel
    num_stages: int = 1  # depth of the software pipeline of the loop
    vector_size: int = 8  # maximum number of elements per load of a thread
    splits: int = 1  # number of programs that share the pixels of one weight gradient

    def compute_grid(self, activations: torch.Tensor) -> tuple[int]:
        """Return the launch grid that covers all pixels of `activations`, which is (N, H, W, C)."""
        return (triton.cdiv(activations.shape[:-1].numel(), self.pixels),)

    def get_launch_options(self) -> dict[str, Any]:
        # Floating-point fusion is Triton's default only up to version 3.9, and it affects rounding.
        options = {
            "PIXELS": self.pixels,
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
            "enable_fp_fusion": True,
        }
        if self.columns:
            options |= {"COLUMNS": self.columns, "VECTOR_SIZE": self.vector_size}
        return options


# The key is the kernel and its channel counts: input and output for a convolution. Tuned on an H100.
TILES: dict[tuple[str, *tuple[int, ...]], Tile] = {
    ("convolution", 3, 16): Tile(512, 8, 32, 1, 8),
    ("convolution", 16, 16): Tile(256, 4, 16, 1, 8),
    ("convolution", 16, 32): Tile(128, 4, 32, 3, 8),
    ("convolution", 32, 32): Tile(128, 4, 64, 3, 8),
    ("convolution", 32, 64): Tile(64, 4, 32, 6, 8),
    ("convolution", 64, 64): Tile(64, 8, 64, 4, 8),
    ("inference", 3, 16): Tile(128, 4, 32, 1, 8),
    ("inference", 16, 16): Tile(128, 4, 16, 6, 8),
    ("inference", 16, 32): Tile(128, 4, 32, 3, 8),
    ("inference", 32, 32): Tile(128, 4, 32, 3, 8),
    ("inference", 32, 64): Tile(128, 4, 32, 3, 8),
    ("inference", 64, 64): Tile(128, 8, 64, 4, 8),
    ("input_gradient", 16, 16): Tile(256, 4, 16, 3, 4),
    ("input_gradient", 16, 32): Tile(128, 4, 32, 3, 8),
    ("input_gradient", 32, 32): Tile(128, 4, 32, 3, 8),
    ("input_gradient", 32, 64): Tile(128, 4, 64, 3, 8),
    ("input_gradient", 64, 64): Tile(64, 8, 64, 3, 8),
    ("weight_gradients", 3, 16): Tile(64, 4, 16, 1, 8, 264),
    ("weight_gradients", 16, 16): Tile(64, 4, 64, 1, 8, 105),
    ("weight_gradients", 16, 32): Tile(64, 4, 64, 3, 8, 128),
    ("weight_gradients", 32, 32): Tile(64, 8, 128, 3, 8, 28),
    ("weight_gradients", 32, 64): Tile(64, 4, 64, 3, 8, 32),
    ("weight_gradients", 64, 64): Tile(128, 4, 64, 3, 8, 3),
    ("batch_norm", 16): Tile(128, 4),
    ("batch_norm", 32): Tile(128, 8),
    ("batch_norm", 64): Tile(128, 8),
    ("batch_norm_gradient", 16): Tile(512, 4),
    ("batch_norm_gradient", 32): Tile(256, 4),
    ("batch_norm_gradient", 64): Tile(128, 4),
    ("pool_gradient", 64): Tile(64, 4),
}
