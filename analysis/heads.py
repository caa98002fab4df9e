"""Heads map a network's features to class probabilities. A head is either the run's or one that a refit saved."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..engine.training.evaluator import summarize_probabilities
from ..losses import Loss
from ..metrics.probabilities import MIN_PROBABILITY
from ..utils.predictions import Predictions

HEAD_FILE = "head.safetensors"
PREDICTION_BATCH_SIZE = 1024  # the logits of all images at once may not fit in memory


class Predictor(Protocol):
    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return the predicted labels (N,) for `features` (N, D)."""


class FeatureClassifier:
    """A `Predictor` with probabilities. Subclasses implement `logits` in torch, so that they can be exported."""

    def logits(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, features: Tensor) -> Tensor:
        """Return the class probabilities (N, C)."""
        return self.logits(features).softmax(1)

    @torch.no_grad()
    def predict(self, features: np.ndarray) -> np.ndarray:
        return self.logits(_to_tensor(features)).argmax(1).numpy()

    @torch.no_grad()
    def probabilities(self, features: np.ndarray) -> np.ndarray:
        return self.forward(_to_tensor(features)).numpy()

    @torch.no_grad()
    def predict_top_k(self, features: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the top `k` labels (N, k) in descending order, and their probabilities."""
        if k > 1:
            # Sort by logit, because several probabilities may round to the same value.
            logits = self.logits(_to_tensor(features))
            labels = logits.argsort(dim=1, descending=True, stable=True)[:, :k].numpy()
        else:
            labels = self.predict(features)[:, None]
        return labels, np.take_along_axis(self.probabilities(features), labels, axis=1)


@dataclass(frozen=True)
class RunHead(FeatureClassifier):
    """The head that a run trained. `loss` defines how its outputs are converted to logits and probabilities."""

    linear: torch.nn.Module
    loss: Loss

    def prepare_features(self, features: Tensor) -> Tensor:
        """Convert backbone features to the input of this head and of its refits.

        Features are L2-normalized if the run has a cosine head, which trains only their direction.
        """
        return functional.normalize(features) if self.loss.head == "cosine" else features

    def logits(self, features: Tensor) -> Tensor:
        return self.loss.logits(self.linear(features))

    def forward(self, features: Tensor) -> Tensor:
        return self.loss.probabilities(self.linear(features))

    @torch.no_grad()
    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return the argmax of the raw outputs, as the evaluation during training does."""
        return self.linear(_to_tensor(features)).argmax(1).numpy()


class RefitHead(FeatureClassifier):
    """A head that a refit saves. The names of its array fields are the keys in `HEAD_FILE`."""

    def state_dict(self) -> dict[str, np.ndarray]:
        fields = vars(self).items()
        return {name: np.ascontiguousarray(value) for name, value in fields if isinstance(value, np.ndarray)}


@dataclass(frozen=True)
class LinearHead(RefitHead):
    """A linear classifier: softmax(weight · f + bias)."""

    weight: np.ndarray  # (C, D)
    bias: np.ndarray  # (C,)

    def logits(self, features: Tensor) -> Tensor:
        return functional.linear(features, _to_tensor(self.weight), _to_tensor(self.bias))


@dataclass(frozen=True)
class PriorAdjustedHead(RefitHead):
    """The run's head under another class prior: p'(j | f) ∝ p(j | f) · ratios[j]."""

    head: FeatureClassifier
    ratios: np.ndarray

    def logits(self, features: Tensor) -> Tensor:
        with np.errstate(divide="ignore"):
            offsets = _to_tensor(np.log(self.ratios))
        # Clamp, because a ratio of 0 may exclude the only class whose probability did not underflow to 0.
        return self.head.forward(features).clamp(min=MIN_PROBABILITY).log() + offsets


@dataclass(frozen=True)
class ScaledHead(RefitHead):
    """The run's head, with logit j multiplied by scales[j]."""

    head: FeatureClassifier
    scales: np.ndarray

    def logits(self, features: Tensor) -> Tensor:
        return self.head.logits(features) * _to_tensor(self.scales)


@dataclass(frozen=True)
class CenteredHead(RefitHead):
    """A linear classifier on centered, L2-normalized features: softmax(weight · normalize(f − centre) + bias)."""

    centre: np.ndarray
    weight: np.ndarray
    bias: np.ndarray

    def logits(self, features: Tensor) -> Tensor:
        directions = functional.normalize(features - _to_tensor(self.centre))
        return LinearHead(self.weight, self.bias).logits(directions)


def restore_head(state_dict: dict[str, np.ndarray], run_head: FeatureClassifier) -> FeatureClassifier:
    """Rebuild a `RefitHead` from its `state_dict`, whose keys identify the subclass."""
    if "ratios" in state_dict:
        return PriorAdjustedHead(run_head, **state_dict)
    if "scales" in state_dict:
        return ScaledHead(run_head, **state_dict)
    if "centre" in state_dict:
        return CenteredHead(**state_dict)
    return LinearHead(**state_dict)


def iter_batch_slices(image_count: int) -> Iterator[slice]:
    return (slice(start, start + PREDICTION_BATCH_SIZE) for start in range(0, image_count, PREDICTION_BATCH_SIZE))


def predict_labels(predictor: Predictor, features: np.ndarray) -> np.ndarray:
    """Call `predictor.predict` in batches."""
    return np.concatenate([predictor.predict(features[batch]) for batch in iter_batch_slices(len(features))])


def collect_predictions(predictor: Predictor, features: np.ndarray, labels: np.ndarray) -> Predictions:
    """Predict labels, and also probabilities if `predictor` has a `probabilities` or `predict_proba` method."""
    predict_proba = getattr(predictor, "probabilities", None) or getattr(predictor, "predict_proba", None)
    if predict_proba is None:
        return Predictions(labels, predict_labels(predictor, features))

    image_count = len(labels)
    arrays: dict[str, np.ndarray] = {}
    for batch in iter_batch_slices(image_count):
        probabilities = _to_tensor(predict_proba(features[batch]))
        summary = summarize_probabilities(probabilities, torch.tensor(labels[batch]).long(), image_count)
        for name, tensor in summary.items():
            batch_array = tensor.numpy()
            if name not in arrays:
                arrays[name] = np.empty((image_count, *batch_array.shape[1:]), batch_array.dtype)
            arrays[name][batch] = batch_array
    return Predictions(labels, predict_labels(predictor, features), **arrays)


def _to_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(array, np.float32, ["C", "W"]))
