"""Tests that one error lists all unreadable files, however the images are read."""

import pickle

import numpy as np
import pytest
import torch
from image_helpers import write_noise_images

from longtail.datasets import ImageFiles, load_data
from longtail.datasets.images import image_files
from longtail.datasets.images.image_files import run_in_threads
from longtail.datasets.images.read_errors import UnreadableImagesError
from longtail.datasets.loader import streaming


@pytest.fixture
def files_and_unreadable_paths(tmp_path):
    """Return 40 files, and four of them: one truncated, one empty, one missing, and one with a valid trailer."""
    paths = write_noise_images(tmp_path, a=40)
    truncated, empty, missing, overwritten = unreadable_paths = [paths[index] for index in (2, 3, 17, 39)]
    truncated.write_bytes(truncated.read_bytes()[:100])
    empty.write_bytes(b"")
    missing.unlink()
    overwritten.write_bytes(overwritten.read_bytes()[:41] + bytes(20) + overwritten.read_bytes()[61:])
    return ImageFiles(list(map(str, paths)), 8), set(map(str, unreadable_paths))


def stream_first_images(files):
    return list(streaming.stream_images(files, [np.arange(3)], torch.device("cpu")))


@pytest.mark.parametrize(
    "read",
    [ImageFiles.decode, ImageFiles.check, lambda files: files.check(0, np.arange(40) == 2), stream_first_images],
    ids=["decode", "check", "check_suspect", "stream"],
)
def test_error_lists_every_unreadable_file(files_and_unreadable_paths, monkeypatch, read):
    monkeypatch.setattr(image_files, "CHECK_TIMEOUT_SECONDS", 0)
    files, unreadable_paths = files_and_unreadable_paths
    with pytest.raises(UnreadableImagesError, match="4 images cannot be read") as error:
        read(files)
    assert {line.split()[0] for line in str(error.value).splitlines()[1:]} == unreadable_paths


def test_error_has_one_line_per_file_and_survives_pickling():
    error = UnreadableImagesError({f"line\nbreak{index}.png": "is corrupt" for index in range(500)})
    assert len(str(error).splitlines()) == 501
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_other_exceptions_are_not_deferred():
    with pytest.raises(ZeroDivisionError):
        run_in_threads(lambda index: 1 / index, 3)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_dataset_error_lists_files_of_all_splits(tmp_path, monkeypatch, is_streamed):
    monkeypatch.setattr(image_files, "MAX_DECODED_IMAGES", 0 if is_streamed else 100)
    paths = [path for split in ("train", "val", "test") for path in write_noise_images(tmp_path / split, a=3, b=3)]
    for path in paths[::5]:
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UnreadableImagesError) as error:
        load_data("folder", tmp_path, size=8)
    assert error.value.reasons.keys() == set(map(str, paths[::5]))
