"""Lazy arrays of images on disk, and inexpensive integrity checks of their files."""

import hashlib
import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from io import FileIO
from typing import NamedTuple

import numpy as np

from ...utils.errors import InputError
from .crops import sample_crop_box
from .decoding import (
    FIT_MODES,
    IMAGE_SUFFIXES,
    DecodedImage,
    PreprocessingConfig,
    classify_alpha_band,
    load_image,
    read_image,
)
from .read_errors import ReadErrorCollector, UnreadableImagesError

# A dataset that exceeds either limit stays on disk. The first bounds memory, the second the start-up time.
MAX_DECODED_BYTES = 2 * 2**30
MAX_DECODED_IMAGES = 120_000
MAX_IMAGE_SIZE = 4096
CHECK_TIMEOUT_SECONDS = 10.0
HEAD_TAIL_BYTES = 1024  # the number of bytes read from each end of a file
THREAD_COUNT = min(8, os.cpu_count() or 1)
ALPHA_SAMPLE_SIZE = 32  # files per suffix
MIN_DATA_BAND_FRACTION = 0.25  # of the sampled files whose alpha band is not constant

# One crop of one image. An image's size is unknown until its file is opened, so the host draws a seed from which the
# worker derives the box. With max_area = 0, the image is preprocessed as for evaluation.
CROP_DTYPE = np.dtype(
    [("image_index", np.int64), ("seed", np.int64), ("min_area", float), ("max_area", float), ("flip", bool)]
)


class _FileScan(NamedTuple):
    digest: bytes
    has_valid_trailer: np.ndarray  # one bool per file


class ImageFiles:
    """A lazy uint8 array of shape (N, size, size, 3). `images[i]` decodes one file."""

    def __init__(
        self,
        paths: Sequence[str] | np.ndarray,
        size: int,
        preprocessing: PreprocessingConfig = PreprocessingConfig(),  # noqa: B008
    ) -> None:
        if not isinstance(size, int) or not 1 <= size <= MAX_IMAGE_SIZE:
            raise InputError(f"Image files require a size of 1 to {MAX_IMAGE_SIZE} pixels, got size={size}.")
        if preprocessing.fit not in FIT_MODES:
            raise InputError(f"Unknown fit {preprocessing.fit!r}; choose from {', '.join(FIT_MODES)}.")
        self.paths = np.array(paths, dtype=object)
        self.size = size
        self.preprocessing = preprocessing

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        return read_image(self.paths[index], self.size, self.preprocessing)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self), self.size, self.size, 3

    @property
    def fingerprint(self) -> bytes:
        """A digest of each file's length, head and tail, which unlike names and timestamps survive a copy."""
        return self._file_scan.digest + self.preprocessing.fingerprint

    def take(self, indices: np.ndarray | slice) -> "ImageFiles":
        return ImageFiles(self.paths[indices], self.size, self.preprocessing)

    def decode(self) -> np.ndarray:
        """Decode all files into one array."""
        images = np.empty(self.shape, dtype=np.uint8)

        def decode_file(index: int) -> None:
            images[index] = self[index]

        run_in_threads(decode_file, len(self))
        return images

    def check(self, timeout_fraction: float = 1.0, is_suspect: np.ndarray | None = None) -> None:
        """Search for a missing or corrupt file on a best-effort basis. If there is one, raise an error that lists all.

        The head and tail of every file are read. Files are then decoded, starting with those that have no valid
        trailer, for `timeout_fraction` of `CHECK_TIMEOUT_SECONDS`. A caller that has already scanned the files can
        pass the mask `is_suspect`, to decode only those.
        """
        try:
            self._decode_sample(timeout_fraction, is_suspect)
        except UnreadableImagesError as error:
            raise find_all_unreadable(self.paths, error) from None

    def _decode_sample(self, timeout_fraction: float, is_suspect: np.ndarray | None) -> None:
        order = np.random.default_rng(0).permutation(len(self))
        if is_suspect is None:
            order = order[np.argsort(self._file_scan.has_valid_trailer[order], kind="stable")]
        else:
            order = order[is_suspect[order]]
        deadline = time.monotonic() + CHECK_TIMEOUT_SECONDS * timeout_fraction

        def decode_file(position: int) -> None:
            if position < THREAD_COUNT or time.monotonic() < deadline:
                read_image(self.paths[order[position]], 1)

        run_in_threads(decode_file, len(order))

    @cached_property
    def _file_scan(self) -> _FileScan:
        digest = hashlib.sha256()
        is_valid = np.empty(len(self), dtype=bool)
        for index, path in enumerate(self.paths):
            with open_image_file(path) as (file, length):
                head, tail = read_head_and_tail(file, length)
            digest.update(b"%d:%b%b" % (length, head, tail))
            is_valid[index] = has_valid_trailer(length, head, tail)
        return _FileScan(digest.digest(), is_valid)


