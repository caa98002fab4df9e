"""The global random generators of PyTorch, NumPy and Python. Dropout and user-defined methods draw from them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

CPU = torch.device("cpu")


class RandomState(NamedTuple):
    on_gpu: torch.Tensor | None
    on_host: tuple[bytes, Any, Any]  # PyTorch, NumPy and Python. It holds no array, so `==` compares it.


def derive_seed(*components: int) -> int:
    """Hash `components` into a seed. Different components give independent seeds, except for trailing zeros."""
    return int(np.random.SeedSequence(components).generate_state(1)[0])


def get_default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def seed_all(seed: int, device: torch.device = CPU) -> None:
    for generator in {torch.default_generator, get_default_generator(device)}:
        generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def get_state(device: torch.device = CPU) -> RandomState:
    torch_state = torch.get_rng_state().numpy().tobytes()
    algorithm, keys, *other_fields = np.random.get_state()
    numpy_state = (algorithm, np.asarray(keys).tobytes(), *other_fields)
    gpu_state = get_default_generator(device).get_state() if device.type == "cuda" else None
    return RandomState(gpu_state, (torch_state, numpy_state, random.getstate()))


def set_state(state: RandomState, device: torch.device = CPU) -> None:
    torch_state, numpy_state, python_state = state.on_host
    torch.set_rng_state(torch.frombuffer(bytearray(torch_state), dtype=torch.uint8))
    algorithm, keys, position, has_gaussian, cached_gaussian = numpy_state
    np.random.set_state((algorithm, np.frombuffer(keys, np.uint32), position, has_gaussian, cached_gaussian))
    random.setstate(python_state)
    if state.on_gpu is not None:
        get_default_generator(device).set_state(state.on_gpu)


@contextmanager
def fork_rng(device: torch.device = CPU) -> Iterator[None]:
    """Restore the generators when the block ends. Unlike `torch.random.fork_rng`, this includes NumPy and Python."""
    state = get_state(device)
    try:
        yield
    finally:
        set_state(state, device)
