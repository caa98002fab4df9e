"""Initialize a model from the weights of a run or from an external checkpoint."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..storage.result import RunResult, find_input_record, load_result
from ..storage.run_directory import WEIGHTS_FILE, find_run_directory
from ..utils.errors import InputError, UserError
from ..utils.files import expand_user
from ..utils.text import format_list
from .backbones import SIZE_KEY, Backbone, has_backbone_keys
from .class_matching import copy_class_rows, describe_matches, match_classes
from .classifier import Classifier, InputSpec
from .heads import fold_class_scales
from .libraries import Size
from .state_files import read_state_dict
from .tuning import is_adapter

_HEAD_PREFIX = "linear."


def find_weights_file(path: str | Path) -> Path:
    """Return the weights file in the run directory `path`, or `path` itself if it is a file."""
    path = expand_user(path)
    file = path / WEIGHTS_FILE if path.is_dir() else path
    if not file.is_file():
        raise FileNotFoundError(
            f"There are no weights at {file}. Specify the directory of a finished run or a checkpoint file."
        )
    return file


def read_saved_size(path: str | Path) -> Size | None:
    """Return the `size` for which `create_model` rebuilds a run's network. None means the native size."""
    # A corrupt file is reported later, by `load_weights`.
    with suppress(SafetensorError), safe_open(find_weights_file(path), "pt") as file:
        if SIZE_KEY in file.keys():  # noqa: SIM118 (it is not a dict)
            height, width = file.get_tensor(SIZE_KEY).tolist()
            return height, width
    return None


def is_external_checkpoint(path: str | Path) -> bool:
    """Return whether `path` is a checkpoint file, excluding run directories, configs and the weights of a run."""
    path = expand_user(path)
    if not path.is_file() or path.suffix.lower() in (".yaml", ".yml"):
        return False
    with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
        return not has_backbone_keys(file.keys())
    return True


def find_run_input_spec(path: str | Path) -> InputSpec | None:
    """Return the preprocessing of the finished run at `path`, its directory or weights file. Otherwise return None."""
    record = find_input_record(expand_user(path))
    if record is None:
        return None
    spec = InputSpec(record.size[0], tuple(record.mean), tuple(record.std))
    if record.crop is None:
        return spec
    return spec._replace(crop_fraction=record.crop.share, interpolation=record.crop.interpolation)


def find_run_model_name(path: str | Path) -> str | None:
    """Return `model.name` of the finished run at `path`, its directory or weights file. Otherwise return None."""
    result = _find_run_result(path)
    return result.config["model"]["name"] if result else None


def load_weights(model: Classifier, path: str | Path, class_names: Sequence[str] | None = None) -> list[str]:
    """Load the weights at `path` into `model`, and return messages for the user.

    With the model's `class_names`, the rows of a run's head are matched by name, and a new class keeps its initial row.
    The model keeps its initial head if the saved head has a different shape or type, and its initial adapters if the
    file has none. Any other mismatch raises InputError and leaves the model unchanged.
    """
    file = find_weights_file(path)
    full_model_state = model.state_dict()
    # A run stores the results of `get_extra_state`, which may not be tensors, separately from its weights.
    model_state = {key: tensor for key, tensor in full_model_state.items() if not _is_extra_state(key)}
    file_state = read_state_dict(file)
    extra_state = {key: value for key, value in file_state.items() if _is_extra_state(key) and key in full_model_state}
    file_state = {key: tensor for key, tensor in file_state.items() if key not in extra_state}
    state = model.convert_state_dict(_fold_head_scales(file_state))
    messages = []

    is_backbone_state = isinstance(model, Backbone) and has_backbone_keys(file_state)
    if is_backbone_state and _get_input_size(file_state) != _get_input_size(model_state):
        messages.append(f"The weights in {file} were trained at another image size, and were adapted to this run's.")

    if not any(map(is_adapter, state)):
        state = {key: tensor for key, tensor in model_state.items() if is_adapter(key)} | state
    elif not any(map(is_adapter, model_state)):
        raise InputError(f"The weights in {file} have adapters, but the model has none. Set model.tune=adapters.")

    head_state, head_messages = _convert_head(model, _select_head(state), file, class_names)
    state = _remove_head(state) | _add_head_prefix(head_state)
    messages += head_messages

    # Checkpoints from before PyTorch 0.4.1 lack these counters, which do not affect the outputs.
    state = {key: tensor for key, tensor in model_state.items() if key.endswith("num_batches_tracked")} | state

    if mismatches := _list_mismatches(state, model_state):
        raise InputError(
            f"{file} does not match the model: {format_list(mismatches, 1)}. "
            "Set model.name to the model that it was saved from."
        )
    # Update in place to keep `_metadata`, the version of each module. torchvision's MNASNet requires it.
    full_model_state.update(state | extra_state)
    model.load_state_dict(full_model_state)
    return messages


