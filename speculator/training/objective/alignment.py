"""What a drafter is trained to do. The alignment of anchors, depths and targets is written here and nowhere else.

Anchor `t` is the features at `t` with token `t+1`. Depth `d` is fed token `t+1+d` and predicts token `t+2+d`; its
teacher is the base model's distribution at `t+1+d`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fms_fsdp.backends import backend_of
from fms_fsdp.backends.devices import upload
from fms_fsdp.base.models.description import Head
from fms_fsdp.base.trace import FINAL, Trace
from speculator.drafters.interface import Anchors, Drafter
from speculator.settings.train import ObjectiveOptions
from speculator.training.objective.losses import LOSSES, WHOLE_TEACHER, ChunkedHead, Targets
from speculator.training.objective.sampled_softmax import Sample, Sampler, is_worth_sampling

# A chunk has enough rows for its matmuls to run at full speed, unless that would be too many logits.
CHUNK_LOGITS = 2**27
# A long row's anchors are padded to a multiple of this, since libraries prepare a kernel for each new shape.
ANCHOR_STEP = 64


def chunk_rows(device: torch.device, vocabulary: int) -> int:
    return min(backend_of(device).matmul_rows, CHUNK_LOGITS // vocabulary)


@dataclass(frozen=True)
class Batch:
    """A trace with the anchors chosen from it. The index tensors are on the host."""

    trace: Trace
    positions: Tensor  # [rows, anchors]
    tokens: Tensor  # [rows, anchors, depth + 1]: tokens t+1 onwards
    valid: Tensor  # [rows, anchors, depth]: the target counts, and nothing up to it leaves the document
    seeds: Sequence[Sequence[int]] = ()  # of each row, in training
    across_documents: bool = False  # the drafter sees a row's earlier documents too

    def anchors(self, device: torch.device) -> Anchors:
        return Anchors(upload(self.positions, device), upload(self.tokens[..., :-1], device))


def align(trace: Trace, depth: int, share: float = 1.0, seeds: Sequence[Sequence[int]] = ()) -> Batch:
    """Choose the anchors that have a target, or a `share` of them drawn with each row's own seed."""
    rows, length = trace.tokens.shape
    starts = torch.arange(length - 1)
    ahead = starts[:, None] + 1 + torch.arange(depth + 1)
    inside, ahead = ahead < length, ahead.clamp(max=length - 1)
    counts = inside & trace.mask[:, ahead] & (trace.documents[:, ahead] == trace.documents[:, starts, None])
    valid = counts.cummin(-1).values[..., 1:]
    chosen = valid[..., 0].clone()
    if share < 1:
        for row, seed in enumerate(seeds):
            candidates = np.random.default_rng(list(seed)).permutation(chosen[row].nonzero()[:, 0].numpy())
            chosen[row, candidates[int(np.ceil(share * len(candidates))) :]] = False
    count = max(int(chosen.sum(1).max()), 1)
    count += -count % ANCHOR_STEP if count > 4 * ANCHOR_STEP else 0
    positions = chosen.long().argsort(dim=1, descending=True, stable=True)[:, :count]
    at = torch.arange(rows)[:, None], positions
    return Batch(trace, positions, trace.tokens[:, ahead][at], (valid & chosen[..., None])[at], seeds)


