"""Tests of the `folder` and `list` sources, with images in memory and on disk."""

import pickle
import shutil
import zlib

import numpy as np
import pytest
from PIL import Image

from longtail.datasets import ImageFiles, load_data
from longtail.datasets.images import image_files
from longtail.datasets.splitting import scan


def make_pixels(name):
    return np.random.RandomState(zlib.crc32(name.encode())).randint(0, 256, (6, 6, 3), dtype=np.uint8)


def write_images(root, names):
    """Write an image for each name, or an empty directory if the name ends in a slash."""
    for name in names.split() if isinstance(names, str) else names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            (root / name).mkdir()
        else:
            Image.fromarray(make_pixels(name)).save(root / name)


def load(name, root, **options):
    return load_data(name, root, size=6, **options)


@pytest.fixture
def on_disk(monkeypatch):
    monkeypatch.setattr(image_files, "MAX_DECODED_IMAGES", 0)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"imbalance": "exp", "factor": 3, "holdout": 1, "subset_seed": 4}])
def test_all_custom_sources_give_the_same_data(tmp_path, options):
    arrays = {}
    for split, count in {"train": 72, "test": 20}.items():
        labels = np.random.RandomState(0).permutation(np.arange(count) % 12)
        names = [f"{split}/{label}/{index}.png" for index, label in enumerate(labels)]
        write_images(tmp_path, names)
        lines = [f"{name} {label}\n" for name, label in zip(names, labels, strict=True)]
        (tmp_path / f"{split}.txt").write_text("".join(reversed(lines)))
        arrays |= {f"{split}_images": [make_pixels(name) for name in names], f"{split}_labels": labels}
    np.savez(tmp_path / "data.npz", **arrays)
    expected = load("npz", tmp_path / "data.npz", **options)
    for source in ("folder", "list"):
        data = load(source, tmp_path, **options)
        assert data.class_names == [str(label) for label in range(12)]
        assert data.digest == expected.digest
        np.testing.assert_array_equal(data.train.images, expected.train.images)
        np.testing.assert_array_equal(data.test.labels, expected.test.labels)


@pytest.mark.parametrize("extra", ["", "val/b/", "val/.ipynb_checkpoints/1.png __MACOSX/train/a/1.png train/a/._1.png"])
def test_class_missing_from_val_does_not_shift_labels(tmp_path, extra):
    write_images(tmp_path, f"train/a/1.png train/b/1.JPG train/c/deep/1.png val/a/2.png val/c/2.png {extra}")
    (tmp_path / "train/Thumbs.db").touch()
    data = load("folder", tmp_path)
    assert (data.class_names, data.class_counts) == (["a", "b", "c"], [1, 1, 1])
    assert (data.test.labels.tolist(), data.val) == ([0, 2], None)
    np.testing.assert_array_equal(data.test.images[1], make_pixels("val/c/2.png"))


def test_split_and_class_names_are_normalized(tmp_path):
    write_images(tmp_path, "Train/caf\u00e9/1.png Train/b/1.png valid/cafe\u0301/2.png Test/b/3.png")
    data = load("folder", tmp_path)
    assert (data.class_names, data.val.labels.tolist(), data.test.labels.tolist()) == (["b", "café"], [1], [0])


