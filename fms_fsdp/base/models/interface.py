"""What every way of running the frozen model gives, and what they share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from fms_fsdp.backends import backend_of
from fms_fsdp.backends.fast_paths import agrees
from fms_fsdp.backends.graphs import Graphs
from fms_fsdp.backends.layers import linear_layers, with_forwards
from fms_fsdp.backends.plain import Linear, Plain
from fms_fsdp.base.models.architecture import active_parameters
from fms_fsdp.base.models.cache import KVCache
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.models.footprint import Footprint
from fms_fsdp.base.trace import FINAL, Trace
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World

States = dict[int, Tensor]  # by layer
# Rounding to 8 bits moves SmolLM2's states on random tokens by 6%.
INT8_TOLERANCE, INT8_SAMPLE_TOKENS = 0.2, 32


@dataclass(frozen=True)
class Layout:
    """How the model lies over the ranks, which decides what they must do together."""

    world: World
    # Its passes hold collectives: all ranks make the same number of them.
    lockstep: bool = False
    # Runs of this many consecutive ranks each hold one model between them, and must feed it the same input.
    tp_size: int = 1
    # Its blocks wait on the host, and come to the device for each pass.
    offloaded: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether all its weights stay on this rank's device."""
        return not (self.lockstep or self.offloaded)

    def packs(self, dtype: torch.dtype) -> bool:
        """Whether its linear layers get a second copy of their weights, laid out for the backend's kernel."""
        return not self.lockstep and backend_of(self.world.device).packs(dtype)


