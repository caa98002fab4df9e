"""The projection head of the contrastive methods. It is used only in training."""

from typing import Annotated

import torch.nn.functional as F
from annotated_types import Ge, Le
from torch import Tensor, nn

LayerSize = Annotated[int, Ge(2), Le(16384)]


class Projector(nn.Sequential):
    """Maps features (N, D) to L2-normalized embeddings (N, `embedding_size`)."""

    def __init__(self, feature_size: int, hidden_size: int, embedding_size: int) -> None:
        super().__init__(
            nn.Linear(feature_size, hidden_size),
            nn.BatchNorm1d(hidden_size, track_running_stats=False),  # The projector is never evaluated.
            nn.ReLU(inplace=True),
            nn.Linear(hidden_size, embedding_size),
        )

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(super().forward(features))
