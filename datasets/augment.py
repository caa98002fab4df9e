"""The registry of augmentations (`data.augment`), and the crop, flip and cutout transforms."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F

from .transforms.autoaugment import AutoAugment
from .transforms.base import Augmentation, Size, Transform, upload
from .transforms.color import ColorJitter, RandomGrayscale
from .transforms.geometric import RandomResizedCrop, Rotate, make_box_mask, sample_boxes


class Crop(Transform):
    """Zero-pad by 1/8 of the image on every edge (4 pixels at 32), then take a random crop of the original size."""

    def draw(self, rng: np.random.Generator, count: int, size: Size) -> np.ndarray:
        return rng.integers([2 * (side // 8) for side in size], size=(count, 2), endpoint=True)

    def apply(self, images: torch.Tensor, draws: np.ndarray) -> torch.Tensor:
        height, width = images.shape[1:3]
        padded = F.pad(images, (0, 0, width // 8, width // 8, height // 8, height // 8))
        return _crop_windows(padded, draws, height, width)


class Zoom(Transform):
    """Take a random crop of 7/8 of each side (224 pixels of 256). The output is not resized."""

    def draw(self, rng: np.random.Generator, count: int, size: Size) -> np.ndarray:
        return rng.integers([side // 8 for side in size], size=(count, 2), endpoint=True)

    def apply(self, images: torch.Tensor, draws: np.ndarray) -> torch.Tensor:
        height, width = self.output_size((images.shape[1], images.shape[2]))
        return _crop_windows(images, draws, height, width)

    def output_size(self, size: Size) -> Size:
        height, width = size
        return height - height // 8, width - width // 8


class Flip(Transform):
    """Flip horizontally with probability 0.5."""

    def draw(self, rng: np.random.Generator, count: int, size: Size) -> np.ndarray:
        return rng.random(count) < 0.5

    def apply(self, images: torch.Tensor, draws: np.ndarray) -> torch.Tensor:
        if _should_process_per_image(images):
            return torch.stack([image.flip(1) if flip else image for image, flip in zip(images, draws, strict=True)])
        return torch.where(upload(draws, images.device)[:, None, None, None], images.flip(2), images)


class Cutout(Transform):
    """Zero a random box with half the image's height and width (16 pixels at 32). DeVries and Taylor, 2017."""

    def draw(self, rng: np.random.Generator, count: int, size: Size) -> np.ndarray:
        return sample_boxes(rng, np.tile(size, (count, 1)) // 2, size)

    def apply(self, images: torch.Tensor, draws: np.ndarray) -> torch.Tensor:
        return images.masked_fill(make_box_mask(draws, images), 0)


def _should_process_per_image(images: torch.Tensor) -> bool:
    """Return True for large images on the CPU, where a copy per image is 3x faster than batched indexing or masking."""
    return images.device.type == "cpu" and len(images) > 0 and images.shape[1] * images.shape[2] >= 128**2


def _crop_windows(images: torch.Tensor, corners: np.ndarray, height: int, width: int) -> torch.Tensor:
    """Crop image i to `height` x `width`, with the top left corner at `corners[i]`."""
    if _should_process_per_image(images):
        crops = [
            image[top : top + height, left : left + width]
            for image, (top, left) in zip(images, corners.tolist(), strict=True)
        ]
        return torch.stack(crops)
    windows = images.unfold(1, height, 1).unfold(2, width, 1).movedim(3, -1)  # a view: (N, top, left, H, W, 3)
    image_indices, tops, lefts = upload(np.vstack([np.arange(len(images)), corners.T]), images.device)
    return windows[image_indices, tops, lefts]


def build_simclr_augmentation(min_area: float = 0.08, size: int | Callable[[Size], Size] | None = None) -> Augmentation:
    """Build SimCLR's CIFAR augmentation (Chen et al., 2020), which has no blur, for contrastive learning."""
    return Augmentation(
        RandomResizedCrop((min_area, 1), size),
        Flip(),
        ColorJitter(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1, probability=0.8),
        RandomGrayscale(probability=0.2),
    )


AUGMENTATIONS: dict[str, Augmentation] = {
    "none": Augmentation(),
    "flip": Augmentation(Flip()),
    "crop": Augmentation(Crop()),
    "crop_flip": Augmentation(Crop(), Flip()),
    "crop_flip_rotate": Augmentation(Crop(), Flip(), Rotate()),
    "zoom_flip": Augmentation(Zoom(), Flip()),
    "resized_crop_flip": Augmentation(RandomResizedCrop(), Flip()),
    "autoaugment": Augmentation(Crop(), Flip(), AutoAugment(), Cutout()),
    "simclr": build_simclr_augmentation(),
}
