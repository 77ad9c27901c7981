"""Acceptance length, speed-up and mismatches, on a list of prompts."""

import logging
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fms_fsdp.backends import backend_of
from fms_fsdp.base.generation import generate
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.data.prepare.conversations import conversations_of
from fms_fsdp.data.prompts import Prompt
from fms_fsdp.data.rows.examples import Chat
from fms_fsdp.errors import UserError
from fms_fsdp.terminal import Progress
from speculator.decoding.decoder import Sampling, room_after
from speculator.decoding.drafting import Strategy
from speculator.decoding.model_sampling import left_out
from speculator.drafters.interface import Drafter
from speculator.evaluation.answers import Generate, Question, timed_answers, untimed_answers
from speculator.evaluation.comparison import LOOKUP, compare
from speculator.evaluation.figures import Answer, chain_figures, figures_of
from speculator.evaluation.stored_figures import EVALUATION_VERSION

log = logging.getLogger(__name__)
BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.jsonl")


def evaluate(
    base: BaseDescription,
    strategy: Strategy,
    prompts: list[Prompt],
    sampling: Sampling,
    raw: bool = False,
    timed: bool = True,
    served: Generate | None = None,
    baselines: Mapping[str, Drafter] | None = None,
    on: str = "prompts",
) -> dict[str, Any]:
    """`base` is the loaded model, unless a server generates the answers, through `served`.

    Where nothing is timed, the drafter is compared with the `baselines` and with lookup. `on` names the prompts.
    """
    questions = [_question(base, prompt, number, sampling, raw) for number, prompt in enumerate(prompts)]
    found: dict[int, Answer] = {}
    with Progress("Evaluating", len(prompts), "prompts") as progress:
        for number, made in _answers(base, strategy, questions, timed, served, baselines or {}):
            found[number] = made
            progress.show(len(found))

    answers = [found[number] for number in range(len(prompts))]
    totals = {name: sum(answer.plain_seconds[name] for answer in answers) for name in answers[-1].plain_seconds}
    baseline = min(totals, key=totals.__getitem__, default=None)
    greedy = not sampling.temperature
    assert strategy.drafter is not None
    raced = [answer for answer in answers if "transformers" in answer.plain_seconds]
    categories: dict[str, list[Answer]] = {}
    sees = any(prompt.has_images for prompt in prompts)
    for prompt, answer in zip(prompts, answers):
        for name in filter(
            None, [prompt.category, sees and ("with images" if prompt.has_images else "without images")]
        ):
            categories.setdefault(str(name), []).append(answer)
    dtype = str(base.embedding.dtype).removeprefix("torch.")
    return {
        "format_version": EVALUATION_VERSION,
        "model": base.name,
        "on": on,
        "device": f"{backend_of(base.device).describe(base.device)}, {dtype}",
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": max(sampling.top_k, 0),
        "generation_config_left_out": left_out(base.name, sampling),
        "max_new_tokens": sampling.max_new_tokens,
        "baseline": baseline,
        **figures_of(answers, baseline, greedy),
        **chain_figures(answers, strategy.drafter.depth),
        "speedup_over_transformers": figures_of(raced, "transformers", greedy)["speedup"],
        "categories": {name: figures_of(own, baseline, greedy) for name, own in categories.items()},
        "comparisons": [] if baseline else _comparisons(on, prompts, answers),
        "checked_against": answers[-1].checked_against,
        "mismatch_list": [{"prompt": p.text, **a.mismatch} for p, a in zip(prompts, answers) if a.mismatch],
        "answers": [
            {"prompt": p.text, "category": p.category, "spans": _spans(base, a)} for p, a in zip(prompts, answers)
        ],
    }


def _comparisons(on: str, prompts: list[Prompt], answers: list[Answer]) -> list[dict[str, Any]]:
    chats = [x for prompt in prompts if isinstance(x := prompt.content, Chat)]
    numbers = iter(
        conversations_of(
            replace(chat, messages=[*chat.messages, {"role": "assistant", "content": None}]) for chat in chats
        )
    )
    groups: list[Hashable] = [next(numbers) if isinstance(p.content, Chat) else p.content for p in prompts]
    passes = [each.baseline_passes | {LOOKUP: each.lookup_passes} for each in answers]
    counts = {name: [(sum(a.chain), len(a.chain), own[name]) for a, own in zip(answers, passes)] for name in passes[0]}
    return [compare(on, name, own, groups).model_dump() for name, own in counts.items()]


def _question(base: BaseDescription, prompt: Prompt, number: int, sampling: Sampling, raw: bool) -> Question:
    tokens = prompt.tokens(base.tokenizer, raw)
    try:
        room = room_after(base, tokens, sampling.max_new_tokens)
    except UserError as error:
        raise UserError(f"Prompt {number + 1}, {prompt.text[:40]!r}, cannot be used. {error}") from None
    return tokens, replace(sampling, max_new_tokens=room, seed=sampling.seed + number)


def _answers(
    base: BaseDescription,
    strategy: Strategy,
    questions: list[Question],
    timed: bool,
    served: Generate | None,
    baselines: Mapping[str, Drafter],
) -> Iterator[tuple[int, Answer]]:
    if not served:
        assert isinstance(base, BaseModel)
        if timed and base.rolls_back:
            return timed_answers(base, strategy, questions)
        if timed:
            log.info("This model's cache cannot take back a rejected draft, so no speed-up is timed.")
        served = partial(generate, base, top_p=questions[0][1].top_p)
    return untimed_answers(served, base.config.vocab_size, strategy, questions, baselines)


def _spans(base: BaseDescription, answer: Answer) -> list[tuple[str, bool]]:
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
