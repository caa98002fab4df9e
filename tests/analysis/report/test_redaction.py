"""A report on private data contains neither its images nor its paths, unless they are requested."""

import re
from pathlib import Path

import pytest
from image_helpers import write_noise_images
from synthetic_runs import DIGITS, read_csv_rows, run_report, write_synthetic_run

SECRET = "oncology"
CUSTOM_DATA = {"data.name": "list", "data.root": f"/srv/{SECRET} (a)/{SECRET}.csv"}


def find_files_containing(directory, text):
    """Return the names of the files in `directory` whose name or content contains `text`."""
    paths = list(Path(directory).iterdir())
    assert paths
    return [path.name for path in paths if text.encode() in path.name.encode() + path.read_bytes()]


def find_files_with_photos(directory):
    """Return the names of the files that contain a JPEG, raw or in base64. Figures are PNG and PDF files."""
    signatures = (b"JFIF", b"data:image", b"/DCTDecode")
    return [path.name for path in Path(directory).iterdir() if any(map(path.read_bytes().__contains__, signatures))]


@pytest.mark.slow
def test_photos_and_paths_are_written_only_on_request(tiny, cli, request):
    paths = write_noise_images(Path(SECRET).absolute(), cat=30, dog=30)
    cli(tiny, "data.name=folder", f"data.root={paths[0].parents[1]}", "data.size=8", "optim.epochs=0", "grid.seed=[0]")
    request.getfixturevalue("figure_specs")  # the grid's report has rendered the figures, which is slow
    assert SECRET in cli("report", "runs", "--out", "default").err
    for directory in (Path("runs/reports/tiny"), Path("default")):
        assert not find_files_containing(directory, SECRET) and not find_files_with_photos(directory)
        assert not any("mistakes" in path.name for path in directory.iterdir())

    cli("report", "runs", "--out", "requested", "--misclassifications")
    assert {Path(name).suffix for name in find_files_with_photos("requested")} == {".jpg", ".html"}
    assert {Path(name).suffix for name in find_files_containing("requested", SECRET)} == {".csv", ".html"}


@pytest.mark.parametrize(
    ("base_settings", "key", "value"),
    [
        (CUSTOM_DATA, "data.root", f"{SECRET}{{}}.csv"),
        (CUSTOM_DATA, "data.images", f"{SECRET}{{}}"),
        (CUSTOM_DATA, "data.exclude", f"{SECRET}{{}}*"),
        (CUSTOM_DATA, "data.test", f"C:\\{SECRET}\\test{{}}.csv"),
        (CUSTOM_DATA, "model.init_from", f"{SECRET}{{}}.safetensors"),
        (CUSTOM_DATA | {"method.name": "distill"}, "method.teacher", f"/srv/{SECRET}/run{{}}"),
        (DIGITS, "model.init_from", f"runs/{SECRET}-ce-erm-012345678{{}}/seed0"),
    ],
)
def test_runs_that_differ_in_a_path_are_distinguished_without_it(tmp_path, figure_specs, base_settings, key, value):
    for index in range(2):
        write_synthetic_run(tmp_path, base_settings | {key: value.format(index)})
    run_report(tmp_path)
    assert not find_files_containing(tmp_path / "out", SECRET) and SECRET not in repr(figure_specs["per_class"][:2])
    assert len({(row["data"], row["name"]) for row in read_csv_rows(tmp_path / "out/experiments.csv")}) == 2


@pytest.mark.usefixtures("figure_specs")
@pytest.mark.parametrize(
    ("grid", "overrides", "expected"),
    [
        ("{data.root: [/ROOT/a, /ROOT/b]}", [], r"folder-\w{8} \| folder-\w{8}"),
        ("{columns: {birds: {data.root: /ROOT/birds}}}", [], r"\| birds \|"),
        (
            "{columns: {birds: {data.root: birds}}}",
            ["data.root=/x/ROOT", "data.imbalance=exp"],
            r"folder-\w{8}-exp100 \|",
        ),
        (
            "{rows: {A: {data.root: a, optim.lr: 1}}}",
            ["data.root=/a b) c=d/ROOT", "optim.lr=2"],
            r"A \(data.root=\\?#\w{8} optim.lr=2\)",
        ),
        ("{rows: {A: {grid: {model.init_from: [ROOT1.pth, ROOT2.pth]}}}}", [], r"A \(init\\?_from=\\?#\w{8}\)"),
    ],
)
def test_grid_names_contain_no_path(tmp_path, run_grid, grid, overrides, expected):
    config = f"data: {{name: folder, root: photos}}\ngrid: {grid}".replace("ROOT", SECRET)
    grid_page = run_grid(config, *(override.replace("ROOT", SECRET) for override in overrides))
    for page, directory in [(grid_page, "reports/grid"), (run_report(tmp_path), "out")]:
        assert re.search(expected, page) and not find_files_containing(tmp_path / directory, SECRET)


@pytest.mark.usefixtures("figure_specs")
@pytest.mark.parametrize("finished_settings", [DIGITS, CUSTOM_DATA])
def test_skipped_private_run_is_named_only_in_the_terminal(tmp_path, capsys, finished_settings):
    write_synthetic_run(tmp_path, finished_settings)
    (write_synthetic_run(tmp_path, CUSTOM_DATA | {"seed": 1}) / "result.json").write_text("{")
    assert "were only printed: 1." in run_report(tmp_path)
    assert not find_files_containing(tmp_path / "out", SECRET)
    assert re.search(rf"Skipped: .*{SECRET}.*seed1", capsys.readouterr().err)
