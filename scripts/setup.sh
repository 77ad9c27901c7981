#!/usr/bin/env bash
# Makes .venv in the checkout and installs the project into it. Quick when there is nothing to do.
# Usage: scripts/setup.sh [EXTRAS], for example `scripts/setup.sh fms,datasets`.
# TORCH_BUILD=cpu or cuda overrides the choice of torch's build.
set -euo pipefail
cd "$(dirname "$0")/.."
extras=${1:-}

# PyPI's torch for Linux brings gigabytes of CUDA. A cluster's login node has no GPU, but its jobs need that build.
build=cpu
if [ "$(uname)" = Linux ] && { nvidia-smi -L || type sbatch || type qsub || type bsub; } >/dev/null 2>&1; then
    build=cuda
fi
build=${TORCH_BUILD:-$build}
if [ "$build" != cpu ] && [ "$build" != cuda ]; then
    echo "TORCH_BUILD is '$build'. Set it to cpu or cuda, or unset it." >&2
    exit 2
fi
sources=$(cksum pyproject.toml fms_fsdp/backends/x86/*.[ch] | cksum | cut -d' ' -f1)
stamp=".venv/installed-$sources-$build-$extras"
[ -e "$stamp" ] && exit 0

[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
install() { .venv/bin/python -m pip install --disable-pip-version-check --quiet "$@"; }
echo "Installing into $PWD/.venv" >&2

version=2.13.0
present=$(.venv/bin/python -c 'import torch; print("cuda" if torch.version.cuda else "cpu")' 2>/dev/null || true)
if [ "$build" = cuda ] && [ "$present" != cuda ]; then
    install "torch===$version" # unlike ==, this does not take $version+cpu for a match
elif [ -z "$present" ] && [ "$(uname)" = Linux ]; then
    # A CPU build that pip is already configured to find, or else PyTorch's own.
    install "torch==$version+cpu" 2>/dev/null ||
        install "torch==$version" --index-url https://download.pytorch.org/whl/cpu ||
        { echo "No CPU build of torch could be had, so the CUDA build is used." >&2 && install "torch==$version"; }
elif [ -z "$present" ]; then
    install "torch==$version"
fi
# The kernels of other sources are about to be replaced, so going back to those must build them again.
find .venv -maxdepth 1 -name 'installed-*' ! -name "installed-$sources-*" -delete
install --editable ".${extras:+[$extras]}"
touch "$stamp"
