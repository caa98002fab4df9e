"""RIDE, diverse experts (Wang et al., 2021), arXiv 2010.01809. The expert routing module is not implemented."""

from typing import Annotated

import torch
import torch.nn.functional as F
from annotated_types import Ge, Lt

from ..losses import Loss
from ..models.experts import ExpertHeads
from ..utils.errors import InputError
from .base import Batch, Method, Network, Output


class RIDE(Method):
    """Trains each expert with the configured loss, and maximizes its KL divergence from the mean of all experts.

    While the schedule re-weights the classes, rare classes get a lower temperature in this diversity term.
    `temperature_spread` scales the difference; at 0, all temperatures are 1.
    """

    def __init__(
        self,
        network: Network,
        loss: Loss,
        *,
        diversity_weight: Annotated[float, Ge(0)] = 0.45,
        temperature_spread: Annotated[float, Ge(0), Lt(1)] = 0.05,
    ) -> None:
        super().__init__(network, loss)
        if not isinstance(network.model.linear, ExpertHeads):
            raise InputError("ride requires a model with experts. Set model.name=resnet32_experts.")
        self.diversity_weight = diversity_weight
        temperatures = temperature_spread * loss.class_counts / loss.class_counts.mean() + 1 - temperature_spread
        self.class_temperatures = loss.per_class(temperatures / temperatures.max())
        self.temperatures = loss.per_class([1] * loss.num_classes)

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        is_reweighted = (self.loss.weights != 1).any()
        self.temperatures.copy_(torch.where(is_reweighted, self.class_temperatures, 1))

    def forward(self, batch: Batch) -> Output:
        heads = self.network.model.linear
        assert isinstance(heads, ExpertHeads)
        outputs = heads.forward_experts(self.network.features(batch.images))  # (E, N, C)
        expert_count = len(outputs)

        # A single call returns the mean loss over the experts. RIDE uses the sum.
        shares = None if batch.shares is None else batch.shares.tile(expert_count)
        classification = expert_count * self.loss(outputs.flatten(0, 1), batch.labels.tile(expert_count), shares)

        # KL(ensemble ‖ expert), summed over the experts. The ensemble is detached.
        scaled_logits = self.loss.logits(outputs) / self.temperatures
        ensemble = scaled_logits.detach().mean(0).log_softmax(-1)
        log_probabilities = scaled_logits.log_softmax(-1)
        divergence = F.kl_div(log_probabilities, ensemble, reduction="sum", log_target=True) / len(ensemble)
        diversity = -self.diversity_weight * self.temperatures.mean() ** 2 * divergence
        return Output(outputs.mean(0), {"classification": classification, "diversity": diversity})
