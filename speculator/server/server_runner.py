"""Runners whose text a server generates. They differ in where the hidden states come from."""

import asyncio
import logging
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from itertools import islice
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from fms_fsdp.arithmetic import ceil_div
from fms_fsdp.backends import backend_of
from fms_fsdp.base.generation import Enough, Finished, Request, Turn
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.trace import FINAL, Trace
from fms_fsdp.data.stream.images import has_images
from fms_fsdp.data.stream.packing import Piece, Row, pack
from fms_fsdp.mesh import World
from fms_fsdp.signals import stop_signalled
from speculator.server.completions import Completion, Server
from speculator.server.connection import Connection, ServerError
from speculator.training.traces.runner import Runner

T = TypeVar("T")
Job = TypeVar("Job", bound=Hashable)
log = logging.getLogger(__name__)
# Open-ended, so that only the same weights go on in the same way.
CHECK_PROMPTS = (
    "Nobody in the village expected",
    "My honest opinion of",
    "One odd thing about",
    "Last winter the committee",
    "Before you begin,",
    "def load(",
    "The trouble started when",
    "Researchers have long",
)
CHECK_TOKENS = 8
# Rounding and quantization reorder logits that are this close.
NEAR_TIE = 0.25
# The share of the server's greedy tokens that must be the model's own, to go on at all and to go on without a warning.
LEAST_AGREEMENT, FULL_AGREEMENT = 0.75, 0.95
STOP_POLL_SECONDS = 1
# Requests in flight from each rank. A server with a drafter most likely has users, and gets few from all together.
CONCURRENCY, BESIDE_USERS = 256, 32


class Prefetcher(Generic[Job, T]):
    """Keeps so many jobs in flight, and starts on the next ones before they are asked for."""

    def __init__(self, connection: Connection, concurrency: int, work: Callable[[Job], Awaitable[T]]) -> None:
        self._connection, self._work = connection, work
        self._slots = asyncio.Semaphore(concurrency)
        self._started: dict[Job, Future[T]] = {}

    def take(self, jobs: Sequence[Job], then: Sequence[Job]) -> list[Future[T]]:
        """The futures of `jobs`. Those of `then` are started behind them, and any others are dropped."""
        wanted = dict.fromkeys([*jobs, *then])
        futures = {job: self._started.get(job) or self._connection.submit(self._run(job)) for job in wanted}
        for job in self._started.keys() - wanted:
            self._started[job].cancel()
        self._started = {job: futures[job] for job in then}
        return [futures[job] for job in jobs]

    async def _run(self, job: Job) -> T:
        async with self._slots:
            return await self._work(job)


@dataclass
class Text:
    tokens: list[int]
    mask: list[bool]
    last: Completion | None = None


