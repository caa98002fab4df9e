"""Batch norm for inputs with a single value per channel, which have no batch statistics."""

from torch import Tensor, nn


def list_batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)]


def register_single_value_hooks(model: nn.Module) -> None:
    """Make batch norm use its running statistics for one value per channel, which PyTorch rejects in training mode.

    This occurs when the last batch of an epoch has one image and the feature map is 1×1. Unlike a subclass, hooks
    preserve the layer's type, which batch norm folding and the fused kernels check.
    """
    for layer in list_batch_norms(model):
        layer.is_temporarily_eval = False  # type: ignore[assignment]
        layer.register_forward_pre_hook(_set_eval_for_single_value)
        layer.register_forward_hook(_restore_training_mode)


def _set_eval_for_single_value(layer: nn.Module, inputs: tuple[Tensor]) -> None:
    if layer.training and inputs[0].numel() == inputs[0].shape[1]:
        layer.training = False
        layer.is_temporarily_eval = True  # type: ignore[assignment]


def _restore_training_mode(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
    if layer.is_temporarily_eval:
        layer.training = True
        layer.is_temporarily_eval = False  # type: ignore[assignment]


SINGLE_VALUE_HOOKS = _set_eval_for_single_value, _restore_training_mode
