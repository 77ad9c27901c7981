"""A transformers model on the fast path."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, Cache

from fms_fsdp.backends.devices import is_out_of_memory
from fms_fsdp.backends.fast_paths import agrees, report_failure
from fms_fsdp.backends.flash import PackedRows
from fms_fsdp.backends.layers import with_forwards
from fms_fsdp.base.models.architecture import NEVER, head_width
from fms_fsdp.base.models.cache import KVCache
from fms_fsdp.base.models.fast_path import MOST_CAPTURED_TOKENS, FastPathModel, Visible, additive, attention, pages_of
from fms_fsdp.base.models.general import GeneralModel
from fms_fsdp.base.models.interface import Layout, States
from fms_fsdp.base.trace import FINAL

# All blocks share one compiled function for each kind of shape, though each has its own number.
COMPILER_SETTINGS = {"allow_unspec_int_on_nn_module": True, "recompile_limit": 64}
ATTENTION = "grouped"
AttentionInterface.register(ATTENTION, attention)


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


class StaticModel(FastPathModel, GeneralModel):
    # Added to the length that the cache reports, by the probe: a model must go by positions, and not by slots.
    phantom_slots = 0

    def __init__(self, name: str, model: Any, tokenizer: Any, layout: Layout) -> None:
        super().__init__(name, model, tokenizer, layout)
        parameters = inspect.signature(type(self.decoder).forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self.takes_our_attention = (
            model._supports_attention_backend
            and self.config._attn_implementation == "sdpa"
            and not getattr(self.config, "attn_logit_softcapping", None)
        )
        if self.takes_our_attention:
            widths = map(head_width, self.config.per_layer_config)
            self.skips_hidden_slots = self.backend.skips_hidden_slots(widths, self.embedding.dtype)
        self._compiled: dict[nn.Module, Callable[..., Any]] = {}

    def compile(self) -> None:
        if not (self.backend.compiles_base_model and self.layout.is_whole):
            return

        def compiled_states() -> list[Tensor]:
            self._compiled = {block: torch.compile(block.forward) for block in self.blocks}
            return self._sample_states()

        if not agrees("Compiling the base model", compiled_states, self._sample_states):
            self._compiled = {}
        self._spare_cache = None
        vars(self).pop("graphs", None)  # so that they are checked again, on these kernels

    def _eager_pass(self, *arguments: Any) -> States:  # type: ignore[override]
        """A new shape compiles anew, and that can fail long after the first check."""
        try:
            return super()._eager_pass(*arguments)
        except Exception as failure:
            if not self._compiled or is_out_of_memory(failure):
                raise
            report_failure("Compiling the base model", failure)
            self._compiled = {}
        return super()._eager_pass(*arguments)

    def _sample_states(self) -> list[Tensor]:
        tokens, documents = self._sample()
        positions = torch.arange(tokens.shape[1]).expand_as(tokens)
        cache = self.new_cache(tokens.shape[1])
        states = [self.read(tokens, documents, tokens >= 0).states[FINAL]]
        for part in slice(-1), slice(-1, None):
            states.append(self.run(tokens[:, part], positions[:, part], None, cache)[FINAL])
        return [torch.cat(states, dim=1)]

    @property
    def longest_read(self) -> int:
        return max(min(super().longest_read, self._longest_flash), self.backend.prefill_tokens)

    @property
    def _longest_flash(self) -> int:
        """The flash kernel knows no chunks."""
        return self._length("attention_chunk_size") if self.takes_our_attention else 0

    def _length(self, setting: str) -> int:
        return getattr(self.config, setting, None) or NEVER

    @property
    def _layer_types(self) -> list[str]:
        return getattr(self.config, "layer_types", None) or ["sliding_attention"] * len(self.blocks)

    def _forward(self, tokens: Tensor, positions: Tensor, visible: Visible, cache: KVCache | None) -> Tensor:
        if isinstance(visible, PackedRows):
            if tokens.shape[1] <= self._longest_flash:
                return self._forward_flash(tokens, positions, visible)
            visible = visible.mask
        adapter = None if cache is None else CacheAdapter(cache, self.phantom_slots + cache.length - tokens.shape[1])
        masks = self._masks(positions, positions if cache is None else cache.positions, visible)
        arguments = {"attention_mask": masks, "position_ids": positions, self._cache_name: adapter}
        arguments |= {"pages": pages} if (pages := pages_of(cache)) else {}
        # The host starts eager blocks sooner, and a prompt is waited for.
        is_prompt = cache is not None and (cache.length == tokens.shape[1] or tokens.shape[1] > MOST_CAPTURED_TOKENS)
        with self._our_code(compiled=not is_prompt):
            return self.decoder(input_ids=tokens, use_cache=cache is not None, **arguments)[0]

    def _forward_flash(self, tokens: Tensor, positions: Tensor, rows: PackedRows) -> Tensor:
        rows.windows.clear()
        with self._our_code(compiled=True):
            hidden = self.decoder(input_ids=tokens, position_ids=positions, use_cache=False, packed_rows=rows)[0]
        window = self._length("sliding_window")
        if window < self.context_length and rows.windows.count(window) != self._layer_types.count("sliding_attention"):
            raise ValueError("its layers do not pass on their sliding window")
        return hidden

    @contextmanager
    def _our_code(self, compiled: bool) -> Iterator[None]:
        """Our attention, and any compiled blocks."""
        with ExitStack() as stack:
            if self.takes_our_attention:
                stack.callback(setattr, self.config, "_attn_implementation", self.config._attn_implementation)
                self.config._attn_implementation = ATTENTION
            if compiled and self._compiled:
                stack.enter_context(with_forwards(self._compiled))
                stack.enter_context(torch._dynamo.config.patch(COMPILER_SETTINGS))
            yield

    def _masks(self, queries: Tensor, keys: Tensor, visible: Tensor | None) -> Any:
        """The mask of each kind of layer. Windows go by position, since a tree's slots are not its positions."""
        window, chunk = self._length("sliding_window"), self._length("attention_chunk_size")
        limited = keys.shape[1] > min(window, chunk)
        if visible is None:
            if self.takes_our_attention and not limited:
                return None
            visible = queries[:, :, None] >= keys[:, None, :]
        if not limited:
            return additive(visible, self.embedding.dtype)
        limits: dict[str, Tensor | bool] = {
            "full_attention": True,
            "sliding_attention": queries[:, :, None] - keys[:, None, :] < window,
            "chunked_attention": queries[:, :, None] // chunk == keys[:, None, :] // chunk,
        }
        masks = {kind: additive(visible & limits[kind], self.embedding.dtype) for kind in set(self._layer_types)}
        return masks if len(masks) > 1 else masks.popitem()[1]
