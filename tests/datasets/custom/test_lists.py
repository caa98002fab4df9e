"""Tests of list sources: a list per split, JSON, encodings, multi-label data, split.csv and the source summary."""

import csv
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from image_helpers import get_split_by_path, write_noise_images, write_table

from longtail.commands.training_plans import SingleRunPlan
from longtail.datasets import SOURCES, load_data
from longtail.datasets.options import DataOptions
from longtail.datasets.split_file import list_split_rows, write_split_file
from longtail.engine.config.grid import load_grid_cells
from longtail.utils.errors import InputError, UserError

LABELS = {f"images/{k}.png": ["fox", "owl"][k % 2] for k in range(20)}
RECORDS = [{"file_name": name, "label": label} for name, label in LABELS.items()]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "images").mkdir()
    for name in LABELS:
        (tmp_path / name).touch()
    return tmp_path


def read(path, **keys):
    return SOURCES["list"].read_splits(path, 8, DataOptions(**keys))


def read_labels(path, **keys):
    splits = read(path, **keys)
    pairs = zip(splits.train.paths, splits.train.labels, strict=True)
    return {f"images/{Path(path).name}": splits.class_names[label] for path, label in pairs}


def write_text(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def build_coco(names=LABELS, **overrides):
    return {
        "info": {"year": 2024},
        "images": [{"id": 100 - k, "file_name": name, "location": k // 4} for k, name in enumerate(names)],
        "annotations": [{"id": k, "image_id": 100 - k, "category_id": 7 - k % 2} for k in reversed(range(len(names)))],
        "categories": [
            {"id": 6, "name": "owl", "order": "b"},
            {"id": 7, "name": "fox", "order": "m"},
            {"id": 0, "name": "x"},
        ],
    } | overrides


@pytest.mark.parametrize(
    ("template", "root_name"),
    [
        ("{}/_classes.csv", "train/_classes.csv"),
        ("{}/_classes.csv", "."),
        ("{0}/{0}_labels.csv", "train/train_labels.csv"),
        ("seg_{}/metadata.jsonl", "seg_train/metadata.jsonl"),
        ("{}/_annotations.coco.json", "."),
        ("instances_{}2017.json", "."),
    ],
)
def test_one_list_is_read_per_split(tmp_path, template, root_name):
    for split, count in {"train": 6, "valid": 2, "test": 4}.items():
        (path := tmp_path / template.format(split)).parent.mkdir(exist_ok=True)
        labels = {f"{split}{k}.png": ["fox", "owl"][k % 2] for k in range(count)}
        for name in labels:
            (path.parent / name).touch()
        texts = {
            ".csv": "filename, fox, owl\n" + "".join(f"{n}, {1 - k % 2}, {k % 2}\n" for k, n in enumerate(labels)),
            ".jsonl": "\n".join(json.dumps({"file_name": name, "label": label}) for name, label in labels.items()),
            ".json": json.dumps(build_coco(labels)),
        }
        write_text(path, texts[path.suffix])
    splits = read(tmp_path / root_name)
    assert [split.labels.tolist() for split in (splits.train, splits.val, splits.test)] == [
        [0, 0, 0, 1, 1, 1],
        [0, 1],
        [0, 0, 1, 1],
    ]
    if root_name != ".":
        assert (
            read(tmp_path / root_name, strict=False).test
            is read(tmp_path / root_name, named_list_only=True).test
            is None
        )


def test_split_directory_without_a_list_is_reported(tmp_path):
    images = write_noise_images(tmp_path, train=2, test=1)
    path = write_table(tmp_path / "train/metadata.csv", "file_name,label", (f"{p.name},{p.stem}" for p in images[:2]))
    assert read(path).test is None and read(path).source_summary["unused_files"]() == [f"{tmp_path}/test/"]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORDS, indent=1),
        "\r\n\r\n".join(map(json.dumps, RECORDS)),
        json.dumps({"version": 1, "classes": ["fox", "owl"], "data": RECORDS}),
        json.dumps([record | {"label": [record["label"]]} for record in RECORDS]),
        json.dumps(LABELS),
        json.dumps({"labels": list(LABELS.items())}),
        json.dumps(build_coco()),
        json.dumps(build_coco(annotations=build_coco()["annotations"] * 2)),
    ],
    ids=["array", "lines", "wrapped array", "label arrays", "mapping", "pairs", "coco", "two boxes of one category"],
)
@pytest.mark.parametrize("name", ["all.json", "all.txt"])
def test_json_layouts_give_the_same_labels(root, text, name):
    assert read_labels(write_text(root / name, text)) == LABELS


