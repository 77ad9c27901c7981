"""Requests that take over finished rows get the tokens and states that they would get alone."""

import pytest
import torch
from tiny import tiny_model

from fms_fsdp.base import generation
from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.huggingface import TransformersModel
from fms_fsdp.base.trace import FINAL


def refilled(architecture, device, **changes):
    """Checks ten requests in three rows, which go round the cache several times, against the stock model."""
    stock, random = tiny_model(architecture, num_hidden_layers=2, **changes), torch.Generator().manual_seed(0)
    base = TransformersModel.sharing_weights(tiny_model(architecture, num_hidden_layers=2, **changes).to(device))
    base.end_tokens = frozenset()
    sizes = torch.randint(1, 14, (10, 2), generator=random).tolist()
    requests = [Request([Turn([7, 8, 9, *range(20 + n, 20 + 2 * n)], new), Turn([5], 3)], [n]) for n, new in sizes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generation, "rows_at_once", lambda *_: 3)
        trace = generate(base, requests, [1], top_k=1)
    for row, (own, new) in enumerate(sizes):
        tokens, made = trace.tokens[row][trace.documents[row] == 0], trace.mask[row].nonzero()[:, 0]
        plain = stock(tokens[None], output_hidden_states=True)
        assert tokens[: 3 + own].tolist() == requests[row].prompt and len(made) == new + 3
        assert torch.equal(plain.logits[0].argmax(-1)[made - 1], tokens[made])
        for layer in 1, FINAL:
            states = trace.states[layer][row, : len(tokens) - 1].cpu()
            torch.testing.assert_close(states, plain.hidden_states[layer][0, :-1], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("llama", {}), ("llama", {"head_dim": 16}), ("gemma3_text", {"sliding_window": 5, "sliding_window_pattern": 2})],
)
def test_refilled_rows_give_transformers_tokens_and_states(architecture, changes):
    refilled(architecture, "cpu", **changes)
