"""Continuous batching. The host looks at the batch only between runs of several passes."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import zip_longest

import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.backends.devices import free_memory, is_out_of_memory, upload
from fms_fsdp.base.generation.requests import FINISHED, Request, Scripts
from fms_fsdp.base.generation.rows import Job, PaddedRows, PagedRows, Rows, stacked
from fms_fsdp.base.generation.sampling import sample_top_k
from fms_fsdp.base.models.fast_path import FastPathModel
from fms_fsdp.base.models.footprint import generation_budget
from fms_fsdp.base.models.general import GeneralModel
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.trace import FINAL, Trace
from fms_fsdp.data.stream.images import has_images

log = logging.getLogger(__name__)
# Takes a request's number, and its text as a trace of one row.
Finished = Callable[[int, Trace], None]
# Whether to stop, given the tokens of the requests that have begun. It is first asked once one has finished.
Enough = Callable[[int], bool]


def generate(
    base: BaseModel, requests: Sequence[Request], layers: Iterable[int] = (), top_k: int = 10, top_p: float = 1
) -> Trace:
    """Row `i` of the trace is request `i` as document 0, then padding as document 1."""
    texts: dict[int, Trace] = {}
    generate_each(base, requests, texts.__setitem__, layers, top_k, top_p)
    return Trace.padded([texts.pop(number) for number in range(len(requests))])


def generate_each(
    base: BaseModel,
    requests: Sequence[Request],
    finished: Finished,
    layers: Iterable[int] = (),
    top_k: int = 10,
    top_p: float = 1,
    enough: Enough | None = None,
) -> None:
    """Run this rank's requests. If there is `enough` first, those under way end where they are, and no more begin.

    A text has the states at `layers` and at FINAL, or none if no layer is asked for. Under a sharded model every rank
    must call this together, with or without requests.
    """
    base = base.seeing(any(has_images(request.prompt) for request in requests))
    layout, world, layers = base.layout, base.layout.world, set(layers)
    place, shares = world.rank % layout.tp_size, [list(requests)]
    budget = generation_budget(base.device, free_memory(base.device, world.ranks_per_node))
    if layout.tp_size > 1:
        shares, budget = world.gather(shares[0])[world.rank - place :][: layout.tp_size], min(world.gather(budget))
    # The ranks' requests alternate, so that all advance alike.
    turns = (enumerate(together) for together in zip_longest(*shares))
    pooled = [(request, rank == place) for turn in turns for rank, request in turn if request]
    own = {number: own for own, number in enumerate(number for number, (_, is_own) in enumerate(pooled) if is_own)}
    kept, sample = sorted(layers and layers | {FINAL}), partial(sample_top_k, top_k=top_k, top_p=top_p)
    generation = _Generation(base, [request for request, _ in pooled], own, kept, sample, finished, enough)
    if isinstance(base, FastPathModel):
        base.reads_pages  # noqa: B018  # whose check is a pass that all ranks must make
    with base.in_step(base.backend.lockstep_interval):
        base.inference_mode()(generation.run)(budget)


class _Generation:
    def __init__(
        self,
        base: BaseModel,
        requests: list[Request],
        own: dict[int, int],
        layers: list[int],
        sample: Callable[..., Tensor],
        finished: Finished,
        enough: Enough | None,
    ) -> None:
        """`own` has the caller's number of each request that is this rank's."""
        self.base, self.requests, self.own, self.layers, self.sample = base, requests, own, layers, sample
        self.finished, self.enough = finished, enough
        self.lengths: dict[int, int] = {}  # of the requests that have finished
        self.rows = 0

    def run(self, budget: float) -> None:
        while len(self.lengths) < len(self.requests):
            try:
                self._run([self._job(n) for n in range(len(self.requests)) if n not in self.lengths], budget)
                break
            except (RuntimeError, MemoryError) as error:
                # Under a sharded model, the other ranks are in the middle of the pass that failed.
                if not is_out_of_memory(error) or self.rows <= 1 or self.base.layout.lockstep:
                    raise
                log.warning("Generating %d rows at once ran out of memory, so the batch is halved.", self.rows)
                longest, footprint = max(request.most_tokens for request in self.requests), self.base.footprint
                half = self.rows // 2
                budget = min(budget / 2, footprint.generating(half, half * longest, longest, len(self.layers)))
        while self.enough and not all(is_over for _, is_over in self._votes(True, is_over=True)[1]):
            pass

    def _job(self, number: int) -> Job:
        request, layers = self.requests[number], self.layers if number in self.own else []
        tokens = [int(token) for token in request.prompt]
        text = {"tokens": tokens, "counts": [0] * len(tokens)}
        return Job(number=number, request=request, layers=layers, length=len(tokens), most=request.most_tokens, **text)  # type: ignore[arg-type]

    def _run(self, jobs: list[Job], budget: float) -> None:
        base, interval, waiting = self.base, self.base.backend.finish_interval, deque(jobs)
        rows: Rows
        if isinstance(base, FastPathModel):
            rows = PagedRows(base, jobs, self.layers, budget)
        else:
            assert isinstance(base, GeneralModel)
            rows = PaddedRows(base, jobs, self.layers, budget)
        scripts, self.rows = Scripts(self.requests, rows.most, base.end_tokens, base.device), rows.most
        while any(batch := rows.arrange(waiting, interval)):
            running = [job for job in batch if job]
            self.rows = len(running)
            self._decode(batch, rows, scripts, min(interval, max(job.most - 1 - job.fed for job in running)))
            for job in running:
                if job.is_done:
                    self._finish(job)
            if self.enough and self.lengths:
                begun = [
                    job for job in (*running, *waiting) if not job.is_done and job.length > len(job.request.prompt)
                ]
                if self._has_enough(begun):
                    for job in begun:
                        self._finish(job)
                    return

    def _has_enough(self, begun: list[Job]) -> bool:
        assert self.enough
        lengths = self.lengths | {job.number: job.length for job in begun}
        tokens = sum(length for number, length in lengths.items() if number in self.own)
        return self._votes(self.own.keys() <= self.lengths.keys() or self.enough(tokens), is_over=False)[0]

    def _votes(self, stops: bool, is_over: bool) -> tuple[bool, list[tuple[bool, bool]]]:
        """A tensor-parallel group stops together. All ranks go on voting until every group has."""
        world, size = self.base.layout.world, self.base.layout.tp_size
        if size == 1:
            return stops, []
        votes = world.gather((stops, is_over))
        return all(stops for stops, _ in votes[world.rank - world.rank % size :][:size]), votes

    def _decode(self, batch: list[Job | None], rows: Rows, scripts: Scripts, passes: int) -> None:
        base, held = self.base, scripts.hold([job.number for job in batch if job])
        start = [
            (held[job.number], job.tokens[job.fed], job.fed, job.fed + 1 + job.skipped) if job else (0, 0, 0, FINISHED)
            for job in batch
        ]
        script, tokens, positions, steps = upload(torch.tensor(start), base.device).T
        made, seen = [], []
        for _ in range(max(passes, 1)):
            states = base.run(tokens[:, None], positions[:, None], None, rows.cache, self.layers)
            samples = self.sample(base.logits(states[FINAL][:, 0]), *scripts.chances(script, steps, positions + 1))
            made.append(scripts.advance(script, steps, samples))
            seen.append(stacked(states, self.layers))
            # A row that has finished stays where it is.
            steps, goes_on = made[-1][2], made[-1][2] != FINISHED
            tokens, positions = torch.where(goes_on, made[-1][0], tokens), positions + goes_on
        joined = torch.cat([each for each in seen if each is not None], dim=2) if self.layers else None
        for row, (job, results) in enumerate(zip(batch, torch.stack(made).permute(2, 0, 1).tolist())):
            if job:
                count = _follow(job, results)
                job.add(count, None if joined is None else joined[:, row, :count])

    def _finish(self, job: Job) -> None:
        self.lengths[job.number] = job.length
        if job.number in self.own:
            # Nothing is predicted from the last token, so it has not been through the model.
            states = F.pad(torch.cat(job.states, dim=1), (0, 0, 0, 1))[:, None] if job.layers else ()
            tokens, job.states = torch.tensor([job.tokens]), []
            text = Trace(tokens, tokens * 0, torch.tensor([job.counts]).bool(), dict(zip(job.layers, states)))
            self.finished(self.own[job.number], text)


def _follow(job: Job, results: list[list[int]]) -> int:
    """Take up what some passes made of a job. Gives how many of them fed it a token."""
    for count, (token, counts, step) in enumerate(results, 1):
        if job.fed + count == job.length:
            job.tokens.append(token)
            job.counts.append(counts)
            job.length += 1
        job.is_done, job.skipped = step == FINISHED, step - 1 - job.fed - count
        if job.is_done:
            break
    return count
