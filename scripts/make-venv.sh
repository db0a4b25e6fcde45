#!/usr/bin/env bash
# Bring .venv in line with pyproject.toml and constraints.txt. PYTHON picks a new venv's interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

stamp=.venv/.installed

# The range is PyMC's. Running the candidate also weeds out pyenv shims of inactive versions.
is_supported() {
    "$1" -c 'import sys; sys.exit(not (3, 12) <= sys.version_info < (3, 16))' >/dev/null 2>&1
}

find_python() {
    local pyenv_root candidate candidates
    pyenv_root=$(pyenv root 2>/dev/null || echo "${PYENV_ROOT:-${HOME:-}/.pyenv}")
    # Oldest first: the pins are tested on 3.12.
    for minor in 12 13 14 15; do
        candidates+=("python3.$minor" "$pyenv_root/versions/3.$minor".*/bin/python)
    done
    candidates+=(python3 python)
    if [[ -n ${PYTHON:-} ]]; then
        candidates=("$PYTHON")
    fi
    for candidate in "${candidates[@]}"; do
        # Debian and Ubuntu ship ensurepip, which venv needs, as a separate package.
        if is_supported "$candidate" && "$candidate" -c 'import ensurepip' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    cat >&2 <<MESSAGE
conjmc needs Python 3.12 to 3.15 with its venv module, and found none${PYTHON:+ at $PYTHON}.
Install one, with any of
    pyenv install 3.12
    brew install python@3.12
    apt install python3.12-venv
or name one: make demo PYTHON=/path/to/python3.12
MESSAGE
    return 1
}

# The folder counts too, because an editable install does not survive a move.
wanted=$({ pwd -P; cat pyproject.toml constraints.txt; } | cksum)
if is_supported .venv/bin/python && [[ -f $stamp && $(<"$stamp") == "$wanted" ]]; then
    exit
fi

if ! is_supported .venv/bin/python || ! .venv/bin/pip --version >/dev/null 2>&1; then
    python=$(find_python)
    echo "Making .venv with $("$python" --version)"
    "$python" -m venv --clear .venv
fi

echo "Installing the pinned packages into .venv"
rm -f "$stamp"
.venv/bin/python -m pip install --quiet --disable-pip-version-check \
    --constraint constraints.txt --editable '.[dev]'
echo "$wanted" >"$stamp"
