"""The MLP speculator (Wertheimer et al., arXiv 2404.19124)."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fms_fsdp.base.trace import FINAL, Trace
from speculator.drafters.draft_cache import DraftCache
from speculator.drafters.interface import Anchors, Drafter, FamilyShape, State
from speculator.drafters.layers.embeddings import LMHead, centred
from speculator.drafters.layers.whitening import CHUNK_ROWS, WhitenedLinear, whitening
from speculator.settings.drafter import DrafterSettings

EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class MLPShape(FamilyShape):
    base_width: int
    tie_weights: bool = True
    scale_input: bool = True
    # The width of the base model's embedding and LM head, of which ours are learned projections. None: ours are whole.
    table_width: int | None = None

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "speculator_width": self.width,
            "speculator_tie_weights": self.tie_weights,
            "speculator_scale_input": self.scale_input,
            "speculator_tables": "base" if self.table_width else "random",
        }


class Norm(nn.Module):
    """RMS normalisation with a weight and a bias."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, state: Tensor) -> Tensor:
        return F.rms_norm(state.float(), state.shape[-1:], eps=EPS).to(self.weight.dtype) * self.weight + self.bias


def at(modules: nn.ModuleList, depth: int) -> Any:
    """The module for this depth; with tied weights the last one serves all further depths."""
    return modules[min(depth, len(modules) - 1)]


class MLP(Drafter):
    Shape = MLPShape
    learning_rate = 2.5e-3
    aux_layers = (FINAL,)

    base_embedding: Tensor
    base_head: Tensor

    def __init__(self, shape: MLPShape) -> None:
        super().__init__(shape)
        copies = 1 if shape.tie_weights else shape.depth
        inputs = [shape.base_width] + [shape.width] * (shape.depth - 1)
        self.proj = nn.ModuleList(nn.Linear(n, shape.width, bias=False) for n in inputs[: max(copies, 2)])
        self.ln = nn.ModuleList(Norm(shape.width) for _ in range(copies))
        if shape.table_width is None:
            self.emb = nn.ModuleList(nn.Embedding(shape.vocab_size, shape.width) for _ in range(copies))
        else:
            self.emb = nn.ModuleList(nn.Linear(shape.table_width, shape.width, bias=False) for _ in range(copies))
            self.proj[0] = WhitenedLinear(shape.base_width, shape.width)
            self.register_buffer("base_embedding", torch.empty(shape.vocab_size, shape.table_width))
            self.register_buffer("base_head", torch.empty(shape.draft_vocab_size, shape.table_width))
        kind, outputs = (nn.Linear, shape.table_width) if shape.table_width else (LMHead, shape.draft_vocab_size)
        self.head = nn.ModuleList(kind(shape.width, outputs, bias=False) for _ in range(copies))
        state_weight = 0.5 ** (0.5 / shape.depth)
        self.token_weight = math.sqrt((1 - state_weight**2) * shape.width / 2) / state_weight

    @classmethod
    def shape_for(cls, config: Any, settings: DrafterSettings) -> MLPShape:
        return MLPShape(
            **settings.common(config),
            base_width=config.hidden_size,
            width=settings.speculator_width or min(max(1024, config.hidden_size), 4096),
            tie_weights=settings.speculator_tie_weights,
            scale_input=settings.speculator_scale_input,
            table_width=config.hidden_size if settings.speculator_tables == "base" else None,
        )

    @torch.no_grad()
    def initialize(self, embedding: Tensor, head: Tensor) -> Self:
        for module in (*self.proj, *self.emb, *self.head):
            nn.init.normal_(module.get_parameter("weight"), std=self.shape.width**-0.5)
        if self.shape.table_width is not None:
            self.base_embedding = self._whitened(embedding)
            self.base_head = centred(head, 2 * self.shape.table_width**-0.5)
        return self

    def _whitened(self, embedding: Tensor) -> Tensor:
        """Centred and whitened over the draft vocabulary, whose tokens are the ones that it mostly reads."""
        common = embedding[self.vocabulary].float()
        mean = common.mean(dim=0)
        matrix = whitening(common.sub_(mean))
        chunks = ((rows.float() - mean) @ matrix / self.token_weight for rows in embedding.split(CHUNK_ROWS))
        return torch.cat([chunk.to(embedding.dtype) for chunk in chunks])

    def prime(self, trace: Trace) -> None:
        if isinstance(self.proj[0], WhitenedLinear):
            inputs = self._start(self.features(trace.states).flatten(0, 1))["hidden"]
            self.proj[0].whitening = whitening(inputs)

    def heads(self) -> list[Tensor]:
        if self.shape.table_width is not None:
            return [self.base_head]
        return [at(self.head, depth).weight for depth in range(len(self.head))]

    def unroll(self, trace: Trace, anchors: Anchors) -> Tensor:
        state = self._start(self.features({FINAL: anchors.pick(trace.states[FINAL])}))
        outputs = []
        for depth, tokens in enumerate(anchors.tokens.unbind(-1)):
            state = self.step(state, tokens, depth)
            outputs.append(state["output"])
        return torch.stack(outputs, dim=2)

    def begin(self, cache: DraftCache, tokens: Tensor, features: Tensor) -> State:
        return self.step(self._start(features[-1:]), tokens[-1:], 0)

    def advance(self, cache: DraftCache, state: State, tokens: Tensor, depth: int) -> State:
        return self.step(state, tokens, depth)

    def step(self, state: State, tokens: Tensor, depth: int) -> State:
        factored = self.shape.table_width is not None
        hidden = state["hidden"]
        token = at(self.emb, depth)(self.base_embedding[tokens].to(hidden.dtype) if factored else tokens)
        hidden = F.gelu(at(self.ln, depth)(at(self.proj, depth)(hidden) + token * self.token_weight))
        return {"hidden": hidden, "output": at(self.head, depth)(hidden) if factored else hidden}

    def greedy_chains(self, features: Tensor, tokens: Tensor, steps: int) -> Tensor:
        """[texts, steps], from each text's last hidden state and the token after it."""
        state, drafts = self._start(features), []
        for depth in range(steps):
            state = self.step(state, tokens, depth)
            tokens = self.vocabulary[self.logits(state["output"], depth).argmax(-1)]
            drafts.append(tokens)
        return torch.stack(drafts, dim=1)

    @torch.no_grad()
    def exported_weights(self) -> dict[str, Tensor]:
        weights = {name: tensor for name, tensor in self.state_dict().items() if name.startswith("ln.")}
        weights |= {f"proj.{index}.weight": at(self.proj, index).weight for index in range(len(self.proj))}
        if isinstance(self.proj[0], WhitenedLinear):
            weights["proj.0.weight"] = self.proj[0].multiplied_out()
        for index in range(len(self.head)):
            embedding, head = at(self.emb, index).weight, at(self.head, index).weight
            if self.shape.table_width is not None:
                embedding, head = self.base_embedding.float() @ embedding.T, self.base_head.float() @ head
            weights[f"emb.{index}.weight"], weights[f"head.{index}.weight"] = embedding, head
        return weights

    def _start(self, features: Tensor) -> State:
        if self.shape.scale_input:
            features = F.rms_norm(features.float(), features.shape[-1:], eps=EPS).to(features.dtype) / math.sqrt(2)
        return {"hidden": features}
