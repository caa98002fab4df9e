"""Tests of the distinction between transparency and data in a band that is tagged as alpha."""

from functools import partial

import numpy as np
import pytest
from image_format_helpers import save_16_bit_color_png, save_four_band_tiff
from image_helpers import save_image, write_noise_images
from PIL import Image, ImageFilter
from run_helpers import load_result

from longtail.analysis.trained import load_run
from longtail.datasets.images import image_files
from longtail.datasets.images.decoding import load_image
from longtail.datasets.images.image_files import detect_data_in_alpha
from longtail.engine.training.data_setup import load_cached_data

ROWS, COLUMNS = np.mgrid[:16, :16]
RADII = np.hypot(ROWS - 7.5, COLUMNS - 7.5)
COLORS = np.random.RandomState(0).randint(0, 256, (16, 16, 3))
NOISE = np.random.RandomState(1).randint(-8, 9, (16, 16))
SMOOTH_FIELD = np.asarray(Image.fromarray(COLORS[:6, :6, 0].astype(np.uint8)).resize((16, 16)))
CHECKERBOARD = Image.fromarray(((ROWS // 4 + COLUMNS // 4) % 2 * 255).astype(np.uint8))

DATA_BANDS = {
    "dark": 10 + NOISE,
    "bright": 180 + NOISE,
    "clipped": (3 + NOISE).clip(0),
    "saturated": (252 + NOISE).clip(max=255),
    "smooth": SMOOTH_FIELD,
    "nodata_border": np.where(COLUMNS < 5, 0, 90 + NOISE),
}
TRANSPARENCY_BANDS = {
    "opaque": np.full((16, 16), 255),
    "uniform": np.full((16, 16), 100),
    "cutout": 255 * (RADII < 5),
    "dithered": 255 * (NOISE > 0),
    "feathered": (255 * (8 - RADII) / 4).clip(0, 255),
    "antialiased_pattern": np.asarray(CHECKERBOARD.filter(ImageFilter.MinFilter(3)).filter(ImageFilter.BoxBlur(0.3))),
    "gradient": 10 + 15 * COLUMNS,
    "vignette": 250 - 20 * RADII,
    "overlay": np.where(COLUMNS % 8 == 4, 200, 100),
}


def stack_bands(band, dtype=np.uint8, scale=1):
    return (np.dstack([COLORS, band]) * scale).astype(dtype)


def decode_values(path, ignores_alpha):
    content = load_image(path, 1, ignores_alpha).content
    return np.asarray(getattr(content, "values", content))


@pytest.mark.parametrize("name", DATA_BANDS)
def test_textured_band_is_dropped(tmp_path, name):
    path = save_image(tmp_path / "a.tif", stack_bands(DATA_BANDS[name]))
    assert detect_data_in_alpha([str(path)])
    np.testing.assert_array_equal(decode_values(path, ignores_alpha=True), COLORS)


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("name", TRANSPARENCY_BANDS)
def test_transparency_is_composited(tmp_path, name, suffix):
    bands = stack_bands(TRANSPARENCY_BANDS[name])
    path = save_image(tmp_path / f"a.{suffix}", bands)
    assert not detect_data_in_alpha([str(path)])
    opacity = bands[..., 3:] / 255
    np.testing.assert_allclose(decode_values(path, ignores_alpha=False), opacity * COLORS + (1 - opacity) * 255, atol=1)


def test_textured_png_matte_on_transparent_background_is_transparency(tmp_path):
    smoke = np.where(RADII < 8, SMOOTH_FIELD, 0)
    assert not detect_data_in_alpha([str(save_image(tmp_path / "a.png", stack_bands(smoke)))])


@pytest.mark.parametrize(
    ("name", "save", "dtype"),
    [
        ("a.png", save_image, "u1"),
        ("a.webp", partial(save_image, lossless=True), "u1"),
        ("a.jp2", save_image, "u1"),
        ("a.tif", partial(save_four_band_tiff, is_planar=True), "u1"),
        ("a.tif", partial(save_four_band_tiff, extra_sample=1), "u1"),
        ("a.tif", partial(save_four_band_tiff, extra_sample=1, is_compressed=True), "u1"),
        ("a.png", save_16_bit_color_png, "u2"),
        *[
            ("a.tif", partial(save_four_band_tiff, extra_sample=extra_sample, is_compressed=is_compressed), "u2")
            for extra_sample in (0, 1, 2)
            for is_compressed in (False, True)
        ],
    ],
)
def test_color_bands_are_read_unchanged_from_each_format(tmp_path, name, save, dtype):
    bands = stack_bands(DATA_BANDS["dark"], dtype, scale=1 if dtype == "u1" else 9)
    path = save(tmp_path / name, bands)
    assert detect_data_in_alpha([str(path)])
    np.testing.assert_array_equal(decode_values(path, ignores_alpha=True), bands[..., :3])


def test_second_band_of_grayscale_image_is_dropped(tmp_path):
    path = save_image(tmp_path / "a.tif", stack_bands(DATA_BANDS["dark"])[..., 2:])
    assert detect_data_in_alpha([str(path)])
    np.testing.assert_array_equal(decode_values(path, ignores_alpha=True), COLORS[..., 2])


def test_mixed_dataset_drops_data_bands_and_composites_cutouts(tmp_path):
    photos = write_noise_images(tmp_path, photos=40)
    cutout = save_image(tmp_path / "cutout.png", stack_bands(TRANSPARENCY_BANDS["cutout"]))
    tile = save_image(tmp_path / "tile.tif", stack_bands(DATA_BANDS["dark"]))
    (tmp_path / "corrupt.tif").touch()
    assert detect_data_in_alpha(map(str, [cutout, *photos, tmp_path / "corrupt.tif", tile]))
    expected = np.where(RADII[..., None] < 5, COLORS, 255)
    np.testing.assert_array_equal(decode_values(cutout, ignores_alpha=True), expected)


@pytest.fixture
def tile_argv(tiny):
    """Write RGB + infrared tiles with a mean of 50 in their color bands, and return the arguments to train on them."""
    rng = np.random.RandomState(0)
    for name, mean in {"water": (30, 60, 90, 10), "shadow": (70, 40, 10, 20)}.items():
        for index in range(10):
            save_image(tiny.parent / f"tiles/{name}/{index}.tif", (rng.randint(-8, 9, (8, 8, 4)) + mean).astype("u1"))
    return tiny, "data.name=folder", "data.root=tiles", "data.size=8", "data.folds=0", "optim.epochs=0", "--out", "run"


def assert_predict_reads_pixels(expected_pixels, path):
    run = load_run("run")
    (prediction,) = run.predict(path)
    assert prediction.probability == run.probabilities(expected_pixels[None]).max()


@pytest.mark.slow
@pytest.mark.parametrize("is_streamed", [False, True])
def test_run_trains_and_predicts_on_color_bands(tile_argv, cli, monkeypatch, is_streamed):
    monkeypatch.setattr(image_files, "MAX_DECODED_IMAGES", 0 if is_streamed else 100)
    assert "alpha" in cli(*tile_argv).err
    assert load_result("run")["input"]["mean"] == pytest.approx([50 / 255] * 3, abs=0.005)
    test = load_run("run").load_data().test
    colors = np.asarray(Image.open(test.paths[0]))[..., :3]
    np.testing.assert_array_equal(test.images[0], colors)
    assert_predict_reads_pixels(colors, test.paths[0])


@pytest.mark.slow
def test_stored_run_without_ignores_alpha_still_composites(tile_argv, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(image_files, "classify_alpha_band", lambda path: "transparency")
        cli(*tile_argv)
    load_cached_data.cache_clear()
    test = load_run("run").load_data().test
    composited = Image.alpha_composite(Image.new("RGBA", (8, 8), "white"), Image.open(test.paths[0]))
    np.testing.assert_array_equal(test.images[0], np.asarray(composited)[..., :3])
    assert_predict_reads_pixels(test.images[0], test.paths[0])
