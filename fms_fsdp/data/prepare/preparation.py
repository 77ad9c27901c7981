"""Turning any source into shards: over all ranks, resumably, and only when it has not been done already."""

import dataclasses
import functools
import hashlib
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from fms_fsdp.data.chat.template import Template
from fms_fsdp.data.chat_options import chat_options
from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.paths import dataset_sources
from fms_fsdp.data.prepare.chunks import Chunk, convert, make_chunks
from fms_fsdp.data.prepare.conversion import Answerer, Answering
from fms_fsdp.data.prepare.destination import Destination
from fms_fsdp.data.prepare.encoding import Encoder
from fms_fsdp.data.prepare.summary import Summary
from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.formats import container, is_running_text
from fms_fsdp.data.read.selection import check_source, holds_shards, input_files, listing
from fms_fsdp.data.read.sources import LONGEST_CHAT, Record, is_hub_name, read_records, source_files, training_split
from fms_fsdp.data.read.text import TEXT_PIECE, pieces
from fms_fsdp.data.rows.batches import rows_with_results
from fms_fsdp.data.rows.examples import Chat, Ids, Text
from fms_fsdp.data.stream.delimiters import Delimiters
from fms_fsdp.data.stream.shards import DamagedFile, digest, tokenizer_identity
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World

__all__ = ["Answerer", "Summary", "check_source", "ensure_shards", "prepare"]

T = TypeVar("T")
log = logging.getLogger(__name__)
# A run of bad rows at the top of a large file says little about the rest.
ROWS_BEFORE_JUDGING = 1000


def ensure_shards(
    options: DataOptions,
    output: Path,
    tokenizer: Any,
    *,
    regenerate: bool = False,
    answer: Answerer,
    answerer_identity: str,
    context_length: int,
    world: World,
) -> DataOptions:
    """Options that name shards: these, or the same pointed at what is prepared under `output`. All ranks call it."""
    sources = dataset_sources(options)
    ready = _on_leader(world, lambda: [holds_shards(source, options) for source in sources])
    if regenerate and any(ready):
        raise UserError(
            f"--regenerate needs chats as text, and {sources[ready.index(True)]} holds shards. "
            "Leave the flag out, or name the data that the shards were made from."
        )
    if all(ready):
        return options
    answering = Answering(answer, Encoder(tokenizer, Delimiters.of(options, tokenizer)), context_length, world)
    names = tuple(re.sub(r"[^\w=]+", "-", f"{number}-{name}")[:60] for number, name in enumerate(options.datasets))
    links = {name: path if is_ready else None for name, path, is_ready in zip(names, sources, ready)}
    _on_leader(world, lambda: _link(output, links))
    for source, folder, is_ready in zip(sources, [output / name for name in names] or [output], ready):
        if not is_ready:
            own = dataclasses.replace(options, data_path=source)
            summary = _prepare(own, Destination(folder, of_a_run=True), answering, regenerate, answerer_identity)
            if world.leader:
                log.info("%s: %s", source, summary)
    return dataclasses.replace(options, data_path=str(output), datasets=names, file_type="arrow")


def prepare(
    source: str,
    output: Path,
    tokenizer: Any,
    *,
    col_name: str | None = None,
    regenerate: bool = False,
    answer: Answerer,
    answerer_identity: str,
    context_length: int,
    world: World,
) -> Summary:
    """Writes `output/shards`. All ranks call it, and all get the summary."""
    options = DataOptions(source, col_name=col_name)
    answering = Answering(answer, Encoder(tokenizer, Delimiters.of(options, tokenizer)), context_length, world)
    return _prepare(options, Destination(output), answering, regenerate, answerer_identity)


