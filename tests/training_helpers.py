"""Test helpers that write a tiny data set, and build and drive trainers without a run directory."""

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from longtail.engine.acceleration.accelerator import Accelerator, accelerate
from longtail.engine.config.loading import merge_layers, nest_dotted_keys
from longtail.engine.config.resolver import resolve_config
from longtail.engine.training.data_setup import load_run_data
from longtail.engine.training.device import configure_process
from longtail.engine.training.distributed import DistributedContext
from longtail.engine.training.trainer import Trainer

DEFAULT_SETTINGS = {
    "model.name": "resnet20",
    "optim": {"epochs": 4, "batch_size": 16, "lr": 0.01, "warmup": 1, "milestones": [3], "decay": 0.1},
    "runtime": {"device": "cpu", "precision": "float32"},
}


def write_patterns(path, counts=(14, 7, 3), side=8, tests=4, seed=0):
    """Write an npz file of `side` x `side` images: one noisy pattern per class, with `tests` test images each."""
    rng = np.random.RandomState(seed)
    patterns = rng.randint(64, 192, (len(counts), side, side, 3))
    arrays = {}
    for split, class_counts in {"train": counts, "test": [tests] * len(counts)}.items():
        labels = np.repeat(np.arange(len(counts)), class_counts)
        noise = rng.randint(-64, 64, (len(labels), side, side, 3))
        arrays |= {f"{split}_images": (patterns[labels] + noise).astype(np.uint8), f"{split}_labels": labels}
    np.savez(path, **arrays)
    return path


def build_trainer(npz_path, settings=None, techniques=None):
    """Build a trainer with the acceleration `techniques`, or by default with those that a run would select."""
    defaults = nest_dotted_keys(DEFAULT_SETTINGS | {"data.name": "npz", "data.root": str(npz_path)})
    config = resolve_config(merge_layers([defaults, nest_dotted_keys(settings or {})]))
    trainer = Trainer(config, load_run_data(config), configure_process(config.runtime), DistributedContext())
    trainer.techniques = Accelerator(trainer, techniques).active_techniques if techniques else accelerate(trainer)
    return trainer


def get_first_views(trainer):
    return next(trainer.loader.iter_training_batches(trainer.views, seed=0, epoch=1, batch_size=16))


def step_with_fake_tensors(trainer):
    """Run one step on fake tensors. They have no values, so any host synchronization raises."""
    views = get_first_views(trainer)
    trainer.method.begin_epoch(0, trainer.config.optim.epochs)
    trainer.optimizer.step = lambda: None  # PyTorch's fused update has no fake implementation
    trainer.state.write_back_assignments = lambda: None  # fake tensors have no address
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        return trainer.step(*tree_map_only(torch.Tensor, mode.from_tensor, views))


def run_to_completion(coroutine):
    try:
        while True:
            next(coroutine)
    except StopIteration as stop:
        return stop.value


def train_epochs(trainer, epochs=None):
    """Train the zero-based `epochs`, by default all, and return the mean loss of each."""
    epochs = range(trainer.config.optim.epochs) if epochs is None else epochs
    return [run_to_completion(trainer.train_epoch(epoch, lambda fraction: None)).loss for epoch in epochs]


def predict_labels(trainer, completed_epochs):
    trainer.prepare_evaluation(completed_epochs)
    return run_to_completion(trainer.evaluator.predict())
