"""A faster forward pass for the frozen blocks of a timm vision transformer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Attention computed as two matrix products saves a tokens × tokens matrix for the backward pass. Above this token
# count, that matrix would use more memory than the rest of the block.
MAX_UNFUSED_ATTENTION_TOKENS = 600

LinearWeights = tuple[Tensor, Tensor | None]  # weight, bias


def has_standard_blocks(network: Any) -> bool:
    """Return whether `network` is timm's `VisionTransformer` with its default blocks: attention, then an MLP."""
    if not type(network).__module__.startswith("timm."):
        return False
    from timm.models.vision_transformer import Block, VisionTransformer

    return isinstance(network, VisionTransformer) and all(type(block) is Block for block in network.blocks)


def install_frozen_blocks(vit: Any) -> None:
    """Replace each block of `vit` with a `FrozenBlock` that has the same submodules under the same names."""
    for index, block in enumerate(vit.blocks):
        # With token pooling, only the class token of the last block's output is read.
        needs_only_prefix = index == len(vit.blocks) - 1 and vit.global_pool == "token"
        vit.blocks[index] = FrozenBlock(block, vit.num_prefix_tokens if needs_only_prefix else None)


class FrozenBlock(nn.Module):
    """timm's block in eval mode, with an optional adapter parallel to its MLP.

    It returns the first `output_token_count` tokens, or all tokens if that is None. Under bfloat16 autocast on a CPU,
    it uses an equivalent fast path. The fast path is disabled if a bypassed layer has a hook, was replaced, or has a
    trainable weight.
    """

    norm1: nn.Module
    attn: Any
    ls1: Any
    norm2: nn.Module
    mlp: Any
    ls2: Any

    def __init__(self, block: nn.Module, output_token_count: int | None) -> None:
        from timm.layers import Attention, Mlp

        super().__init__()
        for name, layer in block.named_children():
            self.add_module(name, layer)
        self.adapter: nn.Module | None = None
        self.output_token_count = output_token_count
        has_gate = getattr(self.attn, "gate", None) is not None
        supports_fast_path = type(self.attn) is Attention and type(self.mlp) is Mlp and not has_gate
        self._expected_types = [type(layer) for layer in self._list_bypassed_layers()] if supports_fast_path else None
        self._cached_weights: list[LinearWeights] = []
        self._cache_key: list[tuple[int, int]] = []

    def forward(self, x: Tensor) -> Tensor:
        if weights := self._get_fast_path_weights(x):
            qkv, projection, fc1, fc2 = weights
            attention = self._compute_attention(F.linear(self.norm1(x), *qkv))
            x = x[:, : self.output_token_count] + F.linear(attention, *projection)
            hidden = self.mlp.norm(self.mlp.act(F.linear(self.norm2(x), *fc1)))
            residual = F.linear(hidden, *fc2)
        else:
            x = (x + self.ls1(self.attn(self.norm1(x))))[:, : self.output_token_count]
            residual = self.ls2(self.mlp(self.norm2(x)))
        if self.adapter is not None:
            residual = residual + self.adapter(x)
        return x + residual

    def _compute_attention(self, qkv: Tensor) -> Tensor:
        """Map `qkv` (N, tokens, 3 · channels) to the attention output (N, output tokens, channels)."""
        attn = self.attn
        q, k, v = (part.transpose(1, 2).contiguous() for part in qkv.unflatten(2, (3, attn.num_heads, -1)).unbind(2))
        q, k = attn.q_norm(q[:, :, : self.output_token_count]), attn.k_norm(k)
        if k.shape[2] <= MAX_UNFUSED_ATTENTION_TOKENS:
            # In bfloat16 on a CPU, this is several times faster than the fused kernel, especially in backward.
            # Softmax is invariant to a shift of all keys. Centering them reduces the scores and their rounding error.
            k = k - k.detach().mean(2, keepdim=True)
            output = ((q * attn.scale) @ k.mT).softmax(-1) @ v
        else:
            output = F.scaled_dot_product_attention(q, k, v)
        return attn.norm(output.transpose(1, 2).flatten(2))

    def _list_bypassed_layers(self) -> list[nn.Module]:
        """List the layers whose `forward` the fast path may skip."""
        return [*self.attn.modules(), self.ls1, *self.mlp.modules(), self.ls2]

    def _get_fast_path_weights(self, x: Tensor) -> list[LinearWeights] | None:
        """Return the cached bfloat16 weights of the four linear layers, or None if the fast path does not apply."""
        if torch.compiler.is_compiling() or not x.is_cpu or not torch.is_autocast_enabled("cpu"):
            return None
        layers = self._list_bypassed_layers()
        parameters = [parameter for layer in layers for parameter in layer.parameters(recurse=False)]
        if (
            torch.get_autocast_dtype("cpu") != torch.bfloat16
            or [type(layer) for layer in layers] != self._expected_types
            or any(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks for layer in layers)
            or any(parameter.requires_grad or parameter.is_inference() for parameter in parameters)
        ):
            return None
        # Loading weights increments their version counter, and moving them changes their address.
        cache_key = [(parameter.data_ptr(), parameter._version) for parameter in parameters]
        if cache_key != self._cache_key:
            with torch.inference_mode(False):  # Inference tensors could not be used in a later training step.
                self._cached_weights = [
                    _cast_to_bfloat16(self.attn.qkv),
                    _cast_to_bfloat16(self.attn.proj, self.ls1),
                    _cast_to_bfloat16(self.mlp.fc1),
                    _cast_to_bfloat16(self.mlp.fc2, self.ls2),
                ]
            self._cache_key = cache_key
        return self._cached_weights


def _cast_to_bfloat16(linear: nn.Linear, layer_scale: nn.Module | None = None) -> LinearWeights:
    """Fold the LayerScale that follows `linear`, if any, into its weight and bias, and cast them to bfloat16."""
    scale = getattr(layer_scale, "gamma", None)
    if scale is None:
        scale = torch.ones(linear.out_features)
    bias = None if linear.bias is None else (linear.bias * scale).bfloat16()
    return (linear.weight * scale[:, None]).bfloat16(), bias
