"""Threshold moving and post-hoc logit adjustment, which correct a run's probabilities for another class prior."""

from typing import Annotated, Literal

import numpy as np
import torch
from annotated_types import Ge, Le
from torch.optim.rprop import rprop

from ...losses import Loss
from ...utils.errors import UserError
from ..heads import PriorAdjustedHead
from .problem import Problem, Tau, resolve_tau

ClassFrequency = Annotated[float, Ge(0), Le(1e12)]
TargetPrior = Literal["balanced"] | list[ClassFrequency] | dict[str | int, ClassFrequency]

MAX_EXACT_CLASSES = 256  # with more classes, the learned prior is interpolated between ANCHOR_COUNT classes
ANCHOR_COUNT = 32
RPROP_STEPS = 200


def fit_threshold(problem: Problem, *, target: TargetPrior = "balanced") -> PriorAdjustedHead:
    """Apply p'(j | x) ∝ p(j | x) · target_j / prior_j, where `prior` is the prior that the network learned.

    `target` is the class distribution at inference time, as fractions or counts, in label order or by class name.
    """
    target_prior = _parse_target_prior(target, problem.class_names)
    _require_known_prior(problem)
    return PriorAdjustedHead(problem.head, target_prior / _estimate_run_prior(problem))


def fit_logit_adjustment(problem: Problem, *, tau: Tau = "auto") -> PriorAdjustedHead:
    """Subtract τ · log prior_j from logit j (Menon et al., 2021). With τ = 1, this equals a balanced `threshold`."""
    if tau == "auto" and problem.holdout is None:
        _require_known_prior(problem)
    prior = _estimate_run_prior(problem)

    def build_head(tau: float) -> PriorAdjustedHead:
        return PriorAdjustedHead(problem.head, (prior.min() / prior) ** tau)

    return build_head(resolve_tau(tau, build_head, problem))


def estimate_learned_prior(loss: Loss, class_mass: np.ndarray) -> np.ndarray:
    """Return the probabilities that minimize `loss` for an input that carries no information about its class.

    `class_mass` is each class's total weight in the training objective. For cross-entropy, the prior is proportional
    to it, but a loss may correct for it (balanced softmax) or flatten it (focal loss). Minimizing the loss over one
    constant output works for any loss, so a refit never repeats a correction that training has made.
    """
    anchor_labels, interpolation = _select_anchors(loss.class_counts)
    labels = torch.from_numpy(anchor_labels)
    anchor_mass = torch.from_numpy(class_mass / class_mass.sum()).float() @ interpolation
    anchor_outputs = torch.zeros(len(labels), requires_grad=True)

    # Rprop uses only the sign of the gradient, so a class with a millionth of the mass converges as fast as any other.
    # This is the functional form of torch.optim.Rprop. The class imports torch._dynamo, which takes seconds.
    previous_gradient, step_sizes, step = torch.zeros(len(labels)), torch.full((len(labels),), 0.01), torch.zeros(())
    for _ in range(RPROP_STEPS):
        outputs = (interpolation @ anchor_outputs).expand(len(labels), -1)
        (gradient,) = torch.autograd.grad(loss.per_image(outputs, labels) @ anchor_mass, anchor_outputs)
        with torch.no_grad():
            rprop(
                [anchor_outputs],
                [gradient.sign()],  # rprop multiplies consecutive gradients, and tiny ones would underflow to 0
                [previous_gradient],
                [step_sizes],
                [step],
                step_size_min=1e-7,
                step_size_max=0.5,
                etaminus=0.5,
                etaplus=1.2,
            )

    with torch.no_grad():
        prior = loss.probabilities((interpolation @ anchor_outputs)[None])[0].double().numpy()
    return prior / prior.sum()


def _select_anchors(class_counts: np.ndarray) -> tuple[np.ndarray, torch.Tensor]:
    """Return the labels (A,) whose outputs are optimized, and the matrix (C, A) that interpolates all C outputs.

    Optimizing all outputs takes O(C²) time. A loss distinguishes classes only by their counts, so with many classes
    the outputs are interpolated linearly in log(count). This is exact for cross-entropy.
    """
    if len(class_counts) <= MAX_EXACT_CLASSES:
        return np.arange(len(class_counts)), torch.eye(len(class_counts))
    log_counts = np.log(class_counts)
    unique_log_counts, anchor_labels = np.unique(log_counts, return_index=True)
    if len(unique_log_counts) > ANCHOR_COUNT:
        grid = np.linspace(unique_log_counts[0], unique_log_counts[-1], ANCHOR_COUNT)
        anchor_labels = anchor_labels[np.unique(np.searchsorted(unique_log_counts, grid))]
    columns = [np.interp(log_counts, log_counts[anchor_labels], one_hot) for one_hot in np.eye(len(anchor_labels))]
    return anchor_labels, torch.from_numpy(np.column_stack(columns)).float()


def _estimate_run_prior(problem: Problem) -> np.ndarray:
    """Estimate the run's learned prior, and add a note if it differs from the class frequencies."""
    prior = estimate_learned_prior(problem.head.loss, problem.class_mass)
    counts = problem.class_counts
    if not np.allclose(prior, counts / counts.sum(), rtol=0.01, atol=0):
        problem.notes.append(
            f"corrected for the prior of the loss and schedule (imbalance ratio {prior.max() / prior.min():.3g}), "
            f"not for the class counts (imbalance ratio {counts.max() / counts.min():.3g})"
        )
    return prior


def _require_known_prior(problem: Problem) -> None:
    if problem.rebalanced_by:
        raise UserError(
            f"method.name={problem.rebalanced_by} may have corrected for the class prior by an unknown amount; "
            "use crt, lws, or logit_adjustment with a validation split or tau=NUMBER"
        )


def _parse_target_prior(target: TargetPrior, class_names: list[str]) -> np.ndarray:
    """Convert the `target` option to a normalized distribution in label order."""
    if isinstance(target, dict):
        frequencies_by_name = {str(name): frequency for name, frequency in target.items()}
        mismatched_names = sorted(frequencies_by_name.keys() ^ set(class_names))
        if mismatched_names:
            name = mismatched_names[0]
            reason = "is not a class of this run" if name in frequencies_by_name else "is missing"
            raise UserError(f"target must have one entry per class name, but {name!r} {reason}")
        target = [frequencies_by_name[name] for name in class_names]
    frequencies = np.ones(len(class_names)) if target == "balanced" else np.array(target, dtype=np.float64)
    if len(frequencies) != len(class_names) or not frequencies.any():
        raise UserError(f"target must have {len(class_names)} values, one per class and not all 0, got {target}")
    return frequencies / frequencies.sum()
