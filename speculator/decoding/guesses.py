"""A drafter's likeliest next tokens after each path of a tree."""

import copy
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.base.description import BaseDescription
from fms_fsdp.base.graphs import CpuGraphs, CudaGraphs, Graphs
from fms_fsdp.base.kernels import can_pack, packed_layers, packed_linear, set_forwards
from fms_fsdp.cpu import library
from fms_fsdp.devices import upload
from fms_fsdp.mesh import fast_dtype
from speculator.drafters.draft_cache import DraftCache
from speculator.drafters.interface import Drafter, State

Path = tuple[int, ...]  # the drafted tokens from the root to a node
Guesses = dict[int, float]  # tokens, with their probabilities
Run = Callable[..., State]  # takes a function of tensors, what kind of step it is, and the tensors
BEAM_WIDTH = 8
# Steps that observe up to this many entries are captured. A GPU always observes so many, new or not, for one shape.
OBSERVED = 16
CACHE_BUCKET = {"cpu": 128, "cuda": 512}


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
        """For as long as the borrower lives. It then serves the next one, with the steps that were captured on it."""
        cache = self._spare_caches.pop() if self._spare_caches else DraftCache(CACHE_BUCKET[self.device.type])
        weakref.finalize(borrower, self._spare_caches.append, cache)
        return cache

    def guesser(self, cache: DraftCache, text: list[int], features: Tensor, breadth: int) -> "Stepwise | Beam":
        """`features` end just before the text's last token, and cover at least what the cache has not observed."""
        graphs = self._graphs if len(features) <= OBSERVED else None
        return self._guesser(graphs, cache, text, features, breadth)

    def _guesser(
        self, graphs: Graphs | None, cache: DraftCache, text: list[int], features: Tensor, breadth: int
    ) -> "Stepwise | Beam":
        def run(work: Callable[..., State], kind: Hashable, *inputs: Tensor) -> State:
            def forward(positions: Tensor, *inputs: Tensor) -> State:
                cache.positions = positions
                return work(*inputs)

            kind = kind, breadth, cache.span if cache.holds_keys else 0
            return graphs.run(forward, cache.graphs, kind, cache.positions, *inputs) if graphs else work(*inputs)

        cache.move_to(len(text), features)
        tokens = upload(torch.tensor(text[-len(features) - 1 :]), self.device)
        return (Stepwise if features.is_cpu else Beam)(self, run, cache, tokens, features, breadth)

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

    def likeliest(self, state: State, depth: int, count: int) -> State:
        """For each path, the likeliest next tokens and their probabilities."""
        logits = self.heads[min(depth, len(self.heads) - 1)](state["output"])
        probabilities, ids = logits.float().softmax(-1).topk(min(count, logits.shape[-1]))
        return {"tokens": self.module.vocabulary[ids], "probabilities": probabilities}

    def advance(self, cache: DraftCache, state: State, rows: Tensor, tokens: Tensor, depth: int) -> State:
        """The state of path `rows[i]` followed by `tokens[i]`, for each `i`."""
        return self.module.advance(cache, {name: values[rows] for name, values in state.items()}, tokens, depth)


class Stepwise:
    """Runs the drafter on just the paths that are asked for, a depth at a time. This suits a CPU."""

    def __init__(
        self, drafter: FrozenDrafter, run: Run, cache: DraftCache, tokens: Tensor, features: Tensor, breadth: int
    ) -> None:
        self.drafter, self.run, self.cache, self.breadth = drafter, run, cache, breadth
        self.rows: dict[Path, int] = {(): 0}
        self._step(lambda *inputs: drafter.module.begin(cache, *inputs), 0, tokens, features)
        cache.positions = cache.positions[:, -2:]  # all that later steps need, so that they come in fewer shapes

    def after(self, paths: list[Path]) -> list[Guesses]:
        """Each path must extend one of the call before."""
        if depth := len(paths[0]):
            chosen = torch.tensor([[self.rows[path[:-1]] for path in paths], [path[-1] for path in paths]])

            def advance(chosen: Tensor, *state: Tensor) -> State:
                return self.drafter.advance(self.cache, dict(zip(self.state, state)), chosen[0], chosen[1], depth)

            self._step(advance, depth, chosen, *self.state.values())
            self.rows = {path: row for row, path in enumerate(paths)}
        return [dict(zip(*row)) for row in zip(self.found["tokens"].tolist(), self.found["probabilities"].tolist())]

    def _step(self, work: Callable[..., State], depth: int, *inputs: Tensor) -> None:
        def with_guesses(*inputs: Tensor) -> State:
            state = work(*inputs)
            return state | self.drafter.likeliest(state, depth, self.breadth)

        self.state: State = self.run(with_guesses, depth, *inputs)
        self.found = {name: self.state.pop(name) for name in ("tokens", "probabilities")}


class Beam:
    """Runs the drafter to its full depth on its own likeliest paths, so that the host waits for a GPU only once."""

    def __init__(
        self, drafter: FrozenDrafter, run: Run, cache: DraftCache, tokens: Tensor, features: Tensor, breadth: int
    ) -> None:
        self.drafter, self.cache, self.breadth = drafter, cache, breadth
        self.found = run(self._search, "beam", tokens, features)

    def _search(self, tokens: Tensor, features: Tensor) -> State:
        """[depth, path, guess]: its token, its probability, and its place among the next depth's paths or -1."""
        state, depths = self.drafter.module.begin(self.cache, tokens, features), self.drafter.module.shape.depth
        found, reach = [], features.new_ones(1, dtype=torch.float32)
        for depth in range(depths):
            tokens, probabilities = self.drafter.likeliest(state, depth, self.breadth).values()
            reach, kept = (reach[:, None] * probabilities).flatten().topk(min(BEAM_WIDTH, tokens.numel()))
            places = kept.new_full([tokens.numel()], -1).scatter_(0, kept, torch.arange(len(kept), device=kept.device))
            guesses = torch.stack([tokens.float(), probabilities, places.view_as(tokens).float()])
            found.append(F.pad(guesses, (0, 0, 0, BEAM_WIDTH - len(tokens))))
            if depth + 1 < depths:
                rows = kept // tokens.shape[1]
                state = self.drafter.advance(self.cache, state, rows, tokens.flatten()[kept], depth + 1)
        return dict(zip(("tokens", "probabilities", "places"), torch.stack(found, dim=1)))

    def after(self, paths: list[Path]) -> list[Guesses]:
        return [self._guesses.get(path, {}) for path in paths]

    @cached_property
    def _guesses(self) -> dict[Path, Guesses]:
        guesses: dict[Path, Guesses] = {}
        paths: list[Path] = [()]
        for rows in torch.stack(list(self.found.values()), dim=-1).tolist():
            children = []
            for path, row in zip(paths, rows):
                guesses[path] = {int(token): probability for token, probability, _ in row}
                children += [(place, (*path, int(token))) for token, _, place in row if place >= 0]
            paths = [path for _, path in sorted(children)]
        return guesses
