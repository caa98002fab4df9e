"""Export of a run's classifier to ONNX, and of its features to an npz file."""

import hashlib
import importlib
import io
import json
import logging
import mmap
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..utils import console
from ..utils.errors import UserError
from ..utils.files import write_atomically
from .refit.features import load_or_extract_features
from .trained import TrainedRun

OPSET_VERSION = 18
PROBABILITY_TOLERANCE = 1e-4  # the maximum absolute difference between onnxruntime and PyTorch
VERIFICATION_BATCH_SIZES = (1, 7)
MAX_ONNX_BYTES = 2**31  # the protobuf limit for a single-file model
MAX_LOGITS = 2**28  # per split: 1 GB in float32

# Every exported file ends in a trailer: TRAILER_PREFIX, then the SHA-256 of all preceding bytes. It distinguishes an
# unmodified export, which may be overwritten, from an edited export or an unrelated file.
TRAILER_PREFIX = "longtail sha256 "
DIGEST_LENGTH = 64
TRAILER_PLACEHOLDER = TRAILER_PREFIX + "0" * DIGEST_LENGTH


def check_destination(path: Path) -> None:
    """Raise UserError if the parent directory of `path` is missing, or if `path` is not an unmodified export."""
    directory = path.resolve().parent
    if not directory.is_dir():
        raise UserError(f"Cannot write {path}: the directory {directory} does not exist.")
    if path.exists() and not (path.is_file() and _has_valid_trailer(path)):
        raise UserError(f"{path} exists and is not an unmodified longtail export. Move it, or choose another path.")


def export_features(run: TrainedRun, path: Path) -> None:
    """Write an npz file with `class_names`, and `SPLIT_features`, `SPLIT_logits` and `SPLIT_labels` for each split."""
    arrays: dict[str, Any] = {"class_names": np.array(run.class_names)}
    for split, (features, labels) in load_or_extract_features(run, write_cache=False).items():
        arrays |= {f"{split}_features": features, f"{split}_labels": labels}
        logit_count = len(labels) * len(run.class_names)
        if logit_count > MAX_LOGITS:
            console.log(f"Skipping {split}_logits: it has {logit_count:,} values, but the limit is {MAX_LOGITS:,}.")
            continue
        with torch.no_grad():
            arrays[f"{split}_logits"] = run.head.logits(torch.from_numpy(features)).numpy()
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.comment = TRAILER_PLACEHOLDER.encode()
    _write_with_digest(path, buffer)


def export_onnx(run: TrainedRun, path: Path) -> float:
    """Write an ONNX model, and return the maximum difference between its probabilities and those of `run`.

    `run` must be loaded on the CPU in float32. Nothing is written if the difference exceeds `PROBABILITY_TOLERANCE`.
    """
    try:
        onnx, onnxruntime, _ = map(importlib.import_module, ("onnx", "onnxruntime", "onnxscript"))
    except ImportError as error:
        raise UserError(f"{error.name} is missing. Install it with: pip install onnx onnxscript onnxruntime") from error
    state_dict = run.network.model.state_dict()
    weight_bytes = sum(value.nbytes for value in state_dict.values() if isinstance(value, Tensor))
    if weight_bytes >= MAX_ONNX_BYTES:
        raise UserError(f"The model's weights take {weight_bytes:,} bytes, but an ONNX file is limited to 2 GB.")

    images = _generate_test_images(run.size, sum(VERIFICATION_BATCH_SIZES))
    model = _convert_to_onnx(run, images[:2])
    metadata = {"class_names": run.class_names, "input": run.result["input"]}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    # Concatenated protobuf messages are parsed as one, so this puts the trailer at the very end of the file.
    trailer = onnx.ModelProto(metadata_props=[onnx.StringStringEntryProto(key="written_by", value=TRAILER_PLACEHOLDER)])
    content = model.SerializeToString() + trailer.SerializeToString()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    batches = np.split(images, np.cumsum(VERIFICATION_BATCH_SIZES)[:-1])
    onnx_probabilities = np.concatenate([session.run(None, {"images": batch})[0] for batch in batches])
    max_difference = float(np.abs(onnx_probabilities - run.probabilities(images)).max())
    if not max_difference <= PROBABILITY_TOLERANCE:  # also rejects NaN
        raise UserError(
            f"The probabilities in onnxruntime differ from those in PyTorch by {max_difference:.2g}, but the "
            f"tolerance is {PROBABILITY_TOLERANCE:g}. {path} was not written."
        )
    _write_with_digest(path, io.BytesIO(content))
    return max_difference


class _InferenceModule(nn.Module):
    """The computation of `TrainedRun.predict`, from uint8 images (N, H, W, 3) to probabilities (N, C)."""

    def __init__(self, run: TrainedRun) -> None:
        super().__init__()
        self.network = run.network
        self.run_head = run.run_head
        self.head = run.head
        # The heads are not nn.Modules, so the modules that they call must be registered for the exporter.
        self.head_modules = nn.ModuleList([run.run_head.linear, run.run_head.loss])

    def forward(self, images: Tensor) -> Tensor:
        return self.head.forward(self.run_head.prepare_features(self.network.features(images)))


def _convert_to_onnx(run: TrainedRun, example_images: np.ndarray) -> Any:
    """Return an `onnx.ModelProto` with a dynamic batch dimension."""
    try:
        with _disable_warnings(), torch.no_grad():
            program = torch.onnx.export(
                _InferenceModule(run).eval(),
                (torch.from_numpy(example_images),),
                input_names=["images"],
                output_names=["probabilities"],
                dynamic_shapes=({0: "N"},),
                opset_version=OPSET_VERSION,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"PyTorch cannot export model.name={run.config.model.name} to ONNX: {cause}") from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # these are stack traces, which would leak local paths
    return model


@contextmanager
def _disable_warnings() -> Iterator[None]:
    """Silence the exporter's warnings about its internals. The exported model is verified in onnxruntime instead."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def _generate_test_images(size: tuple[int, int], count: int) -> np.ndarray:
    """Generate smooth color patches with slight noise. Pure noise often saturates the softmax, which hides errors."""
    generator = torch.Generator().manual_seed(0)
    patches = nn.functional.interpolate(torch.rand(count, 3, 4, 4, generator=generator), size, mode="bilinear")
    pixels = 224 * patches + 31 * torch.rand(patches.shape, generator=generator)
    return pixels.permute(0, 2, 3, 1).contiguous().to(torch.uint8).numpy()


def _write_with_digest(path: Path, buffer: io.BytesIO) -> None:
    """Fill in the digest of `buffer`, which ends in `TRAILER_PLACEHOLDER`, and write it to `path`."""
    with buffer.getbuffer() as view:
        view[-DIGEST_LENGTH:] = hashlib.sha256(view[:-DIGEST_LENGTH]).hexdigest().encode()
    check_destination(path)
    write_atomically(path.resolve(), buffer.getvalue())


def _has_valid_trailer(path: Path) -> bool:
    if path.stat().st_size < len(TRAILER_PLACEHOLDER):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        trailer = content[-len(TRAILER_PLACEHOLDER) :]
        if not trailer.startswith(TRAILER_PREFIX.encode()):
            return False
        with memoryview(content) as view:
            return trailer.endswith(hashlib.sha256(view[:-DIGEST_LENGTH]).hexdigest().encode())
