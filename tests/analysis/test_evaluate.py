"""No image that a run or its parents were trained on is scored."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from image_helpers import get_list_row, save_image, write_noise_images, write_table
from PIL import Image
from run_helpers import interrupt_run
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from longtail.analysis.evaluate import evaluate
from longtail.analysis.trained import load_run
from longtail.engine.training import data_setup
from longtail.storage import legacy
from longtail.storage.result import read_result
from longtail.train import main
from longtail.utils.errors import UserError

pytestmark = pytest.mark.slow

CONFIG = """
data: {name: folder, root: photos, size: 8, augment: none}
model: resnet20
optim: {epochs: 1, batch_size: 16, lr: 0.02, warmup: 0}
runtime: {device: cpu, precision: float32}
"""


def train(output_directory, *arguments, status=0):
    data_setup.load_cached_data.cache_clear()  # as in a new process
    Path("config.yaml").write_text(CONFIG)
    assert main(["config.yaml", *arguments, "--out", output_directory]) == status
    return Path(output_directory)


def count_scored_images(run, *arguments):
    data_setup.load_cached_data.cache_clear()
    return sum(evaluate(Path(run), arguments)["test"]["support"])


def read_split_paths(run, split):
    with Path(run, "split.csv").open() as file:
        return {"/".join(Path(line["path"]).parts[-2:]) for line in csv.DictReader(file) if line["split"] == split}


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("evaluate")
    write_noise_images(directory / "photos", side=16, a=10, b=10)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        train("run")
    return directory


@pytest.fixture(autouse=True)
def working_directory(trained_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained_directory, tmp_path / "work"))
    data_setup.load_cached_data.cache_clear()


def add_images(directory, count=5):
    for image in write_noise_images(Path("new"), side=16, a=count, b=count):
        image.rename(Path(directory, image.parent.name, f"new{image.name}"))


def test_run_logs_and_lists_its_test_images(capsys):
    train("again", "data.holdout=0.2")
    assert "Testing on 4 images: 20% of each class in photos. Validating on 2" in capsys.readouterr().err
    assert Path("again/split.csv").read_text().startswith(f"path,class,split,group\n{Path('photos/a').absolute()}")
    assert [len(read_split_paths("again", split)) for split in ("train", "val", "test")] == [14, 2, 4]


@pytest.mark.parametrize("change", ["renamed", "converted", "resaved"])
def test_trained_images_are_excluded_from_other_data(change):
    for image in list(Path("photos").glob("*/*")):
        target = Path("other", image.parent.name, f"x{image.stem}")
        if change == "resaved":
            save_image(target.with_suffix(".jpg"), Image.open(image).resize((64, 64), Image.NEAREST), quality=90)
        else:
            save_image(target.with_suffix(".png" if change == "renamed" else ".bmp"), Image.open(image))
    shutil.rmtree("photos")
    add_images("other")
    assert count_scored_images("run", "data.root=other") == 4 + 10


def test_data_with_only_trained_images_is_rejected():
    for name in read_split_paths("run", "test"):
        Path("photos", name).unlink()
    with pytest.raises(UserError, match="trained on all 16 images"):
        count_scored_images("run", "data.root=photos")


def test_child_is_not_tested_on_images_of_its_parents():
    train("same", "model.init_from=run")
    assert read_result(Path("same"))["digests"]["data"] == read_result(Path("run"))["digests"]["data"]
    add_images("photos")
    train("child", "model.init_from=run/model.safetensors", "data.subset_seed=1")
    assert len(read_split_paths("child", "test")) == 6 and not read_split_paths("child", "test") & read_split_paths(
        "run", "train"
    )

    shutil.move("photos", "old")
    write_noise_images(Path("unrelated"), a=3, b=3)
    shutil.rmtree("run")
    assert count_scored_images("child", "data.root=old") == 6
    train("grandchild", "model.init_from=child", "data.root=unrelated", "data.size=12")
    assert count_scored_images("grandchild", "data.root=old") == 6


def test_given_test_split_excludes_images_of_a_parent():
    write_noise_images(Path("divided/train"), a=3, b=3)
    shutil.copytree("photos", "divided/test")
    train("child", "model.init_from=run", "data.root=divided")
    assert read_split_paths("child", "test") == read_split_paths("run", "test")


def test_named_list_is_scored():
    write_table(
        Path("train_checked.csv"), "path,label", map(get_list_row, write_noise_images(Path("checked"), a=4, b=3))
    )
    write_table(Path("test.csv"), "path,label", map(get_list_row, write_noise_images(Path("adjacent"), a=1, b=1)))
    assert count_scored_images("run", "data.name=list", "data.root=train_checked.csv") == 7


def test_format1_run_keeps_its_split_and_excludes_its_training_images(monkeypatch):
    with monkeypatch.context() as patch:
        load_data = data_setup.load_data
        patch.setattr(data_setup, "load_data", lambda **keys: load_data(**keys | {"strict": False}))
        train("old")
    test_paths = read_split_paths("old", "test")
    assert test_paths != read_split_paths("run", "test")
    for name in "trained_images.safetensors", "split.csv":
        Path("old", name).unlink()
    Path("old/result.json").write_text(json.dumps(read_result(Path("old")) | {"format": 1}))
    assert {"/".join(Path(path).parts[-2:]) for path in load_run("old").load_data().test.paths} == test_paths

    add_images(shutil.copytree("photos", "grown"))
    assert count_scored_images("old", "data.root=grown") == 4 + 10
    assert read_split_paths(train("child", "model.init_from=old"), "test") == test_paths
    add_images("photos")
    with pytest.raises(UserError, match="is not what"):
        count_scored_images("old", "data.root=photos")
    train("refused", "model.init_from=old", status=2)


def test_unfinished_format1_run_resumes_on_its_split(cli, monkeypatch):
    arguments = "config.yaml", "optim.epochs=2", "runtime.checkpoint_seconds=0", "--out", "old"
    with monkeypatch.context() as patch:
        patch.setattr(legacy, "_is_format1_run", lambda directory: True)
        interrupt_run(cli, *arguments, after=1)
    test_paths = read_split_paths("old", "test")
    Path("old/trained_images.safetensors").unlink()
    with safe_open("old/checkpoint.safetensors", "np") as file:
        header = json.dumps(json.loads(file.metadata()["longtail"]) | {"format": 1})
    save_file(load_file("old/checkpoint.safetensors"), "old/checkpoint.safetensors", {"longtail": header})

    assert "resuming after epoch 1" in cli(*arguments).err
    assert read_split_paths("old", "test") == test_paths != read_split_paths("run", "test")
    assert count_scored_images("old") == 4
    cli(*arguments, "--fresh")
    assert read_split_paths("old", "test") == read_split_paths("run", "test")


def test_padded_12_bit_images_are_predicted_as_in_training():
    generator = np.random.RandomState(0)
    for k in range(40):
        pixels = generator.randint(400, 460, (8, 24))
        pixels[:, :6] += 160 * (k % 2)  # the class shows only at the left end
        save_image(Path("wide", "ab"[k % 2], f"{k}.png"), pixels.astype("u2"))
    result = read_result(train("padded", "data.root=wide", "data.fit=pad", "optim.epochs=12"))
    assert (result["input"]["fit"], result["input"]["levels"]) == ("pad", [400, 619])
    assert result["test"]["accuracy"] > 90
    assert all(path.parent.name == name for path, name, _ in load_run("padded").predict("wide"))


def test_reencoded_copy_is_excluded_next_to_its_original():
    write_noise_images(Path("divided/train"), a=1, b=1)
    shutil.copytree("photos", "divided/test")
    image = Path("divided/test", min(read_split_paths("run", "train")))
    save_image(image.with_suffix(".jpg"), Image.open(image), quality=95)
    assert count_scored_images("run", "data.root=divided") == 4
