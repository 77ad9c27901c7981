"""The shards of one or more data sets, checked against the model and indexed."""

import functools
import sys
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.paths import dataset_sources, find_files
from fms_fsdp.data.stream.delimiters import Delimiters
from fms_fsdp.data.stream.images import FOLDER, STORE
from fms_fsdp.data.stream.index import Indexer, Part
from fms_fsdp.data.stream.order import keyed, permute
from fms_fsdp.data.stream.prefixes import SHORTEST, Prefixes, token_hash
from fms_fsdp.data.stream.shards import Document, Shard, digest, tokenizer_identity
from fms_fsdp.errors import UserError

# Well under Linux's default limit of 65,530 mappings for a process.
OPEN_SHARDS = 8192
# Shared prefixes are looked for among so many chats, or as many as have so many tokens.
SAMPLED_CHATS, SAMPLED_TOKENS = 4096, 20_000_000


class NothingToDraft(UserError):
    """The data is sound, and has no answer that is long enough."""


class Corpus:
    def __init__(
        self,
        options: DataOptions,
        tokenizer: Any,
        vocab_size: int,
        index_dir: Path,
        context_length: int = sys.maxsize,
        files: Sequence[Path] = (),
    ):
        """Of only these `files` of the data, if any are given."""
        self.files = list(files)
        _check_special_tokens(options, vocab_size)
        self.options, self.vocab_size, self._context_length = options, vocab_size, context_length
        self.dataset_names = options.datasets or ("all",)
        self.token_counts = functools.cache(self._count_tokens)
        self._identity = tokenizer_identity(tokenizer)
        self._delimiters = Delimiters.of(options, tokenizer)
        self._shard = functools.lru_cache(OPEN_SHARDS)(lambda dataset, shard: self._open(self._paths[dataset][shard]))

        sources = dataset_sources(options)
        self._paths = [[path for path in files or find_files(source) if path.suffix == ".arrow"] for source in sources]
        for folder in {path.parent for paths in self._paths for path in paths}:
            STORE.look_in(folder.resolve().parent / FOLDER)
        reading = repr((self._identity, self._delimiters, options.col_name))
        indexer = Indexer(index_dir, self._open, vocab_size, context_length, reading)
        self._indexes = [indexer.index(paths, options.validation_share or 0) for paths in self._paths]
        sizes = [index.stored_tokens for index in self._indexes]
        for source, size, index in zip(sources, sizes, self._indexes):
            if not size:
                raise UserError(f"{source} holds no .arrow shard with any tokens. Check --data_path and --datasets.")
            if not len(index.training):
                raise NothingToDraft(
                    f"{source} has no answer of two tokens or more within the model's context, so there is nothing to "
                    "draft. Give data with longer answers, or with shorter prompts."
                )

        self.weights = _shares(options.weights or [index.training.targets for index in self._indexes])
        used = [index for index, weight in zip(self._indexes, self.weights) if weight]
        self.tokens = sum(index.training.tokens for index in used)
        self.targets = sum(index.training.targets for index in used)
        self.columns = frozenset.intersection(*(index.columns for index in self._indexes))
        self.provenances = {provenance for index in used for provenance in index.provenances}
        self.cut_chats = sum(index.cut_chats for index in used)
        self.longest_chat = max(index.longest_chat for index in used)
        self.latest_answer = max(index.latest_answer for index in used)
        self.longest_text = max(index.longest_text for index in used)
        contents, mixture = [index.fingerprint for index in self._indexes], _shares(options.weights or sizes)
        self.fingerprint = digest([contents, sizes, mixture, options.bol_token, options.eol_token])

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
        """Positions `start` to `stop` of one of a part's documents. A chat ends with the model's context."""
        if part.chats[document]:
            stop = min(stop or sys.maxsize, self._context_length)
        shard = self._shard(dataset, part.shards.item(document))
        return shard.read(part.numbers.item(document), columns, start, stop)

    def place_of(self, dataset: int, part: Part, document: int) -> tuple[Path, int]:
        """Its shard, and its number there."""
        return self._paths[dataset][part.shards.item(document)], part.numbers.item(document)

    def documents(self, dataset: int) -> Iterator[Document]:
        """Every document that has tokens, training and held-out, in stored order."""
        for shard in map(self._open, self._paths[dataset]):
            yield from (document for document in map(shard.read, range(len(shard))) if len(document["tokens"]))

    @functools.cached_property
    def prefixes(self) -> Prefixes:
        return Prefixes(self._sampled_prompts)

    @functools.cached_property
    def distinct_share(self) -> float:
        """About how many of its tokens are left, once each shared prefix counts once."""
        shared, distinct = 0, dict[str, int]()
        for prompt in self._sampled_prompts:
            cuts = self.prefixes.cuts(prompt)
            shared += max(cuts, default=0)
            distinct |= {token_hash(prompt[:stop]): stop - start for start, stop in pairwise((0, *cuts))}
        return 1 - (shared - sum(distinct.values())) / max(sum(len(document["tokens"]) for document in self._sample), 1)

    @property
    def _sampled_prompts(self) -> list[np.ndarray]:
        return [chat["tokens"][: chat["mask"].argmax()] for chat in self._sample if "mask" in chat]

    @functools.cached_property
    def _sample(self) -> list[Document]:
        if self.latest_answer < SHORTEST:
            return []
        shares = (
            islice(self._shuffled(dataset, SAMPLED_TOKENS), SAMPLED_CHATS) for dataset in range(len(self.weights))
        )
        return [document for share in shares for document in share]

    def _shuffled(self, dataset: int, limit: int) -> Iterator[Document]:
        """A fixed sample of a data set's training documents, with its share of `limit` tokens."""
        part, left = self.part(dataset), round(limit * self.weights[dataset])
        for position in range(len(part)):
            if left <= 0:
                return
            document = self.read(dataset, part, permute(position, len(part), keyed("counts")), stop=left)
            left -= len(document["tokens"])
            yield document

    def _count_tokens(self, limit: int = 20_000_000) -> np.ndarray:
        """How often each token is a training target, in a fixed sample of up to `limit` tokens shared by weight."""
        counts = np.zeros(self.vocab_size, np.int64)
        for dataset in range(len(self.weights)):
            for document in self._shuffled(dataset, limit):
                np.add.at(counts, document["tokens"][document.get("mask", slice(None))], 1)
        return counts

    def _open(self, path: Path) -> Shard:
        shard = Shard(path, self.options.col_name, self._delimiters)
        shard.check_made_with(self._identity)
        return shard


def _shares(sizes: Sequence[float]) -> tuple[float, ...]:
    return tuple(size / sum(sizes) for size in sizes)


def _check_special_tokens(options: DataOptions, vocab_size: int) -> None:
    for flag in "bos_token", "eos_token", "bol_token", "eol_token":
        token = getattr(options, flag)
        if token is not None and not 0 <= token < vocab_size:
            raise UserError(
                f"--{flag}={token} is outside the model's vocabulary. Give an id from 0 to {vocab_size - 1}."
            )