class ServerRunner(Runner):
    generates_states = False
    tokens_per_read: int  # the most whose hidden states are fetched at once

    def __init__(self, server: Server, concurrency: int | None, world: World, base: BaseDescription | None) -> None:
        """With no `base` it only generates text."""
        concurrency = concurrency or (max(BESIDE_USERS // world.size, 1) if server.drafts else CONCURRENCY)
        self.server, self.concurrency, self.world, self.base = server, concurrency, world, base
        self._generating = Prefetcher(server.connection, concurrency, self._generate_text)

    @abstractmethod
    def read(self, rows: Sequence[Row], layers: Iterable[int], then: Iterable[Row] = ()) -> Trace: ...

    def check(self, layers: Iterable[int]) -> None:
        """The server's greedy tokens must be those that the LM head predicts from the hidden states."""
        assert self.base is not None
        turns = [Turn(self.base.tokenizer.encode(text), CHECK_TOKENS, temperature=0) for text in CHECK_PROMPTS]
        trace = self.generate([Request([turn], [0]) for turn in turns], {FINAL, *layers}, top_k=1)
        generated = trace.mask[:, 1:]
        logits = self.base.head(trace.states[FINAL][:, :-1][generated]).cpu()
        chosen = logits.gather(1, trace.tokens[:, 1:][generated][:, None])[:, 0]
        agreement = min(self.world.gather(float((chosen >= logits.amax(1) - NEAR_TIE).float().mean())))
        if agreement < LEAST_AGREEMENT:
            raise self._disagreement(f"only {agreement:.0%} of its greedy tokens are that model's")
        if agreement < FULL_AGREEMENT:
            log.warning(
                "Only %.0f%% of the server's greedy tokens are those of %s. Is its copy quantized, or fine-tuned?",
                100 * agreement,
                self.base.name,
            )

    def _disagreement(self, evidence: str) -> ServerError:
        return self.server.other_model(evidence)

    def check_lengths(self, read: int, generated: int) -> None:
        self.server.check_context(generated)

    def generate_each(
        self,
        requests: Sequence[Request],
        finished: Finished,
        layers: Iterable[int],
        top_k: int,
        then: Iterable[Request] = (),
        enough: Enough | None = None,
    ) -> None:
        # Enough to fill the server for as long as the caller is likely to take over these.
        ahead, wanted = islice(then, len(requests) + self.concurrency), tuple(sorted(layers and {FINAL, *layers}))
        jobs, later = ([(_hashable(request), top_k, wanted) for request in each] for each in (requests, ahead))
        limits, tokens = [request.most_tokens for request in requests], 0
        # A few rows at a time, so that their states are fetched while the server generates the rest.
        for rows in self._groups(limits) or [range(0)]:
            following = [*jobs[rows.stop :], *later][: 2 * self.concurrency + len(later)]
            texts = self._results(self._generating.take(jobs[rows.start : rows.stop], following))
            for row, text, states in zip(rows, texts, self._states_of(texts, wanted)):
                made = torch.tensor([text.tokens])
                finished(row, Trace(made, made * 0, torch.tensor([text.mask]), {k: x[None] for k, x in states.items()}))
                tokens += len(text.tokens)
            if enough and self.world.any(enough(tokens)):
                self._generating.take([], [])  # the server drops what it has started in vain
                return

    def _states_of(self, texts: list[Text], layers: tuple[int, ...]) -> list[dict[int, Tensor]]:
        """[tokens, width] for each text. Called by all ranks together."""
        if not layers:
            return [{} for _ in texts]
        pieces = [Piece(np.array(text.tokens), np.ones(len(text.tokens), bool)) for text in texts]
        trace, lengths = self.read([pack(pieces or [Piece.blank()])], layers), [len(text.tokens) for text in texts]
        split = {layer: states[0, : sum(lengths)].split(lengths) for layer, states in trace.states.items()}
        return [{layer: each[row] for layer, each in split.items()} for row in range(len(texts))]

    async def _generate_text(self, job: tuple[Request, int, tuple[int, ...]]) -> Text:
        """A completion for each turn, joined as `fms_fsdp.base.generation.generate` joins them."""
        request, top_k, layers = job
        text, ended = Text([], []), False
        end_tokens = self.base.end_tokens if self.base else frozenset()
        for number, turn in enumerate(request.turns):
            if ended and not turn.given:
                break
            if ended:  # this turn's given tokens close the one before
                del text.tokens[-1], text.mask[-1]
            text.tokens.extend(turn.given)
            text.mask.extend([False] * len(turn.given))
            whole = replace(turn, given=text.tokens, stop=turn.stop | end_tokens)
            # An extracting server keeps the states that it generates with, so the last turn's request gives them all.
            is_last = bool(layers) and not any(later.given for later in request.turns[number + 1 :])
            made = text.last = await self.server.complete(whole, top_k, [*request.seed, number], is_last)
            text.tokens.extend(made.tokens)
            text.mask.extend([turn.counts] * len(made.tokens))
            ended = made.ended
        return text

    def _groups(self, limits: list[int]) -> list[range]:
        """As many on every rank, since a sharded model needs them all in each forward pass."""
        count = max(self.world.gather(min(ceil_div(sum(limits), self.tokens_per_read), len(limits))))
        return [range(len(limits) * part // count, len(limits) * (part + 1) // count) for part in range(count)]

    def _results(self, futures: list[Future[T]]) -> list[T]:
        """A failure on any rank is raised on all."""
        message = None
        try:
            results = list(map(_result, futures))
        except ServerError as error:
            message = str(error)
        if message := next(filter(None, self.world.gather(message)), None):
            raise ServerError(message)
        return results


def _result(future: Future[T]) -> T:
    """Slurm may have ended the server with the very signal that asks us for a checkpoint."""
    while not wait([future], STOP_POLL_SECONDS).done:
        if stop_signalled.is_set():
            raise ServerError("The run was stopped while it waited for the server.")
    return future.result()


def _hashable(request: Request) -> Request:
    turns = (replace(turn, given=tuple(map(int, turn.given))) for turn in request.turns)
    return Request(tuple(turns), tuple(request.seed))


class TextServerRunner(ServerRunner):
    """Hidden states come from one forward pass of the model in this process."""

    reads_locally = True

    def __init__(
        self, server: Server, concurrency: int | None, world: World, base: BaseDescription | None, local: Runner
    ) -> None:
        super().__init__(server, concurrency, world, base)
        self.local = local
        self.tokens_per_read = backend_of(world.device).overlapped_tokens

    def start(self) -> None:
        self.local.start()

    def gives(self, layers: Iterable[int]) -> bool:
        return True

    def read(self, rows: Sequence[Row], layers: Iterable[int], then: Iterable[Row] = ()) -> Trace:
        return self.local.read(rows, layers)

    def generate_each(
        self,
        requests: Sequence[Request],
        finished: Finished,
        layers: Iterable[int],
        top_k: int,
        then: Iterable[Request] = (),
        enough: Enough | None = None,
    ) -> None:
        """Servers take no image beside token ids, so the model in this process answers those."""
        seeing = [number for number, request in enumerate(requests) if has_images(request.prompt)]
        if self.world.any(bool(seeing)):
            others, layers = sorted(set(range(len(requests))) - set(seeing)), tuple(layers)
            for generate, own in (self.local.generate_each, seeing), (super().generate_each, others):
                generate([requests[n] for n in own], lambda n, x: finished(own[n], x), layers, top_k)  # noqa: B023
        else:
            super().generate_each(requests, finished, layers, top_k, then, enough)

    @property
    def flops_per_token(self) -> float:
        return self.local.flops_per_token
