#!/usr/bin/env bash
# Runs the GPU tests and the GPU benchmark, and ends with a table. It needs no network, and a GPU of 80 GB.
# Run it with the Python environment active (`scripts/setup.sh test` makes one). Arguments go to the benchmark.
set -uo pipefail
cd "$(dirname "$0")/.."
export HF_HUB_OFFLINE=1 PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
python -c '
import sys
from fms_fsdp.errors import UserError
from fms_fsdp.backends.devices import pick_device
try:
    pick_device("cuda")
except UserError as error:
    sys.exit(str(error).partition(" Or give")[0])' || exit 2

whole_gpu=tests/gpu/test_preset_memory.py
OMP_NUM_THREADS=1 python -m pytest tests/gpu --ignore=$whole_gpu -q --tb=short -rs --numprocesses=auto --maxprocesses=12
tests=$?
python -m pytest $whole_gpu -q --tb=short -rP || tests=$?
python -m benchmarks --device=cuda "$@" || exit
[ "$tests" = 0 ] && echo "The GPU tests passed." || echo "The GPU tests FAILED: see above."
exit "$tests"
