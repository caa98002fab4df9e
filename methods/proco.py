"""Probabilistic contrastive learning (Du et al., 2024).

A supervised contrastive loss needs samples of every class in each batch, which rare classes seldom have. ProCo fits a
von Mises-Fisher distribution to the embeddings of each class. The expected loss over infinitely many samples from these
distributions has a closed form.
"""

from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from annotated_types import Ge, Gt, Le
from torch import Tensor, nn

from ..datasets.augment import build_simclr_augmentation
from ..losses import Loss
from .base import Batch, Method, Network, Output, View
from .bessel import compute_log_scaled_bessel
from .projector import LayerSize, Projector

MAX_CONCENTRATION = 1e5  # The estimate is infinite for a class with a single embedding.
INITIAL_MEAN_NORM = 0.9  # the norm of a class's random mean before its first embedding

# The first index of `ProCo.means` and `ProCo.counts`.
ACTIVE = 0  # used by the loss; covers the previous and the current epoch
CURRENT_EPOCH = 1  # covers only the current epoch, and replaces ACTIVE when the next epoch begins


class ProCo(Method):
    def __init__(
        self,
        network: Network,
        loss: Loss,
        *,
        contrastive_weight: Annotated[float, Ge(0)] = 1.0,
        temperature: Annotated[float, Gt(0)] = 0.1,
        hidden_size: LayerSize = 512,
        embedding_size: LayerSize = 128,
        min_area: Annotated[float, Gt(0), Le(1)] = 0.08,
    ) -> None:
        super().__init__(network, loss)
        self.contrastive_weight = contrastive_weight
        self.temperature = temperature
        self.min_area = min_area
        self.projector = Projector(network.feature_size, hidden_size, embedding_size)
        self.log_prior = loss.per_class(np.log(loss.class_counts / loss.class_counts.sum()))  # an nn.Buffer
        # Two running means of each class's embeddings.
        self.means = nn.Buffer(torch.zeros(2, loss.num_classes, embedding_size))
        self.counts = nn.Buffer(torch.zeros(2, loss.num_classes, 1))
        self.reset_epoch_statistics()

    def views(self, default_view: View) -> list[View]:
        augmentation = build_simclr_augmentation(self.min_area, default_view.augmentation.output_size)
        contrastive_view = default_view._replace(augmentation=augmentation, mix=None)
        return [default_view, contrastive_view, contrastive_view]

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        self.means[ACTIVE], self.counts[ACTIVE] = self.means[CURRENT_EPOCH], self.counts[CURRENT_EPOCH]
        self.reset_epoch_statistics()

    def reset_epoch_statistics(self) -> None:
        self.means[CURRENT_EPOCH].copy_(INITIAL_MEAN_NORM * F.normalize(torch.randn(self.means.shape[1:])))
        self.counts[CURRENT_EPOCH].zero_()

    def forward(self, batch: Batch, *contrastive_batches: Batch) -> Output:
        # Concatenate the three views, so that all batch norm layers, including the projector's, use joint statistics.
        features = self.network.features(torch.cat([view.images for view in (batch, *contrastive_batches)]))
        logits = self.network.head(features[: len(batch.images)])
        contrastive_losses = []
        for embeddings, view in zip(self.projector(features).chunk(3)[1:], contrastive_batches, strict=True):
            self.update_means(embeddings.detach(), view.labels)
            adjusted_logits = self.compute_contrastive_logits(embeddings) + self.log_prior
            contrastive_losses.append(F.cross_entropy(adjusted_logits, view.labels))
        terms = {
            "classification": self.loss(logits, batch.labels, batch.shares),
            "contrastive": self.contrastive_weight * torch.stack(contrastive_losses).mean(),
        }
        return Output(logits, terms)

    def update_means(self, embeddings: Tensor, labels: Tensor) -> None:
        class_mask = self.loss.one_hot(labels).T.float()  # (C, N)
        batch_counts = class_mask.sum(1, keepdim=True)
        self.counts.add_(batch_counts)
        self.means.add_((class_mask @ embeddings - batch_counts * self.means) / self.counts.clamp(min=1))

    def compute_contrastive_logits(self, embeddings: Tensor) -> Tensor:
        """Return log E[exp(u · v / T)] for each embedding u and each class, with v from the class's distribution.

        For mean direction μ and concentration κ, this is g(|κμ + u / T|²) − g(κ²), where g is
        `compute_log_scaled_bessel`. κ is estimated as d · R / (1 − R²) from the dimension d and the mean's norm R.
        """
        dimension = embeddings.shape[1]
        cosines = embeddings @ F.normalize(self.means[ACTIVE]).T
        # The result is a small difference of two values of order κ, so it requires float64.
        mean_norm = self.means[ACTIVE].double().norm(dim=1)
        concentration = (dimension * mean_norm / (1 - mean_norm**2).clamp(min=1e-12)).clamp(max=MAX_CONCENTRATION)
        squared_norms = concentration[None] ** 2
        shifted_squared_norms = squared_norms + 2 * concentration / self.temperature * cosines + 1 / self.temperature**2
        values = compute_log_scaled_bessel(dimension / 2 - 1, torch.cat([squared_norms, shifted_squared_norms]))
        return (values[1:] - values[:1]).float()
