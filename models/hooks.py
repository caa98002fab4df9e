"""Detect module hooks that an optimized backbone would bypass."""

from torch import nn

from .batch_norm import SINGLE_VALUE_HOOKS
from .layout import pad_single_pixel

_HOOK_ATTRIBUTES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def has_foreign_hooks(model: nn.Module) -> bool:
    """Return whether any module has a hook other than the workarounds for single-value and single-pixel inputs."""
    hooks = (hook for module in model.modules() for name in _HOOK_ATTRIBUTES for hook in getattr(module, name).values())
    return any(hook not in (*SINGLE_VALUE_HOOKS, pad_single_pixel) for hook in hooks)
