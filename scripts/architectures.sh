#!/usr/bin/env bash
# Check tiny models of published architectures against transformers: all of them, or those named.
#   scripts/architectures.sh [NAME ...]      # the names are in tests/support/tiny_architectures.py
set -euo pipefail
cd "$(dirname "$0")/.."
ARCHITECTURES="${*:-all}" exec python -m pytest tests/base/test_{published_architectures,architectures_on_ranks}.py
