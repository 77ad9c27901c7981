"""Checks at load that a way of running the model gives the logits of its own plain pass. They choose its path."""

import logging
import math
from collections.abc import Callable, Collection, Iterator
from functools import partial

import torch
from torch import Tensor

from fms_fsdp.backends.devices import is_out_of_memory
from fms_fsdp.backends.fast_paths import first_line
from fms_fsdp.base.models.architecture import ATTENTION, layer_types, rope_switch, within_reach
from fms_fsdp.base.models.cache import KVCache
from fms_fsdp.base.models.general import GeneralModel
from fms_fsdp.base.models.general_cache import GeneralCache
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.models.parts import placeholder_tokens
from fms_fsdp.base.models.static import StaticModel
from fms_fsdp.base.trace import FINAL
from fms_fsdp.errors import UserError

log = logging.getLogger(__name__)
# Errors are shares of the logits' spread. Rounding stays below these, and a wrong mask or position lands well above.
TOLERANCES = {torch.float32: 0.0005, torch.float16: 0.05, torch.bfloat16: 0.2}
# Some models' own decoding is a little off their plain pass. Up to this much is no reason to refuse one, or its cache.
LENIENT = 0.01
# A cache's further abilities may be this many times as far off as plain decoding on it is.
MARGIN = 4
# Tokens that are compared at a time, and tokens of other text that they must not see.
COMPARED, DECOY = 5, 19
# A model that is cheap to run, in tokens times parameters, gets a longer text, for lengths that no setting names.
AFFORDABLE, LONGEST_UNASKED = 1e9, 128
# Each check gives final hidden states [COMPARED, width], with the place in the text where they end.
Check = Callable[[], Iterator[tuple[Tensor, int]]]


@torch.no_grad()
def choose_path(base: StaticModel, general: bool = False) -> BaseModel:
    """The model on the fast path if it passes, and otherwise on the general path with what that can do for it."""
    with within_reach(base.config, base.decoder, base.context_length) as reach:
        text = _Probe(base, base.stock_logits, reach, placeholder_tokens(base.model))
        if not (reason := "--general_path is set" if general else _why_not_fast(base, text)):
            log.info("%s takes the fast path: packed rows, a static cache and trees of drafts.", base.name)
            return base
        text.base = model = GeneralModel(base.name, base.model, base.tokenizer, base.layout)
        model.kernels = base.kernels  # packed once
        if fault := text.fault(text.packed, max(text.tolerance, LENIENT)):
            raise UserError(f"A pass of {base.name} over padded documents {fault}. {_cure(base)}")
        _find_abilities(model, text)
    limits = {
        " Its cache cannot be used, so each new token runs the whole text again.": not model.caches,
        " It cannot be padded, so only prompts of one length share a batch.": not model.pads,
        " Finished rows of a batch cannot be refilled.": model.pads and not model.refills,
        " Its cache cannot be rolled back, so drafts are measured along plain decoding.": not model.rolls_back,
    }
    notes = "".join(note for note, applies in limits.items() if applies)
    log.info("%s takes the general path (one document to a row, chains of drafts): %s.%s", base.name, reason, notes)
    return model


@torch.no_grad()
def find_abilities(model: GeneralModel, avoided: Collection[int]) -> None:
    """Of another wrapper around a decoder that has passed."""
    with within_reach(model.config, model.decoder, model.context_length) as reach:
        _find_abilities(model, _Probe(model, model.stock_logits, reach, avoided))


def _why_not_fast(base: StaticModel, text: "_Probe") -> str:
    if rope_switch(base.config) < base.context_length:  # in 16 bits, its effect on a short text passes for rounding
        return "its RoPE changes with the text's length"
    base.phantom_slots = 2**20
    fault = text.fault_of_fast_path(text.tolerance)
    base.phantom_slots = 0
    unusual = sorted(set(layer_types(base.config)) - ATTENTION)
    return f"it has {' and '.join(unusual)} layers" if fault and unusual else fault


def _find_abilities(model: GeneralModel, text: "_Probe") -> None:
    """Each check relies on the abilities before it, and on none after it."""
    model.extends = model.pads = model.rolls_back = model.refills = False
    most = max(text.tolerance, LENIENT)
    decoding, _ = text.error(text.token_by_token)
    model.caches = decoding <= most
    tolerance = min(max(MARGIN * decoding, text.tolerance / 2), most)
    for ability, check in ("extends", text.in_parts), ("pads", text.padded), ("rolls_back", text.rolled_back):
        setattr(model, ability, True)
        setattr(model, ability, not text.fault(check, tolerance))
    model.rolls_back &= model.extends and model.caches
    model.refills = model.pads and not text.fault(text.refilled, tolerance)


