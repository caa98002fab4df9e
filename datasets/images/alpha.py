"""Distinguishes transparency from data, such as near infrared, in a band that is tagged as alpha.

GDAL and Pillow tag the fourth band of an image as alpha by default, so the tag is no evidence of transparency.
"""

import numpy as np

MAX_SAMPLED_ROWS = 64
MULTISPECTRAL_FORMATS = ("TIFF", "JPEG2000")
MIN_TRANSLUCENT_FRACTION = 0.9
MIN_MULTISPECTRAL_TRANSLUCENT_FRACTION = 0.5  # lower, since these formats commonly store more than three bands
MAX_MODE_FRACTION = 0.5  # of the pixels that have the most frequent value
MIN_VARYING_FRACTION = 0.1  # of the pairs of neighboring pixels
MIN_REVERSALS_PER_ROW = 2


def is_data_band(band: np.ndarray, max_value: int, file_format: str | None) -> bool:
    """Return whether the values (H, W) of an alpha band have the texture of a measurement.

    Transparency does not: a cut-out or matte has many pixels at 0 or `max_value`, an overlay has a dominant value or
    large constant regions, and a gradient or vignette changes direction at most once per row.
    """
    is_multispectral = file_format in MULTISPECTRAL_FORMATS
    min_translucent_fraction = MIN_MULTISPECTRAL_TRANSLUCENT_FRACTION if is_multispectral else MIN_TRANSLUCENT_FRACTION
    rows = band[:: len(band) // MAX_SAMPLED_ROWS + 1].astype(np.int32)
    directions = np.sign(np.diff(rows))
    reversal_count = sum(np.count_nonzero(np.diff(row[row != 0])) for row in directions)
    return bool(
        np.mean((rows > 0) & (rows < max_value)) > min_translucent_fraction
        and np.bincount(rows.ravel()).max() <= MAX_MODE_FRACTION * rows.size
        and np.count_nonzero(directions) > MIN_VARYING_FRACTION * directions.size
        and reversal_count >= MIN_REVERSALS_PER_ROW * len(rows)
    )


def is_cutout_mask(band: np.ndarray, max_value: int) -> bool:
    """Return whether an alpha band has more transparent pixels, and more opaque pixels, than translucent ones."""
    transparent_count, opaque_count = np.count_nonzero(band == 0), np.count_nonzero(band == max_value)
    return bool(band.size - transparent_count - opaque_count < min(transparent_count, opaque_count))
