"""Finds image files, and decodes them to upright 8-bit sRGB as an image viewer would."""

import io
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from ...utils.errors import InputError
from .alpha import is_cutout_mask, is_data_band
from .crops import Box, CentralCrop, crop_and_resize, scale_box
from .high_bit_depth import HighBitDepthImage, Levels, has_unspecified_16_bit_band, read_high_bit_depth, read_raw_bands
from .read_errors import UnreadableImagesError

FIT_MODES = ("crop", "pad")
ALPHA_MODES = ("RGBA", "LA")
MAX_PIXELS = 120_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".tif", ".tiff", ".webp", ".jp2", ".avif"),
    *(".heic", ".heif", ".jxl", ".dcm"),  # Unsupported. They are listed so that they raise an error and aren't skipped.
)
IGNORED_DIRECTORY_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}

# Photos from some phones are large enough to trigger this warning. `load_image` checks MAX_PIXELS instead.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def find_images(paths: Iterable[str | Path]) -> list[Path]:
    """Return `paths`, with each directory replaced by the images below it, in natural sort order."""
    image_paths: list[Path] = []
    for path in map(Path, paths):
        if not path.exists():
            raise FileNotFoundError(f"There is no file or directory {path}.")
        matches = sorted(iter_image_paths(path), key=get_natural_sort_key) if path.is_dir() else [str(path)]
        if not matches:
            raise InputError(f"{path} contains no images (.jpg, .png, .tif, ...).")
        image_paths += map(Path, matches)
    return image_paths


