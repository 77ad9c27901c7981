"""The shard: an Arrow IPC file with one record batch for each document, as fms-fsdp lays it out."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fms_fsdp.data.delimiters import Delimiters
from fms_fsdp.errors import UserError
from fms_fsdp.folders import check_version, flush

# Every array's first axis is the token: `tokens`, optionally `mask` (true where the token is a training target),
# and any number of int16 columns of shape [tokens, width].
Document = dict[str, np.ndarray]

FORMAT_VERSION = 1
TOKEN_COLUMNS = ("tokens", "input_ids", "token_ids")
_PREFIX = "speculator."
# Two tokenizers can share a vocabulary and still split or normalise text differently.
_PROBE = "The  Quick brown fox's 1234567 naïve ﬁancés,\r\n\tdef f(x): return x**2  # 你好, мир 🙂"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def tokenizer_identity(tokenizer: Any) -> dict[str, str]:
    return {
        "tokenizer": digest([tokenizer.get_vocab(), tokenizer.encode(_PROBE, add_special_tokens=False)]),
        "template": digest(tokenizer.chat_template),
    }


def write_shard(path: Path, documents: Iterable[Document], identity: dict[str, str]) -> None:
    """The first document decides the columns. The file appears whole or not at all."""
    remaining = iter(documents)
    first = list(itertools.islice(remaining, 1))
    metadata = {_PREFIX + key: value for key, value in {**identity, "format_version": str(FORMAT_VERSION)}.items()}
    schema = pa.schema(_fields(first[0] if first else {}), metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with pa.OSFile(str(partial), "wb") as file, pa.ipc.new_file(file, schema) as writer:
            for document in itertools.chain(first, remaining):
                writer.write_batch(_batch(document, schema))
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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


def token_column(schema: pa.Schema, col_name: str | None) -> str | None:
    """The flat integer column that holds a shard's tokens, if there is one."""
    wanted = (col_name.lower(),) if col_name else TOKEN_COLUMNS
    named = [field for field in schema if field.name.lower() in wanted]
    if not named and not col_name and len(schema) == 1:
        named = list(schema)
    return named[0].name if len(named) == 1 and pa.types.is_integer(named[0].type) else None


def is_arrow_file(path: Path) -> bool:
    """Whether the file is in Arrow's file format, which can be read in any order, and not in its stream format."""
    with path.open("rb") as file:
        return file.read(6) == b"ARROW1"


def is_shard(path: Path, col_name: str | None) -> bool:
    """Whether the stream can read the file as it is."""
    if path.suffix != ".arrow":
        return False
    try:
        with pa.memory_map(str(path)) as file:
            if not is_arrow_file(path):
                # Opened all the same, so that a file that is neither is named before hours of preparing the rest.
                pa.ipc.open_stream(file)
                return False
            schema = pa.ipc.open_file(file).schema
    except (OSError, pa.ArrowException) as error:
        raise damaged(path, error) from None
    return f"{_PREFIX}format_version".encode() in (schema.metadata or {}) or bool(token_column(schema, col_name))


def damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is truncated, damaged or unreadable ({error}). Copy or make it again, or remove it.")


class Shard:
    """A memory-mapped shard. Ours are read as stored; another program's get `delimiters`, and only tokens."""

    def __init__(self, path: Path, col_name: str | None = None, delimiters: Delimiters | None = None):
        self.path = path
        try:
            # The mapping outlives the descriptor, so thousands of shards can be open at once.
            with pa.memory_map(str(path)) as file:
                self._reader = pa.ipc.open_file(file.read_buffer())
        except (OSError, pa.ArrowException) as error:
            raise damaged(self.path, error) from None
        schema = self._reader.schema
        metadata = {
            key.decode(errors="replace"): value.decode(errors="replace")
            for key, value in (schema.metadata or {}).items()
        }
        self.identity = {key.removeprefix(_PREFIX): text for key, text in metadata.items() if key.startswith(_PREFIX)}
        ours = bool(self.identity)
        if ours:
            version = self.identity.pop("format_version", "")
            check_version({"format_version": int(version) if version.isdecimal() else version}, FORMAT_VERSION, path)
        self._tokens = token_column(schema, None if ours else col_name)
        if self._tokens is None:
            raise UserError(
                f"{path} has no flat integer column of tokens; its columns are {', '.join(schema.names)}. "
                "Name one with --col_name, or convert the file with `speculator prepare`."
            )
        self._delimiters = None if ours else delimiters
        self.masked = ours and "mask" in schema.names
        self.columns = frozenset(schema.names if ours else ()) - {"tokens", "mask"}

    def __len__(self) -> int:
        return self._reader.num_record_batches

    def check_made_with(self, identity: dict[str, str]) -> None:
        # Only chat, which has a mask, went through the template.
        for key in ("tokenizer", "template") if self.masked else ("tokenizer",):
            if self.identity.get(key, identity[key]) != identity[key]:
                raise UserError(f"{self.path} was made with another {key} than this model's. Prepare the data again.")

    def read(self, number: int, columns: Sequence[str] = (), start: int = 0, stop: int | None = None) -> Document:
        """Positions `start` to `stop` of one document. Extra columns are views of the file, read when touched."""
        try:
            batch = self._reader.get_batch(number)
            batch.validate()
            tokens = batch.column(self._tokens).to_numpy()
        except (OSError, pa.ArrowException) as error:
            raise damaged(self.path, error) from None
        if self._delimiters:
            return {"tokens": self._delimiters.apply(tokens, start, stop)}
        document = {"tokens": tokens[start:stop].astype(np.int64)}
        if self.masked:
            document["mask"] = batch.column("mask")[start:stop].to_numpy(zero_copy_only=False)
        for name in columns:
            if name not in self.columns:
                raise UserError(f"{self.path} has no column {name}. Make the shards again with that column.")
            column = batch.column(name)
            document[name] = column.flatten().to_numpy().reshape(-1, column.type.list_size)[start:stop]
        return document


def read_shard(path: Path, columns: Sequence[str] = ()) -> Iterator[Document]:
    shard = Shard(path)
    for number in range(len(shard)):
        yield shard.read(number, columns)
