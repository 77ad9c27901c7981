"""The shard: an Arrow IPC file with one record batch for each document, as fms-fsdp lays it out.

Ours keep checksums in Arrow's metadata, which other readers ignore: one of the schema, and in each record batch one
for each block of each column. A read checks only the blocks that it touches. The first release wrote none.

A document may continue a prefix that many share, which is then stored once, as the one document of a shard beside it.
"""

import hashlib
import itertools
import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from fms_fsdp.data.chat_options import chat_options
from fms_fsdp.data.stream.delimiters import Delimiters
from fms_fsdp.errors import UserError
from fms_fsdp.folders import check_version, replacing_file

# Every array's first axis is the token: `tokens`, optionally `mask` (true where the token is a training target),
# and any number of columns of hidden states: the bits of bfloat16, as int16 of shape [tokens, width].
Document = dict[str, np.ndarray]

FORMAT_VERSION = 2
TOKEN_COLUMNS = ("tokens", "input_ids", "token_ids")
BLOCK_BYTES = 1 << 16
_PREFIX = "speculator."
_CHECKSUM_DIGITS = 16
# Two tokenizers can share a vocabulary and still split or normalise text differently.
_PROBE = "The  Quick brown fox's 1234567 naïve ﬁancés,\r\n\tdef f(x): return x**2  # 你好, мир 🙂"


class Origin(NamedTuple):
    """Of a document that was made from a chat."""

    conversation: int  # 32 bits, which decide whether it is held out
    marks: tuple[int, ...]  # hashes of the answers that it trains, by which later logs are known to repeat them


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def tokenizer_identity(tokenizer: Any) -> dict[str, str]:
    options = chat_options(tokenizer)
    kwargs = options.kwargs | ({"mm_processor_kwargs": options.vision.kwargs} if options.vision.kwargs else {})
    return {
        "tokenizer": digest([tokenizer.get_vocab(), tokenizer.encode(_PROBE, add_special_tokens=False)]),
        "template": digest([tokenizer.chat_template, kwargs] if kwargs else tokenizer.chat_template),
    }


def prefix_name(length: int | str, content: str) -> str:
    """Of the shard that holds a prefix, given its whole length and a hash of what it is."""
    return f"prefix_{length}_{content}.arrow"


def write_shard(
    path: Path,
    documents: Iterable[Document],
    identity: dict[str, str],
    prefixes: Sequence[str] = (),
    origins: Sequence[Origin | None] = (),
) -> None:
    """The first document decides the columns. `prefixes` names the one that each continues, if any."""
    remaining = iter(documents)
    first = list(itertools.islice(remaining, 1))
    schema = pa.schema(_fields(first[0] if first else {}))
    metadata = {**identity, "format_version": str(FORMAT_VERSION)}
    metadata["checksum"] = _schema_checksum(schema, metadata, empty=not first)
    schema = schema.with_metadata({_PREFIX + key: value for key, value in metadata.items()})
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        replacing_file(path) as partial,
        pa.OSFile(str(partial), "wb") as file,
        pa.ipc.new_file(file, schema) as writer,
    ):
        pairs = itertools.pairwise(itertools.chain(first, remaining, [{}]))
        for number, (document, following) in enumerate(pairs):
            batch, prefix = _batch(document, schema), prefixes[number] if prefixes else ""
            seed = _seed(number, len(batch), not following, prefix)
            entries = {name: _checksums(_values(batch, name), seed) for name in schema.names} | {"prefix": prefix}
            if origins and (origin := origins[number]):
                entries["origin"] = _sealed(" ".join(f"{part:x}" for part in (origin.conversation, *origin.marks)))
            writer.write_batch(batch, {_PREFIX + key: value for key, value in entries.items() if value})


def _sealed(text: str) -> str:
    return f"{text}:{zlib.crc32(text.encode()):x}"


def _fields(document: Document) -> dict[str, pa.DataType]:
    fields = {"tokens": pa.int32()}
    for name, values in document.items():
        if name != "tokens":
            fields[name] = pa.bool_() if name == "mask" else pa.list_(pa.int16(), values.shape[1])
    return fields


def _batch(document: Document, schema: pa.Schema) -> pa.RecordBatch:
    if unknown := document.keys() - schema.names:
        raise ValueError(f"The first document of a shard has no {sorted(unknown)}, so a later one cannot.")
    arrays = [pa.array(np.asarray(document["tokens"], np.int32))]
    for name in schema.names[1:]:
        if name == "mask":
            arrays.append(pa.array(document[name] if name in document else np.ones(len(arrays[0]), bool), pa.bool_()))
        else:
            arrays.append(pa.FixedSizeListArray.from_arrays(document[name].reshape(-1), document[name].shape[1]))
    return pa.record_batch(arrays, schema=schema)


