"""data.folds: every image is scored once, by a model that was not trained on it."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from image_helpers import generate_burst, save_image, write_noise_images
from run_helpers import interrupt_run, load_result, snapshot_run
from safetensors.torch import load_file

from longtail.analysis.trained import load_run
from longtail.datasets import load_data
from longtail.engine.training.trainer import Trainer
from longtail.utils.predictions import read_predictions

pytestmark = pytest.mark.slow

THREE_FOLDS = ["data.name=folder", "data.root=photos", "data.size=8", "data.folds=3"]
HEAD_ONLY = ["model.tune=head", "model.cosine_scale=25", "loss=balanced_softmax"]


@pytest.fixture
def image_paths(tiny, tmp_path):
    return write_noise_images(tmp_path / "photos", fox=9, owl=6, yak=3, emu=1)


def load_split_rows(run_directory):
    with Path(run_directory, "split.csv").open() as file:
        return list(csv.DictReader(file))


def test_related_images_share_a_fold_and_a_test_split_disables_folds(tmp_path):
    for scene in range(12):
        for shot, image in enumerate(generate_burst(scene, 3)):
            save_image(tmp_path / f"train/{scene % 2}/{scene}_{shot}.png", image)
    data = load_data("folder", tmp_path / "train", size=16, folds=3)
    scenes = [Path(path).name.partition("_")[0] for path in data.train.paths]
    assert len(set(zip(scenes, data.folds, strict=True))) == 12
    assert np.bincount(data.folds).tolist() == [12] * 3
    assert load_data("folder", tmp_path / "train", size=16, folds=50).folds.max() == 11
    write_noise_images(tmp_path / "test", **{"0": 2, "1": 2})
    assert load_data("folder", tmp_path, size=16, folds=3).folds is None


def test_each_model_trains_on_all_images_outside_the_held_out_fold(tiny, cli, image_paths, monkeypatch):
    images_by_trainer, step = {}, Trainer.step

    def record_step(trainer, batch):
        images_by_trainer.setdefault(trainer, set()).update(image.numpy().tobytes() for image in batch.images)
        return step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", record_step)
    output = cli(tiny, *THREE_FOLDS, "data.augment=none", "optim.epochs=1", "--out", "run")
    assert "3 folds" in output.err and "emu" in output.err
    data, rows = load_data("folder", "photos", size=8, folds=3), load_split_rows("run")
    pixels = {path: image.tobytes() for path, image in zip(data.train.paths, data.train.images, strict=True)}
    assert sorted(row["path"] for row in rows) == sorted(map(str, image_paths))
    expected = [{pixels[row["path"]] for row in rows if row["fold"] != fold} for fold in ("0", "1", "2", "none")]
    assert list(images_by_trainer.values()) == expected
    assert load_result("run")["class_counts"] == [1, 9, 6, 3] and load_result("run")["test"]["support"] == [0, 9, 6, 3]


def test_class_means_exclude_the_held_out_fold(tiny, cli, image_paths):
    cli(tiny, *THREE_FOLDS, *HEAD_ONLY, "optim.epochs=0", "--out", "run")
    run, predictions = load_run("run"), read_predictions("run")["test"]
    train = run.load_data().train
    features = run.extract_split_features(train)
    folds = np.array([int(row["fold"] or -1) for row in load_split_rows("run")])
    for row, index in enumerate(np.flatnonzero(folds >= 0)):
        is_training = folds != folds[index]
        classes = np.unique(train.labels[is_training])
        means = np.stack([features[is_training & (train.labels == class_index)].mean(0) for class_index in classes])
        cosines = means @ features[index] / np.linalg.norm(means, axis=1) / np.linalg.norm(features[index])
        actual = predictions.probabilities[row, classes]
        np.testing.assert_allclose(actual / actual.sum(), torch.tensor(25 * cosines).softmax(0), atol=1e-3)
        assert predictions.labels[row] == train.labels[index]


@pytest.mark.parametrize("overrides", [HEAD_ONLY, ["optim.ema=0.5", "data.holdout=0.2"]], ids=["head", "all"])
def test_folds_resume_exactly_and_no_command_scores_training_images(tiny, cli, image_paths, overrides):
    argv = [tiny, *THREE_FOLDS, *overrides, "optim.epochs=2", "runtime.checkpoint_seconds=0"]
    cli(*argv, "--out", "run")
    interrupt_run(cli, *argv, "--out", "resumed", after=1)
    assert "resuming" in cli(*argv, "--out", "resumed").err
    assert snapshot_run("resumed") == snapshot_run("run")
    assert any(name.startswith("fold2.model.linear") for name in load_file("run/folds.safetensors"))

    cli("refit", "run", "nearest_mean", "tau_norm", "tau=0")
    assert load_result("run/refit/nearest_mean")["test"]["per_class"][0] is None  # the only emu is never scored
    refit_predictions = read_predictions(next(Path("run/refit").glob("tau_norm*")))["test"]
    assert np.array_equal(read_predictions("run")["test"].labels, refit_predictions.labels)
    for directory in ("run", "run/refit/nearest_mean"):
        for data_overrides in ([], ["data.root=photos"]):
            output = cli("evaluate", directory, *data_overrides)
            assert "cross-valid" in output.err
            assert f"{load_result(directory)['test']['balanced_accuracy']:.2f}" in output.out


def test_images_that_a_parent_trained_on_are_not_scored(tiny, cli, image_paths, tmp_path):
    assert "data.folds=0" in cli(tiny, *THREE_FOLDS, f"model.init_from={tiny}", status=2).err
    cli(tiny, *THREE_FOLDS, "optim.epochs=0", "--out", "parent")
    assert "trained on" in cli(tiny, *THREE_FOLDS, "model.init_from=parent", status=2).err
    new_paths = set(write_noise_images(tmp_path / "photos", fox=12, owl=8)) - set(image_paths)
    cli(tiny, *THREE_FOLDS, "model.init_from=parent", "optim.epochs=1", "--out", "child")
    rows = load_split_rows("child")
    assert len(rows) == 24 and {row["path"] for row in rows if row["fold"]} == set(map(str, new_paths))
