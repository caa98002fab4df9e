"""Loads a finished run, or one of its refits, for inference. This needs neither the training data nor a download."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.numpy import load_file

from ..datasets import Data, Split, find_images, read_image
from ..datasets.images.decoding import PreprocessingConfig
from ..datasets.images.image_files import THREAD_COUNT
from ..datasets.images.read_errors import ReadErrorCollector
from ..datasets.loader.loader import Loader
from ..engine.acceleration.folding import fold_batch_norm
from ..engine.config.loading import merge_layers, nest_dotted_keys
from ..engine.config.options import match_choice
from ..engine.config.resolver import resolve_config
from ..engine.config.schema import LAYOUT_KEYS, Config
from ..engine.runs.provenance import find_model_changes
from ..engine.training.builders import load_trained_model
from ..engine.training.data_setup import get_recorded_preprocessing, load_finished_run_data
from ..engine.training.device import choose_device
from ..engine.training.network import Network, get_inference_batch_size
from ..engine.training.reference_outputs import has_reference_outputs
from ..storage.refits import validate_refit
from ..storage.result import RunResult, read_result
from ..storage.run_directory import REFERENCE_FILE, RESULT_FILE, convert_read_errors
from ..utils.errors import UserError, convert_to_user_error
from ..utils.files import expand_user
from ..utils.text import format_list
from .heads import HEAD_FILE, FeatureClassifier, RunHead, restore_head

REFIT_DIRECTORY = "refit"
OVERRIDABLE_KEYS = (
    *(f"data.{key}" for key in ("name", "root", "size", *LAYOUT_KEYS)),
    "runtime.device",
    "runtime.precision",
)


class Prediction(NamedTuple):
    path: Path
    class_name: str
    probability: float


@dataclass(frozen=True)
class TrainedRun:
    """The return value of `load_run`."""

    directory: Path  # of the run, also for a refit
    result: dict[str, Any]  # the content of result.json
    record: RunResult  # the same, typed
    config: Config
    network: Network
    device: torch.device
    run_head: RunHead
    head: FeatureClassifier  # the refit's head, or else `run_head`

    @property
    def class_names(self) -> list[str]:
        return self.record.class_names

    @property
    def size(self) -> tuple[int, int]:
        """The height and width that image files are resized to."""
        return self.record.input.size

    @property
    def preprocessing(self) -> PreprocessingConfig:
        return get_recorded_preprocessing(self.record.input)

    @property
    def batch_size(self) -> int:
        return get_inference_batch_size(self.network.model, self.device, self.size)

    def predict(self, *paths: str | Path, top: int = 1) -> Iterator[Prediction]:
        """Yield the `top` most probable classes of each image file, and of every image under each directory.

        Unreadable files are skipped. After the last prediction, a UserError lists all of them.
        """
        with convert_to_user_error():
            files = find_images(paths)
        for batch_files, images in _iter_decoded_batches(files, self.size, self.preprocessing, self.batch_size):
            features = self.features([torch.from_numpy(images)])
            for path, labels, probabilities in zip(batch_files, *self.head.predict_top_k(features, top), strict=True):
                for label, probability in zip(labels, probabilities, strict=True):
                    yield Prediction(path, self.class_names[label], float(probability))

    def probabilities(self, images: np.ndarray) -> np.ndarray:
        """Return the class probabilities (N, C) of decoded uint8 RGB images of shape (N, *size, 3)."""
        if images.dtype != np.uint8 or images.shape[1:] != (*self.size, 3) or not len(images):
            expected = f"(N, {self.size[0]}, {self.size[1]}, 3)"
            raise UserError(f"Images must be uint8 of shape {expected}, not {images.dtype} of shape {images.shape}.")
        batches = torch.from_numpy(np.require(images, requirements=["C", "W"])).split(self.batch_size)
        return self.head.probabilities(self.features(batches))

    @torch.no_grad()
    def features(self, batches: Iterable[torch.Tensor]) -> np.ndarray:
        """Return the head's inputs (N, D) for batches of uint8 images. For a cosine head they have unit norm."""
        # By default cuDNN rounds float32 to TF32.
        is_cuda = self.device.type == "cuda"
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if is_cuda else nullcontext():
            features = torch.cat([self.network.features(batch.to(self.device)).float().cpu() for batch in batches])
        return self.run_head.prepare_features(features).numpy()

    def extract_split_features(self, split: Split) -> np.ndarray:
        with convert_to_user_error():
            return self.features(Loader(split, self.device).iter_test_batches(self.batch_size))

    def load_data(self) -> Data:
        """Load the data that the run was trained with. Raise UserError if it is missing or has changed."""
        try:
            data = load_finished_run_data(self.config, self.directory, self.record)
        except UserError as error:
            raise UserError(f"{error}\nIf the run's data has moved, add data.root=NEW_PATH.") from error
        if data is None:
            raise UserError(
                f"The data in {self.config.data.root} is not what {self.directory} was trained with. "
                "Add data.root=PATH to name the original, or train again."
            )
        return data


