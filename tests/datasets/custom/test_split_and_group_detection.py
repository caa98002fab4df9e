"""Tests of the detection of splits and groups from column, directory and file names."""

from pathlib import Path

import pytest
from image_helpers import are_groups_intact, get_list_row, get_split_by_path, write_noise_images, write_table

from longtail.datasets import load_data

pytestmark = pytest.mark.slow


def load(root, name="list", **keys):
    return load_data(name, root, size=8, **keys)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_noise_images(tmp_path_factory.mktemp("forms") / "p", fox=15, owl=15)


def load_with_columns(images, header, cells, **keys):
    """Load a list of `images` with the extra columns `header`, whose values cycle through `cells`."""
    rows = [f"{get_list_row(image)},{cells[k % len(cells)]}" for k, image in enumerate(images)]
    return load(write_table(images[0].parents[2] / "all.csv", f"path,label,{header}", rows), **keys)


@pytest.mark.parametrize(
    "column",
    ["patient_code", "anon_patient_id", "ID patient", "pid", "subj", "StudyInstanceUID", "slide_no", "video_id"],
)
def test_group_column_is_detected(images, column):
    data = load_with_columns(images, column, [f"P{k}" for k in range(5)])
    assert are_groups_intact(data, lambda path: int(Path(path).stem) % 5) and len(data.test) == 6


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("animal", ["a", "b"]),
        ("study_id", ["7"]),
        ("patient_age", ["1", "2"]),
        ("status", ["valid", ""]),
        ("valid", "01"),
    ],
)
def test_unrelated_columns_are_ignored(images, column, cells):
    assert get_split_by_path(load_with_columns(images, column, cells)) == get_split_by_path(
        load(images[0].parents[1], "folder")
    )


@pytest.mark.parametrize(
    ("column", "test", "train"),
    [
        ("mode", "test", "trainval"),
        ("stage", "hold-out", "train"),
        ("phase", "eval", "train"),
        ("dataset", "Test set", "training_set"),
        ("holdout", "1", "0"),
        ("in_test", "x", ""),
        ("is_test", "Y", "N"),
        ("is_train", "F", "T"),
    ],
)
def test_split_column_is_detected(images, column, test, train):
    data = load_with_columns(images, column, [test, train, train])
    assert data.test.paths.tolist() == list(map(str, images[::3])) and len(data.train) == 20


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("split", ["test", "eval", "train"]),
        ("split", ["holdout", "valid", "train"]),
        ("is_val,is_test", ["0,1", "1,0", "0,0"]),
        ("train,val,test", ["0,0,1", "0,1,0", "1,0,0"]),
    ],
)
def test_columns_assign_three_splits(images, header, cells):
    expected = {str(image): ["test", "val", "train"][k % 3] for k, image in enumerate(images)}
    assert get_split_by_path(load_with_columns(images, header, cells)) == expected


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("type", ["Training", "PublicTest"]),
        ("cohort", ["derivation", "validation"]),
        ("partition", "012"),
        ("is_test", "0?"),
    ],
)
def test_ambiguous_split_column_raises(images, column, cells):
    with pytest.raises(ValueError, match=f"in the column {column}, which seems to mark splits"):
        load_with_columns(images, column, cells)
    assert len(load_with_columns(images, column, cells, split_column="none").test) == 6


def test_one_hot_labels_are_not_inferred_next_to_diagnosis_column(tmp_path):
    rows = [
        f"{get_list_row(image)},{k % 2},{1 - k % 2}"
        for k, image in enumerate(write_noise_images(tmp_path / "p", a=4, b=4))
    ]
    with pytest.raises(ValueError, match=r"Select the labels with data\.label_column"):
        load(write_table(tmp_path / "all.csv", "path,diagnosis,male,female", rows))
    assert load(write_table(tmp_path / "all.csv", "path,site,bus,train", rows)).class_names == ["bus", "train"]


def test_stray_quotes_before_id_column_raise(tmp_path):
    notes = {1: '"blurry', 4: 'about 5"'}
    rows = [f"{notes.get(k, 'ok')},{k},{k % 2}" for k, _ in enumerate(write_noise_images(tmp_path, scans=8))]
    with pytest.raises(ValueError, match="line 3 opens a quote"):
        load(write_table(tmp_path / "all.csv", "note,id,label", rows))


def test_missing_file_is_not_resolved_in_another_directory(tmp_path):
    images = write_noise_images(tmp_path / "p", a=3, b=3)
    write_noise_images(tmp_path / "masks/p", a=1)
    images[0].unlink()
    with pytest.raises(ValueError, match=r"line 2 names the image p/a/0\.png, which does not exist"):
        load(write_table(tmp_path / "all.csv", "path,label", map(get_list_row, images)))


@pytest.mark.parametrize("name", ["labelsTest.csv", "mytest.txt", "test.xlsx", "held-out.json"])
def test_unused_test_list_is_reported(tmp_path, name):
    file = write_table(
        tmp_path / "train.csv", "path,label", map(get_list_row, write_noise_images(tmp_path / "p", a=2, b=2))
    )
    for path in (tmp_path / name, tmp_path / "p" / name, tmp_path / "latest.csv"):
        path.touch()
    assert (
        f"Not used: {name} (" in load(file).summary and f"Not used: {name} (" in load(tmp_path / "p", "folder").summary
    )


