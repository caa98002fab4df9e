"""A run that is to be trained: its config, its directory, and the first epochs that it shares with other runs."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from ...storage.run_directory import RESULT_FILE
from ..config.experiment_id import count_prefix_epochs
from ..config.schema import Config
from .code_identity import compute_code_digest
from .provenance import Origin


@dataclass(frozen=True)
class Job:
    """Runs such as ERM and DRW train identically until a schedule starts. Those epochs are their shared prefix."""

    config: Config
    directory: Path
    prefix_directory: Path | None = None  # holds the checkpoints of the shared prefix
    shared_epochs: frozenset[int] = frozenset()  # the epochs after which this run saves a checkpoint there
    reuse: bool = False  # accept the stored run even if its code or data has changed
    label: str = ""  # the run's name in a grid

    @property
    def name(self) -> str:
        return self.label or str(Path(*self.directory.parts[-2:]))

    @property
    def is_finished(self) -> bool:
        return (self.directory / RESULT_FILE).exists()

    def get_prefix_path(self, epoch_count: int | str, origin: Origin | None) -> Path:
        """Return the shared checkpoint `<code>-<origin>-<epochs>`, or a glob for any origin if `origin` is None."""
        assert self.prefix_directory is not None
        origin_hash = hashlib.sha256(json.dumps(origin).encode()).hexdigest()[:10] if origin else "?" * 10
        return self.prefix_directory / f"{compute_code_digest(self.config)}-{origin_hash}-{epoch_count}.safetensors"

    def find_usable_prefixes(self, origin: Origin | None = None) -> dict[int, Path]:
        """Return the shared checkpoints that this run can resume from, keyed by their epoch count."""
        if self.prefix_directory is None or not self.prefix_directory.exists():
            return {}
        paths = self.prefix_directory.glob(self.get_prefix_path("*", origin).name)
        prefixes = {int(suffix): path for path in paths if (suffix := path.stem.rpartition("-")[2]).isdecimal()}
        return {count: path for count, path in prefixes.items() if count <= count_prefix_epochs(self.config)}
