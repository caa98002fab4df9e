"""Identifies an image by a file key, a pixel key and a thumbnail. None depends on its name or on a run's image size."""

import functools
import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ..images.decoding import DecodedImage
from ..images.high_bit_depth import HighBitDepthImage
from ..images.image_files import HEAD_TAIL_BYTES, has_valid_trailer, open_image_file, read_head_and_tail

THUMBNAIL_SIZE = 16
_THUMBNAIL_SHAPE = THUMBNAIL_SIZE, THUMBNAIL_SIZE
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], dtype=np.float32)


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """One row per image. The pixel key of an image that was not decoded is its file key."""

    file_keys: np.ndarray  # uint64
    pixel_keys: np.ndarray  # uint64
    thumbnails: np.ndarray  # uint8 grayscale, (N, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    has_thumbnail: np.ndarray  # bool: the image or its EXIF preview was decoded

    def __getitem__(self, indices: np.ndarray | slice) -> "Fingerprints":
        return Fingerprints(*(array[indices] for array in vars(self).values()))

    @classmethod
    def concatenate(cls, parts: Sequence["Fingerprints"]) -> "Fingerprints":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def compute_key(*chunks: bytes | memoryview) -> int:
    """Return the first 64 bits of the SHA-256 of `chunks`."""
    return int.from_bytes(hashlib.sha256(b"".join(chunks)).digest()[:8], "little")


def compute_file_key(path: str) -> tuple[int, int, bool]:
    """Return the file key, the length in bytes, and whether the file has a valid trailer.

    An edit of a compressed image shifts all later bytes, so three samples identify it. Other files are read in full.
    """
    with open_image_file(path) as (file, length):
        head, tail = read_head_and_tail(file, length)
        middle = b""
        if length > 2 * HEAD_TAIL_BYTES:
            is_sampled = length > 8 * HEAD_TAIL_BYTES and head.startswith((b"\xff\xd8\xff", b"\x89PNG", b"RIFF"))
            file.seek(length // 2 if is_sampled else HEAD_TAIL_BYTES)
            middle = file.read(HEAD_TAIL_BYTES) if is_sampled else file.readall()
    return compute_key(b"%d:" % length, head, middle, tail), length, has_valid_trailer(length, head, tail)


def compute_image_fingerprint(decoded: DecodedImage) -> tuple[int, np.ndarray]:
    """Return the pixel key and the thumbnail of the uncropped image."""
    image = decoded.content
    if isinstance(image, HighBitDepthImage):
        key = compute_key(b"pixels %d:" % image.values.shape[1], image.values.tobytes())
        _, low, high, _, _ = image.compute_value_range()
        image = image.to_eight_bits((low, high) if low < high else None)
    else:
        key = compute_key(b"pixels %d:" % image.width, image.convert("RGB").tobytes())
    thumbnail = image.convert("L").resize(_THUMBNAIL_SHAPE, Image.Resampling.BILINEAR)
    return key, np.frombuffer(thumbnail.tobytes(), np.uint8).reshape(_THUMBNAIL_SHAPE)


def read_preview_thumbnail(path: str) -> np.ndarray | None:
    """Approximate the thumbnail of a JPEG from its EXIF preview. Return None if it has no readable preview."""
    try:
        with Image.open(path, formats=["JPEG"]) as image:
            exif, size = image.getexif(), image.size
            tags = exif.get_ifd(ExifTags.IFD.IFD1)
            start = len(b"Exif\0\0") + tags[ExifTags.Base.JpegIFOffset]
            content = image.info["exif"][start : start + tags[ExifTags.Base.JpegIFByteCount]]
        preview = Image.open(io.BytesIO(content), formats=["JPEG"])
        preview.draft("L", (2 * THUMBNAIL_SIZE, 2 * THUMBNAIL_SIZE))
        scale = min(preview.width / size[0], preview.height / size[1])  # a preview may be letterboxed
        left, top = max(0, preview.width - scale * size[0]) / 2, max(0, preview.height - scale * size[1]) / 2
        box = left, top, preview.width - left, preview.height - top
        thumbnail = preview.convert("L").resize(_THUMBNAIL_SHAPE, Image.Resampling.BILINEAR, box)
        thumbnail.getexif()[ExifTags.Base.Orientation] = exif.get(ExifTags.Base.Orientation, 1)
        return np.asarray(ImageOps.exif_transpose(thumbnail))
    except Exception:  # Pillow raises many exception types for corrupt data. The caller then decodes the image.
        return None


def compute_array_keys(images: np.ndarray) -> np.ndarray:
    """Return the pixel keys of images in memory. They equal those of lossless files with the same pixels."""
    return np.array([compute_key(b"pixels %d:" % images.shape[2], image.tobytes()) for image in images], np.uint64)


def compute_array_fingerprints(images: np.ndarray) -> Fingerprints:
    count, height, width, _ = images.shape
    row_weights, column_weights = (get_resize_matrix(side, THUMBNAIL_SIZE) for side in (height, width))
    thumbnails = np.empty((count, *_THUMBNAIL_SHAPE), dtype=np.uint8)
    step = 2**18 // (height * width) + 1
    for start in range(0, count, step):
        luma = images[start : start + step].astype(np.float32, order="C").reshape(-1, 3) @ _LUMA_WEIGHTS
        thumbnails[start : start + step] = (row_weights @ luma.reshape(-1, height, width) @ column_weights.T).round()
    keys = compute_array_keys(images)
    return Fingerprints(keys, keys, thumbnails, np.ones(count, dtype=bool))


@functools.cache
def get_resize_matrix(size: int, new_size: int, resampling: int = Image.Resampling.BILINEAR) -> np.ndarray:
    """Return Pillow's resampling weights (new_size, size), so that an array is resized as its file would be."""
    return np.array(Image.fromarray(np.eye(size, dtype=np.float32)).resize((size, new_size), resampling))
