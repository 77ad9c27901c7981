"""A drafter's attention to packed rows on CUDA's flash kernel, joined with each path's attention to its own keys."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.backends.devices import upload
from fms_fsdp.backends.flash import Sequences
from fms_fsdp.base.trace import Trace


class FlashLayout:
    """Each document as a text for the kernel: all its keys, its prefixes' too, and only the queries asked."""

    def __init__(self, trace: Trace, asked: Tensor, device: torch.device) -> None:
        """`asked` [rows, length] is on the host."""
        asked, queries, keys = asked.flatten().clone(), [], []
        asked[0] |= ~asked.any()  # the kernel takes no empty batch
        for span in trace.spans():
            if len(own := asked[span.own.start : span.own.stop].nonzero()[:, 0] + span.own.start):
                queries.append(torch.arange(int(own[0]), int(own[-1]) + 1))
                keys.append(span.slots[span.slots <= own[-1]])
        self.sequences = Sequences.of([*map(len, queries)], [*map(len, keys)], device)
        self.count = sum(map(len, queries))
        # Queries that nobody asked for, which pad a row's anchors, go to a spare place.
        places = torch.full(asked.shape, self.count).index_put_((torch.cat(queries),), torch.arange(self.count))
        self.places, self.keys = upload(places.view(trace.mask.shape), device), upload(torch.cat(keys), device)

    def spread(self, values: Tensor, at: Tensor) -> Tensor:
        """[rows, anchors, ...] -> [queries, ...], with zeros between the anchors."""
        return values.new_zeros(self.count + 1, *values.shape[2:]).index_put_((at,), values)[:-1]

    def keys_values(self, shared: Tensor) -> tuple[Tensor, ...]:
        return shared.flatten(0, 1).index_select(0, self.keys).chunk(2, dim=-1)


class FlashToText(torch.autograd.Function):
    """Each query goes to its anchor's position in its text, where plain causal attention sees what the anchor may.

    query     [rows, anchors, heads, head width], with a key head's queries side by side
    shared    [rows, length, key heads, 2 * head width]
    from_own  like `query`: what attention to the path's own keys alone gives; None if it has none
    own_total [rows, anchors, heads]: the log-sum-exp of those keys' scores

    The anchors of a row must have distinct slots.
    """

    @staticmethod
    def forward(
        context: Any,
        layout: FlashLayout,
        window: int | None,
        slots: Tensor,
        query: Tensor,
        shared: Tensor,
        from_own: Tensor | None,
        own_total: Tensor | None,
    ) -> Tensor:
        at, (key, value) = layout.places.gather(1, slots), layout.keys_values(shared)
        spread = layout.sequences.attend(layout.spread(query, at), key, value, query.shape[-1] ** -0.5, window)
        output, total = (_collect(tensor, at) for tensor in spread)
        own_share = None
        if from_own is not None and own_total is not None:
            total = torch.logaddexp(total, own_total)
            own_share = (own_total - total).exp()[..., None].to(output.dtype)
            output = torch.lerp(output, from_own, own_share)
        context.layout, context.window = layout, window
        context.save_for_backward(at, query, shared, output, total, from_own, own_share)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Given the output and the total over all keys, the kernel gives the right gradients for the text's keys."""
        at, query, shared, output, total, from_own, own_share = context.saved_tensors
        layout = context.layout
        spread = [layout.spread(tensor, at) for tensor in (gradient, query, output, total)]
        of_query, *of_copies = layout.sequences.gradients(
            *spread[:2], *layout.keys_values(shared), *spread[2:], scale=query.shape[-1] ** -0.5, window=context.window
        )
        of_shared = torch.zeros_like(shared.flatten(0, 1), dtype=torch.float32)
        of_shared.index_add_(0, layout.keys, torch.cat(of_copies, dim=-1).float())
        of_own = of_total = None
        if from_own is not None:
            of_own = gradient * own_share
            of_total = (of_own * (from_own - output)).sum(-1, dtype=torch.float32)
        return None, None, None, _collect(of_query, at), of_shared.view(shared.shape).to(shared.dtype), of_own, of_total


def _collect(values: Tensor, at: Tensor) -> Tensor:
    """The reverse of `spread`."""
    return F.pad(values, (0, 0) * (values.dim() - 1) + (0, 1))[at]
