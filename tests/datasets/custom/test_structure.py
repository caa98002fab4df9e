"""Tests of the decisions that depend on a layout's structure: masks, class and group levels, copies and exclusion."""

import ast
import json
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from image_helpers import save_image, write_noise_images, write_table

from longtail.datasets import SOURCES
from longtail.datasets.options import DataOptions
from longtail.utils.errors import InputError

CLASSES = ("fox", "owl")


def create_files(root, names):
    """Create empty files, which suffice because the reader decodes only suspected masks."""
    names = list(names)
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return names


def read(root, name="folder", **keys):
    return SOURCES[name].read_splits(root, 8, DataOptions(**keys))


def get_error(root, name="folder", **keys):
    with pytest.raises(InputError) as error_info:
        read(root, name, **keys)
    return str(error_info.value)


def get_suggested_patterns(message):
    return [ast.literal_eval(value) for value in re.findall(r"data\.exclude=(\[.*?\])", message)]


def get_names(split, root):
    return {Path(path).relative_to(root).as_posix() for path in split.paths}


def assert_grouped_by(split, get_key):
    pairs = {(groups, get_key(Path(path))) for groups, path in zip(split.groups, split.paths, strict=True)}
    assert all(split.groups) and len(pairs) == len(dict(pairs)) == len({key for _, key in pairs})


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{0} ({1}).png", "{0} ({1})_mask.png"),
        ("{1}.jpg", "{1}-seg.png"),
        ("img_{1}.png", "mask_img_{1}.png"),
        ("{1}_sat.png", "{1}_GT.png"),
        ("{2}.png", "{2}.mask.png"),
        ("images/{1}.png", "masks/{1}.png"),
    ],
)
def test_masks_are_rejected_with_patterns_for_both_interpretations(tmp_path, image, mask):
    keys = list(product(["with_mask", "mask_free"], enumerate(["ann", "bob", "cy", "di"])))
    images, masks = (create_files(tmp_path, (f"{c}/{t.format(c, *k)}" for c, k in keys)) for t in (image, mask))
    message = get_error(tmp_path)
    assert any(f"{name} seems to be a mask" in message for name in masks)
    skip, keep = get_suggested_patterns(message)
    assert get_names(read(tmp_path, exclude=skip).train, tmp_path) == set(images)
    assert len(read(tmp_path, exclude=keep, class_level=1).train) == len(read(tmp_path, strict=False).train) == 16
    table = write_table(tmp_path / "all.csv", "path,label", (f"{n},{n.split('/')[0]}" for n in images + masks))
    assert get_suggested_patterns(get_error(table, "list")) == [skip, keep]
    assert get_names(read(table, "list", exclude=skip).train, tmp_path) == set(images)


@pytest.mark.parametrize("template", ["{}_roi.png", "{}.png", "{}_lesion.jpg"])
def test_masks_with_any_name_are_detected_by_content(tmp_path, template):
    rng = np.random.RandomState(0)
    for name, index in product(CLASSES, range(3)):
        save_image(tmp_path / name / f"{index}.jpg", rng.randint(0, 256, (64, 64, 3), np.uint8))
        save_image(tmp_path / name / f"{index}_back.jpg", rng.randint(0, 256, (64, 64, 3), np.uint8))
    assert len(read(tmp_path).train) == 12
    for name, index in product(CLASSES, range(3)):
        disk = np.hypot(*np.mgrid[-32:32, -32:32]) < 8 + index
        save_image(tmp_path / name / template.format(index), disk.astype(np.uint8) * 255)
    assert len(read(tmp_path, exclude=get_suggested_patterns(get_error(tmp_path))[0]).train) == 12


