"""A drafter made ready to decode: its weights packed, its steps captured, and its likeliest tokens after each path."""

import copy
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.backends import backend_of
from fms_fsdp.backends.devices import upload
from fms_fsdp.backends.graphs import Graphs
from fms_fsdp.backends.layers import linear_layers, set_forwards
from fms_fsdp.backends.plain import Linear, Plain
from fms_fsdp.base.models.description import BaseDescription
from speculator.drafters.draft_cache import DraftCache
from speculator.drafters.interface import Drafter, State
from speculator.drafters.layers.embeddings import TokenMatrix
from speculator.drafters.layers.whitening import WhitenedLinear

Path = tuple[int, ...]  # the draft tokens from the root to a node
Guesses = dict[int, float]  # tokens, with their probabilities
# Steps that observe up to this many positions are captured. A GPU always observes so many, new or not, for one shape.
OBSERVED = 16
BEAM_WIDTH = 8
WORTH_ROUNDING = 2**17  # weights in a matrix; fewer are read in microseconds


class FrozenDrafter:
    """A frozen copy of a drafter, on the base model's device and kernels."""

    def __init__(self, drafter: Drafter, base: BaseDescription, depth: int | None = None) -> None:
        self.device, self.backend = base.device, backend_of(base.device)
        self.depth = depth or drafter.shape.depth
        self._original = drafter
        self._packed = self.backend.packs(torch.float32)
        self._dtype = base.embedding.dtype
        if self._packed and not self.backend.packs(self._dtype):
            self._dtype = torch.float32
        self.module = self._copy(self._dtype)
        self.heads: list[Linear] = [partial(F.linear, weight=head) for head in self.module.heads()]
        if self._packed:
            self.heads = _pack(self.module, self.backend)
        self._feature_width = len(drafter.aux_layers) * base.head.weight.shape[1]
        self._spare_caches: list[DraftCache] = []

    @cached_property
    def unrounded(self) -> Drafter:
        """The drafter with the weights that an engine gets, which packing does not keep."""
        return self._copy(torch.float32) if self._packed else self.module

    def _copy(self, dtype: torch.dtype) -> Drafter:
        module = copy.deepcopy(self._original).to(self.device, dtype).eval().requires_grad_(False)
        # Another depth keeps the weights, as in an engine. DFlash's block follows it.
        module.shape = replace(module.shape, depth=self.depth)
        return module

    def lend_cache(self, borrower: object) -> DraftCache:
        """For as long as the borrower lives. It then serves the next one, with the steps that were captured on it."""
        cache = self._spare_caches.pop() if self._spare_caches else DraftCache(self.backend.draft_cache_bucket)
        weakref.finalize(borrower, self._spare_caches.append, cache)
        return cache

    def guesser(self, cache: DraftCache, text: list[int], features: Tensor, breadth: int) -> "Guesser":
        """`features` end just before the text's last token, and cover at least what the cache has not observed."""
        return self._guesser(self._graphs if len(features) <= OBSERVED else None, cache, text, features, breadth)

    def _guesser(
        self, graphs: Graphs | None, cache: DraftCache, text: list[int], features: Tensor, breadth: int
    ) -> "Guesser":
        cache.move_to(len(text), features)
        guesser = (Beam if self.backend.is_asynchronous else Stepwise)(self.module, self.heads, graphs, cache, breadth)
        guesser.begin(upload(torch.tensor(text[-len(features) - 1 :]), self.device), features)
        return guesser

    @cached_property
    def _graphs(self) -> Graphs | None:
        """Checked on a text that goes on after the capture."""
        if not (graphs := self.backend.capture("Replaying the drafter's steps")):
            return None
        length, random = graphs.plain_runs + 5, torch.Generator()
        text = torch.randint(self.module.shape.vocab_size, [length + 1], generator=random).tolist()
        features = upload(torch.randn(length, self._feature_width, generator=random).to(self._dtype), self.device)

        def guess(how: Graphs | None) -> list[Tensor]:
            cache = DraftCache(self.backend.draft_cache_bucket)
            guessers = (self._guesser(how, cache, text[: at + 2], features[at, None], 2) for at in range(length))
            return [guesser.found["probabilities"].flatten() for guesser in guessers]

        return graphs.checked(guess)


def _pack(drafter: Drafter, backend: Plain) -> list[Linear]:
    """Put its layers on the backend's kernels, and give its heads. A draft need not be exact, and a step takes the time
    to read the weights, so they are rounded to 8 bits or to 16."""

    def quickest(weight: Tensor, bias: Tensor | None = None) -> Linear:
        return (backend.rounded_linear if weight.numel() >= WORTH_ROUNDING else backend.linear)(weight, bias)

    for layer in drafter.modules():
        if isinstance(layer, TokenMatrix):  # one matmul in place of two
            layer.weight.data = layer.multiplied_out().to(layer.weight)
            layer.frozen = None
        if isinstance(layer, WhitenedLinear):  # it magnifies its input's faintest directions, which 8 bits would lose
            weight = layer.multiplied_out()
            set_forwards({layer: backend.linear(weight.bfloat16().to(weight))})
    for tensor in *drafter.parameters(), *drafter.buffers():
        if tensor.ndim == 2:
            tensor.copy_(tensor.bfloat16())
    set_forwards(linear_layers(drafter, quickest))
    return [quickest(head) for head in drafter.heads()]


