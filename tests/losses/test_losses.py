import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from longtail.losses import (
    LOSSES,
    ClassBalancedLoss,
    CrossEntropyLoss,
    FocalLoss,
    LDAMLoss,
    SigmoidFocalLoss,
    SigmoidLoss,
    class_weights,
)

COUNTS = [100, 10, 1]
OUTPUTS = torch.tensor([[0.5, 0.1, -0.2], [0.2, 0.3, 0.1]])
LABELS = torch.tensor([0, 2])


# Reference formulas in the papers' notation: z is one image's outputs, y its label and n the class counts.
def compute_ce(z, y, n):
    return -math.log(math.exp(z[y]) / np.exp(z).sum())


def compute_focal(z, y, n, gamma=1):
    return (1 - math.exp(z[y]) / np.exp(z).sum()) ** gamma * compute_ce(z, y, n)


def compute_sigmoid_focal(z, y, n, gamma=1):
    probabilities = [1 / (1 + math.exp(-value if j == y else value)) for j, value in enumerate(z)]
    return -sum((1 - p) ** gamma * math.log(p) for p in probabilities)


def compute_sigmoid(z, y, n):
    return compute_sigmoid_focal(z, y, n, gamma=0)


def compute_cb(z, y, n, form="softmax", **options):
    return {"softmax": compute_ce, "sigmoid": compute_sigmoid, "focal": compute_sigmoid_focal}[form](z, y, n, **options)


def compute_margin(y, n, max_margin=0.5, exponent=0.25):
    return max_margin * n[y] ** -exponent / (n**-exponent).max()


def compute_ldam(z, y, n, scale=30, **options):
    true_class_term = math.exp(scale * (z[y] - compute_margin(y, n, **options)))
    return -math.log(true_class_term / (true_class_term + np.exp(scale * np.delete(z, y)).sum()))


def compute_hinge(z, y, n, scale=30, **options):
    return scale * max(0, np.delete(z, y).max() - z[y] + compute_margin(y, n, **options))


def compute_balanced_softmax(z, y, n, tau=1):
    return -math.log(n[y] ** tau * math.exp(z[y]) / (n**tau * np.exp(z)).sum())


def compute_vs(z, y, n, gamma=0.3, tau=1):
    divisors = (1 / n) ** gamma
    return compute_ce(z / (divisors / divisors.min()) + tau * np.log(n / n.sum()), y, n)


FORMULAS = {
    "ce": compute_ce,
    "focal": compute_focal,
    "sigmoid": compute_sigmoid,
    "sigmoid_focal": compute_sigmoid_focal,
    "cb": compute_cb,
    "ldam": compute_ldam,
    "hinge": compute_hinge,
    "balanced_softmax": compute_balanced_softmax,
    "vs": compute_vs,
}
CASES = [
    ("ce", {}),
    ("focal", {}),
    ("focal", {"gamma": 0.5}),
    ("sigmoid", {}),
    ("sigmoid_focal", {}),
    ("sigmoid_focal", {"gamma": 2}),
    ("cb", {}),
    ("cb", {"form": "sigmoid"}),
    ("cb", {"form": "focal", "gamma": 0.5}),
    ("ldam", {}),
    ("ldam", {"max_margin": 0.3, "scale": 8, "exponent": 0}),
    ("hinge", {}),
    ("hinge", {"max_margin": 0.2, "scale": 2, "exponent": 0.5}),
    ("balanced_softmax", {}),
    ("balanced_softmax", {"tau": 1.7}),
    ("vs", {}),
    ("vs", {"gamma": 0.05, "tau": 0.75}),
]
every_case = pytest.mark.parametrize(("name", "options"), CASES)
every_loss = pytest.mark.parametrize("name", LOSSES)