@pytest.mark.slow
def test_class_directories_and_single_list_give_same_split(tmp_path):
    counts = {"50%_x": 1, "<b>": 2, "=1+1": 20, "train": 5, "猫": 3}
    names = [f"{name}/{index}.png" for name, count in counts.items() for index in range(count)]
    write_images(tmp_path, names)
    (tmp_path / "all.csv").write_text("".join(f"{name},{name.split('/')[0]}\n" for name in names), encoding="utf-8")
    data = load("folder", tmp_path)
    assert (data.class_names, data.class_counts) == (list(counts), [1, 1, 16, 4, 2])
    assert np.bincount(data.test.labels).tolist() == [0, 1, 4, 1, 1]
    used = {image.tobytes() for image in [*data.train.images, *data.test.images]}
    assert used == {make_pixels(name).tobytes() for name in names}
    assert load("list", tmp_path / "all.csv").digest == data.digest != load("folder", tmp_path, subset_seed=1).digest


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train/a/1.png train/b/1.png val/d/1.png", "val split has classes with no training images: d"),
        ("train/a/1.png train/b/ val/a/1.png", "no training images: b"),
        ("train/a/1.png train/b/1.png test/a/1.png test/7.png", r"7\.png has no class"),
        ("train/a/1.png train/b/1.png test/", "test holds no images"),
        ("train/a/1.png train/b/1.png eval/a/1.png", "no val/ or test/, but images in: eval"),
        ("train/a/1.png val/a/1.png valid/a/1.png", "several val directories"),
        ("test/a/1.png", "no train/"),
        ("a/1.png a/2.png", "at least two classes"),
        ("a/1.png b/1.png", "none to test on"),
        ("", "holds no images"),
    ],
)
def test_invalid_directory_layout_raises(tmp_path, names, message):
    write_images(tmp_path, names)
    with pytest.raises(ValueError, match=message):
        load("folder", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "my photos/a 1.png 10\nb.png 2\n",
        "\ufeff# made today\r\n./my photos\\a 1.png   10 \r\n\r\nb.png 2",
        'path label\n"my photos/a 1.png" 10\nb.png 2\n',
        "my photos/a 1.png\t10\nb.png\t2\n",
        "my photos/a 1.png, 10.0\nb.png, 2.000e+00\n",
        ',Label,File Name,size\n0,10,my photos/a 1.png,"1,5"\n1,2,"b.png",7\n',
        "Image and class of each photo;\n;\npath;label;\nmy photos/a 1.png;10;\n;;\nb.png;2;\n",
        "path,label\n{root}/my photos/a 1.png,10\n{root}/b.png,2\n",
    ],
)
def test_common_list_formats_are_parsed(tmp_path, text):
    write_images(tmp_path, ["my photos/a 1.png", "b.png", "c.png"])
    (tmp_path / "train.txt").write_bytes(text.format(root=tmp_path).encode())
    (tmp_path / "test.csv").write_text("path,label\nc.png,10\n")
    data = load("list", tmp_path)
    assert (data.class_names, data.test.labels.tolist()) == (["2", "10"], [1])
    np.testing.assert_array_equal(data.train.images, [make_pixels("b.png"), make_pixels("my photos/a 1.png")])


@pytest.mark.slow
def test_digits_and_letters_can_both_be_classes(tmp_path):
    write_images(tmp_path, "a.png b.png c.png d.png")
    (tmp_path / "train.txt").write_text("a.png 0\nb.png 1\nc.png X\n" * 2)
    (tmp_path / "test.txt").write_text("d.png 0\n")
    assert load("list", tmp_path).class_names == ["0", "1", "X"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "lists no images"),
        (b"path,label\n", "lists no images"),
        (b"a.png 0\n\nb.png\n", "line 3 lacks a path or a label"),
        (b"path,label\na.png,0\nb.png,\n", "line 3 lacks"),
        (b"a.png 0\nb.png -1\n", "line 2 lacks"),
        (b"a.png,0\nb.png,#N/A\n", "line 2 lacks"),
        (b"a.png 0\nb.png 1\nb.png unsure\n", r"b\.png has the label 'unsure'"),
        (b"a.png 0\nb.png 1\n" * 100 + b"a.png 1O\nb.png I\n", r"a\.png has the label '1O'"),
        (b"path,label\na.png,red, fox\n", "line 2 has more than 2 columns"),
        (b"photo,species\na.png,0\n", r"columns are: photo, species\. .* data\.path_column=NAME"),
        (b"elsewhere/a.png 0\n", "line 1 names the image .*elsewhere/a.png"),
        (b"a.png 0\nc.png 0\na.png 1\n", r"line 2 names the image c\.png, which does not exist"),
        (b"PK\3\4\0\0 a spreadsheet", "not a text file"),
    ],
)
def test_invalid_list_raises(tmp_path, content, message):
    write_images(tmp_path, "a.png b.png")
    (tmp_path / "all.txt").write_bytes(content)
    with pytest.raises((ValueError, OSError), match=message):
        load("list", tmp_path / "all.txt")


