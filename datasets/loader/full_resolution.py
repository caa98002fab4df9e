"""The ImageNet training pipeline: random resized crops are taken from the original image files during decoding."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ..augment import Flip
from ..images.decoding import PreprocessingConfig
from ..images.image_files import CROP_DTYPE, ImageCrops
from ..transforms.base import Augmentation, Size, Transform, upload
from ..transforms.geometric import RandomResizedCrop
from ..views import MixedViewPlan, View, ViewPlan
from .streaming import ProcessGroup, stream_images


class DecodeTimeCrop(Transform):
    """A placeholder for a `RandomResizedCrop` that the decoding workers apply. Its draws have the dtype `CROP_DTYPE`.

    It also replaces a `Flip` that directly follows the crop, since flipping is much faster in the workers.
    """

    def __init__(self, crop: RandomResizedCrop, flip: Flip | None) -> None:
        self.crop = crop
        self.flip = flip

    def draw(self, rng: np.random.Generator, count: int, size: Size) -> np.ndarray:
        crops = np.zeros(count, CROP_DTYPE)
        crops["seed"] = rng.integers(2**63, size=count)
        crops["min_area"], crops["max_area"] = self.crop.area
        if self.flip:
            crops["flip"] = self.flip.draw(rng, count, self.output_size(size))
        return crops

    def apply(self, images: torch.Tensor, draws: np.ndarray) -> torch.Tensor:
        return images  # already cropped

    def output_size(self, size: Size) -> Size:
        return self.crop.output_size(size)


class FullResolutionReader:
    """Reads the images of all views from their files. A view without a random resized crop gets the central crop."""

    def __init__(
        self, views: Sequence[View], paths: np.ndarray, size: Size, preprocessing: PreprocessingConfig
    ) -> None:
        self.paths = paths
        self.preprocessing = preprocessing
        self.leading_crops = [find_leading_crop(view.augmentation) for view in views]
        self.view_sizes = [crop.output_size(size) if crop else size for crop in self.leading_crops]
        # The epoch must be planned with these views instead of the original ones.
        self.views = [view._replace(augmentation=_replace_leading_crop(view.augmentation)) for view in views]

    def fetch_views(
        self,
        plans: Sequence[ViewPlan | MixedViewPlan],
        chunks: Sequence[np.ndarray],
        device: torch.device,
        processes: ProcessGroup | None,
    ) -> Iterator[list[torch.Tensor]]:
        """Yield the cropped images of each view, for each chunk of positions. Views of equal size share a stream."""
        streams = {}
        for size in dict.fromkeys(self.view_sizes):
            view_indices = [index for index, view_size in enumerate(self.view_sizes) if view_size == size]
            requests = [
                [_get_crops(plans[index], chunk, is_random=bool(self.leading_crops[index])) for index in view_indices]
                for chunk in chunks
            ]
            streams[size] = self._stream_crops(requests, size, device, processes)
        for results in zip(*streams.values(), strict=True):
            images_by_size = {size: iter(images) for size, images in zip(streams, results, strict=True)}
            yield [next(images_by_size[size]) for size in self.view_sizes]

    def _stream_crops(
        self, requests: list[list[np.ndarray]], size: Size, device: torch.device, processes: ProcessGroup | None
    ) -> Iterator[Sequence[torch.Tensor]]:
        """Yield one tensor per view for each request, which holds one array of crops per view."""
        rank, world_size = (processes.rank, processes.size) if processes else (0, 1)
        # To decode each file once, its crops are made adjacent, and each process takes a contiguous shard.
        orders, local_crops = [], []
        for request in requests:
            crops = np.concatenate(request)
            order = _argsort_by_first_occurrence(crops["image_index"])
            # `resize` repeats some crops, so that all shards have the same length.
            shards = np.resize(order, (world_size, math.ceil(len(order) / world_size)))
            orders.append(order)
            local_crops.append(crops[shards[rank]])
        all_crops = np.concatenate(local_crops)
        files = ImageCrops(self.paths[all_crops["image_index"]], all_crops, size, self.preprocessing)
        boundaries = np.cumsum([len(crops) for crops in local_crops[:-1]], dtype=int)
        local_shards = stream_images(files, np.split(np.arange(len(files)), boundaries), device)

        for request, order, shard in zip(requests, orders, local_shards, strict=True):
            images = processes.interleave(shard, len(shard) * world_size) if processes else shard
            # Restore the requested order.
            source_ranks, shard_rows = np.divmod(np.argsort(order), len(shard))
            rows = shard_rows * world_size + source_ranks
            if not np.array_equal(rows, np.arange(len(images))):
                images = images.index_select(0, upload(rows, device))
            yield images.split([len(crops) for crops in request])


def find_leading_crop(augmentation: Augmentation) -> RandomResizedCrop | None:
    """Return the first transform of `augmentation` if it is a `RandomResizedCrop`, and None otherwise."""
    first = next(iter(augmentation.transforms), None)
    return first if isinstance(first, RandomResizedCrop) else None


def _replace_leading_crop(augmentation: Augmentation) -> Augmentation:
    crop = find_leading_crop(augmentation)
    if crop is None:
        return augmentation
    remaining = augmentation.transforms[1:]
    if remaining and type(remaining[0]) is Flip:
        return Augmentation(DecodeTimeCrop(crop, remaining[0]), *remaining[1:])
    return Augmentation(DecodeTimeCrop(crop, None), *remaining)


def _get_crops(plan: ViewPlan | MixedViewPlan, positions: np.ndarray, is_random: bool) -> np.ndarray:
    image_indices = plan.get_image_indices(positions)
    crops = plan.get_draws(positions)[0] if is_random else np.zeros(len(image_indices), CROP_DTYPE)
    crops["image_index"] = image_indices
    return crops


def _argsort_by_first_occurrence(values: np.ndarray) -> np.ndarray:
    """Return the order that moves duplicates directly behind their first occurrence, and keeps the rest in order."""
    _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.argsort(first_indices[inverse], kind="stable")
