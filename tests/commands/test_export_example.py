"""Runs the ONNX example of docs/export.md, and compares it with `predict`."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from image_format_helpers import save_16_bit_color_png, save_four_band_tiff
from image_helpers import save_image
from PIL import Image, ImageCms, ImageOps
from run_helpers import CHECKOUT
from torch import nn

from longtail.analysis.trained import load_run
from longtail.datasets import read_image
from longtail.engine.training.data_setup import get_recorded_preprocessing
from longtail.models import HEADS, MODELS, Classifier
from longtail.storage.result import InputRecord

pytestmark = pytest.mark.slow

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

PAGE = (CHECKOUT / "docs/export.md").read_text(encoding="utf-8")
EXAMPLE = re.search(r"## ONNX.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]


class LinearNet(Classifier):
    def __init__(self, num_classes, head="linear"):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 6, 8), nn.Flatten())
        self.linear = HEADS[head](6, num_classes)

    def features(self, images):
        return self.body(images)


def run_example():
    namespace = {}
    exec(EXAMPLE, namespace)
    return namespace


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    ("override", "suffix", "dtype", "expected_keys"),
    [("data.fit=pad", "png", "u2", {"fit", "levels"}), ("data.augment=resized_crop_flip", "jpg", "u1", {"crop"})],
)
def test_example_agrees_with_predict(tiny, cli, capsys, monkeypatch, override, suffix, dtype, expected_keys):
    monkeypatch.setitem(MODELS, "linear_net", LinearNet)
    rng = np.random.RandomState(0)
    for index in range(12):
        pixels = rng.randint(0, 256, (3, 6)).repeat(12, 0).repeat(12, 1).astype(dtype)
        save_image(Path(f"photos/{'ab'[index % 2]}/{index}.{suffix}"), pixels, exif=create_exif(index % 8 + 1))
    overrides = "data.name=folder", "data.root=photos", "data.size=8", "data.folds=0", "optim.epochs=0"
    cli(tiny, *overrides, "model.name=linear_net", override, "--out", "run")
    cli("export", "run", "--onnx", "model.onnx")
    predictions = list(load_run("run").predict("photos"))
    assert len(predictions) == 12
    for path, class_name, probability in predictions:
        shutil.copy(path, "photo.jpg")
        namespace = run_example()
        assert capsys.readouterr().out == f"{class_name}\n"
        assert namespace["probabilities"].max() == pytest.approx(probability, abs=1e-5)
    assert expected_keys <= namespace["settings"].keys()

    # A program may also take the size from the input's shape, and resize the image itself.
    _, height, width, _ = namespace["session"].get_inputs()[0].shape
    images = np.asarray(ImageOps.fit(Image.open("photo.jpg").convert("RGB"), (width, height)))[None]
    (probabilities,) = namespace["session"].run(None, {"images": images})
    assert probabilities == pytest.approx(load_run("run").probabilities(images), abs=1e-5)


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    """Write one image of each mode and format, with random sizes and EXIF orientations."""
    directory, rng = tmp_path_factory.mktemp("formats"), np.random.RandomState(0)
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped_profile = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")

    def generate_values(band_count, dtype="u1", high=256):
        shape = *rng.randint(5, 90, 2), band_count
        return rng.randint(0, high, shape).astype(dtype).squeeze()

    def generate_cutout(dtype, max_value):
        values = generate_values(4, dtype, max_value)
        values[..., 3] = max_value * (values[..., 3] % 2)
        return values

    images = [
        *[(suffix, generate_values(3), {}) for suffix in ("jpg", "jpg", "png", "tif", "webp", "bmp", "gif", "ppm")],
        *[("jpg", Image.fromarray(generate_values(3)).convert(mode), {}) for mode in ("L", "CMYK")],
        *[("png", Image.fromarray(generate_values(3)).convert(mode), {}) for mode in ("1", "P")],
        *[(suffix, generate_values(count), {}) for suffix in ("png", "tif") for count in (2, 4)],
        *[(suffix, generate_values(1, "u2", 4096), {}) for suffix in ("png", "tif", "pgm")],
        *[(suffix, generate_values(3), {"icc_profile": swapped_profile}) for suffix in ("jpg", "png")],
        ("jpg", generate_values(3), {"icc_profile": b"invalid"}),
        ("png", generate_values(1), {"transparency": 7}),
        ("png", generate_cutout("u1", 255), {}),
        ("webp", generate_values(4), {}),
        ("tif", generate_values(1, "f4") / 256, {}),
        ("tif", generate_values(1, "i4", 4096) - 1000, {}),
    ]
    paths = [
        save_image(directory / f"{index}.{suffix}", image, exif=create_exif(index % 8 + 1), **options)
        for index, (suffix, image, options) in enumerate(images)
    ]
    paths.append(save_image(directory / "inverted.tif", generate_values(1, "u2", 4096), tiffinfo={262: 0}))
    for index, values in enumerate([generate_values(3, "u2", 4096), generate_cutout("u2", 65535)]):
        paths.append(save_16_bit_color_png(directory / f"color{index}.png", values))
    for extra_sample in (0, 1, 2):
        save = partial(save_four_band_tiff, extra_sample=extra_sample, is_compressed=extra_sample == 2)
        paths.append(save(directory / f"8_bit{extra_sample}.tif", generate_values(4)))
        paths.append(save(directory / f"16_bit{extra_sample}.tif", generate_values(4, "u2", 4096)))
    return paths


@pytest.mark.parametrize(
    "settings",
    [
        {"size": [8, 8]},
        {"size": [9, 14], "levels": [100, 3000]},
        {"size": [11, 11], "fit": "pad", "ignores_alpha": True},
        {"size": [7, 7], "crop": {"share": 0.875, "interpolation": "bilinear"}},
        {
            "size": [16, 16],
            "crop": {"share": 0.95, "interpolation": "bicubic"},
            "levels": [0, 4095],
            "ignores_alpha": True,
        },
    ],
)
def test_example_reads_the_same_pixels_as_predict(tmp_path, monkeypatch, image_paths, settings):
    monkeypatch.chdir(tmp_path)
    shutil.copy(image_paths[0], "photo.jpg")
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 18]> '
        "max_value (uint8[N, H, W, 3] images) => (uint8[N, 1, 1, 1] probabilities) "
        "{ axes = Constant<value_ints = [1, 2, 3]>() probabilities = ReduceMax(images, axes) }"
    )
    onnx.helper.set_model_props(model, {"class_names": '["a"]', "input": json.dumps(settings)})
    onnx.save(model, "model.onnx")
    preprocess_image = run_example()["preprocess_image"]
    preprocessing = get_recorded_preprocessing(InputRecord(mean=[0] * 3, std=[1] * 3, **settings))
    for path in image_paths:
        expected = read_image(path, tuple(settings["size"]), preprocessing)
        np.testing.assert_array_equal(preprocess_image(path), expected, err_msg=path.name)