@pytest.mark.parametrize(("train", "test"), [("training_data", "eval_data"), ("mytrain", "mytest"), ("trn", "tst")])
def test_split_like_directories_are_rejected_as_classes(tmp_path, train, test):
    write_noise_images(tmp_path / train, a=2, b=2)
    write_noise_images(tmp_path / test, a=1, b=1)
    with pytest.raises(ValueError, match="look like splits") as error_info:
        load(tmp_path, "folder")
    assert f"data.root={tmp_path / train} data.test={tmp_path / test}" in str(error_info.value)
    assert load(tmp_path / train, "folder", test=str(tmp_path / test)).class_counts == [2, 2]


def test_splits_inside_class_directories_are_detected(tmp_path):
    images = write_noise_images(tmp_path / "fox", train=6, test=4) + write_noise_images(
        tmp_path / "owl", train=5, test=5
    )
    assert get_split_by_path(load(tmp_path, "folder")) == {str(image): image.parent.name for image in images}
    assert (
        len(load(tmp_path, "folder", strict=False).test) == len(load(tmp_path, "folder", split_column="none").test) == 4
    )
    write_noise_images(tmp_path, fox=1)
    with pytest.raises(ValueError, match=r"0\.png is in none of them"):
        load(tmp_path, "folder")


def test_sole_subdirectory_of_one_class_is_not_a_group(tmp_path):
    write_noise_images(tmp_path / "fox", images=10)
    write_noise_images(tmp_path, owl=10)
    assert load(tmp_path, "folder").class_counts == [8, 8]


@pytest.mark.parametrize(
    ("directories", "get_label"),
    [
        (["fox", "owl"], lambda k: k // 24),
        (["fox", "owl"], lambda k: ["fox", "owl"][(k // 24 + (k % 3 == 0)) % 2]),
        (["scans", "scans"], lambda k: k % 2),
    ],
    ids=["numbered classes", "corrected labels", "no class directories"],
)
def test_subdirectories_in_list_paths_are_groups(tmp_path, directories, get_label):
    images = [
        image for k in range(16) for image in write_noise_images(tmp_path / directories[k // 8], **{f"patient{k}": 3})
    ]
    rows = [f"{image},{get_label(k)}" for k, image in enumerate(images)]
    assert are_groups_intact(
        load(write_table(tmp_path / "all.csv", "path,label", rows)), lambda path: Path(path).parent
    )


@pytest.mark.parametrize(
    ("train", "test"),
    [("train", "test"), ("train_images", "test_images"), ("a/Training", "b/Testing"), ("train2017", "val2017")],
)
@pytest.mark.parametrize("numbered", [False, True])
def test_splits_in_list_paths_are_detected(tmp_path, train, test, numbered):
    train_images, test_images = (
        write_noise_images(tmp_path / train, bus=6, train=5),
        write_noise_images(tmp_path / test, bus=4, train=5),
    )
    rows = [
        f"{image},{len(image.parent.name) if numbered else image.parent.name}" for image in train_images + test_images
    ]
    file = write_table(tmp_path / "all.csv", "path,label", rows)
    assert get_split_by_path(load(file)) == dict.fromkeys(map(str, train_images), "train") | dict.fromkeys(
        map(str, test_images), "test"
    )
    assert len(load(file, split_column="none").test) == len(load(file, strict=False).test) == 4


def test_list_path_outside_split_directories_raises(tmp_path):
    images = [
        image
        for directory in ("train", "test", "more")
        for image in write_noise_images(tmp_path / directory, fox=3, owl=3)
    ]
    with pytest.raises(ValueError, match=r"more/fox/0\.png is in none of them"):
        load(write_table(tmp_path / "all.csv", "path,label", map(get_list_row, images)))


def test_class_directories_containing_split_names_are_not_splits(tmp_path):
    images = write_noise_images(tmp_path / "p", toy_train=10, blood_test=10)
    rows = [f"{image},{k // 10}" for k, image in enumerate(images)]
    assert load(write_table(tmp_path / "all.csv", "path,label", rows)).class_counts == [8, 8]


def rename_images(images, get_name):
    return [image.rename(image.with_name(f"{get_name(k)}.png")) for k, image in enumerate(images)]


@pytest.mark.parametrize(
    "template", ["person{}_virus_{}", "sub-{:02}_slice{}", "CT Patient ID {} ({})", "case_{:04}_{}"]
)
def test_patient_ids_in_file_names_are_groups(tmp_path, template):
    images = rename_images(write_noise_images(tmp_path, ill=30, well=30), lambda k: template.format(k // 2 % 15, k))
    patient_by_path = {str(image): k // 2 % 15 for k, image in enumerate(images)}
    data = load(tmp_path, "folder", holdout=0.25)
    assert are_groups_intact(data, patient_by_path.get) and len(data.test) == 12
    assert "in 15 groups (the same patient in the file's name)" in data.summary
    assert not are_groups_intact(load(tmp_path, "folder", group_column="none"), patient_by_path.get)


@pytest.mark.parametrize(
    "get_name",
    [lambda k: f"case{k % 10}", lambda k: f"suitcase{k // 2}_{k}", lambda k: f"person{k // 10}_{k}"],
    ids=["one file each", "part of a word", "the class itself"],
)
def test_other_numbers_in_file_names_are_not_groups(tmp_path, get_name):
    rename_images(write_noise_images(tmp_path, a=10, b=10, c=10), get_name)
    data = load(tmp_path, "folder")
    assert data.class_counts == [8, 8, 8] and "together" not in data.summary
