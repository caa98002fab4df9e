"""Balanced contrastive learning (Zhu et al., 2022).

BCL adds a supervised contrastive loss on two extra views of each image. Two changes prevent the frequent classes from
dominating it. The denominator averages within each class, so all classes have equal weight. Each class also
has a prototype, projected from the head's weights, so it contributes even if it has no image in the batch.
"""

from typing import Annotated

import torch
from annotated_types import Ge, Gt, Le
from torch import Tensor

from ..datasets.augment import build_simclr_augmentation
from ..losses import Loss
from .base import Batch, Method, Network, Output, View
from .projector import LayerSize, Projector


class BCL(Method):
    def __init__(
        self,
        network: Network,
        loss: Loss,
        *,
        classification_weight: Annotated[float, Ge(0)] = 2.0,
        contrastive_weight: Annotated[float, Ge(0)] = 0.6,
        temperature: Annotated[float, Gt(0)] = 0.1,
        hidden_size: LayerSize = 512,
        embedding_size: LayerSize = 128,
        min_area: Annotated[float, Gt(0), Le(1)] = 0.08,
    ) -> None:
        super().__init__(network, loss)
        self.classification_weight = classification_weight
        self.contrastive_weight = contrastive_weight
        self.temperature = temperature
        self.min_area = min_area
        self.projector = Projector(network.feature_size, hidden_size, embedding_size)
        self.prototype_projector = Projector(network.feature_size, hidden_size, embedding_size)

    def views(self, default_view: View) -> list[View]:
        augmentation = build_simclr_augmentation(self.min_area, default_view.augmentation.output_size)
        contrastive_view = default_view._replace(augmentation=augmentation, mix=None)
        return [default_view, contrastive_view, contrastive_view]

    def forward(self, first: Batch, second: Batch, third: Batch) -> Output:
        # Concatenate the three views, so that all batch norm layers, including the projector's, use joint statistics.
        batch_size = len(first.images)
        features = self.network.features(torch.cat([first.images, second.images, third.images]))
        logits = self.network.head(features[:batch_size])
        embeddings = self.projector(features)[batch_size:]
        prototypes = self.prototype_projector(self.network.class_vectors())
        contrastive = self.compute_contrastive_loss(embeddings, torch.cat([second.labels, third.labels]), prototypes)
        terms = {
            "classification": self.classification_weight * self.loss(logits, first.labels, first.shares),
            "contrastive": self.contrastive_weight * contrastive,
        }
        return Output(logits, terms)

    def compute_contrastive_loss(self, embeddings: Tensor, labels: Tensor, prototypes: Tensor) -> Tensor:
        """Return the mean over embeddings i of log Σ_classes mean_a exp(s_ia) − mean_p s_ip.

        The members of a class are its embeddings and its prototype, excluding i. The index a ranges over the members
        of each class, and p over those of the class of i. s is the cosine similarity divided by the temperature.
        """
        members = torch.cat([embeddings, prototypes])
        member_labels = torch.cat([labels, self.loss.classes])
        similarities = (embeddings / self.temperature) @ members.T  # (embeddings, members)

        is_self = torch.eye(len(embeddings), len(members), dtype=torch.bool, device=labels.device)
        positives = ((labels[:, None] == member_labels) & ~is_self).float()
        class_sizes = (self.loss.one_hot(labels).sum(0) + 1)[member_labels] - positives

        mean_positive_similarity = (similarities * positives).sum(1) / positives.sum(1)
        log_denominator = (similarities - class_sizes.log()).masked_fill(is_self, -torch.inf).logsumexp(1)
        return (log_denominator - mean_positive_similarity).mean()
