"""Batched sampling from the frozen model, keeping the hidden states that it makes on the way."""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fms_fsdp.backends.devices import free_memory, is_out_of_memory, upload
from fms_fsdp.base.models.cache import KVCache
from fms_fsdp.base.models.footprint import PREFILL_TOKENS, generation_budget
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.prefill import load_prefixes
from fms_fsdp.base.trace import FINAL, Trace

log = logging.getLogger(__name__)
# A request that takes over a finished row runs its prompt a token at a time, so only this many may be its own.
LONGEST_REFILL = 48
SAMPLED = -1


@dataclass(frozen=True)
class Turn:
    """Tokens that are given, then tokens that the model samples until it ends them or reaches the limit.

    The next turn's given tokens take the place of the token that ended this one. If it has none, the request ends.
    """

    given: Sequence[int]
    limit: int
    temperature: float = 1.0
    counts: bool = True  # whether the sampled tokens are training targets
    stop: frozenset[int] = frozenset()  # tokens that end it, besides the model's end tokens


@dataclass(frozen=True)
class Request:
    """One row to generate. Its samples depend on its seed alone, not on its batch or its rank."""

    turns: Sequence[Turn]
    seed: Sequence[int]
    cuts: tuple[int, ...] = ()  # where the prefixes end that its prompt shares with many others

    @property
    def prompt(self) -> Sequence[int]:
        return self.turns[0].given

    @property
    def most_new_tokens(self) -> int:
        return sum(len(turn.given) + turn.limit for turn in self.turns) - len(self.prompt)


class RequestTable:
    """The requests laid out as steps, one for each token that they may add, so that the host decides nothing.

    A row's `step` indexes its steps. Past its last come steps that add nothing.
    """

    def __init__(self, requests: Sequence[Request], end_tokens: frozenset[int], device: torch.device) -> None:
        self.finished = max(request.most_new_tokens for request in requests)
        shape = len(requests), self.finished + 1
        stops = [sorted(end_tokens | turn.stop) for request in requests for turn in request.turns]
        given, counts, temperature = np.full(shape, SAMPLED), np.zeros(shape, bool), np.ones(shape, np.float32)
        following, after_stop = np.full(shape, self.finished), np.full(shape, self.finished)
        stop = np.full((*shape, max(map(len, stops))), SAMPLED)
        for row, request in enumerate(requests):
            at = 0
            for number, turn in enumerate(request.turns):
                tokens = turn.given if number else ()
                ends = sorted(end_tokens | turn.stop)
                given[row, at : at + len(tokens)] = tokens
                sampled = row, slice(at + len(tokens), at + len(tokens) + turn.limit)
                counts[sampled] = turn.counts
                temperature[sampled] = turn.temperature
                stop[sampled][:, : len(ends)] = ends
                at = sampled[1].stop
                if any(len(later.given) for later in request.turns[number + 1 : number + 2]):
                    after_stop[sampled] = at
            following[row, : at - 1] = np.arange(1, at)
        uniform = np.stack([np.random.default_rng(list(request.seed)).random(shape[1]) for request in requests])
        arrays = given, counts, temperature, following, after_stop, stop, uniform.astype(np.float32)
        self.given, self.counts, self.temperature, self.following, self.after_stop, self.stop, self.uniform = (
            upload(torch.from_numpy(array), device) for array in arrays
        )

    def advance(self, rows: Tensor, step: Tensor, samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's next token, whether it counts, and the row's next step."""
        stopped = (self.stop[rows, step] == samples[:, None]).any(-1)
        jumped = torch.where(stopped, self.after_stop[rows, step], step)
        given = self.given[rows, jumped]
        sampled = given == SAMPLED
        return torch.where(sampled, samples, given), sampled & self.counts[rows, step], self.following[rows, jumped]


def largest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` of each row, several times quicker: the largest lie in the blocks with the largest maxima."""
    size = math.gcd(logits.shape[1], 64)
    if count * size >= logits.shape[1]:
        return logits.topk(min(count, logits.shape[1]))
    blocks = logits.unflatten(1, (-1, size)).amax(-1).topk(count).indices
    tokens = (blocks[..., None] * size + torch.arange(size, device=logits.device)).flatten(1)
    best, places = logits.gather(1, tokens).topk(count)
    return best, tokens.gather(1, places)


def within_top_p(best: Tensor, top_p: float) -> Tensor:
    """Descending logits, with -inf for those after the first ones that together hold `top_p` of the probability."""
    if top_p == 1:
        return best
    probabilities = best.softmax(-1)
    return best.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, -torch.inf)


