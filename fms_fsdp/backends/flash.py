"""Causal attention within the documents of packed rows, on CUDA's variable-length flash kernel, with no mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from fms_fsdp.backends.devices import upload
from fms_fsdp.base.trace import causal_within_documents


def suits_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype in (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Sequences:
    """Texts that lie end to end, as [tokens, heads, ...]. The queries of each are those of its last keys."""

    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], device: torch.device) -> "Sequences":
        """From how many each text has."""
        bounds = (
            upload(torch.tensor([0, *accumulate(counts)], dtype=torch.int32), device) for counts in (queries, keys)
        )
        return cls(next(bounds), next(bounds), max(queries), max(keys))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> list[Tensor]:
        """The output, and the log-sum-exp of each query's scores."""
        output, log_sum, *_ = torch.ops.aten._flash_attention_forward(
            query, key, value, *self._layout(), False, scale=scale, **_window_sizes(window)
        )
        return [output, log_sum.T]

    def gradients(
        self,
        gradient: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        log_sum: Tensor,
        scale: float,
        window: int | None,
    ) -> list[Tensor]:
        """Of the query, the key and the value. `output` and `log_sum` may cover further keys than these."""
        no_dropout = [torch.zeros(2, dtype=torch.uint64, device=query.device)] * 2
        tensors = gradient, query, key, value, output, log_sum.T.contiguous()
        return torch.ops.aten._flash_attention_backward(
            *tensors, *self._layout(), *no_dropout, scale=scale, **_window_sizes(window)
        )

    def _layout(self) -> tuple[Tensor, Tensor, int, int, float, bool]:
        """With no dropout, and causal."""
        return self.query_bounds, self.key_bounds, self.most_queries, self.most_keys, 0.0, True


@dataclass(frozen=True)
class PackedRows:
    """Which tokens see which, in whichever form a kernel takes."""

    documents: Tensor  # [rows, length], on the host
    device: torch.device

    @cached_property
    def mask(self) -> Tensor:
        """[rows, query, key]"""
        return causal_within_documents(upload(self.documents, self.device))

    @cached_property
    def _sequences(self) -> Sequences:
        lengths = [n for row in self.documents for n in row.unique_consecutive(return_counts=True)[1].tolist()]
        return Sequences.of(lengths, lengths, self.device)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None
    ) -> list[Tensor]:
        """As `Sequences.attend`, on tensors that are [rows, length, heads, ...]."""
        results = self._sequences.attend(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), scale, window)
        return [result.unflatten(0, self.documents.shape) for result in results]


def _window_sizes(window: int | None) -> dict[str, int | None]:
    return {"window_size_left": window and window - 1, "window_size_right": window and 0}


def sample_rows(device: torch.device) -> PackedRows:
    """For checking the kernel: short documents, so that seeing a neighbour would change most tokens."""
    return PackedRows(torch.stack([torch.arange(24) // 5, torch.arange(24) // 7]), device)
