"""What an update trains on: the logs that the served drafter has not learnt, and as much again of those that it has."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.trace import FINAL
from fms_fsdp.data.stream.corpus import Corpus
from fms_fsdp.data.stream.packing import Piece, pack
from fms_fsdp.data.stream.shards import Shard, write_shard
from fms_fsdp.folders import replacing_folder
from speculator.training.traces.runner import Runner

SHARD_DOCUMENTS = 2**14
# So many answers are read, up to so many tokens: past those, even junk is predictable if it repeats itself.
CHECKED_ANSWERS, CHECKED_TOKENS = 9, 8
# In nats for each token. A model's own answers cost it 0.5 to 2 at any usual temperature, and random words over 8.
JUNK_SURPRISE = 2.5


def write_mixture(new: Corpus, old: Corpus | None, folder: Path, identity: dict[str, str], seed: int) -> None:
    """Each document keeps its conversation, and so its side of the split."""
    places = [*_sample(new, 1, seed), *(_sample(old, new.targets / old.targets, seed) if old else ())]
    with replacing_folder(folder) as partial:
        for number, start in enumerate(range(0, len(places), SHARD_DOCUMENTS)):
            some = places[start : start + SHARD_DOCUMENTS]
            documents: Any = (shard.read(at) for shard, at in some)
            origins = [shard.origin(at) for shard, at in some]
            write_shard(partial / f"{number:07}.arrow", map(_masked, documents), identity, origins=origins)


def _sample(corpus: Corpus, share: float, seed: int) -> Iterator[tuple[Shard, int]]:
    random = np.random.default_rng(seed)
    for shard in map(Shard, corpus.files):
        yield from ((shard, at) for at in np.flatnonzero(random.random(len(shard)) < share).tolist())


def _masked(document: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {"mask": np.ones(len(document["tokens"]), bool)} | document


def is_junk(new: list[Piece], old: list[Piece], base: BaseDescription, runner: Runner) -> bool:
    """Whether the model is far less likely to have written most of these answers than those. All ranks call this."""
    if not (new and old):
        return False
    surprises = [median(_surprise(turn, base, runner) for turn in islice(x, CHECKED_ANSWERS)) for x in (new, old)]
    return surprises[0] - surprises[1] > JUNK_SURPRISE


@torch.no_grad()
def _surprise(turn: Piece, base: BaseDescription, runner: Runner) -> float:
    start = int(turn.mask.argmax())
    kept = slice(start + CHECKED_TOKENS)
    trace = runner.read([pack([Piece(turn.tokens[kept], turn.mask[kept])])], [FINAL])
    logits = base.head(trace.states[FINAL][0, start - 1 : -1]).float()
    return float(torch.nn.functional.cross_entropy(logits.cpu(), trace.tokens[0, start:]))
