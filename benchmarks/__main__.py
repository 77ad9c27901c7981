"""Measure parts of the product beside their baselines, and print a table.

    python -m benchmarks                    # the quick parts
    python -m benchmarks decoding --speculator_path=RUN --prompts=FILE --llama_server=PROGRAM
    PYTHONPATH=.venv/speculators python -m benchmarks race --run=RUN --prompts=FILE
    python -m benchmarks --device=cuda      # on a random model of Llama 3.1 8B's shape, with no network

Other flags go to the parts that have them. Each part's result joins those already in `folder`/benchmark.json.
"""

import inspect
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fire
import torch

from benchmarks.corpus import corpus
from benchmarks.data import prepare, stream
from benchmarks.decoding import decoding, drafting, plain_decoding, verification
from benchmarks.memory import checkpoint, memory
from benchmarks.prefill import general_path, prefill
from benchmarks.race import race
from benchmarks.setting import RANDOM, Setting
from benchmarks.steps import stages, step
from benchmarks.training import training
from benchmarks.widths import widths
from fms_fsdp.backends.devices import fast_dtype, pick_device
from fms_fsdp.terminal import take_terminal
from speculator.evaluation.measure import BUILT_IN_PROMPTS

QUICK_PARTS = corpus, step, stages, verification, plain_decoding, drafting
OTHER_PARTS = widths, prefill, general_path, decoding, stream, prepare, checkpoint, memory, training, race
PARTS = {part.__name__: part for part in QUICK_PARTS + OTHER_PARTS}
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
