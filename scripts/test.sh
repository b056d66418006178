#!/usr/bin/env bash
# Sets up .venv, then runs the linters and the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh" worker,postgres,ray,s3,dev
scripts/check.sh "$@"
