#!/usr/bin/env bash
# Sets up .venv, then runs the linters and the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh" worker,dev

scripts/lint.sh
# Two files at a time: most tests keep only one core busy.
pytest --numprocesses 2 --dist loadfile "$@"
