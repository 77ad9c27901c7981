"""One model in one engine on this machine: the command for each way to draft, and servers that run it."""

import json
import logging
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import TypeVar

import psutil

from fms_fsdp.backends.devices import gpus_in_sight, spare_memory
from fms_fsdp.errors import UserError
from speculator.engines.interface import Engine
from speculator.engines.served import NGRAM, Draft, Served
from speculator.server.load import Batch
from speculator.settings.commands import SamplingSettings
from speculator.tuning.process import EngineFailure, RunningEngine, running
from speculator.tuning.work_folder import WorkFolder

T = TypeVar("T")
log = logging.getLogger(__name__)
# A server that drafts may take this many times the plain one's memory, and its time before it counts as hung.
MORE_MEMORY, MORE_TIME = 1.5, 6


@dataclass
class Deployment:
    engine: Engine
    served: Served
    work: WorkFolder
    sampling: SamplingSettings
    patience: float = 1800  # seconds for the plain server to start, and for any to answer
    start_seconds: float = field(default=0, init=False)  # these two are known once the plain server has started
    fits_twice: bool = field(default=False, init=False)

    def command(self, draft: Draft | None, port: int | None = None) -> list[str]:
        engine, served = self.engine, self.served
        if draft and draft.path and draft.precision and engine.name == "llama.cpp":
            draft = replace(draft, path=self.work.requantized(draft.path, draft.precision))
        if draft and draft.reads_hidden_states:
            engine, served = self._keeping_the_drafters_rope()
        return (engine.on_loopback(port) if port else engine).command(served, draft)

    def _keeping_the_drafters_rope(self) -> tuple[Engine, Served]:
        """An engine forces the RoPE of its override flag on a drafter too, but not that of the model's own config."""
        engine, text = self.engine.taking([self.engine.overrides_flag] if self.engine.overrides_flag else [])
        if "rope_" not in (text or ""):
            return self.engine, self.served
        try:
            overrides = dict(json.loads(str(text)))
        except (ValueError, TypeError):
            raise UserError(
                f"{engine.overrides_flag} in --engine_command is no JSON object. Check its quotes."
            ) from None
        served = self.served
        folder = self.work.overridden("@".join(filter(None, [served.model, served.revision])), overrides)
        return engine, replace(served, model=folder, revision=None, alias=served.model)

    @contextmanager
    def started(self, draft: Draft | None) -> Iterator[RunningEngine]:
        self.command(draft)  # which may write a file, in no start's time
        before, start = spare_memory(), time.monotonic()
        seconds = MORE_TIME * self.start_seconds + self.patience / 10 if self.start_seconds else self.patience
        name = self.engine.request_name(self.served.under(draft))
        with running(partial(self.command, draft), self.work.next_log(), name, self.sampling, seconds) as engine:
            # Lookup may find nothing, and a threshold let nothing through.
            engine.must_draft = bool(draft and draft.method != NGRAM and not draft.threshold)
            if not self.start_seconds:
                self.start_seconds = time.monotonic() - start
                self.fits_twice = all(now > MORE_MEMORY * (then - now) for then, now in zip(before, spare_memory()))
            yield engine

    def in_turns(
        self,
        draft: Draft,
        batches: Sequence[Batch],
        seconds: float,
        job: Callable[[RunningEngine, Batch], T],
        is_enough: Callable[[list[tuple[T, T]]], bool],
    ) -> list[tuple[T, T]]:
        """The job's results with the draft and with none, in an order in which a drift in speed favours neither.

        Two servers go on until it `is_enough`. Where only one fits, the plain one runs first and last, and the
        batches are as many as `seconds` allow.
        """
        with ExitStack() as stack:
            plain = stack.enter_context(self.started(None))
            if drafting := self._beside(stack, draft):
                pairs: list[tuple[T, T]] = []
                for batch in takewhile(lambda _: not (pairs and is_enough(pairs)), batches):
                    order = -1 if len(pairs) % 2 else 1
                    ours, theirs = [job(engine, batch) for engine in (drafting, plain)[::order]][::order]
                    pairs.append((ours, theirs))
                return pairs
            undrafted, start, quarter = list[T](), time.monotonic(), (seconds - 3 * self.start_seconds) / 4
            for done, batch in enumerate(batches[: (len(batches) + 1) // 2]):
                if done >= 2 and (time.monotonic() - start) * (done + 1) / done > quarter:
                    break
                undrafted.append(job(plain, batch))
        batches = batches[: 2 * len(undrafted)]
        with self.started(draft) as drafting:
            drafted = [job(drafting, batch) for batch in batches]
        with self.started(None) as plain:
            undrafted += [job(plain, batch) for batch in batches[len(undrafted) :]]
        return list(zip(drafted, undrafted))

    def _beside(self, stack: ExitStack, draft: Draft) -> RunningEngine | None:
        try:
            return stack.enter_context(self.started(draft)) if self.fits_twice else None
        except EngineFailure:
            log.info("A second server does not start beside the first, so they run one at a time.")
            self.fits_twice = False
            return None


def machine() -> str:
    if names := [name for name, _ in gpus_in_sight()]:
        return f"a machine with {len(names)} {names[0]}"
    return f"{psutil.cpu_count()} {platform.machine()} CPU threads"
