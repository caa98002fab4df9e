"""Rotated, cropped and resized copies are found by content, and distinct images are not taken for copies."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from image_helpers import (
    are_groups_intact,
    generate_variants,
    get_list_row,
    save_image,
    write_noise_images,
    write_table,
)
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from sklearn.datasets import load_digits

from longtail.datasets import load_data
from longtail.datasets.images import image_files
from longtail.datasets.splitting import near_duplicates, scan
from longtail.datasets.splitting.seen import SeenImages

pytestmark = pytest.mark.slow

EDITS = {
    "color": lambda image, index: image,
    "grayscale": lambda image, index: image.convert("L"),
    "brightness": lambda image, index: ImageEnhance.Brightness(image).enhance(0.8 + 0.2 * index),
    "flip": lambda image, index: ImageOps.mirror(image) if index == 1 else image,
}


def write_variants(root, scenes, count, edit="color", **options):
    """Write JPEGs in two classes under names that do not reveal the scene. Return the scene of each path."""
    scene_by_path, numbers = {}, iter(np.random.RandomState(0).permutation(1000))
    for scene in scenes:
        for index, image in enumerate(generate_variants(scene, count, **options)):
            path = save_image(root / "ab"[scene % 2] / f"{next(numbers)}.jpg", EDITS[edit](image, index))
            scene_by_path[str(path)] = scene
    return scene_by_path


def load(root, name="folder", **keys):
    return load_data(name, root, size=8, **keys)


def load_arrays(tmp_path, images, labels):
    """Load an npz file in which every fifth image is a test image."""
    is_test = np.arange(len(labels)) % 5 == 0
    arrays = {"train_images": images[~is_test], "train_labels": labels[~is_test]}
    np.savez(tmp_path / "data.npz", **arrays, test_images=images[is_test], test_labels=labels[is_test])
    return load_data("npz", tmp_path / "data.npz")


@pytest.mark.parametrize(("edit", "size"), [*itertools.product(EDITS, [(48, 48)]), ("color", (64, 48))])
def test_variants_of_an_image_are_one_group(tmp_path, edit, size):
    scene_by_path = write_variants(tmp_path, range(30), 3, edit, size=size)
    data = load(tmp_path, holdout=0.25)
    assert are_groups_intact(data, scene_by_path.get) and len(data.test) == 18
    pairs = {(scene_by_path[path], key) for path, key in zip(data.test.paths, data.test.group_ids, strict=True)}
    assert len(pairs) == len(set(data.test.group_ids)) == 6 and data.test.overlaps_train is None


def test_variants_with_nearest_neighbor_rotation_are_one_group(tmp_path):
    rng = np.random.RandomState(0)
    for scene in range(30):
        source = Image.fromarray(rng.randint(0, 256, (6, 6, 3), np.uint8)).resize((24, 24))
        for index, angle in enumerate((-20, 0, 20)):
            save_image(
                tmp_path / "ab"[scene % 2] / f"{3 * scene + index}.jpg", source.rotate(angle).crop((4, 4, 20, 20))
            )
    assert "Kept 90 related images together, in 30 groups" in load(tmp_path).summary


def test_variants_are_detected_in_classes_larger_than_a_block(monkeypatch):
    monkeypatch.setattr(near_duplicates, "ALIGNMENT_BLOCK_SIZE", 128)
    images = [image.convert("L").resize((16, 16)) for scene in range(200) for image in generate_variants(scene, 3)]
    pairs, _ = near_duplicates.find_near_duplicates(np.array(images), np.arange(600) // 300, aligns=True)
    assert (pairs[0] // 3 == pairs[1] // 3).all()
    assert (np.ptp(near_duplicates.find_components(600, pairs).reshape(200, 3), axis=1) == 0).mean() > 0.95


def test_rare_class_of_augmented_copies_is_not_split(tmp_path):
    write_variants(tmp_path, range(1, 31), 1)
    for index, image in enumerate(generate_variants(0, 14)):
        save_image(tmp_path / f"rare/{index}.png", image)
    assert load(tmp_path).class_counts == [12, 12, 14]


def test_variants_of_test_images_leave_the_training_split(tmp_path):
    scene_by_path = write_variants(tmp_path / "train", range(20), 2)
    write_variants(tmp_path / "test", range(14, 24), 1, seed=1)
    data = load(tmp_path)
    assert sorted(map(scene_by_path.get, data.train.paths)) == sorted([*range(14)] * 2)
    assert len(data.test) == 10 and data.test.overlaps_train is None
    assert "Left out 12 training images that are copies" in data.summary
    unfiltered = load(tmp_path, duplicates="keep")
    assert len(unfiltered.train) == 40 and unfiltered.test.overlaps_train.sum() == 6


@pytest.mark.parametrize(("side", "resampling"), [(12, Image.BICUBIC), (24, Image.BILINEAR), (50, Image.NEAREST)])
def test_resized_test_images_leave_the_training_split_under_any_label(tmp_path, side, resampling):
    paths = write_noise_images(tmp_path / "train", side=16, a=15, b=15)
    for index, path in enumerate(paths[::3]):
        save_image(
            tmp_path / "test" / "ab"[index % 2] / f"{index}.png", Image.open(path).resize((side, side), resampling)
        )
    assert set(load(tmp_path).train.paths) == set(map(str, set(paths) - set(paths[::3])))


def test_variants_of_parent_training_images_are_not_scored(tmp_path):
    write_variants(tmp_path / "old", range(10), 1)
    seen = SeenImages.from_split(load(tmp_path / "old", folds=2).train)
    scene_by_path = write_variants(tmp_path / "new/test", range(24), 1, seed=1)
    write_variants(tmp_path / "new/train", range(50, 56), 1)
    for root, keys in {"new/test": {"folds": 3}, "new": {}}.items():
        assert set(map(scene_by_path.get, load(tmp_path / root, seen=seen, **keys).test.paths)) == set(range(10, 24))


def test_distinct_digits_stay_in_the_training_split(tmp_path):
    digits = load_digits()
    assert len(load_arrays(tmp_path, (digits.images[:500] * 15).astype(np.uint8), digits.target[:500]).train) >= 399


@pytest.mark.parametrize("noise", [3, 10])
def test_drawn_shapes_stay_in_the_training_split(tmp_path, noise):
    rng, images, labels = np.random.RandomState(0), [], np.arange(240) % 3
    for label in labels:
        image = Image.new("L", (32, 32), rng.randint(40, 80))
        circle = (*rng.uniform(10, 22, 2), rng.uniform(5, 10))
        ImageDraw.Draw(image).regular_polygon(circle, (3, 4, 30)[label], rng.uniform(0, 360), rng.randint(150, 200))
        images.append(np.array(image) + noise * rng.randn(32, 32))
    assert len(load_arrays(tmp_path, np.array(images).clip(0, 255).astype(np.uint8), labels).train) >= 190


def test_overlap_by_group_stays_and_is_marked(tmp_path):
    paths = write_noise_images(tmp_path / "p", a=8, b=8)
    patients, splits = "12345566" * 2, (["train"] * 5 + ["test"] * 3) * 2
    rows = map(",".join, zip(map(get_list_row, paths), patients, splits, strict=True))
    data = load(write_table(tmp_path / "all.csv", "path,label,patient,split", rows), "list")
    assert len(data.train) == 10 and data.test.overlaps_train.tolist() == [True, False, False] * 2
    assert (data.test.group_ids == data.test.group_ids[1]).tolist() == [False, True, True] * 2


def test_single_group_class_trains_in_every_fold_and_is_not_scored(tmp_path):
    write_noise_images(tmp_path, a=10, b=10)
    for index, image in enumerate(generate_variants(0, 4)):
        save_image(tmp_path / f"solo/{index}.png", image)
    data = load(tmp_path, folds=5)
    assert data.class_counts == [10, 10, 4] and np.bincount(data.test.labels).tolist() == [10, 10]
    assert (data.folds == -1).tolist() == [False] * 20 + [True] * 4
    assert "left out of the scores: solo." in data.summary


@pytest.mark.parametrize("is_streamed", [False, True])
def test_corrupt_files_of_all_splits_are_listed_at_once(tmp_path, monkeypatch, is_streamed):
    if is_streamed:
        monkeypatch.setattr(image_files, "MAX_DECODED_IMAGES", 0)
        monkeypatch.setattr(scan, "MAX_SCANNED_IMAGES", 4)
    paths = write_noise_images(tmp_path / "train", a=4, b=4) + write_noise_images(tmp_path / "test", a=2, b=2)
    corrupt_paths = paths[0], paths[6], paths[11]
    for path in corrupt_paths:
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="3 images cannot be read") as error:
        load(tmp_path)
    assert set(map(Path, error.value.reasons)) == set(corrupt_paths)
