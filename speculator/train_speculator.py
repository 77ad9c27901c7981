"""`speculator train`, as the script that fms-fsdp's users run under torchrun."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])  # the checkout, in place of this folder
    from speculator.cli import main

    main(["train", *sys.argv[1:]])