@every_case
@settings(max_examples=10)
@given(
    counts=st.lists(st.integers(1, 10**6), min_size=2, max_size=6),
    batch_size=st.integers(1, 5),
    normalize=st.sampled_from(["weight_sum", "batch_size"]),
    seed=st.integers(0, 999),
)
@pytest.mark.slow
def test_hard_soft_and_mixed_labels_match_formula(name, options, counts, batch_size, normalize, seed):
    rng, classes = np.random.default_rng(seed), len(counts)
    z, weights = rng.uniform(-1, 1, (batch_size, classes)), rng.uniform(0.1, 3, classes)
    labels, shares = rng.integers(classes, size=(2, batch_size)), rng.dirichlet([1, 1], batch_size).T
    soft, one_hot = rng.dirichlet(np.ones(classes), batch_size), np.eye(classes)
    loss_matrix = np.array(
        [[FORMULAS[name](row, y, np.array(counts, float), **options) for y in range(classes)] for row in z]
    )

    def compute_expected(targets):
        divisor = (targets * weights).sum() if normalize == "weight_sum" else batch_size
        return pytest.approx((targets * weights * loss_matrix).sum() / divisor, rel=1e-5, abs=1e-6)

    loss, outputs = LOSSES[name](counts, weights, normalize, **options), torch.tensor(z)
    assert loss(outputs, torch.tensor(labels[0])).item() == compute_expected(one_hot[labels[0]])
    assert loss(outputs, torch.tensor(soft)).item() == compute_expected(soft)
    total, divisor = loss.sum_and_divisor(outputs, torch.tensor(labels), torch.tensor(shares))
    assert (total / divisor).item() == compute_expected((one_hot[labels] * shares[..., None]).sum(0))


@every_case
def test_gradients_match_finite_differences(name, options):
    loss = LOSSES[name](COUNTS, [1, 2, 3], **options)
    outputs = torch.tensor([[0.5, 0.13, -0.2], [0.21, 0.3, 0.1], [-0.4, 0.9, 0]], dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda z: loss(z, torch.tensor([0, 2, 1])), outputs.requires_grad_())


def test_class_weights():
    assert class_weights(COUNTS, "effective", 0.9999) == pytest.approx([0.027159, 0.270369, 2.702472], abs=1e-6)
    assert class_weights([5000, 50]) == pytest.approx([0.0250, 1.9750], abs=1e-4)
    assert class_weights(COUNTS, "effective", 0) == pytest.approx([1, 1, 1])
    assert class_weights([3, 1], "inverse") == pytest.approx([0.5, 1.5])
    assert class_weights([9, 1], "inverse_sqrt") == pytest.approx([0.5, 1.5])
    assert class_weights(COUNTS).dtype == np.float64


