#!/usr/bin/env bash
# Makes .venv in the checkout and installs the project into it. Quick when there is nothing to do.
# Usage: scripts/setup.sh [EXTRAS], for example `scripts/setup.sh fms,datasets`.
set -euo pipefail
cd "$(dirname "$0")/.."
extras=${1:-}
stamp=".venv/installed-$(cksum pyproject.toml | cut -d' ' -f1)-$extras"
[ -e "$stamp" ] && exit 0

[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
install() { .venv/bin/python -m pip install --disable-pip-version-check --quiet "$@"; }
echo "Installing into $PWD/.venv" >&2

# PyPI's torch for Linux brings gigabytes of CUDA. Without a GPU, take a CPU build that pip is already configured to
# find, or else PyTorch's own.
torch=torch==2.13.0
if ! .venv/bin/python -c 'import torch' 2>/dev/null && [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
    install "$torch+cpu" 2>/dev/null ||
        install "$torch" --index-url https://download.pytorch.org/whl/cpu ||
        echo "No CPU build of torch could be had, so the CUDA build is used." >&2
fi
install "$torch" --editable ".${extras:+[$extras]}"
touch "$stamp"