@pytest.mark.parametrize(
    ("directories", "level", "get_group"),
    [
        (list(product(["color", "gray", "segmented"], CLASSES)), 2, lambda path: path.parts[-2:]),
        (list(product(map(str, range(9000, 9006)), "01")), 2, lambda path: path.parts[-3]),
        (list(product(["ann", "bob", "cy", "di", "ed"], ["c0", "c1"])), 2, lambda path: path.parts[-3]),
        (list(product(["p1", "p2", "p3"], ["visit1", "visit2"], CLASSES)), 3, lambda path: path.parts[-4]),
        ([(["Aves", "Fungi"][k % 2], str(100 + k)) for k in range(6)], 2, None),
        ([("Aves", "Corvus corax"), ("Aves", "Pica pica"), ("Fungi", "Amanita")], 2, None),
    ],
)
def test_ambiguous_class_level_names_both_levels(tmp_path, directories, level, get_group):
    create_files(tmp_path, (f"{'/'.join(levels)}/{k}.png" for levels in directories for k in range(2)))
    assert re.search(rf"data\.class_level=1 \(.* or data\.class_level={level} \(", get_error(tmp_path))
    for selected in (1, level):
        expected = sorted({levels[selected - 1] for levels in directories})
        splits = read(tmp_path, class_level=selected)
        assert splits.class_names == expected and splits.source_summary["classes_from"] == f"directory level {selected}"
    assert read(tmp_path, strict=False).class_names == sorted({levels[0] for levels in directories})
    if get_group:
        assert_grouped_by(splits.train, get_group)
    else:
        assert not any(splits.train.groups)


def test_class_level_is_counted_below_the_split_directory(tmp_path):
    create_files(tmp_path, map("/".join, product(["train", "val"], ["Aves/crow", "Aves/jay", "Fungi/cep"], ["1.png"])))
    assert "data.class_level=2 (cep, crow, jay)" in get_error(tmp_path)
    assert read(tmp_path, class_level=2).val.labels.tolist() == [0, 1, 2]
    assert "has no class directory at level 3" in get_error(tmp_path, class_level=3)


@pytest.mark.parametrize("template", ["burst{}", "clip_0{}/left", "2024-05-0{}", "TCGA-A{}-01", "1234567{}"])
def test_identifiers_below_the_classes_are_groups(tmp_path, template):
    create_files(tmp_path, (f"{CLASSES[k % 2]}/{template.format(k)}/{i}.png" for k in range(6) for i in range(2)))
    splits = read(tmp_path)
    assert splits.class_names == list(CLASSES)
    assert_grouped_by(splits.train, lambda path: path.parent)


@pytest.mark.parametrize("copy", ["photos", "backup/all"])
def test_nested_copy_is_rejected_as_a_class(tmp_path, copy):
    names = create_files(root := tmp_path / "photos", (f"{name}/{k}.png" for name in CLASSES for k in range(3)))
    create_files(root / copy, names)
    message = get_error(root)
    assert f"{Path(copy).parts[0]}/ in {root} contains" in message and "data.class_level=1" in message
    splits = read(root, exclude=get_suggested_patterns(message)[0])
    assert splits.class_names == list(CLASSES) and get_names(splits.train, root) == set(names)
    assert len(read(root, class_level=1).class_names) == 3


def test_directory_of_masks_is_rejected_as_a_class(tmp_path):
    write_noise_images(tmp_path, side=32, fox=3, owl=3, with_mask=3)
    assert len(read(tmp_path).class_names) == 3
    for name, index in product(["fox_masks", "gt"], range(3)):
        save_image(tmp_path / name / f"{index}.png", np.tri(32, k=index, dtype=np.uint8) * 255)
    assert get_suggested_patterns(get_error(tmp_path)) == [["fox_masks", "gt"]]
    assert len(read(tmp_path, class_level=1).class_names) == 5


def test_subtypes_above_slides_require_a_group_level(tmp_path):
    subtypes = ["benign/SOB/adenosis", "benign/SOB/tubular", "malignant/SOB/ductal", "malignant/SOB/lobular"]
    slides = [f"{subtypes[k % 4]}/SOB_14-{k * 7919 % 9000}" for k in range(12)]
    names = create_files(tmp_path, (f"{slide}/{zoom}X/1.png" for slide in slides for zoom in (40, 100)))
    table = write_table(tmp_path / "all.csv", "path,label", (f"{name},{name[0]}" for name in names))
    for message in (get_error(tmp_path), get_error(tmp_path, class_level=1), get_error(table, "list")):
        assert re.search(r"data\.group_level=3 \(adenosis.* or data\.group_level=4 \(SOB_14", message)
    for splits in (read(tmp_path, group_level=4), read(table, "list", group_level=4)):
        assert len(splits.class_names) == 2
        assert_grouped_by(splits.train, lambda path: path.parts[-3])
    assert_grouped_by(read(tmp_path, group_level=3).train, lambda path: path.parts[-4])
    assert "data.group_level=6" in get_error(tmp_path, group_level=6)


