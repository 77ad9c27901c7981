"""Traces from rows of the stream, and traces stored as shards so that training can replay them."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from fms_fsdp.backends.devices import upload
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.prefill import read
from fms_fsdp.base.trace import FINAL, PADDING, Span, Trace
from fms_fsdp.data.stream.packing import Piece, Row, States, stretches
from fms_fsdp.data.stream.prefixes import token_hash
from fms_fsdp.data.stream.shards import (
    DamagedFile,
    Document,
    Shard,
    digest,
    is_intact,
    prefix_name,
    read_shard,
    write_shard,
)
from fms_fsdp.errors import UserError

log = logging.getLogger(__name__)


def state_columns(layers: Iterable[int], fingerprint: str) -> dict[int, str]:
    """The column of each layer's states. It names the model, so that no other model's run replays them."""
    return {layer: f"state_{'final' if layer == FINAL else layer}_{fingerprint}" for layer in sorted(layers)}


def text_of(rows: Sequence[Row]) -> Trace:
    """A trace with no states yet. Shorter rows are padded."""
    length = max(len(row["tokens"]) for row in rows)

    def stacked(name: str, filler: int) -> Tensor:
        padded = [np.pad(row[name], (0, length - len(row[name])), constant_values=filler) for row in rows]
        return torch.from_numpy(np.stack(padded))

    return Trace(stacked("tokens", 0), stacked("documents", PADDING), stacked("mask", 0), {}, stacked("ends", length))


def read_rows(base: BaseModel, rows: Sequence[Row], layers: Iterable[int]) -> Trace:
    """Run the model on this rank's rows. The ranks of a tensor-parallel group pool theirs, and each keeps its own."""
    world, tp_size = base.layout.world, base.layout.tp_size
    if tp_size == 1:
        return read(base, text_of(rows), layers)
    place = world.rank % tp_size
    shares = world.gather(rows)[world.rank - place :][:tp_size]
    trace, first = (
        read(base, text_of([row for share in shares for row in share]), layers),
        sum(map(len, shares[:place])),
    )
    return trace.select(list(range(first, first + len(rows))), max(len(row["tokens"]) for row in rows))


def known_states(rows: Sequence[Sequence[Piece]]) -> dict[int, Tensor]:
    """The states that the pieces hold, laid out as `pack` and `text_of` lay out their tokens."""
    parts = [[part.piece.states(part.start, part.stop) for part in stretches(row) if part.piece.states] for row in rows]
    return {layer: padded_rows([[states[layer] for states in row] for row in parts]) for layer in parts[0][0]}


def padded_rows(rows: Sequence[Sequence[Tensor]]) -> Tensor:
    """[rows, length, width], from each row's stretches of [tokens, width]."""
    lengths, like = [sum(map(len, row)) for row in rows], rows[0][0]
    padded = [[*row, like.new_zeros(max(lengths) - length, like.shape[1])] for row, length in zip(rows, lengths)]
    return torch.cat([stretch for row in padded for stretch in row]).unflatten(0, (len(rows), -1))


def _stored(trace: Trace) -> list[Span]:
    """The documents that hold any training target."""
    mask = trace.mask.flatten()
    return [span for span in trace.spans() if mask[span.own.start : span.own.stop].any()]


def targets_in(trace: Trace) -> int:
    return int((trace.mask[:, 1:] & trace.mask[:, :-1]).sum())


def write_traces(path: Path, traces: Sequence[Trace], columns: dict[int, str], identity: dict[str, str]) -> None:
    """Store their documents, and the shared prefixes that the folder lacks."""
    names: dict[tuple[int, range], str] = {}

    def document(trace: Trace, span: Span) -> Document:
        row, start = divmod(span.own.start, trace.tokens.shape[1])
        at = row, slice(start, start + len(span.own))
        states = {name: _bits(trace.states[layer][at]) for layer, name in columns.items()}
        return {
            name: values.numpy()
            for name, values in {"tokens": trace.tokens[at], "mask": trace.mask[at], **states}.items()
        }

    def write(file: Path, spans: list[tuple[int, Span]]) -> None:
        prefixes = [names[number, span.prefixes[-1]] if span.prefixes else "" for number, span in spans]
        write_shard(file, (document(traces[number], span) for number, span in spans), identity, prefixes)

    for number, trace in enumerate(traces):
        for span in filter(lambda span: span.is_prefix, trace.spans()):
            content = digest([token_hash(trace.tokens.flatten()[span.slots].numpy()), columns, identity])
            names[number, span.own] = prefix_name(len(span.slots), content)
            with FileLock(path.with_name(".prefixes.lock")):  # several ranks may have the same one
                if not is_intact(file := path.with_name(names[number, span.own])):
                    write(file, [(number, span)])
    write(path, [(number, span) for number, trace in enumerate(traces) for span in _stored(trace)])


def held_states(traces: Sequence[Trace], device: torch.device) -> Iterator[States]:
    """For each document that `write_traces` stores, its states from where they lie in memory."""

    def states(trace: Trace, span: Span, start: int, stop: int) -> dict[int, Tensor]:
        parts = [
            part[max(start - cut, 0) : max(stop - cut, 0)]
            for part, cut in zip([*span.prefixes, span.own], [0, *span.cuts])
        ]
        parts = [part for part in parts if part] or [range(0)]
        return {
            layer: torch.cat([upload(held.flatten(0, 1)[part.start : part.stop], device) for part in parts])
            for layer, held in trace.states.items()
        }

    return (partial(states, trace, span) for trace in traces for span in _stored(trace))


def drop_states(paths: Iterable[Path], sparing: Iterable[Path]) -> None:
    """Leave these shards with their text alone, and remove the prefixes that the spared ones do not continue."""
    unused = set()
    for path in paths:
        with suppress(DamagedFile):  # which is made again if it is needed
            if (shard := Shard(path)).columns:
                unused |= _prefixes_of(shard)
                write_shard(path, read_shard(path), shard.identity)
    for path in sparing if unused else ():
        with suppress(DamagedFile):
            unused -= _prefixes_of(Shard(path))
    for prefix in unused:
        prefix.unlink(missing_ok=True)


def _prefixes_of(shard: Shard) -> set[Path]:
    direct = {path for path, _ in map(shard.prefix, range(len(shard))) if path}
    return direct.union(*(_prefixes_of(Shard(path)) for path in direct))


def _bits(states: Tensor) -> Tensor:
    """Those of bfloat16."""
    states = states.bfloat16().cpu()
    if not states.isfinite().all():
        raise UserError(
            "The base model's hidden states are not finite. In float16 many models overflow: use --base_dtype=bf16 or "
            "fp32. Otherwise its weights are damaged."
        )
    return states.view(torch.int16)