class BaseModel(BaseDescription, ABC):
    """A frozen causal model. A subclass sets the attributes."""

    module: nn.Module
    decoder: Any  # all of it but the LM head
    blocks: Sequence[nn.Module]
    output_layer: nn.Module
    layout: Layout
    # It runs on our static cache, and takes packed rows, shared prefixes and trees.
    fast_path = False
    # Its attention reads a pool of pages where they lie, so a batch is sized by what its rows use.
    reads_pages = False
    # Rejected drafts can be taken back out of its cache.
    rolls_back = True
    # A text that is run in parts gets the states of one pass over it all.
    continues_cache: bool
    # A prompt may be run in parts.
    splits_prompts = True
    # Loads its twin for texts with images, if it may have one.
    load_twin: Callable[[Any], "BaseModel"] | None = None
    # What captures its passes, if anything.
    graphs: Graphs | None = None
    _cache_dtype: torch.dtype | None = None  # where attention reads a cache of any precision
    _spare_cache: KVCache | None = None
    _round = 0  # while ranks are kept in step, they agree to go on after so many passes
    _passes = 0
    _twin: "BaseModel | None" = None

    @abstractmethod
    def new_cache(self, capacity: int) -> KVCache: ...

    @abstractmethod
    def run(
        self,
        tokens: Tensor,
        positions: Tensor,
        visible: Tensor | None = None,
        cache: KVCache | None = None,
        layers: Iterable[int] = (),
    ) -> States:
        """One forward pass: the hidden states at FINAL and at `layers`.

        `visible` is [rows, queries, keys], over the cached slots and then the new ones. None stands for a plain
        causal pass, and is allowed for a first pass or for a single token.
        """

    @abstractmethod
    def read(self, tokens: Tensor, documents: Tensor, mask: Tensor, layers: Iterable[int] = ()) -> Trace:
        """The trace of packed rows, of which a few are run at a time. No document sees another."""

    def seeing(self, needed: bool = True) -> "BaseModel":
        """The model to run, by whether any text has images. Under a sharded model all ranks call this together."""
        if self.load_twin and (self.layout.world.any(needed) if self.layout.lockstep else needed):
            self._twin = self._twin or self.load_twin(self)
            return self._twin
        if needed and self.splits_prompts:
            raise UserError(f"The data has images, which {self.name} does not read, or not through --model_arch.")
        return self

    def encode_images(self, prompt: Sequence[int]) -> None:
        """Now, so that no pass that is timed has to."""

    @property
    def longest_read(self) -> int:
        """The longest row that `read` should be given: under a mask, it costs the square of its length."""
        return self.backend.prefill_tokens

    @cached_property
    def backend(self) -> Plain:
        return backend_of(self.device)

    @cached_property
    def kernels(self) -> dict[nn.Module, Linear]:
        """What layers run in place of their own code, during our passes and at no other time."""
        if self.layout.packs(self.embedding.dtype):
            return self._linear_kernels(self.backend.linear)
        return self.backend.fused_layers(self.decoder)

    def _linear_kernels(self, linear: Callable[..., Linear]) -> dict[nn.Module, Linear]:
        return linear_layers(self.decoder, linear) | {self.output_layer: linear(self.head.weight, self.head.bias)}

    @contextmanager
    def _passing(self, layers: Iterable[int]) -> Iterator[States]:
        """Around each eager forward pass. Collects the inputs of these blocks."""
        states: States = {}

        def keep(layer: int, _block: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
            states[layer] = args[0] if args else kwargs["x" if "x" in kwargs else "hidden_states"]  # x in ibm-fms

        if self._round and self._passes % self._round == 0:
            self.layout.world.any(True)
        self._passes += 1
        with with_forwards(self.kernels), ExitStack() as hooks:
            for layer in set(layers) - {FINAL}:
                hook = self.blocks[layer].register_forward_pre_hook(partial(keep, layer), with_kwargs=True)
                hooks.enter_context(hook)
            yield states

    @contextmanager
    def in_step(self, passes_per_round: int = 1) -> Iterator[None]:
        """For work in which ranks make different numbers of passes. A tensor-parallel group's never do.

        Every pass gathers weights from all ranks, so a rank that has finished makes empty passes until all have.
        """
        if self._round or not self.layout.lockstep or self.layout.tp_size > 1:
            yield
            return
        self._round, self._passes = passes_per_round, 0
        try:
            yield
        finally:
            self._round = 0
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        while self._passes % passes_per_round or self.layout.world.any(False):
            self.run(token, token)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.finish(self.kernels.get(self.output_layer, self.output_layer)(hidden))

    def compile(self) -> None:
        """Compile its blocks, where that pays."""

    def in_8_bits(self) -> "BaseModel":
        """A twin that is quicker on a batch and not exact, or the model itself where the backend has none."""
        if not (self.layout.packs(self.embedding.dtype) and self.backend.has_int8(self.head.weight)):
            return self
        twin = copy.copy(self)
        twin.kernels = self._linear_kernels(self.backend.rounded_linear)
        twin._cache_dtype = torch.bfloat16  # a batch's attention takes the time to read its cache
        twin._spare_cache = None
        tokens = self._sample()[0].view(1, -1)[:, : min(INT8_SAMPLE_TOKENS, self.context_length)]

        def states(model: BaseModel) -> list[Tensor]:
            length = tokens.shape[1]
            return [model.run(tokens, torch.arange(length)[None], None, model.new_cache(length))[FINAL]]

        is_close = agrees("The model in 8 bits", partial(states, twin), partial(states, self), INT8_TOLERANCE)
        return twin if is_close else self

    def _sample(self) -> tuple[Tensor, Tensor]:
        """Tokens and documents for checking a kernel. The documents are short, so that a leak changes most tokens."""
        documents = torch.stack([torch.arange(24) // 5, torch.arange(24) // 7])
        random = torch.Generator().manual_seed(0)
        return torch.randint(len(self.embedding), documents.shape, generator=random), documents

    def _blank_states(self, layers: Iterable[int], *shape: int) -> States:
        return {layer: self.embedding.new_zeros(*shape, self.head.weight.shape[1]) for layer in {FINAL, *layers}}

    @contextmanager
    def borrowed_cache(self, capacity: int) -> Iterator[KVCache]:
        """For one row. A cache with captured passes is kept, so that the next borrower need not capture them again."""
        cache, self._spare_cache = self._spare_cache, None
        if cache is None or cache.capacity < capacity:
            cache = self.new_cache(capacity)
        yield cache
        if cache.graphs:
            cache.keep_slots(0, [])
            self._spare_cache = cache

    @property
    def footprint(self) -> Footprint:
        where = self.embedding.dtype, self.device, self.layout.tp_size
        return Footprint(self.config, *where, self.fast_path, self.reads_pages, self._cache_dtype)

    def stock_generate(
        self, prompt: list[int], max_new_tokens: int, temperature: float, top_p: float = 1, top_k: int = 0
    ) -> list[int] | None:
        """The new tokens from transformers' own `generate`, or None where this model or layout has none."""
        return None

    @property
    def active_parameters(self) -> float:
        """Those of the blocks that a token passes through, over all ranks."""
        return self.layout.tp_size * active_parameters(self.config, self.blocks)

    def share_weights(self, description: BaseDescription) -> None:
        """Use the embedding and head that were loaded for this model's description, and free its own."""
        for own, loaded in (self.embedding, description.embedding), (self.head.weight, description.head.weight):
            whole = [p for p in self.module.parameters() if type(p) is nn.Parameter and p.device == own.device]
            for tensor in [p for p in whole if p.is_set_to(own)]:
                tensor.data = loaded
        self.embedding, self.head = description.embedding, description.head

    def inference_mode(self) -> Any:
        """A decorator for many small passes. Inference mode spares much overhead, but sharded models fail in it."""
        return torch.no_grad() if self.layout.lockstep else torch.inference_mode()
