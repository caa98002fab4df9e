"""The fused kernels in Triton's interpreter, in float32 on the CPU, against the eager model in float64."""

import copy
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from longtail.engine.acceleration.kernels import MAX_BATCH_SIZE, compute_fused_features, supports_model
from longtail.models.resnet import CifarResNet

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="requires Triton")


def assert_close(actual, expected, name):
    relative_error = (actual - expected).double().norm() / expected.double().norm()
    assert relative_error < 1e-4, f"{name}: relative error {relative_error:.1e}"


def compare_with_eager(depth, shortcut, batch_size, image_size):
    torch.manual_seed(0)
    model = CifarResNet(depth, 10, shortcut=shortcut).to(memory_format=torch.channels_last)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.5 * torch.rand_like(tensor) - 0.25
    eager_model = copy.deepcopy(model).double()
    images = torch.randn(batch_size, image_size, image_size, 3).permute(0, 3, 1, 2)
    d_features = torch.randn(batch_size, 64)

    parameters = {name: parameter for name, parameter in model.named_parameters() if not name.startswith("linear")}
    gradient_addresses = {}
    for name, parameter in parameters.items():
        parameter.register_hook(lambda gradient, name=name: gradient_addresses.update({name: gradient.data_ptr()}))
    features, expected_features = compute_fused_features(model, images), eager_model.features(images.double())
    features.backward(d_features)
    expected_features.backward(d_features.double())
    assert_close(features, expected_features, "training features")
    for name, parameter in parameters.items():
        assert_close(parameter.grad, eager_model.get_parameter(name).grad, f"gradient of {name}")
        assert parameter.grad.data_ptr() == gradient_addresses[name], f"the gradient of {name} was copied"
    for name, buffer in model.named_buffers():
        assert_close(buffer, eager_model.get_buffer(name), name)

    expected_features = eager_model.eval().features(images.double())
    assert_close(compute_fused_features(model.eval(), images), expected_features, "evaluation features")


@pytest.mark.slow
def test_features_gradients_and_statistics_match_eager_model():
    from run_helpers import ENVIRONMENT  # the subprocess imports this file, and does not need TensorBoard

    pytest.importorskip("triton", minversion="3.8")  # 3.6 compiles the kernels, but cannot interpret them on NumPy 2.4
    # Triton reads TRITON_INTERPRET on import, so the comparison needs a separate process.
    environment = ENVIRONMENT | {"TRITON_INTERPRET": "1"}
    process = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_only_cifar_resnets_of_width_one_on_32x32_images_are_supported():
    class SubclassedResNet(CifarResNet):
        pass

    assert supports_model(CifarResNet(8, 10), (32, 32))
    assert not supports_model(CifarResNet(8, 10), (32, 28))
    assert not supports_model(CifarResNet(8, 10, width=2), (32, 32))
    assert not supports_model(SubclassedResNet(8, 10), (32, 32))


def test_batch_that_overflows_32_bit_indices_is_rejected():
    with pytest.raises(ValueError, match="at most 65536, got 65537"):
        compute_fused_features(CifarResNet(8, 10), torch.empty(MAX_BATCH_SIZE + 1, 3, 32, 32, device="meta"))


if __name__ == "__main__":
    from longtail.engine.acceleration.kernels.tiles import TILES

    # The interpreter has a high cost per program, even for an idle one.
    TILES.update({key: tile._replace(splits=min(tile.splits, 2)) for key, tile in TILES.items()})
    compare_with_eager(14, "subsample", batch_size=3, image_size=8)
    compare_with_eager(8, "average", batch_size=5, image_size=8)
