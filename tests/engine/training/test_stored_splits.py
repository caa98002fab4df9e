"""A stored run keeps its split where the current rules would split its data differently."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from image_helpers import generate_variants, get_list_row, save_image, write_noise_images, write_table
from run_helpers import count_trained_epochs, interrupt_run, load_result

from longtail.analysis.evaluate import evaluate
from longtail.analysis.trained import load_run
from longtail.datasets.split_file import read_split_file, write_split_file
from longtail.datasets.splitting.splitter import SplitRules
from longtail.engine.training import data_setup
from longtail.storage.legacy import FORMAT2_SPLIT_RULES, select_format2_group_columns

pytestmark = pytest.mark.slow

DIRECTORY_OVERRIDES = ["data.name=folder", "data.root=photos", "data.size=8"]
CASES = {
    "imbalanced holdout": [*DIRECTORY_OVERRIDES, "data.imbalance=exp", "data.factor=2", "data.holdout=0.2"],
    "folds": [*DIRECTORY_OVERRIDES, "data.folds=2"],
    "npz": ["data.name=npz", "data.root=photos.npz"],
}


def write_variants(scene_count):
    """Write three variants per scene as a directory, and as an npz file whose test images are variants too."""
    images = np.array([image for scene in range(scene_count) for image in generate_variants(scene, 3, (16, 16))])
    labels, is_test = np.arange(len(images)) // 3 % 2, np.isin(np.arange(len(images)), [0, 3, 6, 9])
    for index, image in enumerate(images):
        save_image(Path("photos", str(labels[index]), f"{index}.png"), image)
    arrays = {"train_images": images[~is_test], "train_labels": labels[~is_test]}
    np.savez("photos.npz", **arrays, test_images=images[is_test], test_labels=labels[is_test])
    data_setup.load_cached_data.cache_clear()


def remove_group_column(directory):
    if (path := Path(directory, "split.csv")).exists():
        write_split_file(path, [row._replace(group_id=None) for row in read_split_file(path)])


@pytest.mark.parametrize("case", CASES)
def test_format2_run_resumes_and_finishes_on_stored_split(tiny, cli, monkeypatch, case):
    write_variants(16)
    argv = tiny, *CASES[case], "data.holdout=0" if case == "npz" else "seed=0", "optim.epochs=2", "--out", "run"
    with monkeypatch.context() as patch:
        load_data, rules = data_setup.load_data, SplitRules(**FORMAT2_SPLIT_RULES)
        patch.setattr(data_setup, "load_data", lambda **keys: load_data(**keys | {"rules": rules}))
        interrupt_run(cli, *argv, "runtime.checkpoint_seconds=0", after=1)
    remove_group_column("run")
    data_setup.load_cached_data.cache_clear()

    assert count_trained_epochs(cli(*argv)) == 1
    assert count_trained_epochs(cli(*argv)) == 0
    run = load_run("run")
    assert (
        run.load_data().digest == load_result("run")["digests"]["data"] != data_setup.load_run_data(run.config).digest
    )
    assert evaluate(Path("run"))["test"]["confusion"] == load_result("run")["test"]["confusion"]
    write_variants(18)
    assert "data changed" in cli(*argv, status=2).err


def test_groups_and_overlap_are_restored_with_and_without_the_group_column(tiny, cli):
    paths = write_noise_images(Path("p"), a=8, b=8)
    patients, splits = "12345566" * 2, (["train"] * 5 + ["test"] * 3) * 2
    rows = map(",".join, zip(map(get_list_row, paths), patients, splits, strict=True))
    write_table(Path("all.csv"), "path,label,patient,split", rows)
    cli(tiny, "data.name=list", "data.root=all.csv", "data.size=8", "optim.epochs=0", "--out", "run")
    remove_group_column(shutil.copytree("run", "older"))

    def assert_restored(directory):
        test = load_run(directory).load_data().test
        assert test.overlaps_train.tolist() == [True, False, False] * 2
        assert (test.group_ids == test.group_ids[1]).tolist() == [False, True, True] * 2

    assert_restored("older")
    Path("all.csv").unlink()
    assert_restored("run")


def test_group_column_that_is_added_later_is_a_change(tiny, cli):
    rows = [get_list_row(path) for path in write_noise_images(Path("p"), a=10, b=10)]
    write_table(Path("all.csv"), "path,label", rows)
    argv = tiny, "data.name=list", "data.root=all.csv", "data.size=8", "optim.epochs=0", "--out", "run"
    cli(*argv)
    remove_group_column("run")
    write_table(Path("all.csv"), "path,label,patient", (f"{row},{index // 5}" for index, row in enumerate(rows)))
    data_setup.load_cached_data.cache_clear()
    assert "data changed" in cli(*argv, status=2).err


def test_format2_group_columns():
    assert select_format2_group_columns(["Patient ID", "location", "video", "video_id"]) == ("Patient ID", "video_id")
    assert select_format2_group_columns(["subdirectory"]) == "none"
