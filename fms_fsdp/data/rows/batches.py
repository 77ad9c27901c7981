"""A batch job keeps its requests in one file of JSON Lines and its results in another, matched by `custom_id`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fms_fsdp.data.read.formats import container, read_rows
from fms_fsdp.data.read.text import Rows
from fms_fsdp.data.rows.logs import is_batch_result
from fms_fsdp.errors import UserError

_JSON_LINES = (".jsonl", ".ndjson")


def rows_with_results(files: list[Path], col_name: str | None) -> Iterator[tuple[Path, Rows]]:
    """Each file's rows, with a batch's results beside their requests. Results that have no request come last."""
    result_files = [path for path in files if len(files) > 1 and _holds_results(path)]
    results = _read_results(result_files)
    matched: set[str] = set()

    def joined(row: Any, where: str) -> Any:
        if not isinstance(row, dict) or (key := str(row.get("custom_id"))) not in results:
            return row
        if key in matched:
            raise _ambiguous(key, where)
        matched.add(key)
        return row | {"response": results[key]}

    for path in files:
        if path not in result_files:
            rows = read_rows(path, col_name)
            yield path, ((place, joined(row, f"{path}, {place}")) for place, row in rows) if results else rows
    for path in result_files:
        rows = read_rows(path, None)
        yield path, ((place, row) for place, row in rows if not (is_batch_result(row) and _key(row) in matched))


def _holds_results(path: Path) -> bool:
    return container(path) in _JSON_LINES and is_batch_result(next(iter(read_rows(path, None)), (None, None))[1])


def _read_results(files: list[Path]) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for path in files:
        for place, row in read_rows(path, None):
            if is_batch_result(row):
                if _key(row) in results:
                    raise _ambiguous(_key(row), f"{path}, {place}")
                results[_key(row)] = row if row.get("error") else row.get("response") or row.get("result")
    return results


def _key(row: dict[str, Any]) -> str:
    return str(row["custom_id"])


def _ambiguous(key: str, where: str) -> UserError:
    return UserError(
        f"{where}, repeats the custom_id {key[:100]!r}, so results cannot be matched with their requests. Put each "
        "batch in a folder of its own, and prepare them one by one or name them with --datasets."
    )