def _convert_head(
    model: Classifier, saved_state: dict[str, Tensor], file: Path, class_names: Sequence[str] | None
) -> tuple[dict[str, Tensor], list[str]]:
    """Return the state dict that `model.linear` gets from the head `saved_state` in `file`, and messages about it."""
    initial_state = {key: tensor for key, tensor in model.linear.state_dict().items() if not _is_extra_state(key)}
    saved_names = _find_class_names(file) if class_names else None
    if class_names and saved_names and saved_names != list(class_names):
        matches = match_classes(saved_names, class_names)
        has_same_keys = saved_state.keys() == initial_state.keys()
        if has_same_keys and (state := copy_class_rows(model.linear, saved_state, len(saved_names), matches)):
            return state, [f"{file} has other classes. {describe_matches(saved_names, class_names, matches)}"]
    # Compare the keys too: if num_classes equals the feature size, linear and cosine heads differ only in the bias.
    elif _get_shapes(saved_state) == _get_shapes(initial_state):
        if class_names and not saved_names:
            return saved_state, [f"{file} has no class names, so its head is assumed to have this run's class order."]
        return saved_state, []
    return initial_state, [f"The head in {file} is missing or has a different shape or type. Initializing a new head."]


def _find_class_names(file: Path) -> list[str] | None:
    """Return the class names in the metadata of the weights `file`, or else those of the run that contains it."""
    with suppress(SafetensorError, KeyError, ValueError, TypeError), safe_open(file, "pt") as weights:
        return [str(name) for name in json.loads((weights.metadata() or {})["class_names"])]
    result = _find_run_result(file)
    return result.class_names if result else None


def _find_run_result(path: str | Path) -> RunResult | None:
    """Return the result of the finished run at `path`: its directory, its weights file, or a symlink to that file."""
    for candidate in (expand_user(path), expand_user(path).resolve()):
        with suppress(UserError):
            return load_result(find_run_directory(candidate))
    return None


def _list_mismatches(state: dict[str, Tensor], expected: dict[str, Tensor]) -> list[str]:
    mismatches = [f"missing key {key}" for key in expected if key not in state]
    for key, tensor in state.items():
        if key not in expected:
            mismatches.append(f"unexpected key {key}")
        elif tensor.shape != expected[key].shape:
            mismatches.append(f"{key} has shape {tuple(tensor.shape)}, expected {tuple(expected[key].shape)}")
    return mismatches


def _fold_head_scales(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert the tensors of a `ScaledLinear` head, if there is one, to those of an equivalent `nn.Linear`."""
    head_state = _select_head(state)
    if not {"scales", "weight"} <= head_state.keys():
        return state
    return _remove_head(state) | _add_head_prefix(fold_class_scales(head_state))


def _is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == "_extra_state"


def _get_input_size(state: dict[str, Tensor]) -> list[int] | None:
    return state[SIZE_KEY].tolist() if SIZE_KEY in state else None


def _get_shapes(state: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in state.items()}


def _select_head(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the state dict of the head, whose keys have no prefix."""
    return {key.removeprefix(_HEAD_PREFIX): tensor for key, tensor in state.items() if key.startswith(_HEAD_PREFIX)}


def _add_head_prefix(head_state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {_HEAD_PREFIX + key: tensor for key, tensor in head_state.items()}


def _remove_head(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in state.items() if not key.startswith(_HEAD_PREFIX)}
