"""The baseline: fms-fsdp's recipe written the plain way, on stock transformers, with whole-vocabulary logits."""

import itertools
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.base.generation import Request
from fms_fsdp.base.loading.pretrained import find_end_tokens
from speculator.drafters.mlp import MLP
from speculator.settings.drafter import DrafterSettings

DEPTH = 3


def continue_texts(model: Any, texts: Sequence[Sequence[int]], limit: int, **sampling: Any) -> list[list[int]]:
    """Each text with what `generate` adds to it in one batch, up to and with its end token."""
    longest = max(map(len, texts))
    tokens = torch.tensor([[0] * (longest - len(text)) + list(text) for text in texts], device=model.device)
    mask = torch.tensor([[0] * (longest - len(text)) + [1] * len(text) for text in texts], device=model.device)
    output = model.generate(tokens, attention_mask=mask, max_new_tokens=limit, pad_token_id=0, **sampling)
    ends, added = find_end_tokens(model.generation_config, None), output[:, longest:].tolist()
    counts = (next((count for count, token in enumerate(new, 1) if token in ends), None) for new in added)
    return [[*text, *new[:count]] for text, new, count in zip(texts, added, counts)]


def two_turns(request: Request, answer_length: int) -> Request:
    """Its question and first answer, at the limits and temperatures that `run_requests` needs all rows to share."""
    if len(request.turns) == 1:
        return request
    question, answer = request.turns[:2]
    turns = replace(question, limit=answer_length // 4), replace(answer, limit=answer_length, temperature=0.6)
    return Request(turns, request.seed)


def run_requests(model: Any, requests: Sequence[Request], top_k: int) -> list[list[int]]:
    """The documents that our generation would make of these requests, with one `generate` for each turn."""
    texts: list[list[int]] = [[] for _ in requests]
    ends = find_end_tokens(model.generation_config, None)
    for turns in zip(*(request.turns for request in requests)):
        # The next turn's given tokens close the last one.
        texts = [[*(text[:-1] if ends & {*text[-1:]} else text), *turn.given] for text, turn in zip(texts, turns)]
        texts = continue_texts(
            model, texts, turns[0].limit, do_sample=True, temperature=turns[0].temperature, top_k=top_k
        )
    return texts


class PlainRecipe:
    def __init__(self, model: Any, width: int) -> None:
        self.model = model
        settings = DrafterSettings(n_speculator_heads=DEPTH, speculator_width=width, speculator_tables="random")
        with model.device:
            self.drafter = MLP(MLP.shape_for(model.config, settings)).initialize(torch.empty(0), torch.empty(0))
        self.optimizer = torch.optim.AdamW(self.drafter.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)

    def stage1(self, rows: Tensor, rate: float) -> float:
        with torch.no_grad():
            hidden = self.model.base_model(rows[:, : -DEPTH - 1], use_cache=False).last_hidden_state
        return self.step(hidden, rows[:, 1:], rate)

    def stage2(self, prompts: Tensor, length: int, rate: float) -> float:
        made = self.model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            min_new_tokens=length,
            max_new_tokens=length,
            do_sample=True,
            top_k=10,
            pad_token_id=0,
            output_hidden_states=True,
            return_dict_in_generate=True,
        )
        hidden = torch.cat([layers[-1][:, -1:] for layers in made.hidden_states], dim=1)
        return self.step(hidden[:, :-DEPTH], made.sequences[:, -length:], rate)

    def step(self, hidden: Tensor, following: Tensor, rate: float) -> float:
        """`following` holds the token after each hidden state's, and DEPTH more."""
        length, dtype = hidden.shape[1], self.model.dtype
        with torch.autocast(hidden.device.type, dtype, enabled=dtype != torch.float32):
            state, loss = self.drafter._start(hidden), 0.0
            for depth in range(DEPTH):
                state = self.drafter.step(state, following[:, depth:][:, :length], depth)
                logits = self.drafter.logits(state["output"], depth)
                loss = loss + F.cross_entropy(logits.flatten(0, 1), following[:, depth + 1 :][:, :length].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.drafter.parameters(), 1.0)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def write_corpus(model: Any, requests: Iterator[Request], batch: int, top_k: int, seconds: float) -> list[list[int]]:
    documents, start = [], time.perf_counter()
    while time.perf_counter() - start < seconds:
        documents += run_requests(model, list(itertools.islice(requests, batch)), top_k)
    return documents


def packed_rows(documents: list[list[int]], length: int) -> Iterator[Tensor]:
    """Shuffled documents end to end, for ever."""
    for epoch in itertools.count():
        tokens = torch.tensor(list(itertools.chain(*random.Random(epoch).sample(documents, len(documents)))))
        yield from tokens[: len(tokens) // length * length].view(-1, length)
