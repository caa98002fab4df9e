"""The checkpoint: one safetensors file with the training state and the metrics of every epoch so far."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ...storage.checkpoint_header import RECOVERY_HINT, encode_header, read_header
from ...storage.run_directory import convert_read_errors
from ...utils.files import write_atomically
from .provenance import Origin


class EpochRecord(NamedTuple):
    row: dict[str, Any]  # the epoch's row in metrics.csv
    test_per_class: np.ndarray
    train_per_class: np.ndarray
    seconds: float


@dataclass(frozen=True)
class Checkpoint:
    state: Mapping[str, Tensor]
    history: list[EpochRecord]
    origin: Origin
    config: dict[str, Any] | None = None  # of the run that saved it

    def save(self, path: Path) -> None:
        per_class = np.array([(epoch.test_per_class, epoch.train_per_class) for epoch in self.history], np.float32)
        metadata = encode_header(
            config=self.config,
            origin=self.origin,
            rows=[epoch.row for epoch in self.history],
            seconds=[epoch.seconds for epoch in self.history],
        )
        save_tensors(path, {**self.state, "per_class": torch.from_numpy(per_class)}, metadata)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        header = read_header(path)
        with convert_read_errors(path, RECOVERY_HINT):
            state = safetensors.torch.load(path.read_bytes())
            epochs = zip(header["rows"], state.pop("per_class").numpy(), header["seconds"], strict=True)
            history = [EpochRecord(row, test, train, seconds) for row, (test, train), seconds in epochs]
        return cls(state, history, header["origin"], header["config"])


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    # Copy each tensor, since safetensors rejects tensors that share memory.
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    write_atomically(path, safetensors.torch.save(copies, metadata))
