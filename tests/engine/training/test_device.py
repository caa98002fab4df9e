"""Device selection with old GPUs and drivers, using a mocked `torch.cuda` and a mock nvidia-smi."""

import warnings

import pytest
import torch

from longtail.engine.training import device
from longtail.engine.training.device import resolve_device_name
from longtail.utils.errors import UserError

# The CUDA version and the architectures of PyTorch builds.
CUDA_13 = "13.0", ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
CUDA_12 = "12.6", ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90a"]
CUDA_12_WITH_PTX = "12.6", ["sm_80", "compute_80"]
NO_CUDA = None, []
MIN_DRIVER_VERSIONS = {"13.0": 580, "12.6": 525}


def clear_caches():
    device._find_gpu_with_nvidia_smi.cache_clear()
    device._log_once.cache_clear()


@pytest.fixture
def mock_machine(tmp_path, monkeypatch):
    def configure(build, gpu_name=None, capability=None, driver=None):
        cuda_version, architectures = build
        is_usable = bool(gpu_name and cuda_version and float(driver) >= MIN_DRIVER_VERSIONS[cuda_version])

        def is_available():
            if gpu_name and cuda_version and not is_usable:
                warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
            return is_usable

        if gpu_name:
            (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\necho "{gpu_name}, {driver}.05"\n')
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda_version)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: gpu_name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)

    clear_caches()
    yield configure
    clear_caches()


@pytest.mark.parametrize(
    ("machine", "description"),
    [
        ((CUDA_13, "Tesla V100", (7, 0), "580.65"), "Tesla V100 (compute capability 7.0)"),
        ((CUDA_12, "RTX 5090", (12, 0), "580.65"), "RTX 5090 (compute capability 12.0)"),
        ((CUDA_13, "A100", (8, 0), "470.82"), "(CUDA version: 13.0) cannot use the GPU A100 (driver 470.82.05)"),
        ((NO_CUDA, "RTX 3060", (8, 6), "581.15"), "(CUDA version: None) cannot use the GPU RTX 3060"),
    ],
)
def test_unusable_gpu_is_an_error_for_cuda_and_one_message_for_auto(
    mock_machine, capsys, recwarn, machine, description
):
    mock_machine(*machine)
    with pytest.raises(UserError) as exception_info:
        resolve_device_name("cuda:0")
    assert description in str(exception_info.value)
    assert not recwarn
    assert [resolve_device_name(name) for name in ("auto", "auto", "cpu")] == ["cpu"] * 3
    assert capsys.readouterr().err == f"Using the CPU. {exception_info.value}\n"


@pytest.mark.parametrize(
    ("machine", "expected_device"),
    [
        ((CUDA_13, "RTX 4090", (8, 9), "580.65"), "cuda"),
        ((CUDA_12, "GTX 1080", (6, 1), "535.10"), "cuda"),
        ((CUDA_12_WITH_PTX, "RTX 5090", (12, 0), "580.65"), "cuda"),
        ((CUDA_13,), "cpu"),
        ((NO_CUDA,), "cpu"),
    ],
)
def test_usable_or_absent_gpu_logs_nothing(mock_machine, capsys, machine, expected_device):
    mock_machine(*machine)
    assert resolve_device_name("auto") == expected_device
    assert resolve_device_name("cuda:3") == "cuda:3"
    assert capsys.readouterr().err == ""


def test_hidden_gpu_logs_nothing(mock_machine, monkeypatch, capsys):
    mock_machine(NO_CUDA, "RTX 3060", (8, 6), "581.15")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resolve_device_name("auto") == "cpu"
    assert capsys.readouterr().err == ""