def test_lists_are_discovered_by_name(tmp_path):
    write_images(tmp_path, "a.png b.png")
    with pytest.raises(FileNotFoundError, match=r"no train\.txt"):
        load("list", tmp_path)
    for name, repeats in {"LT_train": 1, "LT_val": 2, "LT_test": 3, "other_test": 4, "constraints": 5}.items():
        (tmp_path / f"{name}.txt").write_text("a.png 0\nb.png 1\n" * repeats)
    data = load("list", tmp_path, duplicates="keep")
    assert (len(data.train), len(data.val), len(data.test)) == (2, 4, 6)
    (tmp_path / "LT_train_100.txt").write_text("a.png 0\nb.png 1\n" * 6)
    with pytest.raises(ValueError, match="several train lists"):
        load("list", tmp_path)
    data = load("list", tmp_path / "LT_train_100.txt", duplicates="keep")
    assert (len(data.train), len(data.val), len(data.test)) == (12, 4, 6)


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["MAX_DECODED_IMAGES", "MAX_DECODED_BYTES"])
def test_large_dataset_stays_on_disk_with_same_images(tmp_path, monkeypatch, limit):
    write_images(tmp_path, [f"{name}/{index}.png" for name in "ab" for index in range(10)])
    decoded = load("folder", tmp_path, holdout=2)
    monkeypatch.setattr(image_files, limit, 19)
    streamed = load("folder", tmp_path, holdout=2)
    assert streamed.compute_statistics() == decoded.compute_statistics()
    for split in ("train", "val", "test"):
        files, expected = pickle.loads(pickle.dumps(getattr(streamed, split).images)), getattr(decoded, split).images
        assert isinstance(files, ImageFiles)
        assert files.shape == expected.shape
        np.testing.assert_array_equal([files[index] for index in range(len(files))], expected)


def test_file_digest_is_unchanged_by_copy_and_changed_by_edit(tmp_path, on_disk):
    write_images(tmp_path / "here", "a/1.png a/2.png b/1.png")
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    digest = load("folder", tmp_path / "here").digest
    assert load("folder", tmp_path / "there").digest == digest
    Image.fromarray(make_pixels("other")).save(tmp_path / "there/b/1.png")
    assert load("folder", tmp_path / "there").digest != digest


@pytest.mark.parametrize("in_memory", [True, False])
def test_corrupt_file_is_reported_before_training(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(image_files, "MAX_DECODED_IMAGES", 100 * in_memory)
    write_images(tmp_path, "a/1.png a/2.png b/1.png b/bad.png")
    content = (tmp_path / "b/bad.png").read_bytes()
    (tmp_path / "b/bad.png").write_bytes(content[:41] + bytes(20) + content[61:])
    with pytest.raises(ValueError, match=r"bad\.png"):
        load("folder", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp"])
def test_truncated_file_is_detected_with_zero_timeout(tmp_path, monkeypatch, on_disk, suffix):
    monkeypatch.setattr(scan, "MAX_SCANNED_IMAGES", 0)
    monkeypatch.setattr(image_files, "CHECK_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(image_files, "THREAD_COUNT", 1)
    write_images(tmp_path, [f"{name}/{index}.{suffix}" for name in "ab" for index in range(20)])
    path = tmp_path / f"b/7.{suffix}"
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(ValueError, match=f"b/7.{suffix}"):
        load("folder", tmp_path)


def test_duplicate_line_is_in_only_one_split(tmp_path):
    for number in range(10):
        Image.new("RGB", (4, 4), (number, 0, 0)).save(tmp_path / f"{number}.png")
    (tmp_path / "all.txt").write_text("".join(f"{number}.png {number % 2}\n" for number in range(10)) * 3)
    data = load_data("list", tmp_path / "all.txt", size=4)
    assert sorted([*data.train.images[:, 0, 0, 0], *data.test.images[:, 0, 0, 0]]) == list(range(10))
