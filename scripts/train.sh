#!/usr/bin/env bash
# Installs the project if need be, then trains a speculator with the given flags.
set -euo pipefail
checkout=$(dirname "$0")/..
"$checkout/scripts/setup.sh"
exec "$checkout/.venv/bin/python" "$checkout/speculator/train_speculator.py" "$@"
