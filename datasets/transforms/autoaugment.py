"""Batched AutoAugment with the CIFAR-10 policy (Cubuk et al., 2019) and torchvision's magnitudes.

The operations map uint8 (N, H, W, 3) to uint8, and take per-image float32 parameters (N, 1, 1, 1), whereas
torchvision's take one parameter per batch. They use only integer arithmetic and single, correctly rounded
floating-point operations (no convolution, matrix product or floating-point sum), so all devices produce the same bytes.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .base import Size, Transform, upload
from .geometric import sample_nearest

# Each image gets one sub-policy: two steps of (operation name, probability, level from 0 to 9).
# This is a copy of torchvision's table, because importing torchvision loads torch._dynamo and would add about 2 s to
# start-up. A test checks that the two are equal.
POLICY = (
    (("Invert", 0.1, 0), ("Contrast", 0.2, 6)),
    (("Rotate", 0.7, 2), ("TranslateX", 0.3, 9)),
    (("Sharpness", 0.8, 1), ("Sharpness", 0.9, 3)),
    (("ShearY", 0.5, 8), ("TranslateY", 0.7, 9)),
    (("AutoContrast", 0.5, 0), ("Equalize", 0.9, 0)),
    (("ShearY", 0.2, 7), ("Posterize", 0.3, 7)),
    (("Color", 0.4, 3), ("Brightness", 0.6, 7)),
    (("Sharpness", 0.3, 9), ("Brightness", 0.7, 9)),
    (("Equalize", 0.6, 0), ("Equalize", 0.5, 0)),
    (("Contrast", 0.6, 7), ("Sharpness", 0.6, 5)),
    (("Color", 0.7, 7), ("TranslateX", 0.5, 8)),
    (("Equalize", 0.3, 0), ("AutoContrast", 0.4, 0)),
    (("TranslateY", 0.4, 3), ("Sharpness", 0.2, 6)),
    (("Brightness", 0.9, 6), ("Color", 0.2, 8)),
    (("Solarize", 0.5, 2), ("Invert", 0.0, 0)),
    (("Equalize", 0.2, 0), ("AutoContrast", 0.6, 0)),
    (("Equalize", 0.2, 0), ("Equalize", 0.6, 0)),
    (("Color", 0.9, 9), ("Equalize", 0.6, 0)),
    (("AutoContrast", 0.8, 0), ("Solarize", 0.2, 8)),
    (("Brightness", 0.1, 3), ("Color", 0.7, 0)),
    (("Solarize", 0.4, 5), ("AutoContrast", 0.9, 0)),
    (("TranslateY", 0.9, 9), ("TranslateY", 0.7, 9)),
    (("AutoContrast", 0.9, 0), ("Solarize", 0.8, 3)),
    (("Equalize", 0.8, 0), ("Invert", 0.1, 0)),
    (("TranslateY", 0.7, 9), ("AutoContrast", 0.9, 0)),
)
PROBABILITIES = np.array([[probability for _, probability, _ in steps] for steps in POLICY])
SIGNS = (-1, 1)
SKIPPED = -1
FILL_VALUE = 128  # the gray of pixels that a geometric operation leaves uncovered


class Operation(NamedTuple):
    """A batched image function, and its parameters for one image."""

    function: Callable[..., Tensor]
    parameters: tuple[float, ...] = ()


class AutoAugment(Transform):
    """A draw holds one integer for each of the two steps: 2 · sub-policy index + sign index, or `SKIPPED`."""

    def draw(self, rng: np.random.Generator, count: int, size: Size) -> np.ndarray:
        subpolicies = rng.integers(len(POLICY), size=count)
        choices = 2 * subpolicies[:, None] + rng.integers(len(SIGNS), size=(count, 2))
        return np.where(rng.random((count, 2)) < PROBABILITIES[subpolicies], choices, SKIPPED)

    def apply(self, images: Tensor, draws: np.ndarray) -> Tensor:
        height, width = images.shape[1:3]
        for step_index, choices in enumerate(draws.T):
            steps = [subpolicy[step_index] for subpolicy in POLICY]
            operations = [
                build_operation(name, level, sign, height, width) for name, _, level in steps for sign in SIGNS
            ]
            images = apply_operations(images, operations, choices)
        return images


def build_operation(name: str, level: int, sign: int, height: int, width: int) -> Operation:
    """Convert a step of the policy to an `Operation`. `sign` is the direction, for operations that have one."""
    strength = sign * level / 9
    match name:
        case "TranslateX":
            return Operation(_apply_affine, (1, 0, -int(strength * width * 150 / 331), 0, 1, 0))
        case "TranslateY":
            return Operation(_apply_affine, (1, 0, 0, 0, 1, -int(strength * height * 150 / 331)))
        case "ShearY":  # about the top left corner, which is half a pixel from the center of the first pixel
            return Operation(_apply_affine, (1, 0, 0, 0.3 * strength, 1, 0.3 * strength / 2))
        case "Rotate":  # about the center
            cos, sin = math.cos(math.radians(30 * strength)), math.sin(math.radians(30 * strength))
            x, y = (width - 1) / 2, (height - 1) / 2
            return Operation(_apply_affine, (cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y))
        case "Posterize":
            return Operation(_posterize, (256 - 2 ** round(4 * level / 9),))
        case "Solarize":
            return Operation(_solarize, (255 * (9 - level) / 9,))
        case "Invert":
            return Operation(_solarize, (0,))
        case "AutoContrast":
            return Operation(_apply_autocontrast)
        case "Equalize":
            return Operation(_equalize)
    return Operation(_ENHANCEMENTS[name], (1 + 0.9 * strength,))


def apply_operations(images: Tensor, operations: list[Operation], choices: np.ndarray) -> Tensor:
    """Apply `operations[choices[i]]` to image i, or leave it unchanged if `choices[i]` is `SKIPPED`.

    The host sorts the images by function, so each function runs once, on a slice whose length the host knows.
    """
    parameter_counts = {function: len(parameters) for function, parameters in operations}
    functions = list(parameter_counts)
    max_count = max(parameter_counts.values())
    parameter_table = np.array(
        [parameters + (0,) * (max_count - len(parameters)) for _, parameters in operations], dtype=np.float32
    )
    function_indices = np.array([functions.index(function) for function, _ in operations], dtype=np.uint8)[choices]
    function_indices[choices == SKIPPED] = len(functions)
    order = np.argsort(function_indices, kind="stable")
    group_sizes = np.bincount(function_indices, minlength=len(functions) + 1).tolist()

    image_groups = list(images.index_select(0, upload(order, images.device)).split(group_sizes))
    sorted_parameters = upload(parameter_table[choices[order]].T, images.device)[..., None, None, None]
    parameter_groups = sorted_parameters.split(group_sizes, dim=1)
    for index, function in enumerate(functions):
        if group_sizes[index]:
            image_groups[index] = function(image_groups[index], *parameter_groups[index][: parameter_counts[function]])
    return torch.cat(image_groups).index_select(0, upload(np.argsort(order), images.device))


def _apply_affine(images: Tensor, xx: Tensor, xy: Tensor, x0: Tensor, yx: Tensor, yy: Tensor, y0: Tensor) -> Tensor:
    """Set output pixel (x, y) to the input pixel nearest to (xx·x + xy·y + x0, yx·x + yy·y + y0)."""
    height, width = images.shape[1:3]
    x = torch.arange(width, device=images.device)[:, None]
    y = torch.arange(height, device=images.device)[:, None, None]
    source_x = xx * x + (xy * y + x0)
    source_y = yx * x + (yy * y + y0)
    return sample_nearest(images, source_x[..., 0], source_y[..., 0], FILL_VALUE)


def _solarize(images: Tensor, threshold: Tensor) -> Tensor:
    """Invert the values that are at least `threshold`."""
    return torch.where(images >= threshold, ~images, images)


def _posterize(images: Tensor, mask: Tensor) -> Tensor:
    """Keep only the bits that are set in `mask`."""
    return images & mask.to(torch.uint8)


def _adjust_brightness(images: Tensor, factor: Tensor) -> Tensor:
    """Blend with black."""
    return _to_uint8(images * factor)


def _adjust_saturation(images: Tensor, factor: Tensor) -> Tensor:
    """Blend with the grayscale image."""
    return _blend(images, _to_grayscale(images), factor)


def _adjust_contrast(images: Tensor, factor: Tensor) -> Tensor:
    """Blend with the mean of the grayscale image."""
    pixel_count = images.shape[1] * images.shape[2]
    mean = _to_grayscale(images).sum((1, 2), keepdim=True).float() * (1 / pixel_count)
    return _blend(images, mean, factor)


def _adjust_sharpness(images: Tensor, factor: Tensor) -> Tensor:
    """Blend with the image blurred by a 3x3 kernel of ones with 5 at the center. Border pixels are not blurred."""
    values = images.short()
    column_sums = values[:, :-2] + values[:, 1:-1] + values[:, 2:]
    total = column_sums[:, :, :-2] + column_sums[:, :, 1:-1] + column_sums[:, :, 2:] + 4 * values[:, 1:-1, 1:-1]
    blurred = images.clone()
    blurred[:, 1:-1, 1:-1] = (total * (1 / 13)).round_()
    return _blend(images, blurred, factor)


def _apply_autocontrast(images: Tensor) -> Tensor:
    """Stretch each channel to the range 0 to 255. A constant channel is unchanged."""
    # Reduce the rows first. Reducing both axes at once, across the channel stride, is much slower on the CPU.
    minimum = images.amin(1, keepdim=True).amin(2, keepdim=True)
    value_range = images.amax(1, keepdim=True).amax(2, keepdim=True) - minimum
    return torch.where(value_range > 0, _to_uint8((images - minimum) * (255 / value_range.clamp(min=1))), images)


def _equalize(images: Tensor) -> Tensor:
    """Equalize each channel's histogram. A channel with fewer than 255 pixels below its maximum is unchanged."""
    values = images.flatten(1, 2).long()
    histogram = values.new_zeros(len(images), 256, 3).scatter_add_(1, values, values.new_ones(()).expand_as(values))
    counts_below = histogram.cumsum(1) - histogram
    step = (counts_below * (histogram > 0)).amax(1, keepdim=True) // 255
    lookup_table = ((counts_below + step // 2) // step.clamp(min=1)).clamp_(max=255).to(torch.uint8)
    return torch.where(step[:, None] > 0, lookup_table.gather(1, values).view(images.shape), images)


def _to_grayscale(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=-1)
    return (0.2989 * red + 0.587 * green + 0.114 * blue).to(torch.uint8)


def _blend(images: Tensor, other: Tensor, factor: Tensor) -> Tensor:
    """Return factor · images + (1 − factor) · other. A factor above 1 extrapolates."""
    return _to_uint8((images * factor).add_(other * (1 - factor)))


def _to_uint8(values: Tensor) -> Tensor:
    return values.clamp_(0, 255).to(torch.uint8)


_ENHANCEMENTS = {
    "Brightness": _adjust_brightness,
    "Color": _adjust_saturation,
    "Contrast": _adjust_contrast,
    "Sharpness": _adjust_sharpness,
}
