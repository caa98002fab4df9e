"""The identity of an experiment: its canonical settings, its directory name, and the name of its shared prefix.

Run directories are found by name, so any change to the names or hashes computed here orphans existing runs.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...datasets import SOURCES
from ...losses import LOSSES
from .options import get_options_schema
from .rebalancing import get_rebalancing_start, is_resampled, is_weighted
from .registry import find_component
from .schema import FIXED_SECTIONS, CommonModelConfig, ComponentConfig, Config, Parent, get_data_settings

MAX_SLUG_BYTES = 90
HASH_LENGTH = 10

_CIFAR_RESNETS = ("resnet20", "resnet32", "resnet44", "resnet56", "resnet110")
_CLASS_WEIGHT_KEYS = ("class_weights.rule", "class_weights.beta")
# These keys, and the options of the method and the loss, appear in a name when they differ from their defaults.
_SLUG_KEYS = (
    *_CLASS_WEIGHT_KEYS,
    "data.holdout",
    "runtime.precision",
    *(f"optim.{key}" for key in ("name", "epochs", "batch_size", "lr", "weight_decay", "curve", "ema", "sam")),
)
_SCHEMA_DEFAULTS = {
    f"{section}.{key}": value
    for section, schema in (FIXED_SECTIONS | {"model": CommonModelConfig}).items()
    for key, value in schema().model_dump(mode="json").items()
    if section != "schedule"
} | {"method.name": "plain"}

# A hash omits the settings that are at their defaults, so that adding a key or an option renames no directory.
# The following options are always hashed, since existing directory names depend on it.
_ALWAYS_HASHED_MODEL_OPTIONS = {"shortcut", "init", "pretrained", "freeze_batch_norm"}
_ALWAYS_HASHED_OPTIONS = {  # by the name of the loss or mix
    "focal": {"gamma"},
    "sigmoid_focal": {"gamma"},
    "ldam": {"max_margin", "scale", "exponent"},
    "hinge": {"max_margin", "scale", "exponent"},
    "cb": {"form", "gamma"},
    "balanced_softmax": {"tau"},
    "vs": {"gamma", "tau"},
    "mixup": {"alpha"},
    "cmo": {"alpha", "probability", "exponent", "plain_first", "plain_last"},
}


def get_canonical_settings(config: Config) -> dict[str, Any]:
    """Return the settings that affect the result, except the seed, by dotted key.

    Equivalent configs have equal canonical settings.
    """
    sections = config.to_dict() | {"data": get_data_settings(config.data)}
    del sections["seed"], sections["method"]
    settings = {f"{section}.{key}": value for section, values in sections.items() for key, value in values.items()}
    settings["model.init_from"] = _get_parent_id(config.initial_weights)
    for prefix, method in _iter_methods("method", config.method):
        settings[f"{prefix}.name"] = method.name
        for key, value in method.options.items():
            if not isinstance(value, ComponentConfig):
                settings[f"{prefix}.{key}"] = _get_parent_id(value) if isinstance(value, Parent) else value

    optim, loss_class = config.optim, LOSSES[config.loss.name]
    settings["optim.warmup"] = optim.to_epochs(optim.warmup)
    settings["optim.milestones"] = sorted(map(optim.to_epochs, optim.milestones))
    if loss_class.head == "cosine":
        settings["model.cosine_scale"] = None
    if config.schedule.start is not None:
        settings["schedule.start"] = get_rebalancing_start(config)
    if loss_class.always_weighted and config.schedule.name == "reweight":
        settings["schedule.name"] = "erm"
    if config.class_weights.normalize == "auto":
        settings["class_weights.normalize"] = loss_class.default_normalize

    unused_keys = _list_unused_keys(config)
    return {key: value for key, value in settings.items() if key not in unused_keys}


def build_experiment_name(config: Config, hash_all_options: bool = False) -> str:
    """Return the name of the directory that holds an experiment's seeds, such as `cifar10-exp100-ldam-drw-08d4f3123f`.

    With `hash_all_options`, the options of a method, loss, mix or custom model are hashed even at their defaults.
    """
    settings = get_canonical_settings(config)
    digest = _hash_settings(settings, _get_omitted_defaults(config, hash_all_options))
    return f"{_build_slug(config, settings)}-{digest}"


def count_prefix_epochs(config: Config) -> int:
    """Return the length of the shared prefix: the epochs before the schedule starts, which other runs can reuse."""
    start = get_rebalancing_start(config)
    return config.optim.epochs if start is None else start


def build_prefix_name(config: Config) -> str:
    """Return a name that is equal for runs that train identically until their schedules start, such as ERM and DRW.

    A method depends on the schedule only through the class weights of the loss, so this holds for every method.
    """
    settings = {key: value for key, value in get_canonical_settings(config).items() if not key.startswith("schedule.")}
    initial_rebalancing = {"weighted": is_weighted(config, 0), "resampled": is_resampled(config, 0)}
    if not any(initial_rebalancing.values()):
        settings = {key: value for key, value in settings.items() if key not in _CLASS_WEIGHT_KEYS}
    settings["runtime.test_every"] = config.runtime.test_every  # a prefix checkpoint includes its test metrics
    digest = _hash_settings(settings | initial_rebalancing, _get_omitted_defaults(config, hash_all_options=True))
    return f"{digest}-seed{config.seed}"


def _list_unused_keys(config: Config) -> list[str]:
    """Return the keys that do not affect the result of this config."""
    keys = ["runtime.device", "runtime.compile", "runtime.checkpoint_seconds", "runtime.test_every"]
    if config.optim.curve != "steps":
        keys += ["optim.milestones", "optim.decay"]
    keys.append("optim.beta2" if config.optim.name == "sgd" else "optim.nesterov")
    if config.schedule.name == "erm" and not LOSSES[config.loss.name].always_weighted:
        keys += _CLASS_WEIGHT_KEYS
    elif config.class_weights.rule != "effective":
        keys.append("class_weights.beta")
    return keys


def _get_parent_id(parent: Parent | None) -> str | None:
    if parent is None:
        return None
    return build_experiment_name(parent.config) if parent.config else parent.path


def _iter_methods(prefix: str, method: ComponentConfig) -> Iterator[tuple[str, ComponentConfig]]:
    """Yield `method` and its nested methods, each with its dotted key."""
    yield prefix, method
    for key, value in method.options.items():
        if isinstance(value, ComponentConfig):
            yield from _iter_methods(f"{prefix}.{key}", value)


def _build_slug(config: Config, settings: dict[str, Any]) -> str:
    """Return the human-readable part of an experiment name, which is safe to use in a file name."""
    tokens = [Path(settings["data.root"]).stem if "data.root" in settings else config.data.name]
    if settings["data.imbalance"] != "none":
        tokens.append(f"{settings['data.imbalance']}{settings['data.factor']:g}")
    if config.model.name != "resnet32":
        tokens.append(config.model.name)
    if config.model_common.tune != "all":
        tokens.append(config.model_common.tune)
    tokens += [method.name for method in config.methods if method.name != "plain"]
    tokens += [config.loss.name, settings["schedule.name"]]
    if config.mix.name != "none":
        tokens.append(config.mix.name)
    default_augment = "none" if config.model_common.tune == "head" else SOURCES[config.data.name].augment
    if config.data.augment != default_augment:
        tokens.append(config.data.augment)

    option_defaults = _get_option_defaults(config)
    keys = [key for key in option_defaults if key.startswith(("method.", "loss."))]
    if config.model.name in _CIFAR_RESNETS:
        keys.append("model.width")
    keys += _SLUG_KEYS
    defaults = _SCHEMA_DEFAULTS | option_defaults
    tokens += [_format_token(key, settings[key]) for key in keys if key in settings and settings[key] != defaults[key]]

    slug = re.sub(r"[^\w.-]+", "_", "-".join(tokens)).lstrip(".-")
    return slug.encode()[:MAX_SLUG_BYTES].decode(errors="ignore")


def _format_token(key: str, value: object) -> str:
    """Format `optim.name: adamw` as `adamw`, and `loss.gamma: 2.0` as `gamma2`."""
    if isinstance(value, str):
        return value
    return key.rpartition(".")[2] + str(value).removesuffix(".0")


def _get_option_defaults(config: Config) -> dict[str, Any]:
    """Return the defaults of the components' options, by dotted key.

    A required option of the loss is included, with pydantic's placeholder as its default, so it appears in the slug.
    """
    components = [
        ("model", config.model),
        *_iter_methods("method", config.method),
        ("loss", config.loss),
        ("mix", config.mix),
    ]
    defaults = {}
    for prefix, component_config in components:
        _, component = find_component(prefix.partition(".")[0], component_config.name)
        for key, field in get_options_schema(component).model_fields.items():
            if not field.is_required() or prefix == "loss":
                defaults[f"{prefix}.{key}"] = field.default
    return defaults


def _get_omitted_defaults(config: Config, hash_all_options: bool) -> dict[str, Any]:
    """Return the default of each setting that the hash omits while the setting has that value."""
    is_custom_model = config.model.name not in _CIFAR_RESNETS and "pretrained" not in config.model.options
    always_hashed = {
        "model": _ALWAYS_HASHED_MODEL_OPTIONS,
        "loss": _ALWAYS_HASHED_OPTIONS.get(config.loss.name, set()),
        "mix": _ALWAYS_HASHED_OPTIONS.get(config.mix.name, set()),
    }
    defaults = dict(_SCHEMA_DEFAULTS)
    for key, default in _get_option_defaults(config).items():
        section, _, option = key.partition(".")
        if hash_all_options and (section != "model" or is_custom_model):
            continue
        if option not in always_hashed.get(section, ()):
            defaults[key] = default
    return defaults


def _hash_settings(settings: dict[str, Any], omitted_defaults: dict[str, Any]) -> str:
    hashed_settings = {
        key: float(value) if type(value) is int else value  # 1 and 1.0 must have the same hash
        for key, value in settings.items()
        if key not in omitted_defaults or value != omitted_defaults[key]
    }
    return hashlib.sha256(json.dumps(hashed_settings, sort_keys=True).encode()).hexdigest()[:HASH_LENGTH]
