"""The features of a frozen backbone, computed once and cached on disk. Any cache file may be deleted at any time."""

import functools
import hashlib
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import safetensors
import safetensors.numpy
import torch
from torch import Tensor

from ...datasets.images.image_files import ImageFiles
from ...datasets.loader.loader import Loader
from ...datasets.sampling import sample_epoch_indices
from ...datasets.splits import Split
from ...datasets.transforms.base import upload
from ...datasets.views import Batch, View
from ...models.tuning import is_adapter
from ...utils import console
from ...utils.errors import UserError, iter_with_user_errors
from ...utils.files import expand_user, write_atomically
from .network import Network, get_inference_batch_size

IMAGES_PER_FILE = 2048  # bounds the work that an interrupted run loses
MAX_CACHE_BYTES = 4 * 2**30
MAX_UNUSED_DAYS = 30
_SECONDS_PER_DAY = 24 * 60 * 60
_CACHE_FILE_PATTERN = "[0-9a-f]" * 64 + ".safetensors"  # files with other names are never deleted


class BatchLoader(Protocol):
    """The part of `Loader` that a trainer uses."""

    labels: np.ndarray
    size: tuple[int, int]

    def iter_training_batches(
        self,
        views: Sequence[View],
        *,
        seed: int,
        epoch: int,
        batch_size: int,
        sampling_weights: np.ndarray | None = None,
        processes: Any = None,
    ) -> Iterator[tuple[Batch, ...]]: ...

    def iter_test_batches(self, batch_size: int, rank: int = 0, world_size: int = 1, /) -> Iterator[Tensor]: ...


class FeatureLoader:
    """A `BatchLoader` that yields features (N, D) instead of images, in the order in which `Loader` yields those."""

    def __init__(self, features: Tensor, labels: np.ndarray, size: tuple[int, int]) -> None:
        self.features = features
        self.labels = labels
        self.size = size

    def iter_training_batches(
        self,
        views: Sequence[View],
        *,
        seed: int,
        epoch: int,
        batch_size: int,
        sampling_weights: np.ndarray | None = None,
        processes: object = None,
    ) -> Iterator[tuple[Batch, ...]]:
        order = sample_epoch_indices(np.random.default_rng([seed, epoch]), self.labels, sampling_weights)
        indices = upload(order, self.features.device)
        labels = upload(self.labels[order], self.features.device)
        for batch_indices, batch_labels in zip(indices.split(batch_size), labels.split(batch_size), strict=True):
            yield (Batch(self.features.index_select(0, batch_indices), batch_labels),)

    def iter_test_batches(self, batch_size: int, rank: int = 0, world_size: int = 1) -> Iterator[Tensor]:
        shard = self.features.tensor_split(world_size)[rank]
        return (batch for batch in shard.split(batch_size) if len(batch))


class FeatureCache:
    """Provides the features (N, D) of a split's images without augmentation.

    `model_id` identifies the model's options and code. The weights, the normalization, the hardware and the images are
    added to the cache key here.
    """

    def __init__(self, network: Network, model_id: str) -> None:
        self.network = network
        self.device = network.scale.device
        self._network_digest = _hash_network(network, model_id)
        self._has_logged = False

    def get_features(self, split: Split) -> Tensor:
        """Load the features of `split` onto the network's device, computing those that are not cached."""
        directory = get_cache_directory("features")
        arrays = []
        for start in range(0, len(split), IMAGES_PER_FILE):
            chunk = split.take(np.arange(start, min(start + IMAGES_PER_FILE, len(split))))
            key = hashlib.sha256(self._network_digest + _hash_images(chunk.images)).hexdigest()
            arrays.append(load_or_compute_array(directory, key, functools.partial(self._compute_features, chunk)))
        return torch.from_numpy(np.concatenate(arrays)).to(self.device)

    @torch.no_grad()
    def _compute_features(self, split: Split) -> np.ndarray:
        if not self._has_logged:
            console.log(
                f"Computing the frozen backbone's features and caching them in {get_cache_directory('features')}"
            )
            self._has_logged = True
        self.network.eval()
        loader = Loader(split, self.device)
        batches = loader.iter_test_batches(get_inference_batch_size(self.network.model, self.device, loader.size))
        features = torch.cat([self.network.features(images) for images in iter_with_user_errors(batches)])
        if not features.isfinite().all():
            raise UserError("The frozen backbone's features are not finite. Check its weights, data.mean and data.std.")
        return features.cpu().numpy()


