"""The unit of preparing: as many rows as make one shard, or one batch of prompts for the model."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from fms_fsdp.data.prepare.conversion import BATCH_SIZE, Answering, Dialogue
from fms_fsdp.data.prepare.encoding import Encoder, check_embedded
from fms_fsdp.data.prepare.summary import Summary, marked, tally
from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.sources import Record
from fms_fsdp.data.rows.examples import Chat, Example, Ids, Rendering, Text
from fms_fsdp.data.stream.shards import Document

T = TypeVar("T")
CHUNK_ROWS = 16_384
CHUNK_CHARACTERS = 8 << 20
# The tokenizer's results take a hundred bytes for each token, so it gets far less than a chunk at once.
BATCH_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Chunk:
    number: int
    records: list[Record]


def make_chunks(records: Iterable[Record]) -> Iterator[Chunk]:
    """The cuts follow from the data alone, so that any number of ranks can resume the work of any other."""
    chunk, size, prompts = Chunk(0, []), 0, 0
    for record in _one_example_each(records):
        chunk.records.append(record)
        for example in record.examples:
            size += _size(example)
            prompts += isinstance(example, Chat) and example.unanswered is not None
        if size >= CHUNK_CHARACTERS or prompts == BATCH_SIZE or len(chunk.records) == CHUNK_ROWS:
            yield chunk
            chunk, size, prompts = Chunk(chunk.number + 1, []), 0, 0
    if chunk.records:
        yield chunk


def _one_example_each(records: Iterable[Record]) -> Iterator[Record]:
    for record in records:
        if len(record.examples) > 1:
            yield from (dataclasses.replace(record, examples=[example]) for example in record.examples)
        else:
            yield record


def _size(example: Example) -> int:
    if isinstance(example, Chat):
        # Under some templates each turn is a document with all its history, which counts for much in a long chat.
        return sum(len(message["content"] or "") for message in example.messages) * max(len(example.messages) // 16, 1)
    return len(example.text) if isinstance(example, Text) else 4 * len(example.tokens)


def convert(chunk: Chunk, answering: Answering) -> tuple[list[Document], Summary]:
    """A chunk's documents, in the order of its rows. Every rank calls this together, if only with an empty chunk."""
    summary = Summary()
    summary.skips.rows = len(chunk.records)
    summary.empty = sum(not record.examples and not record.fault for record in chunk.records)
    batches = _batches(chunk.records, lambda record: sum(map(_size, record.examples)))
    made = [own for batch in batches for own in _encode(batch, answering, summary)]
    dialogues = [
        Dialogue(record.where, example, own)
        for record, own in made
        for example in record.examples
        if isinstance(example, Chat) and example.unanswered is not None
    ]
    answering.complete(dialogues, chunk.number * BATCH_SIZE, summary)

    documents = [document for _, own in made for document in _within(answering.context_length, own, summary)]
    summary.documents = len(documents)
    summary.tokens = sum(len(document["tokens"]) for document in documents)
    summary.trained_tokens = _targets(documents)
    if documents:
        summary.sample = marked(documents[0], answering.encoder.tokenizer)
    return documents, summary


def _within(context_length: int, documents: list[Document], summary: Summary) -> list[Document]:
    """What the model can read of one example. Running text is split. A chat ends with its last target that fits, since
    a later piece would be trained without its prompt."""
    if all(0 < len(document["tokens"]) <= context_length for document in documents):
        return documents
    tokens = documents[0]["tokens"]
    if "mask" not in documents[0] or documents[0]["mask"].all():
        summary.empty += not len(tokens)
        summary.split += bool(len(tokens))
        return [{"tokens": tokens[start : start + context_length]} for start in range(0, len(tokens), context_length)]
    kept = [
        {name: values[: targets[-1] + 1] for name, values in document.items()}
        for document in documents
        if len(targets := document["mask"][:context_length].nonzero()[0])
    ]
    summary.past_context += not kept
    summary.truncated += bool(kept) and _targets(kept) < _targets(documents)
    return kept


def _targets(documents: list[Document]) -> int:
    return sum(int(document["mask"].sum()) if "mask" in document else len(document["tokens"]) for document in documents)


def preview(records: Iterable[Record], answering: Answering, count: int) -> tuple[list[Document], Summary]:
    """The first documents, and the summary of the rows that were read for them."""
    documents, summary = list[Document](), Summary()
    for record in _one_example_each(records):
        made, own = convert(Chunk(0, [record]), answering)
        documents += made
        summary.add(own)
        if len(documents) >= count:
            break
    return documents[:count], summary


def _batches(items: list[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    start = size = 0
    for stop, item in enumerate(items, 1):
        size += size_of(item)
        if size >= BATCH_CHARACTERS or stop == len(items):
            yield items[start:stop]
            start, size = stop, 0


def _encode(records: list[Record], answering: Answering, summary: Summary) -> list[tuple[Record, list[Document]]]:
    """Each usable record with the documents of what it already holds."""
    encoder, made, texts, renderings = answering.encoder, [], [], []
    for record in records:
        own: list[Document] = []
        try:
            if record.fault:
                raise record.fault
            for example in record.examples:
                if isinstance(example, Ids):
                    own.append(encoder.ids(example))
                elif isinstance(example, Chat):
                    renderings += [(own, rendering) for rendering in _render(example, answering, summary)]
                elif encoder.template.is_rendered(example.text):
                    renderings.append((own, encoder.template.answers_in(example.text)))
                else:
                    texts.append((own, example.text))
        except BadRow as fault:
            summary.skips.skip(record.where, fault)
        else:
            made.append((record, own))
    for (own, _), document in zip(texts, encoder.texts([text for _, text in texts])):
        own.append(document)
    for batch in _batches(renderings, lambda pair: len(pair[1].text)):
        for (own, _), documents in zip(
            batch, encoder.chats([rendering for _, rendering in batch], answering.context_length)
        ):
            own += documents
    return [(record, own) for record, own in made if _is_embedded(record, own, encoder, summary)]


def _is_embedded(record: Record, documents: list[Document], encoder: Encoder, summary: Summary) -> bool:
    try:
        for document in documents:
            check_embedded(document["tokens"], encoder.tokenizer)
    except BadRow as fault:
        summary.skips.skip(record.where, fault)
        return False
    return True


def _render(chat: Chat, answering: Answering, summary: Summary) -> list[Rendering]:
    """The turns that already have their answers. What is lost of the chat is counted."""
    template = answering.encoder.template
    renderings = template.renderings(chat.before(chat.unanswered), answering.context_length)
    summary.untrained += not renderings and chat.unanswered is None
    tally(summary.misfits, dict.fromkeys(template.misfits(chat), 1))
    tally(summary.unread, dict.fromkeys(sorted(chat.unread), 1))
    return renderings
