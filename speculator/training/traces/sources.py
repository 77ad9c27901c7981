"""Where a stage's traces come from. A source takes the numbers of rows, and gives their traces."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Protocol

import numpy as np
import torch

from fms_fsdp.arithmetic import ceil_div
from fms_fsdp.backends import backend_of
from fms_fsdp.backends.timing import Stopwatch
from fms_fsdp.base.generation import Request, Turn
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.stored_traces import known_states, text_of
from fms_fsdp.base.trace import Trace
from fms_fsdp.data.stream.images import with_placeholders
from fms_fsdp.data.stream.packing import TOKENS_PER_TARGET, Piece, pack, packed_length, split_row
from fms_fsdp.data.stream.rows import DummyStream, Stream
from fms_fsdp.mesh import World
from speculator.settings.train import TrainConfig
from speculator.training.traces.runner import Runner

Seed = tuple[int, ...]  # of a row; it does not depend on the rank that got the row
STAGE2_TOP_K = 10
# A row of a pass may hold this many targets, even if --seq_length is less.
SMALLEST_PASS = 1024
SAMPLED_PROMPTS = 32


@dataclass(frozen=True)
class Part:
    """One pass of the drafter. Its states come only when they are needed, so that a step never holds them all."""

    text: Trace
    seeds: Sequence[Seed]
    traced: Callable[[], Trace]
    as_served: bool = False  # its chats are real traffic, so the drafter must see each alone


class TraceSource(Protocol):
    def __call__(self, numbers: range, stopwatch: Stopwatch, then: Iterable[int] = ()) -> list[Part]:
        """As many parts on every rank. `then` yields the numbers of the next calls."""

    @property
    def runner(self) -> Runner | None:
        """What it needs to run the base model, if anything."""


def prompts_per_row(config: TrainConfig) -> int:
    return max(config.stage2_batch_size // config.batch_size, 1)


def row_targets(length: int) -> int:
    """The most in one row of a pass, where the stream's rows have this length."""
    return max(length, SMALLEST_PASS)


