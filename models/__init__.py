"""The model registry. `find_model("resnet32")(num_classes, head, **options)` builds a model.

The keyword-only parameters of a model's constructor are its options in a config.
"""

from collections.abc import Callable
from functools import partial

from .backbones import Backbone
from .checkpoints import find_run_model_name, find_weights_file, load_weights, read_saved_size
from .classifier import Classifier, InputSpec
from .experts import ExpertResNet
from .factory import (
    create_model,
    find_model,
    get_input_spec,
    is_deprecated_timm_name,
    is_pretrained,
    normalize_model_name,
    select_model_variant,
    set_registry,
)
from .heads import HEADS, CosineHead, HeadType
from .resnet import CifarResNet
from .tuning import TuneMode

__all__ = [
    "HEADS",
    "MODELS",
    "Backbone",
    "CifarResNet",
    "Classifier",
    "CosineHead",
    "HeadType",
    "InputSpec",
    "TuneMode",
    "create_model",
    "find_model",
    "find_run_model_name",
    "find_weights_file",
    "get_input_spec",
    "is_deprecated_timm_name",
    "is_pretrained",
    "load_weights",
    "normalize_model_name",
    "read_saved_size",
    "select_model_variant",
]

MODELS: dict[str, Callable[..., Classifier]] = {
    "resnet20": partial(CifarResNet, 20),
    "resnet32": partial(CifarResNet, 32),
    "resnet44": partial(CifarResNet, 44),
    "resnet56": partial(CifarResNet, 56),
    "resnet110": partial(CifarResNet, 110),
    "resnet32_experts": partial(ExpertResNet, 32),
}
set_registry(MODELS)
