"""Where the buffer's text comes from: the user's data, or the model's own corpus. A row is known by its number."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from fms_fsdp.base.generation import Enough, Finished
from fms_fsdp.data.stream.packing import Piece, pack, split_row
from fms_fsdp.data.stream.rows import WholeChats
from fms_fsdp.mesh import World
from speculator.training.traces.runner import Runner

# Text is prefilled so many tokens at a time.
READ_TOKENS = 2**13


class Text(Protocol):
    title: str
    folder: Path
    runner: Runner
    in_8_bits: bool
    longest_row: int  # in tokens

    def make(self, rows: range, layers: Sequence[int], finished: Finished, enough: Enough | None) -> None:
        """All ranks call this together, each with its own rows. `finished` gets traces with numbers that order them."""

    def is_stale(self, provenance: str | None) -> str:
        """Why a shard of ours with this provenance is not to be trained on as it is, if it is not."""
        return ""


@dataclass
class UserText(Text):
    stream: WholeChats
    cycle: int  # of rows, after which they come again
    has_chats: bool
    runner: Runner
    world: World
    folder: Path
    longest_row: int
    title: str = "Prefilling the corpus"
    in_8_bits: bool = False

    def make(self, rows: range, layers: Sequence[int], finished: Finished, enough: Enough | None) -> None:
        pieces = (piece for row in rows for piece in self.stream.row(row % self.cycle))
        read_pieces(self.runner, pieces, layers, finished, self.world)

    def is_stale(self, provenance: str | None) -> str:
        """Shards of version 1 hold chats in pieces, each read without what came before it."""
        return "were stored without their prompts" if provenance is None and self.has_chats else ""


def read_pieces(
    runner: Runner, pieces: Iterable[Piece], layers: Sequence[int], finished: Finished, world: World
) -> None:
    """Every rank makes as many passes."""
    rows = [pack(row) for row in split_row(list(pieces), READ_TOKENS // 2) if row]
    for number in range(max(world.gather(len(rows)))):
        trace = runner.read(rows[number : number + 1] or [pack([Piece.blank()])], layers, rows[number + 1 : number + 2])
        if number < len(rows):
            finished(number, trace)
