"""The interface of random transforms, which process a batch of uint8 images (N, H, W, 3) with per-image parameters.

Drawing the random parameters is separate from applying them. The host draws them for a full epoch, and any device can
then apply any subset of rows. The result for an image thus depends neither on the device nor on the rest of its batch.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch

Size = tuple[int, int]  # (height, width)


class Transform(ABC):
    """A random transform of a batch of images."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, count: int, size: Size) -> np.ndarray:
        """Draw the random parameters for `count` images of `size`, with one row per image."""

    @abstractmethod
    def apply(self, images: torch.Tensor, draws: np.ndarray) -> torch.Tensor:
        """Transform image i with `draws[i]`, without modifying `images` or synchronizing with the device."""

    def output_size(self, size: Size) -> Size:
        """Return the size of the output for an input of `size`."""
        return size


class Augmentation:
    """A sequence of transforms, applied in order. Its draws are a list with one array per transform."""

    def __init__(self, *transforms: Transform) -> None:
        self.transforms = transforms

    def draw(self, rng: np.random.Generator, count: int, size: Size) -> list[np.ndarray]:
        draws = []
        for transform in self.transforms:
            draws.append(transform.draw(rng, count, size))
            size = transform.output_size(size)
        return draws

    def apply(self, images: torch.Tensor, draws: list[np.ndarray]) -> torch.Tensor:
        for transform, transform_draws in zip(self.transforms, draws, strict=True):
            images = transform.apply(images, transform_draws)
        return images.contiguous()

    def output_size(self, size: Size) -> Size:
        for transform in self.transforms:
            size = transform.output_size(size)
        return size


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy `array` to `device` on the current stream, without synchronizing."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        # A copy from pageable memory may block the host until the GPU has finished all queued work.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