def iter_image_paths(directory: str | Path, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield the image files below `directory` in arbitrary order. Follow symlinks, unless they form a cycle."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        return
    for entry in scan_directory(directory):
        if entry.is_dir():
            yield from iter_image_paths(entry.path, ancestors | {real_path})
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield entry.path


def scan_directory(directory: str | Path) -> list[os.DirEntry[str]]:
    """Return the entries of `directory`, except hidden files and directories created by the operating system."""
    with os.scandir(directory) as entries:
        return [
            entry for entry in entries if not entry.name.startswith(".") and entry.name not in IGNORED_DIRECTORY_NAMES
        ]


def get_natural_sort_key(path: str) -> tuple[str, str]:
    """Return a key that sorts 2.png before 10.png."""
    parts = re.split("([0-9]+)", path)
    parts[1::2] = [number.zfill(20) for number in parts[1::2]]
    return "".join(parts), path


class PreprocessingConfig(NamedTuple):
    """How an image is converted to the network's input, except for the size. A run stores this for `predict`."""

    fit: str = "crop"  # "crop" resizes the image to cover the output; "pad" resizes it to fit inside, on black.
    levels: Levels | None = None  # the values mapped to black and white in 16-bit and floating-point images
    crop: CentralCrop | None = None  # the ImageNet pipeline's crop, which replaces the largest central square
    ignores_alpha: bool = False  # The alpha band holds data, so it is dropped, unless an image's is a cut-out mask.

    @property
    def fingerprint(self) -> bytes:
        """The contribution to the digest of a dataset on disk. It is empty for the default, as in stored digests."""
        if self == PreprocessingConfig():
            return b""
        return repr((self.fit, self.levels, *(self.crop or ()))).encode() + b"ignores_alpha" * self.ignores_alpha

    def get_min_side(self, output_side: int) -> int:
        """Return the short side that a decoded image needs for an output of `output_side` pixels."""
        return self.crop.get_resize_side(output_side) if self.crop else output_side


class DecodedImage(NamedTuple):
    """An uncropped image, decoded and rotated according to its EXIF orientation."""

    content: Image.Image | HighBitDepthImage
    profile: bytes | None  # the ICC profile
    full_size: tuple[int, int]  # the upright (width, height) before any JPEG downscaling
    jpeg_side: int  # the short side of a JPEG before downscaling, and 0 for other formats

    def is_identical_at(self, min_side: int, other_min_side: int) -> bool:
        """Return True if `load_image` decodes this file identically for both values of `min_side`."""
        return all(
            (self.jpeg_side >= min_side * scale) == (self.jpeg_side >= other_min_side * scale) for scale in (2, 4, 8)
        )

    def to_array(self, height: int, width: int, preprocessing: PreprocessingConfig) -> np.ndarray:
        """Resize and crop or pad the image as `preprocessing` specifies. Return uint8 sRGB (height, width, 3)."""
        image = self._to_eight_bits(preprocessing.levels)
        if preprocessing.crop:
            image = preprocessing.crop.apply(image, height, width)
        elif preprocessing.fit == "pad":
            scale = min(width / image.width, height / image.height)
            inner_size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
            image = image.resize(inner_size, Image.Resampling.BICUBIC)
        elif image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
        pixels = self._to_srgb_array(image)
        if image.size == (width, height):
            return pixels
        padded = np.zeros((height, width, 3), dtype=np.uint8)
        top, left = (height - image.height) // 2, (width - image.width) // 2
        padded[top : top + image.height, left : left + image.width] = pixels
        return padded

    def crop_to_array(
        self, box: Box, height: int, width: int, preprocessing: PreprocessingConfig, flip: bool
    ) -> np.ndarray:
        """Crop `box`, in `full_size` coordinates, and resize it. Return uint8 sRGB (height, width, 3)."""
        image = self._to_eight_bits(preprocessing.levels)
        image = crop_and_resize(image, scale_box(box, self.full_size, image.size), height, width)
        return self._to_srgb_array(ImageOps.mirror(image) if flip else image)

    def _to_eight_bits(self, levels: Levels | None) -> Image.Image:
        return self.content.to_eight_bits(levels) if isinstance(self.content, HighBitDepthImage) else self.content

    def _to_srgb_array(self, image: Image.Image) -> np.ndarray:
        if self.profile and (transform := _build_srgb_transform(self.profile, image.mode)):
            image = transform.apply(image)
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def read_image(
    path: str | Path,
    size: int | tuple[int, int],
    preprocessing: PreprocessingConfig = PreprocessingConfig(),  # noqa: B008
) -> np.ndarray:
    """Read a file as upright uint8 sRGB of shape (height, width, 3). `size` is one side or (height, width)."""
    height, width = (size, size) if isinstance(size, int) else size
    image = load_image(path, preprocessing.get_min_side(max(height, width)), preprocessing.ignores_alpha)
    return image.to_array(height, width, preprocessing)


def load_image(
    path: str | Path, min_side: int | Callable[[int, int], int], ignores_alpha: bool = False
) -> DecodedImage:
    """Decode a file. A JPEG is decoded at 1/2, 1/4 or 1/8 scale if its short side stays at least `min_side`.

    `min_side` may be a function of the image's upright width and height. For `ignores_alpha`, see
    `PreprocessingConfig`.
    """
    with _open_image(path) as image:
        profile = image.info.get("icc_profile")
        if image.format in ("JPEG", "MPO"):
            is_transposed = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            full_size = (image.height, image.width) if is_transposed else image.size
            draft_side = min_side(*full_size) if callable(min_side) else min_side
            image.draft(None, (draft_side, draft_side))
            return DecodedImage(_decode_upright(image), profile, full_size, jpeg_side=min(full_size))
        content: Image.Image | HighBitDepthImage
        if ignores_alpha and (image.mode in ALPHA_MODES or has_unspecified_16_bit_band(image)):
            bands, max_value = read_raw_bands(image, path)
            if image.mode in ALPHA_MODES and is_cutout_mask(bands[..., -1], max_value):
                return load_image(path, min_side)
            colors = bands[..., 0] if image.mode == "LA" else bands[..., :3]
            content = Image.fromarray(colors) if max_value == 255 else HighBitDepthImage(colors, max_value)
        else:
            content = read_high_bit_depth(image, path) or _decode_upright(image)
        return DecodedImage(content, profile, content.size, jpeg_side=0)


def classify_alpha_band(path: str | Path) -> Literal["none", "transparency", "data"]:
    """Return what the alpha band of a file contains. A constant band is no evidence, and counts as "none"."""
    with _open_image(path) as image:
        if has_unspecified_16_bit_band(image):
            return "data"
        if image.mode not in ALPHA_MODES:
            return "none"
        bands, max_value = read_raw_bands(image, path)
    if not np.ptp(bands[..., -1]):
        return "none"
    return "data" if is_data_band(bands[..., -1], max_value, image.format) else "transparency"


@contextmanager
def _open_image(path: str | Path) -> Iterator[ImageFile]:
    """Open `path`, and convert every error in opening or decoding it to `UnreadableImagesError`."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except UnreadableImagesError:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImagesError({str(path): f"has more than {MAX_PIXELS:,} pixels (downscale it)"}) from None
    except UnidentifiedImageError:
        raise UnreadableImagesError({str(path): "is corrupt, or not in a supported format such as JPEG"}) from None
    except FileNotFoundError:
        raise UnreadableImagesError({str(path): "does not exist"}) from None
    except Exception as error:  # For corrupt data, Pillow's decoders raise anything from SyntaxError to struct.error.
        raise UnreadableImagesError({str(path): f"cannot be decoded ({error})"}) from error


def _decode_upright(image: Image.Image) -> Image.Image:
    """Load the pixels, apply the EXIF orientation, and composite any transparency onto white."""
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None  # Like image viewers, ignore a profile that is corrupt or does not match `mode`.
