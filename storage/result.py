"""The schema of result.json, and the functions that read and write it.

`load_result` returns the typed result. `read_result` validates the file too, and returns its full content as a dict.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, ValidationError, model_validator

from ..utils.errors import UserError
from ..utils.files import write_atomically
from .run_directory import FORMAT_VERSION, RESULT_FILE, find_run_directory

Interval = tuple[FiniteFloat, FiniteFloat]


class OtherImageScores(BaseModel):
    """The metrics on the images that are not related to any training image."""

    image_count: int
    class_count: int
    accuracy: FiniteFloat
    balanced_accuracy: FiniteFloat
    balanced_accuracy_interval: Interval


class OverlapRecord(BaseModel):
    image_count: int  # of the images in a predefined split that are related to training images
    other_images: OtherImageScores | None


class SplitScores(BaseModel):
    """The `test` or `val` entry. The large `confusion` list is validated only by the code that plots it."""

    accuracy: FiniteFloat
    balanced_accuracy: FiniteFloat
    many: FiniteFloat | None
    medium: FiniteFloat | None
    few: FiniteFloat | None
    per_class: list[FiniteFloat | None]
    precision: list[FiniteFloat | None]
    f1: list[FiniteFloat | None]
    support: list[int]
    ece: FiniteFloat | None = None
    nll: FiniteFloat | None = None
    auroc: FiniteFloat | None = None
    auprc: FiniteFloat | None = None
    balanced_accuracy_interval: Interval | None = None
    per_class_interval: list[Interval | None] | None = None
    group_count: int | None = None  # of groups of related images; None if the images are treated as independent
    shot_group_intervals: dict[str, Interval | None] | None = None  # only with `group_count`
    overlap: OverlapRecord | None = None


class RefitRecord(BaseModel):
    method: str
    options: dict[str, Any]
    notes: list[str]
    weights: str | None = None  # SHA-256 of the run's weights


class EnvironmentRecord(BaseModel):
    hardware: str
    precision: str


class CropRecord(BaseModel, extra="forbid"):
    share: float = Field(ge=0.1, le=1)  # of the image's short side
    interpolation: Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"]


class InputRecord(BaseModel):
    """The preprocessing that the weights expect."""

    size: tuple[int, int]
    mean: list[FiniteFloat]
    std: list[FiniteFloat]
    fit: Literal["crop", "pad"] = "crop"
    levels: tuple[FiniteFloat, FiniteFloat] | None = None  # the 16-bit or float values that map to black and white
    crop: CropRecord | None = None  # the central crop of the ImageNet pipeline
    ignores_alpha: bool = False  # the band tagged as alpha holds data, such as infrared, and is dropped


class TrainingCost(BaseModel):
    epochs: int
    parameters: int
    seconds: FiniteFloat
    passes: FiniteFloat = 1  # forward and backward passes per image in a step


class RunResult(TrainingCost):
    format: int
    config: dict[str, Any]
    class_names: list[str] = Field(min_length=1)
    class_counts: list[int]
    input: InputRecord
    environment: EnvironmentRecord
    digests: dict[str, str]
    test: SplitScores
    val: SplitScores | None = None
    folds: int = 0  # 0 without cross-validation
    refit: RefitRecord | None = None
    parents: list[TrainingCost] = []  # of `model.init_from` and the teachers, recursively

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        per_class_lists: list[list] = [self.class_counts]
        for scores in filter(None, (self.test, self.val)):
            per_class_lists += [scores.per_class, scores.precision, scores.f1, scores.support]
            per_class_lists += [scores.per_class_interval] if scores.per_class_interval else []
        if any(len(values) != len(self.class_names) for values in per_class_lists):
            raise ValueError("its lists don't have one entry for each class")
        if "data" not in self.digests:
            raise ValueError("it has no digest of its data")
        return self


def load_result(directory: Path) -> RunResult:
    return parse_result(_read_json(directory), directory / RESULT_FILE)


def read_result(directory: Path) -> dict[str, Any]:
    content = _read_json(directory)
    parse_result(content, directory / RESULT_FILE)
    return content


def find_input_record(path: Path) -> InputRecord | None:
    """Return the `input` of the finished run at `path`, a run directory or its weights. Return None for other paths."""
    try:
        return load_result(find_run_directory(path)).input
    except UserError:
        return None


def parse_result(content: Any, path: Path) -> RunResult:
    """Validate the decoded JSON `content`. `path` is used only in error messages."""
    format_version = content.get("format") if isinstance(content, dict) else None
    if isinstance(format_version, int) and format_version > FORMAT_VERSION:
        raise UserError(f"{path} has format {format_version}, from a later longtail. Upgrade to read it.")
    try:
        return RunResult.model_validate(content)
    except ValidationError as error:
        first_error = error.errors()[0]
        key, reason = ".".join(map(str, first_error["loc"])), first_error["msg"].removeprefix("Value error, ")
        if first_error["type"] == "missing":
            reason = f"it has no {key!r}"
        elif first_error["type"] == "model_type":
            reason = f"{key or 'the content'} must be a JSON object"
        elif key:
            reason = f"{key}: {reason}"
        raise UserError(f"{path} is corrupt: {reason}.") from error


def write_result(directory: Path, result: Mapping[str, Any]) -> None:
    write_atomically(directory / RESULT_FILE, (_format_json(result) + "\n").encode())


def _read_json(directory: Path) -> Any:
    try:
        return json.loads((directory / RESULT_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UserError(f"{directory} holds no finished run: it has no {RESULT_FILE}.") from error
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{directory / RESULT_FILE} is corrupt: {error}") from error


def _format_json(value: Any, indent: str = "") -> str:
    """Format `value` with one line per key and per list, which keeps the metrics of 100 classes readable."""
    if not isinstance(value, Mapping) or not value:
        return json.dumps(value, allow_nan=False, separators=(",", ":"))
    lines = (f"{indent}  {json.dumps(key)}: {_format_json(item, indent + '  ')}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