def _prepare(
    options: DataOptions, destination: Destination, answering: Answering, regenerate: bool, answerer: str
) -> Summary:
    world, source, tokenizer = answering.world, options.data_path, answering.encoder.tokenizer
    identity = tokenizer_identity(tokenizer)
    files = functools.cache(lambda: _on_leader(world, lambda: input_files(options, destination.folder, identity)))
    # A hub data set is known by its name, so that a resume needs no network and survives a new revision.
    local = [] if _on_leader(world, lambda: is_hub_name(source)) else files()
    stamp = _on_leader(world, lambda: digest(list(map(_stamp, local)) or source))
    texts = sum(is_running_text(path, options.col_name) for path in local)
    settings = [options.col_name, regenerate, answering.context_length, Delimiters.of(options, tokenizer)]
    recipe = {**identity, "settings": digest([*settings, texts]), "answerer": answerer}
    recipe["vocab_size"] = str(min(chat_options(tokenizer).vocab_size, len(tokenizer)))
    # The first release took more text files for lists of prompts, by their names.
    earlier_settings = {digest([*settings, count]) for count in range(texts + 1)}

    def finished(checksum: str | None) -> Summary | None:
        return _on_leader(world, lambda: destination.finished(recipe | {"source": checksum}, stamp, earlier_settings))

    try:
        _on_leader(world, destination.claim)
        # Only a source that may have changed is read for its checksum.
        if reused := finished(_on_leader(world, lambda: destination.source_checksum(stamp))):
            return reused
        paths = files()
        recipe["source"] = _on_leader(world, lambda: digest(list(map(_checksum, paths))))
        if reused := finished(recipe["source"]):
            return reused
        paths = training_split(paths, source)
        if world.leader and len(local) > 1:
            log.info("Reading %s", listing(paths))
        done = _on_leader(world, lambda: destination.resume(recipe))
        summary = Summary(other_splits=len(files()) - len(paths))
        summary.text_files = sum(is_running_text(path, options.col_name) for path in paths)
        for number in sorted(done):
            summary.add(done[number])
        chunks = make_chunks(file_records(paths, tokenizer, options.col_name, regenerate))
        with tqdm(desc="Preparing", unit="row", delay=2, leave=False, disable=None if world.leader else True) as bar:
            for chunk in _deal((chunk for chunk in chunks if chunk.number not in done), world):
                documents, own = convert(chunk, answering)
                if chunk.records:
                    destination.store(chunk.number, documents, identity, own)
                for part in world.gather(own):
                    summary.add(part)
                bar.update(summary.skips.rows - bar.n)
                if summary.skips.rows >= ROWS_BEFORE_JUDGING:
                    summary.skips.check(source)
        summary.skips.check(source)
        if not summary.trained_tokens:
            raise UserError(
                f"{source} has no row with anything to train on. Check the file, and --col_name.\n{summary.notes()}"
            )
        _on_leader(world, lambda: destination.publish(recipe, stamp, summary))
        return summary
    finally:
        destination.release()


def _deal(chunks: Iterator[Chunk], world: World) -> Iterator[Chunk]:
    """This rank's chunk of each round; an empty one if the last round does not reach it."""
    while True:
        own, dealt = Chunk(0, []), 0
        for dealt, chunk in enumerate(itertools.islice(chunks, world.size), 1):
            if dealt == world.rank + 1:
                own = chunk
        if not dealt:
            return
        yield own


def source_records(source: str, tokenizer: Any, col_name: str | None, regenerate: bool) -> Iterator[Record]:
    """The records that `prepare` would convert. Nothing is written."""
    return file_records(training_split(source_files(source), source), tokenizer, col_name, regenerate)


def file_records(files: list[Path], tokenizer: Any, col_name: str | None, regenerate: bool) -> Iterator[Record]:
    vocab_size, template = len(tokenizer), Template(tokenizer)
    for path, rows in rows_with_results(files, col_name):
        # Asking for new answers to a named column of text can only mean that it holds prompts.
        for record in read_records(path, col_name, text_is_prompt=regenerate and bool(col_name), rows=rows):
            for example in record.examples:
                if isinstance(example, Ids) and not 0 <= example.tokens.min() <= example.tokens.max() < vocab_size:
                    raise UserError(
                        f"{record.where}, holds ids from {example.tokens.min()} to {example.tokens.max()}, outside "
                        f"the vocabulary of {vocab_size}. Tokenize the data with this model's tokenizer."
                    )
            if regenerate:
                examples = [e.without_answers() if isinstance(e, Chat) else e for e in record.examples]
                record = dataclasses.replace(record, examples=examples)
            match record.examples:
                case [Text(text)] if template.is_rendered(text):
                    yield _rendered_chat(record, len(text), is_running_text(path, col_name), regenerate)
                case [Text(text)] if len(text) > TEXT_PIECE:
                    yield from (dataclasses.replace(record, examples=[Text(piece)]) for piece in pieces(text))
                case _:
                    yield record


def _rendered_chat(record: Record, length: int, in_text_file: bool, regenerate: bool) -> Record:
    """A text that has been through the chat template stays whole, if it can be used at all."""
    if in_text_file or regenerate:
        why = "a text file does not say where each ends" if in_text_file else "--regenerate needs their messages"
        raise UserError(
            f"{record.where}, holds chats that have been through the chat template, and {why}. "
            "Give each chat as a row with `messages`."
        )
    if length > LONGEST_CHAT:
        return Record(record.path, record.place, fault=BadRow(f"is a chat of over {LONGEST_CHAT:,} characters"))
    return record


def _link(output: Path, sources: dict[str, str | None]) -> None:
    """Data sets that are shards already join the prepared ones as links. None stands for one to be prepared."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        for name, source in sources.items():
            if (output / name).is_symlink():
                (output / name).unlink()
            if source:
                (output / name).symlink_to(Path(source).expanduser().absolute())
    except OSError as error:
        raise UserError(f"{output} cannot be filled ({error}). Name another folder.") from None


def _stamp(path: Path) -> tuple[object, ...]:
    """What changes whenever a file does, without reading it."""
    try:
        status = path.stat()
    except OSError as error:
        raise DamagedFile(path, error) from None
    return path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _checksum(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return container(path) + hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DamagedFile(path, error) from None


def _on_leader(world: World, action: Callable[[], T]) -> T:
    """The leader's result on every rank, or its refusal, so that no rank is left waiting."""
    result: Any = None
    try:
        result = action() if world.leader else None
    except UserError as error:
        result = error
    result = world.from_leader(result)
    if isinstance(result, UserError):
        raise result
    return result
