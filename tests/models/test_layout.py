import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from longtail.models import CifarResNet
from longtail.models.layout import convert_to_channels_last

# This runs in a subprocess, because the bug can crash the process and oneDNN reads ONEDNN_MAX_CPU_ISA only once.
SCRIPT = """
import copy, torch
from torch import nn
from longtail.models.layout import convert_to_channels_last

torch.manual_seed(0)
for channels, stride, groups in [(3, 2, 1), (1, 2, 1), (7, 3, 1), (12, 2, 1), (8, 2, 2)]:
    reference = nn.Sequential(nn.Conv2d(channels, 48, 1, stride, groups=groups), nn.Conv2d(48, 8, 3))
    converted = convert_to_channels_last(copy.deepcopy(reference))
    images = torch.randn(16, 32, 32, channels).permute(0, 3, 1, 2)
    converted(images).square().mean().backward()
    reference.double()(images.double()).square().mean().backward()
    for actual, expected in zip(converted.parameters(), reference.parameters()):
        torch.testing.assert_close(actual.grad, expected.grad.float(), rtol=1e-3, atol=1e-5)
"""


@pytest.mark.slow
def test_strided_1x1_stem_has_correct_gradients_with_avx2():
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[2], env=environment, capture_output=True, timeout=120
    )
    assert process.returncode == 0, process.stderr.decode()


def test_cifar_resnet_is_channels_last_without_hooks():
    layers = [layer for layer in convert_to_channels_last(CifarResNet(8, 10)).modules() if isinstance(layer, nn.Conv2d)]
    assert len(layers) == 7
    assert all(layer.weight.is_contiguous(memory_format=torch.channels_last) for layer in layers)
    assert not any(layer._forward_pre_hooks for layer in layers)


@pytest.mark.parametrize("size", [(1, 1), (1, 4), (2, 2)])
@pytest.mark.slow
def test_strided_convolution_of_single_pixel_has_correct_gradient(size):
    torch.manual_seed(0)
    layer = nn.Conv2d(256, 512, 3, stride=2, padding=1, bias=False).bfloat16()
    reference, images = copy.deepcopy(layer).double(), torch.randn(16, 256, *size).bfloat16()
    reference(images.double()).sum().backward()
    convert_to_channels_last(nn.Sequential(layer))
    torch.full((2_000_000,), 1e16)  # Fill freed memory with large values, to expose an uninitialized gradient.
    layer(images.contiguous(memory_format=torch.channels_last)).sum().backward()
    torch.testing.assert_close(layer.weight.grad.double(), reference.weight.grad, rtol=0.02, atol=0.1)
