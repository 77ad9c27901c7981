#!/usr/bin/env bash
# Installs the project with its test tools if need be, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh test
# The tests of --server start a real llama.cpp. Without one they are skipped, except where CI is set.
if [ ! -x .venv/llama.cpp/bin/llama-server ]; then
    micromamba create --yes --quiet --prefix "$PWD/.venv/llama.cpp" --override-channels --channel conda-forge \
        'llama.cpp=9222=cpu*' >&2 || echo "llama.cpp could not be installed from conda-forge with micromamba." >&2
fi
# The `speculators` package loads our exports. It caps the version of transformers, so it stays off our own path.
if [ ! -d .venv/speculators/speculators ]; then
    { .venv/bin/pip install --quiet httpx loguru openai pydantic-settings &&
        .venv/bin/pip install --quiet --no-deps --target .venv/speculators speculators==0.9.0 hs-connectors==0.9.0; } >&2 ||
        echo "The speculators package could not be installed." >&2
fi
# The models are tiny, and the ranks of a test share the cores: more threads would only wait on each other.
OMP_NUM_THREADS=1 exec .venv/bin/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder "$@"