def sample_top_k(logits: Tensor, temperatures: Tensor, uniforms: Tensor, top_k: int, top_p: float = 1) -> Tensor:
    """One token for each row, by inverting its distribution at a uniform number."""
    best, tokens = largest(logits, top_k)
    cumulative = within_top_p(best / temperatures.clamp(min=1e-6)[:, None], top_p).softmax(-1).cumsum(-1)
    choice = (cumulative < uniforms[:, None]).sum(-1, keepdim=True).clamp(max=best.shape[-1] - 1)
    return tokens.gather(1, choice)[:, 0]


def generate(
    base: BaseModel, requests: Sequence[Request], layers: Iterable[int] = (), top_k: int = 10, top_p: float = 1
) -> Trace:
    """Run this rank's requests. Row `i` of the trace is request `i` as document 0, then padding as document 1.

    The trace has the states at `layers` and at FINAL, or none if no layer is asked for. Under a sharded model every
    rank must call this together, with or without requests.
    """
    layout, world, layers = base.layout, base.layout.world, set(layers)
    pooled, start = list(requests), 0
    if layout.tp_size > 1:
        first = world.rank - world.rank % layout.tp_size
        shares = world.gather(pooled)[first : first + layout.tp_size]
        pooled, start = [request for share in shares for request in share], sum(map(len, shares[: world.rank - first]))
    sample = partial(sample_top_k, top_k=top_k, top_p=top_p)
    generation = _Generation(base, pooled, range(start, start + len(requests)), layers and layers | {FINAL}, sample)
    budget = generation_budget(base.device, free_memory(base.device, world.ranks_per_node))
    budget = min(world.gather(budget)) if layout.tp_size > 1 else budget
    with base.in_step(base.backend.lockstep_interval):
        for group in _by_prefix(pooled, base):
            base.inference_mode()(generation.run)(group, budget)
    return generation.trace()


def _by_prefix(requests: Sequence[Request], base: BaseModel) -> Iterable[list[int]]:
    """Requests by number. Those that share a prefix run apart, if its one prefill saves more than a batch costs."""
    sharing = defaultdict(list)
    for number, request in enumerate(requests):
        cut = min(request.cuts, default=0) if base.fast_path else 0
        sharing[tuple(request.prompt[:cut])].append(number)
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for prefix, numbers in sharing.items():
        passes = max(requests[number].most_new_tokens for number in numbers)
        pays = len(numbers) * len(prefix) > passes * base.backend.decoding_pass_tokens
        groups[prefix if pays else ()] += numbers
    return map(sorted, groups.values())


def rows_at_once(base: BaseModel, rows: int) -> int:
    """Of so many that fit, where finished rows are refilled."""
    return min(rows, base.backend.captured_rows) if base.graphs else rows