class Objective(nn.Module):
    """The root module of training: all that touches the drafter's parameters runs inside its forward."""

    def __init__(
        self, drafter: Drafter, head: Head, options: ObjectiveOptions, token_counts: np.ndarray | None = None
    ) -> None:
        """Given the data's `token_counts`, a large draft vocabulary is trained by sampled softmax."""
        super().__init__()
        self.drafter, self.options = drafter, options
        self.depth = 1 if drafter.same_at_every_depth else drafter.shape.depth
        self.vocabulary = drafter.vocabulary.to(head.weight.device)
        self.reduced = len(self.vocabulary) < len(head.weight)
        self.whole_teacher = options.loss in WHOLE_TEACHER
        self.teacher = head.restrict(self.vocabulary) if self.reduced and not self.whole_teacher else head
        self.draft_ids = torch.full([len(head.weight)], -1)
        self.draft_ids[drafter.vocabulary.cpu()] = torch.arange(len(self.vocabulary))
        self.sampler = None
        if token_counts is not None and is_worth_sampling(len(self.vocabulary)) and not self.whole_teacher:
            self.sampler = Sampler(token_counts[drafter.vocabulary.cpu().numpy()])
        self.unroll = torch.compile(drafter.unroll) if options.use_torch_compile else drafter.unroll

    def align(
        self, trace: Trace, seeds: Sequence[Sequence[int]], as_served: bool = False, unrolls: bool = True
    ) -> Batch:
        batch = align(trace, self.depth if unrolls else 1, self.drafter.anchor_share, seeds)
        return replace(batch, across_documents=self.drafter.trains_across_documents and not as_served)

    def outside_vocabulary(self, batch: Batch) -> int:
        """How many of the first depth's targets the drafter can never draft."""
        return int((batch.valid[..., 0] & (self.draft_ids[batch.tokens[..., 1]] < 0)).sum())

    def forward(self, batch: Batch, targets: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """This batch's part of the loss, given the count of targets at each depth in the whole step.

        The counts are no tensor, since FSDP would move one to the device.
        Also returns the unweighted part at each depth, and [rows, anchors, depth]: where the best draft was the text's.
        """
        device, counts = self.vocabulary.device, torch.as_tensor(targets)
        seen = batch.trace
        if batch.across_documents:
            seen = replace(seen, documents=torch.zeros_like(seen.documents), ends=None)
        inputs = seen, batch.anchors(device)
        recompute = self.options.fsdp_activation_checkpointing
        outputs = checkpoint(self.unroll, *inputs, use_reentrant=False) if recompute else self.unroll(*inputs)
        depths = batch.valid.shape[-1]
        labels = self.draft_ids[batch.tokens[..., 1:]]
        # Where the text leaves the draft vocabulary, a teacher renormalised within it has nothing to teach.
        taught = batch.valid if self.whole_teacher else batch.valid & (labels >= 0)
        sources = batch.positions[..., None] + 1 + torch.arange(depths)
        sources = sources + batch.trace.tokens.shape[1] * torch.arange(len(sources))[:, None, None]
        weights = self.options.depth_decay ** torch.arange(depths) / counts.clamp(min=1)

        total, by_depth = outputs.new_zeros((), dtype=torch.float32), torch.zeros(depths, device=device)
        hits = torch.zeros(batch.valid.numel(), dtype=torch.bool, device=device)
        for pairs, head, sample in self._groups(batch, taught):
            pairs = pairs[sources.flatten()[pairs].argsort(stable=True)]  # those with one teacher share a chunk
            pair_labels = labels.flatten()[pairs]
            pair_labels = upload(torch.searchsorted(sample.ids, pair_labels) if sample else pair_labels, device)
            pair_weights = upload(weights[pairs % depths], device)
            chunks = self._chunks(batch.trace, sources.flatten()[pairs], pair_labels.clamp(min=0), pair_weights, sample)
            pairs = upload(pairs, device)
            states = outputs.flatten(0, 2).index_select(0, pairs)
            extra = self.drafter.needs_acceptance
            loss, values, best, accepted = ChunkedHead.apply(states, head, LOSSES[self.options.loss], chunks, extra)
            total = total + loss + (self.drafter.extra_loss(states, accepted) / int(counts.sum().clamp(min=1)))
            by_depth.index_add_(0, pairs % depths, values)
            hits[pairs] = best == pair_labels
        return total, by_depth / upload(counts.clamp(min=1), device), hits.view(batch.valid.shape)

    def _groups(self, batch: Batch, taught: Tensor) -> Iterator[tuple[Tensor, Tensor, Sample | None]]:
        """The pairs of an anchor and a depth that go through one head, that head, and the tokens that it is cut to."""
        heads, (rows, anchors, depths) = self.drafter.heads(), taught.shape
        for number, head in enumerate(heads):
            served = taught if len(heads) == 1 else taught & (torch.arange(depths) == number)
            if not (self.sampler and batch.seeds):
                yield served.flatten().nonzero()[:, 0], head, None
                continue
            for row in range(rows):
                own = self.draft_ids[batch.trace.tokens[row]]
                sample = self.sampler(own[own >= 0], batch.seeds[row])
                pairs = served[row].flatten().nonzero()[:, 0] + row * anchors * depths
                yield pairs, head.index_select(0, upload(sample.ids, head.device)), sample

    def _chunks(
        self, trace: Trace, sources: Tensor, labels: Tensor, weights: Tensor, sample: Sample | None
    ) -> Iterator[Targets]:
        hidden, head, offsets = trace.states[FINAL].flatten(0, 1), self.teacher, None
        if sample:
            head, offsets = head.restrict(upload(sample.ids, hidden.device)), upload(sample.offsets, hidden.device)
        size = chunk_rows(hidden.device, len(head.weight))
        for start in range(0, len(sources), size):
            span, teacher = slice(start, start + size), None
            distinct, repeats = sources[span].unique_consecutive(return_inverse=True)
            if self.options.loss != "ce" or self.drafter.needs_acceptance:
                teacher = head(hidden[upload(distinct, hidden.device)]).div_(self.options.teacher_temperature)
                teacher = (teacher if offsets is None else teacher.add_(offsets)).log_softmax(-1)
                if self.reduced and self.whole_teacher:
                    teacher = teacher.index_select(1, self.vocabulary)
                # Far in the tail, exp gives subnormal numbers, on which processors are very slow.
                teacher.clamp_(min=-60)
            yield Targets(labels[span], weights[span], teacher, upload(repeats, hidden.device), offsets)


def chain_passes(batch: Batch, hits: Tensor) -> tuple[int, int]:
    """The tokens and the passes of drafting a chain along the batch's text. Every anchor must have been chosen."""
    runs = hits.cpu().cummin(-1).values.sum(-1)
    tokens = passes = 0
    for positions, valid, lengths in zip(batch.positions.tolist(), batch.valid[..., 0].tolist(), runs.tolist()):
        resume = 0
        for position, usable, length in zip(positions, valid, lengths):
            if usable and position >= resume:
                tokens, passes, resume = tokens + 1 + length, passes + 1, position + 1 + length
    return tokens, passes
