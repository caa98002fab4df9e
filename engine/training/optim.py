"""The parameter update: optimizer, learning-rate schedule, float16 loss scaling, weight averaging and SAM.

All state is in tensors that are allocated once and updated in place, so one CUDA graph serves a whole run.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from ..config.schema import OptimConfig
from .distributed import DistributedContext

INITIAL_LOSS_SCALE = 2.0**16
LOSS_SCALE_GROWTH_INTERVAL = 2000  # in steps


class OptimizerGroup(NamedTuple):
    """Parameters, by name, that share a learning rate and a weight decay."""

    parameters: Mapping[str, nn.Parameter]
    lr_factor: float
    weight_decay: float


class Optimizer:
    """SGD or AdamW, through PyTorch's fused functional updates.

    The classes of `torch.optim` are unsuitable here: they take over a second to import the compiler, allocate their
    state during the first step, and replace its tensors in `load_state_dict`.
    """

    def __init__(self, groups: Sequence[OptimizerGroup], config: OptimConfig, scales_loss: bool = False) -> None:
        self.groups = groups
        self.config = config
        self.parameters = {name: parameter for group in groups for name, parameter in group.parameters.items()}
        device = next(iter(self.parameters.values())).device
        self.lr = 0.0
        self._group_lrs = [torch.zeros((), device=device) for _ in groups]

        # `zeros_like` preserves channels_last. On the CPU, the fused update is silently wrong if the formats differ.
        self.state = {"momentum": {name: torch.zeros_like(tensor) for name, tensor in self.parameters.items()}}
        if config.name == "adamw":
            self.state["variance"] = {name: torch.zeros_like(tensor) for name, tensor in self.parameters.items()}
            self.state["steps"] = {name: torch.zeros((), device=device) for name in self.parameters}
        self.scaler = LossScaler(device) if scales_loss else None
        if self.scaler:
            self.state["scaler"] = self.scaler.state

    def set_lr(self, lr: float) -> None:
        if lr != self.lr:
            self.lr = lr
            for group, group_lr in zip(self.groups, self._group_lrs, strict=True):
                group_lr.fill_(lr * group.lr_factor)

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def backward(self, loss: Tensor, world: DistributedContext) -> None:
        """Compute the gradients of `loss`, averaged over the processes of `world`."""
        if self.scaler:
            loss = loss * self.scaler.scale
        loss.backward()
        world.average_gradients(self.parameters.values())
        if self.scaler:
            # SAM perturbs the weights along the gradient even in a step that is then skipped.
            self.scaler.unscale(self.parameters.values(), zero_non_finite=self.config.sam > 0)

    @torch.no_grad()
    def step(self) -> None:
        for group, lr in zip(self.groups, self._group_lrs, strict=True):
            self._update_group(group, lr)
        if self.scaler:
            self.scaler.update()

    def _update_group(self, group: OptimizerGroup, lr: Tensor) -> None:
        config = self.config
        gradients = {name: parameter.grad for name, parameter in group.parameters.items() if parameter.grad is not None}
        parameters: list[Tensor] = [group.parameters[name] for name in gradients]

        def get_state(key: str) -> list[Any]:
            return [self.state[key][name] for name in gradients]

        common_options: dict[str, Any] = {
            "lr": lr,
            "weight_decay": group.weight_decay,
            "found_inf": self.scaler.found_inf if self.scaler else None,
            "fused": True,
            "maximize": False,
        }
        if config.name == "sgd":
            sgd(
                parameters,
                list(gradients.values()),
                momentum_buffer_list=get_state("momentum"),
                momentum=config.momentum,
                dampening=0.0,
                nesterov=config.nesterov,
                **common_options,
            )
        else:
            adamw(
                parameters,
                list(gradients.values()),
                exp_avgs=get_state("momentum"),
                exp_avg_sqs=get_state("variance"),
                max_exp_avg_sqs=[],
                state_steps=get_state("steps"),
                beta1=config.momentum,
                beta2=config.beta2,
                eps=1e-8,
                amsgrad=False,
                **common_options,
            )


def compute_learning_rate(config: OptimConfig, epoch: int, step: int, steps_per_epoch: int) -> float:
    """Compute the learning rate for the zero-based `epoch` and the zero-based `step` within it."""
    peak_lr = config.lr * config.batch_size / config.scale_lr_from if config.scale_lr_from else config.lr
    warmup_epochs = config.to_epochs(config.warmup)
    if epoch < warmup_epochs:
        epoch_fraction = 1 if config.warmup_by == "epoch" else step / steps_per_epoch
        return peak_lr * (epoch + epoch_fraction) / warmup_epochs
    if config.curve == "cosine":
        return peak_lr * (1 + math.cos(math.pi * (epoch - warmup_epochs) / (config.epochs - warmup_epochs))) / 2
    decay_count = sum(epoch >= config.to_epochs(milestone) for milestone in config.milestones)
    return peak_lr * config.decay**decay_count


class LossScaler:
    """Dynamic loss scaling for float16, in which small gradients would underflow.

    If a gradient overflows, the step is skipped and the scale is halved. After `LOSS_SCALE_GROWTH_INTERVAL` steps
    without overflow, it is doubled. This is the rule of `torch.amp.GradScaler`, without a host synchronization.
    """

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), INITIAL_LOSS_SCALE, device=device)
        self.growth_tracker = torch.zeros((), dtype=torch.int32, device=device)  # steps since the scale last changed
        self.found_inf = torch.zeros((), device=device)  # 1 makes the fused optimizers skip their update
        self.state = {"scale": self.scale, "good_steps": self.growth_tracker, "overflowed": self.found_inf}

    def unscale(self, parameters: Iterable[nn.Parameter], zero_non_finite: bool) -> None:
        """Divide the gradients by the scale, and set `found_inf` if any is not finite."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        torch._foreach_mul_(gradients, self.scale.reciprocal())
        total_norm = nn.utils.get_total_norm(gradients, norm_type=1)
        self.found_inf.masked_fill_(~total_norm.isfinite(), 1)
        if zero_non_finite:
            for gradient in gradients:
                gradient.nan_to_num_(0.0, 0.0, 0.0)

    def update(self) -> None:
        has_overflowed = self.found_inf > 0
        self.growth_tracker.add_(1).masked_fill_(has_overflowed, 0)
        should_grow = self.growth_tracker == LOSS_SCALE_GROWTH_INTERVAL
        self.growth_tracker.masked_fill_(should_grow, 0)

        doubled_scale = 2 * self.scale
        grown_scale = torch.where(should_grow & doubled_scale.isfinite(), doubled_scale, self.scale)
        self.scale.copy_(torch.where(has_overflowed, 0.5 * self.scale, grown_scale))
        self.found_inf.zero_()


