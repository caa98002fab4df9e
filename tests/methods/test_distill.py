import numpy as np
import pytest
import torch
from seeded_steps import COUNTS, make_seeded_batch, run_seeded_steps, wrap_network

from longtail.engine.training.network import FrozenNetwork
from longtail.losses import LOSSES
from longtail.methods import METHODS
from longtail.models import CifarResNet

# The two terms and the gradient norm in four steps of DiVE in zhangyongshun/BagofTricks-LT at ce7859a.
REFERENCE_VALUES = [
    [1.232865, 0.080460, 4.432766],
    [0.834807, 0.116041, 3.509491],
    [1.674811, 0.122734, 5.001138],
    [0.928221, 0.102294, 4.990836],
]


def build_distill(student="plain", loss="balanced_softmax", **options):
    torch.manual_seed(0)
    loss = LOSSES[loss](COUNTS)
    network = wrap_network(CifarResNet(8, 5, loss.head))
    teacher = FrozenNetwork(CifarResNet(8, 5, loss.head), loss, [0.5] * 3, [0.25] * 3, torch.float32)
    return METHODS["distill"](network, loss, teacher=teacher, student=METHODS[student](network, loss), **options)


def test_matches_reference_implementation():
    np.testing.assert_allclose(list(run_seeded_steps(build_distill())), REFERENCE_VALUES, atol=1e-4)


@pytest.mark.parametrize("loss", ["balanced_softmax", "ldam"])
def test_term_is_zero_if_student_equals_teacher_with_any_prior_or_margin(loss):
    method = build_distill(loss=loss, power=1).eval()
    method.network.load_state_dict(method.teacher.state_dict(), strict=False)
    assert method(*method.mix(make_seeded_batch(0))).terms["distillation"].item() == pytest.approx(0, abs=1e-5)


def test_teacher_runs_once_on_mixed_images_and_not_in_forward():
    method, teacher_inputs = build_distill("glmc"), []
    method.teacher.register_forward_pre_hook(lambda module, inputs: teacher_inputs.append(inputs[0]))
    mixed = method.mix(*map(make_seeded_batch, range(4)))
    assert list(method(*mixed).terms) == ["plain", "rebalanced", "consistency", "distillation"]
    assert len(teacher_inputs) == 1 and teacher_inputs[0] is mixed[0].images and teacher_inputs[0].is_floating_point()


@pytest.mark.parametrize(("student", "views"), [("glmc", [0, 0, 2, 2]), ("mislas", [0])])
@pytest.mark.slow
def test_weight_zero_equals_student_method(student, views):
    steps = [
        [*terms, gradient_norm]
        for *terms, _, gradient_norm in run_seeded_steps(build_distill(student, weight=0), views)
    ]
    np.testing.assert_allclose(steps, list(run_seeded_steps(build_distill(student).student, views)), atol=1e-6)
