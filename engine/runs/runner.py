"""The loop over the epochs of one run: set up, resume, train and evaluate, save.

`training/trainer.py` has the epoch and the step, and `training/trainer_group.py` calls it once per cross-validation
fold. `recorder.py` writes the files.

`run_job` is a generator so that the launcher can interleave several runs on one GPU from one thread. It yields no
values, and only pauses after each batch: `for _ in run_job(...): pass` trains a single run.

A checkpoint is taken between epochs, and holds the trainers' state and the metrics so far. An epoch depends only on
that state, the config and the epoch index, so a resumed run equals an uninterrupted one. The equality is bitwise with
the same `Origin`, hardware and library versions; on a GPU it also requires `runtime.deterministic`.
"""

import math
import time
from contextlib import ExitStack
from dataclasses import replace

from ...storage.legacy import get_compatibility
from ...storage.run_directory import CHECKPOINT_FILE, RESULT_FILE, lock_directory
from ...utils import console
from ...utils.errors import TrainingError
from ...utils.system import bind_to_main_core
from ..acceleration.accelerator import accelerate
from ..config.schema import Config
from ..training.builders import initialize_model
from ..training.data_setup import is_input_adapted, load_run_data
from ..training.device import Coroutine, configure_process
from ..training.distributed import DistributedContext
from ..training.trainer_group import TrainerGroup
from . import provenance
from .checkpoint import Checkpoint, EpochRecord
from .job import Job
from .provenance import Origin, create_feature_cache
from .recorder import build_epoch_record, log_run_summary, open_recorder
from .validation import validate_provenance, validate_run_directory


def run_job(job: Job, world: DistributedContext, progress: console.ProgressDisplay) -> Coroutine[None]:
    """Train `job` to completion. Under torchrun, every process calls this, and only rank 0 writes files."""
    # 1. Set up the device, the data and the trainers. Without cross-validation, `trainers.final` is the only trainer.
    config = job.config
    _require_finished_parents(config, world)
    device_context = configure_process(config.runtime)
    data = load_run_data(config, job.directory)
    job, adapts_input = _apply_compatibility(job, world)
    trainers = TrainerGroup(config, data, device_context, world, initialize_model(config, data, adapts_input))
    techniques = accelerate(trainers.final)  # not the folds, whose CUDA graphs would each reserve memory
    origin = provenance.get_origin(config, data.digests, device_context, techniques, world.size)
    provenance.get_git_commit()  # cached now, since the user may commit again during training

    with ExitStack() as stack:
        world.run_on_rank_zero(lambda: _acquire_run_lock(job, origin, stack))
        if world.run_on_rank_zero(lambda: job.is_finished):
            return

        # 2. Resume from a checkpoint, if there is one. `history` has one record per completed epoch.
        history: list[EpochRecord] = []
        checkpoint = world.run_on_rank_zero(lambda: _find_resume_checkpoint(job, origin))
        if checkpoint:
            trainers.restore(checkpoint.state)
            history = checkpoint.history
            if checkpoint.origin != origin:
                # The checkpoint is from another device or code version, so other runs must not continue from this one.
                origin = checkpoint.origin
                job = replace(job, shared_epochs=frozenset())

        recorder = None
        if world.is_rank_zero:
            log_run_summary(job, trainers, device_context)
            recorder = stack.enter_context(open_recorder(job, data, history, progress))
        report_progress = recorder.progress.advance if recorder else lambda epoch_fraction: None
        _prepare_frozen_backbone(trainers, is_resumed=checkpoint is not None)
        if config.runtime.compile is not True:  # the compiler's worker processes need all cores
            stack.enter_context(bind_to_main_core())

        # 3. Train and evaluate. Epoch numbers start at 1. With optim.epochs=0, "epoch 0" evaluates the initial weights.
        last_epoch = config.optim.epochs
        first_epoch = len(history) + 1 if last_epoch else 0
        for epoch in range(first_epoch, last_epoch + 1):
            start_time = time.perf_counter()
            train_metrics = None
            if epoch > 0:
                train_metrics = yield from trainers.train_epoch(epoch - 1, report_progress)
                if not math.isfinite(train_metrics.loss):
                    raise _create_divergence_error(config, epoch, f"the loss is {train_metrics.loss}")

            predictions = {}
            if epoch % config.runtime.test_every == 0 or epoch == last_epoch:
                predictions = yield from trainers.predict(epoch, with_probabilities=epoch == last_epoch)
                if any(split.predicted.min() < 0 for split in predictions.values()):
                    raise _create_divergence_error(config, epoch, "the model's outputs are not finite")

            history.append(build_epoch_record(trainers, epoch, train_metrics, predictions, start_time))
            if recorder:
                recorder.add_epoch(
                    history, lambda: Checkpoint(trainers.state_dict(), history, origin, config.to_dict())
                )

        # 4. Save the weights, the last epoch's predictions and result.json.
        if recorder:
            environment = provenance.describe_environment(device_context, techniques, world.size)
            recorder.finish(trainers, history, predictions, environment, origin["digests"])


