"""Loads the data of a new or a stored run, and determines its image size, central crop and normalisation."""

import csv
import functools
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ...datasets import SOURCES, Data, load_data
from ...datasets.augment import AUGMENTATIONS
from ...datasets.images.crops import CentralCrop
from ...datasets.images.decoding import PreprocessingConfig
from ...datasets.loader.full_resolution import find_leading_crop
from ...datasets.options import DataOptions
from ...datasets.split_file import has_group_column, is_valid_split_of, read_split_file, relocate_rows, restore_data
from ...datasets.splitting.seen import SeenImages
from ...datasets.splitting.splitter import SplitRules
from ...models import MODELS, InputSpec, find_model, get_input_spec, is_deprecated_timm_name
from ...models.backbones import has_fixed_input_size
from ...storage.checkpoint_header import read_header
from ...storage.legacy import (
    DEPRECATED_NAME_INPUT,
    FORMAT2_SPLIT_RULES,
    get_compatibility,
    select_format2_group_columns,
)
from ...storage.result import InputRecord, RunResult, find_input_record, load_result
from ...storage.run_directory import ACCEPTED_FILE, CHECKPOINT_FILE, RESULT_FILE, SPLIT_FILE, find_run_directory
from ...utils.errors import UserError, convert_to_user_error
from ...utils.files import expand_user, hash_file
from ...utils.text import format_list
from ..config.resolver import resolve_config
from ..config.schema import Config, DataConfig, get_data_options
from .trained_images import read_trained_images


class TrainingHistory(NamedTuple):
    """The images that some weights were trained on."""

    seen: SeenImages
    unknown: tuple[Path, ...] = ()  # runs without trained_images.safetensors, whose data has changed or is missing


@dataclass(frozen=True)
class StoredSplit:
    """The split of a stored run. Equal splits of different runs compare equal, so they share a cache entry."""

    content_hash: str  # of split.csv, or the data digest if the run has no such file
    root: str  # `data.root` when the run was trained
    path: Path = field(compare=False)  # of split.csv, which arrays lack
    digests: Mapping[str, str] = field(compare=False)

    @property
    def has_group_ids(self) -> bool:
        return self.path.is_file() and has_group_column(self.path)


class DataArguments(NamedTuple):
    """Everything that determines a run's data. It is hashable, for use as a cache key."""

    keywords: tuple[tuple[str, Any], ...]  # of `load_data`
    stored_split: StoredSplit | None


def load_run_data(config: Config, directory: Path | None = None) -> Data:
    """Load the data to train `config` on. A run stored in `directory` keeps its split unless the source has changed."""
    keywords, stored_split = get_data_arguments(config, directory)
    if stored_split is None:
        return _read_source(keywords)
    size = dict(keywords)["size"]
    try:
        data = _read_source(keywords)
    except UserError:
        # The source may be rejected for a reason that does not concern the run's images.
        stored_data = _reproduce_split(stored_split, keywords)
        if stored_data := stored_data or _restore_split(stored_split, config, size, _get_preprocessing(keywords)):
            return stored_data
        raise
    if data.matches(stored_split.digests):
        return data
    if stored_data := _reproduce_split(stored_split, keywords):
        return stored_data
    if not (stored_data := _restore_split(stored_split, config, size, data.preprocessing)):
        return data

    allows_unread_files = config.data.name == "folder"  # a list may have lost a row, but a directory has lost no file
    if is_valid_split_of(stored_data, data, allows_unread_files):
        return stored_data
    if not stored_split.has_group_ids and config.data.group_column == "auto":
        # The reader may detect groups that the run's release did not, which is no change to the data.
        group_column = select_format2_group_columns(data.grouped_by.split(" or "))
        format2_data = _read_with_format2_rules(keywords, group_column=group_column)
        if format2_data and is_valid_split_of(stored_data, format2_data, allows_unread_files):
            return stored_data
    return data


def load_finished_run_data(config: Config, directory: Path, result: RunResult) -> Data | None:
    """Load exactly the data that the run in `directory` was trained with, or return None if that has changed."""
    stored_split = _find_stored_split(directory)
    if data := _restore_split(stored_split, config, result.input.size[0], get_recorded_preprocessing(result.input)):
        return data
    data = load_run_data(config, directory)  # arrays have no split.csv, and files may have been renamed
    return data if data.matches(result.digests) else None


