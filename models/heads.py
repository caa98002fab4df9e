"""Classification heads, which map features to one output per class. `Loss.head` selects the type."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HeadType = Literal["linear", "cosine"]


class CosineHead(nn.Module):
    """z_j = scale · cos(features, w_j), without a bias (Cao et al., 2019).

    The weight has shape (in_features, out_features), as in published checkpoints. It is initialized from a uniform
    distribution, with each column normalized to unit length.
    """

    def __init__(self, in_features: int, out_features: int, scale: float = 1.0) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.scale = scale
        self.weight = nn.Parameter(F.normalize(torch.empty(in_features, out_features).uniform_(-1, 1), dim=0))

    def forward(self, features: Tensor) -> Tensor:
        # rms_norm scales a vector to norm √D with one GPU kernel per pass. F.normalize launches about fifteen.
        features = F.rms_norm(features, [self.in_features], eps=1e-20)
        weight = F.rms_norm(self.weight.T, [self.in_features], eps=1e-20)
        return F.linear(features, weight) / (self.in_features / self.scale)


class ScaledLinear(nn.Linear):
    """z_j = s_j · (w_j · features + b_j), with a learnable scale s_j per class (Zhong et al., 2021).

    It shares the parameters of `head`. `load_weights` converts its saved tensors to those of an `nn.Linear`.
    """

    def __init__(self, head: nn.Linear) -> None:
        super().__init__(head.in_features, head.out_features, device="meta")
        self.weight = head.weight
        self.bias = head.bias
        self.scales = nn.Parameter(head.weight.new_ones(head.out_features))

    def forward(self, features: Tensor) -> Tensor:
        # Scaling the weights instead of the outputs gives the same rounding as the reloaded `nn.Linear`.
        return F.linear(features, **fold_class_scales(dict(self.named_parameters())))


def fold_class_scales(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert the state dict of a `ScaledLinear` to that of an equivalent `nn.Linear`."""
    scales = state["scales"]
    folded = {"weight": scales[:, None] * state["weight"]}
    if "bias" in state:
        folded["bias"] = scales * state["bias"]
    return folded


HEADS: dict[str, type[nn.Linear] | type[CosineHead]] = {"linear": nn.Linear, "cosine": CosineHead}
