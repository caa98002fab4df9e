"""The trainers of one run: one for the saved model and, with `data.folds`, one per cross-validation fold.

They advance in lockstep, one epoch each. So one checkpoint holds them all, and every epoch has a cross-validated score.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ...datasets import Data, Split
from ...datasets.loader.loader import Loader
from ...datasets.views import Batch, View
from ...models import Classifier
from ...utils.predictions import Predictions
from ..config.schema import Config
from . import builders
from .device import Coroutine, DeviceContext
from .distributed import DistributedContext
from .state import select_tensors
from .trainer import EpochMetrics, Trainer


class TrainerGroup:
    """`final` trains on all of `data.train`. Each trainer in `folds` holds out one fold and is evaluated on it.

    Without cross-validation, `folds` is empty and every method only forwards to `final`.
    """

    def __init__(
        self,
        config: Config,
        data: Data,
        device_context: DeviceContext,
        world: DistributedContext,
        initialization: builders.ModelInitialization,
    ) -> None:
        self.data = data
        self.folds: list[Trainer] = []
        if data.folds is None:
            self.final = Trainer(config, data, device_context, world, initialization)
            return

        device = device_context.device
        test_folds = data.folds[data.folds >= 0]  # a negative fold marks an image that is never evaluated
        for fold in range(test_folds.max() + 1):
            fold_loaders = {
                "train": _SubsetLoader(data.train, data.folds != fold, device),
                "test": _SubsetLoader(data.test, test_folds == fold, device),
            }
            class_counts = count_fold_classes(fold_loaders["train"].labels, len(data.class_counts))
            fold_data = replace(data, class_counts=class_counts)
            fold_initialization = initialization._replace(model=_copy_model_for_fold(initialization.model, config))
            self.folds.append(Trainer(config, fold_data, device_context, world, fold_initialization, fold_loaders))

        # The final model trains on the test images, so it gets no test loader.
        splits = {"train": data.train, "val": data.val}
        loaders = {name: Loader(split, device) for name, split in splits.items() if split is not None}
        self.final = Trainer(config, data, device_context, world, initialization, loaders)

    def train_epoch(self, epoch: int, report_progress: Callable[[float], None]) -> Coroutine[EpochMetrics]:
        """Train every model for one epoch, and return the metrics of the final model."""
        trainers = [*self.folds, self.final]
        for trainer in trainers:
            metrics = yield from trainer.train_epoch(epoch, lambda fraction: report_progress(fraction / len(trainers)))
            if self.folds:
                trainer.optimizer.zero_grad()  # frees the gradients' memory for the next trainer
        return metrics

    def predict(self, completed_epochs: int, with_probabilities: bool) -> Coroutine[dict[str, Predictions]]:
        """Predict `test` and, if present, `val`. No image is predicted by a model that was trained on it."""
        for trainer in (*self.folds, self.final):
            trainer.prepare_evaluation(completed_epochs)
        predictions_by_split = yield from _predict_splits(self.final, with_probabilities)
        if self.data.folds is None:
            return predictions_by_split

        fold_predictions, fold_indices = [], []
        for fold, trainer in enumerate(self.folds):
            predictions = yield from _predict_splits(trainer, with_probabilities, merged_size=len(self.data.test))
            fold_predictions.append(predictions["test"])
            fold_indices.append(np.flatnonzero(self.data.folds == fold))
        return {"test": merge_fold_predictions(fold_predictions, fold_indices)} | predictions_by_split

    def state_dict(self) -> dict[str, Tensor]:
        state = self.final.state.state_dict()
        for fold, trainer in enumerate(self.folds):
            state |= _add_fold_prefix(trainer.state.state_dict(), fold)
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.final.restore(state)
        for fold, trainer in enumerate(self.folds):
            trainer.restore(select_fold_tensors(state, fold))

    def get_fold_weights(self) -> dict[str, Tensor]:
        """Return the content of folds.safetensors. It omits the frozen weights, which equal the final model's."""
        weights: dict[str, Tensor] = {}
        for fold, trainer in enumerate(self.folds):
            model_state = trainer.eval_network.model.state_dict(prefix="model.")
            state = {name: tensor for name, tensor in model_state.items() if name in trainer.state.tensors}
            state |= select_tensors(trainer.loss.state_dict(prefix="loss."))
            weights |= _add_fold_prefix(state, fold)
        return weights

    def init_head_from_class_means(self, train_features: Tensor) -> None:
        """Initialize every head from the features of `data.train`. A fold's means exclude its held-out images."""
        self.final.init_head_from_class_means(train_features)
        for fold, trainer in enumerate(self.folds):
            trainer.init_head_from_class_means(train_features[torch.from_numpy(self.data.folds != fold)])

    def use_features(self, features_by_split: Mapping[str, Tensor]) -> None:
        """Switch every trainer to cached features. `features_by_split` has the splits that `final` loads."""
        self.final.use_features(features_by_split)
        train_features = features_by_split["train"]
        for fold, trainer in enumerate(self.folds):
            is_held_out = torch.from_numpy(self.data.folds == fold)
            trainer.use_features({"train": train_features[~is_held_out], "test": train_features[is_held_out]})


