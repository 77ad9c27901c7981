"""What a family of drafters must give. The training loop and the decoder know nothing more.

A draft starts at an anchor position `t`, from the base model's features at `t` and token `t+1`. Depth `d` is fed token
`t+1+d` and predicts the next. Drafters return states; the objective alone aligns them with targets.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fms_fsdp.backends.plain import Linear
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.trace import Trace
from speculator.drafters.draft_cache import DraftCache

# Where a batch of draft paths stands. Every tensor has one row for each path, so that the tree can pick and repeat
# paths without knowing the family. `state["output"]` is what the head reads.
State = dict[str, Tensor]
TUNED_WIDTH = 576
# The learning rate of one trained layer, as a share of the size of its weights.
TUNING_STEP = 0.007
SAMPLES_PER_DIMENSION = 8


@dataclass(frozen=True, kw_only=True)
class FamilyShape:
    """All that it takes to build a drafter, as JSON values."""

    depth: int
    vocab_size: int
    draft_vocab_size: int
    width: int

    def settings(self) -> dict[str, Any]:
        """The flags that give this shape. Any other drafter flag gets a warning."""
        return {"n_speculator_heads": self.depth, "draft_vocab_size": self.draft_vocab_size}


@dataclass(frozen=True)
class Anchors:
    """The positions of a trace to draft from, on the device. Rows with fewer are padded."""

    positions: Tensor  # [rows, anchors]
    tokens: Tensor  # [rows, anchors, depth]: the token fed at each depth
    counts: tuple[int, ...] = ()  # at each depth, only so many of a row's first anchors need an output. Unset: all

    def count(self, depth: int) -> int:
        return self.counts[depth] if self.counts else self.positions.shape[1]

    def groups(self) -> Iterator[tuple[slice, int]]:
        """Those that need as many depths, in order, each with that number."""
        start = 0
        for depths in range(self.tokens.shape[-1], 0, -1):
            if (stop := self.count(depths - 1)) > start:
                yield slice(start, stop), depths
                start = stop

    def pick(self, values: Tensor) -> Tensor:
        """[rows, length, ...] -> [rows, anchors, ...]"""
        return values[torch.arange(len(values), device=values.device)[:, None], self.positions]

    def put_back(self, values: Tensor, length: int) -> Tensor:
        """The reverse, with zeros elsewhere."""
        at = torch.arange(len(values), device=values.device)[:, None], self.positions
        return values.new_zeros(len(values), length, *values.shape[2:]).index_put(at, values)


class Drafter(nn.Module, ABC):
    """Built from a `Shape`. Whatever it borrows from the base model is a buffer, so a saved drafter stands alone."""

    Shape: ClassVar[Any] = FamilyShape
    learning_rate: ClassVar[float]  # at TUNED_WIDTH
    rate_exponent: ClassVar[float] = 0.0  # how it falls with the width
    # Multiples of that rate, by a part of the weights' names.
    rate_factors: ClassVar[dict[str, float]] = {}
    # The first part of each name in the state dict that engines spell otherwise.
    export_names: ClassVar[dict[str, str]] = {}
    # False where engines give it the base model's whole head.
    reduces_vocabulary: ClassVar[bool] = True
    # True where depth `d` of one anchor is depth 0 of a later one, so that training depth 0 trains them all.
    same_at_every_depth: ClassVar[bool] = False
    # True where training lets it see a row's earlier documents, so that short ones teach it to serve in a long context.
    # Never with the user's chats, which have the context that it will be served with.
    trains_across_documents: ClassVar[bool] = False

    vocabulary: Tensor  # the base id of each draft id, ascending
    aux_layers: tuple[int, ...]  # the base model's layers that it reads, in the order of its features
    needs_acceptance = False  # whether it has an `extra_loss`
    candidates = 0  # if it drafts among only so many of the head's best tokens, which it `rescores`
    idle_parameters = 0  # how many a token does not pass through: those of the experts that it is not routed to

    def __init__(self, shape: Any) -> None:
        super().__init__()
        self.shape = shape
        self.register_buffer("vocabulary", torch.arange(shape.draft_vocab_size))

    @classmethod
    @abstractmethod
    def shape_for(cls, config: Any, settings: Any) -> Any:
        """The shape for a base model with this transformers config. Raises UserError if none can work."""

    @classmethod
    def check_model(cls, model: str, config: Any) -> None:
        """Refuse, before any work, a model whose checkpoint lacks what this family starts from."""

    @classmethod
    def pretrained(cls, base: BaseDescription, shape: Any) -> Self | None:
        """The drafter that the base model ships with, for a family that starts from one."""
        return None

    @abstractmethod
    def initialize(self, embedding: Tensor, head: Tensor) -> Self:
        """Set the starting weights, given the base model's embedding and the rows of its head for `vocabulary`.

        The drafter and both tensors are on one device, and only the first rank does this.
        """

    def peak_rate(self) -> float:
        """The learning rate for a drafter of this width."""
        return self.learning_rate * min(TUNED_WIDTH / self.shape.width, 1) ** self.rate_exponent

    @property
    def trained_depths(self) -> int:
        return 1 if self.same_at_every_depth else self.shape.depth

    def anchor_shares(self, depths: int) -> list[float]:
        """The share of a row's anchors to train at each depth. None is more than the one before."""
        return [1.0] * depths

    def tuning_rate(self) -> float:
        """The learning rate for weights that are trained already. Those of published models differ tenfold in size."""
        sizes = torch.stack(
            [weight.detach().std() for weight in self.parameters() if weight.ndim == 2 and len(weight) > 1]
        )
        # All layers move the output the same way, so their steps add up.
        return min(self.peak_rate(), TUNING_STEP * float(sizes.median()) / getattr(self.shape, "layers", 1))

    def sample_size(self, base_width: int) -> int:
        """The tokens that `prime` wants."""
        return SAMPLES_PER_DIMENSION * base_width

    def prime(self, trace: Trace) -> None:
        """After `initialize`, fit the starting weights to a sample of the data."""

    @abstractmethod
    def heads(self) -> list[Tensor]:
        """The matrix of each depth, or a single one that all depths share. It has a row for each draft token, and
        reads an output's first columns."""

    @abstractmethod
    def unroll(self, trace: Trace, anchors: Anchors) -> Tensor:
        """Training: the outputs [rows, anchors, depth, output width] that `begin` and `advance` would give."""

    @abstractmethod
    def begin(self, cache: DraftCache, tokens: Tensor, features: Tensor) -> State:
        """Decoding: observe newly accepted text, and give the one path at depth 0 of its last anchor.

        `tokens` [new + 1] end the text, at `cache.positions`, and `features` [new, width] belong to all but the last.
        Some may have been observed before. The host must not need any tensor's values, so that a GPU can capture it.
        """

    @abstractmethod
    def advance(self, cache: DraftCache, state: State, tokens: Tensor, depth: int) -> State:
        """Decoding: feed each path one drafted token, which takes it to `depth`. Leaves `cache` as it is."""

    def extra_loss(self, outputs: Tensor, acceptance: Tensor) -> Tensor:
        """A loss of its own, summed over `outputs` [drafts, output width], given the probability [drafts] that each
        draft is accepted."""
        return acceptance.new_zeros(())

    def rescores(self, output: Tensor, tokens: Tensor, logits: Tensor) -> Tensor:
        """Its scores [drafts, candidates] for these draft tokens, to which the head gave these logits."""
        return logits

    def logits(self, output: Tensor, depth: int, heads: Sequence[Linear] = ()) -> Tensor:
        """`heads` stand in for its own, on other kernels."""
        heads = heads or [partial(F.linear, weight=head.to(output.dtype)) for head in self.heads()]
        logits = heads[min(depth, len(heads) - 1)](output[..., : self.shape.width] if self.candidates else output)
        if not self.candidates:
            return logits.float()
        best, tokens = logits.float().topk(self.candidates)
        return best.new_full(logits.shape, -torch.inf).scatter(-1, tokens, self.rescores(output, tokens, best))

    def features(self, states: dict[int, Tensor]) -> Tensor:
        """Its input, from the base model's states by layer. Of width 0 for a drafter that reads tokens alone."""
        read = [states[layer] for layer in self.aux_layers] or [next(iter(states.values()))[..., :0]]
        return torch.cat([state.to(next(self.parameters()).dtype) for state in read], dim=-1)

    @classmethod
    def export_name(cls, name: str) -> str:
        first, dot, rest = name.partition(".")
        return cls.export_names.get(first, first) + dot + rest

    def exported_weights(self) -> dict[str, Tensor]:
        """Its weights as engines hold them. Each format writes the draft vocabulary in its own way."""
        return {self.export_name(name): tensor for name, tensor in self.state_dict().items() if name != "vocabulary"}
