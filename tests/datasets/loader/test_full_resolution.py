"""Tests of the ImageNet pipeline: the random resized crop of original files and the central crop."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from image_helpers import generate_burst, save_image
from PIL import ExifTags, Image
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import functional

from longtail.datasets import ImageFiles, Split, load_data, read_image
from longtail.datasets.augment import AUGMENTATIONS, build_simclr_augmentation
from longtail.datasets.images import image_files
from longtail.datasets.images.crops import CentralCrop, sample_crop_box
from longtail.datasets.images.decoding import PreprocessingConfig, load_image
from longtail.datasets.images.image_files import CROP_DTYPE, ImageCrops
from longtail.datasets.loader import loader, streaming
from longtail.datasets.loader.loader import Loader
from longtail.datasets.mixing import MIXES
from longtail.datasets.views import View

AREA = (0.08, 1)
PREPROCESSING = PreprocessingConfig(crop=CentralCrop())
CROP_VIEW = View(AUGMENTATIONS["resized_crop_flip"])


def make_noise_image(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def make_crops(path, seeds, side, preprocessing=PREPROCESSING):
    rows = np.array([(0, seed, *AREA, False) for seed in seeds], CROP_DTYPE)
    return ImageCrops(np.array([path] * len(seeds)), rows, (side, side), preprocessing)


def crop_with_torchvision(image, seed, side):
    left, top, right, bottom = sample_crop_box(seed, AREA, *image.size)
    return np.array(functional.resized_crop(image, top, left, bottom - top, right - left, [side, side]))


def load_epoch(split, views, **options):
    options = {"seed": 0, "epoch": 1, "batch_size": 5} | options
    return list(Loader(split, "cpu").iter_training_batches(views, **options))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture
def thread_workers(monkeypatch):
    """Decode in threads, so that monkeypatches apply to the workers."""
    monkeypatch.setattr(streaming, "MAX_THREADS", 8)
    monkeypatch.setattr(streaming, "MIN_SIZE_FOR_THREADS", 1)


@pytest.fixture
def jpegs(tmp_path):
    """A split of JPEGs of several shapes, large enough that different crops decode them at different scales."""
    paths = [str(save_image(tmp_path / f"{i}.jpg", make_noise_image(60 + 9 * i, 130 - 5 * i, i))) for i in range(13)]
    return Split(ImageFiles(paths, 16, PREPROCESSING), np.repeat([0, 1, 2], [8, 3, 2]))


@pytest.mark.slow
@pytest.mark.parametrize("size", [(500, 375), (100, 100), (60, 400), (900, 40), (1, 1)])
def test_box_distribution_matches_torchvision(size):
    torch.manual_seed(0)
    image = Image.new("L", size)
    expected = np.array([transforms.RandomResizedCrop.get_params(image, AREA, (3 / 4, 4 / 3)) for _ in range(1000)])
    left, top, right, bottom = np.array([sample_crop_box(seed, AREA, *size) for seed in range(6000)]).T
    assert min(left.min(), top.min()) >= 0 and right.max() <= size[0] and bottom.max() <= size[1]
    statistics = top, left, bottom - top, right - left, (right - left) / (bottom - top)
    for actual, reference in zip(statistics, [*expected.T, expected[:, 3] / expected[:, 2]], strict=True):
        assert ks_2samp(actual, reference, method="asymp").pvalue > 0.001


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "side"), [("png", 24), ("png", 200), ("jpg", 80)])
def test_random_crop_matches_torchvision(tmp_path, suffix, side):
    path = save_image(tmp_path / f"a.{suffix}", make_noise_image(150, 90))
    actual = make_crops(path, range(20), side)
    for seed in range(20):
        np.testing.assert_array_equal(actual[seed], crop_with_torchvision(Image.open(path), seed, side))


def test_large_rotated_jpeg_is_cropped_upright_after_downscaling(tmp_path):
    upright, exif = next(generate_burst(0, 1)).resize((603, 1001)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    actual = make_crops(
        save_image(tmp_path / "a.jpg", upright.transpose(Image.ROTATE_90), exif=exif, quality=95), range(10), 32
    )
    for seed in range(10):
        assert np.abs(actual[seed] - crop_with_torchvision(upright, seed, 32).astype(int)).mean() < 4


def test_16_bit_crop_uses_configured_levels(tmp_path):
    grayscale = make_noise_image(50, 30).convert("L")
    path = save_image(tmp_path / "a.png", np.array(grayscale, np.uint16) * 2 + 400)
    actual = make_crops(path, [3], 16, PREPROCESSING._replace(levels=(400, 910)))[0]
    np.testing.assert_array_equal(actual, crop_with_torchvision(grayscale.convert("RGB"), 3, 16))


@pytest.mark.slow
@settings(max_examples=40)
@given(
    size=st.tuples(st.integers(10, 150), st.integers(20, 150)),
    sides=st.sampled_from([(28, 32), (56, 58), (24, 24), (19, 21)]),
    interpolation=st.sampled_from(["bilinear", "bicubic"]),
)
def test_central_crop_matches_torchvision(size, sides, interpolation):
    # Pillow may resize the axes in either order. That matters only where bicubic values overshoot black or white.
    image, (side, resize_side) = make_noise_image(*size).point(lambda value: 64 + value // 2), sides
    resized = functional.resize(image, resize_side, transforms.InterpolationMode(interpolation))
    actual = CentralCrop(side / resize_side, interpolation).apply(image, side, side)
    assert np.abs(np.array(actual, int) - np.array(functional.center_crop(resized, side))).max() <= 2


@pytest.mark.parametrize(("side", "share", "resize_side"), [(224, 0.875, 256), (224, 224 / 232, 232), (224, 0.95, 235)])
def test_resize_side_matches_timm_and_torchvision(side, share, resize_side):
    assert CentralCrop(share).get_resize_side(side) == resize_side


@pytest.mark.slow
def test_only_training_crops_include_edges_of_wide_image(tmp_path):
    pixels = np.zeros((40, 120, 3), np.uint8)
    pixels[:, :30, 0] = pixels[:, -30:, 1] = 255
    split = Split(
        ImageFiles([str(save_image(tmp_path / "a.png", pixels))] * 60, 16, PREPROCESSING), np.zeros(60, np.int64)
    )
    ((batch,),) = load_epoch(split, [CROP_VIEW], batch_size=60)
    assert batch.images.shape == (60, 16, 16, 3) and batch.images.amax((0, 1, 2)).tolist() == [255, 255, 0]
    assert not next(Loader(split, "cpu").iter_test_batches(60)).any()


def test_half_of_the_images_are_flipped(tmp_path):
    ramp = np.tile(np.arange(0, 240, 4, dtype=np.uint8), (40, 1))
    split = Split(
        ImageFiles([str(save_image(tmp_path / "a.png", ramp))] * 200, 8, PREPROCESSING), np.zeros(200, np.int64)
    )
    ((batch,),) = load_epoch(split, [CROP_VIEW], batch_size=200)
    assert 80 <= (batch.images[:, 0, 0, 0] > batch.images[:, 0, -1, 0]).sum() <= 120


@pytest.mark.slow
@pytest.mark.parametrize("mix", [None, *MIXES])
def test_images_match_labels_in_every_view(tmp_path, mix):
    labels = np.repeat([0, 1, 2], [8, 3, 2])
    paths = [
        str(save_image(tmp_path / f"{i}.png", np.full((20, 30, 3), 100 * y, np.uint8))) for i, y in enumerate(labels)
    ]
    mixed = CROP_VIEW._replace(mix=mix and MIXES[mix](np.bincount(labels), 10))
    views = [mixed, View(AUGMENTATIONS["none"]), CROP_VIEW._replace(sampling_weights=np.array([0, 1, 1]))]
    for batches in load_epoch(Split(ImageFiles(paths, 16, PREPROCESSING), labels), views):
        for images, batch_labels, shares in batches:
            expected = batch_labels if shares is None else (batch_labels * shares).sum(0)
            np.testing.assert_allclose(images.float().mean((1, 2, 3)), 100 * expected, atol=1)


@pytest.mark.slow
def test_batches_depend_only_on_seed_and_epoch(jpegs, monkeypatch):
    views = [
        CROP_VIEW._replace(mix=MIXES["mixup"](np.array([8, 3, 2]), 10)),
        View(build_simclr_augmentation(0.2)),
        View(build_simclr_augmentation(0.2, 8)),
    ]
    expected = load_epoch(jpegs, views, epoch=3)
    assert [batch.images.shape[1] for batch in expected[0]] == [16, 16, 8]
    for other in ({"epoch": 4}, {"epoch": 3, "seed": 1}):
        assert not torch.equal(load_epoch(jpegs, views, **other)[0][0].images, expected[0][0].images)
    assert_equal(load_epoch(jpegs, views[:1], epoch=3), [step[:1] for step in expected])
    monkeypatch.setattr(loader, "SMALL_CHUNK_BYTES", 1)
    monkeypatch.setattr(streaming, "MAX_TASK_IMAGES", 1)
    in_memory = Split(jpegs.images.decode(), jpegs.labels, jpegs.paths, preprocessing=PREPROCESSING).take(np.arange(13))
    assert_equal(load_epoch(in_memory, views, epoch=3), expected)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_distributed_decoding_is_sharded_and_gives_same_batches(jpegs, size):
    shards = {}

    class FakeProcessGroup:
        def __init__(self, rank):
            self.rank, self.size = rank, size

        def interleave(self, shard, row_count):
            shards[self.rank] = shard
            return torch.stack([shards.get(rank, shard) for rank in range(size)], 1).flatten(0, 1)[:row_count]

    views = [CROP_VIEW, View(AUGMENTATIONS["crop_flip"]), CROP_VIEW]
    *_, last = [load_epoch(jpegs, views, processes=FakeProcessGroup(rank)) for rank in range(size)]
    assert_equal(last, load_epoch(jpegs, views))
    assert len(shards[0]) == -(-39 // size)


def test_views_share_decoding_and_default_to_central_crop(tmp_path, thread_workers, monkeypatch):
    paths, opened_paths = [str(save_image(tmp_path / f"{i}.png", make_noise_image(40, 30, i))) for i in range(5)], []
    monkeypatch.setattr(
        image_files, "load_image", lambda path, *args: opened_paths.append(path) or load_image(path, *args)
    )
    split = Split(ImageFiles(paths, 16, PREPROCESSING), np.arange(5))
    ((first, unaugmented, second),) = load_epoch(split, [CROP_VIEW, View(AUGMENTATIONS["none"]), CROP_VIEW])
    assert sorted(opened_paths) == paths and not torch.equal(first.images, second.images)
    np.testing.assert_array_equal(
        unaugmented.images, [read_image(paths[label], 16, PREPROCESSING) for label in unaugmented.labels]
    )


@pytest.mark.slow
@pytest.mark.parametrize("short_side", [64, 127, 128, 140])
def test_decoded_test_images_match_read_image(tmp_path, short_side):
    for index in range(4):
        save_image(tmp_path / "ab"[index % 2] / f"{index}.jpg", make_noise_image(200, short_side, index))
    test = load_data("folder", tmp_path, size=60, crop=PREPROCESSING.crop).test
    np.testing.assert_array_equal(test.images, [read_image(path, 60, PREPROCESSING) for path in test.paths])
