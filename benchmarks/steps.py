"""Training steps against their baselines: the drafter's alone, and whole ones with the base model."""

import gc
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from benchmarks.plain import DEPTH, PlainRecipe
from benchmarks.setting import Setting
from fms_fsdp.backends.timing import Stopwatch, peak_flops, seconds_for
from fms_fsdp.base.trace import FINAL, Trace
from fms_fsdp.data.stream.rows import DummyStream
from speculator.drafters.mlp import MLP
from speculator.settings.train import TrainConfig
from speculator.training.plan.drafter_flags import new_shape
from speculator.training.plan.forecast import flops_per_target
from speculator.training.traces.runner import LocalRunner
from speculator.training.traces.sources import Generating, Part, Passes, Reading, TraceSource, step_parts
from speculator.training.trainer import Trainer

RATE = 1e-4
# On a GPU, as much as the plain recipe's logits leave room for beside an 8B model in 80 GB.
ROWS = {"cpu": 2, "cuda": 1}
STAGE_SHAPES = {
    "cpu": {},
    "cuda": {"seq_length": 4096, "batch_size": 1, "stage2_batch_size": 32, "stage2_seq_length": 128},
}
REPEATS = {"cpu": 1, "cuda": 3}
SAME_LOSS = {"loss": "ce", "depth_decay": 1, "speculator_tables": "random", "draft_vocab_size": 0, "optimizer": "adamw"}
Step = Callable[[], Any]


def step(setting: Setting, length: int = 4096) -> dict[str, Any]:
    """The drafter's forward, backward and update, from given hidden states. Memory counts its weights and optimizer."""
    base, rows = setting.base, ROWS[setting.device.type]
    # Ids that every draft vocabulary here holds, so that no target is skipped.
    tokens = torch.randint(min(setting.config().draft_vocab_size, base.config.vocab_size), (rows, length + DEPTH + 1))
    hidden = torch.randn(*tokens.shape, base.config.hidden_size, device=base.device, dtype=base.embedding.dtype)
    trace = Trace(tokens, torch.zeros_like(tokens), tokens >= 0, {FINAL: hidden})

    def plain() -> Step:
        recipe = PlainRecipe(setting.stock, new_shape(base.config, setting.config()).width)
        return lambda: recipe.step(hidden[:, :length], tokens[:, 1:].to(base.device), RATE)

    def ours(**flags: Any) -> Step:
        trainer = _trainer(setting, setting.config(**flags))
        return lambda: trainer.step([Part(trace, [], lambda: trace)], RATE)

    figures: dict[str, Any] = {}
    for name, build in {"our_defaults": ours, "ours": lambda: ours(**SAME_LOSS), "plain": plain}.items():
        before = _reset_peak(base.device)
        seconds = seconds_for(build(), base.layout.world, REPEATS[base.device.type])
        figures[name] = {"tokens_per_second": rows * length / seconds, "peak_gb": (_peak(base.device) - before) / 1e9}
    return figures | {
        "speed_ratio": figures["ours"]["tokens_per_second"] / figures["plain"]["tokens_per_second"],
        "memory_ratio": figures["ours"]["peak_gb"] / max(figures["plain"]["peak_gb"], 1e-9),
    }


def stages(setting: Setting) -> dict[str, Any]:
    """A whole step of each stage, the base model's work included: our defaults against the plain recipe."""
    base, config = setting.base, setting.config(**STAGE_SHAPES[setting.device.type])
    stream = DummyStream(min(config.draft_vocab_size, base.config.vocab_size), config.seq_length + DEPTH + 1, 0)
    runner, world = LocalRunner(lambda: base), base.layout.world
    passes = Passes(world, config.seq_length + DEPTH + 1, (FINAL,))
    reading, generating = Reading(stream, runner, passes, 0), Generating(stream, runner, passes, config, base)

    def parts(source: TraceSource) -> list[Part]:
        return step_parts(source, 0, config, world, Stopwatch(base.device))

    repeats, trainer, stored = (
        REPEATS[base.device.type],
        _trainer(setting, config),
        [replace(part, traced=cache(part.traced)) for part in parts(reading)],
    )
    ours = {
        "stage1": seconds_for(lambda: trainer.step(parts(reading), RATE), world, repeats),
        "stage1_replayed": seconds_for(lambda: trainer.step(stored, RATE), world, repeats),
        "stage2": seconds_for(lambda: trainer.step(parts(generating), RATE), world, 1),
    }
    base_flops, target_flops = runner.flops_per_token, flops_per_target(trainer.objective.drafter)
    trainer = None
    _reset_peak(base.device)

    recipe, rows = (
        PlainRecipe(setting.stock, new_shape(base.config, config).width),
        stored[0].text.tokens.to(base.device),
    )
    prompts = [
        stream.prompt(number, config.stage2_prompt_length).tokens.tolist() for number in range(config.stage2_batch_size)
    ]
    prompts = torch.tensor(prompts, device=base.device)
    plain = {
        "stage1": seconds_for(lambda: recipe.stage1(rows, RATE), world, repeats),
        "stage2": seconds_for(lambda: recipe.stage2(prompts, config.stage2_seq_length, RATE), world, 1),
    }
    tokens = config.batch_size * config.seq_length
    flops = tokens * (base_flops + DEPTH * target_flops)
    return {
        "our_seconds": ours,
        "plain_seconds": plain,
        "speed_ratios": {name: plain[name.removesuffix("_replayed")] / seconds for name, seconds in ours.items()},
        "stage1_tokens_per_second": tokens / ours["stage1"],
        "stage1_mfu": flops / ours["stage1"] / peak_flops(base.device, base.embedding.dtype),
    }


def _trainer(setting: Setting, config: TrainConfig) -> Trainer:
    base = setting.base
    with base.device:
        drafter = MLP(new_shape(base.config, config))
    return Trainer(
        drafter.initialize(base.embedding, base.head.weight[drafter.vocabulary]), base.head, config, base.layout.world
    )


def _reset_peak(device: torch.device) -> int:
    """The memory in use, from which the peak starts again. On a CPU this needs Linux."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")
    return _peak(device)


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
