"""Color jitter and random grayscale, with torchvision's definitions.

Every floating-point operation is a single, correctly rounded one, so all devices produce the same bytes. The
adjustments modify float32 planes (N, 3, H, W) in the range 0 to 255 in place, which on a CPU is several times faster
than working on channels-last uint8.
"""

import numpy as np
import torch
from torch import Tensor

from .base import Size, Transform, upload

SKIPPED = -1


class ColorJitter(Transform):
    """With `probability`, adjust brightness, contrast, saturation and hue in a random order.

    The first three are scaled by a factor in 1 ± their strength. The hue is shifted by up to `hue` of a full turn.
    A draw holds the four amounts, followed by the indices of the four adjustments in the order of application.
    """

    def __init__(self, brightness: float, contrast: float, saturation: float, hue: float, probability: float) -> None:
        self.strengths = (brightness, contrast, saturation, hue)
        self.probability = probability

    def draw(self, rng: np.random.Generator, count: int, size: Size) -> np.ndarray:
        identity = np.array([1, 1, 1, 0])
        lower_bounds = np.maximum(identity - self.strengths, [0, 0, 0, -0.5])
        amounts = rng.uniform(lower_bounds, identity + self.strengths, (count, 4))
        orders = rng.permuted(np.tile(np.arange(4), (count, 1)), axis=1)
        orders[rng.random(count) >= self.probability] = SKIPPED
        return np.hstack([amounts, orders]).astype(np.float32)

    def apply(self, images: Tensor, draws: np.ndarray) -> Tensor:
        amounts, orders = np.hsplit(draws, 2)
        adjustments = _adjust_brightness, _adjust_contrast, _adjust_saturation, _adjust_hue
        planes = _to_planes(images)
        for step_choices in orders.T:
            for choice, adjust in enumerate(adjustments):
                rows = np.flatnonzero(step_choices == choice)
                if len(rows):
                    index = upload(rows, images.device)
                    amount = upload(amounts[rows, choice], images.device)[:, None, None, None]
                    planes.index_copy_(0, index, adjust(planes.index_select(0, index), amount))
        return torch.stack(planes.round_().to(torch.uint8).unbind(1), dim=-1)


class RandomGrayscale(Transform):
    """With `probability`, replace all three channels by the grayscale image."""

    def __init__(self, probability: float) -> None:
        self.probability = probability

    def draw(self, rng: np.random.Generator, count: int, size: Size) -> np.ndarray:
        return rng.random(count) < self.probability

    def apply(self, images: Tensor, draws: np.ndarray) -> Tensor:
        index = upload(np.flatnonzero(draws), images.device)
        grayscale = _to_grayscale(_to_planes(images.index_select(0, index)))[:, 0].round_().to(torch.uint8)
        return images.index_copy(0, index, torch.stack([grayscale] * 3, dim=-1))


def _to_planes(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2).contiguous().float()


def _to_grayscale(planes: Tensor) -> Tensor:
    red, green, blue = planes.split(1, dim=1)
    return (0.299 * red).add_(0.587 * green).add_(0.114 * blue)


def _blend(planes: Tensor, other: Tensor, factor: Tensor) -> Tensor:
    return planes.mul_(factor).add_(other.mul_(1 - factor)).clamp_(0, 255)


def _adjust_brightness(planes: Tensor, factor: Tensor) -> Tensor:
    return planes.mul_(factor).clamp_(max=255)


def _adjust_contrast(planes: Tensor, factor: Tensor) -> Tensor:
    # Sum integers, because a floating-point sum would depend on the device's order of summation.
    total = _to_grayscale(planes).round_().sum((2, 3), keepdim=True, dtype=torch.int64)
    mean = total.float() * (1 / (planes.shape[2] * planes.shape[3]))
    return _blend(planes, mean, factor)


def _adjust_saturation(planes: Tensor, factor: Tensor) -> Tensor:
    return _blend(planes, _to_grayscale(planes), factor)


def _adjust_hue(planes: Tensor, shift: Tensor) -> Tensor:
    """Rotate the hue by `shift` turns. The maximum and minimum over each pixel's channels are preserved."""
    red, green, blue = planes.split(1, dim=1)
    maximum = red.maximum(green).maximum(blue)
    minimum = red.minimum(green).minimum(blue)
    chroma = maximum - minimum
    # From red to cyan, green rises, then red falls, then blue rises, each by `chroma` over 1/6 of a turn.
    # In the opposite direction, blue rises before green, and the hue is negative.
    distance_from_red = (green - minimum).add_(maximum - red).add_(blue - minimum)
    hue = distance_from_red.div_(chroma.clamp(min=1e-6)).copysign_(green - blue).mul_(1 / 6).add_(shift)
    # A channel equals `maximum` within 1/6 of a turn from its primary hue, and `minimum` beyond 2/6.
    primary_hues = upload(np.array([0, 1 / 3, 2 / 3], np.float32), planes.device)
    distance = torch.sub(hue, primary_hues[:, None, None], out=planes)
    falloff = distance.sub_(distance.round()).abs_().mul_(6).sub_(1).clamp_(0, 1)
    return torch.sub(maximum, falloff.mul_(chroma), out=planes)
