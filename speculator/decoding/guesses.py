"""A drafter's likeliest next tokens after each path of a tree."""

import copy
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.base.description import BaseDescription
from fms_fsdp.base.graphs import CudaGraphs, Graphs
from fms_fsdp.base.kernels import can_pack, packed_layers, packed_linear, set_forwards
from fms_fsdp.devices import upload
from fms_fsdp.mesh import fast_dtype
from speculator.drafters.draft_cache import DraftCache
from speculator.drafters.interface import Drafter, State

Path = tuple[int, ...]  # the drafted tokens from the root to a node
Guesses = dict[int, float]  # tokens, with their probabilities
BEAM_WIDTH = 8
# A GPU observes the text's last entries, new or not, and reads the cache in buckets. So its steps have one shape.
OBSERVED, CACHE_BUCKET = {"cpu": 0, "cuda": 16}, {"cpu": 1, "cuda": 512}


class FrozenDrafter:
    """A frozen copy of a drafter, on the base model's device and kernels."""

    def __init__(self, drafter: Drafter, base: BaseDescription, depth: int | None = None) -> None:
        packed, dtype = can_pack(base.device), base.embedding.dtype
        if packed and dtype != fast_dtype(base.device):  # the CPU has no kernel for it
            dtype = torch.float32
        self.module = copy.deepcopy(drafter).to(base.device, dtype).eval().requires_grad_(False)
        # Another depth keeps the weights, as in an engine. DFlash's block follows it.
        self.module.shape = replace(drafter.shape, depth=depth or drafter.shape.depth)
        if packed:  # a draft need not be exact, and weights that fit 16 bits are read in half the time
            for tensor in *self.module.parameters(), *self.module.buffers():
                if tensor.ndim == 2:
                    tensor.copy_(tensor.bfloat16())
        self.heads: list[Callable[[Tensor], Tensor]] = [
            packed_linear(head) if packed else partial(F.linear, weight=head) for head in self.module.heads()
        ]
        if packed:
            set_forwards(packed_layers(self.module))
        self.device, self._dtype = base.device, dtype
        self._feature_width = len(drafter.taps) * base.head.weight.shape[1]
        self._spare_caches: list[DraftCache] = []

    def lend_cache(self, borrower: object) -> DraftCache:
        """For as long as the borrower lives. A GPU's then serves the next one, with the steps captured on it."""
        cache = self._spare_caches.pop() if self._spare_caches else DraftCache(CACHE_BUCKET[self.device.type])
        if self.device.type == "cuda":
            weakref.finalize(borrower, self._spare_caches.append, cache)
        return cache

    def guesser(self, cache: DraftCache, text: list[int], features: Tensor, breadth: int) -> "Stepwise | Beam":
        """`features` end just before the text's last token, and cover at least what the cache has not observed."""
        cache.move_to(len(text), features)
        tokens = upload(torch.tensor(text[-len(features) - 1 :]), self.device)
        if features.is_cpu:
            return Stepwise(self, cache, self.module.begin(cache, tokens, features), breadth)
        graphs = self._graphs if len(features) == OBSERVED["cuda"] else None
        return Beam(self._search(graphs, cache, tokens, features, breadth))

    def _search(
        self, graphs: Graphs | None, cache: DraftCache, tokens: Tensor, features: Tensor, breadth: int
    ) -> Tensor:
        def search(positions: Tensor, tokens: Tensor, features: Tensor) -> dict[str, Tensor]:
            cache.positions = positions
            return {"beam": Beam.search(self, cache, self.module.begin(cache, tokens, features), breadth)}

        inputs = cache.positions, tokens, features
        return (graphs.run(search, cache.graphs, breadth, *inputs) if graphs else search(*inputs))["beam"]

    @cached_property
    def _graphs(self) -> Graphs | None:
        """Checked on a text that goes on after the capture."""
        graphs, count, random = CudaGraphs("Replaying the drafter's CUDA graph"), OBSERVED["cuda"], torch.Generator()
        length = count + graphs.plain_runs + 3
        text = upload(torch.randint(self.module.shape.vocab_size, [length], generator=random), self.device)
        states = upload(torch.randn(length, self._feature_width, generator=random).to(self._dtype), self.device)

        def search(how: Graphs | None) -> list[Tensor]:
            cache, found = DraftCache(CACHE_BUCKET["cuda"]), []
            for start in range(length - count):
                features = states[start:][:count]
                cache.move_to(start + count + 1, features)
                found.append(self._search(how, cache, text[start:][: count + 1], features, 2)[..., 1].flatten(1))
            return found

        return graphs.checked(search)

    def likeliest(self, state: State, depth: int, count: int) -> tuple[Tensor, Tensor]:
        """For each path, the likeliest next tokens and their probabilities."""
        logits = self.heads[min(depth, len(self.heads) - 1)](state["output"])
        probabilities, ids = logits.float().softmax(-1).topk(min(count, logits.shape[-1]))
        return self.module.vocabulary[ids], probabilities

    def advance(self, cache: DraftCache, state: State, rows: Tensor, tokens: Tensor, depth: int) -> State:
        """The state of path `rows[i]` followed by `tokens[i]`, for each `i`."""
        return self.module.advance(cache, {name: values[rows] for name, values in state.items()}, tokens, depth)