class _Generation:
    """Tokens and states stay on the device until all rows have ended. Only the states of the `own` rows are kept."""

    def __init__(
        self, base: BaseModel, requests: list[Request], own: range, layers: set[int], sample: Callable[..., Tensor]
    ) -> None:
        self.base, self.requests, self.own, self.sample = base, requests, own, sample
        self.longest = max((len(request.prompt) + request.most_new_tokens for request in requests), default=0)
        # One more column takes what padding and finished rows write, and one more row the other ranks' states.
        shape, width = (len(own) + (len(own) < len(requests)), self.longest + 1), base.head.weight.shape[1]
        self.states = {layer: base.embedding.new_zeros(*shape, width) for layer in layers}
        self.tokens, self.counts = torch.zeros(2, len(requests), self.longest + 1, dtype=torch.long, device=base.device)
        self.lengths = torch.zeros(len(requests), dtype=torch.long, device=base.device)

    def run(self, waiting: list[int], budget: float) -> None:
        while waiting:
            # A batch is padded to its longest prompt, so the longest of those that wait go together.
            by_length = sorted(waiting, key=lambda row: -len(self.requests[row].prompt))
            prompts = [self.requests[row].prompt for row in by_length]
            length = len(prompts[0]) + max(self.requests[row].most_new_tokens for row in waiting)
            size = self.base.footprint.rows_that_fit(len(waiting), length, len(self.states), budget)
            refills = self.base.fast_path and len(prompts[0]) - self._shared(prompts) <= LONGEST_REFILL
            # Long requests start first, so that the batch is full for most of the time.
            taken = by_length if refills else by_length[:size]
            taken = sorted(taken, key=lambda row: (-self.requests[row].most_new_tokens, row))
            size = rows_at_once(self.base, size) if refills else size
            try:
                self._run_batch(taken, size)
                waiting = by_length[len(taken) :]
            except (RuntimeError, MemoryError) as error:
                # Under a sharded model, the other ranks are in the middle of the pass that failed.
                if not is_out_of_memory(error) or size == 1 or self.base.layout.lockstep:
                    raise
                budget = self.base.footprint.generating(size // 2, length, len(self.states))
                log.warning("Generating %d rows at once ran out of memory, so the batch is halved.", size)

    def trace(self) -> Trace:
        own = slice(self.own.start, self.own.stop)
        packed = torch.cat([self.tokens[own], self.counts[own], self.lengths[own, None]], dim=1).cpu()
        tokens, counts, lengths = packed.split(self.longest + 1, dim=1)
        longest = int(lengths.max()) if self.own else 0
        padding = torch.arange(longest) >= lengths
        states = {layer: kept[: len(self.own), :longest] for layer, kept in self.states.items()}
        return Trace(tokens[:, :longest] * ~padding, padding.long(), counts[:, :longest].bool() & ~padding, states)

    def _run_batch(self, numbers: list[int], size: int) -> None:
        """Start `size` of these requests. Each of the others takes over a row that has finished."""
        base, device = self.base, self.base.device
        requests = [self.requests[number] for number in numbers]
        table = RequestTable(requests, base.end_tokens, device)
        prompts = [list(request.prompt) for request in requests]
        longest, shared = max(map(len, prompts)), self._shared(prompts)
        queue = upload(torch.tensor(numbers), device)
        prompt_lengths = upload(torch.tensor([len(prompt) for prompt in prompts]), device)
        self.tokens[queue, :longest] = upload(torch.tensor([p + [0] * (longest - len(p)) for p in prompts]), device)
        self.lengths[queue] = torch.cat([prompt_lengths[:size], torch.full_like(queue[size:], shared + 1)])
        cache = base.new_cache(longest + table.finished, size)
        real, hidden = self._prefill(prompts[:size], shared, requests[0].cuts, queue, cache)
        in_table = torch.arange(size, device=device)  # each row's request
        step = torch.zeros_like(in_table)
        started, last_pass = size, table.finished
        for passes in itertools.count(1):
            rows = queue[in_table]
            positions = self.lengths[rows]
            made = positions - prompt_lengths[in_table]  # below 0 while a refilled row runs its prompt
            temperatures, uniforms = table.temperature[in_table, step], table.uniform[in_table, made.clamp(min=0)]
            samples = self.sample(base.logits(hidden), temperatures, uniforms)
            tokens, counts, following = table.advance(in_table, step, samples)
            tokens = torch.where(made < 0, self.tokens[rows, positions], tokens)
            self.tokens[rows, positions] = tokens
            self.counts[rows, positions] = (counts & (made >= 0)).long()
            self.lengths[rows] = positions + (step < table.finished)
            step = following.masked_fill(made < 0, 0)

            if passes == last_pass and started == len(numbers):
                return
            if passes % base.backend.finish_interval == 0:
                alive = (step < table.finished).tolist()
                if free := [row for row, lives in enumerate(alive) if not lives][: len(numbers) - started]:
                    at = upload(torch.tensor(free), device)
                    in_table[at] = torch.arange(started, started + len(free), device=device)
                    tokens[at] = self.tokens[queue[in_table[at]], shared]
                    real[at] = torch.arange(real.shape[1], device=device) < shared
                    step, positions = step.index_fill(0, at, 0), positions.index_fill(0, at, shared)
                    started += len(free)
                    last_pass = passes + longest - shared + table.finished
                elif not any(alive):
                    return
                elif len(kept := _rows_to_keep(alive, base)) < len(alive):
                    cache.keep_rows(kept)
                    at = upload(kept, device)
                    in_table, step, tokens, positions, real = (x[at] for x in (in_table, step, tokens, positions, real))
            cache.wrap_if_full(shared)
            real[:, cache.length].fill_(True)
            visible = real[:, None, : cache.capacity if cache.wrapped else cache.length + 1]
            living = (step < table.finished)[:, None]
            hidden = self._pass(queue[in_table], tokens[:, None], positions[:, None], living, visible, cache)

    def _shared(self, prompts: Sequence[Sequence[int]]) -> int:
        """The length of the start that is run once for all. Each prompt keeps a token of its own."""
        agreed = [len(set(column)) == 1 for column in zip(*prompts)]
        return [*agreed[:-1], False].index(False) if self.base.fast_path else 0

    def _prefill(
        self, prompts: list[list[int]], shared: int, cuts: Sequence[int], queue: Tensor, cache: KVCache
    ) -> tuple[Tensor, Tensor]:
        """Prefill the queue's first prompts: the shared start once, and the rest right-aligned, in slices.

        Returns which slots hold real tokens, and each prompt's last hidden state.
        """
        rows = queue[: len(prompts)]
        longest = max(map(len, prompts))
        padded = min(map(len, prompts)) < longest
        slots = torch.arange(cache.capacity, device=self.base.device)
        shifted = torch.where(slots < shared, slots, slots - (longest - self.lengths[rows])[:, None])
        real = (slots < shared) | ((shifted >= shared) & (slots < longest))
        cuts = [cut for cut in cuts if cut <= shared]
        known = load_prefixes(self.base, cache, torch.tensor(prompts[0]), cuts, self.states)
        for states, (start, stop) in zip(known, itertools.pairwise([0, *cuts])):
            self._keep(queue, slots[None, start:stop], real[:1, start:stop], states)
        for start, stop, distinct, served in (cache.length, shared, 1, queue), (shared, longest, len(prompts), rows):
            size = max(PREFILL_TOKENS // distinct, 1)
            for new in (slice(at, min(at + size, stop)) for at in range(start, stop, size)):
                positions, keys = shifted[:distinct, new].clamp(min=0), slots[: new.stop]
                visible = (slots[new, None] >= keys) & real[:distinct, None, : new.stop]
                if self.base.fast_path:  # padding sees itself, since a query that sees nothing can give NaN
                    visible |= slots[new, None] == keys
                plain = new.start == 0 and (distinct == 1 or not padded)
                fed = self.tokens[rows[:distinct]].gather(1, positions)
                hidden = self._pass(served, fed, positions, real[:distinct, new], None if plain else visible, cache)
            if 0 < stop == shared:
                cache.repeat(len(prompts))
        return real, hidden

    def _pass(
        self, rows: Tensor, tokens: Tensor, positions: Tensor, real: Tensor, visible: Tensor | None, cache: KVCache
    ) -> Tensor:
        """Gives each row's last hidden state."""
        seen = self.base.run(tokens, positions * real, visible, cache, self.states)
        self._keep(rows, positions, real, seen)
        return seen[FINAL][:, -1]

    def _keep(self, rows: Tensor, positions: Tensor, real: Tensor, seen: dict[int, Tensor]) -> None:
        """The states of the `real` tokens. One row of tokens serves all."""
        if self.states:
            own = rows - self.own.start
            at = torch.where((own >= 0) & (own < len(self.own)), own, -1)[:, None], torch.where(real, positions, -1)
            for layer, states in self.states.items():
                states[at] = seen[layer]


def _rows_to_keep(alive: list[bool], base: BaseModel) -> Tensor:
    """The living rows, with the last ones moved into the gaps so that few need copying."""
    count = base.backend.shrunk_batch(len(alive), sum(alive), is_captured=base.graphs is not None)
    movers = (index for index in range(count, len(alive)) if alive[index])
    return torch.tensor([index if alive[index] else next(movers, index) for index in range(count)], dtype=torch.long)