def test_coco_fields_are_columns(root):
    path = write_text(root / "all.json", json.dumps(build_coco()))
    assert read(path).source_summary["groups"] == {"count": 5, "from": ["location"]}
    assert read_labels(path, label_column="order") == {name: {"fox": "m", "owl": "b"}[x] for name, x in LABELS.items()}
    homonyms = build_coco(categories=[{"id": 6, "name": "Morus"}, {"id": 7, "name": "Morus"}])
    assert read(write_text(path, json.dumps(homonyms))).class_names == ["Morus (6)", "Morus (7)"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no images"),
        ('[{"path": "images/0.png", "label": 1},\n]', "not valid JSON.*line 2"),
        ("[" * 100_000, "not valid JSON"),
        ("[1, 2]", "array of objects"),
        ('{"images/0.png": 0, "images/0.png": 1}', "repeats the key 'images/0.png'"),
        (json.dumps([*RECORDS[:2], {"file_name": "images/2.png", "label": None}]), "record 3 lacks"),
        (json.dumps(build_coco(annotations=build_coco()["annotations"][1:])), "record 20 lacks"),
        (json.dumps(build_coco(categories=[{"id": 6, "name": "owl"}])), "category_id 7 is not defined"),
        (json.dumps(build_coco(images=build_coco()["images"][1:])), "image_id 100"),
        (json.dumps(build_coco(images=build_coco()["images"] * 2)), "the same id"),
        (json.dumps({"train": RECORDS[:4], "other": RECORDS[4:]}), "train, other"),
    ],
    ids=range(11),
)
def test_invalid_json_raises(root, text, message):
    with pytest.raises(InputError, match=message):
        read(write_text(root / "all.json", text))


@pytest.mark.parametrize(
    "text",
    [
        *(
            f'path,label\nimages/0.png,fox\nimages/1.png,owl\nimages/2.png,"{label}"'
            for label in ("fox|owl", "owl; fox", "fox,owl", "fox owl", "['fox', 'elk']")
        ),
        "path,fox,owl\nimages/0.png,1,0\nimages/1.png,1,1",
        "images/0.png 0\nimages/1.png 0 1",
        "images/0.png 0\nimages/0.png 1",
        json.dumps([*RECORDS[:2], {"file_name": "images/2.png", "labels": 0, "label": [0, 1]}]),
        json.dumps(build_coco(annotations=[*build_coco()["annotations"], {"image_id": 100, "category_id": 6}])),
    ],
    ids=range(10),
)
def test_multi_label_data_is_rejected_by_name(root, text):
    with pytest.raises(InputError, match="multi-label data is not supported"):
        read(write_text(root / "all.txt", text))


def test_class_names_with_separators_are_single_labels(root):
    names = ["fox", "red fox", "tench, Tinca tinca", "Aves;Strix", "Aves;Pica"]
    rows = (f'images/{k}.png,"{name}"' for k, name in enumerate(names))
    assert read(write_table(root / "all.csv", "path,label", rows)).class_names == sorted(names)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ["лиса", "сова"]),
        ("gbk", ["猫", "狗"]),
        ("gbk", ["良性", "恶性"]),
        ("shift_jis", ["きつね", "フクロウ"]),
        ("shift_jis", ["正常", "異常"]),
        ("cp1252", ["Bär", "Möwe"]),
        ("utf-8", ["é", "猫"]),
        ("utf-16-be", ["é", "猫"]),
    ],
)
def test_encoding_is_detected(root, encoding, names):
    expected = {name: names[k % 2] for k, name in enumerate(LABELS)}
    text = "path,label\n" + "\n" * 210_000 * (encoding == "cp1251") + "\n".join(map(",".join, expected.items()))
    (root / "all.csv").write_bytes(text.encode(encoding))
    assert read_labels(root / "all.csv") == expected


def test_encoding_key_overrides_detection(root):
    (path := root / "all.csv").write_bytes("images/0.png,żółw\nimages/1.png,jeż".encode("cp1250"))
    assert read(path, encoding="cp1250").class_names == ["jeż", "żółw"]
    with pytest.raises(InputError, match="not a text file in utf-8"):
        read(path, encoding="utf-8")
    path.write_bytes("images/0.png,да\nimages/1.png,нет".encode("cp1251"))
    assert "as Windows-1251; data.encoding" in read(path).notes[0]
    assert read(path, strict=False).class_names == ["äà", "íåò"]


