"""The general path's cache: transformers' own, for batches of rows that the model can run together."""

import copy
import re
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from fms_fsdp.backends.devices import upload
from fms_fsdp.base.models.cache import KVCache

# Older releases of transformers roll back attention and convolutions only.
RECORDS_RECURRENT_STATES = hasattr(DynamicCache, "get_recurrent_states_to_keep")
# The layers of transformers' cache that hold nothing but keys, values and recurrent states.
RESTARTABLE = re.compile("(Dummy|Dynamic(SlidingWindow)?|LinearAttention(And(Full|SlidingWindow)Attention)?)Layer")


@dataclass
class Batch:
    """Rows that share one cache of the model's."""

    rows: list[int | None]  # None for a row that has left, where the model's cache cannot drop it
    kind: Any  # what its rows have in common
    start: int  # the first slot that it holds
    length: int  # the slot up to which the model has run
    state: Any = None  # the model's cache
    recording: bool = False  # once it is, the model's cache grows until it is cropped
    undoable: int = 0  # the tokens that can be cropped
    _index: Tensor | None = field(default=None, repr=False)

    def index(self, device: torch.device) -> Tensor:
        """Its rows, on the device. One that has left takes the last, which is a spare."""
        if self._index is None:
            self._index = upload(torch.tensor([-1 if row is None else row for row in self.rows]), device)
        return self._index

    def renumber(self, rows: list[int | None], device: torch.device) -> None:
        if rows == self.rows:
            return
        staying = [at for at, row in enumerate(rows) if row is not None]
        if type(self.state) is DynamicCache and 0 < len(staying) < len(rows):
            self.state.reorder_cache(upload(torch.tensor(staying), device))
            rows = [rows[at] for at in staying]
        self.rows, self._index = rows, None

    def forget(self, places: list[int], slots: int, device: torch.device) -> None:
        """Clear the recurrent states of the rows at these places, and drop the first so many slots of all."""
        for layer in self.state.layers if self.state is not None else ():
            if not RESTARTABLE.fullmatch(type(layer).__name__):
                raise ValueError(f"it has a {type(layer).__name__}")
            for states in (
                *getattr(layer, "conv_states", {}).values(),
                *getattr(layer, "recurrent_states", {}).values(),
            ):
                if states is not None:
                    states.index_fill_(0, upload(torch.tensor(places, dtype=torch.long), device), 0)
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear.sub_(slots)
            if getattr(layer, "keys", None) is not None and layer.keys.numel():
                left = layer.get_seq_length() - slots
                layer.keys, layer.values = layer.keys[..., -left:, :], layer.values[..., -left:, :]
                if layer.is_sliding:
                    layer.cumulative_length = left

    def record(self, tokens: int) -> None:
        """Have the next pass keep what it takes to undo this many tokens."""
        self.recording |= tokens > 0
        self.undoable = tokens
        if self.recording:
            states = {"recurrent_states_to_keep": max(tokens - 1, 0)} if RECORDS_RECURRENT_STATES else {}
            self.state.activate_past_recording(**states)

    def crop(self, tokens: int) -> None:
        """Also needed with 0 tokens, to free what was recorded."""
        if tokens and not self.state.is_croppable:
            raise ValueError("its cache cannot be cropped")
        if self.recording:
            self.state.crop(-tokens)
        self.length -= tokens
        self.undoable = 0


class GeneralCache(KVCache):
    """Keeps the left-padded tokens too. So whatever the model's cache cannot do is done by running them again."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.tokens = torch.empty(0, 0, dtype=torch.long)  # [rows and a spare, capacity]
        self.starts: list[int] = []  # each row's first slot that is not padding, or `length` if it has none yet
        self.batches: list[Batch] = []

    def append(self, tokens: Tensor, real: Tensor | None) -> None:
        """`real` [rows, slots] is false at padding, and covers the new slots too."""
        if not self.starts:
            self.tokens, self.starts = tokens.new_zeros(len(tokens) + 1, self.capacity), [0] * len(tokens)
        past, self.length = self.length, self.length + tokens.shape[1]
        if self.length > self.tokens.shape[1]:
            self.tokens = F.pad(self.tokens, (0, self.length))
        self.tokens[:-1, past : self.length] = tokens
        if real is not None and max(self.starts) >= past:  # so decoding makes no host sync here
            self.starts = (self.length - real.sum(1)).expand(len(tokens)).tolist()

    def regroup(self, kinds: list[Any]) -> None:
        """Rows of a kind run together, and those of kind None not at all. Any whose kind has changed start anew."""
        for batch in self.batches:
            batch.crop(0)
            batch.renumber([r if r is not None and kinds[r] == batch.kind else None for r in batch.rows], self._device)
        self._drop_empty()
        placed = {row for batch in self.batches for row in batch.rows}
        waiting: dict[Any, list[int]] = {}
        for row, kind in enumerate(kinds):
            if kind is not None and row not in placed:
                waiting.setdefault(kind, []).append(row)
        for kind, rows in waiting.items():
            start = min(self.starts[row] for row in rows)
            self.batches.append(Batch([*rows], kind, start, start))

    def keep_slots(self, start: int, slots: list[int]) -> None:
        assert slots == list(range(start, start + len(slots))), "the general path verifies chains only"
        rejected, self.length = self.length - start - len(slots), start + len(slots)
        self.batches = [batch for batch in self.batches if rejected <= batch.undoable]
        for batch in self.batches:
            batch.crop(rejected)

    def saved(self, start: int) -> Any:
        """All of it, since a recurrent state cannot be told apart by token."""
        return self.tokens[:-1, : self.length].clone(), copy.deepcopy(self.batches)

    def restore(self, saved: Any) -> None:
        tokens, batches = saved
        self.length = 0
        self.batches = copy.deepcopy(batches)
        self.append(tokens, None)

    def restart(self, rows: list[int]) -> None:
        """These rows begin a new text with their next token. Slots that are padding in every row are dropped."""
        for row in rows:
            self.starts[row] = self.length
        unused = min(self.starts)
        for batch in self.batches:
            batch.crop(0)
            first = min(self.starts[row] for row in batch.rows if row is not None)
            if first < batch.length:
                batch.forget(
                    [at for at, row in enumerate(batch.rows) if row in rows], first - batch.start, self._device
                )
            batch.rows = batch.rows if first < batch.length else []
            batch.start, batch.length = first - unused, batch.length - unused
        self._drop_empty()
        self.tokens, self.length = self.tokens.roll(-unused, dims=1), self.length - unused
        self.starts = [start - unused for start in self.starts]

    def keep_rows(self, rows: Tensor) -> None:
        """Make old row `rows[i]` row `i`."""
        kept = rows.tolist()
        self.tokens = self.tokens[upload(torch.tensor([*kept, -1]), self._device)]
        self.starts = [self.starts[row] for row in kept]
        numbers = {old: new for new, old in enumerate(kept)}
        for batch in self.batches:
            batch.crop(0)
            batch.renumber([numbers.get(row) for row in batch.rows], self._device)
        self._drop_empty()

    def _drop_empty(self) -> None:
        self.batches = [batch for batch in self.batches if any(row is not None for row in batch.rows)]

    @property
    def _device(self) -> torch.device:
        return self.tokens.device
