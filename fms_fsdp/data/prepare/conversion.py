"""From records to documents, a chunk at a time: as many rows as make one shard, or one batch of prompts."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from fms_fsdp.data.chat.template import Template
from fms_fsdp.data.chat_options import chat_options
from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.prepare.conversations import Conversations
from fms_fsdp.data.prepare.encoding import Encoder, add_turn, check_embedded
from fms_fsdp.data.prepare.summary import Summary, marked, tally
from fms_fsdp.data.read.bad_rows import BadRow, Skips
from fms_fsdp.data.read.files import source_files, training_split
from fms_fsdp.data.read.images import Image
from fms_fsdp.data.read.text import TEXT_PIECE, pieces
from fms_fsdp.data.rows.columns import LONGEST_CHAT
from fms_fsdp.data.rows.examples import Chat, Ids, Rendering, Text
from fms_fsdp.data.rows.records import Record, is_running_text, read_records
from fms_fsdp.data.stream.delimiters import Delimiters
from fms_fsdp.data.stream.shards import Document, is_shard
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World

T = TypeVar("T")
# From a batch of prompts and the seed key of the first, the new tokens: ending in an end token, unless cut short.
Answerer = Callable[[list[list[int]], int], list[list[int]]]
BATCH_SIZE = 256
CHUNK_ROWS = 16_384
CHUNK_CHARACTERS = 8 << 20
# The tokenizer's results take a hundred bytes for each token, so it gets far less than a chunk at once.
BATCH_CHARACTERS = 1 << 20
# A source is searched for conversations if any file has a chat among so many first rows.
SAMPLED_ROWS = 100
PREVIEWED = 1000  # rows past those that are shown, in which a request may be repeated
# Later turns draw their seeds from ranges of their own.
_TURN_STRIDE = 1 << 32


@dataclass
class Converter:
    options: DataOptions
    tokenizer: Any
    answer: Answerer
    context_length: int = sys.maxsize
    regenerate: bool = False
    answerer_identity: str = ""  # all that the answers depend on, besides their prompts
    world: World = field(default_factory=World)

    def __post_init__(self) -> None:
        self.template = Template(self.tokenizer)
        self.encoder = Encoder(self.tokenizer, Delimiters.of(self.options, self.tokenizer), self.context_length)

    def conversations(self, files: list[Path], earlier: Sequence[Path] | None = None) -> Conversations | None:
        """With `earlier` shards the files are the latest of a log, where a burst of bad rows must not stop the job."""
        col_name = self.options.col_name

        def rows() -> Iterator[Record]:
            tables = (path for path in files if not (is_running_text(path, col_name) or is_shard(path, col_name)))
            firsts = (record for path in tables for record in itertools.islice(self._read(path), SAMPLED_ROWS))
            if earlier is not None or any(isinstance(record.example, Chat) for record in firsts):
                skips = Skips()
                for record in self._read(*files):
                    skips.count(record.path, record.place, record.fault)
                    if earlier is None and not skips.rows % CHUNK_ROWS:
                        skips.check(self.options.data_path)
                    yield record

        found = Conversations.find(rows(), earlier or ())
        return found if found.parts else None

    def _read(self, *files: Path) -> Iterator[Record]:
        # Asking for new answers to a named column of text can only mean that it holds prompts.
        col_name, fetch = self.options.col_name, self.options.fetch_images
        return read_records(
            *files, col_name=col_name, text_is_prompt=self.regenerate and bool(col_name), fetch_images=fetch
        )

    def records(self, files: list[Path], conversations: Conversations | None = None) -> Iterator[Record]:
        vocab_size, records = len(self.tokenizer), self._read(*files)
        for record in records if conversations is None else conversations.joined(records):
            match record.example:
                case Ids(tokens) if not 0 <= tokens.min() <= tokens.max() < vocab_size:
                    raise UserError(
                        f"{record.where}, holds ids from {tokens.min()} to {tokens.max()}, outside the vocabulary of "
                        f"{vocab_size}. Tokenize the data with this model's tokenizer."
                    )
                case Chat() as chat if self.regenerate:
                    record.example = chat.without_answers()
                case Text(text) if self.template.default.is_rendered(text):
                    self._check_rendered(record, text)
                case Text(text) if len(text) > TEXT_PIECE:
                    yield from (Record(record.path, record.place, Text(piece)) for piece in pieces(text))
                    continue
            yield record

    def _check_rendered(self, record: Record, text: str) -> None:
        in_text_file = is_running_text(record.path, self.options.col_name)
        if in_text_file or self.regenerate:
            why = "a text file does not say where each ends" if in_text_file else "--regenerate needs their messages"
            raise UserError(
                f"{record.where}, holds chats that have been through the chat template, and {why}. "
                "Give each chat as a row with `messages`."
            )
        if len(text) > LONGEST_CHAT:
            record.example, record.fault = None, BadRow(f"is a chat of over {LONGEST_CHAT:,} characters")

    def preview(self, count: int) -> tuple[list[Document], Summary]:
        """The source's first documents, and the summary of the rows that were read for them. Nothing is written."""
        documents, summary, source = list[Document](), Summary(), self.options.data_path
        files = training_split(source_files(source), source)
        for record in self.records(files, Conversations.find(itertools.islice(self._read(*files), count + PREVIEWED))):
            made, own = self.convert([record])
            documents += made
            summary.add(own)
            if len(documents) >= count:
                break
        return documents[:count], summary

    def convert(self, chunk: list[Record], number: int = 0) -> tuple[list[Document], Summary]:
        """A chunk's documents, in the order of its rows. All ranks call it together, if only with an empty chunk."""
        summary = Summary(
            empty=sum(not (record.example or record.fault or record.left_out) for record in chunk),
            joined=sum(record.left_out == "joined" for record in chunk),
            known=sum(record.left_out == "known" for record in chunk),
            repeated=sum(record.repeated for record in chunk),
        )
        texts = ((record, rendering) for record in chunk for rendering in self._render(record, summary))
        for batch in _batches(texts, {lambda pair: len(pair[1].text): BATCH_CHARACTERS}):
            for (record, _), documents in zip(batch, self.encoder.encode([rendering for _, rendering in batch])):
                record.documents += documents
        for record in chunk:
            try:
                for document in record.documents:
                    if images := _images(record):
                        document["tokens"] = chat_options(self.tokenizer).vision.keyed(document["tokens"], images)
                    check_embedded(document["tokens"], self.tokenizer)
            except BadRow as fault:
                record.fault = fault
        self._answer([record for record in chunk if not record.fault], number * BATCH_SIZE, summary)

        for record in chunk:
            record.documents = [] if record.fault else self._fitted(record.documents, summary)
            summary.skips.count(record.path, record.place, record.fault)
        documents = [document for record in chunk for document in record.documents]
        summary.documents = len(documents)
        summary.with_images = sum(bool(record.documents and _images(record)) for record in chunk)
        summary.tokens = sum(len(document["tokens"]) for document in documents)
        summary.trained_tokens = _targets(documents)
        summary.sample = marked(documents[0], self.tokenizer) if documents else ""
        return documents, summary

    def _render(self, record: Record, summary: Summary) -> list[Rendering]:
        """What there is to tokenize. Of a chat, the turns that have their answers."""
        try:
            match record.example:
                case Ids() as ids:
                    record.documents.append(self.encoder.ids(ids))
                case Text(text) if self.template.default.is_rendered(text):
                    return [self.template.default.answers_in(text)]
                case Text(text):
                    return [Rendering(text, [], add_special_tokens=True)]
                case Chat() as chat:
                    renderings = self.template.renderings(chat.before(chat.unanswered), self.context_length)
                    summary.untrained += not renderings and chat.unanswered is None
                    tally(summary.misfits, dict.fromkeys(self.template.misfits(chat), 1))
                    tally(summary.unread, dict.fromkeys(sorted(chat.unread), 1))
                    return renderings
        except BadRow as fault:
            record.fault = fault.with_traceback(None)
        return []

    def _answer(self, records: list[Record], first: int, summary: Summary) -> None:
        """A turn at a time. All ranks call the model equally often, since it may be sharded over them."""
        for turn in itertools.count():
            asked = [(record, prompt) for record in records if (prompt := self._prompt(record, summary))]
            if not self.world.any(bool(asked)):
                return
            replies = self.answer([prompt for _, prompt in asked], first + turn * _TURN_STRIDE)
            for (record, prompt), reply in zip(asked, replies, strict=True):
                assert isinstance(record.example, Chat)
                add_turn(record.documents, prompt, reply)  # the very tokens that the model wrote
                message = self.template.read_reply(record.example, reply)
                summary.cut_short += "cut_short" in message
                record.example = record.example.answered(message)
            summary.answered += len(asked)
            records = [record for record, _ in asked]

    def _prompt(self, record: Record, summary: Summary) -> list[int]:
        """For the next turn that waits for an answer, if there is one."""
        if not isinstance(chat := record.example, Chat) or chat.unanswered is None:
            return []
        try:
            prompt = self.template.prompt(chat.before(chat.unanswered))
            check_embedded(prompt, self.tokenizer)
            if len(prompt) >= self.context_length:
                raise BadRow("leaves the model no room to answer", f"{len(prompt)} of {self.context_length} tokens")
            return prompt
        except BadRow as fault:
            if record.documents:  # its earlier turns are sound
                summary.stopped_early += 1
            else:
                record.fault = fault
        return []

    def _fitted(self, documents: list[Document], summary: Summary) -> list[Document]:
        """One example within the model's context. Running text is split. A chat ends with its last target that fits,
        since a later piece would be trained without its prompt."""
        context = self.context_length
        if all(0 < len(document["tokens"]) <= context for document in documents):
            return documents
        tokens = documents[0]["tokens"]
        if "mask" not in documents[0] or documents[0]["mask"].all():
            summary.empty += not len(tokens)
            summary.split += bool(len(tokens))
            return [{"tokens": tokens[start : start + context]} for start in range(0, len(tokens), context)]
        kept = [
            {name: values[: targets[-1] + 1] for name, values in document.items()}
            for document in documents
            if len(targets := document["mask"][:context].nonzero()[0])
        ]
        summary.past_context += not kept
        summary.truncated += bool(kept) and _targets(kept) < _targets(documents)
        return kept


def chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    """The cuts follow from the data alone, so that any number of ranks can resume the work of any other."""
    limits: dict[Callable[[Record], int], int] = {_characters: CHUNK_CHARACTERS, _needs_answer: BATCH_SIZE}
    return _batches(records, limits | {lambda record: len(_images(record)): BATCH_SIZE, lambda _: 1: CHUNK_ROWS})


def _batches(items: Iterable[T], limits: dict[Callable[[T], int], int]) -> Iterator[list[T]]:
    """A batch ends once its sum of any measure reaches that measure's limit."""
    batch, room = list[T](), dict(limits)
    for item in items:
        batch.append(item)
        for measure in limits:
            room[measure] -= measure(item)
        if min(room.values()) <= 0:
            yield batch
            batch, room = [], dict(limits)
    if batch:
        yield batch


def _images(record: Record) -> list[Image]:
    return record.example.images if isinstance(record.example, Chat) else []


def _needs_answer(record: Record) -> bool:
    return isinstance(record.example, Chat) and record.example.unanswered is not None


def _characters(record: Record) -> int:
    match record.example:
        case Chat(messages):
            # Under some templates each turn is a document with all its history, which counts for much in a long chat.
            return sum(len(message["content"] or "") for message in messages) * max(len(messages) // 16, 1)
        case Ids(tokens):
            return 4 * len(tokens)
    return len(record.example.text) if record.example else 0


def _targets(documents: list[Document]) -> int:
    return sum(int(document["mask"].sum()) if "mask" in document else len(document["tokens"]) for document in documents)
