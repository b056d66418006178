#!/usr/bin/env bash
# Sets up .venv, then runs the linters and the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh" worker,dev

scripts/lint.sh
# Two files at a time, so each gets one thread: idle OpenMP threads would spin on the other's core.
OMP_NUM_THREADS=1 pytest --numprocesses 2 --dist loadfile "$@"
