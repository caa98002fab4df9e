"""The records in results/: adding the record of a finished run, and transferring records in a zip archive.

A record is the config, metrics and result of a run. A collection is a directory of records, such as results/runs.
"""

import itertools
import json
import re
import subprocess
import tempfile
import zipfile
import zlib
from pathlib import Path

from longtail.engine.config.experiment_id import build_experiment_name
from longtail.engine.config.resolver import resolve_config
from longtail.storage.result import read_result
from longtail.storage.run_directory import CONFIG_FILE, METRICS_FILE, RESULT_FILE
from longtail.utils.errors import UserError

RECORD_FILES = CONFIG_FILE, METRICS_FILE, RESULT_FILE
REPORTED_COLLECTIONS = "runs", "holdout"
REPORT_INDEX_FILE = "report/.records.txt"  # the records that the report covers; scripts/results.sh installs it last
MAX_ARCHIVE_BYTES = 2**30  # uncompressed; a record has about 100 kB

_FILE_NAME_PATTERN = "|".join(map(re.escape, RECORD_FILES))
_MEMBER_PATTERN = re.compile(rf"(runs|holdout|pretrained|short)/\w[\w.-]*/seed\d+(-\d+)?/({_FILE_NAME_PATTERN})")


def is_recorded(run_directory: Path, collection: Path) -> bool:
    """Return whether `collection` has a record of this experiment and seed, from any machine."""
    return (collection / run_directory.parent.name / run_directory.name / RESULT_FILE).exists()


def add_record(run_directory: Path, collection: Path) -> Path | None:
    """Copy the record of a finished run to `collection`. Return its directory, or None if it already exists.

    A different result of the same experiment and seed is never replaced: the new record gets a suffix, as in `seed0-2`.
    """
    result = read_result(run_directory)
    experiment_directory = collection / run_directory.parent.name
    seed_name = f"seed{result['config']['seed']}"
    for number in itertools.count(1):
        record_directory = experiment_directory / (seed_name if number == 1 else f"{seed_name}-{number}")
        if not record_directory.exists():
            break
        result_path = record_directory / RESULT_FILE
        if result_path.exists() and json.loads(result_path.read_bytes()) == result:
            return None
    experiment_directory.mkdir(parents=True, exist_ok=True)
    # The files are staged in a hidden directory and renamed, so that an interruption leaves no partial record.
    with tempfile.TemporaryDirectory(prefix=".", dir=experiment_directory) as temporary_directory:
        staging_directory = Path(temporary_directory, "record")
        staging_directory.mkdir()
        for name in RECORD_FILES:
            (staging_directory / name).write_bytes((run_directory / name).read_bytes())
        staging_directory.rename(record_directory)
    return record_directory


def list_reported_records(results_directory: Path) -> list[str]:
    """Return the result files that the report must cover, relative to `results_directory`."""
    patterns = [f"{collection}/*/seed*/{RESULT_FILE}" for collection in REPORTED_COLLECTIONS]
    paths = [path for pattern in patterns for path in results_directory.glob(pattern)]
    return sorted(path.relative_to(results_directory).as_posix() for path in paths)


def is_report_stale(results_directory: Path) -> bool:
    """Return whether the report is missing, covers a different set of records, or is older than a record."""
    record_names = list_reported_records(results_directory)
    if not record_names:
        return False
    index_path = results_directory / REPORT_INDEX_FILE
    if not index_path.exists() or sorted(index_path.read_text(encoding="utf-8").splitlines()) != record_names:
        return True
    return any((results_directory / name).stat().st_mtime > index_path.stat().st_mtime for name in record_names)


def pack_records(results_directory: Path, archive_path: Path) -> int:
    """Write the records that git does not track to a new zip archive, and return their count."""
    command = ["git", "ls-files", "--others", "-z"]
    process = subprocess.run(command, cwd=results_directory, capture_output=True, text=True)
    if process.returncode:
        raise UserError(
            f"--pack requires a git checkout to identify new records, but {results_directory} is not in one."
        )
    names = sorted(filter(_MEMBER_PATTERN.fullmatch, process.stdout.split("\0")))
    if not names:
        raise UserError(f"No new record to pack: git tracks all records in {results_directory}.")
    if archive_path.exists():
        raise UserError(f"{archive_path} already exists. Pass another file name to --pack.")
    with zipfile.ZipFile(archive_path, "x", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.write(results_directory / name, name)
    return sum(name.endswith(RESULT_FILE) for name in names)


def merge_records(results_directory: Path, archive_path: Path) -> list[Path]:
    """Add the records of an archive from `pack_records`, and return the new ones. If any is invalid, add none."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        extracted_records = _extract_records(archive_path, Path(temporary_directory))
        for record in extracted_records:
            _validate_record(record, f"{archive_path}: {record.relative_to(temporary_directory)}")
        added_records = [add_record(record, results_directory / record.parents[1].name) for record in extracted_records]
    return [record for record in added_records if record]


def _extract_records(archive_path: Path, output_directory: Path) -> list[Path]:
    try:
        with zipfile.ZipFile(archive_path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            for member in members:
                if not _MEMBER_PATTERN.fullmatch(member.filename):
                    raise UserError(
                        f"{archive_path} contains {member.filename!r}, which is not a record file. "
                        "Create the archive with --pack."
                    )
            if sum(member.file_size for member in members) > MAX_ARCHIVE_BYTES:
                raise UserError(f"{archive_path} exceeds the limit of {MAX_ARCHIVE_BYTES // 2**30} GiB uncompressed.")
            archive.extractall(output_directory, members)
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read {archive_path} as a zip archive: {error}") from error
    return sorted({(output_directory / member.filename).parent for member in members})


def _validate_record(record_directory: Path, location: str) -> None:
    """Raise UserError, prefixed with `location`, if the record is incomplete or stored under the wrong name."""
    for name in RECORD_FILES:
        if not (record_directory / name).exists():
            raise UserError(f"{location} has no {name}.")
    try:
        experiment_name = build_experiment_name(resolve_config(read_result(record_directory)["config"]))
    except UserError as error:
        raise UserError(f"{location} is not a record that this checkout can read. {error}") from error
    if experiment_name != record_directory.parent.name:
        raise UserError(f"{location} contains the result of another experiment, {experiment_name}.")
