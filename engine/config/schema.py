"""The keys of a config, with their types and defaults. The defaults are Cao et al.'s recipe with plain training."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ...datasets import SOURCES
from ...datasets.images.image_files import MAX_IMAGE_SIZE
from ...datasets.subsets import resolve_count
from ...utils.files import expand_user
from .options import Section, match_choice

SECTIONS = ("data", "model", "method", "loss", "mix", "class_weights", "schedule", "optim", "runtime")
DEFAULT_NAMES = {
    "data": "cifar10",
    "model": "resnet32",
    "method": "plain",
    "loss": "ce",
    "mix": "none",
    "schedule": "erm",
}
DEFERRED_SCHEDULES = ("drw", "drs")
MAX_FOLDS = 100
# The data keys that locate the images of a directory or list, and their labels, splits and groups.
LAYOUT_KEYS = (
    *("images", "val", "test", "path_column", "label_column", "split_column", "group_column"),
    *("class_level", "group_level", "encoding", "exclude"),
)


def _validate_count_or_fraction(value: float) -> float:
    if value >= 1 and not value.is_integer():
        raise ValueError("it should be an integer, or a fraction below 1")
    return int(value) if value.is_integer() else value


def _validate_device_name(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", name.lower()):
        raise ValueError("it should be auto, cpu, cuda or cuda:N")
    return name.lower()


def _validate_encoding(name: str) -> str:
    try:
        if name != "auto":
            "".encode(name)
    except (LookupError, ValueError):
        raise ValueError("it should be auto, or a text encoding such as utf-8, cp1250 or euc-kr") from None
    return name


def _wrap_in_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


CountOrFraction = Annotated[float, Field(ge=0), AfterValidator(_validate_count_or_fraction)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
FilePath = Annotated[str, Field(min_length=1), AfterValidator(lambda path: str(expand_user(path)))]
Mean = Annotated[float, Field(ge=0, le=1)]
Std = Annotated[float, Field(gt=0, le=1)]
Column = Annotated[str, Field(min_length=1)]
Columns = Column | Annotated[tuple[Column, ...], Field(min_length=1)]
Patterns = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_wrap_in_list)]

_LEVEL_DESCRIPTION = "auto, or a directory level from 1"
_COLUMNS_DESCRIPTION = "a column name, or a list of column names as in [MEL, NV]"
_CHANNELS_DESCRIPTION = "auto, or three numbers on the scale where white is 1, as in [0.5, 0.5, 0.5]"


class DataConfig(Section):
    name: str = DEFAULT_NAMES["data"]
    root: FilePath = "data"
    imbalance: Literal["exp", "step", "none"] = "exp"
    factor: PositiveFloat = 100.0
    subset_seed: Seed = 0
    augment: str = "crop_flip"
    mean: Literal["auto"] | tuple[Mean, Mean, Mean] = Field("auto", description=_CHANNELS_DESCRIPTION)
    std: Literal["auto"] | tuple[Std, Std, Std] = Field("auto", description=_CHANNELS_DESCRIPTION)
    holdout: CountOrFraction = 0
    folds: Annotated[int, Field(ge=0, le=MAX_FOLDS)] = 0
    size: Literal["auto"] | Annotated[int, Field(ge=1, le=MAX_IMAGE_SIZE)] = "auto"
    fit: Literal["crop", "pad"] = "crop"
    duplicates: Literal["drop", "keep"] = "drop"
    images: FilePath | None = None
    val: FilePath | None = None
    test: FilePath | None = None
    path_column: Column = "auto"
    label_column: Columns = Field("auto", description=_COLUMNS_DESCRIPTION)
    split_column: Column = "auto"
    group_column: Columns = Field("auto", description=_COLUMNS_DESCRIPTION)
    class_level: Literal["auto"] | PositiveInt = Field("auto", description=_LEVEL_DESCRIPTION)
    group_level: Literal["auto"] | PositiveInt = Field("auto", description=_LEVEL_DESCRIPTION)
    encoding: Annotated[str, AfterValidator(_validate_encoding)] = "auto"
    exclude: Patterns = Field((), description="a glob pattern, or a list of them as in ['*_mask.png', backup]")


class ClassWeightsConfig(Section):
    rule: Literal["effective", "inverse", "inverse_sqrt"] = "effective"
    beta: BelowOne = 0.9999
    normalize: Literal["auto", "weight_sum", "batch_size"] = "auto"


class ScheduleConfig(Section):
    name: Literal["erm", "resample", "reweight", "drw", "drs"] = "erm"
    start: CountOrFraction | None = None


class OptimConfig(Section):
    name: Literal["sgd", "adamw"] = "sgd"
    epochs: Annotated[int, Field(ge=0, le=100_000)] = 200
    batch_size: Annotated[int, Field(ge=1, le=10**9)] = 128
    lr: PositiveFloat = 0.1
    scale_lr_from: PositiveInt | None = None
    momentum: BelowOne = 0.9
    nesterov: bool = False
    beta2: BelowOne = 0.999
    weight_decay: NonNegativeFloat = 2e-4
    warmup: CountOrFraction = 5
    warmup_by: Literal["epoch", "step"] = "epoch"
    curve: Literal["steps", "cosine"] = "steps"
    milestones: tuple[CountOrFraction, ...] = Field(
        (0.8, 0.9), description="a list of epochs or fractions, as in [160, 180]"
    )
    decay: Annotated[float, Field(gt=0, le=1)] = 0.01
    ema: BelowOne = 0.0
    sam: NonNegativeFloat = 0.0

    def to_epochs(self, count_or_fraction: float) -> int:
        """Convert an epoch count, or a fraction of `epochs`, to an epoch count."""
        return resolve_count(count_or_fraction, self.epochs)


class RuntimeConfig(Section):
    device: Annotated[str, AfterValidator(_validate_device_name)] = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    compile: Literal["auto"] | bool = Field("auto", description="auto, true or false")
    deterministic: bool = False
    checkpoint_seconds: NonNegativeFloat = 10.0
    test_every: PositiveInt = 1


class CommonModelConfig(Section):
    """The keys that every model has, apart from `name` and `init_from`."""

    cosine_scale: PositiveFloat | None = None
    tune: Literal["all", "head", "adapters"] = "all"


# The sections with a fixed set of keys. The keys of the other sections depend on their `name`.
FIXED_SECTIONS: dict[str, type[Section]] = {
    "data": DataConfig,
    "class_weights": ClassWeightsConfig,
    "schedule": ScheduleConfig,
    "optim": OptimConfig,
    "runtime": RuntimeConfig,
}


@dataclass(frozen=True)
class ComponentConfig:
    """A model, method, loss or mix: its registry name, and the values of the options that it declares."""

    name: str
    options: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        options = {
            key: value.to_dict() if isinstance(value, ComponentConfig | Parent) else value
            for key, value in self.options.items()
        }
        return {"name": self.name, **options}


@dataclass(frozen=True)
class Parent:
    """The source of initial or teacher weights: a weights file, a run directory, or a config that is trained first."""

    path: str | None = None  # for a config, the launcher sets this to its run directory
    config: "Config | None" = None

    @property
    def directory(self) -> Path:
        assert self.path is not None
        return Path(self.path)

    def to_dict(self) -> dict[str, Any] | str | None:
        return self.config.to_dict() if self.config else self.path


@dataclass(frozen=True)
class Config:
    """The validated settings of one run, with all defaults filled in."""

    seed: int
    data: DataConfig
    model: ComponentConfig
    model_common: CommonModelConfig
    initial_weights: Parent | None  # `model.init_from`
    method: ComponentConfig
    loss: ComponentConfig
    mix: ComponentConfig
    class_weights: ClassWeightsConfig
    schedule: ScheduleConfig
    optim: OptimConfig
    runtime: RuntimeConfig

    @property
    def init_from(self) -> str | None:
        return self.initial_weights.path if self.initial_weights else None

    @property
    def has_trained_weights(self) -> bool:
        """Whether the model is initialized from trained weights instead of randomly."""
        return self.initial_weights is not None or bool(self.model.options.get("pretrained"))

    @property
    def trains_on_features(self) -> bool:
        """Whether features can be computed once, because the backbone is frozen and the images are not transformed."""
        has_constant_inputs = (self.data.augment, self.mix.name, self.method.name) == ("none", "none", "plain")
        return self.model_common.tune == "head" and has_constant_inputs

    @property
    def methods(self) -> list[ComponentConfig]:
        """The method and its nested methods, in breadth-first order."""
        methods = [self.method]
        for method in methods:
            methods += [value for value in method.options.values() if isinstance(value, ComponentConfig)]
        return methods

    @property
    def teachers(self) -> list[Parent]:
        return [value for method in self.methods for value in method.options.values() if isinstance(value, Parent)]

    @property
    def parents(self) -> list[Parent]:
        return [self.initial_weights, *self.teachers] if self.initial_weights else self.teachers

    @property
    def ancestor_paths(self) -> list[Path]:
        """The run directories and weights files that this run depends on, directly or through parent configs.

        The directory of a parent config is not included, since that parent is trained on this run's data.
        """
        paths = []
        for parent in self.parents:
            paths += parent.config.ancestor_paths if parent.config else [parent.directory]
        return paths

    def to_dict(self) -> dict[str, Any]:
        """Return the content of config.yaml. `resolve_config` is the inverse."""
        init_from = self.initial_weights.to_dict() if self.initial_weights else None
        return {
            "seed": self.seed,
            "data": self.data.model_dump(mode="json"),
            "model": {**self.model.to_dict(), **self.model_common.model_dump(mode="json"), "init_from": init_from},
            "method": self.method.to_dict(),
            "loss": self.loss.to_dict(),
            "mix": self.mix.to_dict(),
            "class_weights": self.class_weights.model_dump(mode="json"),
            "schedule": self.schedule.model_dump(mode="json", exclude_none=True),
            "optim": self.optim.model_dump(mode="json"),
            "runtime": self.runtime.model_dump(mode="json"),
        }


# The data keys that `load_data` takes as keyword arguments.
DATA_OPTION_KEYS = ("fit", "duplicates", "folds", *LAYOUT_KEYS)


def get_source_keys(source_name: object) -> list[str]:
    """Return the source-specific data keys that this source supports."""
    source = SOURCES[match_choice(source_name, SOURCES, "data.name")]
    keys: list[str] = []
    if source.resizes:
        keys += ["size", "fit"]
    if not source.public:
        keys += ["duplicates", "folds"]
    if source.has_options:
        keys += LAYOUT_KEYS
    return keys


def get_data_options(data: DataConfig) -> dict[str, Any]:
    """Return the keyword arguments for `load_data`."""
    return {key: getattr(data, key) for key in DATA_OPTION_KEYS}


def get_data_settings(data: DataConfig) -> dict[str, Any]:
    """Return the data settings that affect the result, in a form that is identical for equivalent sections."""
    settings = data.model_dump(mode="json")
    settings["factor"] = float(f"{max(data.factor, 1 / data.factor):.12g}")
    if data.imbalance == "none" or data.factor == 1:
        settings |= {"imbalance": "none", "factor": 1.0}
    if SOURCES[data.name].public:
        del settings["root"]
    return settings
