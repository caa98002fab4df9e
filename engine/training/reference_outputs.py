"""Verifies that a stored model still computes what it computed when it was trained.

A finished run stores its features and logits for a fixed input. Comparing them at load time detects an edit to the
model's code and a change in a library alike.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from ...losses import Loss
from ...models import Classifier
from ...storage.refits import hash_weights
from ...storage.run_directory import REFERENCE_FILE, WEIGHTS_FILE, convert_read_errors
from ...utils.errors import UserError
from ...utils.files import write_atomically
from . import rng

# Float32 results differ between devices by about 1e-6, and by about 1e-3 if one of them uses TF32.
RELATIVE_TOLERANCE = 5e-3
_RECOVERY_HINT = "Copy it again, or delete it to load the run unverified."


@torch.no_grad()
def compute_reference_outputs(model: Classifier, loss: Loss, image_size: Sequence[int]) -> dict[str, Tensor]:
    """Return the float32 features and logits of one fixed random image, computed in evaluation mode."""
    device = next(model.parameters()).device
    pixels = np.random.RandomState(0).standard_normal((1, *image_size, 3)).astype(np.float32)
    images = torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2)
    was_training = model.training
    with rng.fork_rng(device), torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        rng.seed_all(0, device)
        features = model.eval().features(images).float()
        logits = loss.logits(model.linear(features))
    model.train(was_training)
    return {"features": features.clone(), "logits": logits.clone()}


def save_reference_outputs(directory: Path, outputs: Mapping[str, Tensor]) -> None:
    """Store `outputs` with the hash of the weights file, which must already be saved in `directory`."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in outputs.items()}
    write_atomically(directory / REFERENCE_FILE, save(tensors, {"weights": hash_weights(directory)}))


def has_reference_outputs(directory: Path) -> bool:
    """Return whether `directory` has reference outputs, and the weights that they were computed with."""
    if not ((path := directory / REFERENCE_FILE).exists() and (directory / WEIGHTS_FILE).exists()):
        return False
    with convert_read_errors(path, _RECOVERY_HINT), safe_open(path, "pt") as file:
        return file.metadata()["weights"] == hash_weights(directory)


def verify_reference_outputs(model: Classifier, loss: Loss, image_size: Sequence[int], directory: Path) -> None:
    """Raise UserError if the outputs differ from those stored in `directory`. Do nothing if none are stored."""
    if not has_reference_outputs(directory):
        return
    path = directory / REFERENCE_FILE
    actual_outputs = compute_reference_outputs(model, loss, image_size)
    for name, actual in actual_outputs.items():
        with convert_read_errors(path, _RECOVERY_HINT):
            expected = load_file(path)[name].double()
        relative_error = (actual - expected).norm() / expected.norm() if actual.shape == expected.shape else torch.inf
        if relative_error > RELATIVE_TOLERANCE or (expected.isfinite().all() and not actual.isfinite().all()):
            modules = dict.fromkeys(
                type(part).__module__ for part in ([model] if name == "features" else [model, loss])
            )
            raise UserError(
                f"The model of {directory} no longer computes what it did in training: its {name} for a fixed input "
                f"differ from {REFERENCE_FILE} by {relative_error:.1%}. The code of {' or '.join(modules)}, or a "
                "library that it uses, has changed. Restore the versions under `environment` in result.json, or "
                "train again with --fresh."
            )
