"""Tests that sampled splits keep related images together, and that user-provided splits are preserved."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from image_helpers import (
    are_groups_intact,
    generate_burst,
    get_list_row,
    get_split_by_path,
    save_image,
    write_noise_images,
    write_table,
)
from PIL import Image
from sklearn.datasets import load_digits

from longtail.datasets import SOURCES, Source, Split, Splits, load_data
from longtail.datasets.images import image_files
from longtail.datasets.splitting import near_duplicates, scan
from longtail.datasets.splitting.seen import SeenImages

pytestmark = pytest.mark.slow


def load(root, name="folder", size=8, **keys):
    return load_data(name, root, size=size, **keys)


COPIERS = {
    "copy": lambda image, target: shutil.copy(image, target.with_suffix(".png")),
    "link": lambda image, target: target.with_suffix(".png").symlink_to(image),
    "hard link": lambda image, target: os.link(image, target.with_suffix(".png")),
    "other format": lambda image, target: Image.open(image).save(target.with_suffix(".bmp")),
    "larger JPEG": lambda image, target: (
        Image.open(image).resize((48, 48)).save(target.with_suffix(".jpg"), quality=90)
    ),
}


@pytest.mark.parametrize("copy", COPIERS)
def test_copies_are_in_same_split(tmp_path, copy):
    for image in write_noise_images(tmp_path, side=16, a=15, b=15):
        COPIERS[copy](image, image.with_name(f"{image.stem} - Copy"))
    data = load(tmp_path, holdout=0.25)
    assert are_groups_intact(data, lambda path: path[:-4].removesuffix(" - Copy"))
    assert (len(data.train), len(data.val), len(data.test)) == (36, 12, 12)
    assert "Kept 60 related images together, in 30 groups" in data.summary


def write_transposed(root, scenes, transpositions):
    """Write a JPEG for each scene and `Image.Transpose`, in two classes. None stands for the original image."""
    for scene in scenes:
        [image] = generate_burst(scene, 1, side=96)
        for transposition in transpositions:
            transposed = image if transposition is None else image.transpose(transposition)
            save_image(root / "ab"[scene % 2] / f"{scene}_{transposition}.jpg", transposed, quality=85)


@pytest.mark.parametrize(
    "transpositions", [[transposition] for transposition in Image.Transpose] + [list(Image.Transpose)]
)
def test_flipped_and_rotated_copies_are_in_same_split(tmp_path, transpositions):
    write_transposed(tmp_path, range(40), [None, *transpositions])
    data = load(tmp_path, holdout=0.25)
    assert are_groups_intact(data, lambda path: Path(path).stem.partition("_")[0])
    assert f"Kept {40 * (1 + len(transpositions))} related images together, in 40 groups" in data.summary


def test_flipped_copies_of_parent_training_images_are_not_tested(tmp_path):
    write_transposed(tmp_path / "old", range(20), [None])
    write_transposed(tmp_path / "new", range(50), [Image.Transpose.FLIP_LEFT_RIGHT])
    parent = load(tmp_path / "old").train
    data = load(tmp_path / "new", seen=SeenImages.from_split(parent), folds=5)
    trained, tested = ({Path(path).stem.partition("_")[0] for path in split.paths} for split in (parent, data.test))
    assert tested == set(map(str, range(50))) - trained


def test_equivalent_paths_are_deduplicated(tmp_path):
    rows = [get_list_row(image) for image in write_noise_images(tmp_path / "p", a=10, b=10)]
    data = load(write_table(tmp_path / "all.csv", "path,label", [*rows, *(f"p/a/../../{r}" for r in rows)]), "list")
    assert sorted(os.path.normpath(path) for path in get_split_by_path(data)) == sorted(
        map(str, tmp_path.glob("p/*/*"))
    )


def write_bursts(root, separator, scenes=(30, 12, 6, 4, 3)):
    for label, count in enumerate(scenes):
        for scene in range(count):
            for frame, image in enumerate(generate_burst(100 * label + scene, 1 + 2 * (scene % 2))):
                save_image(root / f"class{label}" / f"burst{scene}{separator}{frame}.jpg", image)


@pytest.mark.parametrize("separator", ["/", "_"])
def test_bursts_are_in_same_split_for_any_image_size(tmp_path, separator):
    write_bursts(tmp_path, separator)
    data = load(tmp_path, holdout=0.2)
    assert are_groups_intact(data, lambda path: path[:-6])
    assert abs(np.bincount(data.test.labels) - np.array([60, 24, 12, 8, 5]) / 5).max() <= 2
    assert get_split_by_path(load(tmp_path, holdout=0.2, size=40, fit="pad")) == get_split_by_path(data)


def group_thumbnails(thumbnails):
    pairs, _ = near_duplicates.find_near_duplicates(thumbnails, np.zeros(len(thumbnails), int), aligns=False)
    return near_duplicates.find_components(len(thumbnails), pairs)


def test_bursts_are_detected_without_comparing_all_pairs(monkeypatch):
    monkeypatch.setattr(near_duplicates, "BLOCK_SIZE", 32)
    images = [
        image.convert("L").resize((16, 16), Image.BILINEAR)
        for scene in range(200)
        for image in generate_burst(scene, 3)
    ]
    groups = group_thumbnails(np.array(images)).reshape(200, 3)
    assert (np.ptp(groups, axis=1) == 0).mean() > 0.9 and len(np.unique(groups)) >= 198


def test_long_burst_is_one_group():
    bursts = [generate_burst(scene, 40 if scene == 0 else 1) for scene in range(60)]
    images = np.array([image.convert("L").resize((16, 16), Image.BILINEAR) for burst in bursts for image in burst])
    order = np.random.RandomState(0).permutation(99)  # as the order by pixel key would be
    groups = group_thumbnails(images[order])[order.argsort()]
    assert len(set(groups[:40])) == 1 and len(set(groups)) == 60


def make_similar_images(dataset):
    if dataset == "digits":
        digits = load_digits()
        return (digits.images * 15).astype(np.uint8), digits.target
    labels = np.repeat([0, 1, 2], [100, 20, 5])  # one prototype per class, plus noise
    prototypes = np.array([next(generate_burst(label, 1, 16)).convert("L") for label in range(3)]) * 0.9
    return (prototypes[labels] + np.random.RandomState(0).randint(0, 20, (125, 16, 16))).astype(np.uint8), labels


@pytest.mark.parametrize("dataset", ["digits", "X-rays"])
def test_class_of_similar_images_is_not_one_group(monkeypatch, dataset):
    grayscale, labels = make_similar_images(dataset)
    splits = Splits([str(label) for label in np.unique(labels)], Split(grayscale[..., None].repeat(3, 3), labels))
    monkeypatch.setitem(SOURCES, "arrays", Source(lambda root: splits))
    data = load_data("arrays")
    assert abs(np.bincount(data.test.labels) - np.bincount(labels) / 5).max() <= 2
    assert len(set(data.train.group_ids)) > 0.75 * len(data.train)


def test_patient_subdirectory_in_two_classes_is_one_group(tmp_path):
    write_noise_images(tmp_path / "benign", **{f"p{k}": 2 for k in range(20)})
    write_noise_images(tmp_path / "malignant", **{f"p{k}": 2 for k in range(8)})
    assert are_groups_intact(load(tmp_path, holdout=0.2), lambda path: Path(path).parent.name)
    assert not are_groups_intact(load(tmp_path, group_column="none"), lambda path: Path(path).parent.name)


def test_subdirectory_with_entire_class_is_not_a_group(tmp_path):
    write_noise_images(tmp_path / "a", images=10)
    write_noise_images(tmp_path / "b", photos=10)
    assert np.bincount(load(tmp_path).test.labels).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("column", "keys"), [("lesion_id", {}), ("Patient ID", {}), ("subject", {}), ("farm", {"group_column": "farm"})]
)
def test_group_column_keeps_groups_in_same_split(tmp_path, column, keys):
    images = write_noise_images(tmp_path, scans=60)
    rows = (f"L{k // 3},{image.stem},{'nv' if k < 42 else 'mel'},vidir" for k, image in enumerate(images))
    file = write_table(tmp_path / "metadata.csv", f"{column},image_id,dx,dataset", rows)
    data = load(file, "list", images="scans", holdout=0.2, **keys)
    assert are_groups_intact(data, lambda path: int(Path(path).stem) // 3)
    assert (data.class_names, np.bincount(data.test.labels).tolist()) == (["mel", "nv"], [3, 9])
    assert f"the same {column}" in data.summary


def test_missing_group_is_ignored_and_one_group_per_class_raises(tmp_path):
    images = write_noise_images(tmp_path / "p", a=10, b=10)
    rows = [f"{get_list_row(image)},NA" for image in images]
    assert len(load(write_table(tmp_path / "a.csv", "path,label,patient", rows), "list").test) == 4
    rows = [f"{get_list_row(image)},{image.parent.name}" for image in images]
    with pytest.raises(ValueError, match=r"grouped by group\. If that is wrong, set data\.group_column=none"):
        load(write_table(tmp_path / "a.csv", "path,label,group", rows), "list")


@pytest.mark.parametrize("directory", ["photos", "photos/train"])
def test_split_is_stable_when_images_are_added_or_renamed(tmp_path, directory):
    images = write_noise_images(tmp_path / directory, a=50, b=10, c=10)
    if directory == "photos/train":
        write_noise_images(tmp_path / "photos/test", a=1)
    before = get_split_by_path(load(tmp_path / "photos", holdout=0.1))
    write_noise_images(tmp_path / "new", a=1)[0].rename(tmp_path / directory / "a/00.png")
    after = get_split_by_path(load(tmp_path / "photos", holdout=0.1))
    assert sum(after[path] != split for path, split in before.items()) <= 2
    for image in images:
        image.rename(image.with_stem(str(1000 - int(image.stem))))
    renamed = get_split_by_path(load(tmp_path / "photos", holdout=0.1))
    assert all(renamed[str(i.with_stem(str(1000 - int(i.stem))))] == after[str(i)] for i in images)


@pytest.mark.parametrize("on_disk", [False, True])
def test_training_copies_of_test_images_are_excluded(tmp_path, monkeypatch, on_disk):
    monkeypatch.setattr(image_files, "MAX_DECODED_IMAGES", 0 if on_disk else 1000)
    train_paths, test_paths = (
        write_noise_images(tmp_path / "train", a=5, b=5),
        write_noise_images(tmp_path / "test", a=3, b=3),
    )
    expected_digest = load(tmp_path).digest
    shutil.copy(test_paths[0], tmp_path / "train/a/x.png")
    Image.open(test_paths[1]).save(tmp_path / "train/b/under another label.bmp")
    data = load(tmp_path)
    assert data.train.paths.tolist() == list(map(str, train_paths)) and data.digest == expected_digest
    assert "Left out 2 training images that are copies" in data.summary and "x.png" in data.summary
    assert [overlap.image for overlap in data.overlaps] == list(map(str, test_paths[:2]))
    assert len(load(tmp_path, duplicates="keep").train) == 12


def test_near_duplicate_is_reported_and_converted_copy_is_excluded(tmp_path):
    for scene in range(12):
        save_image(tmp_path / "train" / "ab"[scene % 2] / f"{scene}.jpg", next(generate_burst(scene, 1, 160)))
    sibling = np.array(list(generate_burst(0, 2, 160))[1])
    sibling[60:90, 60:90] //= 2  # an object has entered the scene
    save_image(tmp_path / "test/a/sibling.jpg", sibling)
    save_image(tmp_path / "test/b/converted.png", Image.open(tmp_path / "train/b/1.jpg"))
    data = load(tmp_path)
    assert (data.class_counts, len(data.test)) == ([6, 5], 2)
    assert [(Path(o.image).name, o.relation, Path(o.training_image).name) for o in data.overlaps] == [
        ("converted.png", "copy, left out", "1.jpg"),
        ("sibling.jpg", "near-identical", "0.jpg"),
    ]
    assert "1 test or validation images that are near duplicates" in data.summary
    assert data.test.overlaps_train.tolist() == [True, False]


def test_npz_splits_share_no_duplicates(tmp_path):
    images, labels = np.random.RandomState(0).randint(0, 256, (20, 8, 8), np.uint8), np.arange(20) % 2
    duplicated = {"train_images": np.r_[images, images], "train_labels": np.r_[labels, labels]}
    np.savez(tmp_path / "a.npz", **duplicated, test_images=images[:4], test_labels=labels[:4])
    data = load_data("npz", tmp_path / "a.npz", holdout=4)
    train, val, test = ({image.tobytes() for image in split.images} for split in (data.train, data.val, data.test))
    assert (len(train), len(val), len(test), len(train | val | test)) == (12, 4, 4, 20)


def test_each_large_enough_class_gets_a_validation_image(tmp_path):
    write_noise_images(tmp_path, big=50, nine=9, three=3, two=2)
    data = load(tmp_path, holdout=0.1)
    assert np.bincount(data.val.labels, minlength=4).tolist() == [4, 1, 1, 0]
    assert data.summary.endswith("are too small for a validation image: two.")


def test_partial_duplicate_scan_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(image_files, "MAX_DECODED_IMAGES", 0)
    monkeypatch.setattr(scan, "MAX_SCANNED_IMAGES", 10)
    for image in write_noise_images(tmp_path, common=20, rare=5):
        shutil.copy(image, image.with_stem(f"{image.stem}c"))
    data = load(tmp_path)
    assert are_groups_intact(data, lambda path: path[:-4].removesuffix("c"))
    assert "checked only in part: all 50 files for exact copies, but only 10 images" in data.summary
    np.testing.assert_array_equal(data.train.fingerprints.has_thumbnail, data.train.labels == 1)


def test_uncompressed_files_that_differ_in_one_pixel_are_not_copies(tmp_path):
    for k, name in enumerate(["train/a/1", "train/b/1", "test/a/1", "test/b/1"]):
        pixels = np.zeros((100, 100, 3), np.uint8)
        pixels[20, k] = 255
        save_image(tmp_path / f"{name}.bmp", pixels)
    assert load(tmp_path).class_counts == [1, 1]


def test_non_strict_split_is_by_position(tmp_path):
    write_noise_images(tmp_path, a=10, b=5)
    rng = np.random.RandomState(3)
    a, b = rng.permutation(10), rng.permutation(5)
    tested = [f"a/{k}.png" for k in sorted(a[-2:])] + [f"b/{b[-1]}.png"]
    assert load(tmp_path, subset_seed=3, strict=False).test.paths.tolist() == [str(tmp_path / name) for name in tested]


@pytest.mark.parametrize("keys", [{"strict": False}, {"imbalance": "exp", "factor": 2}])
def test_non_strict_or_imbalanced_holdout_is_suffix_of_shuffle(tmp_path, keys):
    images = write_noise_images(tmp_path / "train", a=10, b=10)
    write_noise_images(tmp_path / "test", a=1)
    rng = np.random.RandomState(0)
    expected = [str(images[start + k]) for start in (0, 10) for k in sorted(rng.permutation(10)[-2:])]
    assert load(tmp_path, holdout=2, **keys).val.paths.tolist() == expected