def count_fold_classes(labels: np.ndarray, num_classes: int) -> list[int]:
    """Count the images per class. A missing class counts as 1, since losses divide by the counts and take logs."""
    return np.bincount(labels, minlength=num_classes).clip(min=1).tolist()


def merge_fold_predictions(fold_predictions: Sequence[Predictions], fold_indices: Sequence[ArrayLike]) -> Predictions:
    """Merge the folds' predictions in the order of `Data.test`. `fold_indices` has each fold's image indices."""
    order = np.argsort(np.concatenate(fold_indices))
    arrays = Predictions.concatenate(fold_predictions).get_arrays()
    return Predictions(**{name: array[order] for name, array in arrays.items()})


def select_fold_tensors(tensors: Mapping[str, Tensor], fold: int, prefix: str = "") -> dict[str, Tensor]:
    """Select the tensors of `fold` whose names continue with `prefix`, such as "model.", and strip both prefixes."""
    full_prefix = _get_fold_prefix(fold) + prefix
    return {name.removeprefix(full_prefix): tensor for name, tensor in tensors.items() if name.startswith(full_prefix)}


def _add_fold_prefix(tensors: Mapping[str, Tensor], fold: int) -> dict[str, Tensor]:
    return {_get_fold_prefix(fold) + name: tensor for name, tensor in tensors.items()}


def _get_fold_prefix(fold: int) -> str:
    """Return the prefix of a fold's tensor names in a checkpoint and in folds.safetensors."""
    return f"fold{fold}."


def _predict_splits(
    trainer: Trainer, with_probabilities: bool, merged_size: int = 0
) -> Coroutine[dict[str, Predictions]]:
    evaluator = trainer.evaluator
    if not evaluator.loaders:
        return {}
    if with_probabilities:
        return (yield from evaluator.predict_with_probabilities(trainer.loss, merged_size))
    predicted_by_split = yield from evaluator.predict()
    return {name: Predictions(evaluator.labels[name], predicted) for name, predicted in predicted_by_split.items()}


def _copy_model_for_fold(model: Classifier, config: Config) -> Classifier:
    if config.trains_on_features:
        head_only_model = Classifier()
        head_only_model.linear = copy.deepcopy(model.linear)
        return head_only_model
    # Only the plain method can share the frozen parameters between folds, since any other might unfreeze one.
    shared_parameters = {}
    if config.model_common.tune == "adapters" and config.method.name == "plain":
        shared_parameters = {id(tensor): tensor for tensor in model.parameters() if not tensor.requires_grad}
    return copy.deepcopy(model, memo=shared_parameters)


class _SubsetLoader:
    """Loads the images that `mask` selects. It copies them only while iterating, so folds do not multiply memory."""

    def __init__(self, split: Split, mask: np.ndarray, device: torch.device) -> None:
        self._split = split
        self._indices = np.flatnonzero(mask)
        self._device = device
        self.labels = split.labels[self._indices]
        self.size = split.images.shape[1], split.images.shape[2]

    def iter_training_batches(self, views: Sequence[View], **options: Any) -> Iterator[tuple[Batch, ...]]:
        return self._create_loader().iter_training_batches(views, **options)

    def iter_test_batches(self, batch_size: int, rank: int = 0, world_size: int = 1) -> Iterator[Tensor]:
        return self._create_loader().iter_test_batches(batch_size, rank, world_size)

    def _create_loader(self) -> Loader:
        return Loader(self._split.take(self._indices), self._device)
