"""Converts JSON, JSON Lines and COCO JSON to a table with one row per image."""

import json
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

from ...utils.errors import InputError
from ...utils.text import format_list
from .tables import Table, is_image_name, normalize_name

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_COCO_ANNOTATION_KEYS = {"id", "image_id", "category_id", "bbox", "segmentation", "keypoints", "area", "iscrowd"}
_NON_WHITESPACE = re.compile(r"\S")

Record = dict[str, Any]


def parse_json_table(text: str, path_names: Collection[str]) -> Table:
    """Parse one document, or a sequence of records, which have a key among the normalized `path_names`."""
    decoder, documents, position = json.JSONDecoder(object_pairs_hook=_build_object), [], 0
    try:
        while start := _NON_WHITESPACE.search(text, position):
            document, position = decoder.raw_decode(text, start.start())
            documents.append(document)
        records = _extract_records(documents[0] if len(documents) == 1 else documents, path_names)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"it is not valid JSON: {error}.") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"it is neither an array of objects nor complete COCO JSON ({error!r}).") from error
    keys = list(dict.fromkeys(key for record in records for key in record))
    locations = [f"record {index + 1}" for index in range(len(records))]
    return Table(keys, [[_format_cell(record.get(key)) for record in records] for key in keys], locations)


def _build_object(pairs: list[tuple[str, Any]]) -> Record:
    if len(record := dict(pairs)) < len(pairs):
        raise InputError(f"an object repeats the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r}.")
    return record


def _extract_records(document: Any, path_names: Collection[str]) -> list[Record]:
    if isinstance(document, list):
        return [{"path": row[0], "label": row[1:]} if isinstance(row, list) else {**row} for row in document]
    if "images" in document and "categories" in document:
        return _join_coco_tables(document)
    if any(normalize_name(key) in path_names and isinstance(value, str) for key, value in document.items()):
        return [document]
    if all(map(is_image_name, document)):
        return [{"path": path} | (row if isinstance(row, dict) else {"label": row}) for path, row in document.items()]
    arrays = [value for value in document.values() if isinstance(value, list) and value]
    arrays = [array for array in arrays if isinstance(array[0], dict | list)]
    if len(arrays) != 1:
        raise InputError(f"it needs exactly one array of records, but has the keys {format_list(list(document), 5)}.")
    return _extract_records(arrays[0], path_names)


def _join_coco_tables(document: Record) -> list[Record]:
    """Return each image's fields with those of its annotation and its category, whose name is the label."""
    name_counts = Counter(category["name"] for category in document["categories"])
    categories = {str(category.pop("id")): category for category in document["categories"]}
    for key, category in categories.items():
        name = category.pop("name")
        category["label"] = name if name_counts[name] == 1 else f"{name} ({key})"
    records = {str(image["id"]): image | {"label": []} for image in document["images"]}
    if len(records) < len(document["images"]):
        raise InputError("several images have the same id.")
    for annotation in document.get("annotations", []):
        image_id, category_id = str(annotation["image_id"]), str(annotation["category_id"])
        if image_id not in records or category_id not in categories:
            raise InputError(f"an annotation's image_id {image_id} or category_id {category_id} is not defined.")
        if categories[category_id]["label"] not in records[image_id]["label"]:
            fields = {key: value for key, value in annotation.items() if key not in _COCO_ANNOTATION_KEYS}
            records[image_id] = fields | categories[category_id] | records[image_id]
            records[image_id]["label"].append(categories[category_id]["label"])
    return list(records.values())


def _format_cell(value: Any) -> str:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False) if len(value) > 1 else "".join(map(_format_cell, value))
    return "" if value is None else str(value).strip()
