"""One prompt's answer with all that is measured of it: decoded and timed, or generated in a batch and only scored."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.backends.devices import upload
from fms_fsdp.backends.timing import now
from fms_fsdp.base.generation import Request, Turn
from fms_fsdp.base.models.general import GeneralModel
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.trace import FINAL, Trace
from fms_fsdp.data.stream.images import has_images, with_placeholders
from fms_fsdp.data.stream.prefixes import Prefixes
from speculator.decoding.decoder import Pass, Sampling, decode, replay, tokens_of
from speculator.decoding.drafting import Strategy
from speculator.decoding.lookup import Lookup
from speculator.drafters.interface import Drafter
from speculator.evaluation.figures import Answer
from speculator.training.objective.alignment import align

# A prompt's tokens, and how to answer it.
Question = tuple[list[int], Sampling]
PlainDecoder = Callable[[list[int], Sampling], Any]
# Both plain decoders are timed on this many prompts. One that is then this much slower is not timed further.
RACE_PROMPTS, CLEARLY_SLOWER = 4, 1.15
WARM_UP_TOKENS = 8  # enough for the plain forward pass to be captured
UNTIMED_ROWS, UNTIMED_TOKENS = 32, 32768
HEAD_ROWS = 512
# Two logits tie if they differ by at most this many times their dtype's relative precision.
TIE = 2
Generate = Callable[[Sequence[Request], Iterable[int], int], Trace]


@torch.no_grad()
def chain_lengths(drafter: Drafter, prompt: list[int], answer: list[int], features: Tensor) -> list[int]:
    """How many tokens each verification gives in an engine, which drafts the likeliest token at each depth.

    Only drafts that follow the text count, so all are made at once, as in training.
    """
    if len(answer) < 2:
        return []
    text, count, depth = torch.tensor([with_placeholders(prompt) + answer]), len(answer) - 1, drafter.shape.depth
    features = F.pad(features[: text.shape[1] - 1], (0, 0, 0, 1))[None].to(next(drafter.parameters()).dtype)
    states = dict(zip(drafter.aux_layers or [FINAL], features.chunk(len(drafter.aux_layers) or 1, dim=-1)))
    batch = align(Trace(text, text * 0, torch.arange(text.shape[1])[None] >= len(prompt), states), depth)
    outputs, accepted = drafter.unroll(batch.trace, batch.anchors(features.device))[0], torch.zeros(count).long()
    for level in range(depth):
        # The answer's last token is the base model's own.
        reached = ((accepted == level) & (torch.arange(count) + level < count - 1)).nonzero()[:, 0]
        for some in filter(len, reached.split(HEAD_ROWS)):
            best = drafter.logits(outputs[upload(some, outputs.device), level], level).argmax(-1)
            accepted[some] += drafter.vocabulary[best].cpu() == batch.tokens[0, some, level + 1]
    lengths: list[int] = []
    at, each = 0, accepted.tolist()
    while at < count:
        lengths.append(each[at] + 1)
        at += lengths[-1]
    return lengths


def lookup_passes(prompt: list[int], answer: list[int], depth: int) -> int:
    """The verifications that lookup takes with a chain as long as the drafter's. A tree that is cut to what pays here
    would make the comparison depend on this machine's load."""
    lookup, at, passes = Lookup(), 1, 0
    lookup.extend(prompt + answer[:1])
    while at < len(answer):
        matches, end = lookup.matches, at
        while end < min(at + depth, len(answer) - 1):
            guesses = lookup.guesses(matches)
            if max(guesses, key=guesses.__getitem__, default=None) != answer[end]:
                break
            matches, end = lookup.follow(matches, answer[end]), end + 1
        lookup.extend(answer[at : end + 1])
        at, passes = end + 1, passes + 1
    return passes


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
    generate: Generate, vocab_size: int, strategy: Strategy, questions: list[Question], baselines: Mapping[str, Drafter]
) -> Iterator[tuple[int, Answer]]:
    """Generate the answers in batches, which is several times quicker, and draft along them, with the baselines too."""
    layers = {FINAL, *strategy.aux_layers, *(layer for each in baselines.values() for layer in each.aux_layers)}
    cuts = Prefixes(np.array(prompt) for prompt, _ in questions).cuts
    longest = max(len(prompt) + how.max_new_tokens for prompt, how in questions)
    size = min(UNTIMED_ROWS, max(UNTIMED_TOKENS // longest, 1))
    # A batch is padded to its longest prompt.
    by_length = sorted(range(len(questions)), key=lambda number: len(questions[number][0]))
    for numbers in (by_length[start : start + size] for start in range(0, len(questions), size)):
        batch = [questions[number] for number in numbers]
        requests = [
            Request([Turn(prompt, how.max_new_tokens, how.temperature)], [how.seed], cuts(np.array(prompt)))
            for prompt, how in batch
        ]
        how = batch[0][1]
        top_k = 1 if not how.temperature else how.top_k if how.top_k > 0 else vocab_size
        trace = generate(requests, layers, top_k)
        for row, number in enumerate(numbers):
            prompt, answer = questions[number][0], trace.tokens[row, trace.mask[row]].tolist()
            states = {layer: each[row] for layer, each in trace.states.items()}
            scored = _scored(strategy, prompt, list(replay(strategy, prompt, answer, strategy.features(states))))
            passes = {name: len(chain_lengths(x, prompt, answer, x.features(states))) for name, x in baselines.items()}
            yield number, replace(scored, baseline_passes=passes)


def _timed(
    base: BaseModel, strategy: Strategy, prompt: list[int], sampling: Sampling, plain: dict[str, PlainDecoder]
) -> Answer:
    base.encode_images(prompt)
    start = now(base.device)
    passes = list(decode(base, strategy, prompt, sampling))
    seconds = now(base.device) - start
    answer = tokens_of(passes)
    plain_seconds, expected = {}, {}
    for name, decoder in plain.items():
        start = now(base.device)
        expected[name] = decoder(prompt, sampling)
        plain_seconds[name] = (now(base.device) - start) * len(answer) / len(expected[name])
    timed = replace(_scored(strategy, prompt, passes), seconds=seconds, plain_seconds=plain_seconds)
    if sampling.temperature:
        return timed
    reference, logits = _reference_logits(base, prompt + answer[:-1], len(answer))
    mismatch = _mismatch(logits, torch.finfo(base.embedding.dtype).eps, answer, expected.values())
    return replace(timed, mismatch=mismatch, checked_against=reference)


def _scored(strategy: Strategy, prompt: list[int], passes: list[Pass]) -> Answer:
    assert strategy.drafter is not None
    answer, features = tokens_of(passes), torch.cat([made.features for made in passes])
    chain = chain_lengths(strategy.drafter.unrounded, prompt, answer, features)
    by_lookup = lookup_passes(prompt, answer, strategy.drafter.unrounded.shape.depth)
    drafted = sum(made.drafted for made in passes)
    return Answer([made.tokens for made in passes], drafted, len(prompt), chain, by_lookup)


def _reference_logits(base: BaseModel, text: list[int], last: int) -> tuple[str, Tensor]:
    """Whose they are, and the logits of one forward pass over the text. transformers' uses none of our kernels."""
    tokens = torch.tensor([text], device=base.device)
    if isinstance(base, GeneralModel) and not (base.layout.lockstep or has_images(text)):
        return "transformers", base.stock_logits(tokens, last)[0]
    hidden = base.run(tokens, torch.arange(len(text))[None])[FINAL]
    return "our own forward pass", base.logits(hidden[0, -last:])


def _mismatch(logits: Tensor, eps: float, answer: list[int], others: Iterable[list[int]]) -> dict[str, Any] | None:
    """The first difference that is no tie, or else the first tie. Every token is checked, also those after a tie."""
    best, rounding = logits.amax(-1), (TIE * eps * logits.abs().amax(-1).float()).tolist()
    gaps = (best.float() - logits[range(len(answer)), answer].float()).tolist()
    found = [(at, gap, False) for at, gap in enumerate(gaps) if not gap <= rounding[at]]
    for other in (other for other in others if other != answer):
        at = next(index for index, (ours, theirs) in enumerate(zip([*answer, -1], [*other, -2])) if ours != theirs)
        if at < min(len(answer), len(other)):
            gap = max(gaps[at], float(best[at]) - float(logits[at, other[at]]))
            found.append((at, gap, gap <= rounding[at]))
        else:  # one goes on where the other has ended
            found.append((at, 0.0, False))
    differences = ({"position": at, "logit_gap": gap, "tie": tie} for at, gap, tie in found)
    return min(differences, key=lambda item: (item["tie"], item["position"]), default=None)
