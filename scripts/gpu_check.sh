#!/usr/bin/env bash
# Runs every GPU test and benchmark from this checkout, and writes one report. It needs no network and installs nothing.
# --help lists the parts and the options. PYTHON names the interpreter that has torch.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"

# What an installation would provide: the folders under `towline.`, and a version. tests.gpu_check removes it all.
mkdir "$scratch/towline" "$scratch/towline.dist-info"
for folder in client comm coordinator pipeline scripts worker; do
    ln -s "$checkout/$folder" "$scratch/towline/$folder"
done
version="$(sed -n 's/^version *= *//p' "$checkout/setup.cfg")"
printf 'Metadata-Version: 2.1\nName: towline\nVersion: %s\n' "$version" >"$scratch/towline.dist-info/METADATA"

export PYTHONPATH="$scratch:$scratch/wheels:$checkout${PYTHONPATH:+:$PYTHONPATH}"
exec "${PYTHON:-python3}" -P -m tests.gpu_check "$scratch" "$@"
