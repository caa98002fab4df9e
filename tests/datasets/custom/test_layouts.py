"""Tests of common directory and list layouts, including those of published datasets."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from image_helpers import get_list_row, get_split_by_path, write_noise_images, write_table

from longtail.datasets import load_data
from longtail.engine.config import grid
from longtail.engine.training.data_setup import load_run_data
from longtail.utils.files import PACKAGE_ROOT

pytestmark = pytest.mark.slow


def load(root, name="list", **keys):
    return load_data(name, root, size=8, **keys)


def load_example(name, *overrides):
    cells = grid.load_grid_cells(PACKAGE_ROOT / f"configs/examples/{name}.yaml", [*overrides, "data.size=8"])
    return load_run_data(cells[0].config)


@pytest.fixture
def images(tmp_path):
    return write_noise_images(tmp_path / "p", fox=6, owl=6)


@pytest.mark.parametrize(
    ("column", "train", "test", "keys"),
    [
        ("split", "train", "test", {}),
        ("Data Set", "TRAINING", "Testing", {}),
        ("is_valid", "False", "True", {}),
        ("is_training_image", "1", "0", {}),
        ("phase", "train", "dev", {"split_column": "phase"}),
    ],
)
def test_split_column_assigns_splits(tmp_path, images, column, train, test, keys):
    rows = [f"{get_list_row(image)},{train if k % 3 else test}" for k, image in enumerate(images)]
    data = load(write_table(tmp_path / "all.csv", f"path,label,{column}", rows), **keys)
    assert data.test.paths.tolist() == list(map(str, images[::3])) and len(data.train) == 8
    assert f"the column {column} marks" in data.summary
    assert len(load(tmp_path / "all.csv", split_column="none").test) == 2


def test_unknown_value_in_split_column_raises(tmp_path, images):
    rows = [f"{get_list_row(image)},{'tset' if k == 4 else 'train'}" for k, image in enumerate(images)]
    with pytest.raises(ValueError, match="line 6 has 'tset' in the column split"):
        load(write_table(tmp_path / "all.csv", "path,label,split", rows))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainSet", "TestSet"),
        ("train2017", "val2017"),
        ("a-train", "test"),
    ],
)
def test_split_directories_with_affixes_are_detected(tmp_path, train, test):
    write_noise_images(tmp_path / train, dune=3, marsh=3, reef=3)
    tests = write_noise_images(tmp_path / test, dune=1, marsh=1, reef=1)
    write_noise_images(tmp_path / "seg_pred", seg_pred=1)
    data = load(tmp_path, "folder")
    assert (data.class_names, data.test.paths.tolist()) == (["dune", "marsh", "reef"], list(map(str, tests)))
    assert "Not used: seg_pred" in data.summary


def test_class_names_containing_split_names_remain_classes(tmp_path):
    write_noise_images(tmp_path, bullet_train=2, test_tube=2)
    assert load(tmp_path, "folder").class_names == ["bullet_train", "test_tube"]


def test_sibling_list_is_used_or_reported(tmp_path, images):
    for name, part in {"trainval.txt": images[1:-1], "val.txt": images[1:2], "test.txt": images[::11]}.items():
        write_table(tmp_path / name, "", (get_list_row(image).replace(",", " ") for image in part))
    data = load(tmp_path)
    assert (len(data.train), data.val, len(data.test)) == (10, None, 2) and str(tmp_path / "test.txt") in data.summary

    for file in tmp_path.glob("*.txt"):
        file.unlink()
    write_table(tmp_path / "train.csv", "path,label", map(get_list_row, images[1:-1]))
    write_table(tmp_path / "test_labels.csv", "path,label", map(get_list_row, images[::11]))
    assert "20% of each class" in load(tmp_path).summary and "Not used: test_labels.csv" in load(tmp_path).summary
    assert load(tmp_path, test="test_labels.csv").digest == data.digest


def test_val_and_test_keys_accept_directory_or_list(tmp_path):
    write_noise_images(tmp_path / "photos", a=3, b=3)
    later, checked = write_noise_images(tmp_path / "photos/later", a=1, b=1), write_noise_images(tmp_path / "p", a=2)
    data = load(
        tmp_path / "photos",
        "folder",
        test="later",
        val=str(write_table(tmp_path / "x.csv", "", map(get_list_row, checked))),
    )
    assert data.class_counts == [3, 3] and [*data.test.paths, *data.val.paths] == list(map(str, later + checked))


@pytest.mark.parametrize("quoted", [{8: '"blurry'}, {3: '"blurry', 8: 'about 5"'}, {3: '"a', 8: '"b'}])
def test_unclosed_quote_raises_with_line_number(tmp_path, images, quoted):
    rows = [f"{get_list_row(image)},{quoted.get(k, 'ok')}" for k, image in enumerate(images)]
    with pytest.raises(ValueError, match=f"line {min(quoted) + 2} opens a quote"):
        load(write_table(tmp_path / "all.csv", "path,label,note", rows))


def test_quoted_cell_may_span_lines(tmp_path, images):
    rows = [f'{get_list_row(image)},"dark,\nbut sharp, I think"' for image in images]
    assert len(get_split_by_path(load(write_table(tmp_path / "all.csv", "path,label,note", rows)))) == 12


@pytest.mark.parametrize("duplicate_path", ["p/fox/3.png", "./p//fox/3.png", "3"])
def test_conflicting_labels_raise_with_both_line_numbers(tmp_path, duplicate_path):
    images = write_noise_images(tmp_path / "p", fox=5)
    with pytest.raises(ValueError, match="'fox' on line 5 and 'owl' on line 7"):
        load(write_table(tmp_path / "all.csv", "path,label", [*map(get_list_row, images), f"{duplicate_path},owl"]))


@pytest.mark.parametrize(
    "label", ["None", "null", "?", "<NA>", "NAN", "(null)", "n.a.", "-", "-1", "Fox", "FOX", "fox.", "\uff46ox"]
)
def test_missing_or_misspelled_label_error_contains_the_label(tmp_path, images, label):
    with pytest.raises(ValueError) as error_info:
        load(write_table(tmp_path / "all.csv", "path,label", [*map(get_list_row, images[1:]), f"p/fox/0.png,{label}"]))
    assert repr(label) in str(error_info.value)


@pytest.mark.parametrize(("first", "second"), [("owl", "owl "), ("barn owl", "barn_owl"), ("1", "01")])
def test_two_spellings_of_class_directory_raise(tmp_path, first, second):
    write_noise_images(tmp_path, **{first: 2, second: 2, "fox": 2})
    with pytest.raises(ValueError, match="differ only in spelling") as error_info:
        load(tmp_path, "folder")
    assert repr(first) in str(error_info.value) and repr(second) in str(error_info.value)


@pytest.mark.parametrize(
    ("fox", "owl", "names"),
    [("-1", "+1", ["-1", "1"]), ("−1", "1.0", ["-1", "1"]), ("+", "-", ["+", "-"]), ("A", "a", ["A", "a"])],
)
def test_signs_and_single_letters_are_valid_classes(tmp_path, images, fox, owl, names):
    rows = [get_list_row(image).replace(",fox", f",{fox}").replace(",owl", f",{owl}") for image in images]
    data = load(write_table(tmp_path / "all.csv", "path,label", rows))
    assert (data.class_names, data.class_counts) == (names, [5, 5])


@pytest.mark.parametrize(("header", "label"), [("image_id", ""), ("image_id,label", ","), ("image_id,label", ",-1")])
def test_unlabeled_test_list_is_reported_and_skipped(tmp_path, header, label):
    images = write_noise_images(tmp_path, train_images=10)
    write_table(tmp_path / "train.csv", "image_id,label", (f"{image.name},{k % 2}" for k, image in enumerate(images)))
    write_table(
        tmp_path / "test.csv", header, (image.name + label for image in write_noise_images(tmp_path, test_images=3))
    )
    data = load(tmp_path / "train.csv")
    assert set(get_split_by_path(data)) == set(map(str, images)) and "test.csv has no labels" in data.summary


def test_ambiguous_image_id_raises(tmp_path):
    write_noise_images(tmp_path, scans=4, masks=4)
    file = write_table(tmp_path / "all.csv", "id,label", (f"{k},{k % 2}" for k in range(4)))
    with pytest.raises(ValueError, match=r"line 2 names 0, which could be any of .*data\.images"):
        load(file)
    assert {Path(path).parent.name for path in get_split_by_path(load(file, images="scans"))} == {"scans"}


def test_one_hot_columns_and_other_encodings_give_the_same_data(tmp_path):
    images = write_noise_images(tmp_path / "p", **{"café": 5, "œuf": 5})
    expected_digest = load(
        write_table(tmp_path / "expected_digest.csv", "path,label", map(get_list_row, images))
    ).digest
    for encoding in ("utf-16", "cp1252", "utf-8-sig"):
        (tmp_path / "other.csv").write_bytes((tmp_path / "expected_digest.csv").read_text("utf-8").encode(encoding))
        assert load(tmp_path / "other.csv").digest == expected_digest
    rows = [f"{get_list_row(image).split('.')[0]},{float(k < 5)},{float(k >= 5)},0.0" for k, image in enumerate(images)]
    assert load(write_table(tmp_path / "hot.csv", "image,café,œuf,UNK", rows)).digest == expected_digest
    for old, new in {".": ",", "0.0": "0E-01"}.items():
        german_rows = (line.replace(",", ";").replace(old, new) for line in rows)
        assert load(write_table(tmp_path / "hot.csv", "image;café;œuf;UNK", german_rows)).digest == expected_digest
    write_table(tmp_path / "hot.csv", "image,café,œuf,UNK,male", (f"{line},1" for line in rows))
    with pytest.raises(ValueError, match="line 2 must have a 1 in exactly one"):
        load(tmp_path / "hot.csv")
    assert load(tmp_path / "hot.csv", label_column=("café", "œuf")).digest == expected_digest


def test_unknown_columns_error_lists_columns_and_config_key(tmp_path, images):
    file = write_table(tmp_path / "all.csv", "photo,species,site", (f"{get_list_row(image)},x" for image in images))
    with pytest.raises(ValueError, match=r"photo, species, site\. .*data\.path_column"):
        load(file)
    with pytest.raises(ValueError, match=r"photo, species, site\. .*data\.label_column"):
        load(file, path_column="photo")
    with pytest.raises(ValueError, match="Did you mean 'species'"):
        load(file, path_column="photo", label_column="specie")
    assert load(file, path_column="photo", label_column="Species").class_names == ["fox", "owl"]


def test_tiny_imagenet_layout(tmp_path):
    for name in ("n01", "n02"):
        write_noise_images(tmp_path / "train" / name, images=4)
        (tmp_path / "train" / name / f"{name}_boxes.txt").touch()
    write_noise_images(tmp_path / "test", images=2)
    val = write_noise_images(tmp_path / "val", images=3)
    lines = [f"{image.name}\tn0{2 - k % 2}\t0\t32\t44\t62\n" for k, image in enumerate(val)]
    (tmp_path / "val/val_annotations.txt").write_text("".join(lines))
    data = load_example("tiny_imagenet", f"data.root={tmp_path}", "data.factor=2")
    assert (data.class_names, data.class_counts, data.val) == (["n01", "n02"], [4, 2], None)
    assert dict(zip(data.test.paths, data.test.labels, strict=True)) == dict(zip(map(str, val), [1, 0, 1], strict=True))


@pytest.mark.parametrize(
    ("name", "prefix", "splits"),
    [
        ("places_lt", "Places_LT", ["train", "val", "test"]),
        ("imagenet_lt", "ImageNet_LT", ["train", "val", "test"]),
        ("inaturalist2018", "iNaturalist18", ["train", "val"]),
    ],
)
def test_published_lists_with_separate_image_directory(tmp_path, name, prefix, splits):
    (tmp_path / "lists").mkdir()
    for split in splits:
        images = write_noise_images(tmp_path / split, a=2, b=2)
        lines = [f"{image.relative_to(tmp_path)} {k // 2}\n" for k, image in enumerate(images)]
        (tmp_path / f"lists/{prefix}_{split}.txt").write_text("".join(lines))
    data = load_example(name, f"data.root={tmp_path / 'lists'}", f"data.images={tmp_path}")
    assert data.class_counts == [2, 2] and {Path(path).parts[-3] for path in data.test.paths} == {splits[-1]}


def test_ham10000_layout(tmp_path):
    for k, image in enumerate(write_noise_images(tmp_path, new=20)):
        (directory := tmp_path / f"HAM10000_images_part_{k % 2 + 1}").mkdir(exist_ok=True)
        shutil.move(image, directory / f"ISIC_{k:07}.png")
    rows = (
        f"HAM_{k // 2:07},ISIC_{k:07},{'nv' if k < 10 else 'bkl'},histo,80.0,male,scalp,rosendahl" for k in range(20)
    )
    file = write_table(
        tmp_path / "HAM10000_metadata.csv", "lesion_id,image_id,dx,dx_type,age,sex,localization,dataset", rows
    )
    data = load_example("ham10000", f"data.root={file}")
    lesions = [int(path[-11:-4]) // 2 for path in data.test.paths]
    assert data.class_counts == [8, 8] and np.unique(lesions, return_counts=True)[1].tolist() == [2, 2]
    assert load(file).digest == data.digest
