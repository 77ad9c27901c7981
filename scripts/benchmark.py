"""Measure training, its steps, generation and decoding beside their baselines, and print a table.

    python scripts/benchmark.py training step generation --prompts=FILE
    python scripts/benchmark.py eagle3_step --speculators_python=PYTHON
    python scripts/benchmark.py decoding --speculator_path=RUN --prompts=FILE --llama_server=PROGRAM
    PYTHONPATH=.venv/speculators python scripts/benchmark.py race --run=RUN --prompts=FILE
    python scripts/benchmark.py --device cuda

The last takes a random model of Llama 3.1 8B's shape, and needs no network. Other flags go to the parts in bench/ that
have them. Each part's result joins those already in `folder`/benchmark.json.
"""

import inspect
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fire
import torch

from bench.decoding import decoding, drafting, plain_decoding, verification
from bench.generation import generation
from bench.race import race
from bench.setting import RANDOM, Setting
from bench.steps import eagle3_step, stages, step
from bench.training import training
from fms_fsdp.backends.devices import fast_dtype, pick_device
from fms_fsdp.terminal import take_terminal
from speculator.evaluation.measure import BUILT_IN_PROMPTS

QUICK_PARTS = step, stages, generation, verification, plain_decoding, drafting
PARTS = {part.__name__: part for part in (*QUICK_PARTS, training, eagle3_step, decoding, race)}
MODELS = {"cpu": "HuggingFaceTB/SmolLM2-135M-Instruct", "cuda": RANDOM}


def main(
    *parts: str,
    device: str = "cpu",
    model_path: str | None = None,
    prompts: str = str(BUILT_IN_PROMPTS),
    folder: str | None = None,
    **flags: Any,
) -> None:
    take_terminal("fms_fsdp", "speculator")
    parts, model_path = parts or tuple(part.__name__ for part in QUICK_PARTS), model_path or MODELS[device]
    takes = {name: inspect.signature(PARTS[name]).parameters for name in parts if name in PARTS}
    if unknown := (set(parts) - PARTS.keys()) | flags.keys() - {flag for names in takes.values() for flag in names}:
        sys.exit(f"{unknown.pop()} is neither a part ({', '.join(PARTS)}) nor a flag of those chosen.")
    setting = Setting(
        model_path, pick_device(device), Path(folder or f"runs/benchmark-{Path(model_path).name}"), prompts
    )
    setting.folder.mkdir(parents=True, exist_ok=True)
    output = setting.folder / "benchmark.json"
    results = json.loads(output.read_text()) if output.exists() else {}
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    results |= {"model": model_path, "hardware": hardware, "training_dtype": str(fast_dtype(setting.device))}
    for name in parts:
        results[name] = PARTS[name](setting, **{flag: value for flag, value in flags.items() if flag in takes[name]})
        print(f"{name}, on {hardware}", *table(results[name]), sep="\n", flush=True)
        output.write_text(json.dumps(results, indent=2))


def table(figures: dict[Any, Any], prefix: str = "") -> Iterator[str]:
    for name, value in figures.items():
        if isinstance(value, dict):
            yield from table(value, f"{prefix}{name}: ")
        else:
            yield f"  {f'{prefix}{name}':64}{round(value, 3) if isinstance(value, float) else value!s:>12}"


if __name__ == "__main__":
    fire.Fire(main)
