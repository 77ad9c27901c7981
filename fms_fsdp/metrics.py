"""A run's reports, as lines of JSON."""

import json
import logging
from pathlib import Path
from typing import Any

from fms_fsdp.folders import replace_text

log = logging.getLogger(__name__)
FORMAT_VERSION = 1


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The sound lines of a metrics file. A kill can leave the last one unfinished."""
    *lines, _ = path.read_bytes().split(b"\n") if path.exists() else [b""]
    reports = {number: _report(line) for number, line in enumerate(lines, 1) if line.strip()}
    if damaged := [number for number, report in reports.items() if not report]:
        log.warning("Line %d of %s is damaged, and is left out. Training does not depend on it.", damaged[0], path)
    return [report for report in reports.values() if report]


def _report(line: bytes) -> dict[str, Any]:
    try:
        report = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return report if isinstance(report, dict) and isinstance(report.get("step"), int) else {}


class MetricsFile:
    """One line of JSON for a step. Opening it drops the lines of steps that a resume will take again."""

    def __init__(self, path: Path, step: int) -> None:
        self.path = path
        replace_text(path, "".join(json.dumps(line) + "\n" for line in read_metrics(path) if line["step"] <= step))

    def append(self, line: dict[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({**line, "format_version": FORMAT_VERSION}) + "\n")
