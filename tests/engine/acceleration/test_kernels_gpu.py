"""The fused kernels compiled for a GPU, in bfloat16, against PyTorch in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F

from longtail.engine.acceleration.kernels import compute_fused_features
from longtail.models.resnet import CifarResNet

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
DEVICE, DTYPE = "cuda", torch.bfloat16
ROUNDING_TOLERANCE = 3e-3  # one rounding to bfloat16 gives a relative error of 1.7e-3 in norm


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


def compute_relative_error(actual, expected):
    return float((actual.detach().double() - expected.detach()).norm() / expected.detach().norm())


def sample_normal(*shape):
    return torch.randn(shape, device=DEVICE).to(DTYPE)


def to_nchw_float64(nhwc_tensor):
    return nhwc_tensor.permute(0, 3, 1, 2).double()


def build_resnet(depth, shortcut="subsample"):
    model = CifarResNet(depth, 10, shortcut=shortcut).to(DEVICE, memory_format=torch.channels_last)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.5 * torch.rand_like(tensor) - 0.25
    return model


def run_step(compute_features, model, images, d_features):
    """Run a training pass and an evaluation pass. Return the gradients, buffers and features by name."""
    model.zero_grad()
    features = compute_features(model.train(), images)
    features.backward(d_features.to(features.dtype))
    results = {name: parameter.grad for name, parameter in model.named_parameters() if not name.startswith("linear")}
    results |= {name: buffer.double() for name, buffer in model.named_buffers()}
    results["training features"] = features.detach()
    results["evaluation features"] = compute_features(model.eval(), images).detach()
    return results


@pytest.mark.parametrize("batch_size", [1, 37])
@pytest.mark.parametrize(
    ("c_in", "c_out", "size", "stride"),
    [(3, 16, 32, 1), (16, 16, 32, 1), (16, 32, 32, 2), (32, 32, 16, 1), (32, 64, 16, 2), (64, 64, 8, 1)],
)
def test_convolution_kernels_are_exact_up_to_rounding(batch_size, c_in, c_out, size, stride):
    from longtail.engine.acceleration.kernels import batch_norm, convolution, shortcut

    def reduce_slots(sums, channels):
        return sums[: batch_norm.SLOTS.value * 2 * channels].view(-1, channels, 2).sum(0).T

    x, weight = sample_normal(batch_size, size, size, c_in), sample_normal(c_out, 3, 3, c_in)
    dy = sample_normal(batch_size, size // stride, size // stride, c_out)
    inputs = to_nchw_float64(x).requires_grad_(), to_nchw_float64(weight).requires_grad_()
    expected_y = F.conv2d(*inputs, stride=stride, padding=1)
    expected_dx, expected_d_weight = torch.autograd.grad(expected_y, inputs, to_nchw_float64(dy))
    forward_sums, backward_sums = batch_norm.allocate_sums(2, 64, x.device)

    y = to_nchw_float64(convolution.convolve(x, weight, stride, forward_sums))
    y_sum, y_squared_sum = reduce_slots(forward_sums, c_out)
    assert compute_relative_error(y, expected_y) < ROUNDING_TOLERANCE
    assert compute_relative_error(y_sum, y.sum((0, 2, 3))) < 1e-5
    assert compute_relative_error(y_squared_sum, y.square().sum((0, 2, 3))) < 1e-5

    norm = torch.nn.BatchNorm2d(c_out, device=DEVICE).eval()
    out = convolution.compute_inference_layer(x, weight, stride, norm, x, shortcut.NONE.value)
    assert compute_relative_error(to_nchw_float64(out), expected_y.relu()) < ROUNDING_TOLERANCE

    d_weights = convolution.compute_weight_gradients(torch.stack([x, x]), torch.stack([dy, -dy]))
    assert compute_relative_error(to_nchw_float64(d_weights[0]), expected_d_weight) < 1e-4
    assert compute_relative_error(to_nchw_float64(d_weights[1]), -expected_d_weight) < 1e-4

    if c_in > 3:  # the first layer has no input gradient
        moments, d_block = torch.ones(2, c_in, device=DEVICE), torch.zeros_like(dy)
        dz = convolution.compute_input_gradient(dy, weight, d_block, shortcut.NONE.value, x, x, moments, backward_sums)
        dz = to_nchw_float64(dz)
        dz_sum, dz_centered_y_sum = reduce_slots(backward_sums, c_in)
        assert compute_relative_error(dz, expected_dx * (to_nchw_float64(x) > 0)) < ROUNDING_TOLERANCE
        assert compute_relative_error(dz_sum, dz.sum((0, 2, 3))) < 1e-5
        assert compute_relative_error(dz_centered_y_sum, (dz * (to_nchw_float64(x) - 1)).sum((0, 2, 3))) < 1e-5


@pytest.mark.parametrize(("depth", "shortcut", "batch_size"), [(32, "subsample", 128), (14, "average", 37)])
def test_error_is_comparable_to_autocast(depth, shortcut, batch_size):
    model = build_resnet(depth, shortcut)
    images, d_features = sample_normal(batch_size, 32, 32, 3).permute(0, 3, 1, 2), sample_normal(batch_size, 64)
    expected = run_step(CifarResNet.features, copy.deepcopy(model).double(), images.double(), d_features)
    autocast = run_step(torch.autocast(DEVICE, DTYPE)(CifarResNet.features), copy.deepcopy(model), images, d_features)
    fused = run_step(compute_fused_features, model, images, d_features)

    fused_errors = {name: compute_relative_error(fused[name], value) for name, value in expected.items()}
    autocast_errors = {name: compute_relative_error(autocast[name], value) for name, value in expected.items()}
    # A gradient with 16 elements is a small sample of the rounding noise, so only the total error has a tight bound.
    for name in expected:
        assert fused_errors[name] < 4 * autocast_errors[name] + ROUNDING_TOLERANCE, name
    assert sum(fused_errors.values()) < 1.25 * sum(autocast_errors.values())


def test_replayed_graph_reads_new_images_and_weights():
    model = build_resnet(14)
    images, d_features = sample_normal(16, 32, 32, 3).permute(0, 3, 1, 2), sample_normal(16, 64)
    run_step(compute_fused_features, copy.deepcopy(model), images, d_features)  # compiles the kernels
    ungraphed_model = copy.deepcopy(model)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run_step(compute_fused_features, model, images, d_features)
    for _ in range(3):
        images.normal_()
        for resnet in (model, ungraphed_model):
            resnet.layer2[0].conv1.weight.data.neg_()
        graph.replay()
        for name, expected in run_step(compute_fused_features, ungraphed_model, images, d_features).items():
            assert compute_relative_error(replayed[name], expected) < 1e-6, name
