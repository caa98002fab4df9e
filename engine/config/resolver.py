"""Conversion of merged settings to a `Config`: validates every key, fills in defaults, and resolves parent configs.

A parent config is one that another config refers to: the first stage of a two-stage method, or a student's teacher.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...datasets import SOURCES
from ...utils.errors import UserError, convert_to_user_error, prefix_errors
from ...utils.text import format_list
from .loading import Layer, expand_base_configs, find_config, is_config_file, merge_layers, nest_dotted_keys
from .options import Section, get_option_roles, get_options_schema, match_choice, parse_options, parse_section
from .registry import find_component, get_option_keys
from .schema import (
    DATA_OPTION_KEYS,
    DEFAULT_NAMES,
    DEFERRED_SCHEDULES,
    SECTIONS,
    ClassWeightsConfig,
    CommonModelConfig,
    ComponentConfig,
    Config,
    DataConfig,
    FilePath,
    OptimConfig,
    Parent,
    RuntimeConfig,
    ScheduleConfig,
    Seed,
    get_source_keys,
)
from .yaml_io import read_yaml

# The default of `optim.lr` for each optimizer.
FROM_SCRATCH_LRS = {"sgd": 0.1, "adamw": 1e-3}
FINE_TUNING_LRS = {"sgd": 0.01, "adamw": 1e-4}
MAX_NESTING_DEPTH = 8  # of parent configs, and of nested methods
# These data keys determine how to train and not which images to use, so a parent does not inherit them from its child.
RECIPE_KEYS = {"augment", "mean", "std"}


class _TopLevelSection(Section):
    seed: Seed = 0


class _PathSection(Section):
    path: FilePath


def resolve_config(
    document: Mapping[str, Any], overrides: Sequence[Layer] = (), depth: int = 0, select_variant: bool = False
) -> Config:
    """Validate the nested mapping `document` and fill in its defaults.

    `overrides` must already be merged into `document`; they are only passed on to parent configs. `depth` is 0 for a
    top-level config, 1 for its parents, and so on. With `select_variant`, `model.name` becomes the architecture that
    its weights need. A stored config must keep the one that it was trained with.
    """
    top_level = {key: value for key, value in document.items() if key not in SECTIONS}
    raw_config = {section: dict(document.get(section) or {}) for section in SECTIONS}
    raw_model = raw_config["model"]

    # These sections are validated before torch is imported, so that their errors are reported immediately.
    seed = parse_section(_TopLevelSection, top_level, "", extra_keys=SECTIONS).seed
    common_keys = raw_model.keys() & CommonModelConfig.model_fields.keys()
    model_common = parse_section(CommonModelConfig, {key: raw_model.pop(key) for key in common_keys}, "model")
    model_name = raw_model.get("name", DEFAULT_NAMES["model"])
    data = _resolve_data(raw_config["data"], model_name, model_common.tune, is_parent=depth > 0)
    class_weights = parse_section(ClassWeightsConfig, raw_config["class_weights"], "class_weights")
    optim = parse_section(OptimConfig, raw_config["optim"], "optim")
    schedule = _resolve_schedule(raw_config["schedule"], optim)
    runtime = parse_section(RuntimeConfig, raw_config["runtime"], "runtime")
    if optim.name == "sgd" and optim.nesterov and not optim.momentum:
        raise UserError("optim.nesterov=true requires optim.momentum > 0, got 0. Change one of the two.")

    from ...datasets.augment import AUGMENTATIONS
    from ...methods import METHODS
    from ...models import find_run_model_name, is_pretrained, select_model_variant

    data = data.model_copy(update={"augment": match_choice(data.augment, AUGMENTATIONS, "data.augment")})

    def resolve_parent(value: Any, key: str) -> Parent | None:
        if value is None or str(value).lower() == "none":
            return None
        with prefix_errors(key):
            # A parent config is a YAML file, or an inline mapping as in a saved config.yaml.
            if not (is_config_file(value) or isinstance(value, dict)):
                return Parent(parse_section(_PathSection, {"path": value}, "").path)
            if depth >= MAX_NESTING_DEPTH:
                raise UserError(
                    f"parent configs are nested more than {MAX_NESTING_DEPTH} deep. Does one refer to itself?"
                )
            # A first stage inherits the model keys that it does not set. A teacher is an independent model.
            model_defaults = dict(raw_model) if key == "model.init_from" else {}
            parent_document, parent_overrides = _load_parent_document(value, model_defaults, overrides)
            parent_document = _apply_child_settings(parent_document, seed, data, runtime)
            return Parent(config=resolve_config(parent_document, parent_overrides, depth + 1, select_variant))

    initial_weights = resolve_parent(raw_model.pop("init_from", None), "model.init_from")
    model = _resolve_component("model", raw_model)
    if select_variant:
        parent_name = None
        if initial_weights and initial_weights.config:
            parent_name = initial_weights.config.model.name
        elif initial_weights:
            parent_name = find_run_model_name(initial_weights.directory)
        with convert_to_user_error():
            model = replace(model, name=select_model_variant(model.name, parent_name))
    loss = _resolve_component("loss", raw_config["loss"])
    mix = _resolve_component("mix", raw_config["mix"])
    method = _resolve_method(raw_config["method"], resolve_parent)
    if "lr" not in raw_config["optim"]:
        is_fine_tuning = is_pretrained(model.name, model.options, initial_weights.path if initial_weights else None)
        default_lrs = FINE_TUNING_LRS if is_fine_tuning else FROM_SCRATCH_LRS
        optim = optim.model_copy(update={"lr": default_lrs[optim.name]})

    config = Config(
        seed, data, model, model_common, initial_weights, method, loss, mix, class_weights, schedule, optim, runtime
    )
    for component in config.methods:
        if METHODS[component.name].needs_trained_model and not config.has_trained_weights:
            raise UserError(
                f"The method {component.name} trains only the head, so it needs trained weights. "
                "Set model.init_from to a run directory or a config."
            )
    return config


def _resolve_data(raw_data: dict[str, Any], model_name: object, tune: str, is_parent: bool) -> DataConfig:
    """Validate the `data` section, whose defaults and valid keys depend on the source and on the model."""
    source_name = match_choice(raw_data.get("name", DEFAULT_NAMES["data"]), SOURCES, "data.name")
    source = SOURCES[source_name]
    # Without augmentation, the features of a frozen backbone can be computed once.
    defaults = {"augment": "none" if tune == "head" else source.augment, "imbalance": source.imbalance}
    # A parent inherits its child's `data.size`, which may be valid only for the child's transformer.
    if is_parent and not source.resizes and not _can_rescale_input(model_name):
        raw_data = raw_data | {"size": "auto"}
    data = parse_section(DataConfig, defaults | raw_data | {"name": source_name}, "data")

    if data.folds == 1:
        raise UserError("data.folds is 1, but cross-validation needs at least 2. Set it to 0 for a single test split.")
    if data.size != "auto" and not source.resizes and not _can_rescale_input(model_name):
        raise UserError(
            f"data.size is {data.size}, but {source_name} images are not resized, and only a transformer rescales "
            "its input. Remove data.size."
        )
    source_keys = get_source_keys(source_name)
    for key in DATA_OPTION_KEYS:
        if key not in source_keys and getattr(data, key) != DataConfig.model_fields[key].default:
            supporting_sources = format_list([name for name in SOURCES if key in get_source_keys(name)])
            raise UserError(
                f"data.{key} has no effect on {source_name}, only on these sources: {supporting_sources}. "
                f"Remove data.{key}."
            )
    return data


def _can_rescale_input(model_name: object) -> bool:
    """Return whether the model itself rescales images to `data.size`. This imports torch."""
    from ...models.backbones import has_fixed_input_size

    _, model_factory = find_component("model", model_name)
    return has_fixed_input_size(model_factory)


def _resolve_schedule(raw_schedule: dict[str, Any], optim: OptimConfig) -> ScheduleConfig:
    schedule = parse_section(ScheduleConfig, raw_schedule, "schedule")
    if schedule.name not in DEFERRED_SCHEDULES:
        if schedule.start is not None:
            raise UserError(
                f"schedule.start is {schedule.start}, but only drw and drs have a start, and schedule.name is "
                f"{schedule.name}. Remove schedule.start."
            )
        return schedule
    start = schedule.start
    if start is None:
        if not optim.milestones:
            raise UserError(
                f"{schedule.name} starts at the first milestone, but optim.milestones is empty. Set schedule.start."
            )
        start = min(optim.milestones, key=optim.to_epochs)
    if optim.to_epochs(start) >= optim.epochs > 0:
        raise UserError(
            f"schedule.start is {start}, but it must be less than optim.epochs={optim.epochs}. "
            "Reduce it, or use a fraction such as 0.8."
        )
    return schedule.model_copy(update={"start": start})


def _resolve_component(section: str, raw_section: dict[str, Any]) -> ComponentConfig:
    raw_options = dict(raw_section)
    name, component = find_component(section, raw_options.pop("name", DEFAULT_NAMES[section]))
    extra_keys = ("name", "init_from", *CommonModelConfig.model_fields) if section == "model" else ("name",)
    return ComponentConfig(name, parse_options(component, raw_options, section, extra_keys, component_name=name))


def _resolve_method(
    raw_method: dict[str, Any], resolve_parent: Callable[[Any, str], Parent | None], depth: int = 0
) -> ComponentConfig:
    """Validate a `method` section, whose options may be teachers or nested methods (students)."""
    if depth >= MAX_NESTING_DEPTH:
        raise UserError(f"Methods are nested more than {MAX_NESTING_DEPTH} deep. Remove some of them.")
    _, method_class = find_component("method", raw_method.get("name", DEFAULT_NAMES["method"]))
    roles = get_option_roles(method_class)
    for key, role in roles.items():
        if role == "student":
            _nest_student_options(raw_method, key)
    method = _resolve_component("method", raw_method)
    for key, role in roles.items():
        if role == "student":
            method.options[key] = _resolve_method(method.options[key], resolve_parent, depth + 1)
            continue
        method.options[key] = resolve_parent(method.options[key], f"method.{key}")
        if method.options[key] is None and get_options_schema(method_class).model_fields[key].is_required():
            raise UserError(f"The method {method.name} requires method.{key}: a finished run's directory, or a config.")
    return method


def _nest_student_options(raw_method: dict[str, Any], student_key: str) -> None:
    """Move dotted keys such as `student.temperature` into the mapping `raw_method[student_key]`, in place."""
    value = raw_method.get(student_key) or {}
    student = {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {"name": value}
    for key in list(raw_method):
        if key.startswith(f"{student_key}."):
            student[key.partition(".")[2]] = raw_method.pop(key)
    raw_method[student_key] = student


def _load_parent_document(
    source: str | dict[str, Any], model_defaults: dict[str, Any], child_overrides: Sequence[Layer]
) -> tuple[Layer, list[Layer]]:
    """Return the merged settings of a parent config, and the parts of `child_overrides` that were applied to them."""
    if isinstance(source, dict):
        layers = expand_base_configs(source, Path(), "")
    else:
        path = find_config(source)
        layers = expand_base_configs(read_yaml(path), path.parent, str(path), (path.resolve(),))
    document = merge_layers([{"model": model_defaults}, *(layer for layer, _ in layers)])
    if document.pop("grid", None):
        raise UserError("a parent must be a single run, but this config has a grid. Use a config without one.")
    applied_overrides = []
    for child_layer in child_overrides:
        parent_layer = _select_parent_overrides(child_layer, document)
        applied_overrides.append(parent_layer)
        document = merge_layers([document, parent_layer])
    return document, applied_overrides


def _select_parent_overrides(overrides: Layer, parent_document: Layer) -> Layer:
    """Return `overrides` without the `method` and `grid` sections, and without options that the parent lacks."""
    selected = {section: values for section, values in overrides.items() if section not in ("method", "grid")}
    for section in selected.keys() & {"model", "loss", "mix", "schedule"}:
        parent_name = parent_document.get(section, {}).get("name", DEFAULT_NAMES[section])
        valid_keys = {"name", *get_option_keys(section, selected[section].get("name", parent_name))}
        selected[section] = {key: value for key, value in selected[section].items() if key in valid_keys}
    return selected


def _apply_child_settings(parent_document: Layer, seed: int, data: DataConfig, runtime: RuntimeConfig) -> Layer:
    """Return `parent_document` with the child's seed, runtime and data, except for the `RECIPE_KEYS`."""
    parent_recipe = {key: value for key, value in parent_document.get("data", {}).items() if key in RECIPE_KEYS}
    child_data = data.model_dump(mode="json", exclude=RECIPE_KEYS)
    inherited = {"seed": seed, "data": parent_recipe | child_data, "runtime": runtime.model_dump()}
    return parent_document | nest_dotted_keys(inherited)