def compute_class_means(features: Tensor, labels: np.ndarray, num_classes: int) -> Tensor:
    """Compute the L2-normalized mean feature (C, D) of each class. It is zero for a class without images."""
    # On the CPU, because `index_add_` is nondeterministic on a GPU.
    sums = torch.zeros(num_classes, features.shape[1]).index_add_(0, torch.tensor(labels), features.cpu())
    return torch.nn.functional.normalize(sums, dim=1)


def _hash_network(network: Network, model_id: str) -> bytes:
    """Hash everything except the images that determines the features."""
    device = network.scale.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    packages = {"torch"} | {type(module).__module__.partition(".")[0] for module in network.modules()}
    versions = [getattr(sys.modules.get(package), "__version__", None) for package in sorted(packages)]
    numerics = network.dtype, type(network.body).__name__  # a compiled backbone rounds differently
    normalization = network.scale.tolist(), network.shift.tolist()
    hasher = hashlib.sha256(repr((model_id, hardware, versions, numerics, normalization)).encode())

    weights = {
        name: tensor
        for name, tensor in network.model.state_dict().items()
        if isinstance(tensor, Tensor) and not name.startswith("linear.")
    }
    # New adapters have zero up-projections, so they do not affect the features.
    has_trained_adapters = any(tensor.any() for name, tensor in weights.items() if is_adapter(name) and ".up." in name)
    for name, tensor in weights.items():
        if has_trained_adapters or not is_adapter(name):
            hasher.update(f"{name}{tuple(tensor.shape)}".encode())
            hasher.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.digest()


def _hash_images(images: np.ndarray | ImageFiles) -> bytes:
    hasher = hashlib.sha256(repr(images.shape).encode())
    if isinstance(images, ImageFiles):
        # The fingerprint may not cover every byte of a file. The modification times reveal any other change.
        modification_times = [Path(path).stat().st_mtime_ns for path in images.paths]
        hasher.update(images.fingerprint + repr(modification_times).encode())
    else:
        hasher.update(images.data)
    return hasher.digest()


def get_cache_directory(name: str) -> Path:
    default_root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "longtail")
    return expand_user(os.environ.get("LONGTAIL_CACHE") or default_root) / name


def load_or_compute_array(directory: Path, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Load the array cached under `key`, a hexadecimal SHA-256. If it is missing or corrupt, compute and cache it."""
    path = directory / f"{key}.safetensors"
    if (array := _read_array(path)) is not None:
        return array
    with _try_lock(directory / f".lock{key[0]}"):
        if (array := _read_array(path)) is not None:  # another process computed it while this one waited
            return array
        array = compute()
        try:
            _prune_cache(directory, array.nbytes)
            write_atomically(path, safetensors.numpy.save({"array": array}, {"crc32": _compute_checksum(array)}))
        except OSError as error:
            console.log(f"Cannot write to {directory}: {error.strerror}. Set LONGTAIL_CACHE to another directory.")
        return array


def _read_array(path: Path) -> np.ndarray | None:
    with suppress(safetensors.SafetensorError, OSError, KeyError, TypeError), safetensors.safe_open(path, "np") as file:
        array = file.get_tensor("array")
        if file.metadata()["crc32"] == _compute_checksum(array):
            with suppress(OSError):
                os.utime(path)  # the modification time records the last use
            return array
    return None


def _compute_checksum(array: np.ndarray) -> str:
    return str(zlib.crc32(array.data))


@contextmanager
def _try_lock(lock_path: Path) -> Iterator[None]:
    """Hold a file lock if possible. It only avoids duplicate work, since files are replaced atomically."""
    import filelock

    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            lock_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(lock_path))
        yield


def _prune_cache(directory: Path, reserved_bytes: int) -> None:
    """Delete stale partial files, expired files, and the least recently used files beyond `MAX_CACHE_BYTES`."""
    max_days_by_pattern = {f".{_CACHE_FILE_PATTERN}.*.partial": 1, _CACHE_FILE_PATTERN: MAX_UNUSED_DAYS}
    entries = []
    for pattern, max_days in max_days_by_pattern.items():
        for path in directory.glob(pattern):
            with suppress(FileNotFoundError):  # another process may be pruning too
                stat = path.stat()
                entries.append((stat.st_mtime, stat.st_size, max_days, path))

    total_bytes = reserved_bytes
    for last_used, size, max_days, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > MAX_CACHE_BYTES or time.time() - last_used > max_days * _SECONDS_PER_DAY:
            path.unlink(missing_ok=True)
