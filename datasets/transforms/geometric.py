"""Geometric transforms: the random resized crop, rotation, and the random boxes of Cutout and CutMix."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...utils.errors import InputError
from ..images.crops import ASPECT_RATIOS, MAX_CROP_ATTEMPTS, get_fallback_crop_size
from .base import Size, Transform, upload

# Resize weights are multiples of 2**-16 and pixels are integers below 2**8, so the 24-bit significand of float32 holds
# every weighted sum exactly. All devices therefore produce the same bytes, in any order of summation.
WEIGHT_DENOMINATOR = 2**16
CPU_CHUNK_ELEMENTS = 2**18  # keeps the float32 intermediates in the CPU cache
MAX_ROTATION_DEGREES = 15


class RandomResizedCrop(Transform):
    """torchvision's RandomResizedCrop, with antialiased bilinear resizing. A draw is (top, left, height, width).

    `area` bounds the area of the crop, as a fraction of the image. `size` is the side of the square output, or a
    function from the input size to the output size. By default, the output has the size of the input.
    """

    def __init__(self, area: tuple[float, float] = (0.08, 1), size: int | Callable[[Size], Size] | None = None) -> None:
        if not 0 < area[0] <= area[1] <= 1:
            raise InputError(f"area must be (min, max) with 0 < min <= max <= 1, such as (0.08, 1), got {area}.")
        self.area = area
        self.size = size

    def draw(self, rng: np.random.Generator, count: int, size: Size) -> np.ndarray:
        # Each image gets the first random box that fits inside it, or else the largest central box.
        box_sizes = np.tile(get_fallback_crop_size(*size), (count, 1))
        pending = np.arange(count)
        for _ in range(MAX_CROP_ATTEMPTS):
            areas = math.prod(size) * rng.uniform(*self.area, len(pending))
            ratios = np.exp(rng.uniform(math.log(ASPECT_RATIOS[0]), math.log(ASPECT_RATIOS[1]), len(pending)))
            candidates = np.sqrt(np.stack([areas / ratios, areas * ratios], axis=1)).round()
            is_valid = ((candidates > 0) & (candidates <= size)).all(1)
            box_sizes[pending[is_valid]] = candidates[is_valid]
            pending = pending[~is_valid]
        corners = rng.integers(size - box_sizes, endpoint=True)
        corners[pending] = (size - box_sizes[pending]) // 2
        return np.hstack([corners, box_sizes])

    def apply(self, images: Tensor, draws: np.ndarray) -> Tensor:
        count, height, width, _ = images.shape
        output_height, output_width = self.output_size((height, width))
        output = images.new_empty(count, output_height, output_width, 3)
        if not count:
            return output
        tops, lefts, heights, widths = draws.T
        row_indices, row_weights = _compute_resize_filter(tops, heights, output_height)
        column_indices, column_weights = _compute_resize_filter(lefts, widths, output_width)
        chunk_size = max(1, CPU_CHUNK_ELEMENTS // (height * width * 3)) if images.device.type == "cpu" else count
        for start in range(0, count, chunk_size):
            chunk = slice(start, start + chunk_size)
            transposed = _resample_rows(images[chunk].float(), row_indices[chunk], row_weights[chunk]).transpose(1, 2)
            output[chunk] = _resample_rows(transposed, column_indices[chunk], column_weights[chunk]).transpose(1, 2)
        return output

    def output_size(self, size: Size) -> Size:
        if self.size is None:
            return size
        return self.size(size) if callable(self.size) else (self.size, self.size)


def _compute_resize_filter(
    starts: np.ndarray, lengths: np.ndarray, output_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the input indices and weights of each output pixel along one axis. Both are (N, output_length, K).

    The filter is triangular: a weight decreases linearly with the distance between the pixel centers, and reaches 0 at
    the width of one input or output pixel, whichever is larger.
    """
    unique_lengths, inverse = np.unique(lengths, return_inverse=True)
    length = unique_lengths[:, None, None]
    # Coordinates are integers, in units where an input pixel is 2 · output_length wide and an output pixel 2 · length.
    centers = (2 * np.arange(output_length)[:, None] + 1) * length
    radius = 2 * np.maximum(length, output_length)
    first_indices = np.maximum((centers - radius + output_length) // (2 * output_length), 0)
    indices = first_indices + np.arange(math.ceil(radius.max() / output_length))
    weights = np.maximum(radius - abs((2 * indices + 1) * output_length - centers), 0) * (indices < length)
    # Rounding the cumulative sums makes the quantized weights sum to exactly 1.
    cumulative = weights.cumsum(-1)
    weights = np.diff(np.rint(cumulative * WEIGHT_DENOMINATOR / cumulative[..., -1:]), prepend=0) / WEIGHT_DENOMINATOR
    return np.minimum(indices, length - 1)[inverse] + starts[:, None, None], weights.astype(np.float32)[inverse]


def _resample_rows(images: Tensor, row_indices: np.ndarray, weights: np.ndarray) -> Tensor:
    """Compute output[n, r] = round(sum over k of weights[n, r, k] · images[n, row_indices[n, r, k]])."""
    count, height, width, _ = images.shape
    filter_size = weights.shape[-1]
    flat_indices = row_indices + height * np.arange(count)[:, None, None]
    output = F.embedding_bag(
        upload(flat_indices.reshape(-1, filter_size), images.device),
        images.reshape(count * height, width * 3),
        per_sample_weights=upload(weights.reshape(-1, filter_size), images.device),
        mode="sum",
    )
    return output.round_().view(count, -1, width, 3)


class Rotate(Transform):
    """Rotate about the center by up to 15 degrees, as RIDE does, with nearest-neighbor sampling and black fill."""

    def draw(self, rng: np.random.Generator, count: int, size: Size) -> np.ndarray:
        return rng.uniform(-MAX_ROTATION_DEGREES, MAX_ROTATION_DEGREES, count)

    def apply(self, images: Tensor, draws: np.ndarray) -> Tensor:
        height, width = images.shape[1:3]
        angles = np.radians(draws)
        cos, sin = upload(np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32), images.device)[..., None, None]
        center_x, center_y = (width - 1) / 2, (height - 1) / 2
        x = torch.arange(width, device=images.device) - center_x
        y = torch.arange(height, device=images.device)[:, None] - center_y
        source_x = cos * x + (center_x - sin * y)
        source_y = sin * x + (center_y + cos * y)
        return sample_nearest(images, source_x, source_y, fill=0)


