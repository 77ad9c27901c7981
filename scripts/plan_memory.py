"""Train briefly, and set the measured peak memory of a rank beside the estimate of `speculator plan`.

python scripts/plan_memory.py --model_path=HuggingFaceTB/SmolLM2-135M-Instruct [other flags of train]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from fms_fsdp.metrics import read_metrics
from fms_fsdp.options import parse
from speculator.cli import read_flags
from speculator.commands.plan import estimate_for
from speculator.settings.train import PlanConfig

BRIEF = {
    "use_dummy_dataset": "true",
    "num_steps": "3",
    "stage2_start_step": "2",
    "seq_length": "256",
    "batch_size": "2",
    "stage2_batch_size": "8",
    "stage2_prompt_length": "16",
    "stage2_seq_length": "8",
    "checkpoint_interval": "1",
    "smoke_test": "none",
    "evaluate": "false",
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        flags = BRIEF | read_flags(sys.argv[1:]) | {"ckpt_save_path": folder}
        config = parse(PlanConfig, flags)
        estimate = estimate_for(config).peak() / 1e9
        command = [sys.executable, "-m", "speculator", "train", *(f"--{name}={x}" for name, x in flags.items())]
        subprocess.run(command, check=True)
        measured = read_metrics(Path(folder) / "metrics.jsonl")[-1]["peak_memory_gb"]
    print(f"Estimated {estimate:.2f} GB, measured {measured:.2f} GB: {estimate / measured - 1:+.0%}.")


if __name__ == "__main__":
    main()
