"""Produces the training and test batches of a split on the device.

The batches of an epoch depend only on the seed and the epoch number: not on the device, the previous epochs, the
number of processes, or whether the images are in memory. Producing them never synchronizes with the device.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np
import torch

from ..splits import Split
from ..transforms.base import upload
from ..views import Batch, View, plan_epoch
from .full_resolution import FullResolutionReader, find_leading_crop
from .streaming import ProcessGroup, stream_images

# Several batches are augmented together as one chunk. A GPU is fastest with few kernel launches, so a large chunk holds
# all of long-tailed CIFAR. On a CPU a chunk should fit in the cache, and when streaming it should not delay the step.
LARGE_CHUNK_BYTES = 40 * 2**20
SMALL_CHUNK_BYTES = 2 * 2**20


class Loader:
    """Iterates over the batches of one split. Images in memory are copied to `device` once, as uint8.

    If `split.preprocessing.crop` is set, random resized crops are taken from the original image files.
    """

    def __init__(self, split: Split, device: torch.device | str) -> None:
        self.device = torch.device(device)
        self.paths = split.paths
        self.preprocessing = split.preprocessing
        self.labels = split.labels
        self.size = split.images.shape[1], split.images.shape[2]
        self.images = (
            torch.from_numpy(np.require(split.images, requirements=["C", "W"])).to(self.device)
            if isinstance(split.images, np.ndarray)
            else split.images
        )
        is_on_accelerator = isinstance(self.images, torch.Tensor) and self.device.type != "cpu"
        self.chunk_bytes = LARGE_CHUNK_BYTES if is_on_accelerator else SMALL_CHUNK_BYTES

    def iter_training_batches(
        self,
        views: Sequence[View],
        *,
        seed: int,
        epoch: int,
        batch_size: int,
        sampling_weights: np.ndarray | None = None,
        processes: ProcessGroup | None = None,
    ) -> Iterator[tuple[Batch, ...]]:
        """Yield one batch per view for each step of `epoch`, which starts at 1. The last batch may be smaller.

        With per-class `sampling_weights`, the images are resampled instead of shuffled.
        """
        has_random_crop = any(find_leading_crop(view.augmentation) for view in views)
        if has_random_crop and self.preprocessing.crop and self.paths is not None:
            reader = FullResolutionReader(views, self.paths, self.size, self.preprocessing)
            plans = plan_epoch(seed, epoch, self.labels, self.size, reader.views, sampling_weights)
            chunks = self._split_epoch(batch_size, SMALL_CHUNK_BYTES)
            chunk_images = reader.fetch_views(plans, chunks, self.device, processes)
        else:
            plans = plan_epoch(seed, epoch, self.labels, self.size, views, sampling_weights)
            chunks = self._split_epoch(batch_size, self.chunk_bytes)
            requests = [[plan.get_image_indices(positions) for plan in plans] for positions in chunks]
            chunk_images = self._fetch_views(requests, processes)
        for positions, view_images in zip(chunks, chunk_images, strict=True):
            view_chunks = [plan.build_batch(positions, images) for plan, images in zip(plans, view_images, strict=True)]
            yield from zip(*(_split_chunk(chunk, batch_size) for chunk in view_chunks), strict=True)

    def iter_test_batches(self, batch_size: int, rank: int = 0, world_size: int = 1) -> Iterator[torch.Tensor]:
        """Yield the unaugmented images of the shard `np.array_split(range(N), world_size)[rank]`, in order."""
        local_indices = np.array_split(np.arange(len(self.labels)), world_size)[rank]
        requests = [local_indices[start : start + batch_size] for start in range(0, len(local_indices), batch_size)]
        if isinstance(self.images, torch.Tensor):
            return iter([self.images[indices[0] : indices[-1] + 1] for indices in requests])
        return self._fetch_images(requests)

    def _split_epoch(self, batch_size: int, chunk_bytes: int) -> list[np.ndarray]:
        """Split the positions of an epoch into chunks of complete batches, of about `chunk_bytes` each."""
        image_count = len(self.labels)
        batch_bytes = batch_size * math.prod(self.size) * 3
        chunk_size = batch_size * max(1, chunk_bytes // batch_bytes)
        return [np.arange(start, min(start + chunk_size, image_count)) for start in range(0, image_count, chunk_size)]

    def _fetch_views(
        self, requests: list[list[np.ndarray]], processes: ProcessGroup | None
    ) -> Iterator[list[torch.Tensor]]:
        """Yield one tensor per view for each request, which holds one array of image indices per view.

        Within a request, each file is decoded once for all views and processes.
        """
        if isinstance(self.images, torch.Tensor):
            yield from (list(self._fetch_images(request)) for request in requests)
            return
        unique_indices = [np.unique(np.concatenate(request)) for request in requests]
        rank, world_size = (processes.rank, processes.size) if processes else (0, 1)
        # `resize` repeats some indices, so that all shards have the same length.
        local_indices = [
            np.resize(indices, math.ceil(len(indices) / world_size) * world_size)[rank::world_size]
            for indices in unique_indices
        ]
        for request, indices, shard in zip(requests, unique_indices, self._fetch_images(local_indices), strict=True):
            images = processes.interleave(shard, len(indices)) if processes else shard
            view_rows = [np.searchsorted(indices, view_indices) for view_indices in request]
            yield [images.index_select(0, upload(rows, self.device)) for rows in view_rows]

    def _fetch_images(self, requests: Sequence[np.ndarray]) -> Iterator[torch.Tensor]:
        """Yield a copy of the images on the device for each index array in `requests`."""
        images = self.images
        if isinstance(images, torch.Tensor):
            return (images.index_select(0, upload(indices, self.device)) for indices in requests)
        return stream_images(images, requests, self.device)


def _split_chunk(chunk: Batch, batch_size: int) -> Iterator[Batch]:
    label_weights = repeat(None) if chunk.shares is None else chunk.shares.split(batch_size, dim=-1)
    return map(Batch, chunk.images.split(batch_size), chunk.labels.split(batch_size, dim=-1), label_weights)
