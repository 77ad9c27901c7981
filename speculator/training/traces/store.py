"""Storing traces for replay, within the run's limits of disk and time."""

import logging
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.stored_traces import state_columns, write_trace
from fms_fsdp.base.trace import Trace
from fms_fsdp.data.stream.shards import is_intact, tokenizer_identity, tokens_in
from fms_fsdp.folders import remove_partials
from fms_fsdp.mesh import DTYPES, World
from fms_fsdp.terminal import Progress
from speculator.training.plan.run_plan import Plan
from speculator.training.traces.runner import Runner

log = logging.getLogger(__name__)
# From a shard's number, and the tokens that are still to be stored as the ranks begin theirs.
MakeShard = Callable[[int, int], Trace]
# Of the free disk. The rest is left for checkpoints, and for the last shard's overshoot.
DISK_SHARE = 0.8


@dataclass(frozen=True)
class TraceStore:
    """States are known by all that computed them: the weights in their columns' names, the rest in a provenance."""

    base: BaseDescription
    runner: Runner
    world: World
    plan: Plan

    def provenance(self, in_8_bits: bool = False) -> str:
        dtype = next(name for name, dtype in DTYPES.items() if dtype == self.base.embedding.dtype)
        how = "int8" if in_8_bits else "exact" if self.runner.reads_locally else "server"
        return f"{self.base.config_fingerprint} {dtype} {how}"

    def objection(self, provenance: str) -> str:
        """Why this run cannot replay such states, if it cannot. Shards of version 1 have no provenance."""
        config, (model, dtype, how) = self.plan.config, provenance.split() or ("", "", "")
        if model not in ("", self.base.config_fingerprint):
            return "were computed under another config.json"
        if config.corpus_int8 is False and how in ("int8", ""):
            return "are not known to be exact, as --corpus_int8=false asks"
        if config.base_dtype and DTYPES.get(dtype) != DTYPES[config.base_dtype]:
            return f"are not known to have been computed in --base_dtype={config.base_dtype}"
        return ""

    def size(self, tokens: float, layers: tuple[int, ...]) -> float:
        """In bytes, as bfloat16."""
        return tokens * len(layers) * self.base.config.hidden_size * 2

    def disk(self, folder: Path) -> float:
        """The bytes that the folder may come to."""
        if not self.world.leader:
            return self.world.from_leader(0.0)
        held = sum(path.stat().st_size for path in folder.glob("*.arrow"))
        return self.world.from_leader(held + DISK_SHARE * shutil.disk_usage(folder.parent).free)

    def fits(self, tokens: float, layers: tuple[int, ...], folder: Path) -> bool:
        return self.size(tokens, layers) <= min(self.plan.config.trace_gb * 1e9, self.disk(folder))

    def fill(
        self,
        title: str,
        folder: Path,
        make: MakeShard,
        layers: tuple[int, ...],
        tokens: int,
        shards: int = sys.maxsize,
        in_8_bits: bool = False,
    ) -> None:
        """Store `make(0)`, `make(1)`, ... until the folder holds `tokens`, or so many `shards`.

        The ranks share the work, and intact shards already there are kept: a server need not generate the same text
        twice. The result is the same for any number of ranks.
        """
        self.plan.resolve()
        remove_partials(folder)  # no rank writes before all have gathered
        world, columns = self.world, state_columns(layers, self.base.fingerprint)
        identity = tokenizer_identity(self.base.tokenizer) | {"states": self.provenance(in_8_bits)}
        # A shard with no training target still counts for something, or such data would never end the loop.
        least, stored = max(tokens // 1000, 1), 0
        with Progress(title, tokens, "tokens") as progress:
            for shard in range(world.rank, shards + world.rank, world.size):
                path = folder / f"shard_{shard:06d}.arrow"
                sizes = world.gather(tokens_in(path) if is_intact(path) else None)
                if None in sizes and stored + sum(size or least for size in sizes[: sizes.index(None)]) < tokens:
                    self.runner.start()  # only now, so that a full folder needs no model
                    with self.on_the_clock():
                        trace = make(shard, tokens - stored)  # on all ranks, since the model may be sharded over them
                        if sizes[world.rank] is None:
                            if path.exists():
                                log.warning("%s is damaged, and is written again.", path)
                            write_trace(path, trace, columns, identity)
                        del trace
                        sizes = world.gather(tokens_in(path))
                for rank, size in enumerate(sizes):
                    if stored < tokens:
                        stored += size or least
                    elif rank == world.rank:
                        path.unlink(missing_ok=True)
                progress.show(stored)
                if stored >= tokens:
                    break
        world.barrier()

    @contextmanager
    def on_the_clock(self) -> Iterator[None]:
        """For work that counts against the time budget."""
        start = time.perf_counter()
        yield
        self.plan.spend(time.perf_counter() - start)
