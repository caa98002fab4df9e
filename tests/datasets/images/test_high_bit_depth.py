"""Tests of the conversion of 16-bit and floating-point images to 8 bits."""

import numpy as np
import pytest
from image_format_helpers import save_16_bit_color_png
from image_helpers import save_image

from longtail.datasets import load_data
from longtail.datasets.images import image_files


@pytest.mark.slow
@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("pixel_type", ["u2", "i4", "f4", "color"])
def test_common_levels_preserve_contrast_and_brightness(tmp_path, monkeypatch, pixel_type, on_disk):
    monkeypatch.setattr(image_files, "MAX_DECODED_IMAGES", 0 if on_disk else 1000)
    rng, values = np.random.RandomState(0), {}
    for k in range(10):
        name, low = ("dark", 400) if k % 2 else ("light", 555)
        path = tmp_path / name / f"{k}.{'png' if pixel_type in ('u2', 'color') else 'tif'}"
        values[str(path)] = pixels = rng.randint(low, low + 101, (8, 8, 3 if pixel_type == "color" else 1))
        pixels[0, 0], pixels[0, 1] = low, low + 100
        if pixel_type == "color":
            save_16_bit_color_png(path, pixels)
        else:
            save_image(path, pixels[..., 0].astype(pixel_type))
    data = load_data("folder", tmp_path, size=8)
    assert data.preprocessing.levels == (400, 655)
    for split in (data.train, data.test):
        for index, path in enumerate(split.paths):
            np.testing.assert_array_equal(split.images[index], np.broadcast_to(values[path] - 400, (8, 8, 3)))


@pytest.mark.parametrize(("high", "hot_value", "min_span"), [(620, 65535, 45), (60000, 60000, 220)])
def test_levels_ignore_hot_pixel_and_are_none_for_full_range(tmp_path, high, hot_value, min_span):
    for k in range(10):
        pixels = np.random.RandomState(k).randint(400, high, (16, 16)).astype("u2")
        pixels[0, 0] = hot_value
        save_image(tmp_path / "ab"[k % 2] / f"{k}.png", pixels)
    data = load_data("folder", tmp_path, size=16)
    assert np.ptp(data.train.images[:, 1:]) > min_span and (data.preprocessing.levels is None) == (high == 60000)