class Stepwise:
    """Runs the drafter on just the paths that are asked for, a depth at a time. This suits a CPU."""

    def __init__(self, drafter: FrozenDrafter, cache: DraftCache, state: State, breadth: int) -> None:
        self.drafter, self.cache, self.state, self.breadth = drafter, cache, state, breadth
        self.rows: dict[Path, int] = {(): 0}

    def after(self, paths: list[Path]) -> list[Guesses]:
        """Each path must extend one of the call before."""
        if depth := len(paths[0]):
            rows, tokens = torch.tensor([(self.rows[path[:-1]], path[-1]) for path in paths]).T
            self.state = self.drafter.advance(self.cache, self.state, rows, tokens, depth)
            self.rows = {path: row for row, path in enumerate(paths)}
        tokens, probabilities = self.drafter.likeliest(self.state, depth, self.breadth)
        return [dict(zip(*row)) for row in zip(tokens.tolist(), probabilities.tolist())]


class Beam:
    """Runs the drafter to its full depth on its own likeliest paths, so that the host waits for a GPU only once."""

    def __init__(self, found: Tensor) -> None:
        self.guesses: dict[Path, Guesses] = {}
        paths: list[Path] = [()]
        for guesses in found.tolist():
            children = []
            for path, row in zip(paths, guesses):
                self.guesses[path] = {int(token): probability for token, probability, _ in row}
                children += [(rank, (*path, int(token))) for token, _, rank in row if rank >= 0]
            paths = [path for _, path in sorted(children)]

    @staticmethod
    def search(drafter: FrozenDrafter, cache: DraftCache, state: State, breadth: int) -> Tensor:
        """[depth, path, guess, 3]: a token, its probability, and its place among the next depth's paths or -1."""
        found, reach, last = [], state["output"].new_ones(1, dtype=torch.float32), drafter.module.shape.depth - 1
        for depth in range(last + 1):
            tokens, probabilities = drafter.likeliest(state, depth, breadth)
            reach, kept = (reach[:, None] * probabilities).flatten().topk(min(BEAM_WIDTH, tokens.numel()))
            places = kept.new_full([tokens.numel()], -1).scatter_(0, kept, torch.arange(len(kept), device=kept.device))
            guesses = torch.stack([tokens.float(), probabilities, places.view_as(tokens).float()], dim=-1)
            found.append(F.pad(guesses, (0, 0, 0, 0, 0, BEAM_WIDTH - len(guesses))))
            if depth < last:
                state = drafter.advance(cache, state, kept // tokens.shape[1], tokens.flatten()[kept], depth + 1)
        return torch.stack(found)

    def after(self, paths: list[Path]) -> list[Guesses]:
        return [self.guesses.get(path, {}) for path in paths]
