"""A report overwrites the unedited files of a previous report, and no others."""

import pytest
from synthetic_runs import run_report

from longtail.analysis.report import builder
from longtail.analysis.report.builder import MANIFEST_FILE, save_report
from longtail.utils.errors import UserError

FIRST_REPORT = {"a.csv": b"1\n", "report.tex": b"first\n", "report.md": b"first\n"}
SECOND_REPORT = dict.fromkeys(FIRST_REPORT, b"second\n")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != MANIFEST_FILE}


def test_missing_runs_raise_error_and_write_nothing(tmp_path):
    with pytest.raises(UserError, match="No finished run"):
        run_report(tmp_path)
    with pytest.raises(UserError, match="not a directory"):
        run_report(tmp_path / "typo")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", FIRST_REPORT)
@pytest.mark.parametrize("previous_report", [{}, FIRST_REPORT], ids=["created", "edited"])
def test_user_file_raises_error_and_nothing_is_written(tmp_path, name, previous_report):
    save_report(tmp_path, previous_report)
    (tmp_path / name).write_bytes(b"user")
    with pytest.raises(UserError, match=f"would replace {name} in"):
        save_report(tmp_path, SECOND_REPORT)
    assert read_files(tmp_path) == previous_report | {name: b"user"}


def test_directory_without_manifest_is_not_overwritten(tmp_path):
    save_report(tmp_path, FIRST_REPORT)
    (tmp_path / MANIFEST_FILE).unlink()
    with pytest.raises(UserError, match="Move or delete these files"):
        save_report(tmp_path, SECOND_REPORT)
    assert read_files(tmp_path) == FIRST_REPORT


def test_previous_report_is_overwritten_and_stale_files_are_returned(tmp_path):
    save_report(tmp_path, FIRST_REPORT | {"stale.csv": b"2"})
    (tmp_path / "main.tex").write_bytes(b"user")
    (tmp_path / "a.csv").write_bytes(b"1\r\n")  # only the line ending changes
    assert save_report(tmp_path, SECOND_REPORT) == ["stale.csv"]
    assert read_files(tmp_path) == SECOND_REPORT | {"main.tex": b"user", "stale.csv": b"2"}
    assert save_report(tmp_path, FIRST_REPORT | {"stale.csv": b"3"}) == []


def test_interrupted_report_can_be_overwritten(tmp_path, monkeypatch):
    def write_until_page(path, content):
        if path.name == "report.md":
            raise KeyboardInterrupt
        path.write_bytes(content)

    save_report(tmp_path, FIRST_REPORT)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(builder, "write_atomically", write_until_page)
        save_report(tmp_path, SECOND_REPORT)
    save_report(tmp_path, dict.fromkeys(FIRST_REPORT, b"third"))
    assert set(read_files(tmp_path).values()) == {b"third"}
