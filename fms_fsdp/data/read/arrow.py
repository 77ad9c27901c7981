"""The rows of a Parquet or Arrow file."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.text import Rows
from fms_fsdp.data.rows.values import parse_json
from fms_fsdp.data.stream.shards import is_arrow_file, token_column

_ROWS_AT_ONCE = 256


def parquet_rows(path: Path, col_name: str | None) -> Rows:
    with pq.ParquetFile(path) as file:
        if token_column(file.schema_arrow, col_name):
            yield from _batches((file.read_row_group(group) for group in range(file.num_row_groups)), col_name)
        else:
            yield from _batches(file.iter_batches(_ROWS_AT_ONCE), col_name)


def arrow_rows(path: Path, col_name: str | None) -> Rows:
    with pa.OSFile(str(path)) as file:
        if is_arrow_file(path):
            reader = pa.ipc.open_file(file)
            yield from _batches(map(reader.get_batch, range(reader.num_record_batches)), col_name)
        else:
            yield from _batches(pa.ipc.open_stream(file), col_name)


def _batches(batches: Iterator[Any], col_name: str | None) -> Rows:
    numbers = itertools.count(1)
    for batch in batches:
        batch.validate(full=True)
        if column := token_column(batch.schema, col_name):
            # With a token in each row, the batch is the document.
            names = {column, "mask"}.intersection(batch.schema.names)
            yield f"batch {next(numbers)}", {name: batch[name].to_numpy(zero_copy_only=False) for name in names}
            continue
        # Logs carry times, which are not data, and which Python cannot always represent.
        cells = batch.select([n for n, kind in enumerate(batch.schema.types) if not pa.types.is_temporal(kind)])
        restorers = {field.name: restore for field in cells.schema if (restore := _restorer(field.type))}
        for start in range(0, len(cells), _ROWS_AT_ONCE):
            for row in cells.slice(start, _ROWS_AT_ONCE).to_pylist():
                try:
                    row |= {name: restore(row[name]) for name, restore in restorers.items() if row[name] is not None}
                except BadRow as fault:
                    row = fault
                yield f"row {next(numbers)}", row


def _restorer(kind: pa.DataType) -> Callable[[Any], Any] | None:
    """What turns a value of this type back into what was written, or None if it is that already.

    Arrow gives every object in a column the fields of all the others, as nulls. datasets stores mixed ones as JSON.
    """
    if isinstance(kind, pa.JsonType):
        return parse_json
    if isinstance(kind, pa.StructType):
        fields = {field.name: _restorer(field.type) or (lambda cell: cell) for field in kind}
        return lambda value: {name: fields[name](cell) for name, cell in value.items() if cell is not None}
    if pa.types.is_nested(kind) and hasattr(kind, "value_type") and (restore := _restorer(kind.value_type)):
        return dict if isinstance(kind, pa.MapType) else lambda items: [item and restore(item) for item in items]
    return None
