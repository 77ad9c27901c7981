"""The hidden states that wait to be trained on.

Text is always written to shards. Its states go into those too, or stay in the memory of the rank that made them: on the
device while that has room, and then on the host. A new round's states take the place of the old ones.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

import torch

from fms_fsdp.backends import backend_of
from fms_fsdp.base.generation import Enough
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.stored_traces import drop_states, held_states, state_columns, targets_in, write_traces
from fms_fsdp.base.trace import Trace
from fms_fsdp.data.stream.packing import Piece, States
from fms_fsdp.data.stream.shards import Shard, is_intact, read_shard, tokenizer_identity
from fms_fsdp.folders import remove_partials
from fms_fsdp.signals import stop_signalled
from fms_fsdp.terminal import Progress
from speculator.storage.plan_file import Lot, Round
from speculator.storage.run_folder import shard_path
from speculator.training.plan.course import Lap
from speculator.training.plan.room import Room
from speculator.training.plan.run_plan import Plan
from speculator.training.plan.supply import Sizing
from speculator.training.traces.provenance import objection_to, provenance_of
from speculator.training.traces.runner import RunnerError
from speculator.training.traces.texts import Text, read_pieces

log = logging.getLogger(__name__)
LOST, BARE, WHOLE = "lost", "has no states", "whole"
COMPUTED_AGAIN = "The hidden states in %s %s, so they are computed again."


@dataclass
class Buffer:
    """All ranks make the same calls."""

    base: BaseDescription
    plan: Plan
    text: Text
    needed: tuple[int, ...]  # the layers that the drafter reads, and FINAL
    sizing: Sizing
    room: Room
    held: dict[Path, list[States]] = field(default_factory=dict)  # of each document of this rank's shards
    _on_device: int = 0

    def __post_init__(self) -> None:
        assert self.sizing.supply
        self.world, self.supply, self.rounds = self.plan.world, self.sizing.supply, self.plan.record.rounds
        remove_partials(self.text.folder)
        self.world.barrier()

    def shards_of(self, wanted: Round) -> list[tuple[Path, Lot]]:
        firsts = accumulate((len(each.shards) for each in self.rounds), initial=0)
        first = next(first for first, each in zip(firsts, self.rounds) if each is wanted)
        return [(shard_path(self.text.folder, first + at), lot) for at, lot in enumerate(wanted.shards)]

    def release(self) -> None:
        self.held.clear()
        self._on_device = 0

    def make(self, lap: Lap, show: Callable[[int], None]) -> tuple[list[Lot], int]:
        """The next shards of the latest round, and their targets. `show` is told of the tokens on the way."""
        world, rows, clock, current = self.world, lap.rows_of(self.world.rank), self.plan.clock, self.rounds[-1]
        self._make_room(current, min(lap.room * world.size, len(lap.rows) * self.text.longest_row))
        start, is_cut = clock.spent(), False

        def enough(tokens: int) -> bool:
            nonlocal is_cut
            show(tokens * world.size)
            is_cut = lap.is_enough(tokens, clock.spent() - start) or stop_signalled.is_set()
            return is_cut

        traces = self._traces(lambda keep: self.text.make(rows, current.layers, keep, enough))
        if world.any(stop_signalled.is_set()):
            raise RunnerError("The run was stopped while it made more text.")
        made = tokens = len(rows) * int(self.supply.row_tokens)
        if self.supply.is_generated:
            made = sum(trace.tokens.numel() for trace in traces)
            # Chats past the count of tokens are left out whole, so that the corpus is the same on any number of ranks.
            ends = accumulate((trace.tokens.numel() for trace in traces), initial=0)
            wanted = lap.wanted - sum(world.gather(made)[: world.rank])
            traces = _up_to(traces, math.ceil(min(next((end for end in ends if end >= wanted), made), lap.room)))
            tokens = sum(trace.tokens.numel() for trace in traces)
        lots = world.gather(Lot(rows.start, len(rows), tokens, is_cut, is_trimmed=tokens < made))
        if tokens:
            number = sum(len(each.shards) for each in self.rounds) + sum(lot.tokens > 0 for lot in lots[: world.rank])
            self._store(shard_path(self.text.folder, number), traces, current.layers)
        return [lot for lot in lots if lot.tokens], sum(world.gather(sum(map(targets_in, traces))))

    def restore(self, current: Round, with_states: bool = True) -> None:
        """Make again what is missing of a round: after damage, or since its states were dropped or were in memory."""
        world, shards, layers = self.world, self.shards_of(current), sorted({*current.layers, *self.needed})
        found = world.gather([self._condition(path) for path, _ in shards[world.rank :: world.size]])
        conditions = [found[at % world.size][at // world.size] for at in range(len(shards))]
        for reason in set(conditions) - {LOST, BARE, WHOLE}:
            log.info(COMPUTED_AGAIN, self.text.folder, reason)
        if set(conditions) <= {WHOLE}:
            return
        # A buffer that has shrunk since cannot take them. The base model then reads each row in its step.
        if not (with_states and current.layers and self.sizing.layers and current.tokens <= 1.5 * self.supply.room):
            layers, conditions = [], [WHOLE if each == BARE else each for each in conditions]
        elif not self.sizing.on_disk:
            conditions = [BARE if each == WHOLE else each for each in conditions]
        self._make_room(current, 0 if not layers else current.tokens * (1 - conditions.count(WHOLE) / len(shards)))
        # Reading stored text is quicker, but only generating it again gives the very states that a CPU trained on.
        is_exact = self.text.runner.generates_states and not backend_of(world.device).is_asynchronous
        readable = set(conditions) - {LOST, WHOLE, *[BARE] * is_exact} if self.supply.is_generated else set()
        for remake, kinds in (self._read_again, readable), (self._make_again, set(conditions) - readable - {WHOLE}):
            missing = [shard for shard, condition in zip(shards, conditions) if condition in kinds]
            with Progress("Restoring the buffer", len(missing), "shards") as progress:
                for first in range(0, len(missing), world.size):
                    self.text.runner.start()  # only now, so that a full folder needs no model
                    path, lot = [*missing[first + world.rank :], (None, Lot(0, 0, 0))][0]
                    traces = remake(path, lot, layers)
                    if path:
                        self._store(path, traces, layers)
                    progress.show(first + world.size)
        world.barrier()

    def _make_again(self, path: Path | None, lot: Lot, layers: Sequence[int]) -> list[Trace]:
        enough: Enough = lambda tokens: lot.is_cut and tokens >= lot.tokens  # noqa: E731
        traces = self._traces(lambda keep: self.text.make(range(lot.first, lot.stop), layers, keep, enough))
        return _up_to(traces, lot.tokens) if self.supply.is_generated else traces

    def _read_again(self, path: Path | None, lot: Lot, layers: Sequence[int]) -> list[Trace]:
        pieces = [Piece(document["tokens"], document["mask"]) for document in (read_shard(path) if path else ())]
        return self._traces(lambda keep: read_pieces(self.text.runner, pieces, layers, keep, self.world))

    def _condition(self, path: Path) -> str:
        """One of the three, or why its states are not to be used."""
        if not is_intact(path):
            if path.exists():
                log.warning("%s is damaged, and is written again.", path)
            return LOST
        shard, config = Shard(path), self.plan.config
        if len(shard) and not shard.columns >= set(state_columns(self.needed, self.base.fingerprint).values()):
            return BARE
        provenance = shard.identity.get("states")
        return self.text.is_stale(provenance) or (provenance and objection_to(provenance, self.base, config)) or WHOLE

    def _traces(self, make: Callable[[Callable[[int, Trace], None]], None]) -> list[Trace]:
        """In their order. Each goes to its place as it is made, since a whole shard need not fit on the device."""
        traces = {}

        def keep(number: int, trace: Trace) -> None:
            size = 2 * sum(states.numel() for states in trace.states.values())
            stays = not self.sizing.on_disk and self._on_device + size <= self.room.device
            self._on_device += size * stays
            place = self.world.device if stays else "cpu"
            traces[number] = replace(trace, states={k: x.to(place, torch.bfloat16) for k, x in trace.states.items()})

        make(keep)
        return [traces[number] for number in sorted(traces)]

    def _store(self, path: Path, traces: list[Trace], layers: Sequence[int]) -> None:
        provenance = provenance_of(self.base, self.text.runner, self.text.in_8_bits)
        columns = state_columns(layers if self.sizing.on_disk else (), self.base.fingerprint)
        write_traces(path, traces, columns, tokenizer_identity(self.base.tokenizer) | {"states": provenance})
        if layers and not self.sizing.on_disk:
            self.held[path] = list(held_states(traces, self.world.device))

    def _make_room(self, current: Round, tokens: float) -> None:
        """Other rounds' states stay on disk for as long as they can, so that other runs may train on them."""
        others = [each for each in self.rounds if each is not current]
        if others and self.sizing.on_disk and self.sizing.layers and self.world.leader:
            each = self.room.disk / self.supply.room
            if sum(path.stat().st_size for path in self.text.folder.glob("*.arrow")) + tokens * each > self.room.disk:
                own = [path for path, _ in self.shards_of(current) if path.exists()]
                drop_states((path for other in others for path, _ in self.shards_of(other)), sparing=own)
        self.world.barrier()


def _up_to(traces: list[Trace], tokens: int) -> list[Trace]:
    """Their first so many tokens."""
    starts = accumulate((trace.tokens.numel() for trace in traces), initial=0)
    return [trace.select(slice(1), tokens - start) for trace, start in zip(traces, starts) if start < tokens]
