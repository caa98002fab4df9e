"""The four classifiers of Kang et al., Decoupling Representation and Classifier for Long-Tailed Recognition (2020).

The defaults are those of the authors' code for ImageNet-LT.
"""

import math
from collections.abc import Callable
from typing import Annotated

import numpy as np
import torch
from annotated_types import Ge, Gt, Le
from torch import Tensor
from torch.nn import functional
from torch.optim.sgd import sgd

from ...models import CosineHead
from ...utils.errors import UserError
from ..heads import CenteredHead, FeatureClassifier, LinearHead, PriorAdjustedHead, RefitHead, ScaledHead
from .problem import Problem, Tau, resolve_tau

Epochs = Annotated[int, Ge(1), Le(10_000)]
BatchSize = Annotated[int, Ge(1), Le(65_536)]

MIN_STEPS = 200  # ten epochs of a small dataset are too few steps to train a head
MOMENTUM = 0.9
SELECTION_SAMPLE_SIZE = 2048  # the number of class-balanced training images on which candidate heads are compared
LOGIT_SCALE_CANDIDATES = [2 ** (step / 2) for step in range(13)]  # 1 to 64


def fit_crt(
    problem: Problem,
    *,
    epochs: Epochs = 10,
    batch_size: BatchSize = 512,
    lr: Annotated[float, Gt(0)] = 0.2,
    weight_decay: Annotated[float, Ge(0)] = 5e-4,
) -> LinearHead:
    """Train a new linear head on class-balanced batches (classifier re-training, cRT)."""
    num_classes, feature_scale = len(problem.class_names), problem.feature_scale
    weight = torch.zeros(num_classes, problem.train.features.shape[1], requires_grad=True)
    bias = torch.zeros(num_classes, requires_grad=True)

    def compute_logits(features: Tensor) -> Tensor:
        return functional.linear(features / feature_scale, weight, bias)

    step_count = _count_steps(problem, epochs, batch_size)
    _train_balanced(problem, compute_logits, [weight, bias], step_count, batch_size, lr, weight_decay)
    if not weight.isfinite().all():
        raise UserError(f"the head diverged with lr={lr}; reduce lr")
    return LinearHead(weight.detach().numpy() / feature_scale, bias.detach().numpy())


def fit_lws(
    problem: Problem,
    *,
    epochs: Epochs = 5,
    batch_size: BatchSize = 512,
    lr: Annotated[float, Gt(0)] = 0.2,
    weight_decay: Annotated[float, Ge(0)] = 5e-4,
) -> ScaledHead:
    """Train one scale for each of the run's logits on class-balanced batches (learnable weight scaling, LWS)."""
    num_classes = len(problem.class_names)
    step_count = _count_steps(problem, epochs, batch_size)
    sample_logits, sample_labels = _sample_logits(problem, problem.head)

    def compute_loss(scales: Tensor) -> Tensor:
        penalty = weight_decay / 2 * scales.square().sum()
        return functional.cross_entropy(sample_logits * scales, sample_labels) + penalty

    def train_scales(trial_lr: float) -> Tensor:
        scales = torch.ones(num_classes, requires_grad=True)

        def compute_logits(features: Tensor) -> Tensor:
            return problem.head.logits(features) * scales

        _train_balanced(problem, compute_logits, [scales], step_count, batch_size, trial_lr, weight_decay)
        return scales.detach()

    # The authors' learning rate suits 1,000 classes. With few classes and large logits, the gradients are far larger.
    initial_loss = compute_loss(torch.ones(num_classes))
    for trial_lr in (lr, lr / 10, lr / 100):
        scales = train_scales(trial_lr)
        if compute_loss(scales) <= 1.05 * initial_loss:
            if trial_lr != lr:
                problem.notes.append(f"lr = {trial_lr:g}, because the loss increased with lr = {lr:g}")
            return ScaledHead(problem.head, scales.numpy())
    raise UserError(f"the scales diverged with lr={lr}; reduce lr")


