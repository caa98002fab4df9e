#!/usr/bin/env bash
# Sourced by the other scripts. Sets CHECKOUT, and PYTHON to an interpreter that has the dependencies.
#
# If PYTHON is already set, that environment is used unchanged. Otherwise this installs into .venv on first use, after
# a change to the requirements, and after an interrupted installation. A script that needs the linters or pytest
# sets `extra=dev` first.
set -euo pipefail

CHECKOUT=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)

find_python() {
    local candidate
    for candidate in python3 python3.13 python3.12 python3.11 python; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "error: longtail requires Python 3.11 or later. Install it, or set PYTHON to an environment's interpreter." >&2
    return 2
}

# If stderr is a terminal, show only the latest line of stdin. Otherwise discard stdin.
show_last_line() {
    local line
    if [[ -t 2 ]]; then
        while IFS= read -r line; do printf '\r\033[K%.78s' "$line" >&2; done
        printf '\r\033[K' >&2
    else
        cat >/dev/null
    fi
}

install_environment() {
    local venv=$CHECKOUT/.venv expected_stamp installed_stamp python
    [[ ${extra:-} == dev ]] || extra=all
    # The stamp includes the path, because a virtual environment is not relocatable.
    expected_stamp="$CHECKOUT $(cat "$CHECKOUT/requirements.txt" "$CHECKOUT/pyproject.toml" | cksum)"
    installed_stamp=$(cat "$venv/installed" 2>/dev/null || true)
    if [[ -x $PYTHON && ($installed_stamp == "$expected_stamp $extra" || $installed_stamp == "$expected_stamp dev") ]]; then
        return
    fi
    echo "Installing into $venv. The first time, this takes a few minutes." >&2
    rm -f "$venv/installed"
    if ! "$PYTHON" -m pip --version &>/dev/null; then
        python=$(find_python)
        rm -f "$venv"/bin/python*  # These links may point to an uninstalled interpreter.
        "$python" -m venv "$venv" >&2
    fi
    if ! "$PYTHON" -m pip install --disable-pip-version-check --editable "${CHECKOUT}[$extra]" 2>&1 |
        tee "$venv/install.log" | show_last_line; then
        tail -n 15 "$venv/install.log" >&2
        echo "error: The installation failed. The full output of pip is in $venv/install.log." >&2
        return 1
    fi
    echo "$expected_stamp $extra" >"$venv/installed"  # Written last, so it marks a complete installation.
}

if [[ -z ${PYTHON:-} ]]; then
    PYTHON=$CHECKOUT/.venv/bin/python
    install_environment
elif ! command -v "$PYTHON" >/dev/null; then
    echo "error: PYTHON=$PYTHON is not an executable. Set it to an interpreter, or unset it to use .venv." >&2
    exit 2
elif [[ $PYTHON == */* && $PYTHON != /* ]]; then
    PYTHON=$PWD/$PYTHON  # Some scripts change the working directory.
fi
