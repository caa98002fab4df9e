"""Global and local mixture consistency (Du et al., 2023), arXiv 2305.08661."""

from typing import Annotated

import torch
import torch.nn.functional as F
from annotated_types import Ge, Le
from torch import Tensor, nn

from ..losses import Loss
from ..models import HEADS
from .base import Batch, Method, Network, Output, View

PROJECTION_SIZE = 128


class GLMC(Method):
    """Mixes each image with a partner by mixup (global) and CutMix (local), and maximizes the similarity of the two.

    Two heads classify the mixed images. `plain_head` is an auxiliary head without rebalancing. The loss of the model's
    head weights class j by n_j^(−weight_exponent). Over training, `plain_share` shifts the loss weight from the first
    head to the second. A partner image of class j is sampled with weight n_j^(−sampling_exponent).
    """

    def __init__(
        self,
        network: Network,
        loss: Loss,
        *,
        sampling_exponent: Annotated[float, Ge(0), Le(10)] = 0.0,
        weight_exponent: Annotated[float, Ge(0), Le(10)] = 1.2,
        consistency_weight: Annotated[float, Ge(0)] = 1.0,
    ) -> None:
        super().__init__(network, loss)
        self.sampling_exponent = sampling_exponent
        self.consistency_weight = consistency_weight
        weights = loss.class_counts**-weight_exponent
        self.rebalancing_weights = loss.per_class(weights / weights.mean())
        self.plain_share = nn.Buffer(torch.ones(()))

        self.plain_head = HEADS[loss.head](network.feature_size, loss.num_classes)
        self.projector = nn.Linear(network.feature_size, PROJECTION_SIZE)
        self.predictor = nn.Linear(PROJECTION_SIZE, PROJECTION_SIZE)
        for layer in (self.plain_head, self.projector, self.predictor):
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_normal_(layer.weight)

    def views(self, default_view: View) -> list[View]:
        partner_view = View(default_view.augmentation, sampling_weights=self.loss.class_counts**-self.sampling_exponent)
        return [default_view, default_view, partner_view, partner_view]

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        self.plain_share.fill_(1 - (epoch / epochs) ** 2)

    def mix(self, *views: Batch) -> list[Batch]:
        first, second, first_partner, second_partner = views
        # The batch shares one mixing ratio λ, the weight of the original image, and one center of the CutMix box.
        ratio, center_y, center_x = torch.rand(3, device=first.images.device)

        mixup_images = ratio * first.images + (1 - ratio) * first_partner.images
        height, width = second.images.shape[1:3]
        box_fraction = (1 - ratio).sqrt()
        row_mask = _create_interval_mask(height, center_y, box_fraction)
        column_mask = _create_interval_mask(width, center_x, box_fraction)
        box = row_mask[:, None, None] & column_mask[:, None]
        cutmix_images = torch.where(box, second_partner.images, second.images)
        # As in the authors' code, λ is not corrected when the box is clipped at the image border.
        return [
            _create_mixed_batch(mixup_images, first, first_partner, ratio),
            _create_mixed_batch(cutmix_images, second, second_partner, ratio),
        ]

    def forward(self, mixup_batch: Batch, cutmix_batch: Batch) -> Output:
        # Use two forward passes, so that batch norm computes separate statistics for each batch.
        features = torch.cat([self.network.features(mixup_batch.images), self.network.features(cutmix_batch.images)])
        assert mixup_batch.shares is not None and cutmix_batch.shares is not None
        labels = torch.cat([mixup_batch.labels, cutmix_batch.labels], 1)
        shares = torch.cat([mixup_batch.shares, cutmix_batch.shares], 1)

        logits = self.network.head(features)
        unweighted_sum, divisor = self.loss.sum_and_divisor(self.plain_head(features), labels, shares)
        rebalanced_sum, _ = self.loss.sum_and_divisor(logits, labels, shares * self.rebalancing_weights[labels])

        # As in SimSiam, each mixed image predicts the projection of the other, with a stop-gradient on the target.
        projections = self.projector(features)
        targets = projections.detach().roll(len(mixup_batch.images), 0)
        similarity = F.cosine_similarity(self.predictor(projections), targets).mean()

        # Each term is a sum over the two batches, which is twice their mean.
        terms = {
            "plain": 2 * self.plain_share * unweighted_sum / divisor,
            "rebalanced": 2 * (1 - self.plain_share) * rebalanced_sum / divisor,
            "consistency": -2 * self.consistency_weight * similarity,
        }
        return Output(logits[: len(mixup_batch.images)], terms)


def _create_interval_mask(length: int, center: Tensor, fraction: Tensor) -> Tensor:
    """Return a mask (length,) of the pixels in an interval. `center` and `fraction` are relative to `length`."""
    offsets = torch.arange(length, device=center.device) - (center * length).floor()
    half_length = (fraction * length).ceil() // 2
    return (-half_length <= offsets) & (offsets < half_length)


def _create_mixed_batch(images: Tensor, original: Batch, partner: Batch, ratio: Tensor) -> Batch:
    """Attach the labels of both sources to `images`. `original` already has mixed labels if the config sets a mix."""
    ones = torch.ones(1, len(images), device=images.device)
    original_shares = ones if original.shares is None else original.shares
    shares = torch.cat([ratio * original_shares, (1 - ratio) * ones])
    return Batch(images, torch.vstack([original.labels, partner.labels]), shares)