@pytest.mark.parametrize(
    "suffixes",
    [
        ["_jpg.rf.0a1b2c", "_jpg.rf.993f00", "_jpg.rf.77aa01"],
        ["", "_aug1", "_aug_2"],
        ["", "_rot15", "-crop0"],
        ["", "_flip", "_vflip"],
        ["_0a1b2c3d4e", "_9f8e7d6c5b"],
    ],
)
def test_augmented_variants_are_grouped_by_source_name(tmp_path, suffixes):
    create_files(tmp_path, (f"{CLASSES[k % 2]}/IMG_{k}{suffix}.jpg" for k in range(12) for suffix in suffixes))
    assert_grouped_by(read(tmp_path).train, lambda path: re.search(r"\d+", path.name)[0])
    assert not any(read(tmp_path, group_column="none").train.groups)


@pytest.mark.parametrize("template", ["{0}_aug_{1}", "crop_{1}", "web_0a1b2c3d{1}", "{1}_cropped", "IMG_2024010{1}_1"])
def test_shared_prefix_is_not_a_source_name(tmp_path, template):
    create_files(tmp_path, (f"{name}/{template.format(name, k)}.jpg" for name in "abcd" for k in range(5)))
    assert not any(read(tmp_path).train.groups)


@pytest.mark.parametrize(
    ("patterns", "excluded"),
    [
        (["old"], ["fox/old/2.png", "old/1.png"]),
        (["fox/old/"], ["fox/old/2.png"]),
        (["old/*"], ["fox/old/2.png", "old/1.png"]),
        (["fox/*.png"], ["fox/1.png"]),
        (["fox/**/*.png"], ["fox/1.png", "fox/old/2.png"]),
        (["[2-9].png", "!fox"], ["owl/3.png"]),
        ("ol", []),
    ],
)
def test_exclude_matches_path_components_below_the_root(tmp_path, patterns, excluded):
    names = create_files(
        root := tmp_path / "old", ["fox/1.png", "fox/old/2.png", "owl/1.png", "owl/3.png", "old/1.png"]
    )
    splits = read(root, exclude=patterns, class_level=1)
    assert get_names(splits.train, root) == set(names) - set(excluded)
    assert splits.class_names == sorted({name.split("/")[0] for name in names if name not in excluded})


@pytest.mark.parametrize(
    ("image", "masks"),
    [
        ("{1}.png", ["{1}_mask_1.png"]),
        ("{0} ({1}).png", ["{0} ({1})_mask.png", "{0} ({1})_mask_1.png"]),
        ("{1}.png", ["{1}_seg2.png"]),
        ("{0}_{2}.png", ["{0}_{2}_mask.png"]),
        ("{2}.png", ["{2}mask.png"]),
        ("{0}/{1}.png", ["{0} GT/{1}.png"]),
    ],
)
def test_suggested_pattern_excludes_every_mask(tmp_path, image, masks):
    keys = list(product(CLASSES, enumerate(["ann", "bob", "cy", "di"])))
    images = create_files(tmp_path, (f"{name}/{image.format(name, *key)}" for name, key in keys))
    create_files(tmp_path, (f"{name}/{mask.format(name, *key)}" for name, key in keys for mask in masks))
    skip, _ = get_suggested_patterns(get_error(tmp_path))
    assert get_names(read(tmp_path, exclude=skip).train, tmp_path) == set(images)


@pytest.mark.parametrize("suffix", ["_2", " (1)", " - Copy", "0", "_left"])
def test_extended_file_names_are_neither_masks_nor_groups(tmp_path, suffix):
    create_files(tmp_path, (f"{name}/img_{k}{x}.png" for name in CLASSES for k in range(5) for x in ("", suffix)))
    train = read(tmp_path).train
    assert len(train) == 20 and not any(train.groups)