@torch.no_grad()
def probe(base: BaseModel, plain_logits: Callable[[Tensor], Tensor]) -> None:
    """Refuse a model that fails on the fast path, where there is no other."""
    text = _Probe(base, plain_logits, 0)
    if fault := text.fault_of_fast_path(max(text.tolerance, LENIENT)):
        raise UserError(f"{base.name} cannot verify drafts: {fault}. {_cure(base)}")


def _cure(base: BaseModel) -> str:
    if base.layout.tp_size > 1:
        return "If it loads on one rank, its tensor-parallel plan is at fault: use --sharding_strategy=fsdp."
    cure = "Speculators need a causal model with a linear head."
    if base.embedding.element_size() < 4:
        return f"If that is rounding or overflow, --base_dtype=fp32 cures it. {cure}"
    return cure


class _Probe:
    """One random text, which ends well past `reach`, and the ways to run it."""

    def __init__(
        self, base: BaseModel, plain_logits: Callable[[Tensor], Tensor], reach: int, avoided: Collection[int] = ()
    ) -> None:
        self.base, self.layers, self.reach = base, [len(base.blocks) // 2], reach
        reach = max(reach, min(int(AFFORDABLE / base.active_parameters), LONGEST_UNASKED))
        self.length = max(min(reach + 3 * COMPARED, base.context_length - DECOY), 3 * COMPARED)
        self.past = self.length - COMPARED
        random = torch.Generator().manual_seed(0)
        tokens = torch.randint(len(base.embedding), (1, self.length + DECOY), generator=random)
        tokens[torch.isin(tokens, torch.tensor([-1, *avoided]))] = min(set(range(len(avoided) + 1)) - set(avoided))
        self.tokens, self.decoy = tokens.split([self.length, DECOY], dim=1)
        self._plain_logits = plain_logits
        self._expected: dict[int, Tensor] = {}

    @property
    def tolerance(self) -> float:
        dtype = self.base.embedding.dtype
        tf32 = dtype == torch.float32 and torch.get_float32_matmul_precision() != "highest"
        return TOLERANCES[torch.float16 if tf32 else dtype]

    def error(self, check: Check) -> tuple[float, str]:
        """The largest on any rank, as a number and in words."""
        try:
            error = float(torch.stack([self._error(*found) for found in check()]).max().nan_to_num(math.inf, math.inf))
            words = f"is {error:.2%} off its own logits" if error < math.inf else "gives logits that are not finite"
        except Exception as failure:  # the model's code is not ours, and can fail in any way
            if is_out_of_memory(failure) or isinstance(failure, torch.distributed.DistError):
                raise
            error, words = math.inf, f"fails ({type(failure).__name__}: {first_line(failure)[:120]})"
        log.debug("The check %s %s.", check.__name__, words)
        return max(self.base.layout.world.gather((error, words)))

    def fault(self, check: Check, tolerance: float) -> str:
        """Empty if it passes."""
        error, words = self.error(check)
        return words if error > tolerance else ""

    def fault_of_fast_path(self, tolerance: float) -> str:
        for way, check in ("a tree on a static cache", self.tree), ("a packed row", self.packed):
            if fault := self.fault(check, tolerance):
                return f"{way} {fault}"
        return ""

    def _error(self, hidden: Tensor, end: int) -> Tensor:
        if end not in self._expected:
            logits = self._plain_logits(self.tokens[:, :end].to(self.base.device))
            self._expected[end] = logits[0, -COMPARED:].float().clone()
        found, expected = self.base.logits(hidden[None])[0], self._expected[end]
        # The median, since rounding can send a token to another expert.
        return ((found - expected).std(-1) / expected.std(-1)).median()

    def tree(self) -> Iterator[tuple[Tensor, int]]:
        """The text's end as a branch behind a decoy, which would fill a window that goes by slots."""
        decoy = self.decoy.repeat(1, self.reach // DECOY + 1)
        past, size, slots = self.past, decoy.shape[1], torch.arange(self.length + decoy.shape[1])
        in_decoy = (slots >= past) & (slots < past + size)
        positions = torch.where(slots < past + size, slots.clamp(max=self.length), slots - size)[None]
        visible = (slots[:, None] >= slots) & (in_decoy[:, None] | ~in_decoy)
        cache = self.base.new_cache(len(slots))
        self.base.run(self.tokens[:, :past], positions[:, :past], None, cache)
        tree = torch.cat([decoy, self.tokens[:, past:]], dim=1)
        yield self.base.run(tree, positions[:, past:], visible[None, past:], cache)[FINAL][0, size:], self.length

    def packed(self) -> Iterator[tuple[Tensor, int]]:
        """After a decoy: the text's start as a document, where a leak would show most, and then the whole text."""
        parts = [self.decoy, self.tokens[:, :COMPARED], self.tokens]
        tokens, documents = torch.cat(parts, 1), torch.cat([torch.full_like(x, n) for n, x in enumerate(parts)], 1)
        states = self.base.read(tokens, documents, documents >= 0, self.layers).states
        if states[self.layers[0]].shape != states[FINAL].shape:
            raise ValueError("its blocks do not take one vector for each token")
        yield states[FINAL][0, DECOY : DECOY + COMPARED], COMPARED
        yield states[FINAL][0, -COMPARED:], self.length

    def _feed(self, cache: KVCache, tokens: Tensor, starts: tuple[int, ...] = (0,)) -> Tensor:
        """Add tokens to rows that have this much padding."""
        slots = torch.arange(cache.length + tokens.shape[1])
        positions = slots - torch.tensor(starts)[:, None]
        visible = (positions[:, None] >= 0) & (slots[cache.length :, None] >= slots)
        return self.base.run(tokens, positions[:, cache.length :].clamp(min=0), visible, cache)[FINAL]

    def token_by_token(self) -> Iterator[tuple[Tensor, int]]:
        """With another text read in between, since some models keep their state in their layers."""
        feed = partial(self._feed, self.base.new_cache(self.length))
        feed(self.tokens[:, : self.past])
        self._feed(self.base.new_cache(DECOY), self.decoy)
        yield torch.cat([feed(token)[0] for token in self.tokens[:, self.past :].split(1, dim=1)]), self.length

    def in_parts(self) -> Iterator[tuple[Tensor, int]]:
        feed = partial(self._feed, self.base.new_cache(self.length))
        feed(self.tokens[:, : self.past])
        yield feed(self.tokens[:, self.past :])[0], self.length

    def padded(self) -> Iterator[tuple[Tensor, int]]:
        """Behind padding that fills its first pass, and beside a longer row that then ends."""
        rows = torch.cat([torch.cat([self.tokens, self.decoy], 1), torch.cat([self.decoy, self.tokens], 1)])
        cache = self.base.new_cache(rows.shape[1])
        *parts, end = rows.tensor_split([DECOY - 2, DECOY + COMPARED, DECOY + self.past], dim=1)
        seen = [self._feed(cache, part, (0, DECOY)) for part in parts]
        yield seen[1][1, -COMPARED:], COMPARED
        assert isinstance(cache, GeneralCache)
        cache.keep_rows(torch.tensor([1]))
        yield torch.cat([self._feed(cache, token, (DECOY,))[0] for token in end[1:].split(1, dim=1)]), self.length

    def refilled(self) -> Iterator[tuple[Tensor, int]]:
        """In a row that held a decoy. Its neighbour then starts anew too, so the decoy's slots are dropped."""
        cache, both = GeneralCache(self.length), self.tokens.expand(2, -1)

        def feed(tokens: Tensor) -> Tensor:
            return self.base.run(tokens, tokens * 0, None, cache)[FINAL][1]

        feed(self.decoy.expand(2, -1))
        cache.restart([1])
        yield torch.cat([feed(token) for token in both[:, :COMPARED].split(1, dim=1)]), COMPARED
        cache.restart([0])
        for part in both[:, COMPARED : COMPARED + 1], both[:, COMPARED + 1 : self.past]:
            feed(part)
        yield torch.cat([feed(token) for token in both[:, self.past :].split(1, dim=1)]), self.length

    def rolled_back(self) -> Iterator[tuple[Tensor, int]]:
        """After a chain of which two tokens were accepted: early, where the rest would show most, and at the end."""
        for past in COMPARED, self.past:
            cache, start = self.base.new_cache(self.length + DECOY), past - 2
            self._feed(cache, self.tokens[:, :start])
            self._feed(cache, torch.cat([self.tokens[:, start:past], self.decoy], dim=1))
            cache.keep_slots(start, [start, start + 1])
            yield self._feed(cache, self.tokens[:, past : past + COMPARED])[0], past + COMPARED
