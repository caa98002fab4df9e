"""Views, which specify the batches that a training step receives, and the per-epoch plans that produce them.

A plan holds all random parameters of one view for one epoch. They are drawn at once on the host, so any device can
build any part of the epoch. A position is an index into the epoch's order of images.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from .mixing import Mix
from .sampling import sample_epoch_indices
from .transforms.base import Augmentation, Size, upload


class View(NamedTuple):
    """The specification of one batch per training step. Each view of a step draws independent random parameters.

    By default, all views of a step contain the same images. A view with per-class `sampling_weights` instead samples
    the same number of images with replacement, in proportion to the weights. Views with equal weights share a sample.
    """

    augmentation: Augmentation
    mix: Mix | None = None
    sampling_weights: np.ndarray | None = None


class Batch(NamedTuple):
    """The images and labels of one view. A mixed image has K labels, of which the first is that of its base image."""

    images: torch.Tensor  # uint8 (N, H, W, 3), contiguous
    labels: torch.Tensor  # int64 (N,), or (K, N) if the images are mixed
    shares: torch.Tensor | None = None  # float32 (K, N): the weight of each label of a mixed image


class ViewPlan:
    """The image order and the augmentation parameters of an unmixed view, for one epoch."""

    def __init__(
        self,
        rng: np.random.Generator,
        labels: np.ndarray,
        size: Size,
        augmentation: Augmentation,
        order: np.ndarray,
    ) -> None:
        self.labels = labels
        self.size = size
        self.augmentation = augmentation
        self.order = order
        self.draws = augmentation.draw(rng, len(labels), size)

    def get_image_indices(self, positions: np.ndarray) -> np.ndarray:
        """Return the indices of the images that the batch at `positions` is built from."""
        return self.order[positions]

    def get_draws(self, positions: np.ndarray) -> list[np.ndarray]:
        """Return the parameters of each transform, with one row for each of `get_image_indices(positions)`."""
        return [draws[positions] for draws in self.draws]

    def build_batch(self, positions: np.ndarray, images: torch.Tensor) -> Batch:
        """Build the batch at `positions` from the `images` at `get_image_indices(positions)`."""
        images = self.augmentation.apply(images, self.get_draws(positions))
        return Batch(images, upload(self.labels[self.order[positions]], images.device), None)


class MixedViewPlan:
    """A `ViewPlan` whose images are mixed with partners. Each partner is augmented independently before mixing."""

    def __init__(self, rng: np.random.Generator, base: ViewPlan, mix: Mix, epoch: int) -> None:
        self.base = base
        self.mix = mix
        self.pairs = mix.draw(rng, base.order, base.labels, base.augmentation.output_size(base.size), epoch)
        self.partner_draws = base.augmentation.draw(rng, len(base.order), base.size)

    def get_image_indices(self, positions: np.ndarray) -> np.ndarray:
        """Return the indices of the base images, followed by those of the partners with a nonzero weight."""
        mixed_positions = positions[self.pairs.shares[positions] > 0]
        return np.concatenate([self.base.order[positions], self.pairs.partners[mixed_positions]])

    def get_draws(self, positions: np.ndarray) -> list[np.ndarray]:
        mixed_positions = positions[self.pairs.shares[positions] > 0]
        return [
            np.concatenate([base_draws[positions], partner_draws[mixed_positions]])
            for base_draws, partner_draws in zip(self.base.draws, self.partner_draws, strict=True)
        ]

    def build_batch(self, positions: np.ndarray, images: torch.Tensor) -> Batch:
        mixed_rows = np.flatnonzero(self.pairs.shares[positions] > 0)
        augmented = self.base.augmentation.apply(images, self.get_draws(positions))
        bases, partners = augmented.split([len(positions), len(mixed_rows)])
        if len(mixed_rows):
            index = upload(mixed_rows, images.device)
            parameters = self.pairs.parameters[positions[mixed_rows]]
            bases[index] = self.mix.apply(bases.index_select(0, index), partners, parameters)
        labels = self.base.labels[np.stack([self.base.order[positions], self.pairs.partners[positions]])]
        partner_weights = self.pairs.shares[positions].astype(np.float32)
        label_weights = np.stack([1 - partner_weights, partner_weights])
        return Batch(bases, upload(labels, images.device), upload(label_weights, images.device))


def plan_epoch(
    seed: int, epoch: int, labels: np.ndarray, size: Size, views: Sequence[View], sampling_weights: np.ndarray | None
) -> list[ViewPlan | MixedViewPlan]:
    """Return one plan per view for `epoch`, which starts at 1. Appending a view does not change the earlier plans."""
    rng = np.random.default_rng([seed, epoch])
    # The image orders, keyed by the bytes of a view's sampling weights.
    orders: dict[bytes | None, np.ndarray] = {None: sample_epoch_indices(rng, labels, sampling_weights)}
    plans: list[ViewPlan | MixedViewPlan] = []
    for view in views:
        key = None if view.sampling_weights is None else np.asarray(view.sampling_weights, np.float64).tobytes()
        if key not in orders:
            orders[key] = sample_epoch_indices(rng, labels, view.sampling_weights)
        plan = ViewPlan(rng, labels, size, view.augmentation, orders[key])
        plans.append(plan if view.mix is None else MixedViewPlan(rng, plan, view.mix, epoch))
    return plans
