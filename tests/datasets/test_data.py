"""Tests of `load_data` with the `digits` and `npz` sources."""

import zipfile

import numpy as np
import pytest

from longtail.datasets import load_data, npz


def make_arrays(counts=(20, 20, 20), splits=("train", "test"), shape=(4, 5, 3)):
    rng, result = np.random.RandomState(0), {}
    for split in splits:
        labels = rng.permutation(np.repeat(np.arange(len(counts)), counts if split == "train" else 2))
        result[f"{split}_images"] = rng.randint(0, 256, (len(labels), *shape), dtype=np.uint8)
        result[f"{split}_labels"] = labels
    return result


@pytest.fixture
def load(tmp_path):
    def load(content, name="data.npz", **options):
        np.savez(tmp_path / name, **{key: value for key, value in content.items() if value is not None})
        return load_data("npz", tmp_path / name, **options)

    return load


def to_bytes_set(images):
    return {image.tobytes() for image in images}


def test_digits_has_fixed_balanced_test_split():
    data = load_data("digits", factor=10)
    assert data.class_counts == [120, 92, 71, 55, 43, 33, 25, 20, 15, 12]
    assert data.test.images.shape == (500, 8, 8, 3)
    assert (data.test.images.min(), data.test.images.max()) == (0, 255)
    assert np.bincount(data.test.labels).tolist() == [50] * 10
    other = load_data("digits", imbalance="none", subset_seed=1)
    np.testing.assert_array_equal(other.test.images, data.test.images)
    assert not to_bytes_set(other.train.images) & to_bytes_set(other.test.images)


def test_labels_and_order_within_class_are_preserved(load):
    content = make_arrays((5, 9, 1), ("train", "val", "test"))
    data = load(content)
    assert (data.class_names, data.class_counts) == (["0", "1", "2"], [5, 9, 1])
    for name in ("train", "val", "test"):
        split, images, labels = getattr(data, name), content[f"{name}_images"], content[f"{name}_labels"]
        assert split.labels.tolist() == sorted(labels)
        np.testing.assert_array_equal(split.images, np.concatenate([images[labels == label] for label in range(3)]))


@pytest.mark.parametrize("shape", [(4, 5), (4, 5, 1)])
def test_grayscale_images_and_label_column_are_converted(load, shape):
    content = make_arrays(shape=shape)
    labels = content["train_labels"]
    data = load(content | {"train_labels": labels[:, None].astype(np.uint8)})
    assert (data.train.labels.dtype, data.train.images.shape) == (np.int64, (60, 4, 5, 3))
    assert data.train.images.flags.c_contiguous and data.train.images.flags.writeable
    for channel in range(3):
        np.testing.assert_array_equal(
            data.train.images[0, ..., channel], content["train_images"][labels == 0][0].squeeze()
        )


@pytest.mark.parametrize(
    ("values", "names"),
    [([1, 2, 10], ["1", "2", "10"]), ([0.0, 1.0, 2.0], ["0", "1", "2"]), (["a", "b", "猫"], ["a", "b", "猫"])],
)
def test_sparse_float_and_string_labels_are_accepted(load, values, names):
    content = make_arrays((3, 2, 1))
    data = load(content | {key: np.array(values)[content[key]] for key in ("train_labels", "test_labels")})
    assert (data.class_names, data.class_counts) == (names, [3, 2, 1])


def test_val_replaces_missing_test_split(load):
    content = make_arrays(splits=("train", "val"))
    data = load(content)
    assert data.val is None
    assert to_bytes_set(data.test.images) == to_bytes_set(content["val_images"])


