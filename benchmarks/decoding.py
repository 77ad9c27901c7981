"""Decoding: ours against plain decoding, and against transformers' own speculation."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import Any

import torch

from benchmarks.llama_cpp import llama_cpp
from benchmarks.plain import continue_texts
from benchmarks.scoring import NEW_TOKENS, Decoder, ours, race
from benchmarks.setting import Setting
from fms_fsdp.backends.timing import now, seconds_for
from fms_fsdp.backends.x86.recording import Recording
from fms_fsdp.base.models.interface import BaseModel
from speculator.decoding.decoder import Sampling, decode, speculative_strategy, tokens_of
from speculator.decoding.drafting import FrozenDrafter, Strategy
from speculator.decoding.tree import measure_costs
from speculator.drafters import FAMILIES, FROM_SCRATCH
from speculator.evaluation.measure import evaluate
from speculator.storage.locate import find_speculator
from speculator.training.plan.drafter_flags import new_shape

LOOKUP_TOKENS = 10
PROMPT = list(range(100, 164))


def verification(setting: Setting) -> dict[str, Any]:
    """A pass over a tree, relative to a pass over one token."""
    costs = measure_costs(setting.decoding_base)
    return {f"{nodes}_nodes": costs[nodes - 1] for nodes in (4, 8, 16)}


def drafting(setting: Setting) -> dict[str, Any]:
    """A whole step of decoding with each family's chain, relative to a plain one. A longer acceptance is a gain."""
    base = setting.decoding_base

    def step(strategy: Strategy) -> float:
        times = [now(base.device) for _ in decode(base, strategy, PROMPT, Sampling(NEW_TOKENS // 2))]
        return median(later - earlier for earlier, later in pairwise(times))

    return {family: step(Strategy.chain(_untrained(setting, family))) / step(Strategy()) for family in FROM_SCRATCH}


def _untrained(setting: Setting, family: str) -> FrozenDrafter:
    base = setting.decoding_base
    torch.manual_seed(0)
    with base.device:
        new = FAMILIES[family](new_shape(base.config, setting.config(drafter=family)))
    return FrozenDrafter(new.initialize(base.embedding, base.head.weight[new.vocabulary]), base)


def plain_decoding(setting: Setting) -> dict[str, Any]:
    """One sequence with no draft. At best a token takes the time to read the weights once."""
    base, stock, prompt = setting.decoding_base, setting.decoding_stock, PROMPT
    how = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    decoders = {
        "ours": lambda: len(tokens_of(decode(base, Strategy(), prompt, Sampling(NEW_TOKENS)))),
        "transformers": lambda: (
            stock.generate(torch.tensor([prompt], device=base.device), **how).shape[1] - len(prompt)
        ),
    }
    rates = {name: decoder() / seconds_for(decoder, base.layout.world, 1) for name, decoder in decoders.items()}
    weights = base.head.weight.nbytes + sum(p.nbytes for block in base.blocks for p in block.parameters())
    source, target = torch.ones(2, min(weights, 2**31), dtype=torch.uint8, device=base.device)
    bandwidth = 2 * source.nbytes / seconds_for(lambda: target.copy_(source), base.layout.world)
    return {
        "tokens_per_second": rates,
        "speed_ratio": rates["ours"] / rates["transformers"],
        "share_of_copy_bandwidth": rates["ours"] * weights / bandwidth,
        **({"share_outside_linear_layers": _share_outside_linear_layers(base)} if base.device.type == "cpu" else {}),
    }


@torch.inference_mode()
def _share_outside_linear_layers(base: BaseModel) -> float:
    """Of a whole step of plain decoding. The linear layers alone are timed between the steps, with no Python."""
    layers = [layer for block in base.blocks for layer in block.modules() if isinstance(layer, torch.nn.Linear)]
    inputs = [base.embedding.new_ones(1, layer.in_features) for layer in layers]
    linear, seconds = Recording(), []
    linear.record(
        lambda: [*(base.kernels[x](values) for x, values in zip(layers, inputs)), base.logits(base.embedding[:1])]
    )
    start = now(base.device)
    for _ in decode(base, Strategy(), PROMPT, Sampling(NEW_TOKENS)):
        middle = now(base.device)
        linear.replay()
        seconds.append((middle - start, (start := now(base.device)) - middle))
    return median(1 - alone / step for step, alone in seconds)


def decoding(
    setting: Setting,
    speculator_path: str,
    assistant: str | None = None,
    every: Sequence[int] = (1, 10, 10, 4),
    llama_server: str | None = None,
) -> dict[str, Any]:
    """`every` thins the prompts: for our figures, an untrained drafter's, and the two races with peers."""
    base, stock = setting.decoding_base, setting.decoding_stock
    strategy = speculative_strategy(base, find_speculator(speculator_path, base).drafter)
    result = evaluate(base, strategy, setting.prompts[:: every[0]], Sampling(NEW_TOKENS))
    del result["answers"]

    untrained = {"untrained": ours(base, replace(strategy, drafter=_untrained(setting, "mlp")))}

    def peer(**how: Any) -> Decoder:
        def decoder(prompt: list[int], sampling: Sampling) -> list[int]:
            return continue_texts(stock, [prompt], sampling.max_new_tokens, do_sample=False, **how)[0][len(prompt) :]

        return decoder

    peers = {
        "ours": ours(base, strategy),
        "generate": peer(),
        "prompt_lookup": peer(prompt_lookup_num_tokens=LOOKUP_TOKENS),
    }
    if assistant:
        peers["assistant_model"] = peer(assistant_model=setting.load(assistant, stock.dtype))
    if llama_server:
        with llama_cpp(setting, llama_server) as server:
            raced = race(base, {"ours": peers["ours"], "llama.cpp": server.decode}, setting.prompt_tokens[:: every[3]])
        result["llama.cpp"] = {**raced, "speed_ratio": raced["ours"]["speedup"] / raced["llama.cpp"]["speedup"]}
    return {
        **result,
        "costs": strategy.costs,
        **race(base, untrained, setting.prompt_tokens[:: every[1]]),
        "race": race(base, peers, setting.prompt_tokens[:: every[2]]),
    }
