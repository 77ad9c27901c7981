"""Losses on a chunk of logits, each with its gradient in closed form, and the head that applies them by chunks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Targets:
    """What a chunk of drafts should have been, in the draft vocabulary."""

    labels: Tensor  # [pairs]: the text's token
    weights: Tensor  # [pairs]
    teacher: Tensor | None  # [pairs, vocabulary]: log-probabilities


# From the drafter's log-probabilities: each pair's loss, and its gradient with respect to the logits.
Loss = Callable[[Tensor, Tensor, Any], tuple[Tensor, Tensor]]


def cross_entropy(log_q: Tensor, labels: Tensor, log_p: None) -> tuple[Tensor, Tensor]:
    at = torch.arange(len(labels), device=labels.device), labels
    gradient = log_q.exp()
    gradient[at] -= 1
    return -log_q[at], gradient


def kl(log_q: Tensor, labels: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    p = log_p.exp()
    return torch.linalg.vecdot(p, log_p - log_q), log_q.exp().sub_(p)


def acceptance(log_q: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    """The chance that a sampled draft is accepted, sum(min(p, q)), and its gradient."""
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

    Returns the weighted sum of the losses, and for each pair its loss, its best draft and, if asked, its acceptance.
    """

    @staticmethod
    def forward(
        context: Any, outputs: Tensor, head: Tensor, loss: Loss, chunks: Iterable[Targets], with_acceptance: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        device = outputs.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else outputs.dtype
        states, weight = outputs.to(dtype), head.to(dtype)
        learning = context.needs_input_grad[0]
        output_gradient = torch.zeros_like(outputs, dtype=torch.float32)
        head_gradient = torch.zeros_like(head, dtype=torch.float32) if context.needs_input_grad[1] else None
        values, accepted, weights = torch.zeros(3, len(outputs), device=outputs.device)
        best = torch.zeros(len(outputs), dtype=torch.long, device=outputs.device)
        span = slice(0, 0)
        for targets in chunks:
            span = slice(span.stop, span.stop + len(targets.labels))
            log_q = (states[span] @ weight.T).log_softmax(-1, dtype=torch.float32)
            values[span], gradient = loss(log_q, targets.labels, targets.teacher)
            best[span], weights[span] = log_q.max(-1).indices, targets.weights
            if with_acceptance and targets.teacher is not None:
                accepted[span] = torch.minimum(log_q, targets.teacher).exp_().sum(-1)
            if learning:
                # The weights are small; applying them after the product keeps float16 from underflowing.
                gradient = gradient.to(dtype)
                output_gradient[span] = (gradient @ weight) * targets.weights[:, None]
                if head_gradient is not None:
                    _accumulate(head_gradient, gradient, states[span], targets.weights)
        context.gradients = output_gradient, head_gradient
        context.mark_non_differentiable(values, best, accepted)
        return (values * weights).sum(), values, best, accepted

    @staticmethod
    def backward(context: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient.mul_(scale) for gradient in context.gradients), None, None, None


def _accumulate(total: Tensor, gradient: Tensor, states: Tensor, weights: Tensor) -> None:
    if gradient.dtype == total.dtype:
        total.addmm_(gradient.T, states * weights[:, None])
    else:
        largest = weights.max().clamp(min=1e-30)
        total.addcmul_(gradient.T @ (states * (weights / largest)[:, None]).to(states.dtype), largest)
