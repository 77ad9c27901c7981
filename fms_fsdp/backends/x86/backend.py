"""x86-64 processors, on our C kernels. What those do not suit goes to torch's."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fms_fsdp.backends.graphs import Graphs, Replay, States
from fms_fsdp.backends.plain import Linear, Pages, Plain
from fms_fsdp.backends.x86 import library
from fms_fsdp.backends.x86.linear import GROUP, Int8Linear, PanelLinear
from fms_fsdp.backends.x86.recording import Recording

# On more queries torch's kernel is the quicker, if at least this share of its work is not on hidden slots.
MANY_QUERIES, DENSE = 128, 0.4
HIDDEN, PAGE = -1e30, 32  # as in attention.c


class X86(Plain):
    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Panels need weights that bfloat16 holds exactly, as most published models' are.

        Rows in bfloat16 go to oneDNN, which multiplies them on AMX or AVX512-BF16.
        """
        if weight.dtype == torch.float32 and torch.equal(weight.bfloat16().float(), weight):
            return PanelLinear(weight.detach(), bias)
        return super().linear(weight, bias)

    def has_int8(self, weight: Tensor) -> bool:
        """Not with AMX, which is as quick in bfloat16."""
        gains = not torch.cpu._is_amx_tile_supported() and (library.lanes() == 8 or torch.cpu._is_vnni_supported())
        return gains and weight.dtype in library.DTYPES and weight.shape[1] % GROUP == 0

    def rounded_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return Int8Linear(weight.detach(), bias) if self.has_int8(weight) else self.linear(weight, bias)

    def skips_hidden_slots(self, head_widths: Iterable[int], dtype: torch.dtype) -> bool:
        return dtype in library.DTYPES and all(width % self.slot_block == 0 for width in head_widths)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        if mask is None or mask.shape[3:] != key.shape[2:3] or not self._suits_attention(query, key, value, mask):
            return super().attention(query, key, value, mask, scale)
        if (tokens := query.shape[2]) > MANY_QUERIES:
            visible = mask > HIDDEN
            filled = int(visible.flatten(0, 2).any(0).nonzero()[-1]) + 1
            if visible.count_nonzero() > DENSE * len(mask) * tokens * filled:
                return super().attention(query, key[:, :, :filled], value[:, :, :filled], mask[..., :filled], scale)
        return self._attend(query, key, value, mask, scale)

    def paged_attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, pages: Pages
    ) -> Tensor:
        is_whole = mask.shape[3] == pages.table.shape[1] * PAGE and len(key) == len(value) == len(pages.places)
        if key.shape[2] == PAGE and is_whole and self._suits_attention(query, key, value, mask):
            return self._attend(query, key, value, mask, scale, pages.table)
        return super().paged_attention(query, key, value, mask, scale, pages)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, table: Tensor | None = None
    ) -> Tensor:
        rows, heads, tokens, key_width = query.shape
        key_heads, slots = key.shape[1], mask.shape[3]
        wide, mask = query.float(), mask.float()
        output = wide.new_empty(rows, tokens, heads, value.shape[3])
        arguments: list[library.Argument] = [wide, *wide.stride()[:3], key, *key.stride()[:2]]
        arguments += [value, *value.stride()[:2], mask, mask.stride(0) if len(mask) > 1 else 0, mask.stride(2)]
        sizes = rows, key_heads, heads // key_heads, tokens, slots, key_width, value.shape[3], key.element_size()
        library.call("attend", *arguments, library.constant(scale), output, *sizes, 0 if table is None else table)
        return output.to(query.dtype)

    def _suits_attention(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> bool:
        rows, _, tokens, _ = query.shape
        return (
            mask.is_floating_point()
            and len(mask) in (1, rows)
            and mask.shape[1:3] == (1, tokens)
            and key.shape[3] == query.shape[3]
            and key.dtype == value.dtype in library.DTYPES
            and query.stride(3) == mask.stride(3) == 1
            and all(half.stride()[2:] == (half.shape[3], 1) for half in (key, value))
            and all(size % self.slot_block == 0 for size in (*key.shape[2:], *value.shape[2:]))
        )

    def capture(self, name: str) -> Graphs:
        return RecordedGraphs(name)


class RecordedGraphs(Graphs):
    plain_runs = 4  # recording takes as long as several passes, which only a shape that keeps coming repays

    def _record(self, work: Callable[[], States]) -> tuple[Replay, States]:
        recording = Recording()
        return recording.replay, recording.record(work)
