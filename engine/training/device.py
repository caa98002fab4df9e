"""Selects the device and the precision, and configures the process for them."""

import functools
import os
import platform
import re
import subprocess
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from ...utils import console
from ...utils.errors import UserError
from ...utils.system import configure_allocator
from ..config.schema import RuntimeConfig

T = TypeVar("T")

# A generator that yields None wherever it would wait for the GPU, and finally returns a T. This lets one thread
# interleave several runs on one GPU. Call it with `result = yield from coroutine`.
Coroutine = Generator[None, None, T]

NVIDIA_SMI_TIMEOUT_SECONDS = 10


class DeviceContext(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # of the backbone's computations

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def choose_device(runtime: RuntimeConfig) -> DeviceContext:
    """Resolve `runtime.device` and `runtime.precision` without side effects. `auto` prefers a GPU and bfloat16."""
    device_name = resolve_device_name(runtime.device)
    if device_name == "cpu":
        device = torch.device("cpu")
        capabilities = torch.cpu.get_capabilities()
        has_native_bfloat16 = capabilities.get("avx512_bf16") or capabilities.get("amx_tile")
    else:
        device = _get_cuda_device(device_name)
        has_native_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    if runtime.precision == "auto":
        return DeviceContext(device, torch.bfloat16 if has_native_bfloat16 else torch.float32)
    return DeviceContext(device, getattr(torch, runtime.precision))


def configure_process(runtime: RuntimeConfig) -> DeviceContext:
    """Choose the device and apply the process-wide settings for it. Library code such as `load_run` must not."""
    device_context = choose_device(runtime)
    if device_context.device.type == "cpu":
        configure_allocator(for_training=True)
    else:
        torch.cuda.set_device(device_context.device)
        if runtime.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = not runtime.deterministic
        torch.backends.cudnn.allow_tf32 = False  # runtime.precision=float32 means full float32
    if runtime.deterministic != torch.are_deterministic_algorithms_enabled():  # the setter imports the compiler
        torch.use_deterministic_algorithms(runtime.deterministic)
    return device_context


def copy_to_host(*tensors: torch.Tensor) -> Coroutine[list[torch.Tensor]]:
    """Copy `tensors` to the CPU. Yield until the copies are complete, so that other runs can continue."""
    copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
    if tensors[0].is_cuda:
        copy_event = torch.cuda.current_stream().record_event()
        while not copy_event.query():
            yield
    return copies


def get_hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    match = re.search(r"^model name\s*:(.*)", cpuinfo, re.MULTILINE)
    cpu_name = match[1].strip() if match else platform.processor() or platform.machine()
    thread_count = torch.get_num_threads()
    return f"{cpu_name}, {thread_count} {'threads' if thread_count > 1 else 'thread'}"


def resolve_device_name(name: str) -> str:
    """Resolve the value `name` of `runtime.device` to "cpu", "cuda" or "cuda:INDEX".

    If an NVIDIA GPU is present but PyTorch cannot use it, `auto` logs that and selects the CPU, and `cuda` is rejected.
    """
    if name == "cpu":
        return name
    with warnings.catch_warnings():  # the message below replaces PyTorch's multi-line warnings
        warnings.filterwarnings("ignore", "(?s).*(CUDA initialization|capability|Please install PyTorch)")
        is_available = torch.cuda.is_available()
        unusable_gpu = _find_unsupported_gpu(name) if is_available else _find_gpu_with_nvidia_smi()
    if unusable_gpu is None:
        if name == "auto":
            return "cuda" if is_available else "cpu"
        return name

    message = (
        f"PyTorch {torch.__version__} (CUDA version: {torch.version.cuda}) cannot use the GPU {unusable_gpu}. "
        "Install a build that supports this GPU and its driver: https://pytorch.org/get-started/locally/"
    )
    if name != "auto":
        raise UserError(message)
    _log_once(f"Using the CPU. {message}")
    return "cpu"


def _get_cuda_device(name: str) -> torch.device:
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index = _parse_gpu_index(name) if gpu_count else 0
    if index >= gpu_count:
        raise UserError(f"runtime.device is {name}, but PyTorch finds {gpu_count} GPUs. Set runtime.device=auto.")
    return torch.device("cuda", index)


def _parse_gpu_index(name: str) -> int:
    return int(name.partition(":")[2] or torch.cuda.current_device())


def _find_unsupported_gpu(name: str) -> str | None:
    """Describe the GPU `name` if this build of PyTorch has no kernels for its compute capability."""
    index = _parse_gpu_index(name)
    architectures = torch.cuda.get_arch_list()
    if index >= torch.cuda.device_count() or torch.version.hip or not architectures:
        return None
    major, minor = torch.cuda.get_device_capability(index)
    for architecture in architectures:
        # Machine code (`sm_80`) runs on later GPUs of the same major version, and PTX (`compute_80`) on all later GPUs.
        code_type, version = architecture.split("_")[:2]
        built_major, built_minor = divmod(int(version.rstrip("af")), 10)
        if (built_major, built_minor) <= (major, minor) and (code_type == "compute" or built_major == major):
            return None
    return f"{torch.cuda.get_device_name(index)} (compute capability {major}.{minor})"


@functools.cache
def _find_gpu_with_nvidia_smi() -> str | None:
    """Describe the first GPU that the driver lists, unless the user has hidden all. This works without CUDA."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=NVIDIA_SMI_TIMEOUT_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.match(r"(.+?), (\d+\.[\d.]+)", output)
    return f"{match[1]} (driver {match[2]})" if match else None


@functools.cache
def _log_once(message: str) -> None:
    console.log(message)
