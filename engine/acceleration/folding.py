"""Folds batch norm into the convolutions, which saves one pass over every activation in inference."""

import copy
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

from ...models import Classifier
from ...models.batch_norm import list_batch_norms
from ...models.hooks import has_foreign_hooks
from ..training.network import Network
from .equivalence import verify_equivalence


class _FeatureExtractor(nn.Module):
    """Exposes `model.features` as `forward`, which is the method that torch.fx traces."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.features(images)


def fold_batch_norm(network: Network, image_size: tuple[int, int]) -> Network:
    """Return a frozen copy of `network` for inference. Its batch norm is folded only if that preserves the outputs."""
    frozen_network = copy.deepcopy(network).eval().requires_grad_(False)
    if not list_batch_norms(frozen_network) or has_foreign_hooks(frozen_network):
        return frozen_network
    model = frozen_network.model
    images = torch.randn(2, *image_size, 3, generator=torch.Generator().manual_seed(0)).permute(0, 3, 1, 2)
    with suppress(Exception):  # tracing can raise any exception, depending on the code of the model
        folded_backbone = fuse(_FeatureExtractor(model).eval())
        images = images.to(frozen_network.scale.device)
        verify_equivalence(folded_backbone, model.features, model, images, tolerance=1e-3)
        frozen_network.body = folded_backbone
    return frozen_network
