"""Wraps a model with input normalization and mixed precision: uint8 images in, float32 outputs out."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from ...losses import Loss
from ...models import Backbone, Classifier
from ...models.layout import convert_to_channels_last
from .distributed import DistributedContext

# A GPU is fastest with large batches. A CPU is fastest when the activations fit in its cache.
INFERENCE_PIXELS_PER_BATCH = {"cuda": 2000 * 32 * 32, "cpu": 125 * 32 * 32}
MIN_INFERENCE_BATCH_SIZE = 8


class Network(nn.Module):
    """Normalizes images, computes their features in `dtype`, and applies the head in float32.

    The head stays in float32 because LDAM multiplies its rounding errors by 30.
    """

    def __init__(self, model: Classifier, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype) -> None:
        super().__init__()
        self.model = convert_to_channels_last(model)
        self.dtype = dtype
        # (images / 255 - mean) / std == images * scale + shift
        scale = [1 / (255 * channel_std) for channel_std in std]
        shift = [-channel_mean / channel_std for channel_mean, channel_std in zip(mean, std, strict=True)]
        self.scale = nn.Buffer(torch.tensor(scale), persistent=False)
        self.shift = nn.Buffer(torch.tensor(shift), persistent=False)
        self.body: Callable[[Tensor], Tensor] = model.features  # `engine/acceleration` may set a faster equivalent
        self.world = DistributedContext()  # the processes across which `features` shards a batch

    @property
    def feature_size(self) -> int:
        return self.model.linear.in_features

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def features(self, images: Tensor) -> Tensor:
        """Map images (N, H, W, 3) in [0, 255] to float32 features (N, D). Cached features (N, D) pass through."""
        if images.ndim == 2:
            return images
        return self.world.apply_sharded(self._compute_features, images)

    def head(self, features: Tensor) -> Tensor:
        return self.model.linear(features)

    def class_vectors(self) -> Tensor:
        return self.model.class_vectors()

    def _compute_features(self, images: Tensor) -> Tensor:
        if images.requires_grad:  # as in adversarial training; `out=` does not support autograd
            inputs = torch.addcmul(self.shift, images, self.scale).to(self.dtype)
        else:
            inputs = torch.empty_like(images, dtype=self.dtype, memory_format=torch.contiguous_format)
            torch.addcmul(self.shift, images, self.scale, out=inputs)
        uses_autocast = self.dtype != torch.float32
        autocast_dtype = self.dtype if uses_autocast else None
        # Weights cached by autocast would become stale inside a CUDA graph.
        with torch.autocast(images.device.type, autocast_dtype, enabled=uses_autocast, cache_enabled=False):
            return self.body(inputs.permute(0, 3, 1, 2)).float()


class FrozenNetwork(Network):
    """A finished run's network as a teacher. It stays in eval mode, and outputs the logits of its own `loss`."""

    def __init__(
        self, model: Classifier, loss: Loss, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype
    ) -> None:
        super().__init__(model, mean, std, dtype)
        self.loss = loss
        self.requires_grad_(False).eval()

    def head(self, features: Tensor) -> Tensor:
        return self.loss.logits(super().head(features))

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


def get_inference_batch_size(model: Classifier, device: torch.device, image_size: tuple[int, int]) -> int:
    """Return the batch size for evaluation and prediction. If `model` upscales its input, the larger size counts."""
    pixel_count = image_size[0] * image_size[1]
    if isinstance(model, Backbone) and model.fixed_size:
        pixel_count = max(pixel_count, model.fixed_size[0] * model.fixed_size[1])
    return max(MIN_INFERENCE_BATCH_SIZE, INFERENCE_PIXELS_PER_BATCH[device.type] // pixel_count)
