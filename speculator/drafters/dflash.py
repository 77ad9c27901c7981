"""DFlash: a few transformer layers that draft a whole block in one forward pass. With a Markov head, DSpark."""

from collections.abc import Iterator
from dataclasses import dataclass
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
from speculator.drafters.layers.copying import FITTED_TOKENS, can_copy, fetch_anchor, recall_what_followed, regression
from speculator.drafters.layers.embeddings import LMHead
from speculator.drafters.layers.shapes import TransformerShape, clamped_layers
from speculator.drafters.layers.transformer import Layer, RMSNorm, Rotary, initialize_linears
from speculator.drafters.layers.whitening import CHUNK_ROWS, whitening
from speculator.settings.drafter import DrafterSettings


@dataclass(frozen=True, kw_only=True)
class DFlashShape(TransformerShape):
    taps: tuple[int, ...]  # the auxiliary layers
    mask_token: int
    # Each slot predicts the token after its own, as in DSpark. Otherwise a mask predicts the token that it hides.
    sample_from_anchor: bool = False
    previous_token_rank: int = 0
    confidence_head: bool = False
    causal_layers: tuple[int, ...] = ()  # where a slot sees no later one, as in many published sliding layers

    @property
    def block(self) -> int:
        return self.depth if self.sample_from_anchor else self.depth + 1

    def settings(self) -> dict[str, Any]:
        dspark = {"previous_token_rank": self.previous_token_rank, "confidence_head": self.confidence_head}
        return super().settings() | {"speculator_tables": "base", "sliding_window": self.sliding_window, **dspark}


