"""What the general path costs, on a model that can take the fast one. The two take turns, so that load affects both.

python scripts/benchmark_paths.py --speculator_path RUN
"""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import fire
import torch

from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.loading.load import load_base
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.trace import FINAL
from fms_fsdp.data.prompts import read_prompts
from fms_fsdp.mesh import World
from speculator.decoding.decoder import Sampling, decode, speculative_strategy
from speculator.decoding.drafting import FrozenDrafter, Strategy
from speculator.evaluation.measure import BUILT_IN_PROMPTS
from speculator.storage.locate import find_ours


def compare(name: str, models: list[BaseModel], work: Callable[[BaseModel, Any], list[int]], cases: list[Any]) -> None:
    """`work` gives the tokens that each pass of the base model made or read."""
    ratios, seconds, passes = [], [0.0, 0.0], [[], []]
    for case in cases:
        rates = []
        for path, base in enumerate(models):
            start = time.perf_counter()
            made = work(base, case)
            spent = time.perf_counter() - start
            seconds[path], passes[path] = seconds[path] + spent, passes[path] + made
            rates.append(sum(made) / spent)
        ratios.append(rates[0] / rates[1])
    fast, general = (
        f"{sum(made) / spent:,.1f} tokens/s" + f", acceptance length {sum(made) / len(made):.3f}" * ("draft" in name)
        for made, spent in zip(passes, seconds)
    )
    print(f"{name}: fast {fast}; general {general}; the general path takes {median(ratios):.2f} times as long")


def main(speculator_path: str, prompts: int = 8, tokens: int = 64, rows: int = 32) -> None:
    speculator = find_ours(speculator_path)
    options = [BaseOptions(speculator.base_name, base_dtype="fp32", general_path=general) for general in (False, True)]
    models = [load_base(each, World()) for each in options]
    texts = [prompt.tokens(models[0].tokenizer) for prompt in read_prompts(str(BUILT_IN_PROMPTS))]

    def read(base: BaseModel, seed: int) -> list[int]:
        packed = torch.randint(len(base.embedding), (max(rows // 8, 1), 256), generator=torch.manual_seed(seed))
        documents = (torch.rand(packed.shape) < 1 / 128).cumsum(1)
        base.read(packed, documents, documents >= 0)
        return [packed.numel()]

    def answer(base: BaseModel, seed: int) -> list[int]:
        requests = [Request([Turn(text, tokens, 1.0)], [seed, row]) for row, text in enumerate(texts[:rows])]
        return [int(generate(base, requests, [FINAL]).mask.sum())]

    compare("Reading packed rows", models, read, [0, 1, 2])
    compare("Batched generation", models, answer, [0])
    chain = Strategy.chain(FrozenDrafter(speculator.drafter, models[0]))
    strategies = {
        "Plain decoding": dict.fromkeys(models, Strategy()),
        "Chains of drafts": dict.fromkeys(models, chain),
        "Each path's own drafts": {base: speculative_strategy(base, speculator.drafter) for base in models},
    }
    for name, strategy in strategies.items():

        def passes(base: BaseModel, text: list[int], strategy: dict[BaseModel, Strategy] = strategy) -> list[int]:
            return [len(made.tokens) for made in decode(base, strategy[base], text, Sampling(tokens))][1:]

        compare(name, models, passes, texts[:: len(texts) // prompts][:prompts])


if __name__ == "__main__":
    fire.Fire(main)
