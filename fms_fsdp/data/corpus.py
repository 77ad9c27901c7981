"""The shards of one or more data sets, checked against the model and indexed."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fms_fsdp.data.data_options import DataOptions
from fms_fsdp.data.delimiters import Delimiters
from fms_fsdp.data.files import dataset_sources, find_files
from fms_fsdp.data.index import Indexer, Part
from fms_fsdp.data.order import keyed, permute
from fms_fsdp.data.shards import Document, Shard, digest, tokenizer_identity
from fms_fsdp.errors import UserError

# Well under Linux's default limit of 65,530 mappings for a process.
OPEN_SHARDS = 8192


class Corpus:
    def __init__(self, options: DataOptions, tokenizer: Any, vocab_size: int, index_dir: Path):
        _check_special_tokens(options, vocab_size)
        self.options, self.vocab_size = options, vocab_size
        self.dataset_names = options.datasets or ("all",)
        self.token_counts = functools.cache(self._count_tokens)
        self._identity = tokenizer_identity(tokenizer)
        self._delimiters = Delimiters.of(options, tokenizer)
        self._shard = functools.lru_cache(OPEN_SHARDS)(lambda dataset, shard: self._open(self._paths[dataset][shard]))

        sources = dataset_sources(options)
        self._paths = [[path for path in find_files(source) if path.suffix == ".arrow"] for source in sources]
        indexer = Indexer(index_dir, self._open, vocab_size, repr((self._identity, self._delimiters, options.col_name)))
        self._indexes = [indexer.index(paths, options.validation_share) for paths in self._paths]
        sizes = [index.training.tokens for index in self._indexes]
        for source, size in zip(sources, sizes):
            if not size:
                raise UserError(f"{source} holds no .arrow shard with any tokens. Check --data_path and --datasets.")

        weights = options.weights or sizes
        self.weights = tuple(weight / sum(weights) for weight in weights)
        self.tokens = sum(size for size, weight in zip(sizes, weights) if weight)
        self.columns = frozenset.intersection(*(index.columns for index in self._indexes))
        used = [index for index, weight in zip(self._indexes, weights) if weight]
        self.latest_answer = max(index.latest_answer for index in used)
        self.longest_text = max(index.longest_text for index in used)
        contents = [index.fingerprint for index in self._indexes]
        self.fingerprint = digest([contents, sizes, self.weights, options.bol_token, options.eol_token])

    def part(self, dataset: int, held_out: bool = False) -> Part:
        index = self._indexes[dataset]
        return index.held_out if held_out else index.training

    def read(
        self,
        dataset: int,
        part: Part,
        document: int,
        columns: Sequence[str] = (),
        start: int = 0,
        stop: int | None = None,
    ) -> Document:
        """Positions `start` to `stop` of one of a part's documents."""
        shard = self._shard(dataset, part.shards.item(document))
        return shard.read(part.numbers.item(document), columns, start, stop)

    def documents(self, dataset: int) -> Iterator[Document]:
        """Every document that has tokens, training and held-out, in stored order."""
        for shard in map(self._open, self._paths[dataset]):
            yield from (document for document in map(shard.read, range(len(shard))) if len(document["tokens"]))

    def _count_tokens(self, limit: int = 20_000_000) -> np.ndarray:
        """How often each token is a training target, in a fixed sample of up to `limit` tokens shared by weight."""
        counts = np.zeros(self.vocab_size, np.int64)
        for dataset, weight in enumerate(self.weights):
            part = self.part(dataset)
            left = round(limit * weight)
            for position in range(len(part)):
                if left <= 0:
                    break
                document = self.read(dataset, part, permute(position, len(part), keyed("counts")), stop=left)
                np.add.at(counts, document["tokens"][document.get("mask", slice(None))], 1)
                left -= len(document["tokens"])
        return counts

    def _open(self, path: Path) -> Shard:
        shard = Shard(path, self.options.col_name, self._delimiters)
        shard.check_made_with(self._identity)
        return shard


def _check_special_tokens(options: DataOptions, vocab_size: int) -> None:
    for flag in "bos_token", "eos_token", "bol_token", "eol_token":
        token = getattr(options, flag)
        if token is not None and not 0 <= token < vocab_size:
            raise UserError(
                f"--{flag}={token} is outside the model's vocabulary. Give an id from 0 to {vocab_size - 1}."
            )
