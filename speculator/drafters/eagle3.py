"""EAGLE-3 (Li et al., arXiv 2503.01840): one transformer layer that runs on its own outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fms_fsdp.backends.devices import upload
from fms_fsdp.base.trace import Trace
from fms_fsdp.errors import UserError
from speculator.drafters.draft_cache import DraftCache
from speculator.drafters.interface import Anchors, Drafter, State
from speculator.drafters.layers.attention import Visibility, attend
from speculator.drafters.layers.copying import FITTED_TOKENS, can_copy, copy_what_followed, regression
from speculator.drafters.layers.embeddings import TokenMatrix
from speculator.drafters.layers.shapes import TransformerShape, clamped_layers
from speculator.drafters.layers.transformer import Layer, RMSNorm, Rotary, initialize_linears
from speculator.drafters.layers.whitening import CHUNK_ROWS, whitening
from speculator.settings.drafter import DrafterSettings

# An induction head needs room to match two tokens. Every engine's attention kernels take this width.
HEAD_WIDTH = 128
FEW_HEADS = 8
# So large that RoPE hardly turns three quarters of a head, which then match tokens at any distance.
ROPE_THETA = 1e12
# For the last token and the one before: the share of a head that holds its mark, and the score of a match.
MARK_SHARES, MATCH_SCORES = (1 / 2, 5 / 16), (16, 8)


@dataclass(frozen=True, kw_only=True)
class Eagle3Shape(TransformerShape):
    taps: tuple[int, ...]  # the auxiliary layers
    table_width: int | None = None  # the width of the base model's head, where ours is a projection of it
    # Where the norms stand, by the engines' names.
    fc_norm: bool = False  # each auxiliary layer, before `fc`
    norm_before_fc: bool = False  # the auxiliary layers together
    norm_before_residual: bool = False
    norm_output: bool = False  # the next step reads the state after the final norm

    def settings(self) -> dict[str, Any]:
        own = {"fc_norm": self.fc_norm, "sliding_window": self.sliding_window}
        return super().settings() | {"speculator_tables": "base" if self.table_width else "random", **own}


def eagle3_layers(layers: int) -> tuple[int, ...]:
    """The paper's, which engines take where a drafter names none."""
    return clamped_layers(layers, (2, layers // 2, layers - 3))


def _evening(layers: Sequence[Tensor]) -> Tensor:
    """The weights with which one norm over all these layers' states gives each a typical size of 1."""
    squares = torch.stack([torch.linalg.vector_norm(states, dim=-1) for states in layers]).float().square() + 1e-12
    return (squares.mean(0) / squares).sqrt().median(1).values.repeat_interleave(layers[0].shape[1])


class Eagle3(Drafter):
    Shape = Eagle3Shape
    learning_rate, rate_exponent = 1e-3, 0.7
    trains_across_documents = True
    export_names: ClassVar = {"embedding": "embed_tokens.weight", "midlayer": "layers.0"}

    embedding: Tensor  # the base model's, unchanged: SGLang puts that in place of whatever an export holds

    def __init__(self, shape: Eagle3Shape) -> None:
        super().__init__(shape)
        self.aux_layers = shape.taps
        features = len(shape.taps) * shape.width
        self.register_buffer("embedding", torch.empty(shape.vocab_size, shape.width))
        self.input_norm = RMSNorm(features, shape.eps) if shape.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(RMSNorm(shape.width, shape.eps) for _ in shape.taps if shape.fc_norm)
        self.fc = nn.Linear(features, shape.width, bias=False)
        self.midlayer: Any = Layer(shape, input_width=2 * shape.width)
        self.midlayer.hidden_norm = RMSNorm(shape.width, shape.eps)
        self.norm = RMSNorm(shape.width, shape.eps)
        self.lm_head = TokenMatrix(shape.draft_vocab_size, shape.width, shape.table_width)
        self.rotary = Rotary(shape)

    @classmethod
    def shape_for(cls, config: Any, settings: DrafterSettings) -> Eagle3Shape:
        if (layers := settings.speculator_layers or 1) != 1:
            raise UserError(f"EAGLE-3 has one layer, not {layers}. Leave the count out, or use --drafter=dflash.")
        fc_norm = settings.fc_norm is not False
        count = config.num_hidden_layers
        shape = Eagle3Shape.new(
            config,
            settings,
            config.hidden_size,
            HEAD_WIDTH,
            layers=1,
            sliding_window=settings.sliding_window,
            # Later layers than the paper's know more of what comes next, and of what is being copied.
            taps=clamped_layers(count, (2, 2 * count // 3, count - 1)),
            rope_theta=ROPE_THETA,
            table_width=config.hidden_size if settings.speculator_tables == "base" else None,
            # Layers differ in size a hundredfold, and a text's first token dwarfs the others.
            fc_norm=fc_norm,
            norm_before_fc=not fc_norm,
            norm_output=fc_norm,
        )
        # llama.cpp divides a model by layers, so a small drafter need not have a head for each of the model's.
        is_small = (settings.speculator_units or shape.width) < shape.width and shape.width % FEW_HEADS == 0
        if is_small and settings.engine == "llama.cpp" and not settings.speculator_attention_heads:
            return replace(shape, heads=FEW_HEADS, key_heads=FEW_HEADS // 2, head_width=HEAD_WIDTH)
        return shape

    @torch.no_grad()
    def initialize(self, embedding: Tensor, head: Tensor) -> Self:
        self.embedding = embedding.detach()
        initialize_linears(self)
        self.lm_head.initialize(head, self.shape.width**-0.5)
        # The token reaches the state through attention alone.
        self.midlayer.self_attn.look_at_self(0.75)
        return self

    @torch.no_grad()
    def prime(self, trace: Trace) -> None:
        """Start by copying. Anchor `t` is fed token `t+1`, and its features still tell tokens `t` and `t-1`."""
        aux_states = [trace.states[layer].flatten(0, 1) for layer in self.aux_layers]
        if isinstance(self.input_norm, RMSNorm):
            self.input_norm.weight.copy_(_evening(aux_states))
        width, head_width = self.shape.width, self.shape.head_width
        last, before = (int(share * head_width) for share in MARK_SHARES)
        if not can_copy(self.shape) or not before:
            return
        device, embed = self.embedding.device, self.midlayer.input_layernorm
        tokens = embed(self.embedding[self.vocabulary[:FITTED_TOKENS]])
        code = whitening(tokens)
        chunks = zip(*(states.split(CHUNK_ROWS) for states in aux_states))
        features = torch.cat([self._normed(torch.cat(chunk, dim=-1)) for chunk in chunks])
        marks = embed(self.embedding[upload(trace.tokens.flatten(), device)]) @ code[-last:].T
        told = regression(features, torch.cat([marks, marks.roll(1, dims=0)[:, :before]], dim=1))
        told[last:] /= (features @ told[last:].T).std().clamp(min=1e-6)
        self.fc.weight[: last + before] = 0.5 * told
        # The state's first columns now hold the marks, at about this size once they are normed.
        held = F.pad(torch.eye(last + before, width, device=device), (width, 0)) / 1.5
        sizes = [(score * head_width**0.5 / count) ** 0.5 for score, count in zip(MATCH_SCORES, (last, before))]
        copy_what_followed(
            self.midlayer.self_attn,
            F.pad(tokens, (0, width)),
            self.lm_head.multiplied_out()[:FITTED_TOKENS],
            F.pad(code, (0, width)),
            torch.cat([sizes[0] * F.pad(code[-last:], (0, width)), sizes[1] * held[:before]]),
            torch.cat([sizes[0] * held[:last], sizes[1] * held[last:]]),
        )

    @torch.no_grad()
    def with_one_input_norm(self, trace: Trace) -> Self:
        """Nearly the same drafter, for an engine with neither `fc_norm` nor `norm_output`. `trace` is a sample."""
        shape, weights = replace(self.shape, fc_norm=False, norm_output=False), self.state_dict()
        if self.shape.fc_norm:
            aux_states = self.input_norm(self.features(trace.states)[trace.mask]).split(shape.width, dim=-1)
            own = torch.cat([weights.pop(f"fc_norm.{index}.weight") for index in range(len(self.aux_layers))])
            weights["input_norm.weight"] = weights.get("input_norm.weight", 1) * _evening(aux_states) * own
            shape = replace(shape, norm_before_fc=True)
        drafter = type(self)(shape)
        drafter.load_state_dict(weights, assign=True)
        return drafter.eval()

    def heads(self) -> list[Tensor]:
        return [self.lm_head.head()]

    def unroll(self, trace: Trace, anchors: Anchors) -> Tensor:
        tokens, visible = upload(trace.tokens, anchors.positions.device), Visibility(trace, anchors.positions)
        # Every position is a key, but only the anchors go through the rest of the layer.
        residual, inputs = self._inputs(self._projected(self.features(trace.states)), tokens.roll(-1, dims=1))
        shared = self.midlayer.self_attn.keys_values(inputs, self.rotary(visible.positions))
        positions = anchors.pick(visible.positions)
        states = [self._first(anchors.pick(residual), anchors.pick(inputs), positions, shared, visible)]
        for depth in range(1, anchors.tokens.shape[-1]):
            states.append(self._next(states[-1], anchors.tokens[..., depth], positions + depth, shared, visible))
        return torch.stack([state["output"] for state in states], dim=2)

    def begin(self, cache: DraftCache, tokens: Tensor, features: Tensor) -> State:
        residual, inputs = self._inputs(self.fc(self._normed(features[None])), tokens[None, 1:])
        shared = cache.write(0, cache.anchors, self.midlayer.self_attn.keys_values(inputs, self.rotary(cache.anchors)))
        last = cache.anchors[:, -1:]
        state = self._first(residual[:, -1:], inputs[:, -1:], last, shared, cache.up_to(last))
        return {name: tensor[0] for name, tensor in state.items()}

    def advance(self, cache: DraftCache, state: State, tokens: Tensor, depth: int) -> State:
        row, last = {name: tensor[None] for name, tensor in state.items()}, cache.anchors[:, -1:]
        row = self._next(row, tokens[None], last + depth, cache.read(0), cache.up_to(last))
        return {name: tensor[0] for name, tensor in row.items()}

    def exported_weights(self) -> dict[str, Tensor]:
        weights = super().exported_weights()
        weights.pop("lm_head.frozen", None)
        return weights | {"lm_head.weight": self.lm_head.multiplied_out()}

    def _normed(self, features: Tensor) -> Tensor:
        features = self.input_norm(features)
        if self.shape.fc_norm:
            layers = features.split(self.shape.width, dim=-1)
            features = torch.cat([norm(layer) for norm, layer in zip(self.fc_norm, layers)], dim=-1)
        return features

    def _projected(self, features: Tensor) -> Tensor:
        """`fc` of the normed features. With the norms' weights folded into its own, they need no gradient."""
        norms: list[Any] = list(self.fc_norm) or [self.input_norm] * self.shape.norm_before_fc
        if not norms:
            return self.fc(features)
        parts = (self.input_norm(features) if self.fc_norm else features).float().unflatten(-1, (len(norms), -1))
        normed = F.rms_norm(parts, parts.shape[-1:], None, self.shape.eps).flatten(-2).to(features.dtype)
        return F.linear(normed, self.fc.weight * torch.cat([norm.weight for norm in norms]))

    def _inputs(self, hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The residual, and what attention reads."""
        normed = self.midlayer.hidden_norm(hidden)
        inputs = torch.cat([self.midlayer.input_layernorm(self.embedding[tokens]), normed], dim=-1)
        return normed if self.shape.norm_before_residual else hidden, inputs

    def _first(self, residual: Tensor, inputs: Tensor, positions: Tensor, shared: Tensor, visible: Any) -> State:
        """Depth 0, whose key is among the shared ones. Tensors are [rows, paths, ...]."""
        query = self.midlayer.self_attn.query(inputs, self.rotary(positions))
        own = shared.new_empty(*residual.shape[:2], 0, *shared.shape[2:])
        return self._finish(residual, attend(query[:, :, None], shared, None, visible, self.shape.window(0)), own)

    def _next(self, state: State, tokens: Tensor, positions: Tensor, shared: Tensor, visible: Any) -> State:
        residual, inputs = self._inputs(state["hidden"], tokens)
        attention, rotation = self.midlayer.self_attn, self.rotary(positions)
        own = torch.cat([state["own"], attention.keys_values(inputs, rotation)[:, :, None]], dim=2)
        query = attention.query(inputs, rotation)[:, :, None]
        return self._finish(residual, attend(query, shared, own, visible, self.shape.window(0)), own)

    def _finish(self, residual: Tensor, attended: Tensor, own: Tensor) -> State:
        hidden = self.midlayer.finish(residual, attended.squeeze(2))
        normed = self.norm(hidden)
        output = self.lm_head.output(normed)
        return {"hidden": normed if self.shape.norm_output else hidden, "own": own, "output": output}
