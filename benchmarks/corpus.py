"""Generating a corpus: our loop against batched `generate` and llama.cpp, and against the machine's matmul speed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.llama_cpp import llama_cpp
from benchmarks.plain import run_requests, two_turns
from benchmarks.setting import Setting
from fms_fsdp.backends.timing import now, peak_flops
from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.trace import FINAL
from speculator.training.corpus.prompts import TOP_K, CorpusPrompts

STOCK_BATCHES = {"cpu": (64, 128, 256), "cuda": (128, 256)}
LLAMA_CPP_SLOTS = 32


def corpus(
    setting: Setting, stock_batches: Sequence[int] | None = None, llama_server: str | None = None
) -> dict[str, Any]:
    """Training targets a second, over one whole shard of the corpus. Ours also keeps the hidden states."""
    base, config = setting.base, setting.config()
    stock_batches = STOCK_BATCHES[base.device.type] if stock_batches is None else stock_batches
    requests = _requests(setting, max([config.generation_batch_size, *stock_batches]))
    shard, warm_up = requests[: config.generation_batch_size], [Request([Turn([1, 2], 2)], [row]) for row in range(2)]
    run_requests(setting.stock, warm_up, TOP_K)

    def rate(model: BaseModel) -> float:
        generate(model, warm_up)
        start = now(base.device)
        return int(generate(model, shard, [FINAL], TOP_K).mask.sum()) / (now(base.device) - start)

    ours = {"ours": rate(base)}
    if (rounded := base.in_8_bits()) is not base:
        ours["ours in 8 bits"] = rate(rounded)
    peers: dict[str, float] = {}
    for batch in stock_batches:  # its figure also counts the questions
        alike, start = [two_turns(request, config.answer_length) for request in requests[:batch]], now(base.device)
        tokens = sum(map(len, run_requests(setting.stock, alike, TOP_K)))
        given = sum(len(turn.given) for request in alike for turn in request.turns)
        peers[f"transformers, {batch} rows"] = (tokens - given) / (now(base.device) - start)
    if llama_server:
        longest = max(len(request.prompt) + request.most_new_tokens for request in shard)
        with llama_cpp(setting, llama_server, LLAMA_CPP_SLOTS, longest) as peer:
            start = now(base.device)
            peers["llama.cpp"] = peer.count_targets(shard[: 2 * peer.slots], TOP_K) / (now(base.device) - start)
    weights = base.head.weight.numel() + sum(p.numel() for block in base.blocks for p in block.parameters())
    limit = peak_flops(base.device, base.embedding.dtype) / (2 * weights)
    return {
        "tokens_per_second": ours | peers,
        "speed_ratio": {name: own / max(peers.values()) for name, own in ours.items() if peers},
        "share_of_matmul_limit": {name: own / limit for name, own in ours.items()},
    }


def _requests(setting: Setting, count: int) -> list[Request]:
    length = setting.config().answer_length
    if setting.tokenizer:
        prompts = CorpusPrompts(setting.base, length, 0)
        return [prompts.request(row) for row in range(count)]
    tokens = np.random.default_rng(0).integers(setting.base.config.vocab_size, size=(count, 64)).tolist()
    return [Request([Turn(prompt, length)], [row]) for row, prompt in enumerate(tokens)]
