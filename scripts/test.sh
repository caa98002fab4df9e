#!/usr/bin/env bash
# Install, then check style and types and run the tests. Arguments go to pytest:  scripts/test.sh -m "not slow"
extra=dev
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"
cd "$CHECKOUT"

"$PYTHON" -m ruff check
"$PYTHON" -m ruff format --check

# mypy names a package after its directory, so it reads the checkout through a symlink named longtail.
link_directory=$(mktemp -d)
trap 'rm -f "$link_directory/longtail"; rmdir "$link_directory"' EXIT
ln -s "$CHECKOUT" "$link_directory/longtail"
(
    cd "$link_directory"
    shopt -s nullglob
    packages=(longtail/*/__init__.py)
    "$PYTHON" -m mypy --config-file longtail/pyproject.toml --cache-dir "$CHECKOUT/.mypy_cache" \
        --explicit-package-bases longtail/train.py "${packages[@]%/__init__.py}" longtail/scripts/*.py
)

# One single-threaded process per core. Pass `-n 0` to run the tests in a single process, for example in a debugger.
OMP_NUM_THREADS=1 "$PYTHON" -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