@dataclass(frozen=True)
class Passes:
    """Lays rows out as passes of the drafter, whose memory is bounded however long the prompts are."""

    world: World
    length: int  # of the stream's rows
    layers: tuple[int, ...]
    as_served: bool = False

    def __call__(
        self, rows: dict[Seed, list[Piece]], runner: Runner | None, then: Iterable[list[Piece]] = ()
    ) -> list[Part]:
        """Without a `runner`, the pieces hold their states."""
        passes = self._group(rows)
        blank = {
            seed: [Piece.blank(max(pieces, key=lambda piece: len(piece.tokens)).states)]
            for seed, pieces in list(rows.items())[:1]
        }
        passes += [blank] * (max(self.world.gather(len(passes))) - len(passes))
        packed = [[pack(pieces) for pieces in each.values()] for each in passes]
        texts = [_as_drafted(text_of(each)) for each in packed]

        def traced(number: int) -> Trace:
            if runner is None:
                return replace(texts[number], states=known_states([*passes[number].values()])).to(self.world.device)
            later = (pack(short) for row in then for short in split_row(row, row_targets(self.length)))
            return _as_drafted(
                runner.read(packed[number], self.layers, packed[number + 1] if packed[number + 1 :] else later)
            )

        return [Part(texts[n], [*each], partial(traced, n), self.as_served) for n, each in enumerate(passes)]

    def _group(self, rows: dict[Seed, list[Piece]]) -> list[dict[Seed, list[Piece]]]:
        most = row_targets(self.length)
        short = [
            ((*seed, number) if number else seed, pieces)
            for seed, row in rows.items()
            for number, pieces in enumerate(split_row(row, most))
        ]
        short.sort(key=lambda row: -packed_length(row[1]))  # a pass is padded to its longest row
        passes = []
        while short:
            size = min(max(len(rows) * TOKENS_PER_TARGET * most // packed_length(short[0][1]), 1), len(rows))
            passes.append(dict(short[:size]))
            del short[:size]
        return passes


def _as_drafted(trace: Trace) -> Trace:
    return replace(trace, tokens=with_placeholders(trace.tokens))


@dataclass(frozen=True)
class Reading:
    """Rows of the stream. The base model reads them, unless they hold their hidden states already."""

    stream: Stream | DummyStream
    runner: Runner | None
    passes: Passes
    seed: int
    place: Callable[[int], int] = int  # in the stream, of a row of the run

    def __call__(self, numbers: range, stopwatch: Stopwatch, then: Iterable[int] = ()) -> list[Part]:
        with stopwatch("data"):
            rows: dict[Seed, list[Piece]] = {(self.seed, 1, n): self.stream.row(self.place(n)) for n in numbers}
            return self.passes(rows, self.runner, map(self.stream.row, map(self.place, then)))


@dataclass(frozen=True)
class Generating:
    """The base model continues prompts from the text. Each row stands for several prompts."""

    stream: Stream | DummyStream
    runner: Runner
    passes: Passes
    config: TrainConfig
    base: BaseDescription

    @property
    def new_tokens(self) -> int:
        return min(self.config.stage2_seq_length, self.base.context_length // 2)

    @property
    def longest(self) -> int:
        longest_prompt = self.stream.longest_prompt(self._text_prompt_length)
        return min(longest_prompt + self.new_tokens, self.base.context_length)

    @property
    def _text_prompt_length(self) -> int:
        return min(self.config.stage2_prompt_length, self.base.context_length - self.new_tokens)

    def __call__(self, numbers: range, stopwatch: Stopwatch, then: Iterable[int] = ()) -> list[Part]:
        with stopwatch("data"):
            requests = list(self._requests(numbers))
        keeps = self.runner.generates_states and not self.passes.world.any(self._is_too_large(requests))
        with stopwatch("base"):
            trace = self.runner.generate(
                requests, self.passes.layers if keeps else (), STAGE2_TOP_K, self._requests(then)
            )
        pieces, each = [_piece(trace, n, request) for n, request in enumerate(requests)], len(requests) // len(numbers)
        rows: dict[Seed, list[Piece]] = {
            (self.config.seed, 2, number): pieces[at * each : (at + 1) * each] for at, number in enumerate(numbers)
        }
        return self.passes(rows, None if keeps else self.runner)

    def mean_prompt(self) -> float:
        """In tokens, shared prefixes aside."""
        prompts = (self.stream.prompt(number, self._text_prompt_length) for number in range(SAMPLED_PROMPTS))
        return fmean(len(prompt.tokens) - prompt.shared for prompt in prompts)

    def _is_too_large(self, requests: list[Request]) -> bool:
        """To keep the states of a step. Each pass then reads its text again."""
        config, embedding = self.config, self.base.embedding
        in_a_step = config.global_batch_size // self.passes.world.size * prompts_per_row(config)
        tokens = in_a_step * max(len(request.prompt) + request.most_new_tokens for request in requests)
        return tokens * len(self.passes.layers) * embedding[0].nbytes > backend_of(embedding.device).held_states_bytes

    def _prompt_numbers(self, rows: Iterable[int]) -> Iterator[int]:
        each = prompts_per_row(self.config)
        return (row * each + place for row in rows for place in range(each))

    def _requests(self, rows: Iterable[int]) -> Iterator[Request]:
        for number in self._prompt_numbers(rows):
            prompt = self.stream.prompt(number, self._text_prompt_length)
            turn = Turn(prompt.tokens.tolist(), min(self.new_tokens, self.base.context_length - len(prompt.tokens)))
            yield Request([turn], (self.config.seed, 2, number), prompt.cuts)


def _piece(trace: Trace, row: int, request: Request) -> Piece:
    def states(start: int, stop: int) -> dict[int, torch.Tensor]:
        return {layer: kept[row, start:stop] for layer, kept in trace.states.items()}

    real = trace.documents[row] == 0
    return Piece(trace.tokens[row, real].numpy(), trace.mask[row, real].numpy(), request.cuts, states)


def step_parts(
    source: TraceSource, first_row: int, config: TrainConfig, world: World, stopwatch: Stopwatch, steps_after: int = 0
) -> list[Part]:
    """This rank's share of the step that takes the `global_batch_size` rows from `first_row` on.

    `steps_after` is how many more steps will take their rows from this source.
    """
    share, size = config.global_batch_size // world.size, config.batch_size
    mine = range(first_row + world.rank * share, first_row + (world.rank + 1) * share)
    parts = []
    for at in range(0, share, size):
        later = (row + step * config.global_batch_size for step in range(1, steps_after + 1) for row in mine)
        parts += source(mine[at : at + size], stopwatch, chain(mine[at + size :], later))
    return parts


def first_parts(source: TraceSource, rows: int, tokens: int, world: World) -> Iterator[Trace]:
    """As many traces on every rank and at any batch size: of the first `rows` rows, until they have these `tokens`."""
    for row in range(rows):
        for part in source(range(row, row + 1), Stopwatch(world.device)):
            yield part.traced()
            if world.any((tokens := tokens - len(_own_slots(part.text))) <= 0):
                return


def sample_of(source: TraceSource, tokens: int, config: TrainConfig, world: World) -> Trace:
    """About this many tokens in one row, to fit starting weights to. Shared prefixes would swamp it, and stay out."""
    traces = first_parts(source, ceil_div(tokens, config.seq_length), 2 * tokens, world)
    most = tokens + row_targets(config.seq_length) * TOKENS_PER_TARGET
    return Trace.joined([trace.in_one_row(_own_slots(trace)[-most:]) for trace in traces], dim=1)


def _own_slots(trace: Trace) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([span.own for span in trace.spans() if not span.is_prefix]))