def get_data_arguments(config: Config, directory: Path | None = None) -> DataArguments:
    source, compatibility = SOURCES[config.data.name], get_compatibility(directory)
    size = None if config.data.size == "auto" else config.data.size
    if size is None and source.resizes:
        size = _get_input_spec(config, compatibility.adapts_input).size
    keys = ("name", "root", "imbalance", "factor", "subset_seed", "holdout")
    keywords = {key: getattr(config.data, key) for key in keys} | {"size": size} | get_data_options(config.data)
    if not source.public and not compatibility.strict_data:
        keywords["strict"] = False
    elif not source.public:
        history = find_inherited_images(config, directory)
        _reject_unknown_overlap(config.data, history.unknown)
        keywords |= {"seen": history.seen, "crop": get_central_crop(config, directory)}
    stored_split = _find_stored_split(directory) if directory and not source.public else None
    arguments = DataArguments(tuple(keywords.items()), stored_split)

    has_parent_config = any(parent.config for parent in config.parents)
    if config.data.folds and has_parent_config and _read_source(arguments.keywords).folds is not None:
        raise UserError(
            "The config that this run learns from would be trained on all the images, which leaves none to "
            "cross-validate on. Set data.folds=0, which gives both runs the same 20% test split."
        )
    return arguments


@functools.lru_cache(maxsize=2)  # the runs of a grid alternate between a few data sets
def load_cached_data(keywords: tuple[tuple[str, Any], ...], working_directory: Path) -> Data:
    """`working_directory` is part of the cache key, since `data.root` may be relative."""
    return load_data(**dict(keywords))


def _read_source(keywords: tuple[tuple[str, Any], ...]) -> Data:
    with convert_to_user_error():
        return load_cached_data(keywords, Path.cwd())


def _read_with_format2_rules(keywords: tuple[tuple[str, Any], ...], **overrides: Any) -> Data | None:
    with suppress(UserError):
        return _read_source(tuple((dict(keywords) | overrides | {"rules": SplitRules(**FORMAT2_SPLIT_RULES)}).items()))
    return None


def _reproduce_split(split: StoredSplit, keywords: tuple[tuple[str, Any], ...]) -> Data | None:
    """Return the run's data if the earlier rules derive it from the source, which proves the source unchanged."""
    if split.has_group_ids or not (data := _read_with_format2_rules(keywords)):
        return None
    known_digests = [split.digests]
    with suppress(OSError, ValueError, TypeError):  # the run's validation reports a corrupt file
        known_digests += map(dict, json.loads(split.path.with_name(ACCEPTED_FILE).read_bytes()))
    return data if any(map(data.matches, known_digests)) else None


def _find_stored_split(directory: Path) -> StoredSplit | None:
    with suppress(UserError, OSError):  # the run has saved nothing yet, or is corrupt, which its validation reports
        if (directory / RESULT_FILE).exists():
            result = load_result(directory)
            config, digests = result.config, result.digests
        else:
            header = read_header(directory / CHECKPOINT_FILE)
            config, digests = header["config"], header["origin"]["digests"]
        path = directory / SPLIT_FILE
        return StoredSplit(
            hash_file(path) if path.is_file() else digests["data"], config["data"]["root"], path, digests
        )
    return None


def _restore_split(
    split: StoredSplit | None, config: Config, size: int | None, preprocessing: PreprocessingConfig
) -> Data | None:
    """Return the data of `split` under `config.data.root`, or None if an image or the file itself has changed."""
    if split is None or size is None:
        return None
    with suppress(ValueError, OSError, KeyError, AttributeError, csv.Error):
        stored_rows = read_split_file(split.path)
        declared_groups = {} if split.has_group_ids else _read_declared_groups(config.data, size)
        for rows in relocate_rows(stored_rows, Path(config.data.root), is_same_root=config.data.root == split.root):
            if data := restore_data(rows, size, preprocessing, split.digests, split.path, declared_groups):
                return data
    return None


def _read_declared_groups(data_config: DataConfig, size: int) -> dict[str, tuple[str, ...]]:
    """Return the group names of each image by its normalized path, or {} if the source cannot be read."""
    groups_by_path: dict[str, tuple[str, ...]] = {}
    with suppress(ValueError, OSError):
        options = DataOptions(**get_data_options(data_config))
        source = SOURCES[data_config.name].read_splits(expand_user(data_config.root), size, options)
        for split in (source.train, source.val, source.test):
            if split and split.paths is not None and split.groups is not None:
                groups_by_path.update(zip(map(os.path.normpath, split.paths), split.groups, strict=True))
    return groups_by_path


def find_inherited_images(
    config: Config, directory: Path | None = None, descendants: tuple[Path, ...] = ()
) -> TrainingHistory:
    """Return the images that the run's parents were trained on. Published weights, such as timm's, have no record."""
    if directory and (record := read_trained_images(directory)):
        return TrainingHistory(record.inherited)
    # A parent config has this run's data keys, but it may have been trained before the data changed.
    paths = [*config.ancestor_paths, *(parent.directory for parent in config.parents if parent.config)]
    histories = [
        find_seen_images(parent_directory, config.data.root, descendants)
        for parent_directory in map(find_run_directory, paths)
        if parent_directory.resolve() not in descendants
    ]
    unknown = tuple(run for history in histories for run in history.unknown)
    return TrainingHistory(SeenImages.union(history.seen for history in histories), unknown)


