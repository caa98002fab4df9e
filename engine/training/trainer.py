"""The epoch and the training step, for every method and device. `runs/runner.py` has the loop over the epochs.

Generators. `train_epoch` is a generator that yields after every step. GPU work is asynchronous and a small network
leaves most of a GPU idle, so one thread trains several runs at once by calling `next()` on each in turn. No value is
ever yielded: read `yield` as "another run may continue here", and `x = yield from f()` as `x = f()`.

Exact resuming. An epoch is a function of the config, the epoch index and `Trainer.state`. The random generators, the
order of the images and the learning rate are derived from `config.seed` and the epoch index, so a checkpoint only has
to hold `Trainer.state`.

CUDA graphs. `engine/acceleration` may record `Trainer.step` once and replay it. A step therefore never reads a tensor's
value on the host, and updates all state in place.
"""

import copy
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...datasets import Data
from ...datasets.loader.loader import Loader
from ...methods import Batch, Output
from ...metrics.classification import compute_percentage
from ...utils.errors import UserError, iter_with_user_errors
from ..config.rebalancing import is_resampled, is_weighted
from ..config.schema import Config
from . import builders, rng
from .device import Coroutine, DeviceContext, copy_to_host
from .distributed import DistributedContext
from .evaluator import Evaluator
from .feature_cache import BatchLoader, FeatureLoader, compute_class_means
from .network import Network
from .optim import EMA, clone_tensors, compute_learning_rate, copy_tensors, perturb_weights, restore_on_exit
from .state import TrainingState, get_structure_change_epochs

MAX_LOSS_TERMS = 63


class EpochMetrics(NamedTuple):
    """The means over the training images of one epoch. Accuracies are in percent."""

    loss: float
    terms: dict[str, float]  # empty if the loss has a single term
    accuracy: float
    per_class: np.ndarray


