"""The frozen model through transformers."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig

from fms_fsdp.backends.devices import fast_dtype
from fms_fsdp.backends.fast_paths import agrees
from fms_fsdp.backends.flash import PackedRows, sample_rows
from fms_fsdp.backends.fused_layers import fused_norms, joined_layers
from fms_fsdp.backends.graphs import MOST_TOKENS
from fms_fsdp.backends.kernels import (
    GROUPED_ATTENTION,
    Linear,
    additive,
    can_pack,
    packed_layers,
    packed_linear,
    rounded_linear,
    set_forwards,
    with_forwards,
)
from fms_fsdp.backends.x86.cache_attention import has_attention_kernel
from fms_fsdp.backends.x86.linear import suits_int8
from fms_fsdp.base.loading.pretrained import find_end_tokens
from fms_fsdp.base.models.cache import KVCache
from fms_fsdp.base.models.footprint import SLICE_TOKENS
from fms_fsdp.base.models.interface import BaseModel, Layout
from fms_fsdp.base.models.parts import blocks_of, decoder_of, head_of
from fms_fsdp.base.trace import FINAL
from fms_fsdp.mesh import World

# All blocks share one compiled function for each kind of shape, though each has its own number.
COMPILER_SETTINGS = {"allow_unspec_int_on_nn_module": True, "recompile_limit": 64}
# Rounding to 8 bits moves SmolLM2's states on random tokens by 6%.
INT8_TOLERANCE, INT8_SAMPLE_TOKENS = 0.2, 32


class CacheAdapter(Cache):
    """Our cache, as transformers' attention layers write to one."""

    def __init__(self, cache: KVCache, past: int) -> None:
        super().__init__(layers=[])
        self.store, self.past = cache, past

    @torch.compiler.disable
    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.store.write(layer_idx, keys, values)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.past


class WatchedRows:
    """Packed rows that note each layer's window, since a model need not tell its attention of one."""

    def __init__(self, rows: PackedRows) -> None:
        self.rows = rows
        self.windows: list[int | None] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Any:
        self.windows.append(window)
        return self.rows.attend(query, key, value, scale, window)


def packs(layout: Layout, dtype: torch.dtype) -> bool:
    """Whether the linear layers get packed weights, which the CPU has kernels for only in the types it is fast at."""
    device = layout.world.device
    return can_pack(device) and not layout.lockstep and dtype in (torch.float32, fast_dtype(device))