def sample_nearest(images: Tensor, source_x: Tensor, source_y: Tensor, fill: int) -> Tensor:
    """Return the pixels nearest to the coordinates (N, H, W), which are overwritten, or `fill` outside the image."""
    count, height, width, _ = images.shape
    columns = source_x.round_().clamp_(-1, width).long()
    rows = source_y.round_().clamp_(-1, height).long()
    # One trailing row and column of padding cover all four edges, since index -1 wraps around.
    padded = F.pad(images, (0, 0, 0, 1, 0, 1), value=fill)
    return padded[torch.arange(count, device=images.device)[:, None, None], rows, columns]


def sample_boxes(rng: np.random.Generator, box_sizes: np.ndarray, image_size: Size) -> np.ndarray:
    """Return one box (top, left, bottom, right) for each (height, width) in `box_sizes`.

    Each box is centered on a uniformly sampled pixel and clipped to the image, so it is often smaller than requested.
    """
    centers = rng.integers(image_size, size=box_sizes.shape)
    return np.hstack([np.maximum(centers - box_sizes // 2, 0), np.minimum(centers + box_sizes // 2, image_size)])


def make_box_mask(boxes: np.ndarray, images: Tensor) -> Tensor:
    """Return a mask (N, H, W, 1) that is True inside the box of each image."""
    top, left, bottom, right = upload(boxes, images.device)[:, :, None, None, None].unbind(1)
    rows = torch.arange(images.shape[1], device=images.device)[:, None, None]
    columns = torch.arange(images.shape[2], device=images.device)[:, None]
    return ((top <= rows) & (rows < bottom)) & ((left <= columns) & (columns < right))
