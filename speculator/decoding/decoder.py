"""The decode loop."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fms_fsdp.backends import backend_of
from fms_fsdp.backends.devices import upload
from fms_fsdp.base.generation.sampling import largest, within_top_p
from fms_fsdp.base.models.cache import KVCache
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.models.footprint import PREFILL_TOKENS
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.trace import FINAL
from fms_fsdp.data.stream.images import with_placeholders
from fms_fsdp.errors import UserError
from speculator.decoding.drafting import Drafting, Strategy
from speculator.decoding.frozen_drafter import FrozenDrafter
from speculator.decoding.tree import measure_costs, padded_size
from speculator.drafters.interface import Drafter

# From the logits at a tree's nodes and their positions in the text, a function that gives the token after a node.
Picker = Callable[[Tensor, list[int]], Callable[[int], int]]


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 128
    temperature: float = 0.0
    seed: int = 0
    top_p: float = 1.0
    top_k: int = 0  # below 1, all

    def picker(self, logits: Tensor, positions: list[int]) -> Callable[[int], int]:
        """A GPU picks at all nodes together, in one host sync. A CPU picks only at those that are reached."""
        if backend_of(logits.device).is_asynchronous:
            return self._scores(logits, positions).max(-1).indices.tolist().__getitem__
        return lambda node: int(self._scores(logits[node, None], [positions[node]]).numpy().argmax())

    def _scores(self, logits: Tensor, positions: list[int]) -> Tensor:
        """The highest is the pick. The noise depends on the position alone, so a seed gives one text with any draft.

        With Gumbel noise, rounding matters only at a near-tie. A cumulative sum would move every rare token's place.
        """
        if not self.temperature:
            return logits
        logits, size = logits.double() / self.temperature, logits.shape[1]
        if self.top_k > 0 or self.top_p < 1:  # after the temperature, as in vLLM and transformers
            best, tokens = largest(logits, self.top_k if self.top_k > 0 else size)
            logits = torch.full_like(logits, -torch.inf).scatter_(1, tokens, within_top_p(best, self.top_p))
        return logits + torch.stack([_gumbel_noise(self.seed, position, size, logits.device) for position in positions])


@lru_cache(32)  # the deeper positions of a tree come up again in the next
def _gumbel_noise(seed: int, position: int, size: int, device: torch.device) -> Tensor:
    return -upload(torch.from_numpy(np.random.default_rng([seed, position]).standard_exponential(size)), device).log()


@dataclass(frozen=True)
class Pass:
    """What one forward pass of the base model gave."""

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


def decode(
    base: BaseModel, strategy: Strategy, prompt: list[int], sampling: Sampling, picker: Picker | None = None
) -> Iterator[Pass]:
    """The forward passes that answer a prompt. The first is the prefill, and each later one verifies a tree."""
    # Where a rejected draft cannot be taken back, none is made.
    strategy = strategy if base.rolls_back else Strategy()
    end = len(prompt) + room_after(base, prompt, sampling.max_new_tokens)
    return base.inference_mode()(_passes)(base, strategy, prompt, end, picker or sampling.picker)


def _passes(base: BaseModel, strategy: Strategy, prompt: list[int], end: int, picker: Picker) -> Iterator[Pass]:
    with base.borrowed_cache(end + padded_size(base, len(strategy.costs))) as cache:
        drafting = Drafting(strategy)
        hidden, features = _prefill(base, strategy, prompt, cache)
        latest = Pass([picker(base.logits(hidden), [len(prompt)])(0)], 0, features)
        text = with_placeholders(prompt) + latest.tokens
        yield latest
        while len(text) < end and text[-1] not in base.end_tokens:
            past = cache.length
            tree = drafting.propose(text, latest.features, end - len(text) - 1)
            states = tree.run(base, cache, strategy.aux_layers)
            logits = base.logits(states[FINAL][0, : len(tree.tokens)])
            path, tokens = tree.verify(picker(logits, [len(text) + depth for depth in tree.depths]))
            kept = next((count for count, token in enumerate(tokens, 1) if token in base.end_tokens), len(tokens))
            cache.keep_slots(past, [past + node for node in path[:kept]])
            accepted = upload(torch.tensor(path[:kept]), base.device)
            latest = Pass(tokens[:kept], len(tree.tokens) - 1, strategy.features(states)[0, accepted])
            text += latest.tokens
            yield latest


def _prefill(base: BaseModel, strategy: Strategy, prompt: list[int], cache: KVCache) -> tuple[Tensor, Tensor]:
    """The last hidden state, and the drafter's features of all. A long prompt goes in chunks."""
    tokens, positions = torch.tensor([prompt]), torch.arange(len(prompt))
    features = []
    for part in positions.split(PREFILL_TOKENS if base.splits_prompts else len(prompt)):
        visible = (part[:, None] >= positions[: part[-1] + 1])[None] if cache.length else None
        states = base.run(tokens[:, part], part[None], visible, cache, strategy.aux_layers)
        features.append(strategy.features(states)[0])
    return states[FINAL][:, -1], torch.cat(features)


@torch.inference_mode()
def replay(strategy: Strategy, prompt: list[int], answer: list[int], features: Tensor) -> Iterator[Pass]:
    """The passes that `decode` would make to give a known answer, found without the base model.

    The text does not depend on the draft, so one answer and its features serve to score any strategy.
    """
    drafting = Drafting(strategy)
    text, known = with_placeholders(prompt) + answer, len(prompt) + 1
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