@dataclass
class Guesser(ABC):
    """A drafter's steps after one text."""

    drafter: Drafter
    heads: list[Linear]
    graphs: Graphs | None
    cache: DraftCache
    breadth: int

    @abstractmethod
    def begin(self, tokens: Tensor, features: Tensor) -> None:
        """Observe the end of the text."""

    @abstractmethod
    def after(self, paths: list[Path]) -> list[Guesses]:
        """The likeliest tokens after each path. Each must extend a path of the call before."""

    def _run(self, step: Callable[..., State], depth: int, *inputs: Tensor) -> None:
        def forward(positions: Tensor, *inputs: Tensor) -> State:
            self.cache.positions = positions
            return step(*inputs)

        cache = self.cache
        kind = depth, self.breadth, cache.span if cache.holds_keys else 0
        run = partial(self.graphs.run, forward, cache.graphs, kind, cache.positions) if self.graphs else step
        self.found = run(*inputs)

    def _advance(self, state: State, rows: Tensor, tokens: Tensor, depth: int) -> State:
        """The state of path `rows[i]` followed by `tokens[i]`, for each `i`, with the guesses after it."""
        chosen = {name: values[rows] for name, values in state.items() if name not in ("tokens", "probabilities")}
        return self._with_guesses(self.drafter.advance(self.cache, chosen, tokens, depth), depth)

    def _with_guesses(self, state: State, depth: int) -> State:
        logits = self.drafter.logits(state["output"], depth, self.heads)
        probabilities, places = logits.softmax(-1).topk(min(self.breadth, logits.shape[1]))
        tokens = self.drafter.vocabulary[places]
        return state | {"tokens": tokens, "probabilities": probabilities}


class Stepwise(Guesser):
    """Runs the drafter on just the paths that are asked for, a depth at a time. This suits a CPU."""

    def begin(self, tokens: Tensor, features: Tensor) -> None:
        self.paths: list[Path] = [()]
        self._run(lambda *text: self._with_guesses(self.drafter.begin(self.cache, *text), 0), 0, tokens, features)
        # All that later steps need, so that they come in fewer shapes.
        self.cache.positions = self.cache.positions[:, -2:]

    def after(self, paths: list[Path]) -> list[Guesses]:
        def step(chosen: Tensor, *state: Tensor) -> State:
            return self._advance(dict(zip(self.found, state)), chosen[0], chosen[1], depth)

        if depth := len(paths[0]):
            chosen = torch.tensor([[self.paths.index(path[:-1]) for path in paths], [path[-1] for path in paths]])
            self._run(step, depth, chosen, *self.found.values())
            self.paths = paths
        return [dict(zip(*row)) for row in zip(self.found["tokens"].tolist(), self.found["probabilities"].tolist())]


class Beam(Guesser):
    """Runs the drafter to its full depth on its own likeliest paths, so that a GPU needs only one host sync."""

    def begin(self, tokens: Tensor, features: Tensor) -> None:
        self._run(self._search, 0, tokens, features)

    def after(self, paths: list[Path]) -> list[Guesses]:
        return [self._guesses.get(path, {}) for path in paths]

    def _search(self, tokens: Tensor, features: Tensor) -> State:
        """[depth, path, guess]: its token, its probability, and its place among the next depth's paths or -1."""
        state = self._with_guesses(self.drafter.begin(self.cache, tokens, features), 0)
        found, reach = [], features.new_ones(1, dtype=torch.float32)
        for depth in range(1, self.drafter.shape.depth + 1):
            tokens, probabilities = state["tokens"], state["probabilities"]
            reach, kept = (reach[:, None] * probabilities).flatten().topk(min(BEAM_WIDTH, tokens.numel()))
            places = kept.new_full([tokens.numel()], -1).scatter_(0, kept, torch.arange(len(kept), device=kept.device))
            guesses = torch.stack([tokens.float(), probabilities, places.view_as(tokens).float()])
            found.append(F.pad(guesses, (0, 0, 0, BEAM_WIDTH - len(tokens))))
            if depth < self.drafter.shape.depth:
                state = self._advance(state, kept // tokens.shape[1], tokens.flatten()[kept], depth)
        return dict(zip(("tokens", "probabilities", "places"), torch.stack(found, dim=1)))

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