def _require_finished_parents(config: Config, world: DistributedContext) -> None:
    """Raise `TrainingError` if a parent run, such as a teacher, that this command had to train is unfinished."""
    for parent in config.parents:
        if parent.config and not world.run_on_rank_zero((parent.directory / RESULT_FILE).exists):
            raise TrainingError(f"The parent run {parent.directory} has not finished.")


def _apply_compatibility(job: Job, world: DistributedContext) -> tuple[Job, bool]:
    """Return `job` and `Compatibility.adapts_input`. A run with another input than new runs shares no epochs."""
    adapts_input = world.run_on_rank_zero(lambda: get_compatibility(job.directory)).adapts_input
    if not adapts_input and is_input_adapted(job.config):
        job = replace(job, prefix_directory=None, shared_epochs=frozenset())
    return job, adapts_input


def _acquire_run_lock(job: Job, origin: Origin, stack: ExitStack) -> None:
    """Lock the run directory until `stack` closes, and validate it again: it may have changed since the preflight."""
    stack.enter_context(lock_directory(job.directory))
    validate_run_directory(job)
    validate_provenance([(job, origin["digests"])])


def _find_resume_checkpoint(job: Job, origin: Origin) -> Checkpoint | None:
    """Load the run's checkpoint, or a later one from a run with identical first epochs (a shared prefix)."""
    path = job.directory / CHECKPOINT_FILE
    checkpoint = Checkpoint.load(path) if path.exists() else None
    completed_epochs = len(checkpoint.history) if checkpoint else 0

    prefix_paths = job.find_usable_prefixes(origin)
    prefix_epochs = max(prefix_paths, default=0)
    if prefix_epochs > completed_epochs:
        console.log(f"{job.name}: resuming after epoch {prefix_epochs} from a shared checkpoint")
        return Checkpoint.load(prefix_paths[prefix_epochs])
    if checkpoint:
        console.log(f"{job.name}: resuming after epoch {completed_epochs}")
        for key in ("device", "precision", "processes"):
            if checkpoint.origin[key] != origin[key]:
                console.log(f"{job.name}: continuing with {key}={origin[key]} instead of {checkpoint.origin[key]}")
    return checkpoint


def _prepare_frozen_backbone(trainers: TrainerGroup, is_resumed: bool) -> None:
    """With a frozen backbone, initialize a new cosine head from the class means, and switch to cached features."""
    trainer, data = trainers.final, trainers.data
    needs_class_means = bool(trainer.class_mean_labels) and not is_resumed
    if not (needs_class_means or trainer.config.trains_on_features):
        return
    cache = create_feature_cache(trainer.config, trainer.network)
    train_features = cache.get_features(data.train)
    if needs_class_means:
        trainers.init_head_from_class_means(train_features)
    if trainer.config.trains_on_features:
        eval_features = {name: cache.get_features(getattr(data, name)) for name in trainer.evaluator.loaders}
        trainers.use_features({"train": train_features, **eval_features})


def _create_divergence_error(config: Config, epoch: int, symptom: str) -> TrainingError:
    return TrainingError(f"Training diverged in epoch {epoch}: {symptom}. Try a lower optim.lr than {config.optim.lr}.")
