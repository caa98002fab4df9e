"""refit, evaluate, predict and load_run, on tiny runs trained from image files."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from longtail.analysis.evaluate import evaluate
from longtail.analysis.refit import METHODS
from longtail.analysis.trained import TrainedRun, load_run
from longtail.engine.config import grid
from longtail.engine.training.data_setup import load_cached_data
from longtail.models import find_model
from longtail.storage.result import read_result
from longtail.train import main
from longtail.utils.errors import UserError
from longtail.utils.files import PACKAGE_ROOT

pytestmark = pytest.mark.slow

COUNTS = {"train": [50, 5, 1], "test": [4, 3, 2]}
NAMES = ["=1+1", "b, c", "猫"]
SETTINGS = ["model.name=resnet20", "optim.epochs=2", "optim.batch_size=16", "optim.lr=0.02", "runtime.device=cpu"]
CONFIGS = PACKAGE_ROOT / "configs"


def make_arrays(split):
    """Return images and labels. Each class is noise with one bright channel."""
    labels = np.repeat(range(3), COUNTS[split])
    noise = np.random.default_rng(len(labels)).integers(100, size=(len(labels), 8, 8, 3))
    return (noise + 150 * np.eye(3)[labels, None, None]).astype(np.uint8), labels


def write_class_directories(root, split, names=NAMES):
    for index, (image, label) in enumerate(zip(*make_arrays(split), strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[label] / f"{index}.png")


def get_count_metrics(result):
    """Return the test metrics that come from counts. Those from probabilities vary slightly with the batch size."""
    return {key: value for key, value in result["test"].items() if not key.endswith(("ece", "nll", "auroc", "auprc"))}


def refit(directory, arguments, status=0):
    assert main(["refit", str(directory), *arguments]) == status


def train(directory, *settings):
    (directory.parent / "empty.yaml").write_text("seed: 0")
    assert main([str(directory.parent / "empty.yaml"), *SETTINGS, *settings, "--out", str(directory)]) == 0
    return directory


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained") / "photos"
    for split in COUNTS:
        write_class_directories(root / split, split)
    return root


@pytest.fixture(scope="module")
def trained_run(photos):
    return train(photos.parent / "run", "data.name=folder", f"data.root={photos}", "data.size=8")


@pytest.fixture
def run(trained_run, tmp_path):
    """Return a copy of the run, which a test may modify."""
    return shutil.copytree(trained_run, tmp_path / "moved")


def test_folder_list_and_npz_give_the_same_run(trained_run, photos):
    for split in COUNTS:
        files = sorted((photos / split).glob("*/*.png"))
        rows = [("path", "label"), *((path.relative_to(photos), path.parent.name) for path in files)]
        with (photos / f"{split}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)
    npz = photos.parent / "photos.npz"
    np.savez(
        npz,
        **{f"{split}_{part}": make_arrays(split)[i] for split in COUNTS for i, part in enumerate(["images", "labels"])},
    )
    for name, *settings in (["list", f"data.root={photos}", "data.size=8"], ["npz", f"data.root={npz}"]):
        other = train(photos.parent / name, f"data.name={name}", *settings)
        assert read_result(other)["test"] == read_result(trained_run)["test"]
        torch.testing.assert_close(
            *(load_file(path / "model.safetensors") for path in (other, trained_run)), rtol=0, atol=0
        )


def test_every_refit_is_written_and_saved_heads_reproduce_their_metrics(run):
    refit(run, ["subsets=2", "rounds=2"])
    directories = sorted(path.parent for path in run.glob("refit/*/result.json"))
    assert sorted(read_result(directory)["refit"]["method"] for directory in directories) == sorted(METHODS)
    for directory in directories:
        result = read_result(directory)
        assert result["config"] == read_result(run)["config"] and "best_test_epoch" not in result
        if result["refit"]["method"] in ("decision_tree", "easy_ensemble", "one_class_svm"):
            with pytest.raises(UserError, match="no saved head"):
                load_run(directory)
        elif result["refit"]["method"] in ("smote", "crt", "threshold"):
            assert get_count_metrics(evaluate(directory)) == get_count_metrics(result)
    assert read_result(run / "refit/oversample")["test"]["balanced_accuracy"] == 100


def test_features_are_cached_until_the_weights_change(run, monkeypatch):
    computed, extract_features = [], TrainedRun.extract_split_features
    monkeypatch.setattr(
        TrainedRun, "extract_split_features", lambda *arguments: computed.append(1) or extract_features(*arguments)
    )
    refit(run, ["tau_norm"])
    refit(run, ["tau_norm", "tau=0.5"])
    assert len(computed) == 2  # train and test
    assert [
        read_result(run / "refit" / name)["refit"]["options"]["tau"] for name in ("tau_norm", "tau_norm-tau_0.5")
    ] == ["auto", 0.5]

    weights = load_file(run / "model.safetensors")
    save_file(weights | {"conv1.weight": -weights["conv1.weight"]}, run / "model.safetensors")
    refit(run, ["tau_norm"])
    (run / "refit/features.safetensors").write_bytes(b"cut off")
    refit(run, ["tau_norm"])
    assert len(computed) == 6


def test_changed_data_is_rejected_and_moved_data_is_accepted(run, photos, tmp_path, capsys):
    moved = shutil.copytree(photos, tmp_path / "photos")
    refit(run, ["tau_norm", f"data.root={moved}"])
    next((moved / "train" / NAMES[0]).iterdir()).unlink()
    load_cached_data.cache_clear()
    refit(run, ["tau_norm", f"data.root={moved}"], status=2)
    assert "is not what" in capsys.readouterr().err


def test_rejected_refit_does_not_stop_the_others(run, capsys):
    refit(run, ["threshold", "tau_norm", "target=[1]"], status=2)
    assert "threshold: target" in capsys.readouterr().err
    assert [path.parent.name for path in run.glob("refit/*/result.json")] == ["tau_norm"]


def test_threshold_does_not_change_a_balanced_run(run):
    result = read_result(run)
    result["config"]["schedule"] = {"name": "reweight"}
    result["config"]["class_weights"]["rule"] = "inverse"
    (run / "result.json").write_text(json.dumps(result))
    refit(run, ["threshold"])
    assert load_run(run / "refit/threshold").head.ratios == pytest.approx([1, 1, 1], abs=1e-3)


@pytest.mark.parametrize("loss", ["ldam", "sigmoid_focal"])
def test_refits_with_other_heads_and_a_holdout(photos, tmp_path, loss):
    settings = f"data.root={photos}", "data.size=8", "data.holdout=0.2", f"loss.name={loss}", "optim.epochs=1"
    run = train(tmp_path / "run", "data.name=folder", *settings)
    assert get_count_metrics(evaluate(run)) == get_count_metrics(read_result(run))
    refit(run, ["crt", "threshold", "tau_norm"])
    for method in ("crt", "threshold", "tau_norm"):
        result = read_result(run / "refit" / method)
        assert result["val"]["support"] == [10, 1, 0]
        assert get_count_metrics(evaluate(run / "refit" / method)) == get_count_metrics(result)


def test_other_data_is_matched_by_class_name_and_leaves_the_result_unchanged(run, tmp_path):
    before = (run / "result.json").read_bytes()
    write_class_directories(tmp_path / "new", "test")
    shutil.rmtree(tmp_path / "new" / NAMES[0])
    test = evaluate(run, [f"data.root={tmp_path / 'new'}"])["test"]
    assert test["support"] == [0, 3, 2]
    assert test["confusion"] == [cell for cell in read_result(run)["test"]["confusion"] if cell[0] > 0]
    assert (run / "result.json").read_bytes() == before
    assert [json.loads(path.read_text())["test"] for path in run.glob("evaluations/*.json")] == [test]

    (tmp_path / "new" / NAMES[1]).rename(tmp_path / "new" / "dog")
    with pytest.raises(UserError, match="no classes called dog"):
        evaluate(run, [f"data.root={tmp_path / 'new'}"])
    with pytest.raises(UserError, match=r"optim\.lr"):
        evaluate(run, ["optim.lr=1"])
    with pytest.raises(UserError, match="trained at 8"):
        evaluate(run, ["data.size=16"])


def test_moved_undivided_data_keeps_its_test_split(photos, tmp_path):
    run = train(tmp_path / "run", "data.name=folder", f"data.root={photos / 'train'}", "data.size=8", "optim.epochs=1")
    moved = shutil.copytree(photos / "train", tmp_path / "moved")
    assert get_count_metrics(evaluate(run, [f"data.root={moved}"])) == get_count_metrics(read_result(run))


def test_predict_matches_the_plain_model(run, photos, capsys, monkeypatch):
    monkeypatch.setattr(TrainedRun, "batch_size", 4)
    monkeypatch.setattr(TrainedRun, "load_data", None)
    model = find_model("resnet20")(3, "linear").eval()
    model.load_state_dict(load_file(run / "model.safetensors"))
    mean, std = (torch.tensor(read_result(run)["input"][key]) for key in ("mean", "std"))
    images = make_arrays("test")[0]
    expected = model(((torch.from_numpy(images) / 255 - mean) / std).permute(0, 3, 1, 2)).softmax(1).detach().numpy()
    exact = load_run(run, {"runtime.precision": "float32", "runtime.device": "cpu"})
    assert exact.probabilities(images) == pytest.approx(expected, abs=1e-4)

    assert main(["predict", str(run), str(photos / "test")]) == 0
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header == ["path", "class", "probability"]
    assert [row[0] for row in rows] == sorted(map(str, photos.glob("test/*/*.png")))
    assert [row[1] for row in rows] == [["'=1+1", "b, c", "猫"][label] for label in expected.argmax(1)]
    assert [float(row[2]) for row in rows] == pytest.approx(expected.max(1), abs=0.03)


@pytest.mark.parametrize("content", [None, b"no image"])
def test_predict_names_a_missing_or_corrupt_image(run, tmp_path, capsys, content):
    if content:
        (tmp_path / "x.png").write_bytes(content)
    assert main(["predict", str(run), str(tmp_path / "x.png")]) == 2
    output = capsys.readouterr()
    assert "x.png" in output.err and not output.out


@pytest.mark.parametrize(
    ("name", "rate"),
    {
        "folder": 0.01,
        "ham10000": 0.01,
        "places_lt": 0.01,
        "tiny_imagenet": 0.1,
        "inaturalist2018": 0.1,
        "imagenet_lt": 0.2,
    }.items(),
)
def test_example_configs_are_valid(name, rate):
    assert grid.load_grid_cells(CONFIGS / f"examples/{name}.yaml")[0].config.optim.lr == rate


def test_baselines_accept_another_data_set_and_factor():
    cells = grid.load_grid_cells(CONFIGS / "tables/baselines.yaml", ["data.name=cifar100", "data.factor=50", "seed=0"])
    assert {(cell.config.data.name, cell.config.data.factor) for cell in cells} == {("cifar100", 50)}
    assert len({repr(cell.config) for cell in cells}) == len(cells) > 10
