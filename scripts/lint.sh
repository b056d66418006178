#!/usr/bin/env bash
# Style, types and import rules, with the tools of the active environment.
set -euo pipefail
cd "$(dirname "$0")/.."

# mypy cannot follow `package_dir`, so it reads the folders through links.
mkdir -p build/links/towline
for folder in client comm coordinator pipeline scripts worker; do
    ln -sfn "../../../$folder" "build/links/towline/$folder"
done

ruff check .
ruff format --check .
mypy
PYTHONPATH=build/links lint-imports