def dflash_layers(layers: int) -> tuple[int, ...]:
    return clamped_layers(layers, (2, layers // 4, layers // 2, 3 * layers // 4, layers - 3))


class DFlash(Drafter):
    Shape = DFlashShape
    learning_rate = 3e-3
    anchor_share = 0.5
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

    def __init__(self, shape: DFlashShape) -> None:
        super().__init__(shape)
        self.aux_layers = shape.taps
        self.register_buffer("embedding", torch.empty(shape.vocab_size, shape.width))
        self.register_buffer("head", torch.empty(shape.draft_vocab_size, shape.width))
        self.register_buffer("feature_scale", torch.ones(len(shape.taps) * shape.width))
        self.fc = nn.Linear(len(shape.taps) * shape.width, shape.width, bias=False)
        self.hidden_norm = RMSNorm(shape.width, shape.eps)
        self.layers: Any = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.width, shape.eps)
        if shape.previous_token_rank:
            self.markov_w1 = nn.Embedding(shape.vocab_size, shape.previous_token_rank)
            self.markov_w2 = LMHead(shape.previous_token_rank, shape.draft_vocab_size, bias=False)
        if shape.confidence_head:
            self.confidence = nn.Linear(shape.width + shape.previous_token_rank, 1)
            self.needs_acceptance = True
        self.rotary = Rotary(shape)

    @classmethod
    def shape_for(cls, config: Any, settings: DrafterSettings) -> DFlashShape:
        if settings.confidence_head and not settings.previous_token_rank:
            raise UserError(
                "Engines load a confidence head only with DSpark's Markov head. Add --previous_token_rank=64."
            )
        if settings.speculator_tables != "base":
            raise UserError("DFlash shares the base model's embedding and LM head. Use --speculator_tables=base.")
        # The end token has a trained embedding, and no draft starts from it.
        end = getattr(config, "eos_token_id", None) or 0
        return DFlashShape.new(
            config,
            settings,
            config.hidden_size,
            layers=settings.layers,
            sliding_window=settings.sliding_window,
            qk_norm=True,
            taps=dflash_layers(config.num_hidden_layers),
            mask_token=min(end if isinstance(end, int) else end[0], config.vocab_size - 1),
            sample_from_anchor=settings.previous_token_rank > 0,
            previous_token_rank=settings.previous_token_rank,
            confidence_head=settings.confidence_head,
        )

    @torch.no_grad()
    def initialize(self, embedding: Tensor, head: Tensor) -> Self:
        self.embedding, self.head = embedding.detach(), head.detach()
        initialize_linears(self)
        self.norm.weight.fill_(2 / head.float().var(dim=0, correction=0).sum().sqrt().clamp(min=1e-3))
        if self.shape.previous_token_rank:
            nn.init.normal_(self.markov_w1.weight, std=0.02)
        return self

    @torch.no_grad()
    def prime(self, trace: Trace) -> None:
        """Start with slots that know their anchor, and that recall what followed it earlier in the text."""
        width, marks = self.shape.width, self.shape.head_width
        aux_states = [trace.states[layer].flatten(0, 1) for layer in self.aux_layers]
        # Medians, since a text's first token dwarfs the others.
        sizes = torch.stack([states.float().square().mean(dim=-1).median() for states in aux_states]).sqrt()
        self.feature_scale = 1 / sizes.clamp(min=1e-6).repeat_interleave(width)
        if not can_copy(self.shape):
            return
        text = upload(trace.tokens.flatten(), self.embedding.device)
        known, anchors, mask = (
            self.layers[0].input_layernorm(self.embedding[tokens])
            for tokens in (self.vocabulary[:FITTED_TOKENS], text, text.new_full((1,), self.shape.mask_token))
        )
        code = whitening(known)
        # The context's first columns tell its own token, as a slot's will tell the anchor.
        earliest = torch.cat([features[:, :width].clone() for features in self._normed_features(aux_states)])
        told = regression(earliest, anchors @ code[:marks].T)
        self.fc.weight.mul_(2)[:marks] = F.pad(told, (0, self.fc.in_features - width))
        context = torch.cat([self.hidden_norm(self.fc(features)) for features in self._normed_features(aux_states)])
        fetch_anchor(self.layers[0].self_attn, anchors, mask, context, code)
        if self.shape.layers > 1:
            recall_what_followed(self.layers[1].self_attn, context, trace.states[FINAL].flatten(0, 1).float())

    def _normed_features(self, aux_states: list[Tensor]) -> Iterator[Tensor]:
        """In chunks, since a large model's would take 10 GB in float32."""
        for chunks in zip(*(states.split(CHUNK_ROWS) for states in aux_states)):
            features = torch.cat(chunks, dim=-1) * self.feature_scale
            yield F.rms_norm(features, features.shape[1:], eps=self.shape.eps)

    def extra_loss(self, outputs: Tensor, acceptance: Tensor) -> Tensor:
        if not self.shape.confidence_head:
            return super().extra_loss(outputs, acceptance)
        # Detached, so that learning to doubt a draft never makes the draft worse.
        logits = self.confidence(outputs.detach().to(self.confidence.weight.dtype)).squeeze(-1).float()
        return F.binary_cross_entropy_with_logits(logits, acceptance.float(), reduction="sum")

    def heads(self) -> list[Tensor]:
        if not self.shape.previous_token_rank:
            return [self.head]
        return [torch.cat([self.head.to(self.markov_w2.weight.dtype), self.markov_w2.weight], dim=1)]

    def unroll(self, trace: Trace, anchors: Anchors) -> Tensor:
        visible = Visibility(trace, anchors.positions)
        context = self._observe(self.features(trace.states), visible.positions)
        slots = self._draft(anchors.tokens[..., 0], anchors.pick(visible.positions) + 1, context, visible)
        return self._output(slots[:, :, : anchors.tokens.shape[-1]], anchors.tokens)

    def begin(self, cache: DraftCache, tokens: Tensor, features: Tensor) -> State:
        new = self._observe(features[None], cache.anchors)
        context = [cache.write(layer, cache.anchors, keys_values) for layer, keys_values in enumerate(new)]
        slots = self._draft(tokens[None, -1:], cache.positions[:, -1:], context, cache.up_to(cache.anchors[:, -1:]))
        return self.advance(cache, {"slots": slots[0]}, tokens[-1:], 0)

    def advance(self, cache: DraftCache, state: State, tokens: Tensor, depth: int) -> State:
        return {"slots": state["slots"], "output": self._output(state["slots"][:, depth], tokens)}

    def exported_weights(self) -> dict[str, Tensor]:
        weights = super().exported_weights()
        weights["fc.weight"] = weights["fc.weight"] * weights.pop("feature_scale")
        return weights

    def _observe(self, features: Tensor, positions: Tensor) -> list[Tensor]:
        """Each layer's keys and values for the text."""
        context, rotation = self.hidden_norm(self.fc(features * self.feature_scale)), self.rotary(positions)
        return [layer.self_attn.keys_values(context, rotation) for layer in self.layers]

    def _draft(self, tokens: Tensor, positions: Tensor, context: list[Tensor], visible: Any) -> Tensor:
        """[rows, anchors, depth, width]: the slots that predict, of the block that starts with each of `tokens`."""
        block = F.pad(tokens[..., None], (0, self.shape.block - 1), value=self.shape.mask_token)
        hidden = self.embedding[block].to(self.norm.weight.dtype)
        rotation = self.rotary(positions[..., None] + torch.arange(self.shape.block, device=block.device))
        for index, (layer, shared) in enumerate(zip(self.layers, context)):
            inputs = layer.input_layernorm(hidden)
            own = layer.self_attn.keys_values(inputs, rotation)
            # In the last layer a slot that predicts nothing is only a key.
            kept = slice(-self.shape.depth if layer is self.layers[-1] else 0, None)
            query = layer.self_attn.query(inputs[:, :, kept], tuple(part[:, :, kept] for part in rotation))
            attended = attend(query, shared, own, visible, self.shape.window(index), index in self.shape.causal_layers)
            hidden = layer.finish(hidden[:, :, kept], attended)
        return self.norm(hidden)

    def _output(self, slots: Tensor, previous: Tensor) -> Tensor:
        return torch.cat([slots, self.markov_w1(previous)], dim=-1) if self.shape.previous_token_rank else slots
