"""Builds a run's loss, model, method and optimiser from its config, on the CPU and identically for every device."""

import copy
import functools
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file

from ...datasets import Data
from ...datasets.augment import AUGMENTATIONS
from ...datasets.mixing import MIXES, Mix
from ...losses import LOSSES, Loss, class_weights
from ...methods import METHODS, Method, View
from ...models import HEADS, MODELS, Classifier, CosineHead, create_model, load_weights, read_saved_size
from ...storage.result import RunResult, load_result
from ...storage.run_directory import METHOD_FILE, convert_read_errors
from ...utils.errors import UserError, convert_constructor_errors, convert_to_user_error
from ..config.resolver import resolve_config
from ..config.schema import ComponentConfig, Config, Parent
from . import rng
from .attributes import AttributeTracker
from .data_setup import get_normalization, load_run_data
from .network import FrozenNetwork, Network
from .optim import Optimizer, OptimizerGroup
from .reference_outputs import verify_reference_outputs
from .state import ATTRIBUTES_KEY, iter_named_parameters

Size = tuple[int, int]


class ModelInitialization(NamedTuple):
    model: Classifier
    notes: list[str]  # messages about the initial weights
    class_mean_labels: list[int]  # the classes with an untrained row in a cosine head on a frozen backbone
    mean: Sequence[float]
    std: Sequence[float]


def compute_class_weights(config: Config, class_counts: Sequence[int]) -> np.ndarray:
    return class_weights(class_counts, config.class_weights.rule, config.class_weights.beta)


def build_loss(config: Config, class_counts: Sequence[int]) -> Loss:
    rng.seed_all(rng.derive_seed(config.seed))  # `config.seed` itself would repeat the model's random numbers
    with convert_constructor_errors():
        return LOSSES[config.loss.name](class_counts, normalize=config.class_weights.normalize, **config.loss.options)


def build_mix(config: Config, class_counts: Any) -> Mix | None:
    if config.mix.name == "none" or config.optim.epochs == 0:
        return None
    with convert_constructor_errors():
        return MIXES[config.mix.name](class_counts, config.optim.epochs, **config.mix.options)


def initialize_model(config: Config, data: Data, adapts_input: bool = True) -> ModelInitialization:
    """Build the model and load its initial weights. For `adapts_input`, see `storage.legacy.Compatibility`."""
    loss = build_loss(config, data.class_counts)
    size = _get_configured_size(config) if adapts_input else None
    model = _build_model(config, loss, size, download=config.initial_weights is None)
    uses_class_means = config.model_common.tune != "all" and type(model.linear) is CosineHead
    random_vectors = model.class_vectors().detach().clone() if uses_class_means else None
    notes = _load_initial_weights(model, config, data.class_names)
    class_mean_labels = []
    if random_vectors is not None:
        class_mean_labels = (model.class_vectors() == random_vectors).all(1).nonzero().flatten().tolist()
    return ModelInitialization(model, notes, class_mean_labels, *get_normalization(config, data, adapts_input))


def build_method(config: Config, network: Network, loss: Loss, data: Data) -> Method:
    def build(method_config: ComponentConfig) -> Method:
        options = dict(method_config.options)
        for key, value in options.items():
            if isinstance(value, ComponentConfig):
                options[key] = build(value)
            elif isinstance(value, Parent):
                options[key] = _load_teacher(value.directory, network.dtype, data)
        with convert_constructor_errors():
            return METHODS[method_config.name](network, loss, **options)

    rng.seed_all(rng.derive_seed(config.seed, 0, 0, 1))
    return build(config.method)


def build_views(config: Config, method: Method) -> list[View]:
    mix = build_mix(config, method.loss.class_counts.astype(int).tolist())
    with convert_constructor_errors():
        return method.views(View(AUGMENTATIONS[config.data.augment], mix))


def build_optimizer(config: Config, method: Method) -> Optimizer:
    """Build the optimiser for `method.parameter_groups()`, and freeze the parameters that are in no group."""
    group_by_parameter = {parameter: group for group in method.parameter_groups() for parameter in group.parameters}
    parameters_by_settings: dict[tuple[float, float], dict[str, Any]] = defaultdict(dict)
    visited = set()
    for name, parameter in iter_named_parameters(method):
        parameter.requires_grad_(parameter in group_by_parameter)
        if parameter in group_by_parameter and parameter not in visited:  # layers may share a parameter
            visited.add(parameter)
            _, lr_factor, weight_decay = group_by_parameter[parameter]
            if weight_decay is None:
                is_exempt = name == "model.linear.bias" and not method.loss.decay_bias
                weight_decay = 0.0 if is_exempt else config.optim.weight_decay
            parameters_by_settings[lr_factor, weight_decay][name] = parameter
    if not parameters_by_settings:
        raise UserError(f"The method {config.method.name} has no parameter to train. Check its parameter_groups.")
    groups = [OptimizerGroup(parameters, *settings) for settings, parameters in parameters_by_settings.items()]
    return Optimizer(groups, config.optim, config.runtime.precision == "float16")


def has_epoch_hook(method: Method) -> bool:
    return type(method).begin_epoch is not Method.begin_epoch