def test_drawings_of_masks_are_a_class_among_other_drawings(tmp_path):
    for name, index in product(["hat", "mask"], range(3)):
        save_image(tmp_path / name / f"{index}.png", np.tri(32, k=index, dtype=np.uint8) * 255)
    assert read(tmp_path).class_names == ["hat", "mask"]


@pytest.mark.parametrize("copies", [["fox/owl"], ["fox/all/fox", "fox/all/owl"]])
def test_copy_inside_a_class_is_excluded_without_that_class(tmp_path, copies):
    names = create_files(tmp_path, (f"{name}/{k}.png" for name in CLASSES for k in range(3)))
    create_files(tmp_path, (f"{copy}/1{k}.png" for copy in copies for k in range(3)))
    [patterns] = get_suggested_patterns(get_error(tmp_path))
    assert get_names(read(tmp_path, exclude=patterns).train, tmp_path) == set(names)


def test_class_names_with_numbers_are_not_identifiers(tmp_path):
    models = ["Audi/Audi TT Coupe 2012", "Audi/Audi S4 Sedan 2007", "Ford/Ford GT Coupe 2006"]
    create_files(tmp_path, (f"{model}/{k}.png" for model in models for k in range(2)))
    assert "data.class_level=2 (Audi S4" in get_error(tmp_path)


def test_list_that_contradicts_the_class_directories_is_ambiguous(tmp_path):
    create_files(tmp_path, (f"part{k // 6}/im{k}.png" for k in range(12)))
    (tmp_path / "notes.txt").write_text("Collected in spring.")
    write_table(tmp_path / "metadata.csv", "image_id,dx", (f"im{k},{CLASSES[k > 6]}" for k in range(12)))
    assert read(tmp_path).class_names == ["part0", "part1"]
    table = write_table(tmp_path / "metadata.csv", "image_id,dx", (f"im{k},{CLASSES[k % 2]}" for k in range(12)))
    assert f"data.class_level=1, or data.name=list data.root={table}" in get_error(tmp_path)
    assert read(tmp_path, class_level=1).class_names == ["part0", "part1"]
    assert read(table, "list").class_names == list(CLASSES)


@pytest.mark.parametrize(
    "label", ["16 0", "fox+owl", "fox & owl", "['fox' 'owl']", "('fox', 'owl')", "[0 1 1]", {"fox": 1, "owl": 1}]
)
def test_label_collections_are_rejected_as_multi_label(tmp_path, label):
    names = create_files(tmp_path, ["1.png", "2.png", "3.png"])
    records = [{"path": name, "label": value} for name, value in zip(names, [*CLASSES, label], strict=True)]
    (tmp_path / "all.json").write_text(json.dumps(records))
    assert "record 3 has several labels" in get_error(tmp_path / "all.json", "list")


def test_nested_json_fields_are_columns(tmp_path):
    names = create_files(tmp_path, (f"{k}.png" for k in range(6)))
    mapping = {name: {"label": CLASSES[k % 2], "seq_id": k // 2} for k, name in enumerate(names)}
    coco = {
        "images": [{"id": k, "file_name": name} for k, name in enumerate(names)],
        "categories": [{"id": k, "name": name} for k, name in enumerate(CLASSES)],
        "annotations": [{"id": k, "image_id": k, "category_id": k % 2, "seq_id": k // 2} for k in range(6)],
    }
    for document in (mapping, coco):
        (tmp_path / "all.json").write_text(json.dumps(document))
        splits = read(tmp_path / "all.json", "list")
        assert splits.class_names == list(CLASSES)
        assert_grouped_by(splits.train, lambda path: int(path.stem) // 2)


def test_edited_split_of_a_cross_validated_run_is_rejected(tmp_path):
    names = create_files(tmp_path, (f"{k}.png" for k in range(6)))
    rows = [f"{name},{CLASSES[k % 2]},{'train' if k < 2 else 'test'}" for k, name in enumerate(names)]
    table = write_table(tmp_path / "split.csv", "path,class,split,fold", (f"{row},1" for row in rows))
    assert "line 2 has the split train and the fold '1'" in get_error(table, "list")
    assert len(read(table, "list", split_column="none").train) == 6
    assert len(read(write_table(table, "path,class,split", rows), "list").test) == 4
