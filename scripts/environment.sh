# To be sourced: makes .venv, installs Towline with the extras in $1, and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

python="${PYTHON:-python3}"
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "Towline needs Python 3.11 or newer. Set PYTHON to one." >&2
    exit 1
fi
[ -x .venv/bin/pip ] || "$python" -m venv .venv
source .venv/bin/activate

echo "Installing into .venv; the first time takes a few minutes."
# Few of the installed modules are ever imported, so Python compiles those as it meets them, and keeps the result.
unset PYTHONDONTWRITEBYTECODE
pip install --quiet --no-compile --constraint constraints.txt --editable ".[$1]"
export HF_HUB_DISABLE_TELEMETRY=1
