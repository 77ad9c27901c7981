"""What a drafter is trained to do. The alignment of anchors, depths and targets is written here and nowhere else.

Anchor `t` is the features at `t` with token `t+1`. Depth `d` is fed token `t+1+d` and predicts token `t+2+d`; its
teacher is the base model's distribution at `t+1+d`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fms_fsdp.arithmetic import round_up
from fms_fsdp.backends import backend_of
from fms_fsdp.backends.devices import upload
from fms_fsdp.base.models.description import Head
from fms_fsdp.base.trace import FINAL, Trace
from speculator.drafters.interface import Anchors, Drafter
from speculator.settings.train import ObjectiveOptions
from speculator.training.objective.losses import LOSSES, WHOLE_TEACHER, ChunkedHead, Scores, Targets
from speculator.training.objective.sampled_softmax import Sample, Sampler, is_worth_sampling
from speculator.training.objective.weights import Weights, depth_weights

# A chunk has enough rows for its matmuls to run at full speed, unless that would be too many logits.
CHUNK_LOGITS = 2**27
# Past four times one of these, anchors are padded to a multiple of it: libraries prepare a kernel for each new shape.
ANCHOR_STEPS = 64, 16


def chunk_rows(device: torch.device, vocabulary: int) -> int:
    return min(backend_of(device).matmul_rows, CHUNK_LOGITS // vocabulary)


@dataclass(frozen=True)
class Batch:
    """A trace with the anchors chosen from it. The index tensors are on the host."""

    trace: Trace
    positions: Tensor  # [rows, anchors]
    tokens: Tensor  # [rows, anchors, depth + 1]: tokens t+1 onwards
    valid: Tensor  # [rows, anchors, depth]: the target counts, and nothing up to it leaves the document
    counts: tuple[int, ...]  # at each depth, no later anchor of a row is valid
    seeds: Sequence[Sequence[int]] = ()  # of each row, in training
    across_documents: bool = False  # the drafter sees a row's earlier documents too

    def anchors(self, device: torch.device) -> Anchors:
        return Anchors(upload(self.positions, device), upload(self.tokens[..., :-1], device), self.counts)


def align(trace: Trace, depth: int, shares: Sequence[float] = (1.0,), seeds: Sequence[Sequence[int]] = ()) -> Batch:
    """Choose the anchors that have a target, or at each depth its share of them, drawn with each row's own seed."""
    rows, length = trace.tokens.shape
    starts = torch.arange(length - 1)
    ahead = starts[:, None] + 1 + torch.arange(depth + 1)
    inside, ahead = ahead < length, ahead.clamp(max=length - 1)
    counts = inside & trace.mask[:, ahead] & (trace.documents[:, ahead] == trace.documents[:, starts, None])
    valid = counts.cummin(-1).values[..., 1:]
    trained = valid[..., 0] * depth  # at so many depths
    for row, seed in enumerate(seeds if min(shares) < 1 else ()):
        order = np.random.default_rng(list(seed)).permutation(valid[row, :, 0].nonzero()[:, 0].numpy())
        trained[row, order] = (torch.arange(len(order))[:, None] < len(order) * torch.tensor(shares)).sum(1)
    chosen = torch.arange(depth) < trained[..., None]
    sizes = tuple(min(_padded(count), length - 1) for count in chosen.sum(1).amax(0).tolist())
    positions = trained.argsort(dim=1, descending=True, stable=True)[:, : sizes[0]]
    at = torch.arange(rows)[:, None], positions
    return Batch(trace, positions, trace.tokens[:, ahead][at], (valid & chosen)[at], sizes, seeds)


def _padded(count: int) -> int:
    return round_up(max(count, 1), next((step for step in ANCHOR_STEPS if count > 4 * step), 1))


class Objective(nn.Module):
    """The root module of training: all that touches the drafter's parameters runs inside its forward."""

    def __init__(
        self, drafter: Drafter, head: Head, options: ObjectiveOptions, token_counts: np.ndarray | None = None
    ) -> None:
        """Given the data's `token_counts`, a large draft vocabulary is trained by sampled softmax."""
        super().__init__()
        self.drafter, self.options = drafter, options
        self.depth = drafter.trained_depths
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
        depths = self.depth if unrolls else 1
        batch = align(trace, depths, self.drafter.anchor_shares(depths), seeds)
        return replace(batch, across_documents=self.drafter.trains_across_documents and not as_served)

    def reported(self, by_depth: Tensor) -> float:
        """The loss for people to follow, from the one at each depth."""
        by_depth = by_depth.cpu()[: self.depth]
        return float(by_depth @ depth_weights(self.options.depth_decay, len(by_depth)))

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
        weights = Weights(batch.positions.numel(), counts, self.options.depth_decay, device)

        total, by_depth = outputs.new_zeros((), dtype=torch.float32), torch.zeros(depths, device=device)
        hits = torch.zeros(batch.valid.numel(), dtype=torch.bool, device=device)
        for pairs, head, sample in self._groups(batch, taught):
            # Those with one teacher share a chunk, and an anchor's depths come in order.
            pairs = pairs[sources.flatten()[pairs].argsort(stable=True)]
            pair_labels, teachers = labels.flatten()[pairs], sources.flatten()[pairs]
            pair_labels = upload(torch.searchsorted(sample.ids, pair_labels) if sample else pair_labels, device)
            pairs = upload(pairs, device)
            chunks = self._chunks(batch.trace, teachers, pairs, pair_labels, weights, sample)
            states = outputs.flatten(0, 2).index_select(0, pairs)
            scores = Scores(len(pairs), self.drafter.candidates, self.drafter.needs_acceptance, device)
            loss = ChunkedHead.apply(states[:, : head.shape[1]], head, LOSSES[self.options.loss], chunks, scores)
            selecting, best = self._selection(states, scores, sample)
            if scores.acceptance is not None:
                loss = loss + self.drafter.extra_loss(states, scores.acceptance) / int(counts.sum().clamp(min=1))
            total = total + loss + selecting
            by_depth.index_add_(0, pairs % depths, scores.losses)
            hits[pairs] = best == pair_labels
        return total, by_depth / upload(counts.clamp(min=1), device), hits.view(batch.valid.shape)

    def _selection(self, states: Tensor, scores: Scores, sample: Sample | None) -> tuple[Tensor | float, Tensor]:
        """The cross-entropy of a drafter's choice among the head's best tokens, if it has one, and what it drafts."""
        if not self.drafter.candidates:
            return 0.0, scores.tokens[:, 0]
        tokens = upload(sample.ids, states.device)[scores.tokens] if sample else scores.tokens
        log_q = self.drafter.rescores(states, tokens, scores.logits).log_softmax(-1)
        best = scores.tokens.gather(1, log_q.argmax(-1, keepdim=True))[:, 0]
        return -(scores.weights[:, None] * scores.teacher * log_q).sum(), best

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
        self, trace: Trace, sources: Tensor, pairs: Tensor, labels: Tensor, weights: Weights, sample: Sample | None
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
            yield Targets(labels[span], partial(weights, pairs[span]), teacher, upload(repeats, hidden.device), offsets)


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
