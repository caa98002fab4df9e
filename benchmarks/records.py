"""Reads and writes the benchmark records in results/, and prints them as tables."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..utils.errors import UserError
from ..utils.files import write_atomically

Record = Mapping[str, Any]
IDENTITY_KEYS = "device", "hardware", "dataset", "precision", "variant"


def read_records(path: Path) -> list[Record]:
    try:
        records = json.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else []
    except ValueError:
        records = None
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise UserError(f"{path} is not a JSON list of records. Fix or delete it, or pass another --out.")
    return records


def save_record(new_record: Record, path: Path) -> None:
    """Add `new_record` to the file `path`, replacing any record with the same values of `IDENTITY_KEYS`."""
    records = {tuple(map(record.get, IDENTITY_KEYS)): record for record in [*read_records(path), new_record]}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, (json.dumps(list(records.values()), indent=2) + "\n").encode())


def print_baseline_table(records: Iterable[Record]) -> None:
    header = "Run", "Cold start", "Warm start", "Epoch", "200 epochs", "Host memory", "GPU memory", "Speed-up"
    rows = [
        _format_run(record, prefix)
        for record in records
        for prefix in ("baseline_", "compiled_", "")
        if f"{prefix}seconds" in record
    ]
    # The records of several precisions share one baseline, which is printed once.
    _print_table([*header, "Over the compiled baseline"], dict.fromkeys(rows))


def print_variant_table(records: Iterable[Record]) -> None:
    header = "Variant", "Epoch", "Baseline's epoch", "Speed-up", "Of LDAM-DRW's speed-up", "Epoch against LDAM-DRW's"
    rows = [
        (
            f"{record['variant']} in {record['precision']}",
            f"{record['epoch_seconds']} s",
            f"{record['baseline_epoch_seconds']} s",
            f"{record['speedup']}x",
            f"{record['relative_speedup']:.0%}",
            f"{record['relative_epoch_seconds'] - 1:+.0%}",
        )
        for record in records
    ]
    _print_table(header, rows)


def _format_run(record: Record, prefix: str) -> tuple[str, ...]:
    """Return the table row of the run whose keys in `record` start with `prefix`. longtail's keys have no prefix."""
    precision = record["precision"]
    names = {"baseline_": "baseline", "compiled_": f"compiled baseline in {precision}", "": f"longtail in {precision}"}
    cold_startup_seconds = record.get(f"{prefix}cold_startup_seconds")
    peak_bytes = record[f"{prefix}peak_host_bytes"], record[f"{prefix}peak_gpu_bytes"]
    speedups = record.get(f"{prefix}speedup"), record.get(f"{prefix}speedup_over_compiled")
    return (
        f"{record['dataset']}, {names[prefix]}",
        "-" if cold_startup_seconds is None else f"{cold_startup_seconds} s",
        f"{record[prefix + 'startup_seconds']} s",
        f"{record[prefix + 'epoch_seconds']} s",
        f"{record[prefix + 'seconds']} s, {record[prefix + 'seconds_are']}",
        *(f"{size / 1e9:.2f} GB" if size else "-" for size in peak_bytes),
        *("-" if speedup is None else f"{speedup}x" for speedup in speedups),
    )


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console(width=200).print(table)
