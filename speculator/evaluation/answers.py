"""One prompt's answer with all that is measured of it: decoded and timed, or generated in a batch and only scored."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fms_fsdp.base.generation import Request, Turn
from fms_fsdp.base.model import BaseModel
from fms_fsdp.base.trace import FINAL, Trace
from fms_fsdp.metrics import now
from speculator.decoding.decoder import Pass, Sampling, decode, read_prompt, replay, tokens_of
from speculator.decoding.drafting import Strategy

# A prompt's tokens, and how to answer it.
Question = tuple[list[int], Sampling]
PlainDecoder = Callable[[list[int], Sampling], Any]
# Both plain decoders are timed on this many prompts. One that is then this much slower is not timed further.
RACE_PROMPTS, CLEARLY_SLOWER = 4, 1.15
WARM_UP_TOKENS = 8  # enough for the plain pass to be captured
UNTIMED_ROWS, UNTIMED_TOKENS = 32, 32768
# Two logits tie if they differ by at most this many times their dtype's relative precision.
TIE = 2
Generate = Callable[[Sequence[Request], Iterable[int], int], Trace]


@dataclass(frozen=True)
class Answer:
    passes: list[list[int]]  # the tokens of each; the first read the prompt
    drafted: int
    prompt_length: int
    chain: list[int]  # the tokens that each pass would give with the drafter's chain alone
    lookup_passes: int
    seconds: float = 0.0
    plain_seconds: dict[str, float] = field(default_factory=dict)  # by decoder, for as many tokens as this answer has
    mismatch: dict[str, Any] | None = None


def timed_answers(base: BaseModel, strategy: Strategy, questions: list[Question]) -> Iterator[tuple[int, Answer]]:
    """Decode each prompt speculatively and plainly in turn, so that load affects both equally."""
    plain: dict[str, PlainDecoder] = {
        "our loop": lambda prompt, how: tokens_of(decode(base, Strategy(), prompt, how)),
        "transformers": lambda prompt, how: base.stock_generate(
            prompt, how.max_new_tokens, how.temperature, how.top_p, how.top_k
        ),
    }
    first, sampling = questions[0]
    warm_up = replace(sampling, max_new_tokens=min(WARM_UP_TOKENS, sampling.max_new_tokens))
    plain = {name: decoder for name, decoder in plain.items() if decoder(first, warm_up)}
    list(decode(base, strategy, first, warm_up))

    totals = dict.fromkeys(plain, 0.0)
    for count, (prompt, sampling) in enumerate(questions, 1):
        answer = _timed(base, strategy, prompt, sampling, plain)
        yield count - 1, answer
        totals = {name: totals[name] + answer.plain_seconds[name] for name in plain}
        if count == RACE_PROMPTS:
            plain = {name: plain[name] for name in plain if totals[name] < CLEARLY_SLOWER * min(totals.values())}


def untimed_answers(
    generate: Generate, vocab_size: int, strategy: Strategy, questions: list[Question]
) -> Iterator[tuple[int, Answer]]:
    """Generate the answers in batches, which is several times quicker, and draft along them."""
    longest = max(len(prompt) + how.max_new_tokens for prompt, how in questions)
    size = min(UNTIMED_ROWS, max(UNTIMED_TOKENS // longest, 1))
    # A batch is padded to its longest prompt.
    by_length = sorted(range(len(questions)), key=lambda number: len(questions[number][0]))
    for numbers in (by_length[start : start + size] for start in range(0, len(questions), size)):
        batch = [questions[number] for number in numbers]
        requests = [Request([Turn(prompt, how.max_new_tokens, how.temperature)], [how.seed]) for prompt, how in batch]
        how = batch[0][1]
        top_k = 1 if not how.temperature else how.top_k if how.top_k > 0 else vocab_size
        trace = generate(requests, {FINAL, *strategy.taps}, top_k)
        for number, tokens, mask, features in zip(numbers, trace.tokens, trace.mask, strategy.features(trace.states)):
            prompt = questions[number][0]
            yield number, _scored(strategy, prompt, list(replay(strategy, prompt, tokens[mask].tolist(), features)))


def _timed(
    base: BaseModel, strategy: Strategy, prompt: list[int], sampling: Sampling, plain: dict[str, PlainDecoder]
) -> Answer:
    start = now(base.device)
    passes = list(decode(base, strategy, prompt, sampling))
    seconds, answer = now(base.device) - start, tokens_of(passes)
    plain_seconds, mismatch = {}, None
    for name, decoder in plain.items():
        start = now(base.device)
        expected = decoder(prompt, sampling)
        plain_seconds[name] = (now(base.device) - start) * len(answer) / len(expected)
        if not sampling.temperature and expected != answer:
            mismatch = _mismatch(base, prompt, answer, expected)
    return replace(_scored(strategy, prompt, passes), seconds=seconds, plain_seconds=plain_seconds, mismatch=mismatch)


def _scored(strategy: Strategy, prompt: list[int], passes: list[Pass]) -> Answer:
    assert strategy.drafter is not None
    features = torch.cat([made.features for made in passes])
    chain, lookup = (
        [len(made.tokens) for made in replay(other, prompt, tokens_of(passes), features)][1:]
        for other in (Strategy.chain(strategy.drafter), replace(strategy, drafter=None))
    )
    drafted = sum(made.drafted for made in passes)
    return Answer([made.tokens for made in passes], drafted, len(prompt), chain, len(lookup))


def _mismatch(base: BaseModel, prompt: list[int], answer: list[int], expected: list[int]) -> dict[str, Any]:
    """Where two answers part, and how far apart the model puts their two tokens there."""
    at = next(index for index, (ours, theirs) in enumerate(zip([*answer, -1], [*expected, -2])) if ours != theirs)
    text = prompt + expected[:at]
    hidden, _ = read_prompt(base, Strategy(), text, base.new_cache(len(text)))
    logits = base.logits(hidden)[0].cpu()
    chosen = logits[[*answer[at : at + 1], *expected[at : at + 1]]]
    gap = float(logits.max() - chosen.min())
    rounding = TIE * torch.finfo(base.embedding.dtype).eps * float(logits.abs().max())
    return {"position": at, "logit_gap": gap, "tie": len(chosen) == 2 and gap <= rounding}
