"""Traces from rows of the stream, and traces stored as shards so that training can replay them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fms_fsdp.base.model import BaseModel
from fms_fsdp.base.trace import FINAL, Trace
from fms_fsdp.data.shards import Document, is_intact, read_shard, tokenizer_identity, write_shard
from fms_fsdp.data.stream import Row
from fms_fsdp.errors import UserError
from fms_fsdp.folders import remove_partials
from fms_fsdp.mesh import World

log = logging.getLogger(__name__)


def state_columns(layers: Iterable[int], fingerprint: str) -> dict[int, str]:
    """The column of each layer's states. It names the model, so that no other model's run replays them."""
    return {layer: f"state_{'final' if layer == FINAL else layer}_{fingerprint}" for layer in sorted(layers)}


def _stack(rows: Sequence[Row], column: str) -> torch.Tensor:
    return torch.from_numpy(np.stack([row[column] for row in rows]))


def read_rows(base: BaseModel, rows: Sequence[Row], layers: Iterable[int]) -> Trace:
    """Run the model on this rank's rows. The ranks of a tensor-parallel group pool theirs, and each keeps its own."""
    world, tp_size = base.layout.world, base.layout.tp_size
    place = world.rank % tp_size
    shares = world.gather(rows)[world.rank - place :][:tp_size] if tp_size > 1 else [rows]
    pooled = [row for share in shares for row in share]
    trace = base.read(_stack(pooled, "tokens"), _stack(pooled, "documents"), _stack(pooled, "mask"), layers)
    return trace.select(slice(place * len(rows), (place + 1) * len(rows)))


def replay_rows(rows: Sequence[Row], columns: dict[int, str], device: torch.device) -> Trace:
    states = {layer: _stack(rows, column).view(torch.bfloat16).to(device) for layer, column in columns.items()}
    return Trace(_stack(rows, "tokens"), _stack(rows, "documents"), _stack(rows, "mask"), states)


def documents_of(trace: Trace, columns: dict[int, str]) -> Iterator[Document]:
    """The documents of a trace that hold any training target. States are stored as the bits of bfloat16."""
    for row, ids in enumerate(trace.documents):
        sizes = ids.unique_consecutive(return_counts=True)[1]
        for stop, size in zip(sizes.cumsum(0).tolist(), sizes.tolist()):
            span = row, slice(stop - size, stop)
            if trace.mask[span].any():
                states = {name: _bits(trace.states[layer][span]) for layer, name in columns.items()}
                arrays = {"tokens": trace.tokens[span], "mask": trace.mask[span], **states}
                yield {name: values.cpu().numpy() for name, values in arrays.items()}


def _bits(states: torch.Tensor) -> torch.Tensor:
    states = states.bfloat16().cpu()
    if not states.isfinite().all():
        raise UserError(
            "The base model's hidden states are not finite. In float16 many models overflow: use --base_dtype=bf16 or "
            "fp32. Otherwise its weights are damaged."
        )
    return states.view(torch.int16)


def store_traces(
    folder: Path, make: Callable[[int], Trace], columns: dict[int, str], tokens: int, tokenizer: Any, world: World
) -> Iterator[int]:
    """Store `make(0)`, `make(1)`, ... as shards until they hold `tokens`, yielding the count after each round.

    The ranks share the work, and intact shards already there are kept: a server need not write the same text twice.
    The result is the same for any number of ranks.
    """
    remove_partials(folder)  # no rank writes before all have gathered
    identity = tokenizer_identity(tokenizer)
    # A shard with no training target still counts for something, or such data would never end the loop.
    least, stored, number = max(tokens // 1000, 1), 0, 0
    while stored < tokens:
        path = folder / f"shard_{number + world.rank:06d}.arrow"
        own = _tokens_in(path)
        sizes = world.gather(own)
        if None in sizes and stored + sum(size or least for size in sizes[: sizes.index(None)]) < tokens:
            trace = make(number + world.rank)  # on all ranks, since the model may be sharded over them
            if own is None:
                write_shard(path, documents_of(trace, columns), identity)
                own = sum(len(document["tokens"]) for document in read_shard(path))
            sizes = world.gather(own)
        for rank, size in enumerate(sizes):
            if stored < tokens:
                stored += size or least
            elif rank == world.rank:
                path.unlink(missing_ok=True)
        number += world.size
        yield stored
    world.barrier()


def _tokens_in(path: Path) -> int | None:
    """None for a shard that has to be written."""
    if is_intact(path):
        return sum(len(document["tokens"]) for document in read_shard(path))
    if path.exists():
        log.warning("%s is damaged, and is written again.", path)
    return None
