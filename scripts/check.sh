#!/usr/bin/env bash
# The linters and the tests side by side, with the tools of the active environment. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

report="$(mktemp)"
trap 'rm -f "$report"' EXIT
scripts/lint.sh >"$report" 2>&1 &
linters=$!

# One thread to a process: idle OpenMP threads would spin on the cores that the others need.
export OMP_NUM_THREADS=1
# Without bytecode yet, each of pytest's processes would compile torch and the tests for itself.
[ -d tests/__pycache__ ] || pytest --collect-only >/dev/null || true
# Not in the background, where the processes that tests start would ignore SIGINT.
status=0
pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder "$@" || status=$?

if wait "$linters"; then
    echo "The linters passed."
else
    cat "$report"
    echo "The linters failed." >&2
    status=1
fi
exit "$status"
