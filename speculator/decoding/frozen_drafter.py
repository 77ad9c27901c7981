"""A drafter made ready to decode: its weights packed, and its steps captured."""

import copy
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.backends.devices import fast_dtype, upload
from fms_fsdp.backends.graphs import CpuGraphs, CudaGraphs, Graphs
from fms_fsdp.backends.kernels import Linear, can_pack, packed_layers, packed_linear, rounded_linear, set_forwards
from fms_fsdp.backends.x86 import library
from fms_fsdp.base.models.description import BaseDescription
from speculator.decoding.guesses import Beam, Steps, Stepwise
from speculator.drafters.draft_cache import DraftCache
from speculator.drafters.interface import Drafter, State
from speculator.drafters.layers.embeddings import TokenMatrix
from speculator.drafters.layers.whitening import WhitenedLinear

# Steps that observe up to this many entries are captured. A GPU always observes so many, new or not, for one shape.
OBSERVED = 16
CACHE_BUCKET = {"cpu": 128, "cuda": 512}
WORTH_ROUNDING = 2**17  # weights in a matrix; fewer are read in microseconds


class FrozenDrafter:
    """A frozen copy of a drafter, on the base model's device and kernels."""

    def __init__(self, drafter: Drafter, base: BaseDescription, depth: int | None = None) -> None:
        packed, dtype = can_pack(base.device), base.embedding.dtype
        if packed and dtype != fast_dtype(base.device):  # the CPU has no kernel for it
            dtype = torch.float32
        self.module = copy.deepcopy(drafter).to(base.device, dtype).eval().requires_grad_(False)
        # Another depth keeps the weights, as in an engine. DFlash's block follows it.
        self.module.shape = replace(drafter.shape, depth=depth or drafter.shape.depth)
        self.heads = _pack(self.module) if packed else [partial(F.linear, weight=x) for x in self.module.heads()]
        self.device, self._dtype = base.device, dtype
        self._feature_width = len(drafter.aux_layers) * base.head.weight.shape[1]
        self._spare_caches: list[DraftCache] = []

    def lend_cache(self, borrower: object) -> DraftCache:
        """For as long as the borrower lives. It then serves the next one, with the steps that were captured on it."""
        cache = self._spare_caches.pop() if self._spare_caches else DraftCache(CACHE_BUCKET[self.device.type])
        weakref.finalize(borrower, self._spare_caches.append, cache)
        return cache

    def guesser(self, cache: DraftCache, text: list[int], features: Tensor, breadth: int) -> Stepwise | Beam:
        """`features` end just before the text's last token, and cover at least what the cache has not observed."""
        graphs = self._graphs if len(features) <= OBSERVED else None
        return self._guesser(graphs, cache, text, features, breadth)

    def _guesser(
        self, graphs: Graphs | None, cache: DraftCache, text: list[int], features: Tensor, breadth: int
    ) -> Stepwise | Beam:
        def run(work: Callable[..., State], kind: Hashable, *inputs: Tensor) -> State:
            def forward(positions: Tensor, *inputs: Tensor) -> State:
                cache.positions = positions
                return work(*inputs)

            kind = kind, breadth, cache.span if cache.holds_keys else 0
            return graphs.run(forward, cache.graphs, kind, cache.positions, *inputs) if graphs else work(*inputs)

        cache.move_to(len(text), features)
        tokens = upload(torch.tensor(text[-len(features) - 1 :]), self.device)
        steps = Steps(self.module, self.heads, cache, breadth)
        return (Stepwise if features.is_cpu else Beam)(steps, run, tokens, features)

    @cached_property
    def _graphs(self) -> Graphs | None:
        """Checked on a text that goes on after the capture."""
        if self.device.type == "cpu" and not library.KERNELS:
            return None
        graphs = (CudaGraphs if self.device.type == "cuda" else CpuGraphs)("Replaying the drafter's steps")
        length, random = graphs.plain_runs + 5, torch.Generator()
        text = torch.randint(self.module.shape.vocab_size, [length + 1], generator=random).tolist()
        features = upload(torch.randn(length, self._feature_width, generator=random).to(self._dtype), self.device)

        def guess(how: Graphs | None) -> list[Tensor]:
            cache = DraftCache(CACHE_BUCKET[self.device.type])
            guessers = (self._guesser(how, cache, text[: at + 2], features[at, None], 2) for at in range(length))
            return [guesser.found["probabilities"].flatten() for guesser in guessers]

        return graphs.checked(guess)


def _pack(drafter: Drafter) -> list[Linear]:
    """Put its layers on the CPU's kernels, and give its heads. A draft need not be exact, and a step takes the time to
    read the weights, so they are rounded to 8 bits or to 16."""
    for layer in drafter.modules():
        if isinstance(layer, TokenMatrix):  # one product in place of two
            layer.weight.data, layer.frozen = layer.multiplied_out().to(layer.weight), None
        if isinstance(layer, WhitenedLinear):  # it magnifies its input's faintest directions, which 8 bits would lose
            weight = layer.multiplied_out()
            set_forwards({layer: packed_linear(weight.bfloat16().to(weight))})
    for tensor in *drafter.parameters(), *drafter.buffers():
        if tensor.ndim == 2:
            tensor.copy_(tensor.bfloat16())
    set_forwards(packed_layers(drafter, _quickest))
    return [_quickest(head) for head in drafter.heads()]


def _quickest(weight: Tensor, bias: Tensor | None = None) -> Linear:
    return (rounded_linear if weight.numel() >= WORTH_ROUNDING else packed_linear)(weight, bias)