def find_seen_images(directory: Path, fallback_root: str, descendants: tuple[Path, ...] = ()) -> TrainingHistory:
    """Return the images that the run in `directory` and its parents were trained on.

    Without trained_images.safetensors, the run's data is read again from its `data.root`, or else `fallback_root`.
    """
    if record := read_trained_images(directory):
        return TrainingHistory(SeenImages.union([record.own, record.inherited]))
    if not (directory / RESULT_FILE).is_file():
        return TrainingHistory(SeenImages())
    result = load_result(directory)
    config = resolve_config(result.config)
    inherited = find_inherited_images(config, None, (*descendants, directory.resolve()))
    if SOURCES[config.data.name].public:
        return inherited  # reading it again could start a download
    # With an explicit size, nothing is read from initial weights that may have been deleted.
    size = result.input.size[0] if SOURCES[config.data.name].resizes else "auto"
    for root in dict.fromkeys([config.data.root, fallback_root]):
        relocated = replace(config, data=config.data.model_copy(update={"root": root, "size": size}))
        with suppress(UserError):
            if data := load_finished_run_data(relocated, directory, result):
                return TrainingHistory(
                    SeenImages.union([_compute_seen_images(data), inherited.seen]), inherited.unknown
                )
    return TrainingHistory(inherited.seen, (directory, *inherited.unknown))


def format_unknown_images_message(directories: Sequence[Path]) -> str:
    return (
        f"The images that {format_list(directories)} was trained on could not be left out: "
        "it has no record of them, and its data has changed or is gone."
    )


@functools.lru_cache(maxsize=1)
def _compute_seen_images(data: Data) -> SeenImages:
    return SeenImages.from_split(data.train)


def _reject_unknown_overlap(data_config: DataConfig, parent_directories: Sequence[Path]) -> None:
    for directory in parent_directories:
        root = Path(load_result(directory).config["data"]["root"])
        if data_config.duplicates == "drop" and root.resolve() == Path(data_config.root).resolve():
            raise UserError(
                f"{directory} has no record of its training images, and {root} has changed since, so this run could be "
                "tested on them. Train that run again, or set data.duplicates=keep if the test images are new."
            )


def get_normalization(config: Config, data: Data, adapts_input: bool = True) -> tuple[Sequence[float], Sequence[float]]:
    """Return the mean and std: the config's, else those of the initial weights, else those of the data."""
    spec = _get_input_spec(config, adapts_input)
    mean = spec.mean if config.data.mean == "auto" else config.data.mean
    std = spec.std if config.data.std == "auto" else config.data.std
    if mean and std:
        return mean, std
    data_mean, data_std = data.compute_statistics()
    return mean or data_mean, std or data_std


def is_input_adapted(config: Config) -> bool:
    """Return whether `Compatibility.adapts_input` may affect the model or its input under `config`."""
    name = config.model.name
    if name in MODELS:
        return False
    is_resized = config.data.size not in ("auto", get_input_spec(name, config.model.options).size)
    is_resized_transformer = is_resized and has_fixed_input_size(find_model(name))
    return is_resized_transformer or _get_input_spec(config, True)[:3] != _get_input_spec(config, False)[:3]


def _get_input_spec(config: Config, adapts_input: bool) -> InputSpec:
    name = config.model.name
    spec = get_input_spec(name, config.model.options, config.init_from if adapts_input else None)
    if adapts_input or not is_deprecated_timm_name(name):
        return spec
    size, mean, std = DEPRECATED_NAME_INPUT
    return InputSpec(size, mean, std) if spec.mean else InputSpec(size)


def get_central_crop(config: Config, directory: Path | None = None) -> CentralCrop | None:
    """Return the test crop of the ImageNet pipeline, or None without it. A finished run or parent keeps its crop."""
    data_config = config.data
    can_crop = SOURCES[data_config.name].resizes and data_config.fit == "crop"
    if not (can_crop and find_leading_crop(AUGMENTATIONS[data_config.augment])):
        return None
    for path in (directory, config.init_from):
        if path and (record := find_input_record(Path(path))) and record.crop:
            return get_recorded_preprocessing(record).crop
    spec = get_input_spec(config.model.name, config.model.options, config.init_from)
    return CentralCrop(spec.crop_fraction, spec.interpolation)


def get_recorded_preprocessing(record: InputRecord) -> PreprocessingConfig:
    crop = CentralCrop(record.crop.share, record.crop.interpolation) if record.crop else None
    return PreprocessingConfig(record.fit, record.levels, crop, record.ignores_alpha)


def _get_preprocessing(keywords: tuple[tuple[str, Any], ...]) -> PreprocessingConfig:
    return PreprocessingConfig(dict(keywords)["fit"], crop=dict(keywords).get("crop"))
