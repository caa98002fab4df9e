"""One pass over a dataset's images that computes their fingerprints and, if they fit in memory, decodes them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..images.decoding import PreprocessingConfig, load_image
from ..images.high_bit_depth import HighBitDepthImage, compute_common_levels
from ..images.image_files import ImageFiles, can_fit_in_memory, find_all_unreadable, run_in_threads
from ..images.read_errors import UnreadableImagesError
from ..splits import Split
from . import fingerprints
from .fingerprints import THUMBNAIL_SIZE, Fingerprints

# The limits for a streamed dataset are not timeouts, because its split must be the same on every machine.
MIN_SCANNED_IMAGES, MAX_SCANNED_IMAGES = 15_000, 60_000
MAX_SCANNED_BYTES = 3 * 2**30
MIN_PREVIEWED_BYTES = 2**19  # a streamed JPEG of this length is compared by its EXIF preview, if it has one
MIN_DECODED_SIDE = 64  # a JPEG is reduced toward this size for its fingerprint


def scan_splits(splits: Sequence[Split], preprocessing: PreprocessingConfig, finds_levels: bool = False) -> list[Split]:
    """Return `splits` with fingerprints. `finds_levels` fits `preprocessing.levels` to the first split's images."""
    parts = [split.images for split in splits if isinstance(split.images, ImageFiles)]
    if not parts:
        return [replace(s, fingerprints=fingerprints.compute_array_fingerprints(np.asarray(s.images))) for s in splits]
    files = ImageFiles(np.concatenate([part.paths for part in parts]), parts[0].size, preprocessing)
    pixels = np.empty(files.shape, dtype=np.uint8) if can_fit_in_memory(parts) else None
    scanned, value_ranges = _scan_files(files, np.concatenate([split.labels for split in splits]), pixels)
    if value_ranges and finds_levels:
        train_ranges = np.array([values for index, values in value_ranges.items() if index < len(parts[0])])
        files = ImageFiles(files.paths, files.size, preprocessing._replace(levels=compute_common_levels(train_ranges)))
        if pixels is not None and files.preprocessing.levels:
            pixels[sorted(value_ranges)] = files.take(np.array(sorted(value_ranges))).decode()

    results, start = [], 0
    for split in splits:
        rows = slice(start, start := start + len(split))
        images = files.take(rows) if pixels is None else pixels[rows]
        results.append(replace(split, images=images, fingerprints=scanned[rows], preprocessing=files.preprocessing))
    return results


def _scan_files(
    files: ImageFiles, labels: np.ndarray, pixels: np.ndarray | None
) -> tuple[Fingerprints, dict[int, tuple[float, ...]]]:
    """Fill `pixels`. Return the fingerprints, and the value range of each high-bit-depth image by its index."""
    file_rows = np.empty((len(files), 3), dtype=np.uint64)
    file_keys, lengths, has_trailer = file_rows.T
    thumbnails = np.zeros((len(files), THUMBNAIL_SIZE, THUMBNAIL_SIZE), dtype=np.uint8)
    value_ranges: dict[int, tuple[float, ...]] = {}
    preprocessing = files.preprocessing

    def read_file(index: int) -> None:
        file_rows[index] = fingerprints.compute_file_key(files.paths[index])

    def decode_file(index: int) -> None:
        image = load_image(files.paths[index], MIN_DECODED_SIDE, preprocessing.ignores_alpha)
        pixel_keys[index], thumbnails[index] = fingerprints.compute_image_fingerprint(image)
        if isinstance(image.content, HighBitDepthImage):
            value_ranges[index] = image.content.compute_value_range()
        if pixels is not None:
            is_reusable = image.is_identical_at(MIN_DECODED_SIDE, preprocessing.get_min_side(files.size))
            pixels[index] = image.to_array(files.size, files.size, preprocessing) if is_reusable else files[index]

    indices: list[int] = []
    try:
        run_in_threads(read_file, len(files), thread_count=1)
        is_sampled, pixel_keys = pixels is None, file_keys.copy()
        indices, previews = (
            _select_files(files, labels, file_keys, lengths) if is_sampled else ([*range(len(files))], {})
        )
        # Tiny images spend their time in Python, where threads would only contend for the GIL.
        thread_count = 1 if lengths.mean() < 4096 and (is_sampled or files.size <= MIN_DECODED_SIDE) else None
        run_in_threads(lambda position: decode_file(indices[position]), len(indices), thread_count)
    except UnreadableImagesError as error:
        raise (error if len(indices) == len(files) else find_all_unreadable(files.paths, error)) from None
    has_thumbnail = np.isin(np.arange(len(files)), indices)
    files.check(is_suspect=~has_thumbnail & (has_trailer == 0))
    for index, thumbnail in previews.items():
        has_thumbnail[index], thumbnails[index] = True, thumbnail
    return Fingerprints(file_keys.copy(), pixel_keys, thumbnails, has_thumbnail), value_ranges


def _select_files(
    files: ImageFiles, labels: np.ndarray, file_keys: np.ndarray, lengths: np.ndarray
) -> tuple[list[int], dict[int, np.ndarray]]:
    """Return the indices to decode, and preview thumbnails by index. The rarest classes have priority."""
    order = np.lexsort((labels, np.bincount(labels)[labels]))[:MAX_SCANNED_IMAGES]
    large_indices = order[lengths[order] >= MIN_PREVIEWED_BYTES].tolist()
    candidates = {index: fingerprints.read_preview_thumbnail(files.paths[index]) for index in large_indices}
    previews = {index: thumbnail for index, thumbnail in candidates.items() if thumbnail is not None}
    # Different files with one preview may have the same pixels, which only decoding shows.
    file_counts = Counter({file_keys[index]: thumbnail.tobytes() for index, thumbnail in previews.items()}.values())
    previews = {index: thumbnail for index, thumbnail in previews.items() if file_counts[thumbnail.tobytes()] == 1}
    order = order[~np.isin(order, list(previews))]
    count = int(np.searchsorted(lengths[order].cumsum(), MAX_SCANNED_BYTES, side="right"))
    return order[: max(count, MIN_SCANNED_IMAGES)].tolist(), previews
