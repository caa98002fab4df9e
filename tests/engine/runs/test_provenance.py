"""A stored run after an edit to its code or data: the commands notice the edit, and name it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from image_helpers import get_list_row, save_image, write_noise_images, write_table
from run_helpers import count_trained_epochs, load_result

from longtail.datasets.images import image_files
from longtail.engine.runs import source_files
from longtail.engine.training.data_setup import load_cached_data
from longtail.losses import LDAMLoss

pytestmark = pytest.mark.slow

FOLDER_SOURCE = "data.name=folder", "data.root=photos", "data.size=8"


@pytest.fixture
def train(tiny, cli):
    def run_command(*arguments, status=0):
        load_cached_data.cache_clear()  # as in a new process
        return cli(tiny, "optim.epochs=1", *arguments, "--out", "run", status=status)

    return run_command


@pytest.fixture
def edit_source(monkeypatch):
    """Return a function that replaces text in the source that the code identity reads for a module."""

    def edit(module_name, old, new):
        spec, source = source_files._loaded_sources[module_name]
        assert old.encode() in source
        monkeypatch.setitem(
            source_files._loaded_sources, module_name, (spec, source.replace(old.encode(), new.encode()))
        )

    return edit


def test_changed_activation_is_rejected_by_every_command(train, cli, monkeypatch):
    train()
    cli("refit", "run", "tau_norm")  # caches the features
    image = save_image(Path("image.png"), np.zeros((8, 8, 3), np.uint8))
    monkeypatch.setattr(torch.nn.functional, "relu", torch.nn.functional.silu)
    for command, *arguments in ["evaluate"], ["predict", image], ["refit", "crt"], ["export", "--features", "x.npz"]:
        output = cli(command, "run", *arguments, status=2)
        assert "longtail.models.resnet" in output.err and "reference.safetensors" in output.err and not output.out
    assert "no longer computes" in cli("evaluate", "run/refit/tau_norm", status=2).err


def test_changed_logit_scale_is_rejected(train, cli, monkeypatch):
    train("loss=ldam")
    monkeypatch.setattr(LDAMLoss, "logits", lambda loss, outputs: outputs)
    assert "longtail.losses.ldam" in cli("evaluate", "run", status=2).err


def test_edit_that_changes_no_output_blocks_only_a_run_without_reference_outputs(train, cli, edit_source):
    train()
    edit_source("longtail.models.resnet", "class CifarResNet", "EDITED = True\nclass CifarResNet")
    cli("evaluate", "run")
    Path("run/reference.safetensors").unlink()
    assert "models/resnet.py" in cli("evaluate", "run", status=2).err
    train("--reuse")
    cli("evaluate", "run")


def test_enabling_and_reverting_tf32_is_noticed_with_the_file_name(train, edit_source):
    train()
    edit_source("longtail.engine.training.device", "allow_tf32 = False", "allow_tf32 = True")
    assert "Changed code: engine/training/device.py." in train(status=2).err
    train("--fresh")
    edit_source("longtail.engine.training.device", "allow_tf32 = True", "allow_tf32 = False")
    assert "Changed code: engine/training/device.py." in train(status=2).err


def test_repainted_centre_of_a_streamed_tiff_is_noticed(train, cli, monkeypatch):
    monkeypatch.setattr(image_files, "MAX_DECODED_IMAGES", 0)
    images = np.random.default_rng(0).integers(256, size=(8, 64, 64, 3), dtype=np.uint8)
    paths = [Path("photos", split, name, f"{k}.tif") for split in ("train", "test") for name in "ab" for k in (0, 1)]
    for path, image in zip(paths, images, strict=True):
        save_image(path, image)
    train(*FOLDER_SOURCE)
    images[0, 24:40, 24:40] = 0
    save_image(paths[0], images[0])
    assert "The image files changed" in train(*FOLDER_SOURCE, status=2).err
    assert "is not what" in cli("evaluate", "run", status=2).err


@pytest.mark.parametrize("is_streamed", [False, True])
def test_added_images_outdate_training_but_not_evaluation(train, cli, monkeypatch, is_streamed):
    if is_streamed:
        monkeypatch.setattr(image_files, "MAX_DECODED_IMAGES", 0)
    write_noise_images(Path("photos"), a=10, b=5)
    train(*FOLDER_SOURCE)
    write_noise_images(Path("photos"), a=14, c=3)
    assert train(*FOLDER_SOURCE, status=2).err.startswith("error: The data ")
    output = cli("evaluate", "run")
    assert "3 images: the test split in run/split.csv" in output.err
    assert f"accuracy {load_result('run')['test']['accuracy']:.2f}%" in output.out
    shutil.move("photos", "moved")
    cli("refit", "run", "tau_norm", "data.root=moved")


@pytest.mark.parametrize("change", ["none", "row removed", "label", "group", "split"])
def test_edited_list_is_noticed(train, change):
    rows = [get_list_row(path) for path in write_noise_images(Path("photos"), a=10, b=10)]
    header, column = "path,label,patient", [f"p{index}" for index in range(20)]
    if change == "split":
        header, column = "path,label,split", ["train", "test"] * 10
    overrides = "data.name=list", "data.root=images.csv", "data.size=8"
    write_table(Path("images.csv"), header, map(",".join, zip(rows, column, strict=True)))
    train(*overrides)
    if change == "row removed":
        del rows[0], column[0]
    elif change == "label":
        rows[0] = rows[0].replace(",a", ",b")
    elif change == "group":
        column = [f"p{index // 5}" for index in range(20)]
    elif change == "split":
        column[0] = "test"
    write_table(Path("images.csv"), header, map(",".join, zip(rows, column, strict=True)))
    if change == "none":
        assert count_trained_epochs(train(*overrides)) == 0
    else:
        assert "The data changed" in train(*overrides, status=2).err
