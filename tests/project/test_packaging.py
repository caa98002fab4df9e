"""The contents of the wheel, the pinned versions, and the installation by the shell scripts."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from run_helpers import CHECKOUT

# Replaces python3 and the interpreter in .venv, and logs its arguments.
FAKE_PYTHON = """#!/usr/bin/env bash
case "$1 $2 $3" in
    "-m venv "*) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
    "-m pip install") echo "install ${6##*clone}" >>"$LOG"; seq 290; exit "${PIP_STATUS:-0}" ;;
    *train.py*) (IFS='|'; echo "$PWD|${*:2}") >>"$LOG" ;;
esac
"""


@pytest.mark.slow
def test_wheel_contains_exactly_the_package_files(tmp_path):
    source = tmp_path / "my clone"
    for directory in ["configs", *(path.parent.name for path in CHECKOUT.glob("*/__init__.py"))]:
        shutil.copytree(CHECKOUT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    top_level_files = {"longtail.py", "py.typed", "train.py"}
    for name in [*top_level_files, "LICENSE", "README.md", "pyproject.toml", "requirements.txt", "setup.py"]:
        shutil.copy(CHECKOUT / name, source)
    for directory in "new", "new/inner", "data", "results", "runs", "scripts", "tests":
        (source / directory).mkdir(exist_ok=True)
        (source / directory / "__init__.py").touch()
    excluded_directories = {"benchmarks", "data", "results", "runs", "scripts", "tests"}
    nested_paths = [path.relative_to(source) for path in source.glob("*/**/*.*")]
    expected = {path.as_posix() for path in nested_paths if path.parts[0] not in excluded_directories} | top_level_files

    build_program = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build_program], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        shipped = {name.removeprefix("longtail/") for name in wheel.namelist() if ".dist-info/" not in name}
    assert shipped == expected
    assert {"engine/runs/code_manifest.json", "metrics/__init__.py", "storage/__init__.py"} <= shipped


def parse_requirements(lines):
    requirements = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {canonicalize_name(requirement.name): requirement.specifier for requirement in requirements}


def test_constraints_pin_every_direct_dependency_to_allowed_version():
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    lines = (CHECKOUT / "requirements.txt").read_text().splitlines()
    lines += [line for extra in extras.values() for line in extra if not line.startswith("longtail")]
    pins = parse_requirements((CHECKOUT / "constraints.txt").read_text().splitlines())
    for name, allowed_versions in parse_requirements(lines).items():
        assert name in pins, f"constraints.txt does not pin {name}"
        (pin,) = pins[name]
        assert pin.operator == "==" and pin.version in allowed_versions, name


@pytest.fixture
def clone(tmp_path):
    directory = tmp_path / "my clone"
    shutil.copytree(CHECKOUT / "scripts", directory / "scripts")
    for name in "requirements.txt", "pyproject.toml":
        shutil.copy(CHECKOUT / name, directory)
    (tmp_path / "python3").write_text(FAKE_PYTHON)
    (tmp_path / "python3").chmod(0o755)
    return directory


def run_script(clone, *argv, script="quickstart.sh", **environment):
    """Run the script from outside the clone. Return its exit status and the logged Python calls."""
    log = clone.parent / "log"
    log.write_text("")
    environment |= {"PATH": f"{clone.parent}:{os.environ['PATH']}", "LOG": str(log)}
    process = subprocess.run([clone / "scripts" / script, *argv], cwd=clone.parent, env=environment)
    return process.returncode, log.read_text().replace(str(clone.parent), "HERE").splitlines()


def test_quickstart_trains_erm_and_then_ldam_drw(clone):
    config = "HERE|HERE/my clone/configs/quickstart.yaml"
    assert run_script(clone) == (0, ["install [all]", f"{config}|loss.name=ce|schedule.name=erm", config])


def test_reinstalls_only_after_changed_requirements_or_failed_installation(clone):
    assert run_script(clone, "a.yaml") == (0, ["install [all]", "HERE|a.yaml"])
    assert run_script(clone, "a.yaml") == (0, ["HERE|a.yaml"])
    (clone / "requirements.txt").write_text("more")
    assert run_script(clone, "a.yaml", PIP_STATUS="1") == (1, ["install [all]"])
    assert run_script(clone, "a.yaml") == (0, ["install [all]", "HERE|a.yaml"])


def test_python_variable_skips_installation(clone):
    assert run_script(clone, "a b.yaml", "x=[1, 2]", PYTHON="./python3") == (0, ["HERE|a b.yaml|x=[1, 2]"])
    assert run_script(clone, PYTHON="./missing") == (2, [])
    assert not (clone / ".venv").exists()


def test_only_test_script_installs_dev_extra(clone):
    assert run_script(clone, "a.yaml") == (0, ["install [all]", "HERE|a.yaml"])
    assert run_script(clone, script="test.sh")[1][0] == "install [dev]"
    assert run_script(clone, "a.yaml") == (0, ["HERE|a.yaml"])


def test_pip_output_is_shown_only_on_failure(clone, capfd):
    run_script(clone, "a.yaml", PIP_STATUS="1")
    assert "\n290\nerror: The installation failed" in capfd.readouterr().err
    assert len((clone / ".venv/install.log").read_text().split()) == 290
    run_script(clone, "a.yaml")
    assert len("".join(capfd.readouterr()).splitlines()) == 1
