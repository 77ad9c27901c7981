"""DFlash2: DFlash with a short convolution along the block around each sublayer, and a selector that chooses among a
slot's best tokens by the token before."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fms_fsdp.backends.devices import upload
from fms_fsdp.base.trace import FINAL, Trace
from speculator.drafters.dflash import DFlash, DFlashShape, Sublayer
from speculator.drafters.layers.bigrams import GAIN, Codebook, usual_rank
from speculator.drafters.layers.whitening import CHUNK_ROWS
from speculator.settings.drafter import DrafterSettings

KERNEL_SIZE, GROUP_SIZE, TOP_K = 2, 16, 16
PREDECESSORS = "candidate_selector.predecessor_codebook"


@dataclass(frozen=True, kw_only=True)
class DFlash2Shape(DFlashShape):
    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int
    logit_cap: float | None = None  # where a published one has its base model's

    def settings(self) -> dict[str, Any]:
        settings = super().settings() | {"previous_token_rank": self.selector_rank}
        del settings["confidence_head"]
        return settings


class Convolution(nn.Module):
    """Of a sublayer's input and of its output. Each slot adds to both kernels, alike for a group of columns."""

    def __init__(self, shape: DFlash2Shape) -> None:
        super().__init__()
        self.groups = shape.width // shape.conv_group_size
        self.base_kernel = nn.Parameter(torch.zeros(2, shape.conv_kernel_size, shape.width))
        self.kernel_projection = nn.Linear(shape.width, 2 * shape.conv_kernel_size * self.groups, bias=False)

    def around(self, sublayer: Sublayer, inputs: Tensor) -> Tensor:
        """On [..., slots, width]."""
        added = self.kernel_projection(inputs).unflatten(-1, (2, -1, self.groups, 1))
        return self._convolved(sublayer(self._convolved(inputs, added, 0)), added, 1)

    def _convolved(self, values: Tensor, added: Tensor, side: int) -> Tensor:
        total = torch.zeros_like(values)
        for back, base in enumerate(self.base_kernel[side, : values.shape[-2]]):
            kernel = (base.view(self.groups, -1) + added[..., side, back, :, :]).flatten(-2)
            total = torch.addcmul(total, kernel, F.pad(values, (0, 0, back, -back)))
        return total


class DFlash2(DFlash):
    Shape: ClassVar[Any] = DFlash2Shape
    reduces_vocabulary = False  # engines look its codebooks up by the base model's tokens

    def __init__(self, shape: DFlash2Shape) -> None:
        super().__init__(shape)
        self.candidates, rank = shape.selector_top_k, shape.selector_rank
        for layer in self.layers:
            layer.attention_conv, layer.mlp_conv = Convolution(shape), Convolution(shape)
        self.candidate_selector: Any = nn.Module()
        self.candidate_selector.predecessor_codebook = Codebook(shape.vocab_size, rank, GAIN if shape.rescaled else 1)
        self.candidate_selector.successor_codebook = Codebook(shape.vocab_size, rank)
        self.candidate_selector.hidden_projection = nn.Linear(shape.width, rank, bias=False)

    @classmethod
    def shape_for(cls, config: Any, settings: DrafterSettings, **own: Any) -> Any:
        width = config.hidden_size
        return super().shape_for(
            config,
            replace(settings, previous_token_rank=0, confidence_head=False, draft_vocab_size=0),
            conv_kernel_size=KERNEL_SIZE,
            conv_group_size=math.gcd(GROUP_SIZE, width),
            selector_rank=settings.previous_token_rank or usual_rank(width),
            # llama.cpp returns a slot's tokens and the scores of their pairs in the place of its state.
            selector_top_k=max(k for k in range(1, TOP_K + 1) if k * (k + 1) <= width),
            **own,
        )

    @torch.no_grad()
    def initialize(self, embedding: Tensor, head: Tensor) -> Self:
        """As a DFlash with a Markov head: the convolutions pass their input on, and the selector's gates are open."""
        super().initialize(embedding, head)
        for module in self.modules():
            if isinstance(module, Convolution):
                module.base_kernel[:, 0] = 1
                module.kernel_projection.weight.zero_()
            if isinstance(module, Codebook):
                nn.init.normal_(module.weight, std=0.02)
        slot = self.norm(self.embedding[self.shape.mask_token])
        self.candidate_selector.hidden_projection.weight.mul_(0.1).add_(slot / slot.square().sum().clamp(min=1e-12))
        return self

    @torch.no_grad()
    def prime(self, trace: Trace) -> None:
        super().prime(trace)
        selector, text = self.candidate_selector, upload(trace.tokens.flatten(), self.embedding.device)
        to_state = selector.predecessor_codebook.fit(self.embedding, self.head, text, trace.states[FINAL].flatten(0, 1))
        for rows, own in zip(self.head.split(CHUNK_ROWS), selector.successor_codebook.weight.split(CHUNK_ROWS)):
            own.copy_(rows.float() @ to_state)

    def rescores(self, output: Tensor, tokens: Tensor, logits: Tensor) -> Tensor:
        if cap := self.shape.logit_cap:
            logits = cap * torch.tanh(logits / cap)
        successors = self.candidate_selector.successor_codebook(tokens)
        return logits + (successors * output[..., None, self.shape.width :]).sum(-1, dtype=torch.float32)

    @classmethod
    def export_name(cls, name: str) -> str:
        return super().export_name(name.replace("codebook.weight", "codebook"))

    def exported_weights(self) -> dict[str, Tensor]:
        predecessors = self.candidate_selector.predecessor_codebook.multiplied_out()
        return super().exported_weights() | {PREDECESSORS: predecessors}

    def _sublayers(self, layer: Any, attention: Sublayer) -> tuple[Sublayer, Sublayer]:
        return partial(layer.attention_conv.around, attention), partial(layer.mlp_conv.around, layer.mlp)

    def _output(self, slots: Tensor, previous: Tensor) -> Tensor:
        selector = self.candidate_selector
        return torch.cat([slots, selector.predecessor_codebook(previous) * selector.hidden_projection(slots)], dim=-1)
