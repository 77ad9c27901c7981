"""Losses on a chunk of logits, each with its gradient in closed form, and the head that applies them by chunks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fms_fsdp.backends import backend_of


@dataclass(frozen=True)
class Targets:
    """What a chunk of drafts should have been, in the draft vocabulary."""

    labels: Tensor  # [pairs]: the text's token, or -1 if it is outside
    weigh: Callable[[Tensor], Tensor]  # their weights, given the probability that each draft is the text's token
    teachers: Tensor | None  # [positions, vocabulary]: log-probabilities
    teacher_of: Tensor  # [pairs]: each pair's row of `teachers`
    offsets: Tensor | None = None  # [vocabulary]: added to the drafter's logits


class Scores:
    """What the head finds of each pair, beside the gradient. The last three are of its best few tokens."""

    def __init__(self, pairs: int, candidates: int, with_acceptance: bool, device: torch.device) -> None:
        self.losses, self.weights, self.chances = torch.zeros(3, pairs, device=device)
        self.acceptance = torch.zeros(pairs, device=device) if with_acceptance else None
        self.tokens = torch.zeros(pairs, max(candidates, 1), dtype=torch.long, device=device)
        self.logits, self.teacher = torch.zeros(2, pairs, candidates, device=device)

    def note(self, at: slice, logits: Tensor, log_q: Tensor, labels: Tensor, log_p: Tensor | None) -> None:
        self.chances[at] = log_q.gather(1, labels[:, None].clamp(min=0))[:, 0].exp() * (labels >= 0)
        if self.acceptance is not None and log_p is not None:
            self.acceptance[at] = torch.minimum(log_q, log_p).exp_().sum(-1)
        if count := self.logits.shape[1]:
            self.logits[at], self.tokens[at] = logits.float().topk(count)
            tokens = self.tokens[at]
            self.teacher[at] = tokens == labels[:, None] if log_p is None else log_p.gather(1, tokens).exp()
        else:
            self.tokens[at] = logits.max(-1, keepdim=True).indices


# From the drafter's log-probabilities: each pair's loss, and its gradient with respect to the logits.
Loss = Callable[[Tensor, Tensor, Any], tuple[Tensor, Tensor]]


def cross_entropy(log_q: Tensor, labels: Tensor, log_p: None) -> tuple[Tensor, Tensor]:
    chosen = log_q.gather(1, labels[:, None])
    return -chosen[:, 0], log_q.exp().scatter_(1, labels[:, None], chosen.exp() - 1)


def kl(log_q: Tensor, labels: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    p = log_p.exp()
    return torch.linalg.vecdot(p, log_p - log_q), log_q.exp().sub_(p)


def acceptance(log_q: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    """The probability that a sampled draft is accepted, sum(min(p, q)), and its gradient."""
    q = log_q.exp()
    below = q * (log_q < log_p)
    return torch.minimum(q, log_p.exp()).sum(-1), below.addcmul_(q, below.sum(-1, keepdim=True), value=-1)


def lk(log_q: Tensor, labels: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    alpha, gradient = acceptance(log_q, log_p)
    alpha = alpha + 1e-6
    return -alpha.log(), gradient.div_(-alpha[:, None])


def lk_hybrid(log_q: Tensor, labels: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    alpha, alpha_gradient = acceptance(log_q, log_p)
    divergence, gradient = kl(log_q, labels, log_p.log_softmax(-1))
    share = torch.exp(-3 * alpha)
    gradient.mul_(share[:, None]).addcmul_(alpha_gradient, share[:, None] - 1)
    return share * divergence + (1 - share) * (1 - alpha), gradient


LOSSES: dict[str, Loss] = {"ce": cross_entropy, "kl": kl, "lk": lk, "lk_hybrid": lk_hybrid}
# These measure acceptance, so their teacher keeps the mass that lies outside the draft vocabulary.
WHOLE_TEACHER = {"lk", "lk_hybrid"}


class ChunkedHead(torch.autograd.Function):
    """The head, the loss and their gradients together, so that only one chunk's logits ever exist.

    Returns the weighted sum of the losses, and fills in the `scores`.
    """

    @staticmethod
    def forward(
        context: Any, outputs: Tensor, head: Tensor, loss: Loss, chunks: Iterable[Targets], scores: Scores
    ) -> Tensor:
        device = outputs.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else outputs.dtype
        states, weight = outputs.to(dtype), head.to(dtype)
        learning = context.needs_input_grad[0]
        output_gradient = torch.zeros_like(outputs, dtype=torch.float32)
        head_gradient = torch.zeros_like(head, dtype=torch.float32) if context.needs_input_grad[1] else None
        span = slice(0, 0)
        for targets in chunks:
            span = slice(span.stop, span.stop + len(targets.labels))
            logits = states[span] @ weight.T
            for block in _blocks(logits):
                at, labels = slice(span.start + block.start, span.start + block.stop), targets.labels[block]
                log_q = logits[block] if targets.offsets is None else logits[block] + targets.offsets
                log_q = log_q.log_softmax(-1, dtype=torch.float32)
                log_p = (
                    None if targets.teachers is None else targets.teachers.index_select(0, targets.teacher_of[block])
                )
                scores.note(at, logits[block], log_q, labels, log_p)
                scores.losses[at], logits[block] = loss(log_q, labels, log_p)
            scores.weights[span] = weights = targets.weigh(scores.chances[span])
            if learning:  # `logits` now holds their gradient
                # The weights are small; applying them after the product keeps float16 from underflowing.
                output_gradient[span] = (logits @ weight) * weights[:, None]
                if head_gradient is not None:
                    _accumulate(head_gradient, logits, states[span], weights)
            del logits
        context.gradients = output_gradient, head_gradient
        return (scores.losses * scores.weights).sum()

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient.mul_(scale) for gradient in context.gradients), None, None, None


def _blocks(matrix: Tensor) -> Iterator[slice]:
    """A matmul wants many rows, and elementwise work wants its numbers to stay in a CPU's cache."""
    rows = max(backend_of(matrix.device).elementwise_block // matrix.shape[1], 1)
    return (slice(start, min(start + rows, len(matrix))) for start in range(0, len(matrix), rows))


def _accumulate(total: Tensor, gradient: Tensor, states: Tensor, weights: Tensor) -> None:
    if gradient.dtype == total.dtype:
        total.addmm_(gradient.T, states * weights[:, None])
    else:
        largest = weights.max().clamp(min=1e-30)
        scaled = (states * (weights / largest)[:, None]).to(states.dtype)
        product = gradient.T @ scaled
        for block in _blocks(total):
            total[block].addcmul_(product[block], largest)