def test_holdout_prefers_images_outside_the_subset(load):
    without_holdout = load(make_arrays(), imbalance="exp", factor=4)
    data = load(make_arrays(), imbalance="exp", factor=4, holdout=0.25)
    assert (without_holdout.class_counts, data.class_counts) == ([20, 10, 5], [15, 10, 5])
    np.testing.assert_array_equal(data.train.images[15:], without_holdout.train.images[20:])
    assert np.bincount(data.val.labels).tolist() == [5, 5, 5]
    assert not to_bytes_set(data.val.images) & to_bytes_set(data.train.images)
    assert data.subset_hash != without_holdout.subset_hash


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (make_arrays(), {"imbalance": "exp", "factor": 1000}, r"no training images: 1, 2\. Choose a milder factor"),
        (make_arrays((9, 3, 9)), {"holdout": 3}, r"no training images: 1\. Choose a milder holdout"),
        (make_arrays((1, 1)), {"holdout": 0.1}, "none to validate on"),
        (make_arrays(splits=("train", "val", "test")), {"holdout": 1}, "validation split of its own"),
        (make_arrays((5,)), {}, "at least two classes"),
        (make_arrays(), {"imbalance": "linear"}, "exp, step, none"),
    ],
)
def test_invalid_subset_raises(load, content, options, message):
    with pytest.raises(ValueError, match=message):
        load(content, **options)


def test_statistics_are_computed_from_training_images(load):
    content = make_arrays()
    content["train_images"][..., 2] = 51
    mean, std = load(content).compute_statistics()
    pixels = content["train_images"].reshape(-1, 3) / 255
    assert mean == pytest.approx(pixels.mean(axis=0))
    assert std == pytest.approx([*pixels.std(axis=0)[:2], 1 / 255])


@pytest.mark.slow
def test_digest_depends_on_content_and_not_on_path(load):
    splits = ("train", "val", "test")
    digests = [load(make_arrays(splits=splits)).digest]
    assert load(make_arrays(splits=splits), "other.npz").digest == digests[0]
    for key in make_arrays(splits=splits):
        content = make_arrays(splits=splits)
        content[key].flat[0] = (int(content[key].flat[0]) + 1) % 3
        digests.append(load(content).digest)
    assert len(set(digests)) == 7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_labels": None}, "no array train_labels. The file has: train_images, test_images"),
        ({"test_images": None, "test_labels": None}, "no array test_images"),
        ({"val_images": np.zeros((1, 4, 5, 3), np.uint8)}, "no array val_labels"),
        ({"test_images": np.zeros((6, 4, 5, 3), np.float32)}, "test_images is float32"),
        ({"test_images": np.zeros((6, 3, 4, 5), np.uint8)}, "channels last"),
        ({"test_images": np.zeros((6, 60), np.uint8)}, r"shape \(6, 60\)"),
        ({"test_images": np.zeros((6, 8, 8, 3), np.uint8)}, "differ in size"),
        ({"test_images": np.zeros((0, 4, 5, 3), np.uint8)}, "test_images is empty"),
        ({"test_labels": np.zeros(5, int)}, "6 images, but test_labels has 5"),
        ({"test_labels": np.eye(6, 3)}, "one label per image"),
        ({"test_labels": np.array(1)}, "one label per image"),
        ({"test_labels": np.array([0, 1, -1, 0, 0, 0])}, r"test_labels\[2\] is -1"),
        ({"test_labels": np.full(6, 0.5)}, "is 0.5"),
        ({"test_labels": np.full(6, np.nan)}, "is nan"),
        ({"test_labels": np.full(6, b"a")}, "as integers"),
        ({"test_labels": np.full(6, 7)}, "no training images: 7"),
        ({"test_labels": np.array([None] * 6)}, "test_labels contains Python objects"),
    ],
)
def test_malformed_arrays_raise(load, change, message):
    with pytest.raises(ValueError, match=message):
        load(make_arrays() | change)


def test_invalid_npz_file_raises(tmp_path):
    path = tmp_path / "data.npz"
    with pytest.raises(FileNotFoundError, match="is not a file"):
        load_data("npz", path)
    np.savez_compressed(path, **make_arrays())
    valid_content = path.read_bytes()
    for content, message in [
        (b"", "not an .npz"),
        (valid_content[:-50], "truncated"),
        (valid_content[:300] + bytes(50) + valid_content[350:], "train_images is corrupt"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load_data("npz", path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("photos/1.jpg", "")
    with pytest.raises(ValueError, match="no array train_images"):
        load_data("npz", path)


def test_oversized_npz_is_rejected(load, monkeypatch):
    monkeypatch.setattr(npz, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="can be streamed"):
        load(make_arrays())
