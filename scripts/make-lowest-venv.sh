#!/usr/bin/env bash
# Fill .venv-lowest with the lowest versions that pyproject.toml declares. $1 is a venv's bin, with uv.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=.venv-lowest
uv() { "$bin/uv" --quiet --system-certs "$@"; }
bin=$1

uv venv --allow-existing --python "$bin/python" $venv

# Exact versions, so that a floor which cannot be installed is an error, and is not passed over.
grep -oE '"[a-z][a-z0-9-]*(\[[a-z,]+\])?>=[0-9.]+' pyproject.toml |
    sed -E 's/"//; s/\[.*\]//; s/>=/==/' >$venv/floors.txt

# uv keeps what it can of the pins in its output file, so all else stays as in .venv.
cp constraints.txt $venv/requirements.txt
uv pip compile pyproject.toml --extra dev --group lowest --python $venv \
    --constraints $venv/floors.txt --output-file $venv/requirements.txt
echo "--editable ." >>$venv/requirements.txt
uv pip sync --python $venv $venv/requirements.txt
