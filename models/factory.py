"""Resolve a model name to a built-in or library model, and build it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..utils.errors import InputError
from ..utils.text import format_suggestion
from .backbones import Backbone
from .checkpoints import find_run_input_spec, is_external_checkpoint
from .classifier import Classifier, InputSpec
from .heads import HeadType
from .libraries import HUB_PREFIX, Size, TimmModel, find_library_model, find_quick_gelu_variant, parse_hub_repository
from .tuning import TuneMode, apply_tune_mode

_registry: Mapping[str, Callable[..., Classifier]] = {}


def set_registry(registry: Mapping[str, Callable[..., Classifier]]) -> None:
    """Keep a reference to `MODELS`. Importing it from the package would be circular."""
    global _registry
    _registry = registry


def find_model(name: str) -> Callable[..., Classifier]:
    """Return the constructor for a key of `MODELS`, `torchvision/NAME`, `hf-hub:OWNER/NAME`, `timm/NAME` or `NAME`."""
    return _registry[name.lower()] if _is_registered(name) else partial(Backbone, _resolve_backbone_name(name))


def normalize_model_name(name: str) -> str:
    """Convert `name` to lower case, except for a Hugging Face Hub repository, which is case-sensitive."""
    repository = parse_hub_repository(name)
    return name.lower() if repository is None else HUB_PREFIX + repository


def select_model_variant(name: str, parent_name: str | None = None) -> str:
    """Return the name of timm's `quickgelu` variant if the weights of `name` need it, and `name` otherwise.

    `parent_name` is the model of the run that provides the initial weights. If that run was trained with the GELU
    architecture, its weights have adapted to it, and `name` is returned.
    """
    model = _find_timm_model(name)
    if model is None or (variant := find_quick_gelu_variant(model)) is None:
        return name
    if parent_name and (parent := _find_timm_model(parent_name)) and parent.architecture == model.architecture:
        return name
    if "@" in name:
        raise InputError(
            f"The weights of {name} need QuickGELU, but its repository names GELU. Use model.name={variant}."
        )
    return f"timm/{variant}" if name.startswith("timm/") else variant


def create_model(
    name: str,
    num_classes: int,
    head: HeadType,
    options: Mapping[str, Any],
    size: Size | None,
    download: bool = True,
    tune: TuneMode = "all",
) -> Classifier:
    """Build a model, and freeze the parameters that `tune` excludes.

    A fixed-size model is built for images of `size`, or for its native size if `size` is None. Other models ignore it.
    Pass `download=False` to skip the pretrained weights when other weights will be loaded. The architecture does not
    depend on `download`.
    """
    constructor = find_model(name)
    if _is_registered(name):
        if not download and "pretrained" in options:  # A registered model has no `download` parameter.
            options = {**options, "pretrained": False}
        model = constructor(num_classes, head, **options)
    else:
        model = constructor(num_classes, head, size, download, **options)
    apply_tune_mode(model, tune, name)
    return model


def is_pretrained(name: str, options: Mapping[str, Any], init_from: str | None = None) -> bool:
    """Return whether the model starts from a library's weights, either downloaded or in the file `init_from`."""
    if options.get("pretrained"):
        return True
    return bool(not _is_registered(name) and init_from and is_external_checkpoint(init_from))


def get_input_spec(name: str, options: Mapping[str, Any], init_from: str | None = None) -> InputSpec:
    """Return the model's native image size, and the preprocessing that its initial weights expect, if any."""
    if _is_registered(name):
        return InputSpec(32)
    spec = find_library_model(_resolve_backbone_name(name)).input_spec
    if init_from and (run_spec := find_run_input_spec(init_from)):
        return run_spec._replace(size=spec.size)
    return spec if is_pretrained(name, {"pretrained": True, **options}, init_from) else InputSpec(spec.size)


def is_deprecated_timm_name(name: str) -> bool:
    """Return whether `name` is a deprecated alias of a timm model. This is False for built-in models."""
    return not _is_registered(name) and find_library_model(_resolve_backbone_name(name)).has_old_name


def _is_registered(name: str) -> bool:
    return name.lower() in _registry


def _find_timm_model(name: str) -> TimmModel | None:
    model = None if _is_registered(name) else find_library_model(_resolve_backbone_name(name))
    return model if isinstance(model, TimmModel) else None


def _resolve_backbone_name(name: str) -> str:
    """Return `name` with its library prefix. Raise InputError if the library has no such model."""
    qualified_name = name if "/" in name or ":" in name else f"timm/{name}"
    try:
        find_library_model(qualified_name)
    except (ValueError, ImportError) as error:
        if any(separator in name for separator in "/.:"):
            raise
        # A name without a prefix or tag may also be a misspelled built-in model.
        raise InputError(
            f"Unknown built-in model {name!r}.{format_suggestion(name, _registry, always=True)} "
            f"Choose from: {', '.join(_registry)}, torchvision/NAME, timm/NAME.\n{error}"
        ) from error
    return qualified_name