def load_run(folder: str | Path, overrides: Mapping[str, Any] | None = None) -> TrainedRun:
    """Load the run directory, or RUN/refit/METHOD, at `folder`. `overrides` may set the `OVERRIDABLE_KEYS`."""
    directory = expand_user(str(folder))
    if not (directory / RESULT_FILE).exists() and (nested_results := sorted(directory.glob(f"*/{RESULT_FILE}"))):
        raise UserError(f"{directory} holds runs, and is not one itself. Did you mean {nested_results[0].parent}?")
    result = read_result(directory)
    record = RunResult.model_validate(result)
    config = _resolve_inference_config(record, overrides or {})
    refit_tensors = None
    if record.refit:
        validate_refit(directory, result)
        refit_tensors = _load_refit_tensors(directory, record.refit.method)
        directory = directory.resolve().parents[1]

    if not has_reference_outputs(directory) and (changes := find_model_changes(directory, record, config)):
        raise UserError(
            f"The model's code has changed since {directory} was trained: {format_list(changes)}. The run has no "
            f"{REFERENCE_FILE} to verify its outputs against. Restore that code, or, if the edit changes no output, "
            "accept it by repeating the training command with --reuse."
        )
    model, loss = load_trained_model(config, result, directory)
    device, dtype = choose_device(config.runtime)
    network = fold_batch_norm(Network(model, record.input.mean, record.input.std, dtype), record.input.size)
    run_head = RunHead(model.linear.requires_grad_(False), loss)
    head = restore_head(refit_tensors, run_head) if refit_tensors else run_head
    return TrainedRun(directory, result, record, config, network.to(device), device, run_head, head)


def _resolve_inference_config(record: RunResult, overrides: Mapping[str, Any]) -> Config:
    settings = {match_choice(key, OVERRIDABLE_KEYS, "setting for a trained run"): overrides[key] for key in overrides}
    # The device that trained the run may not exist on this machine.
    config = resolve_config(merge_layers([record.config, {"runtime": {"device": "auto"}}, nest_dotted_keys(settings)]))
    trained_size = record.input.size[0]
    if config.data.size not in ("auto", record.config["data"].get("size"), trained_size):
        raise UserError(
            f"data.size is {config.data.size}, but the run was trained at {trained_size}. Remove data.size."
        )
    return config


def _load_refit_tensors(directory: Path, method: str) -> dict[str, np.ndarray]:
    if not (directory / HEAD_FILE).exists():
        raise UserError(
            f"{directory} has no saved head: {method} keeps its metrics only. "
            "Use the run itself, or a refit with a linear head, such as crt."
        )
    with convert_read_errors(directory / HEAD_FILE, "Run the refit again."):
        return load_file(directory / HEAD_FILE)


def _iter_decoded_batches(
    files: list[Path], size: tuple[int, int], preprocessing: PreprocessingConfig, batch_size: int
) -> Iterator[tuple[Sequence[Path], np.ndarray]]:
    """Yield batches of the readable `files` and their pixels, then raise UserError if any file was unreadable.

    Threads decode the next batch while the caller processes this one.
    """
    errors = ReadErrorCollector()

    def decode_file(path: Path) -> tuple[Path, np.ndarray] | None:
        with errors:
            return path, read_image(path, size, preprocessing)
        return None

    batches = [files[start : start + batch_size] for start in range(0, len(files), batch_size)]
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        submitted = (executor.map(decode_file, batch) for batch in batches)
        prefetched = next(submitted, None)
        while prefetched is not None:
            results, prefetched = prefetched, next(submitted, None)
            if decoded := list(filter(None, results)):
                paths, images = zip(*decoded, strict=True)
                yield paths, np.stack(images)
    with convert_to_user_error():
        errors.raise_if_any()
