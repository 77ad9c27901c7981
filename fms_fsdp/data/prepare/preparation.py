"""Turning any source into shards: over all ranks, resumably, and only when it has not been done already."""

import itertools
import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fms_fsdp.data.chat_options import chat_options
from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.paths import dataset_sources, find_files
from fms_fsdp.data.prepare.conversion import Converter, chunks
from fms_fsdp.data.prepare.destination import Destination, read_manifest
from fms_fsdp.data.prepare.growth import Reading, stamp, unread
from fms_fsdp.data.prepare.summary import Summary
from fms_fsdp.data.read.files import is_data, is_hub_name, source_files, training_split
from fms_fsdp.data.rows.records import Record, is_running_text
from fms_fsdp.data.stream.images import FOLDER, STORE
from fms_fsdp.data.stream.shards import Shard, digest, is_shard, tokenizer_identity
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World

log = logging.getLogger(__name__)
# A run of bad rows at the top of a large file says little about the rest.
ROWS_BEFORE_JUDGING = 1000
_SUFFIXES = {"auto": (".arrow", ".parquet"), "arrow": (".arrow",), "hf_parquet": (".parquet",)}


def check_source(options: DataOptions) -> None:
    """Refuses what can be seen to be wrong without reading any data."""
    sources, weights = dataset_sources(options), options.weights
    if weights and len(weights) != len(sources):
        raise UserError(f"--weights has {len(weights)} values for {len(sources)} in --datasets. Give one for each.")
    if weights and not (min(weights) >= 0 and 0 < sum(weights) < math.inf):
        raise UserError(f"--weights={','.join(map(str, weights))} must be finite, not negative, and not all zero.")
    for source in itertools.filterfalse(is_hub_name, sources):
        files_of_type(source, options.file_type)


def files_of_type(source: str, file_type: str) -> list[Path]:
    files = [path for path in source_files(source) if file_type == "auto" or path.suffix in _SUFFIXES[file_type]]
    if not files:
        raise UserError(f"{source} holds no file of --file_type={file_type}. Use --file_type=auto.")
    return files


def shards_in(source: str, options: DataOptions) -> list[Path]:
    """Empty if it must be prepared. As in fms-fsdp, files that are neither Arrow nor Parquet do not count."""
    tables = [path for path in find_files(source) if path.suffix in _SUFFIXES[options.file_type]]
    return tables if all(is_shard(path, options.col_name) for path in tables) else []


def prepare(
    source: str, output: Path, tokenizer: Any, col_name: str | None = None, fetch_images: bool = False, **settings: Any
) -> Summary:
    """Writes `output/shards`. All ranks call it, and all get the summary. `settings` are those of a `Converter`."""
    options = DataOptions(source, col_name=col_name, fetch_images=fetch_images)
    return _prepare(Converter(options, tokenizer, **settings), Destination(output))


def unread_files(options: DataOptions, earlier: Sequence[Path]) -> list[Path] | None:
    """Those of the source that these prepared folders have not read. None unless they are of this source's chats."""
    source, (first, *later) = options.data_path, map(read_manifest, earlier)
    if options.datasets or is_hub_name(source) or not (later or (first and first.summary.conversations)):
        return None
    files = training_split(files_of_type(source, options.file_type), source)
    if first and not (later or first.reading.is_of(source, files)):
        return None
    return unread(files, [manifest.reading for manifest in (first, *later) if manifest])


def prepare_more(
    options: DataOptions, output: Path, earlier: Sequence[Path], tokenizer: Any, **settings: Any
) -> Summary:
    """As `prepare`, of only what the source has gained since the `earlier` prepared folders. That may be nothing."""
    return _prepare(Converter(options, tokenizer, **settings), Destination(output), earlier)


def shards_of(folders: Sequence[Path]) -> list[Path]:
    return [path for folder in folders for path in sorted(folder.glob("shards/*.arrow"))]


def ensure_shards(
    options: DataOptions, output: Path, tokenizer: Any, may_grow: bool = False, **settings: Any
) -> DataOptions:
    """Options that name shards: these, or the same pointed at what is prepared under `output`. All ranks call it."""
    converter, sources = Converter(options, tokenizer, **settings), dataset_sources(options)
    ready = converter.world.on_leader(lambda: [_is_ready(source, converter) for source in sources])
    if all(ready):
        return options
    names = tuple(re.sub(r"[^\w=]+", "-", f"{number}-{name}")[:60] for number, name in enumerate(options.datasets))
    converter.world.on_leader(lambda: _link(output, list(zip(names, sources, ready))))
    for source, folder, is_ready in zip(sources, [output / name for name in names] or [output], ready):
        if not is_ready:
            own = replace(converter, options=replace(options, data_path=source))
            summary = _prepare(own, Destination(folder, True, may_grow and not names))
            if converter.world.leader:
                log.info("%s: %s", source, summary)
    return replace(options, data_path=str(output), datasets=names, file_type="arrow")


