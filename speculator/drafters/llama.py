"""A small Llama that reads tokens alone: the classic draft model."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fms_fsdp.arithmetic import round_up
from fms_fsdp.backends.devices import upload
from fms_fsdp.base.trace import Trace
from speculator.drafters.draft_cache import DraftCache
from speculator.drafters.interface import Anchors, Drafter, State
from speculator.drafters.layers.attention import Visibility, attend
from speculator.drafters.layers.copying import FITTED_TOKENS, can_copy, copy_what_followed, fetch_previous
from speculator.drafters.layers.embeddings import TokenMatrix
from speculator.drafters.layers.shapes import TransformerShape, most_ranks
from speculator.drafters.layers.transformer import Layer, RMSNorm, Rotary, initialize_linears
from speculator.drafters.layers.whitening import whitening
from speculator.settings.drafter import DrafterSettings


@dataclass(frozen=True, kw_only=True)
class LlamaShape(TransformerShape):
    table_width: int | None = None  # the base model's width, where our embedding and LM head project its own

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"speculator_tables": "base" if self.table_width else "random"}


class Llama(Drafter):
    Shape = LlamaShape
    learning_rate = 3e-3
    export_names: ClassVar = {name: f"model.{name}" for name in ("embed_tokens", "layers", "norm")}
    same_at_every_depth = True
    aux_layers = ()

    def __init__(self, shape: LlamaShape) -> None:
        super().__init__(shape)
        self.embed_tokens = TokenMatrix(shape.vocab_size, shape.width, shape.table_width)
        self.layers: Any = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.width, shape.eps)
        self.lm_head = TokenMatrix(shape.draft_vocab_size, shape.width, shape.table_width)
        self.rotary = Rotary(shape)

    @classmethod
    def shape_for(cls, config: Any, settings: DrafterSettings) -> LlamaShape:
        # Whole heads on every rank, and whole blocks of llama.cpp's 32 weights.
        quarter = round_up(max(384, config.hidden_size // 512 * 128), math.lcm(32, most_ranks(config)))
        width = settings.speculator_width or min(config.hidden_size, quarter)
        table_width = config.hidden_size if settings.speculator_tables == "base" else None
        return LlamaShape.new(config, settings, width, layers=settings.layers, table_width=table_width)

    @torch.no_grad()
    def initialize(self, embedding: Tensor, head: Tensor) -> Self:
        initialize_linears(self)
        self.embed_tokens.initialize(embedding, 1.0)
        # Where the base model ties its embedding and LM head, every token would otherwise start by predicting itself.
        self.embed_tokens.weight[:, ::2].neg_()
        self.lm_head.initialize(head, 2 * self.shape.width**-0.5)
        if self.shape.layers > 1 and can_copy(self.shape):
            self._start_copying()
        return self

    def _start_copying(self) -> None:
        """The state's first columns are kept for the previous token's mark, and the next holds a constant."""
        width, marks, device = self.shape.width, self.shape.head_width, self.vocabulary.device
        self.embed_tokens.lead_with(F.pad(torch.full((1,), (width / 10) ** 0.5, device=device), (marks, 0)))
        tokens = self.layers[0].input_layernorm(self.embed_tokens.embed(self.vocabulary[:FITTED_TOKENS]))
        constant = torch.eye(width, device=device)[marks] / tokens[:, marks].mean()
        code = F.pad(whitening(tokens[:, marks + 1 :]), (marks + 1, 0))
        fetch_previous(self.layers[0].self_attn, constant, self.rotary.frequencies[marks // 2 :], code[-marks:])
        head = self.lm_head.multiplied_out()[:FITTED_TOKENS]
        previous = torch.eye(marks, width, device=device)
        copy_what_followed(self.layers[1].self_attn, tokens, head, code, 1.5 * code[-marks:], previous)

    @torch.no_grad()
    def cut_to(self, layers: int, tokens: Tensor) -> Self:
        """Its modules, without the layers that turn the state least on this text (ShortGPT, arXiv 2403.03853)."""
        positions = torch.arange(len(tokens), device=tokens.device)[None]
        hidden, visible, turns = self.embed_tokens.embed(tokens[None]), positions[..., None] >= positions, []
        for layer in self.layers:
            before, hidden = hidden, self._through([layer], None, hidden, positions, visible)
            turns.append(-F.cosine_similarity(before, hidden, dim=-1).mean())
        with torch.device("meta"):
            cut = type(self)(replace(self.shape, layers=layers))
        cut.vocabulary, cut.rotary = self.vocabulary, self.rotary
        cut.embed_tokens, cut.norm, cut.lm_head = self.embed_tokens, self.norm, self.lm_head
        cut.layers = nn.ModuleList(self.layers[k] for k in sorted(torch.stack(turns).topk(layers).indices.tolist()))
        return cut

    def heads(self) -> list[Tensor]:
        return [self.lm_head.head()]

    def unroll(self, trace: Trace, anchors: Anchors) -> Tensor:
        tokens, (*lower, top) = upload(trace.tokens, anchors.positions.device), self.layers
        every = Visibility.of_every_slot(trace, tokens.device)
        hidden = self._through(lower, None, self.embed_tokens.embed(tokens), every.positions, every)
        # In the last layer a prompt gives only its keys. Depth `d` is fed the token at `t+1+d`.
        inputs, outputs = top.input_layernorm(hidden), []
        shared = top.self_attn.keys_values(inputs, self.rotary(every.positions))
        for depth in range(anchors.tokens.shape[-1]):
            fed = Anchors((anchors.positions + 1 + depth).clamp(max=tokens.shape[1] - 1), anchors.tokens)
            query = top.self_attn.query(fed.pick(inputs), self.rotary(fed.pick(every.positions)))
            attended = attend(query[:, :, None], shared, None, Visibility(trace, fed.positions, trace.mask))
            outputs.append(top.finish(fed.pick(hidden), attended.squeeze(2)))
        return self._output(torch.stack(outputs, dim=2))

    def begin(self, cache: DraftCache, tokens: Tensor, features: Tensor) -> State:
        hidden, visible = self.embed_tokens.embed(tokens[None]), cache.up_to(cache.positions)
        hidden = self._through(self.layers, cache, hidden, cache.positions, visible)
        own = cache.read(0).new_empty(1, self.shape.layers, 0, self.shape.key_heads, 2 * self.shape.head_width)
        return {"own": own, "output": self._output(hidden[:, -1])}

    def advance(self, cache: DraftCache, state: State, tokens: Tensor, depth: int) -> State:
        rotation, visible = self.rotary(cache.positions[0, -1] + depth), cache.up_to(cache.positions[:, -1:])
        hidden, own = self.embed_tokens.embed(tokens)[None, :, None], []
        for index, layer in enumerate(self.layers):
            inputs = layer.input_layernorm(hidden)
            own.append(torch.cat([state["own"][None, :, index], layer.self_attn.keys_values(inputs, rotation)], dim=2))
            attended = attend(layer.self_attn.query(inputs, rotation), cache.read(index), own[-1], visible)
            hidden = layer.finish(hidden, attended)
        return {"own": torch.stack(own, dim=2)[0], "output": self._output(hidden[0, :, 0])}

    def exported_weights(self) -> dict[str, Tensor]:
        weights = {name: tensor for name, tensor in super().exported_weights().items() if name.endswith(".weight")}
        matrices = {"embed_tokens.weight": self.embed_tokens, "lm_head.weight": self.lm_head}
        return weights | {self.export_name(name): matrix.multiplied_out() for name, matrix in matrices.items()}

    def _through(
        self, layers: Any, cache: DraftCache | None, hidden: Tensor, positions: Tensor, visible: Any
    ) -> Tensor:
        """A causal forward pass over [rows, new] tokens, after those that `cache` holds."""
        rotation = self.rotary(positions)
        for index, layer in enumerate(layers):
            inputs = layer.input_layernorm(hidden)
            shared = layer.self_attn.keys_values(inputs, rotation)
            shared = cache.write(index, positions, shared) if cache else shared
            attended = attend(layer.self_attn.query(inputs, rotation)[:, :, None], shared, None, visible)
            hidden = layer.finish(hidden, attended.squeeze(2))
        return hidden

    def _output(self, hidden: Tensor) -> Tensor:
        return self.lm_head.output(self.norm(hidden))
