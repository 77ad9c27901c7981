"""A row holds the cache that it uses, and gets the tokens and states that it would get alone."""

import random
from collections import deque
from unittest.mock import patch

import pytest
import torch
from agreement import TEXT, assert_close, greedy, load, plain_pass
from tiny import save_tiny, tiny_base, tiny_model

from fms_fsdp.backends.plain import Pages, Plain
from fms_fsdp.backends.x86 import library
from fms_fsdp.backends.x86.backend import X86
from fms_fsdp.base.generation import Request, Turn, generate, generate_each, scheduler
from fms_fsdp.base.generation.scheduler import Claim, Scheduler
from fms_fsdp.base.models.fast_path import additive
from fms_fsdp.base.models.footprint import Footprint


@pytest.mark.parametrize("seed", range(5))
def test_no_page_is_held_twice_and_every_request_finishes(seed):
    draws = random.Random(seed)
    claims = [Claim(length=draws.randint(1, 300), most=4000) for _ in range(60)]
    ends = {claim: claim.length + int(draws.expovariate(1 / 800)) % 3600 + 1 for claim in claims}
    batch, waiting, most_rows = Scheduler(32, 100, 128), deque(claims), 0
    while batch.arrange(waiting, 16) or batch.running:
        pages = [page for claim in batch.running for page in claim.pages]
        assert len(set(pages)) == len(pages) and set(pages) <= set(range(1, 101))
        for claim in batch.running:
            assert claim.length + 16 <= 128 * len(claim.pages) < claim.length + 16 + 128
            claim.length = min(claim.length + 16, ends[claim])
            claim.is_done = claim.length == ends[claim]
        most_rows = max(most_rows, len(batch.running))
    assert all(claim.is_done for claim in claims) and most_rows > 4 * (100 * 128 // 4000)


@pytest.mark.parametrize("backend", [Plain(), *[X86()] * bool(library.KERNELS)], ids=type)
def test_paged_attention_is_the_plain_formula_on_each_rows_own_slots(backend):
    torch.manual_seed(0)
    table, lengths = torch.tensor([[5, 2, 7], [1, 0, 0], [6, 3, 0]]), torch.tensor([70, 32, 33])
    places = torch.full([9], -1).index_put([table.flatten()], torch.arange(9)).index_fill(0, torch.tensor([0]), -1)
    query, (key, value) = torch.randn(3, 6, 1, 16), torch.randn(2, 9, 2, 32, 16)
    visible = (torch.arange(96) < lengths[:, None]) & (torch.arange(96) >= torch.tensor([[40], [0], [3]]))
    mask = additive(visible[:, None], torch.float32)
    found = backend.paged_attention(query, key, value, mask, 0.3, Pages(32, table, places, 8))
    key, value = (pool[table].transpose(1, 2).flatten(2, 3).repeat_interleave(3, dim=1) for pool in (key, value))
    torch.testing.assert_close(found, ((query @ key.mT * 0.3 + mask).softmax(-1) @ value).transpose(1, 2))


@pytest.mark.parametrize("changes", [{}, {"head_dim": 16}], ids=str)
def test_rows_that_lose_their_pages_go_on_where_they_were(changes, monkeypatch):
    base, stock = tiny_base(**changes), tiny_model(**changes)
    base.end_tokens, admitted, arrange = frozenset(), [], Scheduler.arrange
    monkeypatch.setattr(scheduler, "GROWTH", 1)
    monkeypatch.setattr(Footprint, "batch", lambda *_: (4, 5 * 32))
    monkeypatch.setattr(Scheduler, "arrange", lambda *given: admitted.extend(new := arrange(*given)) or new)
    turns = [Turn(TEXT[:4] + TEXT[10 * row : 11 * row + 2], 70, 0.0) for row in range(5)]
    trace = generate(base, [Request([turn], [0]) for turn in turns], [1])
    assert len(admitted) > len(turns)
    for row, turn in enumerate(turns):
        text = trace.tokens[row][trace.documents[row] == 0].tolist()
        assert text == turn.given + greedy(stock, turn.given, 70)
        assert_close(trace.states[1][row, : len(text) - 1], plain_pass(stock, text[:-1])[1])


def test_enough_cuts_the_rows_under_way_and_begins_no_more(monkeypatch):
    base, cut = tiny_base(), {}
    monkeypatch.setattr(Plain, "most_rows", 4)
    requests = [Request([Turn(TEXT[row : row + 3], 5 + 9 * row)], [row]) for row in range(9)]
    whole = generate(base, requests, [1])
    generate_each(base, requests, cut.__setitem__, [1], enough=lambda tokens: tokens >= 90)
    assert 90 <= sum(text.tokens.numel() for text in cut.values()) < 98 and sorted(cut) == list(range(len(cut))) != []
    for row, text in cut.items():
        length = text.tokens.shape[1]
        assert torch.equal(text.tokens[0], whole.tokens[row, :length]) and len(cut) < 9
        assert_close(text.states[1][0, :-1], whole.states[1][row, : length - 1])


def test_the_general_path_refills_its_rows_and_drops_the_slots_that_none_needs(tmp_path, monkeypatch):
    base, stock = load(save_tiny(tmp_path), general_path=True), tiny_model()
    base.end_tokens, seen, run = frozenset(), [], base.run
    monkeypatch.setattr(Plain, "most_rows", 3)
    turns = [Turn(TEXT[row : 2 * row + 1], (30, 4, 9)[row % 3], 0.0) for row in range(12)]
    with patch.object(base, "run", lambda *given: seen.append((len(given[0]), given[3].length)) or run(*given)):
        trace = generate(base, [Request([turn], [0]) for turn in turns])
    assert [trace.tokens[row][trace.mask[row]].tolist() for row in range(12)] == [
        greedy(stock, x.given, x.limit) for x in turns
    ]
    assert len(seen) < 4 * 30 and max(length for _, length in seen) < 45
