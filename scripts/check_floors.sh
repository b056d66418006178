#!/usr/bin/env bash
# Runs the tests with every package in setup.cfg at the oldest version that it allows. Arguments go to pytest.
# The environment, build/floors, takes several GB, because that torch comes with CUDA.
set -euo pipefail
cd "$(dirname "$0")/.."

environment=build/floors
[ -x "$environment/bin/pip" ] || "${PYTHON:-python3}" -m venv "$environment"
source "$environment/bin/activate"

# Exact pins, so that a floor which cannot be installed beside the others fails here.
sed -nE 's/^ +([A-Za-z0-9_-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' setup.cfg >"$environment/floors.txt"
pip install --quiet uv
uv pip install --quiet --constraint "$environment/floors.txt" --editable ".[worker,pandas,postgres,ray,s3,dev]"

export HF_HUB_DISABLE_TELEMETRY=1 OMP_NUM_THREADS=1
pytest "$@"
