"""The second stage of MiSLAS (Zhong et al., 2021), arXiv 2104.00466. The first stage trains with mixup."""

from typing import Annotated

import numpy as np
import torch
from annotated_types import Ge, Le, Lt
from torch import nn

from ..losses import Loss
from ..models.heads import ScaledLinear
from ..utils.errors import InputError
from .base import Batch, Method, Network, Output, ParameterGroup, View


class MiSLAS(Method):
    """Trains the classifier and a scale for each class on class-balanced batches. The backbone is frozen.

    The label of class j is smoothed by ε_j, which increases from `tail_smoothing` for the rarest class to
    `head_smoothing` for the most frequent class, on which the network is most overconfident.
    """

    needs_trained_model = True

    def __init__(
        self,
        network: Network,
        loss: Loss,
        *,
        head_smoothing: Annotated[float, Ge(0), Lt(1)] = 0.3,
        tail_smoothing: Annotated[float, Ge(0), Lt(1)] = 0.0,
        classifier_lr_factor: Annotated[float, Ge(0), Le(1000)] = 0.5,
        update_batch_norm: bool = False,
    ) -> None:
        super().__init__(network, loss)
        self.classifier_lr_factor = classifier_lr_factor
        self.update_batch_norm = update_batch_norm

        classifier = network.model.linear
        if type(classifier) is not nn.Linear:
            raise InputError(
                f"mislas requires a linear head, got {type(classifier).__name__}. "
                "Use a loss such as ce, a model without experts, and no model.cosine_scale."
            )
        network.model.linear = ScaledLinear(classifier)  # Inference needs the scales, so they belong to the model.

        excess_counts = loss.class_counts - loss.class_counts.min()
        relative_counts = excess_counts / (excess_counts.max() or 1)  # 0 for all classes if the counts are equal
        smoothing = tail_smoothing + (head_smoothing - tail_smoothing) * np.sin(relative_counts * np.pi / 2)
        self.smoothing = loss.per_class(smoothing)

    def views(self, default_view: View) -> list[View]:
        return [default_view._replace(sampling_weights=1 / self.loss.class_counts)]

    def parameter_groups(self) -> list[ParameterGroup]:
        head = self.network.model.linear
        return [
            ParameterGroup(self.loss.parameters()),
            ParameterGroup(head.parameters(), self.classifier_lr_factor),
            ParameterGroup([head.get_parameter("scales")]),
        ]

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        self.network.model.train(self.update_batch_norm)

    def forward(self, batch: Batch) -> Output:
        logits = self.network(batch.images)
        labels = torch.atleast_2d(batch.labels)  # (1, N), or (K, N) if the config mixes images
        shares = 1.0 if batch.shares is None else batch.shares
        smoothing = self.smoothing[labels]

        # The target is (1 − ε) on the label, plus ε distributed uniformly over all classes.
        label_loss, _ = self.loss.sum_and_divisor(logits, labels, shares * (1 - smoothing))
        weights = shares * self.loss.weights[labels]
        uniform_loss = (weights * smoothing * -logits.log_softmax(1).mean(1)).sum()
        divisor = weights.sum() if self.loss.normalize == "weight_sum" else len(logits)
        return Output(logits, {"classification": label_loss / divisor, "smoothing": uniform_loss / divisor})
