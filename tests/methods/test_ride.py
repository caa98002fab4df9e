import numpy as np
import pytest
import torch
import torch.nn.functional as F
from seeded_steps import COUNTS, make_seeded_batch, run_seeded_steps, wrap_network

from longtail.losses import LOSSES, class_weights
from longtail.methods import METHODS, Batch
from longtail.models import MODELS, CifarResNet
from longtail.models.experts import ExpertResNet

# The two terms and the gradient norm in frank-xwang/RIDE-LongTailRecognition at ab8be5c. Re-weighting starts
# with the third step.
REFERENCE_VALUES = [
    [46.298439, -4.100168, 63.285946],
    [43.630730, -3.203081, 61.267170],
    [50.294018, -1.786107, 81.434921],
    [53.470272, -1.534009, 84.075989],
]


def test_matches_reference_implementation_before_and_after_reweighting():
    torch.manual_seed(0)
    method = METHODS["ride"](wrap_network(ExpertResNet(8, 5, "cosine")), LOSSES["ldam"](COUNTS))
    steps = run_seeded_steps(method, second_epoch_weights=class_weights(COUNTS))
    np.testing.assert_allclose(list(steps), REFERENCE_VALUES, atol=1e-4, rtol=1e-5)


def test_parameter_count_matches_reference_implementation():
    assert sum(parameter.numel() for parameter in MODELS["resnet32_experts"](100, "cosine").parameters()) == 783_856


def test_linear_experts_sum_mixed_label_losses_and_average_logits():
    network = wrap_network(ExpertResNet(8, 5, experts=2))
    images, labels, _ = make_seeded_batch(0)
    batch = Batch(images, torch.stack([labels, labels.flip(0)]), torch.rand(2, 6).softmax(0))
    logits, terms = METHODS["ride"](network, LOSSES["ce"](COUNTS))(batch)

    head = network.model.linear
    parts = zip(network.features(images).chunk(2, 1), head.weight.chunk(2, 1), head.bias[:, 0], strict=True)
    expert_outputs = [F.linear(*part) for part in parts]
    targets = (F.one_hot(batch.labels, 5) * batch.shares[..., None]).sum(0)
    torch.testing.assert_close(
        terms["classification"], sum(F.cross_entropy(output, targets) for output in expert_outputs)
    )
    torch.testing.assert_close(logits, sum(expert_outputs) / 2)
    torch.testing.assert_close(network(images), logits)


def test_model_without_experts_is_rejected():
    with pytest.raises(ValueError, match="resnet32_experts"):
        METHODS["ride"](wrap_network(CifarResNet(8, 5)), LOSSES["ce"](COUNTS))
