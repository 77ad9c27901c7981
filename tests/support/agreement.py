"""Checks that a base model agrees with transformers' own, on every way that it is run."""

from unittest.mock import patch

import pytest
import torch
from tiny import VOCAB_SIZE, tiny_model

from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.loading.load import load_base
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.base.models.footprint import Footprint
from fms_fsdp.base.models.static import StaticModel
from fms_fsdp.base.trace import FINAL
from fms_fsdp.mesh import World
from speculator.decoding.decoder import Sampling, decode, tokens_of
from speculator.decoding.drafting import Drafting, Strategy
from speculator.decoding.tree import Tree

TEXT = torch.randint(12, VOCAB_SIZE, (200,), generator=torch.Generator().manual_seed(0)).tolist()
LAYER = 1


def load(folder, world=None, **options):
    return load_base(BaseOptions(str(folder), **{"base_dtype": "fp32", **options}), world or World())


def assert_close(found, expected):
    """To a thousandth of the values' spread."""
    torch.testing.assert_close(found.cpu(), expected, atol=1e-3 * float(expected.std()), rtol=1e-3)


@torch.no_grad()
def plain_pass(stock, tokens):
    """The logits, and the states at LAYER. Several residual streams count as their mean."""
    output = stock(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
    states = output.hidden_states[LAYER]
    if states.dim() == 4:
        states = states.mean(2 if states.shape[0] == 1 else 0)
    return output.logits[0], states[0]


def assert_reads(base, stock):
    tokens = torch.tensor(TEXT[:110] + TEXT[-110:]).view(2, 110)
    documents = torch.tensor([[0] * 7 + [1] * 103, [0] * 50 + [1] * 60])
    trace = base.read(tokens, documents, documents >= 0, [LAYER])
    for row, document in (0, 0), (0, 1), (1, 0), (1, 1):
        own = documents[row] == document
        logits, states = plain_pass(stock, tokens[row, own].tolist())
        assert_close(base.head(trace.states[FINAL]).cpu()[row, own], logits)
        assert_close(trace.states[LAYER].cpu()[row, own], states)


def greedy(stock, prompt, count):
    tokens = torch.tensor([prompt])
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return stock.generate(tokens, attention_mask=torch.ones_like(tokens), **settings)[0, len(prompt) :].tolist()


def assert_generates(base, stock):
    """Rows of different lengths that end at different times, one that crosses 64 tokens on the way, and one that
    takes over a finished row."""
    turns = [Turn(TEXT[:3], 3, 0.0), Turn(TEXT[:61], 7, 0.0), Turn(TEXT[5:45], 5, 0.0), Turn(TEXT[9:11], 4, 0.0)]
    with (
        patch.object(base, "end_tokens", frozenset()),
        patch("fms_fsdp.base.generation.rows.PREFILL_TOKENS", 100),
        patch.object(type(base.backend), "most_rows", 3),
        patch.object(Footprint, "batch", lambda _, rows, longest, *__: (min(rows, 3), 3 * 128)),
    ):
        trace = generate(base, [Request([turn], [0]) for turn in turns], [LAYER])
    for row, turn in enumerate(turns):
        text = trace.tokens[row][trace.documents[row] == 0].tolist()
        assert text[len(turn.given) :] == greedy(stock, turn.given, turn.limit)
        logits, states = plain_pass(stock, text[:-1])
        assert_close(base.head(trace.states[FINAL][row, len(text) - 2]), logits[-1])
        assert_close(trace.states[LAYER][row, len(text) - 2], states[-1])


def assert_decodes(base, stock, count=48):
    """From position 58 on, with chains of four drafts of which 0, 1, 2, 3 and 4 are right in turn."""
    prompt, rounds = TEXT[:58], iter(range(count))
    expected = greedy(stock, prompt, count)

    def propose(_, text, features, room):
        right, drafts = next(rounds) % 5, expected[len(text) - len(prompt) :][: min(4, room) * base.rolls_back]
        tokens = [text[-1], *(token ^ (at >= right) for at, token in enumerate(drafts))]
        return Tree(tokens, list(range(-1, len(drafts))), list(range(len(tokens))))

    with patch.object(Drafting, "propose", propose), patch.object(base, "end_tokens", frozenset()):
        passes = list(decode(base, Strategy(costs=[1.0] * 5), prompt, Sampling(count)))
    assert tokens_of(passes) == expected
    assert len(passes) < count / 2 or not base.rolls_back


def refilled(architecture, device, **changes):
    """Checks ten requests in three rows, against the stock model."""
    stock, random = tiny_model(architecture, num_hidden_layers=2, **changes), torch.Generator().manual_seed(0)
    base = StaticModel.sharing_weights(tiny_model(architecture, num_hidden_layers=2, **changes).to(device))
    base.end_tokens = frozenset()
    sizes = torch.randint(1, 14, (10, 2), generator=random).tolist()
    requests = [Request([Turn([7, 8, 9, *range(20 + n, 20 + 2 * n)], new), Turn([5], 3)], [n]) for n, new in sizes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(base.backend), "most_rows", 3)
        trace = generate(base, requests, [1], top_k=1)
    for row, (own, new) in enumerate(sizes):
        tokens, made = trace.tokens[row][trace.documents[row] == 0], trace.mask[row].nonzero()[:, 0]
        plain = stock(tokens[None], output_hidden_states=True)
        assert tokens[: 3 + own].tolist() == requests[row].prompt and len(made) == new + 3
        assert torch.equal(plain.logits[0].argmax(-1)[made - 1], tokens[made])
        for layer in 1, FINAL:
            states = trace.states[layer][row, : len(tokens) - 1].cpu()
            torch.testing.assert_close(states, plain.hidden_states[layer][0, :-1], atol=2e-4, rtol=1e-4)