class Trainer:
    """Trains one model. A cross-validation fold passes its own `initialization` and `loaders`."""

    def __init__(
        self,
        config: Config,
        data: Data,
        device_context: DeviceContext,
        world: DistributedContext,
        initialization: builders.ModelInitialization | None = None,
        loaders: Mapping[str, BatchLoader] | None = None,
    ) -> None:
        self.config = config
        self.world = world
        self.device = device_context.device
        num_classes = len(data.class_counts)

        if loaders is None:
            splits = {"train": data.train, "test": data.test, "val": data.val}
            loaders = {name: Loader(split, self.device) for name, split in splits.items() if split is not None}
        self.loader = loaders["train"]
        self.steps_per_epoch = math.ceil(len(self.loader.labels) / config.optim.batch_size)
        self.class_weights = builders.compute_class_weights(config, data.class_counts)
        self._class_weights_on_device = torch.from_numpy(self.class_weights).float().to(self.device)

        # The network wraps the model; the method owns the network and the loss, and maps a batch to loss terms.
        initialization = initialization or builders.initialize_model(config, data)
        self.model, self.notes, self.class_mean_labels, self.mean, self.std = initialization
        self.loss = builders.build_loss(config, data.class_counts)
        self.network = Network(self.model, self.mean, self.std, device_context.dtype)
        self.method = builders.build_method(config, self.network, self.loss, data).to(self.device)
        self.views = builders.build_views(config, self.method)  # one `Batch` per view is loaded for each step
        self.mixed_view_count = len(self.views)  # the number of views that `method.mix` passes to `method.forward`

        self.optimizer = builders.build_optimizer(config, self.method)
        self.ema = EMA(self.model, config.optim.ema) if config.optim.ema else None
        self.state = TrainingState(self.method, self.optimizer.state | {"average": self.ema.sums if self.ema else {}})
        self._is_state_validated = False
        self.accumulator = MetricAccumulator(num_classes, self.device)

        # The network that is evaluated and saved. With EMA, it is a copy that receives the averaged weights.
        self.eval_network = copy.deepcopy(self.network) if self.ema else self.network
        eval_loaders = {name: loader for name, loader in loaders.items() if name != "train"}
        self.evaluator = Evaluator(self.eval_network, eval_loaders, num_classes, self.device, world)

        # Returns the step function for an epoch. `engine/acceleration` replaces it to return a CUDA graph of `step`.
        self.get_step_function: Callable[[], Callable[..., Tensor]] = lambda: self.step

    def train_epoch(self, epoch_index: int, report_progress: Callable[[float], None]) -> Coroutine[EpochMetrics]:
        """Train one epoch; `epoch_index` is zero-based. `report_progress` gets each step's fraction of it."""
        config = self.config
        self._begin_epoch(epoch_index)
        step = self.get_step_function()
        batches = self.loader.iter_training_batches(
            self.views,
            seed=config.seed,
            epoch=epoch_index + 1,  # the loader seeds its generator with the one-based number
            batch_size=config.optim.batch_size,
            sampling_weights=self.class_weights if is_resampled(config, epoch_index) else None,
            processes=self.world,
        )
        for step_index, views in enumerate(iter_with_user_errors(batches)):
            self.optimizer.set_lr(compute_learning_rate(config.optim, epoch_index, step_index, self.steps_per_epoch))
            step(*views)
            report_progress(1 / self.steps_per_epoch)
            yield  # another run may launch its step while the GPU executes this one
        self._finish_epoch()
        return (yield from self.accumulator.compute_metrics())

    def step(self, *views: Batch) -> Tensor:
        """Update the parameters once and return the loss. A host synchronization here would prevent graph capture."""
        mixed_views = self.method.mix(*views)
        self.mixed_view_count = len(mixed_views)
        if self.config.optim.sam:
            loss, output = self._compute_sam_gradients(mixed_views)
        else:
            loss, output = self._compute_gradients(mixed_views)
        self.optimizer.step()
        if self.ema:
            self.ema.update()
        self.accumulator.add(loss, output.terms, output.logits, mixed_views[0].labels)
        return loss

    def _compute_gradients(self, views: Sequence[Batch]) -> tuple[Tensor, Output]:
        """Run the forward and the backward pass. The loss is the sum of the method's terms."""
        self.optimizer.zero_grad()
        output = self.method(*views)
        loss = functools.reduce(operator.add, output.terms.values())  # `sum` would launch a kernel to add 0
        self.optimizer.backward(loss, self.world)
        self.state.write_back_assignments()
        return loss.detach(), output

    def _compute_sam_gradients(self, views: Sequence[Batch]) -> tuple[Tensor, Output]:
        """Compute the gradients at the perturbed weights (SAM), and return the loss and output at the current ones.

        Both passes start from the same values of the method's buffers, and only the first pass's update of them stays.
        """
        buffers = self.state.method_buffers
        initial_buffers = clone_tensors(buffers)
        loss, output = self._compute_gradients(views)
        with restore_on_exit(buffers), perturb_weights(self.optimizer.parameters.values(), self.config.optim.sam):
            copy_tensors(buffers, initial_buffers)
            self._compute_gradients(views)
        return loss, output

    def _begin_epoch(self, epoch_index: int) -> None:
        # Seeding every epoch is the reason why a checkpoint needs no generator state.
        rng.seed_all(rng.derive_seed(self.config.seed, epoch_index, 0), self.device)
        self.accumulator.reset()
        if is_weighted(self.config, epoch_index):
            self.loss.weights.copy_(self._class_weights_on_device)
        else:
            self.loss.weights.fill_(1)
        self.method.train()
        if builders.has_epoch_hook(self.method):
            with self.state.record_structure_change(epoch_index), torch.no_grad():
                self.method.begin_epoch(epoch_index, self.config.optim.epochs)
        self.state.write_back_assignments()
        self._shard_networks(self.world)

    def _finish_epoch(self) -> None:
        self._shard_networks(DistributedContext())  # the evaluator shards its images itself
        self.world.broadcast_from_rank_zero(self.model.buffers())  # each rank's batch norms saw different images
        if not self._is_state_validated or builders.has_epoch_hook(self.method):
            self.state.validate(self.method)
            self._is_state_validated = True

    def _shard_networks(self, world: DistributedContext) -> None:
        """Make the method's networks, including teachers, split each batch across the processes of `world`."""
        if self.world.size > 1:
            for module in self.method.modules():
                if isinstance(module, Network):
                    module.world = world

    def restore(self, checkpoint_state: Mapping[str, Tensor]) -> None:
        """Load the output of `state.state_dict()`.

        A checkpoint cannot hold the functions, hooks and submodules that `method.begin_epoch` assigned, so the calls
        that assigned any are repeated first.
        """
        for epoch_index in get_structure_change_epochs(checkpoint_state):
            self._begin_epoch(epoch_index)
        self.state.restore(checkpoint_state)

    def prepare_evaluation(self, completed_epochs: int) -> None:
        """Copy the averaged weights into the evaluated network, if `optim.ema` is set."""
        if self.ema and completed_epochs:
            self.ema.copy_to(self.eval_network.model, completed_epochs * self.steps_per_epoch)
            self.state.copy_attributes_to(self.eval_network.model)
            self.world.broadcast_from_rank_zero(self.eval_network.model.buffers())

    def use_features(self, features_by_split: Mapping[str, Tensor]) -> None:
        """Train and evaluate on the precomputed features of a frozen backbone instead of on images."""
        self.loader = FeatureLoader(features_by_split["train"], self.loader.labels, self.loader.size)
        for name, loader in self.evaluator.loaders.items():
            self.evaluator.loaders[name] = FeatureLoader(features_by_split[name], loader.labels, loader.size)

    @torch.no_grad()
    def init_head_from_class_means(self, features: Tensor) -> None:
        """Set each untrained row of the cosine head to the direction of its class's mean feature, as LIFT does."""
        for network in {self.network, self.eval_network}:
            class_vectors = network.class_vectors()
            class_means = compute_class_means(features, self.loader.labels, len(class_vectors)).to(self.device)
            has_images = class_means.any(1, keepdim=True)
            labels = self.class_mean_labels
            class_vectors[labels] = torch.where(has_images, class_means, class_vectors)[labels]


