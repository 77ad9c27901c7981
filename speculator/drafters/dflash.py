"""DFlash: a few transformer layers that draft a whole block in one forward pass. With a Markov head, DSpark."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fms_fsdp.backends.devices import upload
from fms_fsdp.base.trace import FINAL, Trace
from fms_fsdp.errors import UserError
from speculator.drafters.draft_cache import DraftCache
from speculator.drafters.interface import Anchors, Drafter, State
from speculator.drafters.layers.attention import Visibility, attend
from speculator.drafters.layers.bigrams import GAIN, Codebook, usual_rank
from speculator.drafters.layers.copying import (
    FITTED_TOKENS,
    FORESIGHT_RIDGE,
    best_mark,
    best_told,
    can_copy,
    carried_width,
    copy_what_followed,
    fetch_anchor,
    fetch_latest,
    pass_on,
    regression,
)
from speculator.drafters.layers.embeddings import LMHead, centred
from speculator.drafters.layers.shapes import SLOW_ROPE_THETA, TappingShape, clamped_layers, late_layers
from speculator.drafters.layers.transformer import Layer, RMSNorm, Rotary, Rotation, initialize_linears
from speculator.drafters.layers.whitening import CHUNK_ROWS, whitening
from speculator.settings.drafter import LONG_DEPTH, DrafterSettings

Sublayer = Callable[[Tensor], Tensor]
WINDOW = 4096
# A step trains so many slots for each target, whatever the size of the block.
SLOTS_PER_TARGET = 3
# Of a query and a key that agree. Their norms bound it.
MATCH_SCORE = 20
# The spread of a new drafter's logits, and what a head that copies writes, in the embedding's size.
FIRST_LOGITS, COPY_SIZE = 0.8, 2.4
# It takes this much text to learn what features tell of the token before, since most tokens are rare.
TELLING_TOKENS = 20_000


@dataclass(frozen=True, kw_only=True)
class DFlashShape(TappingShape):
    mask_token: int
    # Each slot predicts the token after its own, as in DSpark. Otherwise a mask predicts the token that it hides.
    sample_from_anchor: bool = False
    previous_token_rank: int = 0
    confidence_head: bool = False
    causal_layers: tuple[int, ...] = ()  # where a slot sees no later one
    # It learns in units that suit the optimizer, and its Markov head through the LM head. Exports multiply those out.
    rescaled: bool = False

    @property
    def block(self) -> int:
        return self.depth if self.sample_from_anchor else self.depth + 1

    @property
    def is_causal(self) -> bool:
        """Then a shorter block gives the same first slots."""
        return len(self.causal_layers) == self.layers

    def settings(self) -> dict[str, Any]:
        dspark = {"previous_token_rank": self.previous_token_rank, "confidence_head": self.confidence_head}
        return super().settings() | {"speculator_tables": "base", **dspark}


def dflash_layers(layers: int) -> tuple[int, ...]:
    """Five, evenly spread, as published ones read."""
    return clamped_layers(layers, (2, layers // 4, layers // 2, 3 * layers // 4, layers - 3))


class DFlash(Drafter):
    Shape: ClassVar[Any] = DFlashShape
    learning_rate, rate_exponent = 1.5e-3, 0.7
    # What matches tokens is fitted already, and does better with small steps.
    rate_factors: ClassVar = {"norm": 10, "fc.": 0.3, "q_proj": 0.3, "k_proj": 0.3}
    trains_across_documents = True
    export_names: ClassVar = {
        "embedding": "embed_tokens.weight",
        "head": "lm_head.weight",
        "markov_w1": "markov_head.markov_w1",
        "markov_w2": "markov_head.markov_w2",
        "confidence": "confidence_head.proj",
    }

    # The base model's, unchanged, since loaders put those in place of whatever an export holds.
    embedding: Tensor
    head: Tensor
    # Evens out the auxiliary layers, which differ in size tenfold. Exports multiply it into `fc`.
    feature_scale: Tensor
    # Layers write at the embedding's size, or they would drown the token. Exports multiply it into their weights.
    write_scale: Tensor | None

    def __init__(self, shape: DFlashShape) -> None:
        super().__init__(shape)
        self.aux_layers, features, rank = shape.taps, len(shape.taps) * shape.tap_width, shape.previous_token_rank
        self.register_buffer("embedding", torch.empty(shape.vocab_size, shape.width))
        self.register_buffer("head", torch.empty(shape.draft_vocab_size, shape.width))
        self.register_buffer("feature_scale", torch.ones(features))
        self.register_buffer("write_scale", torch.ones(1) if shape.rescaled else None)
        self.fc = nn.Linear(features, shape.width, bias=False)
        self.hidden_norm = RMSNorm(shape.width, shape.eps)
        self.layers: Any = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.width, shape.eps)
        if rank:
            self.markov_w1 = Codebook(shape.vocab_size, rank, GAIN if shape.rescaled else 1)
            kind, rows = (nn.Linear, shape.width) if shape.rescaled else (LMHead, shape.draft_vocab_size)
            self.markov_w2 = kind(rank, rows, bias=False)
        if shape.confidence_head:
            self.confidence = nn.Linear(shape.width + (not shape.rescaled) * rank, 1)
            self.needs_acceptance = True
        self.rotary = Rotary(shape)

    @classmethod
    def shape_for(cls, config: Any, settings: DrafterSettings, **own: Any) -> Any:
        if settings.confidence_head and not settings.previous_token_rank:
            raise UserError("Engines load a confidence head only with a Markov head. Use --drafter=dspark.")
        if settings.speculator_tables != "base":
            raise UserError("Block drafters share the base model's embedding and head. Use --speculator_tables=base.")
        # The end token has a trained embedding, and no draft starts from it.
        end = getattr(config, "eos_token_id", None) or 0
        shape = cls.Shape.new(
            config,
            settings,
            config.hidden_size,
            depth=settings.n_speculator_heads or LONG_DEPTH,
            layers=settings.layers,
            sliding_window=WINDOW if settings.sliding_window is None else settings.sliding_window or None,
            qk_norm=True,
            rope_theta=SLOW_ROPE_THETA,
            taps=late_layers(config.num_hidden_layers),
            mask_token=min(end if isinstance(end, int) else end[0], config.vocab_size - 1),
            sample_from_anchor=settings.previous_token_rank > 0,
            previous_token_rank=settings.previous_token_rank,
            confidence_head=settings.confidence_head,
            rescaled=True,
            **own,
        )
        # A causal block trains more cheaply, and vLLM's format has one only where it has a window.
        return replace(shape, causal_layers=shape.sliding_layers)

    @torch.no_grad()
    def initialize(self, embedding: Tensor, head: Tensor) -> Self:
        self.embedding, self.head = embedding.detach(), head.detach()
        initialize_linears(self)
        self.norm.weight.fill_(FIRST_LOGITS / head.float().var(dim=0, correction=0).sum().sqrt().clamp(min=1e-3))
        # Where the base model ties its embedding and LM head, every token would otherwise start by predicting itself.
        self.norm.weight[::2].neg_()
        for layer in self.layers:
            for norm in layer.self_attn.q_norm, layer.self_attn.k_norm:
                norm.weight.fill_((MATCH_SCORE / self.shape.head_width**0.5) ** 0.5)
        if self.write_scale is not None:
            self.write_scale.copy_(embedding[:FITTED_TOKENS].float().square().mean().sqrt())
        if self.shape.previous_token_rank:
            nn.init.normal_(self.markov_w1.weight, std=0.02)
        return self

    def sample_size(self, base_width: int) -> int:
        usual = super().sample_size(base_width)
        return min(4 * usual, max(usual, TELLING_TOKENS))

    @torch.no_grad()
    def prime(self, trace: Trace) -> None:
        aux_states = [trace.states[layer].flatten(0, 1) for layer in self.aux_layers]
        # Medians, since a text's first token dwarfs the others.
        sizes = torch.stack([states.float().square().mean(dim=-1).median() for states in aux_states]).sqrt()
        self.feature_scale = 1 / sizes.clamp(min=1e-6).repeat_interleave(self.shape.tap_width)
        text, final = upload(trace.tokens.flatten(), self.embedding.device), trace.states[FINAL].flatten(0, 1)
        if self.shape.previous_token_rank and self.shape.rescaled:
            self.markov_w2.weight.copy_(self.markov_w1.fit(self.embedding, self.head, text, final))
        if can_copy(self.shape):
            self._start_copying(text, aux_states, final)

    def _start_copying(self, text: Tensor, aux_states: list[Tensor], final: Tensor) -> None:
        """The first layer fetches the anchor's mark and the latest context. The second finds what follows that mark."""
        shape, first = self.shape, self.layers[0].self_attn
        marks, carried = 3 * shape.head_width // 4, carried_width(first)
        known, anchors, mask = (
            self.layers[0].input_layernorm(self.embedding[tokens])
            for tokens in (self.vocabulary[:FITTED_TOKENS], text, text.new_full((1,), shape.mask_token))
        )
        code, head, usual = whitening(known)[:carried], centred(self.head[:FITTED_TOKENS], 1).float(), anchors.mean(0)
        following = centred(final, 1).roll(-1, dims=0)
        mark, context = self._fit_context(aux_states, anchors, code, marks, following, head)

        anchors, following = anchors[: len(context)], following[: len(context)]
        columns, signs = torch.eye(shape.width, device=text.device), self.norm.weight.sign()
        used, slots = fetch_anchor(first, anchors, mask, context, mark), torch.cat([anchors, mask.expand_as(anchors)])
        fetch_latest(first, used, slots, context, self.rotary.frequencies[shape.head_width // 2 :])
        pass_on(first, used, context, columns[carried + marks :], following * signs)
        if shape.layers > 1:
            tokens = F.pad((known - usual) @ code.T, (0, shape.width - carried))
            latest, previous = columns[:marks], columns[carried : carried + marks]
            copy_what_followed(self.layers[1].self_attn, tokens, head * signs, columns, latest, previous, COPY_SIZE)

    def _fit_context(
        self, aux_states: list[Tensor], tokens: Tensor, code: Tensor, marks: int, following: Tensor, head: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Make its first columns tell the `code` of its own token, the next the mark of the token before, and the
        others most about the `following` logits. Returns what reads a token's mark, and the first of the context."""
        chunks = zip(*(states.split(CHUNK_ROWS) for states in aux_states))
        scaled = (torch.cat(chunk, dim=-1) * self.feature_scale for chunk in chunks)
        features = torch.cat([F.rms_norm(rows, rows.shape[1:], eps=self.shape.eps) for rows in scaled])
        mark, before = best_mark(features, tokens, len(code))
        fixed = torch.cat([regression(features, tokens @ code.T), before[:marks]])
        logits = following.float() @ torch.linalg.qr(head, mode="r").R.T  # as far apart as the head's, in few columns
        told = torch.cat([fixed, best_told(features, logits, self.shape.width - len(fixed), FORESIGHT_RIDGE)[1]])
        features = features[:CHUNK_ROWS]
        self.fc.weight[: len(told)] = told / (features @ told.T).std(dim=0).clamp(min=1e-6)[:, None]
        return mark, self.hidden_norm(self.fc(features))

    def anchor_shares(self, depths: int) -> list[float]:
        if not self.shape.is_causal:
            return [min(SLOTS_PER_TARGET / self.shape.block, 1)] * depths
        return [1.0] + [min((SLOTS_PER_TARGET - 1) / max(depths - 1, 1), 1)] * (depths - 1)

    def extra_loss(self, outputs: Tensor, acceptance: Tensor) -> Tensor:
        if not self.shape.confidence_head:
            return super().extra_loss(outputs, acceptance)
        # Detached, so that learning to doubt a draft never makes the draft worse.
        logits = self.confidence(outputs.detach().to(self.confidence.weight.dtype)).squeeze(-1).float()
        return F.binary_cross_entropy_with_logits(logits, acceptance.float(), reduction="sum")

    def heads(self) -> list[Tensor]:
        if self.shape.rescaled or not self.shape.previous_token_rank:
            return [self.head]
        return [torch.cat([self.head.to(self.markov_w2.weight.dtype), self.markov_w2.weight], dim=1)]

    def unroll(self, trace: Trace, anchors: Anchors) -> Tensor:
        visible = Visibility(trace, anchors.positions)
        context = self._observe(self.features(trace.states), visible.positions)
        positions, outputs = anchors.pick(visible.positions) + 1, []
        for some, depths in anchors.groups():
            tokens = anchors.tokens[:, some, :depths]
            slots = self._draft(tokens[..., 0], positions[:, some], context, visible.of(some), depths)
            outputs.append(F.pad(self._output(slots, tokens), (0, 0, 0, anchors.tokens.shape[-1] - depths)))
        return torch.cat(outputs, dim=1)

    def begin(self, cache: DraftCache, tokens: Tensor, features: Tensor) -> State:
        new, visible = self._observe(features[None], cache.anchors), cache.up_to(cache.anchors[:, -1:])
        context = [cache.write(layer, cache.anchors, keys_values) for layer, keys_values in enumerate(new)]
        slots = self._draft(tokens[None, -1:], cache.positions[:, -1:], context, visible, self.shape.depth)
        return self.advance(cache, {"slots": slots[0]}, tokens[-1:], 0)

    def advance(self, cache: DraftCache, state: State, tokens: Tensor, depth: int) -> State:
        return {"slots": state["slots"], "output": self._output(state["slots"][:, depth], tokens)}

    @torch.no_grad()
    def exported_weights(self) -> dict[str, Tensor]:
        weights = super().exported_weights()
        weights["fc.weight"] = weights["fc.weight"] * weights.pop("feature_scale")
        if not self.shape.rescaled:
            return weights
        scale_writes(weights, weights.pop("write_scale"))
        if self.shape.previous_token_rank:
            to_state = self.markov_w2.weight.float()
            weights[self.export_name("markov_w1.weight")] = self.markov_w1.multiplied_out()
            weights[self.export_name("markov_w2.weight")] = self.head.float() @ to_state
            if self.shape.confidence_head:
                reading = self.confidence.weight.float()
                weights[self.export_name("confidence.weight")] = torch.cat([reading, reading @ to_state], dim=1)
        return weights

    def _observe(self, features: Tensor, positions: Tensor) -> list[Tensor]:
        """Each layer's keys and values for the text."""
        context, rotation = self.hidden_norm(self.fc(features * self.feature_scale)), self.rotary(positions)
        return [layer.self_attn.keys_values(context, rotation) for layer in self.layers]

    def _draft(self, tokens: Tensor, positions: Tensor, context: list[Tensor], visible: Any, depths: int) -> Tensor:
        """[rows, anchors, depths, width]: the slots that predict, of the block that starts with each of `tokens`."""
        idle = self.shape.block - self.shape.depth
        slots = idle + depths if self.shape.is_causal else self.shape.block
        block = F.pad(tokens[..., None], (0, slots - 1), value=self.shape.mask_token)
        hidden = self.embedding[block].to(self.norm.weight.dtype)
        rotation = self.rotary(positions[..., None] + torch.arange(slots, device=block.device))
        for index, (layer, shared) in enumerate(zip(self.layers, context)):
            attention = partial(self._attention, index, shared, visible, rotation)
            norms = layer.input_layernorm, layer.post_attention_layernorm
            for norm, sublayer in zip(norms, self._sublayers(layer, attention)):
                written = sublayer(norm(hidden))
                hidden = hidden + (written if self.write_scale is None else written * self.write_scale)
        return self.norm(hidden[:, :, idle : idle + depths])

    def _attention(self, index: int, shared: Tensor, visible: Any, rotation: Rotation, inputs: Tensor) -> Tensor:
        attention, is_causal = self.layers[index].self_attn, index in self.shape.causal_layers
        query, own = attention.query(inputs, rotation), attention.keys_values(inputs, rotation)
        return attention.output(attend(query, shared, own, visible, self.shape.window(index), is_causal))

    def _sublayers(self, layer: Any, attention: Sublayer) -> tuple[Sublayer, Sublayer]:
        return attention, layer.mlp

    def _output(self, slots: Tensor, previous: Tensor) -> Tensor:
        if not self.shape.previous_token_rank:
            return slots
        row = self.markov_w1(previous)
        return slots + self.markov_w2(row) if self.shape.rescaled else torch.cat([slots, row], dim=-1)


class DSpark(DFlash):
    """arXiv 2607.05147."""

    @classmethod
    def shape_for(cls, config: Any, settings: DrafterSettings, **own: Any) -> Any:
        rank = settings.previous_token_rank or usual_rank(config.hidden_size)
        return super().shape_for(config, replace(settings, previous_token_rank=rank), **own)


def scale_writes(weights: dict[str, Tensor], scale: Tensor | float) -> None:
    """All that the layers add to the state."""
    for name in weights:
        if name.split(".")[-2:-1] in (["o_proj"], ["down_proj"]):
            weights[name] = weights[name].float() * scale
