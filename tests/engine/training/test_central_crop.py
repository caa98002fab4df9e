"""Runs with the ImageNet pipeline, from their config to `predict`."""

import csv
import io

import numpy as np
import pytest
from image_helpers import save_image
from PIL import Image
from run_helpers import interrupt_run, load_result
from training_helpers import build_trainer, get_first_views

from longtail.datasets import read_image
from longtail.datasets.images.decoding import PreprocessingConfig
from longtail.engine.config.loading import nest_dotted_keys
from longtail.engine.config.resolver import resolve_config
from longtail.engine.training.data_setup import get_central_crop, load_cached_data, load_run_data
from longtail.utils.predictions import read_predictions

pytestmark = pytest.mark.slow

PIPELINE = {"data.name": "folder", "data.root": "photos", "data.augment": "resized_crop_flip"}
OVERRIDES = [f"{key}={value}" for key, value in PIPELINE.items()] + ["data.size=14", "optim.epochs=2"]


def resolve_crop(settings):
    return get_central_crop(resolve_config(nest_dotted_keys(PIPELINE | settings)))


@pytest.fixture
def wide_images(tmp_path):
    load_cached_data.cache_clear()  # other tests use the same relative root
    rng = np.random.default_rng(0)
    for index in range(20):
        save_image(
            tmp_path / "photos" / "ab"[index % 2] / f"{index}.png", rng.integers(256, size=(24, 50, 3), dtype=np.uint8)
        )


@pytest.mark.parametrize(
    ("settings", "crop"),
    [
        ({}, (0.875, "bilinear")),
        ({"model.name": "torchvision/resnet50", "model.pretrained": False}, (0.875, "bilinear")),
        ({"model.name": "torchvision/resnet50"}, (224 / 232, "bilinear")),
        ({"data.fit": "pad"}, None),
        ({"data.augment": "zoom_flip"}, None),
        ({"data.name": "npz"}, None),
    ],
)
def test_crop_follows_the_config(settings, crop):
    assert resolve_crop(settings) == crop


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_base_patch16_224.augreg2_in21k_ft_in1k"])
def test_test_image_matches_timm(tmp_path, wide_images, name):
    timm = pytest.importorskip("timm")
    config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    expected = timm.data.create_transform(**config, use_prefetcher=True)(Image.open(tmp_path / "photos/a/0.png"))
    actual = read_image(tmp_path / "photos/a/0.png", 224, PreprocessingConfig(crop=resolve_crop({"model.name": name})))
    assert np.abs(actual.astype(int) - np.asarray(expected).transpose(1, 2, 0)).max() <= 2


def test_crop_is_recorded_and_used_by_predict_and_evaluate(tiny, cli, tmp_path, wide_images):
    cli(tiny, *OVERRIDES, "--out", "run")
    assert load_result(tmp_path / "run")["input"]["crop"] == {"share": 0.875, "interpolation": "bilinear"}
    with (tmp_path / "run/split.csv").open() as file:
        test_paths = [row["path"] for row in csv.DictReader(file) if row["split"] == "test"]
    rows = csv.DictReader(io.StringIO(cli("predict", "run", *test_paths).out))
    saved = read_predictions(tmp_path / "run")["test"].confidences
    assert [float(row["probability"]) for row in rows] == pytest.approx(saved, abs=2e-4)
    assert "Testing on 4 images" in cli("evaluate", "run").err


def test_run_resumes_exactly(tiny, cli, tmp_path, wide_images):
    cli(tiny, *OVERRIDES, "--out", "uninterrupted")
    interrupt_run(cli, tiny, *OVERRIDES, "--out", "resumed", after=1)
    cli(tiny, *OVERRIDES, "--out", "resumed")
    assert (tmp_path / "resumed/model.safetensors").read_bytes() == (
        tmp_path / "uninterrupted/model.safetensors"
    ).read_bytes()


def test_pixels_outside_the_central_crop_are_trained_on_and_hashed(tmp_path):
    digests = set()
    for end in (200, 255):
        root = tmp_path / str(end)
        for index, name in enumerate(["train/a", "train/b"] * 8 + ["test/a", "test/b"]):
            pixels = np.random.default_rng(index).integers(100, size=(24, 60, 3), dtype=np.uint8)
            pixels[:, :15] = end
            save_image(root / name / f"{index}.png", pixels)
        trainer = build_trainer(root, PIPELINE | {"data.root": str(root), "data.size": 14})
        data = load_run_data(trainer.config)
        assert get_first_views(trainer)[0].images.max() == end and data.train.images.max() < 100
        digests.add(data.digest)
    assert len(digests) == 2
