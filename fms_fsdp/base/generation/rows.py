"""The rows of a batch on each path: how a request gets one, and the KV cache that they decode on."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Protocol

import torch
from torch import Tensor

from fms_fsdp.base.generation.requests import Request
from fms_fsdp.base.generation.scheduler import Claim, Scheduler
from fms_fsdp.base.models.cache import KVCache
from fms_fsdp.base.models.fast_path import FastPathModel
from fms_fsdp.base.models.footprint import PREFILL_TOKENS
from fms_fsdp.base.models.general import GeneralModel
from fms_fsdp.base.models.general_cache import GeneralCache
from fms_fsdp.base.models.interface import States
from fms_fsdp.base.prefill import prefill, shared_prefixes
from fms_fsdp.data.stream.prefixes import common_length

# A prefill holds up the whole batch, so a request that joins one runs a prompt this short a token at a time.
SHORT_PROMPT = 48
# The most in a batch's first pass, where that must hold all of its prompts.
WHOLE_PROMPT_TOKENS = 2**15


@dataclass(kw_only=True, eq=False)
class Job(Claim):
    """A request under way."""

    number: int
    request: Request
    layers: list[int]  # whose states it keeps
    tokens: list[int]
    counts: list[int]
    fed: int = 0  # the tokens that are in the cache
    skipped: int = 0  # steps of its script, where a turn ended before its limit
    states: list[Tensor] = field(default_factory=list)  # [layers, tokens, width], one stretch after another
    known: int = 0  # the tokens that those cover

    def add(self, count: int, states: Tensor | None) -> None:
        """So many more tokens are in the cache. A row that lost its pages has the states of some already."""
        self.fed += count
        if self.layers and states is not None and self.fed > self.known:
            self.states.append(states[:, self.known - self.fed :].clone())
            self.known = self.fed


def stacked(states: States, layers: Sequence[int]) -> Tensor | None:
    return torch.stack([states[layer] for layer in layers]) if layers else None


def _add_to_each(jobs: Sequence[Job], counts: Sequence[int], states: Tensor | None) -> None:
    for job, (start, stop) in zip(jobs, pairwise([0, *accumulate(counts)])):
        job.add(stop - start, None if states is None else states[:, start:stop])


class Rows(Protocol):
    most: int
    cache: KVCache

    def arrange(self, waiting: deque[Job], passes: int) -> list[Job | None]:
        """Drop the jobs that are done, start some that wait, and make room for so many passes. None is an idle row."""


class PagedRows(Rows):
    """The fast path. A row holds the pages that it uses, so long and short texts fill a batch together."""

    def __init__(self, base: FastPathModel, jobs: Sequence[Job], layers: list[int], budget: float) -> None:
        self.base, self.layers, page = base, layers, base.backend.page_slots
        longest, mean = max(job.most for job in jobs), sum(job.most for job in jobs) / len(jobs)
        self.most, slots = base.footprint.batch(len(jobs), longest, mean, len(layers), budget)
        self.scheduler = Scheduler[Job](self.most, slots // page, page)
        self.cache = self.pool = base.new_pool(slots, self.most, longest)
        has_cuts = len(jobs) < 2 or any(job.request.cuts for job in jobs)
        self._common = () if has_cuts else (common_length([job.tokens[:-1] for job in jobs]),)

    def arrange(self, waiting: deque[Job], passes: int) -> list[Job | None]:
        admitted, running = self.scheduler.arrange(waiting, passes), self.scheduler.running
        sharing = defaultdict(list)
        for job in admitted:
            cuts = tuple(cut for cut in job.request.cuts or self._common if 0 < cut < len(job.request.prompt))
            sharing[cuts, tuple(job.tokens[: max(cuts, default=0)])].append(job)
        for (cuts, prefix), jobs in sharing.items():
            self._start(jobs, torch.tensor(prefix, dtype=torch.long), cuts, joins=len(admitted) < len(running))
        rows = min(self.base.backend.batch_rows(len(running), self.base.graphs is not None), self.most)
        self.pool.arrange([job.pages for job in running])
        return [*running, *[None] * (rows - len(running))]

    def _start(self, jobs: list[Job], prefix: Tensor, cuts: tuple[int, ...], joins: bool) -> None:
        """Copy in the prefix that these share, and prefill what follows it, but for each one's last token."""
        parts = shared_prefixes(self.base, prefix, cuts, self.layers)
        for job in jobs:
            job.fed = 0
        for part, (start, stop) in zip(parts, pairwise([0, *cuts])):
            states = stacked(part.states, self.layers)
            for first in range(0, len(jobs), copies := max(PREFILL_TOKENS // (stop - start), 1)):
                self.pool.put([(job.pages, start, stop) for job in jobs[first : first + copies]], part.saved)
            for job in jobs:
                job.add(stop - start, states)
        batches: list[list[Job]] = []
        for job in jobs:
            is_new = job.length == len(job.request.prompt)
            if job.length - 1 - job.fed > (min(SHORT_PROMPT, job.request.most_new_tokens // 4) * (joins and is_new)):
                held = sum(each.length - each.fed for each in [*batches[-1], job]) if batches else 0
                if not 0 < held <= self.base.backend.prefill_tokens:
                    batches.append([])
                batches[-1].append(job)
        for batch in batches:
            texts = [torch.tensor(job.tokens[job.fed : -1]) for job in batch]
            counts = [len(text) for text in texts]
            cache = self.base.new_cache(len(prefix) + sum(counts))
            for part in parts:
                cache.restore(part.saved)
            documents = torch.arange(len(batch)).repeat_interleave(torch.tensor(counts))
            seen = prefill(self.base, cache, torch.cat(texts), documents, self.layers)
            self.pool.put([(job.pages, job.fed, job.length - 1) for job in batch], cache.saved(len(prefix)))
            _add_to_each(batch, counts, stacked(seen, self.layers))


class PaddedRows(Rows):
    """The general path. Rows are padded on the left, and a request takes over a finished one as if it were padding."""

    def __init__(self, base: GeneralModel, jobs: Sequence[Job], layers: list[int], budget: float) -> None:
        self.base, self.layers, self.budget = base, layers, budget
        self.most = min(len(jobs), base.backend.most_rows)
        self.cache = self.padded = GeneralCache(0)
        self._jobs: list[Job | None] = []
        self._longest = 0

    def arrange(self, waiting: deque[Job], passes: int) -> list[Job | None]:
        self._jobs = jobs = [None if job is None or job.is_done else job for job in self._jobs]
        if not any(jobs):
            return self._start(waiting) if waiting else []
        if self.base.refills and (free := [row for row, job in enumerate(jobs) if job is None]):
            for row, job in zip(free, [job for job in waiting if self._can_join(job)]):
                jobs[row] = job
                waiting.remove(job)
            self.padded.restart(free)
        if not all(jobs):
            kept = [row for row, job in enumerate(jobs) if job]
            self.padded.keep_rows(torch.tensor(kept))
            self._jobs = [jobs[row] for row in kept]
        return self._jobs

    def _can_join(self, job: Job) -> bool:
        return job.most <= self._longest and job.length <= max(SHORT_PROMPT, job.request.most_new_tokens // 2)

    def _start(self, waiting: deque[Job]) -> list[Job | None]:
        """A batch is padded to its longest prompt, so the longest of those that wait go together."""
        base, by_length = self.base, sorted(waiting, key=lambda job: -job.length)
        self._longest = by_length[0].length + max(job.request.most_new_tokens for job in waiting)
        rows, _ = base.footprint.batch(len(waiting), self._longest, self._longest, len(self.layers), self.budget)
        width = by_length[0].length - 1
        rows = rows if base.splits_prompts else min(rows, max(WHOLE_PROMPT_TOKENS // max(width, 1), 1))
        jobs = by_length[:rows]
        for job in jobs:
            waiting.remove(job)
        self.cache = self.padded = GeneralCache(self._longest)
        starts = torch.tensor([width + 1 - job.length for job in jobs])
        tokens = torch.tensor([[0] * int(start) + job.tokens[:-1] for start, job in zip(starts, jobs)]).long()
        positions, size = (
            torch.arange(width) - starts[:, None],
            max(PREFILL_TOKENS // rows if base.splits_prompts else width, 1),
        )
        for new in (slice(at, at + size) for at in range(0, width, size)):
            real = positions[:, None, : new.stop] >= 0
            seen = base.run(tokens[:, new], positions[:, new].clamp(min=0), real, self.cache, self.layers)
            states = stacked(seen, self.layers)
            for row, (job, count) in enumerate(zip(jobs, real[:, 0, new].sum(1).tolist())):
                job.add(count, None if states is None else states[:, row])
        self._jobs = [*jobs]
        return self._jobs