class ImageCrops:
    """A lazy uint8 array of shape (N, height, width, 3), whose item i is the crop `crops[i]` of the file `paths[i]`.

    `crops` has the dtype `CROP_DTYPE`. Consecutive crops of one file share the decoded image where possible.
    """

    def __init__(
        self, paths: np.ndarray, crops: np.ndarray, size: tuple[int, int], preprocessing: PreprocessingConfig
    ) -> None:
        self.paths = paths
        self.crops = crops
        self.size = size
        self.preprocessing = preprocessing
        self._cached_path = ""
        self._cached_images: dict[int, DecodedImage] = {}  # by the `min_side` that each was decoded with

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        _, seed, min_area, max_area, flip = self.crops[index].item()
        if not max_area:
            min_side = self.preprocessing.get_min_side(max(self.size))
            image = self._load_cached(self.paths[index], lambda width, height: min_side)
            return image.to_array(*self.size, self.preprocessing)
        area_range = min_area, max_area
        image = self._load_cached(self.paths[index], partial(self._compute_min_side, seed, area_range))
        box = sample_crop_box(seed, area_range, *image.full_size)
        return image.crop_to_array(box, *self.size, self.preprocessing, flip)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self), *self.size, 3

    def take(self, indices: np.ndarray) -> "ImageCrops":
        return ImageCrops(self.paths[indices], self.crops[indices], self.size, self.preprocessing)

    def _compute_min_side(self, seed: int, area_range: tuple[float, float], width: int, height: int) -> int:
        """Return the smallest short side at which the image's crop box is still at least as large as the output."""
        left, top, right, bottom = sample_crop_box(seed, area_range, width, height)
        return math.ceil(min(width, height) * max(self.size[0] / (bottom - top), self.size[1] / (right - left)))

    def _load_cached(self, path: str, get_min_side: Callable[[int, int], int]) -> DecodedImage:
        """Decode `path`. A cached image is reused only if it is identical, so no crop depends on the previous ones."""
        if path != self._cached_path:
            self._cached_path, self._cached_images = path, {}
        for cached_min_side, image in self._cached_images.items():
            if image.is_identical_at(cached_min_side, get_min_side(*image.full_size)):
                return image
        image = load_image(path, get_min_side, self.preprocessing.ignores_alpha)
        self._cached_images[get_min_side(*image.full_size)] = image
        return image


def can_fit_in_memory(splits: Sequence[ImageFiles]) -> bool:
    image_count = sum(map(len, splits))
    return image_count <= MAX_DECODED_IMAGES and image_count * splits[0].size ** 2 * 3 <= MAX_DECODED_BYTES


