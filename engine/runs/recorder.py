"""Records a run: its console summary, metrics, TensorBoard events, checkpoints, weights and result.json."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from ...datasets import SOURCES, Data
from ...metrics.classification import SUMMARY_METRICS, compute_recall, compute_summary_metrics, score_predictions
from ...storage.result import read_result, write_result
from ...storage.run_directory import (
    CHECKPOINT_FILE,
    CONFIG_FILE,
    FOLDS_FILE,
    FORMAT_VERSION,
    METHOD_FILE,
    RESULT_FILE,
    WEIGHTS_FILE,
    append_metrics,
    write_metrics,
)
from ...utils import console
from ...utils.files import write_atomically
from ...utils.predictions import Predictions, write_predictions
from ..config.experiment_id import get_canonical_settings
from ..config.rebalancing import is_resampled, is_weighted
from ..config.schema import Config
from ..config.yaml_io import dump_yaml
from ..training.builders import count_parameters
from ..training.device import DeviceContext
from ..training.reference_outputs import compute_reference_outputs, save_reference_outputs
from ..training.state import select_tensors
from ..training.trainer import EpochMetrics
from ..training.trainer_group import TrainerGroup
from .checkpoint import Checkpoint, EpochRecord, save_tensors
from .data_record import describe_input, record_data
from .job import Job
from .tensorboard import TensorBoardWriter


class RunRecorder:
    """Writes the run directory of `job`. Create it with `open_recorder`."""

    def __init__(self, job: Job, tensorboard: TensorBoardWriter, progress: console.RunProgress) -> None:
        self.job = job
        self.tensorboard = tensorboard
        self.progress = progress
        self._last_checkpoint_time = time.monotonic()

    def add_epoch(self, history: Sequence[EpochRecord], create_checkpoint: Callable[[], Checkpoint]) -> None:
        """Log the last epoch of `history`, and save a checkpoint if one is due."""
        job, last_record = self.job, history[-1]
        epoch = last_record.row["epoch"]
        if epoch in job.shared_epochs:
            checkpoint = create_checkpoint()
            prefix_path = job.get_prefix_path(epoch, checkpoint.origin)
            prefix_path.parent.mkdir(parents=True, exist_ok=True)
            checkpoint.save(prefix_path)

        # The interval is in seconds, since an epoch on a GPU can be faster than writing a checkpoint.
        is_due = time.monotonic() - self._last_checkpoint_time >= job.config.runtime.checkpoint_seconds
        if is_due and epoch < job.config.optim.epochs:
            create_checkpoint().save(job.directory / CHECKPOINT_FILE)
            self._last_checkpoint_time = time.monotonic()

        append_metrics(job.directory, [record.row for record in history])
        self.tensorboard.add_epoch(last_record.row, last_record.test_per_class, last_record.train_per_class)
        self.progress.finish_epoch(last_record.row)

    def finish(
        self,
        trainers: TrainerGroup,
        history: Sequence[EpochRecord],
        predictions: dict[str, Predictions],
        environment: dict[str, Any],
        digests: dict[str, str],
    ) -> None:
        """Save the final `predictions`, the weights and the result, and delete the checkpoint."""
        directory, config, trainer = self.job.directory, self.job.config, trainers.final
        splits = trainers.data.splits
        predictions = {
            name: split_predictions.with_groups(splits[name].group_ids, splits[name].overlaps_train)
            for name, split_predictions in predictions.items()
        }
        result = _build_result(trainers, history, predictions, environment, digests)
        write_predictions(directory, predictions)
        if trainers.folds:
            save_tensors(directory / FOLDS_FILE, trainers.get_fold_weights())

        model = trainer.eval_network.model
        reference_outputs = compute_reference_outputs(model, trainer.loss, trainers.data.train.images.shape[1:3])
        # With the class names, `model.init_from` can match the head's rows even if the file leaves its run directory.
        metadata = None if SOURCES[config.data.name].public else {"class_names": json.dumps(trainers.data.class_names)}
        save_tensors(directory / WEIGHTS_FILE, select_tensors(model.state_dict()), metadata)
        save_tensors(directory / METHOD_FILE, trainer.state.get_auxiliary_state())
        save_reference_outputs(directory, reference_outputs)

        self.tensorboard.finish({"seed": config.seed} | get_canonical_settings(config), result)
        write_result(directory, result)  # last, since it marks the run as finished
        (directory / CHECKPOINT_FILE).unlink(missing_ok=True)


@contextmanager
def open_recorder(
    job: Job, data: Data, history: Sequence[EpochRecord], progress_display: console.ProgressDisplay
) -> Iterator[RunRecorder]:
    """Rewrite the logs from `history`, which drops any epochs that a killed run logged after its last checkpoint."""
    if not (job.directory / CONFIG_FILE).exists():
        write_atomically(job.directory / CONFIG_FILE, dump_yaml(job.config.to_dict()).encode())
    write_metrics(job.directory, [record.row for record in history])
    with (
        closing(TensorBoardWriter(job.directory, data.class_names, data.class_counts)) as tensorboard,
        closing(progress_display.add(job.name, job.config.optim.epochs, len(history))) as progress,
    ):
        for record in history:
            tensorboard.add_epoch(record.row, record.test_per_class, record.train_per_class)
        record_data(job.directory, job.config, data)
        yield RunRecorder(job, tensorboard, progress)


def build_epoch_record(
    trainers: TrainerGroup,
    epoch: int,
    train_metrics: EpochMetrics | None,
    predictions: Mapping[str, Predictions],
    start_time: float,
) -> EpochRecord:
    """Build the record of an epoch. Without `train_metrics` or `predictions`, their columns are None."""
    data = trainers.data
    num_classes = len(data.class_counts)
    row: dict[str, Any] = {"epoch": epoch, "lr": None, "train_loss": None, "train_accuracy": None}
    for split in ["test"] if data.val is None else ["test", "val"]:
        row |= {f"{split}_{name}": None for name in SUMMARY_METRICS}
    train_per_class = test_per_class = np.full(num_classes, np.nan)

    if train_metrics:
        row["lr"] = float(f"{trainers.final.optimizer.lr:.12g}")
        row["train_loss"] = float(f"{train_metrics.loss:.8g}")
        row["train_accuracy"] = round(train_metrics.accuracy, 4)
        row |= {f"train_loss_{name}": float(f"{mean:.8g}") for name, mean in sorted(train_metrics.terms.items())}
        train_per_class = train_metrics.per_class
    for split, split_predictions in predictions.items():
        metrics = compute_summary_metrics(split_predictions.labels, split_predictions.predicted, data.class_counts)
        row |= {f"{split}_{name}": value for name, value in metrics.items()}
    if predictions:
        test_per_class = compute_recall(data.test.labels, predictions["test"].predicted, num_classes)
    return EpochRecord(row, test_per_class, train_per_class, seconds=round(time.perf_counter() - start_time, 4))


def _build_result(
    trainers: TrainerGroup,
    history: Sequence[EpochRecord],
    predictions: Mapping[str, Predictions],
    environment: dict[str, Any],
    digests: dict[str, str],
) -> dict[str, Any]:
    """Build the content of result.json."""
    trainer, data, config = trainers.final, trainers.data, trainers.final.config
    evaluated_rows = [record.row for record in history if record.row["test_accuracy"] is not None]
    best_row = max(evaluated_rows, key=lambda row: row["test_accuracy"])
    # The network passes per image and epoch. A teacher's forward pass counts as a view. With cross-validation, an image
    # trains the final model and all folds but one.
    fold_count = len(trainers.folds)
    pass_count = trainer.mixed_view_count * (2 if config.optim.sam else 1) * max(fold_count, 1)
    return {
        "format": FORMAT_VERSION,
        "config": config.to_dict(),
        "epochs": config.optim.epochs,
        "class_names": data.class_names,
        "class_counts": data.class_counts,
        "subset_hash": data.subset_hash,
        "parameters": count_parameters(trainer.model),
        "passes": pass_count,
        **({"folds": fold_count} if fold_count else {}),
        "parents": _collect_parent_costs(config),
        "input": describe_input(data) | {"mean": list(trainer.mean), "std": list(trainer.std)},
        "seconds": round(sum(record.seconds for record in history), 3),
        "epoch_seconds": [record.seconds for record in history],
        "environment": environment,
        "test": score_predictions(predictions["test"], data.class_counts),
        "val": score_predictions(predictions["val"], data.class_counts) if "val" in predictions else None,
        # Cao et al.'s code reports this. It is selected on the test set, so it is never reported as the result.
        "best_test_epoch": {"epoch": best_row["epoch"], "accuracy": best_row["test_accuracy"]},
        "digests": digests,
    }


def _collect_parent_costs(config: Config) -> list[dict[str, Any]]:
    """Return the training cost of each parent run, and recursively of their parents."""
    costs = []
    for parent in config.parents:
        if (parent.directory / RESULT_FILE).exists():
            result = read_result(parent.directory)
            parent_cost = {key: result[key] for key in ("epochs", "parameters", "seconds")}
            costs += [*result.get("parents", []), parent_cost | {"passes": result.get("passes", 1)}]
    return costs


def log_run_summary(job: Job, trainers: TrainerGroup, device_context: DeviceContext) -> None:
    """Log the data and the device of a run, and warn about settings that are probably unintended."""
    class_counts = trainers.data.class_counts
    console.log(
        f"{job.directory}: {sum(class_counts):,} images in {len(class_counts):,} classes of {max(class_counts):,} to "
        f"{min(class_counts):,}, on {device_context.device} in {device_context.precision}"
    )
    for message in (*trainers.final.notes, *_iter_config_warnings(job.config)):
        console.log(message)


def _iter_config_warnings(config: Config) -> Iterator[str]:
    last_epoch = config.optim.epochs - 1
    uses_weights, uses_resampling = is_weighted(config, last_epoch), is_resampled(config, last_epoch)
    components = f"loss.name={config.loss.name} and schedule.name={config.schedule.name}"
    if uses_weights and uses_resampling:
        yield f"With {components}, the loss is weighted throughout and the sampler rebalances the classes too."

    # Papers do combine a weaker logit adjustment (tau < 1) with class weights.
    adjusts_logits = config.loss.name == "balanced_softmax" and config.loss.options["tau"] >= 1
    if adjusts_logits and (uses_weights or uses_resampling):
        yield (
            f"With {components}, this run corrects for the class prior twice, which often overcorrects toward the "
            "rare classes. To correct once, set schedule.name=erm or loss.name=ce."
        )

    if config.model_common.tune != "all" and not config.has_trained_weights:
        yield "The frozen backbone has random weights. Set model.name to a pretrained model, or set model.init_from."
    if config.model_common.tune == "head" and not config.trains_on_features and config.method.name == "plain":
        augmentations = {"data.augment": config.data.augment, "mix.name": config.mix.name}
        settings = " and ".join(f"{key}={value}" for key, value in augmentations.items() if value != "none")
        yield (
            f"With {settings}, the frozen backbone runs in every step. With the value none, its features are "
            "computed once, which is many times faster."
        )