def count_parameters(model: Classifier) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def load_trained_model(config: Config, result: dict[str, Any], directory: Path) -> tuple[Classifier, Loss]:
    """Load and verify the model and the loss of a finished run, without any download."""
    with rng.fork_rng(), convert_to_user_error():
        loss = build_loss(config, result["class_counts"])
        model = _build_model(config, loss, read_saved_size(directory), download=False)
    with convert_to_user_error():
        if load_weights(model, directory):
            raise UserError(f"The weights in {directory} are another run's: their head doesn't fit its result.")
    if (path := directory / METHOD_FILE).exists():
        with convert_read_errors(path, "Copy it again, or train again with --fresh."):
            state = load_file(path)
            loss_state = {name.removeprefix("loss."): state[name] for name in state if name.startswith("loss.")}
            loss.load_state_dict(loss_state, strict=False)
            if ATTRIBUTES_KEY in state:
                modules = dict([*model.named_modules(prefix="model"), *loss.named_modules(prefix="loss")])
                AttributeTracker(modules, ()).load(state[ATTRIBUTES_KEY].numpy().tobytes(), rng.CPU)
    verify_reference_outputs(model, loss, result["input"]["size"], directory)
    return model, loss.requires_grad_(False)


def validate_teacher(directory: Path, class_names: Sequence[str], size: Sequence[int]) -> RunResult:
    """Return the teacher's result. Raise UserError unless it has the student's classes and image size."""
    result = load_result(directory)
    if result.refit:
        raise UserError(f"The teacher {directory} is a refit. Name its run, {directory.resolve().parents[1]}.")
    if result.class_names != list(class_names):
        raise UserError(f"The teacher {directory} was trained on other classes. Train one on this run's data.")
    if result.input.size != tuple(size):
        raise UserError(f"The teacher {directory} takes images of {list(result.input.size)}, not {list(size)}.")
    return result


def build_plan(config: Config) -> dict[str, Any]:
    """Return the `plan` section of `--dry-run`."""
    data = load_run_data(config)
    model = build_trial_model(config, build_loss(config, data.class_counts))
    return {
        "class_counts": data.class_counts,
        "subset_hash": data.subset_hash,
        **({"source": data.source_summary} if data.source_summary else {}),
        "class_weights": compute_class_weights(config, data.class_counts).tolist(),
        "parameters": count_parameters(model),
        "steps": config.optim.epochs * math.ceil(len(data.train.labels) / config.optim.batch_size),
    }


def build_trial_model(config: Config, loss: Loss) -> Classifier:
    """Build the model for validation before training, when the run of `model.init_from` may not exist yet."""
    model = _build_model(config, loss, _get_configured_size(config), download=config.initial_weights is None)
    if config.initial_weights and config.initial_weights.config:
        _validate_parent_shapes(model, config.initial_weights.config, loss.class_counts.tolist())
    else:
        _load_initial_weights(model, config)
    return model


def _validate_parent_shapes(model: Classifier, parent_config: Config, class_counts: Sequence[int]) -> None:
    """Reject now what `load_weights` would reject only after the parent has been trained."""
    parent_loss = build_loss(parent_config, class_counts)
    parent = _build_model(parent_config, parent_loss, _get_configured_size(parent_config), download=False)
    shapes = {name: getattr(value, "shape", None) for name, value in model.state_dict().items()}
    for name, tensor in model.convert_state_dict(parent.state_dict()).items():
        if not name.startswith("linear.") and isinstance(tensor, torch.Tensor) and shapes.get(name) != tensor.shape:
            raise UserError(
                f"model.init_from trains a {parent_config.model.name} whose {name} doesn't fit this run's model."
            )


def _get_configured_size(config: Config) -> Size | None:
    return None if config.data.size == "auto" else (config.data.size, config.data.size)


def _load_initial_weights(model: Classifier, config: Config, class_names: Sequence[str] | None = None) -> list[str]:
    """Load the weights of `model.init_from`, if it is set, and return messages about them."""
    with convert_to_user_error():
        return load_weights(model, config.init_from, class_names) if config.init_from else []


def _build_model(config: Config, loss: Loss, size: Size | None, download: bool) -> Classifier:
    rng.seed_all(config.seed)
    name, options = config.model.name, config.model.options
    cosine_scale, tune = config.model_common.cosine_scale, config.model_common.tune
    head = "cosine" if cosine_scale else loss.head
    is_frozen_backbone = tune == "head" and name not in MODELS
    with convert_constructor_errors():
        if is_frozen_backbone and download and options["pretrained"]:
            model = copy.deepcopy(_load_frozen_backbone(name, json.dumps(options), size))
        else:
            model = create_model(name, loss.num_classes, head, options, size, download, tune)
    if is_frozen_backbone:  # reseed, so that the head is the same whether the backbone was copied or built
        rng.seed_all(config.seed)
        model.linear = HEADS[head](model.linear.in_features, loss.num_classes)
    if type(model).forward is not Classifier.forward or model._forward_hooks or model._forward_pre_hooks:
        raise UserError(
            f"{type(model).__name__} overrides or hooks `forward`, which training doesn't call: methods and refits "
            "need the features and the head separately. Move that code into `features`, or into the module `linear`."
        )
    if isinstance(model.linear, CosineHead):
        if cosine_scale and loss.head != "cosine":  # a loss that takes cosines applies its own scale
            model.linear.scale = cosine_scale
    elif loss.initial_bias is not None:
        torch.nn.init.constant_(model.linear.get_parameter("bias"), loss.initial_bias)
    return model


@functools.lru_cache(maxsize=1)
def _load_frozen_backbone(name: str, options_json: str, size: Size | None) -> Classifier:
    """Cache the backbone for the runs of a grid, since building it takes longer than training a head."""
    rng.seed_all(0)
    return create_model(name, 2, "linear", json.loads(options_json), size, tune="head")


def _load_teacher(directory: Path, dtype: torch.dtype, data: Data) -> FrozenNetwork:
    result = validate_teacher(directory, data.class_names, data.train.images.shape[1:3])
    model, loss = load_trained_model(resolve_config(result.config), result.model_dump(), directory)
    return FrozenNetwork(model, loss, result.input.mean, result.input.std, dtype)