def _values(batch: pa.RecordBatch, name: str) -> np.ndarray:
    """A column as an array. Tokens and states are views of the file."""
    column = batch.column(name)
    if isinstance(column, pa.FixedSizeListArray):
        return column.flatten().to_numpy().reshape(-1, column.type.list_size)
    return column.to_numpy(zero_copy_only=not isinstance(column, pa.BooleanArray))


def _schema_checksum(schema: pa.Schema, metadata: dict[str, str], empty: bool) -> str:
    # Types go in as Arrow's numbers for them, since their text may change with its version.
    types = [(kind.id, getattr(kind, "value_type", kind).id, getattr(kind, "list_size", 0)) for kind in schema.types]
    return digest([schema.names, types, metadata, empty])


def _seed(number: int, length: int, last: bool, prefix: str) -> int:
    """Ties a document's checksums to its place, length and prefix, so that a lost or shortened document shows too."""
    return (length << 32 | number << 1 | last) ^ zlib.crc32(prefix.encode())


def _checksums(values: np.ndarray, seed: int) -> str:
    block = _block_length(values)
    return "".join(xxhash.xxh3_64_hexdigest(values[at : at + block].data, seed) for at in range(0, len(values), block))


def _block_length(values: np.ndarray) -> int:
    """How many tokens share a checksum."""
    return max(BLOCK_BYTES // (values.itemsize * math.prod(values.shape[1:])), 1)


def _finite(bits: np.ndarray) -> bool:
    # NaN and infinity have the largest exponent: the highest positive codes as int16, and negative ones as uint16.
    return bool(bits.max(initial=0) < 0x7F80 and bits.view(np.uint16).max(initial=0) < 0xFF80)


def token_column(schema: pa.Schema, col_name: str | None) -> str | None:
    """The flat integer column that holds a shard's tokens, if there is one."""
    # Beside text or lists, a column of integers named `tokens` counts them.
    if not col_name and any(_holds_rows(field) for field in schema):
        return None
    wanted = (col_name.lower(),) if col_name else TOKEN_COLUMNS
    named = [field for field in schema if field.name.lower() in wanted]
    if not named and not col_name and len(schema) == 1:
        named = list(schema)
    return named[0].name if len(named) == 1 and pa.types.is_integer(named[0].type) else None


def _holds_rows(field: pa.Field) -> bool:
    kinds = pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view, pa.types.is_list
    return any(is_kind(field.type) for is_kind in (*kinds, pa.types.is_large_list))


def is_arrow_file(path: Path) -> bool:
    """Whether the file is in Arrow's file format, which can be read in any order, and not in its stream format."""
    with path.open("rb") as file:
        return file.read(6) == b"ARROW1"


def is_shard(path: Path, col_name: str | None) -> bool:
    """Whether the stream can read the file as it is."""
    if path.suffix != ".arrow":
        return False
    with _naming_damage(path), pa.memory_map(str(path)) as file:
        if not is_arrow_file(path):
            # Opened all the same, so that a file that is neither is named before hours of preparing the rest.
            pa.ipc.open_stream(file)
            return False
        schema = pa.ipc.open_file(file).schema
        return f"{_PREFIX}format_version".encode() in (schema.metadata or {}) or bool(token_column(schema, col_name))


class DamagedFile(UserError):
    def __init__(self, path: Path, cause: object):
        super().__init__(
            f"{path} is truncated, damaged or unreadable ({cause}). Restore it from a copy, or delete it and repeat "
            "the command that made it."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Ranks pass refusals to each other.
        return UserError, self.args


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise DamagedFile(path, error) from None


class Shard:
    """A memory-mapped shard. Ours are read as stored; another program's get `delimiters`, and only tokens."""

    def __init__(self, path: Path, col_name: str | None = None, delimiters: Delimiters | None = None):
        self.path = path
        # The mapping outlives the descriptor, so thousands of shards can be open at once.
        with _naming_damage(path), pa.memory_map(str(path)) as file:
            self._reader = pa.ipc.open_file(file.read_buffer())
            schema = self._reader.schema
            names, self.identity = schema.names, _our_entries(schema.metadata)
            checksum = self.identity.pop("checksum", None)
            # The last document is asked too, since damage to the schema could pass for a shard without checksums.
            self._checksummed = bool(checksum or (len(self) and self._batch(len(self) - 1)[1]))
            if self._checksummed and checksum != _schema_checksum(schema, self.identity, empty=not len(self)):
                raise ValueError("its schema does not match its checksum")
        ours = bool(self.identity)
        if ours:
            version = self.identity.pop("format_version", "")
            if version != "1":  # which has no prefixes, and is otherwise the same
                check_version(
                    {"format_version": int(version) if version.isdecimal() else version}, FORMAT_VERSION, path
                )
        tokens = token_column(schema, None if ours else col_name)
        if tokens is None:
            raise UserError(
                f"{path} has no flat integer column of tokens; its columns are {', '.join(names)}. "
                "Name one with --col_name, or convert the file with `speculator prepare`."
            )
        self._tokens, self._delimiters = tokens, None if ours else delimiters
        self.masked = ours and "mask" in names
        self.columns = frozenset(names if ours else ()) - {"tokens", "mask"}
        if self._checksummed and len(self):
            self._read_own(len(self) - 1)  # fails if documents were lost after it

    def __len__(self) -> int:
        return self._reader.num_record_batches

    def check_made_with(self, identity: dict[str, str]) -> None:
        # Only chat, which has a mask, went through the template.
        for key in ("tokenizer", "template") if self.masked else ("tokenizer",):
            if self.identity.get(key, identity[key]) != identity[key]:
                flags = (
                    "--chat_template, --chat_template_kwargs and --mm_processor_kwargs"
                    if key == "template"
                    else "--tokenizer_path"
                )
                raise UserError(
                    f"{self.path} was made with another {key} than this model's. Prepare the data again, or give the "
                    f"{flags} that it was prepared with."
                )

    def read(self, number: int, columns: Sequence[str] = (), start: int = 0, stop: int | None = None) -> Document:
        """Positions `start` to `stop` of one document. Hidden states after its prefix are views of the file."""
        prefix, shared = self.prefix(number)
        own = self._read_own(number, columns, max(start - shared, 0), None if stop is None else max(stop - shared, 0))
        if prefix is None or start >= shared:
            return own
        before = Shard(prefix).read(0, columns, start, stop)
        return {name: np.concatenate([before[name], values]) for name, values in own.items()}

    def prefix(self, number: int) -> tuple[Path | None, int]:
        """The shard whose text this document continues, and that text's length."""
        with _naming_damage(self.path):
            name = re.fullmatch(prefix_name(r"(\d+)", "[0-9a-f]+"), self._batch(number)[1].get("prefix", ""))
        return (self.path.with_name(name[0]), int(name[1])) if name else (None, 0)

    def origin(self, number: int) -> Origin | None:
        with _naming_damage(self.path):
            if not (sealed := self._batch(number)[1].get("origin")):
                return None
            if sealed != _sealed(text := sealed.partition(":")[0]):
                raise ValueError(f"the origin of document {number + 1} does not match its checksum")
        conversation, *marks = (int(part, 16) for part in text.split())
        return Origin(conversation, tuple(marks))

    def _read_own(self, number: int, columns: Sequence[str] = (), start: int = 0, stop: int | None = None) -> Document:
        if missing := set(columns) - self.columns:
            raise UserError(f"{self.path} has no column {min(missing)}. Make the shards again with that column.")
        with _naming_damage(self.path):
            batch, checksums = self._batch(number)
            if self._delimiters:
                return {"tokens": self._delimiters.apply(_values(batch, self._tokens), start, stop)}
            document, seed = {}, _seed(number, len(batch), number == len(self) - 1, checksums.get("prefix", ""))
            for name in self._tokens, *["mask"] * self.masked, *columns:
                values = _values(batch, name)
                if self._checksummed and not _matches(values, seed, checksums.get(name, ""), start, stop):
                    raise ValueError(f"column {name} of document {number + 1} does not match its checksum")
                document[name] = values[start:stop]
            for name in columns:
                if not _finite(document[name]):
                    raise ValueError(f"column {name} of document {number + 1} holds NaN or infinity")
        return {"tokens": document.pop(self._tokens).astype(np.int64), **document}

    def _batch(self, number: int) -> tuple[pa.RecordBatch, dict[str, str]]:
        batch, metadata = self._reader.get_batch_with_custom_metadata(number)
        batch.validate()
        return batch, _our_entries(metadata)


def _our_entries(metadata: Mapping[bytes, bytes] | None) -> dict[str, str]:
    prefix = _PREFIX.encode()
    entries = (metadata or {}).items()
    return {key.removeprefix(prefix).decode(): value.decode() for key, value in entries if key.startswith(prefix)}


def _matches(values: np.ndarray, seed: int, checksums: str, start: int, stop: int | None) -> bool:
    """Whether the blocks that hold positions `start` to `stop` have their stored checksums."""
    block = _block_length(values)
    first, end = start // block, math.ceil((len(values) if stop is None else stop) / block)
    stored = checksums[first * _CHECKSUM_DIGITS : end * _CHECKSUM_DIGITS]
    return _checksums(values[first * block : end * block], seed) == stored


def read_shard(path: Path, columns: Sequence[str] = ()) -> Iterator[Document]:
    shard = Shard(path)
    for number in range(len(shard)):
        yield shard.read(number, columns)


def is_intact(path: Path) -> bool:
    """Whether a shard is there and all of it can be read, so that its maker need not write it again."""
    try:
        shard = Shard(path)
        prefixes = [shard.prefix(number) for number in range(len(shard))]
        for number, (_, shared) in enumerate(prefixes):
            shard.read(number, sorted(shard.columns), shared)
    except DamagedFile:
        return False
    return all(is_intact(prefix) for prefix, _ in set(prefixes) if prefix)
