"""The general path: any transformers model on its own cache and masks, one document to a row, verifying chains."""

import copy
import inspect
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig

from fms_fsdp.backends.devices import upload
from fms_fsdp.base.loading.pretrained import find_end_tokens
from fms_fsdp.base.models.architecture import rope_switch
from fms_fsdp.base.models.cache import KVCache
from fms_fsdp.base.models.footprint import READ_TOKENS
from fms_fsdp.base.models.general_cache import Batch, GeneralCache
from fms_fsdp.base.models.interface import BaseModel, Layout, States
from fms_fsdp.base.models.parts import blocks_of, body_of, decoder_of, head_of
from fms_fsdp.base.trace import FINAL, Trace, positions_in_documents
from fms_fsdp.mesh import World

CACHE_NAMES = "cache", "past_key_values", "cache_params", "state"
# A pass of one row with up to this many tokens may be a chain of drafts, and is recorded so that it can be undone.
LONGEST_CHAIN = 64


class GeneralModel(BaseModel):
    """The probe turns off each ability with which the model does not give its own numbers."""

    caches = True  # it decodes a token at a time on its cache; otherwise each pass runs the whole text
    extends = True  # its cache also takes several tokens at once
    pads = True  # left-padded rows can share a pass; otherwise only rows of one length do
    refills = True  # a new text can take over a row of its cache

    def __init__(self, name: str, model: Any, tokenizer: Any, layout: Layout) -> None:
        self.name, self.tokenizer, self.layout = name, tokenizer, layout
        self.module = self.model = model.eval().requires_grad_(False)
        self.config = model.config.get_text_config(decoder=True)
        self.end_tokens = find_end_tokens(model.generation_config, tokenizer)
        self.body = body_of(model)
        self.decoder = decoder_of(model)
        self.blocks = blocks_of(model)
        self.embedding = model.get_input_embeddings().weight.detach()
        self.output_layer = model.get_output_embeddings()
        self.head = head_of(model)
        parameters = inspect.signature(type(self.body).forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in parameters), "past_key_values")
        self._takes_positions = "position_ids" in parameters
        self._stream_dimension: int | None = None

    @classmethod
    def sharing_weights(cls, model: Any, tokenizer: Any = None) -> Self:
        """On a twin that shares the model's weights, so that other threads may use the model during our passes."""
        shared = {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in model.parameters()}
        return cls(model.name_or_path, copy.deepcopy(model, shared), tokenizer, Layout(World(model.device)))

    def stock_generate(
        self, prompt: list[int], max_new_tokens: int, temperature: float, top_p: float = 1, top_k: int = 0
    ) -> list[int] | None:
        if self.layout.lockstep:
            return None
        sampling = {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": max(top_k, 0)}
        sampling = sampling if temperature else {"do_sample": False}
        # The model's own generation config may ask for penalties, which plain decoding does not apply.
        self.model.generation_config = GenerationConfig(eos_token_id=sorted(self.end_tokens) or None, pad_token_id=0)
        tokens = torch.tensor([prompt], device=self.device)
        mask = torch.ones_like(tokens)
        output = self.model.generate(tokens, attention_mask=mask, max_new_tokens=max_new_tokens, **sampling)
        return output[0, len(prompt) :].tolist()

    def stock_logits(self, tokens: Tensor, last: int = 0) -> Tensor:
        """The logits of transformers' own plain pass, at the `last` positions or at all."""
        keep = {"logits_to_keep": last} if last and self.model._supports_logits_to_keep() else {}
        return self.model(input_ids=tokens, use_cache=False, **keep).logits[:, -last:]

    @property
    def continues_cache(self) -> bool:  # type: ignore[override]
        return self.caches and self.extends and rope_switch(self.config) >= self.context_length

    def new_cache(self, capacity: int) -> KVCache:
        return GeneralCache(capacity)

    @torch.no_grad()
    def read(self, tokens: Tensor, documents: Tensor, mask: Tensor, layers: Iterable[int] = ()) -> Trace:
        """Each document gets a row of its own, padded on the right, and its states go back to where it was packed."""
        layers = {FINAL, *layers}
        starts = (positions_in_documents(documents) == 0).flatten().nonzero()[:, 0]
        lengths = torch.diff(starts, append=torch.tensor([tokens.numel()]))
        states = self._blank_states(layers, tokens.numel())
        with self.in_step():
            for chosen in self._batches_of(lengths.tolist()):
                offsets = torch.arange(int(lengths[chosen].max()))
                real = offsets < lengths[chosen, None]
                places = (starts[chosen, None] + offsets) * real
                seen = self._pass(upload(tokens.flatten()[places] * real, self.device), layers, use_cache=False)[0]
                source, target = (upload(at, self.device) for at in (real.flatten().nonzero()[:, 0], places[real]))
                for layer in layers:
                    states[layer][target] = seen[layer].flatten(0, 1)[source]
        return Trace(tokens, documents, mask, {k: state.unflatten(0, tokens.shape) for k, state in states.items()})

    def _batches_of(self, lengths: list[int]) -> list[list[int]]:
        """Documents by number, in batches with little padding, each on one side of the RoPE switch."""
        switch = rope_switch(self.config)
        batches: list[list[int]] = []
        for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
            length, longest = lengths[number], lengths[batches[-1][0]] if batches else 0
            alike = longest <= max(1.5 * length, 32) and (longest > switch) == (length > switch)
            if batches and alike and (len(batches[-1]) + 1) * longest <= READ_TOKENS:
                batches[-1].append(number)
            else:
                batches.append([number])
        return batches

    @torch.no_grad()
    def run(
        self,
        tokens: Tensor,
        positions: Tensor,
        visible: Any = None,
        cache: KVCache | None = None,
        layers: Iterable[int] = (),
    ) -> States:
        """Rows are plain text, padded on the left. So the last query's row of `visible` says all, positions too."""
        tokens, layers = upload(tokens, self.device), {FINAL, *layers}
        if cache is None:
            return self._pass(tokens, layers, use_cache=False)[0]
        assert isinstance(cache, GeneralCache)
        switch = rope_switch(self.config)
        with self.in_step() if not self.pads or switch < self.context_length else nullcontext():
            before = switch - (cache.length - cache.starts[0]) if len(cache.starts) == 1 and cache.length else 0
            if not 0 < before < tokens.shape[1]:
                return self._advance(tokens, None if visible is None else visible[:, -1], cache, layers)
            # Plain decoding would make the tokens before the switch without knowing of those after it.
            parts = [self._advance(part, None, cache, layers) for part in tokens.tensor_split([before], dim=1)]
            return {layer: torch.cat([part[layer] for part in parts], dim=1) for layer in layers}

    def _advance(self, tokens: Tensor, real: Tensor | None, cache: GeneralCache, layers: set[int]) -> States:
        rows, count = tokens.shape
        past, switch = cache.length, rope_switch(self.config)
        cache.append(tokens, real)
        if not (self.caches and (self.extends or count == 1)):
            cache.batches = []
        # At the switch, all that a row has cached becomes wrong. And the model switches a whole batch or none of it.
        kinds = [(cache.length - start > switch, 0 if self.pads else start) for start in cache.starts]
        cache.regroup([None if kind[1] == cache.length else kind for kind in kinds])
        states = self._blank_states(layers, rows + 1, count)
        for batch in cache.batches:
            may_be_chain = self.rolls_back and self.caches and rows == 1 and past > 0 and count <= LONGEST_CHAIN
            for layer, seen in self._catch_up(batch, cache, layers, count if may_be_chain else 0).items():
                new = seen[:, -count:]
                states[layer][batch.index(self.device), count - new.shape[1] :] = new
        return {layer: state[:-1] for layer, state in states.items()}

    def _catch_up(self, batch: Batch, cache: GeneralCache, layers: set[int], undoable: int) -> States:
        """Run the tokens that the batch has not run yet."""
        starts = [batch.start if row is None else cache.starts[row] for row in batch.rows]
        slots = torch.arange(batch.start, cache.length, device=self.device)
        positions = slots - upload(torch.tensor(starts), self.device)[:, None]
        arguments: dict[str, Any] = {"use_cache": self.caches}
        if max(starts) > batch.start:
            arguments["attention_mask"] = (positions >= 0).long()
        if self._takes_positions:
            # A row that has ended runs on, and must neither pass the context nor take the others over the switch.
            last = self.context_length if batch.kind[0] else min(self.context_length, rope_switch(self.config))
            arguments["position_ids"] = self._positions(positions, batch, cache).clamp(0, last - 1)
        if self.caches:
            if batch.state is None and self.model._supports_default_dynamic_cache():
                batch.state = DynamicCache(config=self.config)
            batch.record(undoable)
            arguments[self._cache_name] = batch.state
        tokens = cache.tokens[batch.index(self.device), batch.length : cache.length]
        seen, output = self._pass(tokens, layers, **arguments)
        batch.state = next((output[name] for name in CACHE_NAMES if name in output), batch.state)
        batch.length = cache.length
        return seen

    def _positions(self, positions: Tensor, batch: Batch, cache: GeneralCache) -> Tensor:
        """Of the tokens that are new to the batch, from those of all its slots."""
        return positions[:, batch.length - batch.start :]

    def _pass(self, tokens: Tensor, layers: set[int], **arguments: Any) -> tuple[States, Any]:
        """The states, and the model's whole output."""
        with self._passing(layers) as states:
            output = self.body(input_ids=tokens, **arguments)
        states = {layer: self._one_stream(state, tokens) for layer, state in states.items()}
        states[FINAL] = next(iter(output.values()))
        return {layer: state.to(self.embedding.dtype) for layer, state in states.items()}, output

    def _one_stream(self, state: Tensor, tokens: Tensor) -> Tensor:
        """Gemma 3n and DeepSeek-V4 pass several residual streams from block to block. Their mean stands for them."""
        if state.dim() == 3:
            return state
        if self._stream_dimension is None:  # in the probe's first pass, whose shape leaves no doubt
            self._stream_dimension = 2 if state.shape[:2] == tokens.shape else 0
        return state.mean(self._stream_dimension)
