"""Causal attention within the documents of packed rows, on CUDA's variable-length flash kernel, with no mask."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from fms_fsdp.backends.devices import upload

# torch 2.11 takes grouped heads unasked, and has no such argument.
GROUPED_HEADS: dict[str, Any] = dict.fromkeys({"enable_gqa"} & signature(varlen_attn).parameters.keys(), True)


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
        bounds = [torch.tensor([0, *accumulate(counts)], dtype=torch.int32) for counts in (queries, keys)]
        return cls(upload(bounds[0], device), upload(bounds[1], device), max(queries), max(keys))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> list[Tensor]:
        """The output, and the log-sum-exp of each query's scores."""
        options = {"scale": scale, "window_size": (window - 1 if window else -1, 0), **GROUPED_HEADS}
        output, log_sum = varlen_attn(query, key, value, *self._layout, return_aux=AuxRequest(lse=True), **options)
        return [output, log_sum.T]

    def gradients(self, gradient: Tensor, *saved: Tensor, scale: float, window: int | None) -> list[Tensor]:
        """Of the query, the key and the value. `saved` are those three, the output and the log-sum-exp.

        The last two may cover further keys than these, which `varlen_attn`'s own backward pass does not allow.
        """
        *tensors, log_sum = saved
        random_state = torch.zeros(2, dtype=torch.uint64, device=gradient.device)
        causal_without_dropout = 0.0, True, random_state, random_state
        options = {"scale": scale, "window_size_left": window and window - 1, "window_size_right": window and 0}
        return torch.ops.aten._flash_attention_backward(
            gradient, *tensors, log_sum.T.contiguous(), *self._layout, *causal_without_dropout, **options
        )

    @property
    def _layout(self) -> tuple[Tensor, Tensor, int, int]:
        return self.query_bounds, self.key_bounds, self.most_queries, self.most_keys


@dataclass(frozen=True)
class PackedRows:
    """Which tokens see which, in whichever form a kernel takes."""

    documents: Tensor  # [rows, length], on the host
    device: torch.device
    windows: list[int | None] = field(default_factory=list)  # of each call of `attend`

    @cached_property
    def mask(self) -> Tensor:
        """[rows, query, key]: a token sees itself and what came before it in its own document."""
        documents = upload(self.documents, self.device)
        return (documents[:, :, None] == documents[:, None, :]).tril()

    @cached_property
    def _sequences(self) -> Sequences:
        lengths = [n for row in self.documents for n in row.unique_consecutive(return_counts=True)[1].tolist()]
        return Sequences.of(lengths, lengths, self.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """[rows, length, heads, width], from tensors that are [rows, heads, length, width]."""
        self.windows.append(window)
        query, key, value = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
        return self._sequences.attend(query, key, value, scale, window)[0].unflatten(0, self.documents.shape)