class MetricAccumulator:
    """Sums the loss terms and counts the correct predictions of an epoch, in fixed tensors on the device."""

    def __init__(self, num_classes: int, device: torch.device) -> None:
        self._loss_sums = torch.zeros(1 + MAX_LOSS_TERMS, device=device)  # the total loss, then each term
        self._loss_sum_views = self._loss_sums.unbind()  # created once, since indexing in every step is slow
        self._term_indices: dict[str, int] = {}
        self._latest_term_names: list[str] = []
        self._prediction_counts = torch.zeros(2 * num_classes, device=device)  # indexed by 2 * label + is_correct
        self._one = torch.ones(1, device=device)
        self.tensors = [self._loss_sums, self._prediction_counts]

    def reset(self) -> None:
        torch._foreach_zero_(self.tensors)

    @torch.no_grad()
    def add(self, loss: Tensor, terms: Mapping[str, Tensor], logits: Tensor, labels: Tensor) -> None:
        if labels.ndim > 1:
            labels = labels[0]  # a mixed image counts under the label of its base image
        batch_size = len(labels)
        self._loss_sum_views[0].add_(loss, alpha=batch_size)

        self._latest_term_names = list(terms) if len(terms) > 1 else []
        for name in self._latest_term_names:
            index = self._term_indices.setdefault(name, 1 + len(self._term_indices))
            if index > MAX_LOSS_TERMS:
                raise UserError(f"Output.terms has more than {MAX_LOSS_TERMS} names. Sum some of the terms.")
            self._loss_sum_views[index].add_(terms[name], alpha=batch_size)

        is_correct = logits.argmax(1) == labels
        count_indices = torch.add(is_correct, labels, alpha=2)
        self._prediction_counts.index_add_(0, count_indices, self._one.expand(batch_size))

    def compute_metrics(self) -> Coroutine[EpochMetrics]:
        loss_sums, prediction_counts = yield from copy_to_host(*self.tensors)
        incorrect_counts, correct_counts = prediction_counts.double().numpy().reshape(-1, 2).T.round()
        image_counts = incorrect_counts + correct_counts
        image_count = image_counts.sum().item()
        loss_means = [loss_sum / image_count for loss_sum in loss_sums.tolist()]
        # This omits the terms that only earlier epochs had.
        term_means = {
            name: loss_means[index]
            for name, index in self._term_indices.items()
            if name in self._latest_term_names or loss_means[index]
        }
        return EpochMetrics(
            loss=loss_means[0],
            terms=term_means,
            accuracy=100 * correct_counts.sum().item() / image_count,
            per_class=compute_percentage(correct_counts, image_counts),
        )
