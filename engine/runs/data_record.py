"""Writes what a run records of its data: split.csv, overlap.csv and trained_images.safetensors."""

from pathlib import Path
from typing import Any

from ...datasets import Data
from ...datasets.split_file import has_group_column, list_split_rows, write_split_file
from ...datasets.splitting.seen import SeenImages
from ...datasets.splitting.summary import Overlap
from ...storage.legacy import get_compatibility
from ...storage.run_directory import OVERLAP_FILE, SPLIT_FILE, encode_csv, has_saved_weights
from ...utils import console
from ...utils.errors import convert_to_user_error
from ...utils.files import write_atomically
from ...utils.text import escape_csv
from ..config.schema import Config
from ..training.data_setup import find_inherited_images, format_unknown_images_message
from ..training.trained_images import TrainedImages, read_trained_images


def record_data(directory: Path, config: Config, data: Data) -> None:
    """Write the files and log the data summary. Call this at every start or resume, with `directory` locked."""
    inherited, stored = find_inherited_images(config, directory), read_trained_images(directory)
    with convert_to_user_error():
        trained_images = SeenImages.from_split(data.train)
    if stored:  # with --reuse, a run may resume on changed data, and has then been trained on both versions
        trained_images = SeenImages.union([trained_images, stored.own])
    TrainedImages(trained_images, inherited.seen).save(directory)
    if rows := list_split_rows(data):
        path = directory / SPLIT_FILE
        if path.exists() and has_saved_weights(directory) and not has_group_column(path):
            rows = [row._replace(group_id=None) for row in rows]  # the column's absence marks the run's split rules
        write_split_file(path, rows)

    messages = [data.summary]
    if data.overlaps:
        lines = [Overlap._fields, *(map(escape_csv, overlap) for overlap in data.overlaps)]
        write_atomically(directory / OVERLAP_FILE, encode_csv(lines))
        messages.append(f"{OVERLAP_FILE} lists the overlap.")
    if not get_compatibility(directory).strict_data and rows:
        messages.append("This run keeps the split that it started with, which may separate related images.")
    if inherited.unknown:
        messages.append(format_unknown_images_message(inherited.unknown))
    console.log(" ".join(messages))


def describe_input(data: Data) -> dict[str, Any]:
    """Return the `input` entry of result.json, except for `mean` and `std`. Keys at their defaults are omitted."""
    fit, levels, crop, ignores_alpha = data.preprocessing
    description: dict[str, Any] = {"size": list(data.train.images.shape[1:3])}
    if crop:
        description["crop"] = dict(zip(("share", "interpolation"), crop, strict=True))
    if fit != "crop":
        description["fit"] = fit
    if levels:
        description["levels"] = list(levels)
    if ignores_alpha:
        description["ignores_alpha"] = True
    return description
