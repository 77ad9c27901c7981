"""Train the other families of drafters on the corpus that a finished run wrote, and print how they all compare.

    python scripts/compare_drafters.py --model_path=MODEL --run=RUN --prompts=FILE --minutes=10

`minutes` is one number, or one for each family, as in '{eagle3: 10, llama: 5}'. Runs in `folder` are resumed.
"""

import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import fire
import torch

import speculator
from fms_fsdp.base.generation import Script, Turn, generate
from fms_fsdp.base.loading import load_base
from fms_fsdp.base.model import BaseModel
from fms_fsdp.base.options import BaseOptions
from fms_fsdp.base.trace import Trace
from fms_fsdp.data.prompts import read_prompts
from fms_fsdp.mesh import World, pick_device
from fms_fsdp.metrics import read_metrics
from fms_fsdp.terminal import take_terminal
from speculator.decoding.costs import measure_costs
from speculator.decoding.decoder import Sampling, decode, replay, tokens_of
from speculator.decoding.drafting import ReadyDrafter, Strategy
from speculator.drafters import FAMILIES, family_of
from speculator.drafters.stored import read_speculator
from speculator.evaluation.measure import BUILT_IN_PROMPTS
from speculator.training.objective import Objective, ObjectiveOptions, align, chain_passes

NEW_TOKENS, BATCH = 128, 40


def acceptance(strategy: Strategy, traces: list[Trace]) -> float:
    """Of the decoder's own drafting, step by step along answers that are already known."""
    tokens = passes = 0
    for trace in traces:
        for row, mask, features in zip(trace.tokens, trace.mask, strategy.features(trace.states)):
            prompt, answer = row[: int(mask.nonzero()[0])].tolist(), row[mask].tolist()
            tokens += len(answer) - 1
            passes += len(list(replay(strategy, prompt, answer, features))) - 1
    return tokens / passes


@torch.no_grad()
def predicted(objective: Objective, traces: list[Trace]) -> float:
    """The chain's acceptance as validation finds it, from training's parallel pass."""
    depth = objective.drafter.shape.depth
    batches = [align(trace.select(slice(row, row + 1)), depth) for trace in traces for row in range(len(trace.tokens))]
    counts = [chain_passes(batch, objective(batch, torch.ones(depth))[2]) for batch in batches]
    return sum(tokens for tokens, _ in counts) / sum(passes for _, passes in counts)


def race(base: BaseModel, trees: dict[str, Strategy], prompts: list[list[int]], temperature: float) -> dict[str, str]:
    """Each family's speed-up over our plain loop, and its mismatches. A seed gives one text with any draft."""
    seconds, wrong = Counter(), Counter()
    for seed, prompt in enumerate(prompts):
        answers = {}
        for name, strategy in {"plain": Strategy(), **trees}.items():
            start = time.perf_counter()
            answers[name] = tokens_of(decode(base, strategy, prompt, Sampling(NEW_TOKENS, temperature, seed)))
            seconds[name] += time.perf_counter() - start
            wrong[name] += answers[name] != answers["plain"]
    return {name: f"{seconds['plain'] / seconds[name]:.2f} | {wrong[name]} of {len(prompts)}" for name in trees}


def training_minutes(lines: list[dict]) -> float:
    tokens = [0, *(line["tokens_seen"] for line in lines)]
    return sum((end - start) / line["tokens_per_second"] for start, end, line in zip(tokens, tokens[1:], lines)) / 60


def main(
    model_path: str,
    run: str,
    prompts: str = str(BUILT_IN_PROMPTS),
    minutes: float | dict[str, float] = 10,
    folder: str = "runs/compared",
    timed_every: int = 1,
    sampled_every: int = 1,
) -> None:
    """Of the prompts, every `timed_every`th is timed, and every `sampled_every`th is used at temperature 1."""
    take_terminal("fms_fsdp", "speculator")
    first = family_of(read_speculator(Path(run) / "speculator").drafter)
    minutes = minutes if isinstance(minutes, dict) else dict.fromkeys(FAMILIES.keys() - {first}, minutes)
    common = {"data_path": Path(run) / "corpus", "evaluate": False, "smoke_test": "none"}
    runs = {first: Path(run)} | {
        name: speculator.train(model_path, drafter=name, minutes=budget, ckpt_save_path=Path(folder) / name, **common)
        for name, budget in sorted(minutes.items())
    }
    base = load_base(BaseOptions(model_path), World(pick_device()))
    drafters = {name: read_speculator(path / "speculator").drafter.to(base.device) for name, path in runs.items()}
    costs = measure_costs(base)
    trees = {name: Strategy(ReadyDrafter(drafter, base), True, costs) for name, drafter in drafters.items()}
    layers = {layer for drafter in drafters.values() for layer in drafter.taps}

    print("| Family | Parameters | Minutes of training | Steps | Chain on held-out corpus text |\n|" + " --- |" * 5)
    for name, path in runs.items():
        lines, size = read_metrics(path / "metrics.jsonl"), sum(p.numel() for p in drafters[name].parameters())
        steps, held_out = lines[-1]["step"], lines[-1]["validation_acceptance_length"]
        print(f"| {name} | {size / 1e6:.1f}M | {training_minutes(lines):.1f} | {steps} | {held_out:.2f} |")

    every = [prompt.tokens(base.tokenizer) for prompt in read_prompts(prompts)]
    for temperature, chosen in (0.0, every), (1.0, every[::sampled_every]):
        scripts = [Script([Turn(prompt, NEW_TOKENS, temperature)], [seed]) for seed, prompt in enumerate(chosen)]
        scripts.sort(key=lambda script: len(script.turns[0].given))
        top_k = base.config.vocab_size if temperature else 1
        traces = [generate(base, scripts[at : at + BATCH], layers, top_k) for at in range(0, len(scripts), BATCH)]
        timed = race(base, trees, chosen[::timed_every], temperature)
        lookup = acceptance(replace(next(iter(trees.values())), drafter=None), traces)
        print(f"\nTemperature {temperature:g}, {len(chosen)} prompts. Lookup alone: {lookup:.2f}.\n")
        print("| Family | Chain | Predicted chain | Tree | Speed-up | Mismatches |\n|" + " --- |" * 6)
        for name, tree in trees.items():
            objective = Objective(drafters[name], base.head, ObjectiveOptions("ce"))
            figures = (
                acceptance(Strategy.chain(tree.drafter), traces),
                predicted(objective, traces),
                acceptance(tree, traces),
            )
            print(f"| {name} | {' | '.join(f'{figure:.3f}' for figure in figures)} | {timed[name]} |", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
