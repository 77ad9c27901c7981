"""Rows that cannot be used: counting them, and deciding when they are too many."""

from dataclasses import dataclass, field
from pathlib import Path

from fms_fsdp.errors import UserError

TOLERATED_SHARE = 0.1
# In a small file a few rows are a large share, so this many may be bad as long as they are not most of it.
TOLERATED_ROWS = 10
NAMED_ROWS = 5


class BadRow(Exception):
    """The reason completes "the row ...", and rows are counted by it."""

    def __init__(self, reason: str, detail: object = ""):
        super().__init__(f"{reason} ({str(detail)[:300]})" if detail else reason)
        self.reason = reason


@dataclass
class Skips:
    rows: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    named: dict[str, list[str]] = field(default_factory=dict)

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    def count(self, path: Path, place: str, fault: BadRow | None) -> None:
        self.rows += 1
        if fault:
            where = f"{path}, {place}{str(fault).removeprefix(fault.reason)}"
            self.add(Skips(0, {fault.reason: 1}, {fault.reason: [where]}))

    def add(self, other: "Skips") -> None:
        self.rows += other.rows
        for reason, count in other.counts.items():
            self.counts[reason] = self.counts.get(reason, 0) + count
            self.named[reason] = (self.named.get(reason, []) + other.named[reason])[:NAMED_ROWS]

    def check(self, source: str) -> None:
        if self.total > min(max(self.rows * TOLERATED_SHARE, TOLERATED_ROWS), self.rows / 2):
            raise UserError(
                f"{source} has too many bad rows to go on: {self.total:,} of {self.rows:,}, where "
                f"{TOLERATED_SHARE:.0%} may be skipped. Correct or remove them.\n{self}"
            )

    def __str__(self) -> str:
        lines = []
        for reason, count in self.counts.items():
            lines += [f"  {count:,} × the row {reason}", *(f"      {place}" for place in self.named[reason])]
            if count > NAMED_ROWS:
                lines.append(f"      and {count - NAMED_ROWS:,} more")
        return "\n".join(lines)