class StaticModel(BaseModel):
    # Added to the length that the cache reports, by the probe: a model must go by positions, and not by slots.
    phantom_slots = 0

    def __init__(self, name: str, model: Any, tokenizer: Any, layout: Layout) -> None:
        self.name, self.tokenizer, self.layout = name, tokenizer, layout
        self.module = self.model = model.eval().requires_grad_(False)
        self.config = model.config.get_text_config(decoder=True)
        self.end_tokens = find_end_tokens(model.generation_config, tokenizer)
        self.decoder = decoder_of(model)
        self.blocks = blocks_of(model)
        self.embedding = model.get_input_embeddings().weight.detach()
        output = model.get_output_embeddings()
        self.head = head_of(model)

        parameters = inspect.signature(type(self.decoder).forward).parameters
        self._cache_argument = "cache" if "cache" in parameters else "past_key_values"
        self._stock_attention = self.config._attn_implementation
        self._grouped = (
            model._supports_attention_backend
            and self._stock_attention == "sdpa"
            and not getattr(self.config, "attn_logit_softcapping", None)
        )
        self.config._attn_implementation = GROUPED_ATTENTION if self._grouped else self._stock_attention
        self.skips_hidden_slots = self._grouped and has_attention_kernel(self.config, self.embedding)
        packed = packs(layout, self.embedding.dtype)
        on_gpu = layout.world.device.type == "cuda"
        self._stand_ins = packed_layers(self.decoder) if packed else fused_norms(self.decoder) if on_gpu else {}
        self._compiled: dict[nn.Module, Callable[..., Any]] = {}
        self._rounded: dict[nn.Module, Linear] = {}
        set_forwards(self._stand_ins)
        self._products: Linear = packed_linear(self.head.weight, self.head.bias) if packed else output

    @classmethod
    def sharing_weights(cls, model: Any, tokenizer: Any = None) -> "StaticModel":
        """On a twin that shares the model's weights, so that our kernels leave the model as it is."""
        shared = {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in model.parameters()}
        return cls(model.name_or_path, copy.deepcopy(model, shared), tokenizer, Layout(World(model.device)))

    def fuse(self, compiling: bool) -> None:
        if self.device.type != "cuda" or not self.fast_path or self.layout.lockstep or self.layout.offloaded:
            return
        self._spare_cache = None  # its captured passes read weights that are about to move
        joined = joined_layers(self.decoder)
        if agrees("Joining linear layers", with_forwards(joined)(self._sample_states), self._sample_states):
            set_forwards(joined)
            self._stand_ins |= joined

        def compiled_states() -> list[Tensor]:
            self._compiled = {block: torch.compile(block.forward) for block in self.blocks}
            return self._sample_states()

        if compiling and not agrees("Compiling the base model", compiled_states, self._sample_states):
            self._compiled = {}
        vars(self).pop("graphs", None)  # so that they are checked again, on these kernels

    def in_8_bits(self) -> BaseModel:
        if not (packs(self.layout, self.embedding.dtype) and suits_int8(self.head.weight)):
            return self
        twin = copy.copy(self)
        twin._rounded, twin._spare_cache = packed_layers(self.decoder, rounded_linear), None
        twin._products = rounded_linear(self.head.weight, self.head.bias)
        twin._cache_dtype = torch.bfloat16  # a batch's attention takes the time to read its cache
        positions = torch.arange(min(INT8_SAMPLE_TOKENS, self.context_length))[None]
        tokens = torch.randint(len(self.embedding), positions.shape, generator=torch.Generator().manual_seed(0))

        def states(model: BaseModel) -> list[Tensor]:
            return [model.run(tokens, positions, None, model.new_cache(tokens.shape[1]))[FINAL]]

        close = agrees("The model in 8 bits", partial(states, twin), partial(states, self), INT8_TOLERANCE)
        return twin if close else self

    def _sample_states(self) -> list[Tensor]:
        documents = sample_rows(self.device).documents
        tokens = torch.randint(len(self.embedding), documents.shape, generator=torch.Generator().manual_seed(0))
        positions, cache = torch.arange(tokens.shape[1]).expand_as(tokens), self.new_cache(tokens.shape[1], len(tokens))
        states = [self.read(tokens, documents, tokens >= 0).states[FINAL]]
        for part in slice(-1), slice(-1, None):
            states.append(self.run(tokens[:, part], positions[:, part], None, cache)[FINAL])
        return [torch.cat(states, dim=1)]

    def _tapped(
        self,
        cache: KVCache | None,
        layers: tuple[int, ...],
        tokens: Tensor,
        positions: Tensor,
        visible: Tensor | PackedRows | None,
    ) -> dict[int, Tensor]:
        """A prompt is read by the plain blocks, which the host starts sooner."""
        if not self._compiled or (cache and (cache.length == tokens.shape[1] or tokens.shape[1] > MOST_TOKENS)):
            return super()._tapped(cache, layers, tokens, positions, visible)
        with with_forwards(self._compiled), torch._dynamo.config.patch(COMPILER_SETTINGS):
            return super()._tapped(cache, layers, tokens, positions, visible)

    @property
    def longest_read(self) -> int:
        """`_forward_packed` takes the flash kernel only with our attention, and only within a chunk."""
        by_mask, chunk = SLICE_TOKENS[self.device.type], getattr(self.config, "attention_chunk_size", None) or 2**31
        return max(min(super().longest_read, chunk), by_mask) if self._grouped else by_mask

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.finish(self._products(hidden))

    def _forward(self, tokens: Tensor, positions: Tensor, visible: Tensor | None, cache: KVCache | None) -> Tensor:
        adapter = None if cache is None else CacheAdapter(cache, self.phantom_slots + cache.length - tokens.shape[1])
        masks = self._masks(positions, positions if cache is None else cache.positions, visible)
        arguments = {"attention_mask": masks, "position_ids": positions, self._cache_argument: adapter}
        with with_forwards(self._rounded):
            return self.decoder(input_ids=tokens, use_cache=cache is not None, **arguments)[0]

    def _forward_packed(self, tokens: Tensor, positions: Tensor, rows: PackedRows) -> Tensor:
        if not self._grouped or tokens.shape[1] > (getattr(self.config, "attention_chunk_size", None) or 2**31):
            return super()._forward_packed(tokens, positions, rows)
        watched = WatchedRows(rows)
        hidden = self.decoder(input_ids=tokens, position_ids=positions, use_cache=False, packed_rows=watched)[0]
        window = getattr(self.config, "sliding_window", None) or 2**31
        kinds = getattr(self.config, "layer_types", None) or ["sliding_attention"] * len(self.blocks)
        if window < self.context_length and watched.windows.count(window) != kinds.count("sliding_attention"):
            raise ValueError("its layers do not pass on their sliding window")
        return hidden

    def _masks(self, queries: Tensor, keys: Tensor, visible: Tensor | None) -> Any:
        """The mask of each kind of layer. Windows go by position, since a tree's slots are not its positions."""
        window = getattr(self.config, "sliding_window", None) or 2**31
        chunk = getattr(self.config, "attention_chunk_size", None) or 2**31
        limited = keys.shape[1] > min(window, chunk)
        if visible is None:
            if self._grouped and not limited:
                return None
            visible = queries[:, :, None] >= keys[:, None, :]
        if not limited:
            return additive(visible, self.embedding.dtype)
        limits: dict[str, Tensor | bool] = {
            "full_attention": True,
            "sliding_attention": queries[:, :, None] - keys[:, None, :] < window,
            "chunked_attention": queries[:, :, None] // chunk == keys[:, None, :] // chunk,
        }
        kinds = set(getattr(self.config, "layer_types", None) or ["sliding_attention"])
        masks = {kind: additive(visible & limits[kind], self.embedding.dtype) for kind in kinds}
        return masks if len(masks) > 1 else masks.popitem()[1]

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
        with self._as_stock():
            output = self.model.generate(
                tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=max_new_tokens, **sampling
            )
        return output[0, len(prompt) :].tolist()

    def stock_logits(self, tokens: Tensor, last: int = 0) -> Tensor:
        """The logits of transformers' own plain pass, at the `last` positions or at all."""
        keep = {"logits_to_keep": last} if last and self.model._supports_logits_to_keep() else {}
        with self._as_stock():
            return self.model(input_ids=tokens, use_cache=False, **keep).logits[:, -last:]

    @contextmanager
    def _as_stock(self) -> Iterator[None]:
        ours, self.config._attn_implementation = self.config._attn_implementation, self._stock_attention
        try:
            with with_forwards(dict.fromkeys(self._stand_ins)):
                yield
        finally:
            self.config._attn_implementation = ours
