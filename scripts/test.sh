#!/usr/bin/env bash
# Installs the project with its test tools if need be, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh test
# The models are tiny, and the ranks of a test share the cores: more threads would only wait on each other.
OMP_NUM_THREADS=1 exec .venv/bin/python -m pytest --numprocesses=2 --dist=loadfile "$@"