def test_ldam_matches_reference_implementation():
    assert LDAMLoss(COUNTS)(OUTPUTS, LABELS).item() == pytest.approx(10.52465, abs=1e-5)
    assert LDAMLoss(COUNTS, class_weights(COUNTS))(OUTPUTS, LABELS).item() == pytest.approx(20.83917, abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_ldam_margins_are_exact_with_half_precision_outputs(dtype):
    values = [LDAMLoss([16, 1])(torch.zeros(1, 2, dtype=dtype), torch.tensor([y])).item() for y in (0, 1)]
    assert values == pytest.approx([7.5006, 15.0000], abs=1e-4)


@pytest.mark.parametrize(("normalize", "expected"), [("auto", 1.2130), ("weight_sum", 1.2130), ("batch_size", 2.4260)])
def test_normalize_selects_divisor(normalize, expected):
    loss, outputs = CrossEntropyLoss([1, 1], [1, 3], normalize), torch.tensor([[0, 0], [math.log(3), 0]])
    for targets in (torch.tensor([0, 1]), torch.tensor([0, 1], dtype=torch.uint8), torch.eye(2)):
        assert loss(outputs, targets).item() == pytest.approx(expected, abs=1e-4)


def test_class_weight_does_not_affect_focal_factor():
    total, _ = FocalLoss([1, 1], [1, 3], gamma=2).sum_and_divisor(torch.zeros(1, 2), torch.tensor([1]))
    assert total.item() == pytest.approx(0.5199, abs=1e-4)


@pytest.mark.parametrize("gamma", [0, 0.01, 0.5, 1, 2])
@pytest.mark.parametrize(
    ("name", "options", "base_name"),
    [("focal", {}, "ce"), ("sigmoid_focal", {}, "sigmoid"), ("cb", {"form": "focal"}, "sigmoid")],
)
def test_focal_losses_are_finite_at_extreme_logits(name, options, base_name, gamma):
    outputs = torch.tensor([[100.0, -100], [-100, 100]] * 2, requires_grad=True)
    labels = torch.tensor([0, 1, 1, 0])
    value = LOSSES[name]([5, 5], gamma=gamma, **options)(outputs, labels)
    value.backward()
    assert outputs.grad.isfinite().all()
    # Two images have p = 1 and two have p = 0, so γ has no effect.
    assert value.item() == pytest.approx(100) == LOSSES[base_name]([5, 5])(outputs, labels).item()


def test_focal_with_gamma_zero_equals_base_loss():
    assert FocalLoss(COUNTS, gamma=0)(OUTPUTS, LABELS) == CrossEntropyLoss(COUNTS)(OUTPUTS, LABELS)
    assert SigmoidFocalLoss(COUNTS, gamma=0)(OUTPUTS, LABELS) == SigmoidLoss(COUNTS)(OUTPUTS, LABELS)


def test_class_balanced_loss_defaults_to_weights_and_batch_size_divisor():
    zeros = torch.zeros(2, 3)
    assert ClassBalancedLoss([7, 7, 7])(zeros, LABELS).item() == pytest.approx(1.0986, abs=1e-4)
    assert ClassBalancedLoss(COUNTS)(zeros, LABELS).item() == pytest.approx(math.log(3) * (0.027159 + 2.702472) / 2)


@every_case
def test_head_settings_and_probabilities(name, options):
    loss = LOSSES[name](COUNTS, **options)
    uses_sigmoid = "sigmoid" in name or options.get("form") in ("sigmoid", "focal")
    uses_cosine = name in ("ldam", "hinge")
    assert loss.head == ("cosine" if uses_cosine else "linear")
    assert loss.always_weighted == (name == "cb")
    assert (loss.initial_bias, loss.decay_bias) == ((-math.log(2), False) if uses_sigmoid else (None, True))
    odds = (OUTPUTS * (options.get("scale", 30) if uses_cosine else 1)).exp()
    expected = odds / (1 + odds) if uses_sigmoid else odds / odds.sum(1, keepdim=True)
    torch.testing.assert_close(loss.probabilities(OUTPUTS), expected)


@every_loss
def test_precision_is_at_least_float32(name):
    loss, rounded = LOSSES[name](COUNTS), OUTPUTS.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        value = loss(rounded, LABELS)
    torch.testing.assert_close(value, loss(rounded.float(), LABELS), rtol=0, atol=0)
    assert loss(OUTPUTS.double(), LABELS).dtype == torch.float64


@every_loss
def test_weights_are_copied_and_can_be_updated_in_place(name):
    initial_weights = torch.ones(3)
    loss = LOSSES[name](COUNTS, initial_weights)
    loss.weights.copy_(torch.tensor([1, 2, 3]))
    assert loss(OUTPUTS, LABELS) == LOSSES[name](COUNTS, [1, 2, 3])(OUTPUTS, LABELS)
    assert initial_weights.tolist() == [1, 1, 1]


@every_loss
def test_label_with_zero_share_has_no_effect(name):
    loss = LOSSES[name](COUNTS, [1, 2, 3])
    mixed = loss.sum_and_divisor(OUTPUTS, torch.stack([LABELS, LABELS.flip(0)]), torch.tensor([[1.0, 1], [0, 0]]))
    torch.testing.assert_close(mixed, loss.sum_and_divisor(OUTPUTS, LABELS))


@every_case
@pytest.mark.slow
def test_loss_does_not_synchronize_with_device(name, options):
    loss = LOSSES[name](COUNTS, **options)
    with FakeTensorMode(allow_non_fake_inputs=True):
        outputs, labels = torch.empty(4, 3, requires_grad=True), torch.empty(2, 4, dtype=torch.long)
        total, divisor = loss.sum_and_divisor(outputs, labels, torch.empty(2, 4))
        (loss(outputs, labels[0]) + loss(outputs, torch.empty(4, 3)) + total / divisor).backward()
    assert outputs.grad.shape == (4, 3)


@every_loss
def test_all_buffers_move_to_device(name):
    assert LOSSES[name](COUNTS).to("meta")(OUTPUTS.to("meta"), LABELS.to("meta")).is_meta


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LDAMLoss([5, 0, 3, 0]), r"no training images: \[1, 3\]"),
        (lambda: class_weights([5] + [0] * 30), "and 10 more"),
        (lambda: SigmoidLoss([5]), "two or more classes"),
        (lambda: class_weights(COUNTS, beta=1), "below 1"),
        (lambda: class_weights(COUNTS, "sqrt"), "inverse_sqrt"),
        (lambda: LDAMLoss(COUNTS, [1, 2]), "each of 3 classes"),
        (lambda: LDAMLoss(COUNTS, normalize="mean"), "weight_sum"),
        (lambda: ClassBalancedLoss(COUNTS, form="ce"), "softmax, sigmoid or focal"),
        (lambda: CrossEntropyLoss([4, 3, 2, 1])(OUTPUTS, LABELS), r"\(N, 4\)"),
        (lambda: CrossEntropyLoss(COUNTS)(OUTPUTS, LABELS[:, None]), r"got \(2, 1\)"),
        (lambda: CrossEntropyLoss([1] * 8000)(torch.zeros(64, 8000), torch.zeros(64, 8000)), "mixed labels"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
