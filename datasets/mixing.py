"""The registry of mixes (`mix.name`), which combine two images and their labels.

As for a `Transform`, the random parameters are drawn on the host and applied on the device.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
import torch
from annotated_types import Ge, Gt, Le

from ..utils.errors import InputError
from .sampling import sample_epoch_indices
from .subsets import resolve_count
from .transforms.base import Size, upload
from .transforms.geometric import make_box_mask, sample_boxes


class Pairs(NamedTuple):
    """The random parameters of a mix, with one row for each position in the epoch."""

    partners: np.ndarray  # the index of the image to mix into the base image
    shares: np.ndarray  # the weight of the partner's label; 0 leaves the base image unmixed
    parameters: np.ndarray  # passed to `Mix.apply`


class Mix(ABC):
    """Mixes a partner image into each base image. The keyword-only parameters of a subclass are its config options."""

    def __init__(self, class_counts: Sequence[int], epochs: int) -> None:
        self.class_counts = np.asarray(class_counts, dtype=np.float64)
        self.epochs = epochs

    @abstractmethod
    def draw(self, rng: np.random.Generator, order: np.ndarray, labels: np.ndarray, size: Size, epoch: int) -> Pairs:
        """Draw a partner for each image index in `order`. `labels` covers the full split, and `epoch` starts at 1."""

    @abstractmethod
    def apply(self, bases: torch.Tensor, partners: torch.Tensor, parameters: np.ndarray) -> torch.Tensor:
        """Return the mixed uint8 images."""


class Mixup(Mix):
    """(1 − λ) · base + λ · partner, with λ ~ Beta(α, α) and a random partner from the epoch. Zhang et al., 2018."""

    def __init__(self, class_counts: Sequence[int], epochs: int, *, alpha: Annotated[float, Gt(0)] = 1.0) -> None:
        super().__init__(class_counts, epochs)
        self.alpha = alpha

    def draw(self, rng: np.random.Generator, order: np.ndarray, labels: np.ndarray, size: Size, epoch: int) -> Pairs:
        weights = rng.beta(self.alpha, self.alpha, len(order)).astype(np.float32)
        return Pairs(partners=rng.permutation(order), shares=weights, parameters=weights)

    def apply(self, bases: torch.Tensor, partners: torch.Tensor, parameters: np.ndarray) -> torch.Tensor:
        weights = upload(parameters, bases.device)[:, None, None, None]
        # `lerp` would use a fused multiply-add, whose rounding differs between devices.
        return partners.float().sub_(bases).mul_(weights).add_(bases).round_().to(torch.uint8)


class CMO(Mix):
    """Context-rich minority oversampling: CutMix with foregrounds sampled mostly from rare classes. Park et al., 2022.

    With `probability`, a box of area 1 − λ, λ ~ Beta(α, α), is pasted from an image sampled in proportion to
    n_j^(−exponent). The weight of that image's label is the area of the box after clipping. The first `plain_first` and
    the last `plain_last` epochs are unmixed; a value below 1 is a fraction of `epochs`, rounded down. The defaults are
    those of the authors' code, which leaves the first 4 and the last 3 of 200 epochs unmixed.
    """

    def __init__(
        self,
        class_counts: Sequence[int],
        epochs: int,
        *,
        alpha: Annotated[float, Gt(0)] = 1.0,
        probability: Annotated[float, Ge(0), Le(1)] = 0.5,
        exponent: Annotated[float, Ge(0), Le(10)] = 1.0,
        plain_first: Annotated[float, Ge(0)] = 0.02,
        plain_last: Annotated[float, Ge(0)] = 0.015,
    ) -> None:
        super().__init__(class_counts, epochs)
        self.alpha = alpha
        self.probability = probability
        self.foreground_weights = self.class_counts**-exponent
        first_count = resolve_count(plain_first, epochs)
        last_count = resolve_count(plain_last, epochs)
        self.mixed_epochs = range(first_count + 1, epochs - last_count + 1)
        if not self.mixed_epochs:
            raise InputError(
                f"cmo would never mix: the first {first_count} and the last {last_count} of {epochs} epochs are "
                f"unmixed. Reduce plain_first={plain_first:g} or plain_last={plain_last:g}."
            )

    def draw(self, rng: np.random.Generator, order: np.ndarray, labels: np.ndarray, size: Size, epoch: int) -> Pairs:
        probability = self.probability if epoch in self.mixed_epochs else 0
        areas = rng.beta(self.alpha, self.alpha, len(order)) * (rng.random(len(order)) < probability)
        boxes = sample_boxes(rng, (np.sqrt(areas)[:, None] * size).astype(np.int64), size)
        top, left, bottom, right = boxes.T
        clipped_areas = (bottom - top) * (right - left) / math.prod(size)
        partners = sample_epoch_indices(rng, labels, self.foreground_weights)
        return Pairs(partners, shares=clipped_areas, parameters=boxes)

    def apply(self, bases: torch.Tensor, partners: torch.Tensor, parameters: np.ndarray) -> torch.Tensor:
        return torch.where(make_box_mask(parameters, bases), partners, bases)


MIXES: dict[str, type[Mix]] = {"mixup": Mixup, "cmo": CMO}
