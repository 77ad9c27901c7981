"""Train the other families of drafters on the corpus that a finished run wrote, and print how they all compare.

    python scripts/compare_drafters.py --model_path=MODEL --run=RUN --prompts=FILE --minutes=10

`minutes` is one number, or one for each family, as in '{eagle3: 10, llama: 5}'. Runs in `folder` are resumed.
"""

from dataclasses import replace
from pathlib import Path

import fire

import speculator
from bench.scoring import acceptance, answers, ours, predicted_chain, race
from bench.setting import Setting
from fms_fsdp.backends.devices import pick_device
from fms_fsdp.metrics import read_metrics
from fms_fsdp.terminal import take_terminal
from speculator.decoding.costs import measure_costs
from speculator.decoding.drafting import FrozenDrafter, Strategy
from speculator.drafters import FROM_SCRATCH, family_of
from speculator.drafters.stored import read_speculator
from speculator.evaluation.measure import BUILT_IN_PROMPTS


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
    """Of the prompts, every `sampled_every`th is used at temperature 1, and of those used every `timed_every`th is
    timed."""
    take_terminal("fms_fsdp", "speculator")
    first = family_of(read_speculator(Path(run) / "speculator").drafter)
    minutes = minutes if isinstance(minutes, dict) else dict.fromkeys(set(FROM_SCRATCH) - {first}, minutes)
    common = {"data_path": Path(run) / "corpus", "evaluate": False, "smoke_test": "none"}
    runs = {first: Path(run)} | {
        name: speculator.train(model_path, drafter=name, minutes=budget, ckpt_save_path=Path(folder) / name, **common)
        for name, budget in sorted(minutes.items())
    }
    setting = Setting(model_path, pick_device(), Path(folder), prompts)
    base = setting.decoding_base
    drafters = {name: read_speculator(path / "speculator").drafter.to(base.device) for name, path in runs.items()}
    costs = measure_costs(base)
    trees = {name: Strategy(FrozenDrafter(drafter, base), True, costs) for name, drafter in drafters.items()}
    layers = {layer for drafter in drafters.values() for layer in drafter.taps}

    print("| Family | Parameters | Minutes of training | Steps | Chain on held-out corpus text |\n|" + " --- |" * 5)
    for name, path in runs.items():
        lines, size = read_metrics(path / "metrics.jsonl"), sum(p.numel() for p in drafters[name].parameters())
        steps, held_out = lines[-1]["step"], lines[-1]["validation_acceptance_length"]
        print(f"| {name} | {size / 1e6:.1f}M | {training_minutes(lines):.1f} | {steps} | {held_out:.2f} |")

    for temperature, chosen in (0.0, setting.prompt_tokens), (1.0, setting.prompt_tokens[::sampled_every]):
        traces, raced = answers(base, chosen, layers, temperature), chosen[::timed_every]
        timed = race(base, {name: ours(base, tree) for name, tree in trees.items()}, raced, temperature)
        lookup = acceptance(replace(trees[first], drafter=None), traces)
        print(
            f"\nTemperature {temperature:g}, {len(chosen)} prompts, {len(raced)} timed. Lookup alone: {lookup:.2f}.\n"
        )
        print("| Family | Chain | Predicted chain | Tree | Speed-up | Mismatches |\n|" + " --- |" * 6)
        for name, tree in trees.items():
            chain, predicted = (
                acceptance(Strategy.chain(tree.drafter), traces),
                predicted_chain(drafters[name], base, traces),
            )
            figures = f"{chain:.3f} | {predicted:.3f} | {acceptance(tree, traces):.2f} | {timed[name]['speedup']:.2f}"
            print(f"| {name} | {figures} | {timed[name]['mismatches']} |", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
