"""Partial fine-tuning: train only the head, or the head and the adapters of LIFT (Shi et al., 2024)."""

import math
from functools import partial
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..utils.errors import InputError
from .backbones import Backbone
from .classifier import Classifier
from .frozen_vit import has_standard_blocks, install_frozen_blocks

TuneMode = Literal["all", "head", "adapters"]


class Adapter(nn.Module):
    """scale · up(relu(down(norm(x)))), a trainable branch parallel to the MLP of a frozen transformer block.

    `up` is initialized to zero, so a new adapter does not change the block's output.
    """

    def __init__(self, channels: int, width: int, scale: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.down = nn.Linear(channels, width)
        self.up = nn.Linear(width, channels)
        self.scale = nn.Parameter(torch.full([1], float(scale)))
        nn.init.kaiming_normal_(self.down.weight, a=math.sqrt(5))
        for tensor in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(tensor)

    def forward(self, x: Tensor) -> Tensor:
        # Fold `scale` and the affine parameters of `norm` into the small matrices instead of applying them to every
        # token. This is equivalent, and saves several passes over the activations in both forward and backward.
        x = F.layer_norm(x, self.norm.normalized_shape, eps=self.norm.eps)
        bias = self.down.bias + (self.down.weight * self.norm.bias).sum(1)
        x = F.relu(F.linear(x, self.down.weight * self.norm.weight, bias))
        return F.linear(x, self.scale * self.up.weight, self.scale * self.up.bias)


def apply_tune_mode(model: Classifier, tune: TuneMode, model_name: str) -> None:
    """Freeze the parameters that `tune` excludes. The model keeps its class and its state dict keys."""
    if tune not in get_args(TuneMode):
        raise InputError(f"model.tune must be all, head or adapters, got {tune!r}.")
    if tune == "all":
        return
    vit = model.body if isinstance(model, Backbone) and has_standard_blocks(model.body) else None
    if tune == "adapters" and vit is None:
        raise InputError(
            f"model.tune=adapters requires a standard timm vision transformer, and {model_name} is not one. "
            "Use a model such as vit_small_patch14_dinov2.lvd142m, or set model.tune to head or all."
        )
    model.requires_grad_(False)
    model.linear.requires_grad_(True)
    if isinstance(model, Backbone):
        # Frozen weights cannot adapt to the blur of bilinear upsampling, which costs DINOv2 several points on CIFAR.
        model.interpolation = "bicubic"
    if vit is not None:
        install_frozen_blocks(vit)
        if tune == "adapters":
            _add_adapters(vit, model.linear.out_features)
    # Unlike a closure, a partial is rebound to the copy by copy.deepcopy and pickle.
    model.train = partial(_set_head_training_mode, model)  # type: ignore[method-assign]
    model.train()


def is_adapter(key: str) -> bool:
    """Return whether the state dict key belongs to an adapter."""
    return key.startswith("body.blocks.") and ".adapter." in key


def compute_adapter_width(num_classes: int, block_count: int) -> int:
    """Return the largest power of two, at least 1, for which all adapter matrices together fit the head's size."""
    return 2 ** max(0, math.floor(math.log2(num_classes / (2 * block_count))))


def _add_adapters(vit: Any, num_classes: int) -> None:
    width = compute_adapter_width(num_classes, len(vit.blocks))
    scale = _get_initial_scale(vit.pretrained_cfg.get("tag") or "")
    for block in vit.blocks:
        block.adapter = Adapter(vit.embed_dim, width, scale)


def _get_initial_scale(weights_tag: str) -> float:
    """Return the initial `Adapter.scale` for the pretrained weights with timm's tag `weights_tag`.

    LIFT uses 1, and was published with the ImageNet-21k AugReg weights and OpenAI's CLIP. That scale destroys the
    features of DINOv2 within a few steps, so all other weights start at 0.1.
    """
    return 1.0 if weights_tag.startswith(("augreg", "openai")) else 0.1


def _set_head_training_mode(model: Classifier, mode: bool = True) -> Classifier:
    """Set the head's mode. The backbone stays in eval mode, which freezes batch norm and disables dropout."""
    type(model).train(model, False)
    model.linear.train(mode)
    return model