class EMA:
    """An exponential moving average of a model's trainable weights and batch-norm statistics.

    After t steps with decay d, it is Σ_k (1 − d) · d^(t − k) · w_k / (1 − d^t). As in Adam, the sum starts at zero and
    is bias-corrected, so even a short run retains nothing of its random initial weights.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        frozen_names = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
        self._model_tensors = {
            name: tensor
            for name, tensor in model.state_dict().items()
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and name not in frozen_names
        }
        self.sums = {name: torch.zeros_like(tensor) for name, tensor in self._model_tensors.items()}

    def update(self) -> None:
        torch._foreach_lerp_(list(self.sums.values()), list(self._model_tensors.values()), 1 - self.decay)

    def copy_to(self, model: nn.Module, step_count: int) -> None:
        """Write the average after `step_count` updates into `model`."""
        state_dict = model.state_dict()
        averages = torch._foreach_div(list(self.sums.values()), 1 - self.decay**step_count)
        copy_tensors([state_dict[name] for name in self.sums], averages)


@contextmanager
def perturb_weights(parameters: Iterable[nn.Parameter], radius: float) -> Iterator[None]:
    """Temporarily add `radius * grad / norm(grad)` to `parameters`, using the global L2 norm.

    This is the ascent step of sharpness-aware minimization (SAM; Foret et al., 2021).
    """
    weights, gradients = [], []
    for parameter in parameters:
        if parameter.grad is not None:
            weights.append(parameter.detach())
            gradients.append(parameter.grad)
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    # Subtracting the perturbation afterwards would leave a rounding error, so the weights are copied back.
    with restore_on_exit(weights):
        torch._foreach_add_(weights, torch._foreach_mul(gradients, radius / (norm + 1e-12)))
        yield


@contextmanager
def restore_on_exit(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Restore the values of `tensors` in place when the block ends."""
    saved_tensors = clone_tensors(tensors)
    yield
    copy_tensors(tensors, saved_tensors)


def clone_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    clones = [torch.empty_like(tensor) for tensor in tensors]
    copy_tensors(clones, tensors)
    return clones


def copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy `sources` into `targets` with few kernel launches."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))
