"""The rows of a Parquet or Arrow file."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.files import format_of
from fms_fsdp.data.read.json import parse_json
from fms_fsdp.data.read.text import Rows
from fms_fsdp.data.stream.shards import is_arrow_file, token_column

_ROWS_AT_ONCE = 256


def arrow_rows(path: Path, col_name: str | None) -> Rows:
    numbers = itertools.count(1)
    for batch in _batches(path, col_name):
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


def _batches(path: Path, col_name: str | None) -> Iterator[Any]:
    with pa.OSFile(str(path)) as file:
        if format_of(path) == ".parquet":
            table = pq.ParquetFile(file)
            groups = map(table.read_row_group, range(table.num_row_groups))
            yield from groups if token_column(table.schema_arrow, col_name) else table.iter_batches(_ROWS_AT_ONCE)
        elif is_arrow_file(path):
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pa.ipc.open_stream(file)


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
