"""Estimating from a sample what data will be like once it is prepared."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fms_fsdp.arithmetic import ceil_div
from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.paths import dataset_sources
from fms_fsdp.data.prepare.conversion import Converter, chunks
from fms_fsdp.data.prepare.preparation import files_of_type, shards_in
from fms_fsdp.data.read.files import is_hub_name, training_split
from fms_fsdp.data.stream.images import has_images
from fms_fsdp.data.stream.index import answer_starts
from fms_fsdp.data.stream.packing import TOKENS_PER_TARGET, drafted
from fms_fsdp.data.stream.shards import Document, Shard, is_shard

SAMPLED_FILES = 4
SAMPLED_ROWS = 256  # from the start of each
ASSUMED_PROMPT = 1024


@dataclass(frozen=True)
class Lengths:
    """In tokens. The default is for data of which nothing is known."""

    latest_answer: int = ASSUMED_PROMPT  # where a chat's answer starts
    longest_unanswered: int = 0  # of the prompts that the model must answer first
    longest_chat: int = 2 * ASSUMED_PROMPT
    tokens_per_target: float = TOKENS_PER_TARGET
    has_images: bool = False


def sample_lengths(options: DataOptions, tokenizer: Any, regenerate: bool, answer_length: int) -> Lengths:
    """Needs no model, and downloads nothing."""
    if any(map(is_hub_name, dataset_sources(options))):
        return Lengths(longest_unanswered=ASSUMED_PROMPT if regenerate else 0)
    # An answer that the model has yet to write counts at its full length in the prompt of the next turn.
    filler = tokenizer.encode(" the" * answer_length, add_special_tokens=False)[:answer_length]
    asked = [0]

    def answer(prompts: list[list[int]], _: int) -> list[list[int]]:
        asked.extend(map(len, prompts))
        return [filler] * len(prompts)

    documents = _sample(Converter(options, tokenizer, answer, regenerate=regenerate))
    chats = [document for document in documents if len(answer_starts(document))]
    sizes, targets = [len(chat["mask"]) for chat in chats], sum(len(drafted(chat["mask"])) for chat in chats)
    latest = max((int(answer_starts(chat)[-1]) for chat in chats), default=0)
    sees = any(has_images(chat["tokens"]) for chat in chats)
    return Lengths(latest, max(asked), max(sizes, default=0), max(sum(sizes) / max(targets, 1), 1), sees)


def _sample(converter: Converter) -> Iterator[Document]:
    options = converter.options
    for source in dataset_sources(options):
        files = shards_in(source, options) or training_split(files_of_type(source, options.file_type), source)
        for path in files[:: ceil_div(len(files), SAMPLED_FILES)]:
            if is_shard(path, options.col_name):
                # Not through the readers: a model's own text may hold ids beyond its tokenizer's.
                shard = Shard(path, options.col_name)
                yield from map(shard.read, range(min(len(shard), SAMPLED_ROWS)))
            else:
                records = itertools.islice(converter.records([path]), SAMPLED_ROWS)
                yield from converter.convert(next(chunks(records), []))[0]
