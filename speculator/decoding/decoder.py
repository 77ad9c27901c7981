"""The decode loop."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fms_fsdp.backends.devices import upload
from fms_fsdp.base.generation import largest, within_top_p
from fms_fsdp.base.models.cache import KVCache
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.models.footprint import PREFILL_TOKENS
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.trace import FINAL
from fms_fsdp.errors import UserError
from speculator.decoding.costs import measure_costs, padded_size, run_tree
from speculator.decoding.drafting import Drafting, FrozenDrafter, Strategy
from speculator.drafters.interface import Drafter


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 128
    temperature: float = 0.0
    seed: int = 0
    top_p: float = 1.0
    top_k: int = 0  # below 1, all

    # True where a pick depends on those before it, so that a tree's nodes cannot all be picked at once.
    in_order: ClassVar[bool] = False

    def pick(self, logits: Tensor, position: int) -> int:
        return int(self._best(logits[None], [position]))

    def picker(self, logits: Tensor, positions: list[int]) -> Callable[[int], int]:
        """The token after each node of a tree. A GPU picks at all nodes together, so that the host waits once."""
        if logits.is_cpu or self.in_order:
            return lambda node: self.pick(logits[node], positions[node])
        return self._best(logits, positions).tolist().__getitem__

    def _best(self, logits: Tensor, positions: list[int]) -> Tensor:
        """The noise depends on the position alone, so a seed gives one text with any draft or none.

        With Gumbel noise, rounding matters only at a near-tie. A cumulative sum would move every rare token's place.
        """
        if self.temperature:
            noise = [_gumbel_noise(self.seed, position, logits.shape[1], logits.device) for position in positions]
            logits = self._likeliest(logits.double() / self.temperature) + torch.stack(noise)
        # torch's own is slow on a CPU.
        return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.max(-1).indices

    def _likeliest(self, logits: Tensor) -> Tensor:
        """In the order of vLLM and transformers: the temperature, then top-k, then top-p."""
        if self.top_k < 1 and self.top_p == 1:
            return logits
        best, tokens = largest(logits, self.top_k if self.top_k > 0 else logits.shape[1])
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens, within_top_p(best, self.top_p))


@lru_cache(32)  # the deeper positions of a tree come up again in the next
def _gumbel_noise(seed: int, position: int, size: int, device: torch.device) -> Tensor:
    return -upload(torch.from_numpy(np.random.default_rng([seed, position]).standard_exponential(size)), device).log()


@dataclass(frozen=True)
class Pass:
    """What one pass of the base model gave."""

    tokens: list[int]  # all but the last were drafted
    drafted: int  # the tree's size
    features: Tensor  # the drafter's input at the accepted positions


def speculative_strategy(
    base: BaseModel, drafter: Drafter, tree_size: int | None = None, draft_tokens: int | None = None
) -> Strategy:
    """The drafter together with lookup, in a tree of the given size or of whatever size pays here."""
    if tree_size is None and not base.rolls_back:  # then no pass can be timed
        tree_size = draft_tokens or drafter.shape.depth
    costs = measure_costs(base, drafter.aux_layers) if tree_size is None else [1.0] * (tree_size + 1)
    return Strategy(FrozenDrafter(drafter, base, draft_tokens), lookup=True, costs=costs, branches=base.fast_path)


def room_after(base: BaseDescription, prompt: list[int], max_new_tokens: int) -> int:
    if not prompt:
        raise UserError("The prompt is empty. Give it some text.")
    if len(prompt) >= base.context_length:
        raise UserError(
            f"The prompt has {len(prompt)} tokens, and the model's context is {base.context_length}. Shorten it."
        )
    return min(max_new_tokens, base.context_length - len(prompt))


def decode(base: BaseModel, strategy: Strategy, prompt: list[int], sampling: Sampling) -> Iterator[Pass]:
    """The passes that answer a prompt. The first reads the prompt, and each later one verifies a tree."""
    # Where a rejected draft cannot be taken back, none is made.
    strategy = strategy if base.rolls_back else Strategy()
    return base.inference_mode()(_decode)(base, strategy, prompt, sampling)


def _decode(base: BaseModel, strategy: Strategy, prompt: list[int], sampling: Sampling) -> Iterator[Pass]:
    end = len(prompt) + room_after(base, prompt, sampling.max_new_tokens)
    with base.borrowed_cache(end + padded_size(base, len(strategy.costs))) as cache:
        yield from _passes(base, strategy, prompt, sampling, cache, end)


def _passes(
    base: BaseModel, strategy: Strategy, prompt: list[int], sampling: Sampling, cache: KVCache, end: int
) -> Iterator[Pass]:
    drafting = Drafting(strategy)
    hidden, features = read_prompt(base, strategy, prompt, cache)
    first = sampling.pick(base.logits(hidden)[0], len(prompt))
    text, latest = [*prompt, first], Pass([first], 0, features)
    yield latest
    while len(text) < end and text[-1] not in base.end_tokens:
        tree, past = drafting.propose(text, latest.features, end - len(text) - 1), cache.length
        states = run_tree(base, tree, cache, strategy.aux_layers)
        logits = base.logits(states[FINAL][0, : len(tree.tokens)])
        path, tokens = tree.verify(sampling.picker(logits, [len(text) + depth for depth in tree.depths]))
        kept = next((count for count, token in enumerate(tokens, 1) if token in base.end_tokens), len(tokens))
        cache.keep_slots(past, [past + node for node in path[:kept]])
        accepted = upload(torch.tensor(path[:kept]), base.device)
        latest = Pass(tokens[:kept], len(tree.tokens) - 1, strategy.features(states)[0, accepted])
        text += latest.tokens
        yield latest


def read_prompt(base: BaseModel, strategy: Strategy, prompt: list[int], cache: KVCache) -> tuple[Tensor, Tensor]:
    """The last hidden state, and the drafter's features of all. A long prompt is read in parts."""
    tokens, positions, features = torch.tensor([prompt]), torch.arange(len(prompt)), []
    for part in positions.split(PREFILL_TOKENS):
        visible = (part[:, None] >= positions[: part[-1] + 1])[None] if cache.length else None
        states = base.run(tokens[:, part], part[None], visible, cache, strategy.aux_layers)
        features.append(strategy.features(states)[0])
    return states[FINAL][:, -1], torch.cat(features)


@torch.inference_mode()
def replay(strategy: Strategy, prompt: list[int], answer: list[int], features: Tensor) -> Iterator[Pass]:
    """The passes that `decode` would make to give a known answer, found without the base model.

    The text does not depend on the draft, so one answer and its features serve to score any strategy.
    """
    text, drafting, known = prompt + answer, Drafting(strategy), len(prompt) + 1
    latest = Pass(answer[:1], 0, features[: len(prompt)])
    yield latest
    while known < len(text):
        tree = drafting.propose(text[:known], latest.features, len(text) - known - 1)
        _, tokens = tree.verify(lambda node: text[known + tree.depths[node]])  # noqa: B023
        latest = Pass(tokens, len(tree.tokens) - 1, features[known - 1 :][: len(tokens)])
        known += len(tokens)
        yield latest


def tokens_of(passes: Iterable[Pass]) -> list[int]:
    return [token for made in passes for token in made.tokens]