def fit_tau_norm(problem: Problem, *, tau: Tau = "auto") -> RefitHead:
    """Replace each class's weight vector w_j with w_j / |w_j|^τ, and drop the bias (τ-normalization)."""
    linear = problem.head.linear
    if type(linear) is CosineHead:
        problem.notes.append("no effect, because the weights of a cosine head already have unit norm")
        return PriorAdjustedHead(problem.head, np.ones(len(problem.class_names)))
    if type(linear) is not torch.nn.Linear:
        raise UserError(f"requires an nn.Linear head, but the run's head is a {type(linear).__name__}")
    weight = linear.weight.detach().numpy()
    norms = np.linalg.norm(weight.astype(np.float64), axis=1, keepdims=True).clip(min=1e-12)

    def build_head(tau: float) -> LinearHead:
        return LinearHead((weight / norms**tau).astype(np.float32), np.zeros(len(weight), np.float32))

    return build_head(resolve_tau(tau, build_head, problem))


def fit_nearest_mean(problem: Problem) -> CenteredHead:
    """Fit a nearest class mean classifier to the centered, L2-normalized features."""
    features, labels = map(torch.from_numpy, problem.train)
    center = features.mean(0)
    class_sums = torch.zeros(len(problem.class_names), len(center))
    class_sums.index_add_(0, labels, functional.normalize(features - center))
    class_means = (class_sums / torch.from_numpy(problem.class_counts)[:, None]).numpy()

    def build_head(scale: float) -> CenteredHead:
        # For a unit vector u, −|u − m|² = 2 m·u − |m|² − 1, and the softmax is invariant to the constant.
        return CenteredHead(center.numpy(), scale * 2 * class_means, -scale * np.square(class_means).sum(1))

    # Squared distances are at most 4, so unscaled logits give nearly uniform probabilities. Scaling keeps the argmax.
    logits, labels = _sample_logits(problem, build_head(1))
    best_scale = min(LOGIT_SCALE_CANDIDATES, key=lambda scale: functional.cross_entropy(scale * logits, labels).item())
    return build_head(best_scale)


def _count_steps(problem: Problem, epochs: int, batch_size: int) -> int:
    step_count = epochs * (len(problem.train.labels) // batch_size)
    if step_count < MIN_STEPS:
        problem.notes.append(f"trained for {MIN_STEPS} steps, because epochs = {epochs} gives only {step_count}")
    return max(step_count, MIN_STEPS)


def _train_balanced(
    problem: Problem,
    compute_logits: Callable[[Tensor], Tensor],
    parameters: list[Tensor],
    step_count: int,
    batch_size: int,
    lr: float,
    weight_decay: float,
) -> None:
    """Minimize the cross-entropy over `parameters` in place, by SGD on class-balanced batches with a cosine decay."""
    features, labels = map(torch.from_numpy, problem.train)
    sample_indices = problem.create_balanced_sampler()
    momentum_buffers: list[Tensor | None] = [None] * len(parameters)
    for step in range(step_count):
        indices = torch.from_numpy(sample_indices(batch_size))
        loss = functional.cross_entropy(compute_logits(features[indices]), labels[indices])
        gradients = torch.autograd.grad(loss, parameters)
        # This is the functional form of torch.optim.SGD. The class imports torch._dynamo, which takes seconds.
        with torch.no_grad():
            sgd(
                parameters,
                list(gradients),
                momentum_buffers,
                lr=lr * (1 + math.cos(math.pi * step / step_count)) / 2,
                momentum=MOMENTUM,
                weight_decay=weight_decay,
                dampening=0,
                nesterov=False,
                maximize=False,
            )


@torch.no_grad()
def _sample_logits(problem: Problem, head: FeatureClassifier) -> tuple[Tensor, Tensor]:
    """Return the logits of `head` and the labels for a class-balanced sample of the training images."""
    indices = problem.create_balanced_sampler()(SELECTION_SAMPLE_SIZE)
    features, labels = (torch.from_numpy(array[indices]) for array in problem.train)
    return head.logits(features), labels
