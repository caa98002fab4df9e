"""The crop geometry of the ImageNet pipeline: a random box for training, and a central crop for evaluation."""

import math
import random
from functools import lru_cache
from typing import NamedTuple

from PIL import Image

ASPECT_RATIOS = (3 / 4, 4 / 3)  # the range of width / height of a random box
MAX_CROP_ATTEMPTS = 10

Box = tuple[float, float, float, float]  # (left, top, right, bottom), as in Pillow


class CentralCrop(NamedTuple):
    """The resize and center crop of an evaluation image. The defaults are ImageNet's 224 pixels of 256."""

    share: float = 0.875  # the crop size as a fraction of the image's short side
    interpolation: str = "bilinear"

    def get_resize_side(self, crop_side: int) -> int:
        """Return the short side to which an image is resized before a crop of `crop_side` pixels."""
        # Without the epsilon, share = 224 / 232 could give 231.
        return max(crop_side, math.floor(crop_side / self.share + 1e-6))

    def apply(self, image: Image.Image, height: int, width: int) -> Image.Image:
        """Apply torchvision's Resize and CenterCrop. For speed, only the region inside the crop is resized."""
        short_side = self.get_resize_side(max(height, width))
        resized_width, resized_height = (int(short_side * side / min(image.size)) for side in image.size)
        left, top = round((resized_width - width) / 2), round((resized_height - height) / 2)
        box = scale_box((left, top, left + width, top + height), (resized_width, resized_height), image.size)
        return image.resize((width, height), Image.Resampling[self.interpolation.upper()], box)


@lru_cache(maxsize=32)  # Each box is requested twice: before and after its image is decoded.
def sample_crop_box(seed: int, area_range: tuple[float, float], width: int, height: int) -> Box:
    """Sample a box as torchvision's RandomResizedCrop does: the first random box that fits, else a central one.

    `area_range` bounds the area of the box, as a fraction of the image.
    """
    uniform = random.Random(seed).random  # This is the only method whose sequence is stable across Python versions.
    min_area, max_area = area_range
    min_ratio, max_ratio = ASPECT_RATIOS
    for _ in range(MAX_CROP_ATTEMPTS):
        area = width * height * (min_area + uniform() * (max_area - min_area))
        ratio = min_ratio * (max_ratio / min_ratio) ** uniform()
        box_width, box_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < box_width <= width and 0 < box_height <= height:
            left = int(uniform() * (width - box_width + 1))
            top = int(uniform() * (height - box_height + 1))
            break
    else:
        box_height, box_width = get_fallback_crop_size(height, width)
        left, top = (width - box_width) // 2, (height - box_height) // 2
    return left, top, left + box_width, top + box_height


def get_fallback_crop_size(height: int, width: int) -> tuple[int, int]:
    """Return the (height, width) of the largest box inside the image whose aspect ratio is within `ASPECT_RATIOS`."""
    min_ratio, max_ratio = ASPECT_RATIOS
    return min(height, round(width / min_ratio)), min(width, round(height * max_ratio))


def crop_and_resize(image: Image.Image, box: Box, height: int, width: int) -> Image.Image:
    """Resize `box` bilinearly. As in torchvision, it is cropped first, so that no outside pixel is interpolated in."""
    left, top, right, bottom = box
    x, y = math.floor(left), math.floor(top)
    region = image.crop((x, y, math.ceil(right), math.ceil(bottom)))
    return region.resize((width, height), Image.Resampling.BILINEAR, (left - x, top - y, right - x, bottom - y))


def scale_box(box: Box, old_size: tuple[int, int], new_size: tuple[int, int]) -> Box:
    """Convert `box` from an image of `old_size` to one of `new_size`. Both sizes are (width, height)."""
    left, top, right, bottom = box
    old_width, old_height = old_size
    new_width, new_height = new_size
    return (
        left * new_width / old_width,
        top * new_height / old_height,
        right * new_width / old_width,
        bottom * new_height / old_height,
    )
