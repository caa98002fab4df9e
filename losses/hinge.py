"""The multi-class hinge loss with LDAM's margins: the methods HG and LDAM-HG of Cao et al. (2019)."""

import torch.nn.functional as F
from torch import Tensor

from .ldam import LDAMLoss


class HingeLoss(LDAMLoss):
    """scale · max(0, max over j ≠ y of z_j − z_y + Δ_y), where z are cosines. It has the options of `LDAMLoss`."""

    def per_image(self, outputs: Tensor, labels: Tensor) -> Tensor:
        logits = self.compute_margin_logits(outputs, labels)
        # nll_loss returns the negated logit of class y. Including class y in the maximum implements max(0, ·).
        return logits.amax(1) + F.nll_loss(logits, labels, reduction="none")
