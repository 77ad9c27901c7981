"""EAGLE-3 (Li et al., arXiv 2503.01840): a transformer, usually of one layer, that runs on its own outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fms_fsdp.backends.devices import upload
from fms_fsdp.base.trace import FINAL, Trace
from speculator.drafters.draft_cache import DraftCache
from speculator.drafters.interface import Anchors, Drafter, State
from speculator.drafters.layers.attention import Visibility, attend
from speculator.drafters.layers.copying import (
    FITTED_TOKENS,
    FORESIGHT_RIDGE,
    can_copy,
    copy_what_followed,
    regression,
    sized,
)
from speculator.drafters.layers.embeddings import TokenMatrix
from speculator.drafters.layers.shapes import SLOW_ROPE_THETA, TappingShape, clamped_layers, late_layers
from speculator.drafters.layers.transformer import Layer, RMSNorm, Rotary, initialize_linears
from speculator.drafters.layers.whitening import CHUNK_ROWS, whitening
from speculator.settings.drafter import LONG_DEPTH, DrafterSettings

# An induction head needs room to match two tokens. Every engine's attention kernels take this width.
HEAD_WIDTH = 128
FEW_HEADS = 8
# For the last token and the one before: the share of a head that holds its mark, and the score of a match.
MARK_SHARES, MATCH_SCORES = (1 / 2, 5 / 16), (16, 8)


@dataclass(frozen=True, kw_only=True)
class Eagle3Shape(TappingShape):
    table_width: int | None = None  # the width of the base model's head, where ours is a projection of it
    # Where the norms stand, by the engines' names.
    fc_norm: bool = False  # each auxiliary layer, before `fc`
    norm_before_fc: bool = False  # the auxiliary layers together
    norm_before_residual: bool = False
    norm_output: bool = False  # the next step reads the state after the final norm

    def settings(self) -> dict[str, Any]:
        tables = "base" if self.table_width else "random"
        return super().settings() | {"speculator_tables": tables, "fc_norm": self.fc_norm}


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
    rate_factors: ClassVar = {
        "norm": 10,
        "fc.": 1.5,
        "v_proj": 1.5,
        "o_proj": 1.5,
        "q_proj": 0.5,
        "k_proj": 0.5,
        "mlp": 0.7,
    }
    trains_across_documents = True
    export_names: ClassVar = {"embedding": "embed_tokens.weight", "midlayer": "layers.0"}

    embedding: Tensor  # the base model's, unchanged: SGLang puts that in place of whatever an export holds

    def __init__(self, shape: Eagle3Shape) -> None:
        super().__init__(shape)
        self.aux_layers = shape.taps
        features = len(shape.taps) * shape.tap_width
        self.register_buffer("embedding", torch.empty(shape.vocab_size, shape.width))
        self.input_norm = RMSNorm(features, shape.eps) if shape.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(RMSNorm(shape.tap_width, shape.eps) for _ in shape.taps if shape.fc_norm)
        self.fc = nn.Linear(features, shape.width, bias=False)
        self.midlayer: Any = Layer(shape, input_width=2 * shape.width)
        self.midlayer.hidden_norm = RMSNorm(shape.width, shape.eps)
        self.layers = nn.ModuleDict({str(index): Layer(shape) for index in range(1, shape.layers)})
        self.norm = RMSNorm(shape.width, shape.eps)
        self.lm_head = TokenMatrix(shape.draft_vocab_size, shape.width, shape.table_width)
        self.rotary = Rotary(shape)

    @classmethod
    def shape_for(cls, config: Any, settings: DrafterSettings) -> Eagle3Shape:
        fc_norm = settings.fc_norm is not False
        shape = Eagle3Shape.new(
            config,
            settings,
            config.hidden_size,
            HEAD_WIDTH,
            depth=settings.n_speculator_heads or LONG_DEPTH,
            layers=settings.speculator_layers or 1,
            sliding_window=settings.sliding_window or None,
            taps=late_layers(config.num_hidden_layers),
            rope_theta=SLOW_ROPE_THETA,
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
        aux_states = [trace.states[layer].flatten(0, 1) for layer in self.aux_layers]
        if isinstance(self.input_norm, RMSNorm):
            self.input_norm.weight.copy_(_evening(aux_states))
        chunks = zip(*(states.split(CHUNK_ROWS) for states in aux_states))
        features = torch.cat([self._normed(torch.cat(chunk, dim=-1)) for chunk in chunks])
        if self.shape.table_width:
            self._start_foreseeing(features, trace.states[FINAL].flatten(0, 1))
        self._start_copying(features, upload(trace.tokens.flatten(), self.embedding.device))

    def _start_foreseeing(self, features: Tensor, final: Tensor) -> None:
        """`fc` starts as the best linear guess at the base model's next final state, which is what its head reads."""
        following = final.roll(-1, dims=0).float()
        guess = regression(features, following.sub_(following.mean(dim=0)), FORESIGHT_RIDGE)
        self.fc.weight.mul_(0.5).add_(sized(guess, features, 0.4))

    def _start_copying(self, features: Tensor, text: Tensor) -> None:
        """Anchor `t` is fed token `t+1`, and its features still tell tokens `t` and `t-1`."""
        width, head_width = self.shape.width, self.shape.head_width
        last, before = (int(share * head_width) for share in MARK_SHARES)
        if not can_copy(self.shape) or not before:
            return
        device, embed = self.embedding.device, self.midlayer.input_layernorm
        tokens = embed(self.embedding[self.vocabulary[:FITTED_TOKENS]])
        code = whitening(tokens)
        marks = embed(self.embedding[text]) @ code[-last:].T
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
            aux_states = self.input_norm(self.features(trace.states)[trace.mask]).split(shape.tap_width, dim=-1)
            own = torch.cat([weights.pop(f"fc_norm.{index}.weight") for index in range(len(self.aux_layers))])
            weights["input_norm.weight"] = weights.get("input_norm.weight", 1) * _evening(aux_states) * own
            shape = replace(shape, norm_before_fc=True)
        drafter = type(self)(shape)
        drafter.load_state_dict(weights, assign=True)
        return drafter.eval()

    def anchor_shares(self, depths: int) -> list[float]:
        """About as often as a draft gets there."""
        return [1 / (1 + depth) for depth in range(depths)]

    def heads(self) -> list[Tensor]:
        return [self.lm_head.head()]

    def unroll(self, trace: Trace, anchors: Anchors) -> Tensor:
        tokens, visible = upload(trace.tokens, anchors.positions.device), Visibility(trace, anchors.positions)
        every = Visibility.of_every_slot(trace, tokens.device) if self.layers else None
        hidden, fed = self._projected(self.features(trace.states)), tokens.roll(-1, dims=1)
        # Every position is a key, but only the anchors go through the rest of the last layer.
        residual, inputs, shared = self._read(hidden, fed, visible.positions, every, lambda _, keys: keys)
        positions = anchors.pick(visible.positions)
        state = self._first(anchors.pick(residual), anchors.pick(inputs), positions, shared, visible)
        outputs = [state["output"]]
        for depth in range(1, anchors.tokens.shape[-1]):
            some = slice(anchors.count(depth))
            state, fed = {name: tensor[:, some] for name, tensor in state.items()}, anchors.tokens[:, some, depth]
            state = self._next(state, fed, positions[:, some] + depth, shared, visible.of(some))
            outputs.append(F.pad(state["output"], (0, 0, 0, positions.shape[1] - some.stop)))
        return torch.stack(outputs, dim=2)

    def begin(self, cache: DraftCache, tokens: Tensor, features: Tensor) -> State:
        new, last, hidden = cache.anchors, cache.anchors[:, -1:], self.fc(self._normed(features[None]))
        every = cache.up_to(new) if self.layers else None
        residual, inputs, shared = self._read(hidden, tokens[None, 1:], new, every, lambda k, x: cache.write(k, new, x))
        state = self._first(residual[:, -1:], inputs[:, -1:], last, shared, cache.up_to(last))
        return {name: tensor[0] for name, tensor in state.items()}

    def advance(self, cache: DraftCache, state: State, tokens: Tensor, depth: int) -> State:
        row, last = {name: tensor[None] for name, tensor in state.items()}, cache.anchors[:, -1:]
        shared = [cache.read(index) for index in range(self.shape.layers)]
        row = self._next(row, tokens[None], last + depth, shared, cache.up_to(last))
        return {name: tensor[0] for name, tensor in row.items()}

    def exported_weights(self) -> dict[str, Tensor]:
        weights = super().exported_weights()
        weights.pop("lm_head.frozen", None)
        return weights | {"lm_head.weight": self.lm_head.multiplied_out()}

    def _normed(self, features: Tensor) -> Tensor:
        features = self.input_norm(features)
        if self.shape.fc_norm:
            layers = features.split(self.shape.tap_width, dim=-1)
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

    @property
    def _stack(self) -> list[Any]:
        return [self.midlayer, *self.layers.values()]

    def _read(
        self, hidden: Tensor, tokens: Tensor, positions: Tensor, visible: Any, keep: Callable[[int, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The text up to the last layer's attention, and each layer's keys and values as `keep` gives them back."""
        (residual, inputs), rotation, layers = self._inputs(hidden, tokens), self.rotary(positions), self._stack
        shared = [keep(0, self.midlayer.self_attn.keys_values(inputs, rotation))]
        for index, (lower, upper) in enumerate(pairwise(layers)):
            query = lower.self_attn.query(inputs, rotation)[:, :, None]
            attended = attend(query, shared[-1], None, visible, self.shape.window(index))
            residual = lower.finish(residual, attended.squeeze(2))
            inputs = upper.input_layernorm(residual)
            shared.append(keep(index + 1, upper.self_attn.keys_values(inputs, rotation)))
        return residual, inputs, shared

    def _first(self, residual: Tensor, inputs: Tensor, positions: Tensor, shared: list[Tensor], visible: Any) -> State:
        """Depth 0, whose keys are among the shared ones. Tensors are [rows, paths, ...]."""
        top, window = self._stack[-1], self.shape.window(self.shape.layers - 1)
        query = top.self_attn.query(inputs, self.rotary(positions))[:, :, None]
        hidden = top.finish(residual, attend(query, shared[-1], None, visible, window).squeeze(2))
        return self._state(hidden, [keys.new_empty(*hidden.shape[:2], 0, *keys.shape[2:]) for keys in shared])

    def _next(self, state: State, tokens: Tensor, positions: Tensor, shared: list[Tensor], visible: Any) -> State:
        (hidden, inputs), rotation, own = self._inputs(state["hidden"], tokens), self.rotary(positions), []
        for index, layer in enumerate(self._stack):
            inputs = layer.input_layernorm(hidden) if index else inputs
            own.append(torch.cat([state[f"own{index}"], layer.self_attn.keys_values(inputs, rotation)[:, :, None]], 2))
            query = layer.self_attn.query(inputs, rotation)[:, :, None]
            attended = attend(query, shared[index], own[-1], visible, self.shape.window(index))
            hidden = layer.finish(hidden, attended.squeeze(2))
        return self._state(hidden, own)

    def _state(self, hidden: Tensor, own: list[Tensor]) -> State:
        normed, keys = self.norm(hidden), {f"own{index}": keys for index, keys in enumerate(own)}
        return {"hidden": normed if self.shape.norm_output else hidden, "output": self.lm_head.output(normed), **keys}
