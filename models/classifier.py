"""The base class of all models: a feature extractor followed by a head."""

from typing import NamedTuple

from torch import Tensor, nn

from .heads import CosineHead


class InputSpec(NamedTuple):
    """A model's native image size, and the preprocessing that its pretrained weights expect, if it has any."""

    size: int  # height and width in pixels
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    crop_fraction: float = 0.875  # of a test image's short side; the default is ImageNet's 224 / 256
    interpolation: str = "bilinear"


class Classifier(nn.Module):
    """A subclass implements `features` and assigns its head to `linear`, the name in published checkpoints."""

    linear: nn.Linear | CosineHead

    def features(self, images: Tensor) -> Tensor:
        """Map normalized images (N, 3, H, W) to features (N, D)."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        return self.linear(self.features(images))

    def class_vectors(self) -> Tensor:
        """Return the head's weight as (C, D), with one row per class."""
        return self.linear.weight.T if isinstance(self.linear, CosineHead) else self.linear.weight

    def convert_state_dict(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert the state dict of a checkpoint to this model's keys and shapes."""
        return state