def find_all_unreadable(paths: Iterable[str], first_error: UnreadableImagesError) -> UnreadableImagesError:
    """Decode all `paths`, and return an error that lists the unreadable ones as well as those of `first_error`."""
    from ...utils import console  # lazy, because the decoding workers do not need rich

    remaining_paths = [path for path in dict.fromkeys(paths) if path not in first_error.reasons]
    console.log(f"{min(first_error.reasons)} cannot be read. Checking {len(remaining_paths):,} other images.")
    errors = ReadErrorCollector()
    with errors:
        run_in_threads(lambda index: load_image(remaining_paths[index], 1), len(remaining_paths))
    return UnreadableImagesError({**first_error.reasons, **errors.reasons})


def detect_data_in_alpha(paths: Iterable[str]) -> bool:
    """Return the value of `PreprocessingConfig.ignores_alpha` for a dataset with the training images `paths`.

    Each file type is sampled separately, so that multispectral TIFF files are also detected among other images.
    """
    paths_by_suffix = defaultdict(list)
    for path in paths:
        suffix = path[path.rfind(".") :].lower()  # several times faster than os.path.splitext
        paths_by_suffix[suffix if suffix in IMAGE_SUFFIXES else ""].append(path)
    return any(map(_is_alpha_data_in_sample, paths_by_suffix.values()))


def _is_alpha_data_in_sample(paths: Sequence[str]) -> bool:
    sample = paths[:: math.ceil(len(paths) / ALPHA_SAMPLE_SIZE)]
    band_types = []
    with suppress(UnreadableImagesError):  # The pass that decodes the dataset lists these files with all others.
        run_in_threads(lambda index: band_types.append(classify_alpha_band(sample[index])), len(sample))
    counts = Counter(band_types)
    return counts["data"] > MIN_DATA_BAND_FRACTION * (counts["data"] + counts["transparency"])


@contextmanager
def open_image_file(path: str) -> Iterator[tuple[FileIO, int]]:
    """Open `path` for reading, and yield the file and its length in bytes."""
    try:
        with FileIO(path) as file:
            yield file, file.seek(0, os.SEEK_END)
    except FileNotFoundError:
        raise UnreadableImagesError({path: "does not exist"}) from None
    except OSError as error:
        raise UnreadableImagesError({path: f"cannot be opened ({error.strerror})"}) from error


def read_head_and_tail(file: FileIO, length: int) -> tuple[bytes, bytes]:
    """Return the first and the last `END_BYTES` bytes of `file`."""
    file.seek(0)
    head = file.read(HEAD_TAIL_BYTES)
    if length <= HEAD_TAIL_BYTES:
        return head, head
    file.seek(length - HEAD_TAIL_BYTES)
    return head, file.read(HEAD_TAIL_BYTES)


def has_valid_trailer(length: int, head: bytes, tail: bytes) -> bool:
    """Return True for a JPEG, PNG, WebP or BMP file that ends where its format specifies, and so is not truncated."""
    if head.startswith(b"\xff\xd8\xff"):
        return tail.endswith(b"\xff\xd9")
    if head.startswith(b"\x89PNG\r\n\x1a\n"):
        return tail.endswith(b"IEND\xaeB`\x82")
    if head.startswith(b"RIFF"):
        return int.from_bytes(head[4:8], "little") + 8 == length
    return head.startswith(b"BM") and int.from_bytes(head[2:6], "little") == length


def run_in_threads(function: Callable[[int], object], count: int, thread_count: int | None = None) -> None:
    """Call `function(i)` for i in range(count), roughly in order.

    Every `UnreadableImagesError` is deferred, and one that lists all files is raised at the end. Any other exception,
    or Ctrl-C, cancels the pending chunks.
    """
    errors = ReadErrorCollector()
    chunk_size = min(64, count // THREAD_COUNT + 1)  # One future per image would cost more than decoding a small one.

    def run_chunk(start: int) -> None:
        for index in range(start, min(start + chunk_size, count)):
            with errors:
                function(index)

    with ThreadPoolExecutor(thread_count or THREAD_COUNT) as pool:
        list(pool.map(run_chunk, range(0, count, chunk_size)))
    errors.raise_if_any()
