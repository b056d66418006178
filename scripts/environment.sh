# Sourced by demo.sh and test.sh: makes .venv, installs Towline with the extras in $1, and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

python="${PYTHON:-python3}"
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "Towline needs Python 3.11 or newer. Set PYTHON to one." >&2
    exit 1
fi
[ -x .venv/bin/pip ] || "$python" -m venv .venv
source .venv/bin/activate

echo "Installing into .venv; the first time takes a few minutes."
pip install --quiet --constraint constraints.txt --editable ".[$1]"
export HF_HUB_DISABLE_TELEMETRY=1