@pytest.mark.slow
@settings(max_examples=60, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.permutations(["note", "path", "label"]),
    st.sampled_from(",;\t"),
    st.lists(st.sampled_from(["", "ok", "dark,\nsharp, I think", 'a\n\n5" wide', "x;y", "seen\n12 times"]), min_size=1),
    st.permutations(list(LABELS)),
)
def test_table_from_csv_writer_round_trips(root, header, delimiter, notes, names):
    with (root / "all.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, header, delimiter=delimiter)
        writer.writeheader()
        writer.writerows({"note": notes[k % len(notes)], "path": n, "label": LABELS[n]} for k, n in enumerate(names))
    expected_order = [*list(LABELS)[::2], *list(LABELS)[1::2]]
    assert list(read_labels(root / "all.csv").items()) == [(name, LABELS[name]) for name in expected_order]


@pytest.mark.parametrize(
    ("template", "keys"),
    [("/images/{}.png", {}), ("/{}.png", {"images": "images"}), ("\\{}", {}), ("{root}/images/{0}.png", {})],
)
def test_leading_slash_is_relative_to_the_image_directory(root, template, keys):
    rows = (f"{template.format(k, root=root)} {label}" for k, label in enumerate(LABELS.values()))
    assert read_labels(write_table(root / "all.txt", "", rows), **keys) == LABELS


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("location,note", ["location"]),
        ("Camera ID,seq_id", ["Camera ID", "seq_id"]),
        ("site,lesion_id", ["lesion_id"]),
        ("note,station", ["station"]),
        ("farm,note", []),
    ],
)
def test_site_columns_are_groups_and_others_are_named(root, header, expected):
    rows = (f"{name},{label},{k // 4},{k // 2}" for k, (name, label) in enumerate(LABELS.items()))
    splits = read(write_table(root / "all.csv", f"path,label,{header}", rows))
    assert splits.source_summary["groups"]["from"] == expected
    assert len(set(splits.train.groups)) == (1 if not expected else 5 if header.startswith("location") else 10)
    assert any("farm" in note and "data.group_column" in note for note in splits.notes) == (not expected)


@pytest.mark.slow
def test_edited_split_file_trains_as_a_list(tmp_path):
    write_noise_images(tmp_path / "photos", **{"-1": 10, "1": 10})
    data = load_data("folder", tmp_path / "photos", size=8, holdout=2)
    write_split_file(path := tmp_path / "split.csv", list_split_rows(data))
    assert load_data("list", path, size=8).digest == data.digest
    write_text(path, path.read_text("utf-8").replace(",train", ",test", 1))
    edited = load_data("list", path, size=8)
    assert get_split_by_path(edited) == get_split_by_path(data) | {data.train.paths[0]: "test"}


@pytest.mark.slow
def test_cross_validated_split_file_trains_as_a_list(tmp_path):
    write_noise_images(tmp_path / "photos", fox=10, owl=10)
    write_split_file(tmp_path / "split.csv", list_split_rows(load_data("folder", tmp_path / "photos", size=8, folds=5)))
    data = load_data("list", tmp_path / "split.csv", size=8, folds=5)
    assert data.class_counts == [10, 10] and sorted(data.folds) == sorted([*range(5)] * 4)


@pytest.mark.slow
def test_dry_run_shows_what_was_read_and_what_was_not(tmp_path, capsys):
    images = write_noise_images(root := tmp_path / "data", scans=12, rejected=2)
    rows = (f"scans/{path.name},{'ab'[k % 2]},{k // 2},40" for k, path in enumerate(images[:11]))
    table = write_table(root / "all.csv", "path,label,patient,age", rows)
    config = write_text(tmp_path / "config.yaml", f"data: {{name: list, root: {table}, size: 8}}\nmodel: resnet20")
    [cell] = load_grid_cells(config, ["data.exclude=*0.png", "data.encoding=cp1252"])
    SingleRunPlan(cell, tmp_path / "run").print_dry_run(fresh=False)
    assert yaml.safe_load(capsys.readouterr().out)["plan"]["source"] == {
        "classes": {"a": 4, "b": 5},
        "classes_from": "column label",
        "splits": {"train": {"images": 9, "from": str(table)}},
        "groups": {"count": 5, "from": ["patient"]},
        "unused_columns": {str(table): ["age"]},
        "unused_files": [f"{root}/{name}" for name in ("rejected/", "scans/0.png", "scans/10.png", "scans/11.png")],
    }
    for override in ("data.encoding=hex", "data.class_level=0", "data.group_level=deep"):
        with pytest.raises(UserError, match=override.partition("=")[0]):
            load_grid_cells(config, [override])
