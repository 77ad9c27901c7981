"""Acceptance length, speed-up and mismatches, on a list of prompts."""

import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fms_fsdp.base.model import BaseModel
from fms_fsdp.base.trace import FINAL
from fms_fsdp.data.prompts import Prompt
from fms_fsdp.metrics import now
from fms_fsdp.terminal import Progress
from speculator.decoding.decoder import Sampling, count_passes, decode, room_after
from speculator.decoding.drafting import Strategy

FORMAT_VERSION = 1
BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.jsonl")
# Both plain decoders are timed on this many prompts. One that is then this much slower is not timed further.
RACE_PROMPTS, CLEARLY_SLOWER = 4, 1.15


@dataclass(frozen=True)
class Answer:
    prompt: Prompt
    passes: list[list[int]]  # the tokens of each; the first read the prompt
    drafted: int
    seconds: float
    chain_passes: int
    lookup_passes: int
    plain_seconds: dict[str, float]  # by decoder, for as many tokens as this answer has
    mismatch: dict[str, Any] | None


def evaluate(
    base: BaseModel, strategy: Strategy, prompts: list[Prompt], sampling: Sampling, raw: bool = False
) -> dict[str, Any]:
    """Decode each prompt speculatively and plainly in turn, so that the machine's moods touch both alike."""
    encoded = [prompt.tokens(base.tokenizer, raw) for prompt in prompts]
    rooms = [room_after(base, tokens, sampling.max_new_tokens) for tokens in encoded]
    plain: dict[str, Callable[[list[int], Sampling], Any]] = {
        "our loop": lambda tokens, how: [t for made in decode(base, Strategy(), tokens, how) for t in made.tokens],
        "transformers": lambda tokens, how: base.stock_generate(tokens, how.max_new_tokens, how.temperature),
    }
    warm_up = replace(sampling, max_new_tokens=min(4, rooms[0]))
    plain = {name: decoder for name, decoder in plain.items() if decoder(encoded[0], warm_up)}
    list(decode(base, strategy, encoded[0], warm_up))

    answers: list[Answer] = []
    with Progress("Evaluating", len(prompts), "prompts") as progress:
        for number, (prompt, tokens, room) in enumerate(zip(prompts, encoded, rooms)):
            how = replace(sampling, max_new_tokens=room, seed=sampling.seed + number)
            answers.append(_answer(base, strategy, prompt, tokens, how, plain))
            if len(answers) == RACE_PROMPTS:
                seconds = {name: sum(answer.plain_seconds[name] for answer in answers) for name in plain}
                plain = {name: plain[name] for name in plain if seconds[name] < CLEARLY_SLOWER * min(seconds.values())}
            progress.show(len(answers))

    baseline = min(plain, key=lambda name: sum(answer.plain_seconds[name] for answer in answers))
    raced = [answer for answer in answers if "transformers" in answer.plain_seconds]
    categories = dict.fromkeys(prompt.category for prompt in prompts if prompt.category)
    return {
        "format_version": FORMAT_VERSION,
        "model": base.name,
        "device": _describe_device(base),
        "temperature": sampling.temperature,
        "max_new_tokens": sampling.max_new_tokens,
        "baseline": baseline,
        **_figures(answers, baseline, sampling),
        "speedup_over_transformers": _figures(raced, "transformers", sampling)["speedup"] if raced else None,
        "categories": {
            name: _figures([answer for answer in answers if answer.prompt.category == name], baseline, sampling)
            for name in categories
        },
        "mismatch_list": [{"prompt": answer.prompt.text, **answer.mismatch} for answer in answers if answer.mismatch],
        "answers": [
            {"prompt": a.prompt.text, "category": a.prompt.category, "spans": _spans(base, a)} for a in answers
        ],
    }


def _answer(
    base: BaseModel, strategy: Strategy, prompt: Prompt, tokens: list[int], sampling: Sampling, plain: dict[str, Any]
) -> Answer:
    start = now(base.device)
    passes = list(decode(base, strategy, tokens, sampling))
    seconds = now(base.device) - start
    answer = [token for made in passes for token in made.tokens]

    plain_seconds, mismatch = {}, None
    for name, decoder in plain.items():
        start = now(base.device)
        expected = decoder(tokens, sampling)
        plain_seconds[name] = (now(base.device) - start) * len(answer) / len(expected)
        if not sampling.temperature and expected != answer:
            mismatch = _mismatch(base, tokens, answer, expected)

    assert strategy.drafter is not None
    features = torch.cat([made.features for made in passes])
    chain, lookup = Strategy.chain(strategy.drafter), replace(strategy, drafter=None)
    return Answer(
        prompt,
        [made.tokens for made in passes],
        sum(made.drafted for made in passes),
        seconds,
        count_passes(chain, tokens, answer, features),
        count_passes(lookup, tokens, answer, features),
        plain_seconds,
        mismatch,
    )


def _mismatch(base: BaseModel, prompt: list[int], answer: list[int], expected: list[int]) -> dict[str, Any]:
    """Where two answers part, and how near a tie the model was there."""
    at = next(index for index, (ours, theirs) in enumerate(zip([*answer, -1], [*expected, -2])) if ours != theirs)
    text = torch.tensor([prompt + expected[:at]])
    best = base.logits(base.run(text, torch.arange(text.shape[1])[None])[FINAL][:, -1])[0].topk(2).values
    return {"position": at, "logit_gap": float(best[0] - best[1])}


def _figures(answers: list[Answer], baseline: str, sampling: Sampling) -> dict[str, Any]:
    verified = sum(len(tokens) for answer in answers for tokens in answer.passes[1:])
    passes = sum(len(answer.passes) - 1 for answer in answers)
    seconds = sum(answer.seconds for answer in answers)

    def per_pass(count: int) -> float:
        return verified / count if count else 1.0

    return {
        "prompts": len(answers),
        "acceptance_length": per_pass(passes),
        "tree_size": sum(answer.drafted for answer in answers) / max(passes, 1),
        "chain_acceptance_length": per_pass(sum(answer.chain_passes for answer in answers)),
        "lookup_acceptance_length": per_pass(sum(answer.lookup_passes for answer in answers)),
        "speedup": sum(answer.plain_seconds[baseline] for answer in answers) / seconds,
        "tokens_per_second": (verified + len(answers)) / seconds,
        "mismatches": None if sampling.temperature else sum(answer.mismatch is not None for answer in answers),
    }


def _spans(base: BaseModel, answer: Answer) -> list[tuple[str, bool]]:
    """The answer's text in pieces, each with whether it was drafted."""
    tokens: list[int] = []
    spans, shown = [], ""
    for made in answer.passes:
        for piece, drafted in (made[:-1], True), (made[-1:], False):
            tokens += piece
            # A character can span tokens, and shows as U+FFFD until it is whole.
            text = base.tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")
            if len(text) > len(shown):
                spans.append((text[len(shown) :], drafted))
                shown = text
    return spans


def _describe_device(base: BaseModel) -> str:
    cuda = base.device.type == "cuda"
    name = (
        torch.cuda.get_device_name(base.device)
        if cuda
        else f"{torch.get_num_threads()} {platform.machine()} CPU threads"
    )
    return f"{name}, {str(base.embedding.dtype).removeprefix('torch.')}"