def _is_ready(source: str, converter: Converter) -> bool:
    if not (shards := shards_in(source, converter.options)):
        return False
    if converter.regenerate:
        raise UserError(f"--regenerate needs chats as text, and {source} holds shards. Leave it out, or name the text.")
    others = [path for path in find_files(source) if path.suffix != ".arrow" and is_data(path, Path(source))]
    if others and converter.options.file_type == "auto":
        message = "Only the shards in %s (%s) are read. To train on its other data (%s), name that in --data_path."
        log.warning(message, source, _listing(shards), _listing(others))
    return True


def _link(output: Path, datasets: list[tuple[str, str, bool]]) -> None:
    """Data sets that are shards already join the prepared ones as links."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        for name, source, is_ready in datasets:
            if (output / name).is_symlink():
                (output / name).unlink()
            if is_ready:
                (output / name).symlink_to(Path(source).expanduser().absolute())
    except OSError as error:
        raise UserError(f"{output} cannot be filled ({error}). Name another folder.") from None


def _prepare(converter: Converter, destination: Destination, earlier: Sequence[Path] = ()) -> Summary:
    world, source, identity = converter.world, converter.options.data_path, tokenizer_identity(converter.tokenizer)
    try:
        summary, files, done = world.on_leader(lambda: _begin(converter, destination, identity, earlier))
        if summary.reused:
            return summary
        found = world.on_leader(lambda: converter.conversations(files, shards_of(earlier) if earlier else None))
        summary.conversations = len(found or ())
        waiting = (chunk for chunk in enumerate(chunks(converter.records(files, found))) if chunk[0] not in done)
        with (
            tqdm(desc="Preparing", unit="row", delay=2, leave=False, disable=None if world.leader else True) as bar,
            STORE.writing_to(destination.folder / FOLDER),
        ):
            for number, chunk in _deal(waiting, world):
                _, own = converter.convert(chunk, number)
                if chunk:
                    destination.store(number, chunk, identity, own)
                summary.add(*world.gather(own))
                bar.update(summary.skips.rows - bar.n)
                if summary.skips.rows >= ROWS_BEFORE_JUDGING and not earlier:
                    summary.skips.check(source)
        if not earlier:
            summary.skips.check(source)
        if not (summary.trained_tokens or earlier):
            raise UserError(f"{source} has no row with anything to train on. Check --col_name.\n{summary.notes()}")
        world.on_leader(lambda: destination.publish(summary))
        return summary
    finally:
        destination.lock.release()


def _begin(
    converter: Converter, destination: Destination, identity: dict[str, str], earlier: Sequence[Path]
) -> tuple[Summary, list[Path], set[int]]:
    """The summary of what is done already, the files to read, and the numbers of their finished chunks."""
    source, col_name, tokenizer = converter.options.data_path, converter.options.col_name, converter.tokenizer
    # A hub data set is known by its name, so that a resume needs no network and survives a new revision.
    local = [] if is_hub_name(source) else _inputs(converter.options, destination.folder, identity)
    if earlier:
        local = unread_files(converter.options, earlier) or []
    texts = [path for path in local if is_running_text(path, col_name)]
    settings = col_name, converter.regenerate, converter.context_length, converter.encoder.delimiters, len(texts)
    recipe = {**identity, "settings": digest(settings), "answerer": converter.answerer_identity}
    recipe["fetch_images"] = str(converter.options.fetch_images)
    recipe["vocab_size"] = str(min(chat_options(tokenizer).vocab_size, len(tokenizer)))
    destination.claim(recipe, digest([*map(stamp, local)] or source))
    if reused := destination.finished():
        return reused, [], set()
    files = _inputs(converter.options, destination.folder, identity) if is_hub_name(source) else local
    if reused := destination.finished(reading := Reading.of(source, files)):
        return reused, [], set()
    has_grown = destination.may_grow and unread_files(converter.options, [destination.folder]) is not None
    if has_grown and (reused := destination.finished(reading, has_grown)):
        log.info("%s has changed. The run keeps to what it began with, and an update will read the rest.", source)
        return reused, [], set()
    training, done = training_split(files, source), destination.resume()
    if len(local) > 1 or earlier:
        log.info("Reading %s", _listing(training))
    summary = Summary(other_splits=len(files) - len(training), text_files=len(set(texts) & set(training)))
    summary.add(*done.values())
    return summary, training, set(done)


def _inputs(options: DataOptions, output: Path, identity: dict[str, str]) -> list[Path]:
    found = files_of_type(options.data_path, options.file_type)
    if not (files := [path for path in found if not path.resolve().is_relative_to(output.resolve())]):
        raise UserError(f"{options.data_path} lies in the output folder {output}. Name a new or empty folder.")
    for path in files:
        if is_shard(path, options.col_name):
            Shard(path, options.col_name).check_made_with(identity)
    return files


def _deal(waiting: Iterator[tuple[int, list[Record]]], world: World) -> Iterator[tuple[int, list[Record]]]:
    """This rank's chunk of each round; an empty one if the last round does not reach it."""
    while dealt := [chunk if rank == world.rank else None for rank, chunk in zip(range(world.size), waiting)]:
        yield next(filter(None, dealt), (0, []))


def _listing(files: list[Path], shown: int = 5) -> str:
    names = ", ".join(map(str, files[:shown]))
    return f"{names} and {len(files) - shown:,} more" if len(files) > shown else names
