"""Acceptance along answers that are generated once, and a race between decoders."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from fms_fsdp.backends.timing import now
from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.trace import Trace
from speculator.decoding.decoder import Sampling, decode, tokens_of
from speculator.decoding.drafting import Strategy
from speculator.drafters.interface import Drafter
from speculator.evaluation.answers import WARM_UP_TOKENS
from speculator.settings.train import ObjectiveOptions
from speculator.training.objective.alignment import Objective, align, chain_passes

NEW_TOKENS, BATCH = 128, 40
Decoder = Callable[[list[int], Sampling], list[int]]


def answers(base: BaseModel, prompts: list[list[int]], layers: Iterable[int], temperature: float = 0.0) -> list[Trace]:
    """A trace of one row for each prompt, shortest prompt first."""
    scripts = [Request([Turn(p, NEW_TOKENS, temperature)], [seed]) for seed, p in enumerate(sorted(prompts, key=len))]
    top_k, rows = base.config.vocab_size if temperature else 1, []
    for start in range(0, len(scripts), BATCH):
        trace = generate(base, scripts[start : start + BATCH], layers, top_k)
        for row, length in enumerate((trace.documents == 0).sum(1).tolist()):
            rows.append(trace.select(slice(row, row + 1), length))
    return rows


@torch.no_grad()
def predicted_chain(drafter: Drafter, base: BaseModel, traces: list[Trace]) -> float:
    """The chain's acceptance as validation finds it, from training's parallel pass."""
    objective, depth = Objective(drafter, base.head, ObjectiveOptions("ce")), drafter.shape.depth
    batches = [align(trace, depth) for trace in traces]
    counts = [chain_passes(batch, objective(batch, torch.ones(depth))[2]) for batch in batches]
    return sum(tokens for tokens, _ in counts) / sum(passes for _, passes in counts)


def ours(base: BaseModel, strategy: Strategy) -> Decoder:
    return lambda prompt, sampling: tokens_of(decode(base, strategy, prompt, sampling))


def race(
    base: BaseModel, decoders: dict[str, Decoder], prompts: list[list[int]], temperature: float = 0.0
) -> dict[str, dict[str, float]]:
    """Each decoder against our plain loop, in turn on each prompt. For ours, a seed gives one text with any draft."""
    decoders, sampling = {"plain": ours(base, Strategy()), **decoders}, Sampling(NEW_TOKENS, temperature)
    for decoder in decoders.values():
        decoder(prompts[0], replace(sampling, max_new_tokens=WARM_UP_TOKENS))
    seconds: dict[str, list[float]] = {name: [] for name in decoders}
    wrong: Counter[str] = Counter()
    for seed, prompt in enumerate(prompts):
        texts = {}
        for name, decoder in decoders.items():
            start = now(base.device)
            texts[name] = decoder(prompt, replace(sampling, seed=seed))
            seconds[name].append((now(base.device) - start) * len(texts["plain"]) / len(texts[name]))
            wrong[name] += texts[name] != texts["plain"]
    plain = seconds.pop("plain")
    return {
        name: {
            "prompts": len(prompts),
            "speedup": sum(plain) / sum(own),
            "lowest_speedup": min(a / b for a, b in zip(plain, own)),
            "mismatches": wrong[name],
        }
        for name, own in seconds.items()
    }
