"""16-bit and floating-point images, and their conversion to 8 bits on one scale for the entire dataset."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.ImageFile import ImageFile

Levels = tuple[float, float]  # the values mapped to black and to white

PERCENTILE_SAMPLE_SIZE = 2**14  # the number of values per image from which percentiles are estimated
# Pillow keeps only the high byte of 16-bit color. Decoding with the opposite byte order yields the low byte.
_OPPOSITE_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}


@dataclass(frozen=True)
class HighBitDepthImage:
    """Upright float32 values of shape (H, W) or (H, W, 3)."""

    values: np.ndarray
    nominal_white: int  # the format's maximum: 65535, or 1 for floating point
    zero_is_white: bool = False

    @property
    def size(self) -> tuple[int, int]:
        """The (width, height), as in Pillow."""
        return self.values.shape[1], self.values.shape[0]

    def to_eight_bits(self, levels: Levels | None) -> Image.Image:
        """Map `levels` to 0..255. The default is the format's range, or the image's range if it lies outside that."""
        if levels is None and self.values.ndim == 3:
            return Image.fromarray((self.values // 256).astype(np.uint8))
        black, white = levels or (float(self.values.min()), float(self.values.max()))
        if black == white or (levels is None and 0 <= black <= white <= self.nominal_white):
            black, white = 0, self.nominal_white
        if self.zero_is_white:
            black, white = white, black
        values = self.values - black
        values *= 255 / (white - black)
        return Image.fromarray(values.round(out=values).clip(0, 255, out=values).astype(np.uint8))

    def compute_value_range(self) -> tuple[float, ...]:
        """Return (minimum, 1st percentile, 99th percentile, maximum, nominal_white)."""
        stride = self.values.size // PERCENTILE_SAMPLE_SIZE | 1
        sample = np.sort(self.values.ravel()[::stride])
        margin = len(sample) // 100
        return self.values.min(), sample[margin], sample[-1 - margin], self.values.max(), self.nominal_white


def read_high_bit_depth(image: ImageFile, path: str | Path) -> HighBitDepthImage | None:
    """Decode `image`, which must be open and not yet loaded. Return None if it is to be decoded with 8 bits."""
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow applies this TIFF tag only to images of up to 8 bits.
        zero_is_white = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
        values = np.nan_to_num(_load_upright_values(image), copy=False, posinf=0, neginf=0)
        return HighBitDepthImage(values, 1 if image.mode == "F" else 65535, zero_is_white)
    values = _read_16_bit_color(image, path, ("RGB", "RGBA"))
    if values is None or (values.shape[2] == 4 and values[..., 3].min() < 255 * 256):
        return None  # An image with transparency is composited onto white, like an 8-bit one.
    return HighBitDepthImage(values[..., :3], 65535)


def has_unspecified_16_bit_band(image: ImageFile) -> bool:
    """Return whether `image` is an unloaded 16-bit RGB TIFF with a fourth band that is not tagged as alpha."""
    return image.format == "TIFF" and any("RGBX;16" in str(tile.args) for tile in image.tile)


def read_raw_bands(image: ImageFile, path: str | Path) -> tuple[np.ndarray, int]:
    """Decode an unloaded image without applying its alpha. Return (H, W, bands) and the maximum value."""
    # For a TIFF with associated alpha, Pillow would divide the colors by the alpha band.
    _replace_in_raw_mode(image, "RGBa", "RGBA")
    if (values := _read_16_bit_color(image, path, ("RGBA", "RGBX"))) is not None:
        return values, 65535
    return _load_upright_values(image, np.uint8), 255


def compute_common_levels(value_ranges: np.ndarray) -> Levels | None:
    """Return one scale for images with the given value ranges, or None if the range of their format is adequate.

    The scale spans the minimum to the maximum, except that outliers such as hot pixels can widen it at most 5x.
    """
    if not len(value_ranges):
        return None
    minima, low_percentiles, high_percentiles, maxima, nominal_whites = value_ranges.T
    typical_low = np.quantile(low_percentiles, 0.05, method="higher")
    typical_high = np.quantile(high_percentiles, 0.95, method="lower")
    margin = 2 * (typical_high - typical_low) if typical_high > typical_low else np.inf
    black = max(minima.min(), typical_low - margin)
    white = min(maxima.max(), typical_high + margin)
    is_within_format_range = minima.min() >= 0 and (maxima <= nominal_whites).all()
    if black == white or (is_within_format_range and white - black >= nominal_whites.max() / 2):
        return None
    return float(black), float(white)


def _read_16_bit_color(image: ImageFile, path: str | Path, layouts: tuple[str, ...]) -> np.ndarray | None:
    """Return the upright values (H, W, 3 or 4) of an unloaded 16-bit image with one of `layouts`, or else None."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return None
    channels, _, byte_order = str(_get_decoder_args(image.tile[0].args)[0]).partition(";")
    if channels not in layouts or byte_order not in _OPPOSITE_BYTE_ORDER:
        return None
    with Image.open(path) as swapped:
        swapped.tile = list(image.tile)
        _replace_in_raw_mode(swapped, byte_order, _OPPOSITE_BYTE_ORDER[byte_order])
        return _load_upright_values(image) * 256 + _load_upright_values(swapped)


def _replace_in_raw_mode(image: ImageFile, old: str, new: str) -> None:
    """Replace `old` in the raw mode, such as "RGB;16B", with which Pillow will unpack a PNG or TIFF image."""
    for index, tile in enumerate(image.tile):
        raw_mode, *other_args = _get_decoder_args(tile.args)
        if old in str(raw_mode):
            image.tile[index] = tile._replace(args=(str(raw_mode).replace(old, new), *other_args))


def _get_decoder_args(args: object) -> tuple[object, ...]:
    return args if isinstance(args, tuple) else (args,)


def _load_upright_values(image: Image.Image, dtype: type = np.float32) -> np.ndarray:
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return np.array(image, dtype=dtype)
