from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny import ARCHITECTURES, VOCAB_SIZE, tiny_base, tiny_model

from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.generation.sampling import largest
from fms_fsdp.base.trace import FINAL

every_architecture = pytest.mark.parametrize("architecture", [*ARCHITECTURES, "gpt2", "gemma3_text", "mistral"])
EXTRA = {
    "gemma3_text": {"sliding_window": 5, "head_dim": 8, "sliding_window_pattern": 2},
    "mistral": {"sliding_window": 5},
}


def pair(architecture):
    changes = EXTRA.get(architecture, {})
    return tiny_base(architecture, **changes), tiny_model(architecture, **changes)


@every_architecture
@torch.no_grad()
def test_packed_documents_read_as_they_do_alone(architecture):
    base, stock = pair(architecture)
    tokens = torch.randint(VOCAB_SIZE, (1, 90), generator=torch.Generator().manual_seed(0))
    documents = torch.tensor([[0] * 14 + [1] + [2] * 75])
    trace = base.read(tokens, documents, documents >= 0, layers=[2])
    for span in slice(0, 14), slice(14, 15), slice(15, 90):
        alone = stock(tokens[:, span], output_hidden_states=True)
        for logits in base.logits(trace.states[FINAL][:, span]), base.head(trace.states[FINAL][:, span]):
            torch.testing.assert_close(logits, alone.logits, atol=2e-4, rtol=1e-4)
        torch.testing.assert_close(trace.states[2][:, span], alone.hidden_states[2], atol=2e-4, rtol=1e-4)


@every_architecture
@pytest.mark.parametrize("copies", [1, 5], ids=["few rows", "many rows"])
@torch.no_grad()
def test_batched_greedy_rows_and_states_match_transformers(architecture, copies):
    base, stock = pair(architecture)
    prompts = [[5, 6, 7, 20], [5, 6, 7, 9, 10, 11, 12, 13, 14], [5, 6, 7, 8, 30], [5, 6, 7]]
    limits = [4, 12, 36, 2]
    trace = generate(base, [Request([Turn(p, n, 0.0)], [0]) for p, n in zip(prompts, limits)] * copies, layers=[1])
    for row, (prompt, limit) in enumerate(zip(prompts, limits), 4 * (copies - 1)):
        expected = stock.generate(torch.tensor([prompt]), max_new_tokens=limit, do_sample=False)
        length = expected.shape[1]
        assert trace.tokens[row][trace.documents[row] == 0].tolist() == expected[0].tolist()
        assert trace.mask[row].nonzero()[:, 0].tolist() == list(range(len(prompt), length))
        states = stock(expected[:, :-1], output_hidden_states=True).hidden_states
        torch.testing.assert_close(trace.states[1][row, : length - 1], states[1][0], atol=2e-4, rtol=1e-4)
        torch.testing.assert_close(trace.states[FINAL][row, : length - 1], states[-1][0], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("llama", {}), ("llama", {"head_dim": 16}), ("mistral", {"sliding_window": 5})],
    ids=str,
)
def test_requests_that_take_over_finished_rows_get_what_they_would_alone(architecture, changes, monkeypatch):
    base, random = tiny_base(architecture, **changes), np.random.default_rng(0)
    requests = [
        Request([Turn([5, 6, 7, *random.integers(2, 99, length).tolist()], limit, counts=False), Turn([8], 5)], [row])
        for row, (length, limit) in enumerate(random.integers(1, 9, (9, 2)).tolist())
    ]
    together = generate(base, requests, [1])
    monkeypatch.setattr(type(base.backend), "most_rows", 2)
    with patch.object(base, "new_pool", wraps=base.new_pool) as new_pool:
        in_turn = generate(base, requests, [1])
    assert new_pool.call_count == 1
    assert torch.equal(in_turn.tokens, together.tokens) and torch.equal(in_turn.mask, together.mask)
    read = F.pad(together.documents[:, 1:] == 0, (0, 1))
    for layer in 1, FINAL:
        torch.testing.assert_close(in_turn.states[layer][read], together.states[layer][read], atol=2e-4, rtol=1e-4)


def test_a_row_samples_the_same_in_any_batch():
    base = tiny_base()
    requests = [Request([Turn([3 + i] * (i + 1), 6, counts=False), Turn([7, 8], 10)], [1, i]) for i in range(5)]
    together = generate(base, requests)
    for row, request in enumerate(requests):
        alone = generate(base, [request])
        assert together.tokens[row][together.documents[row] == 0].tolist() == alone.tokens[0].tolist()
        first_counted = int(alone.mask[0].nonzero()[0])
        assert alone.tokens[0, first_counted - 2 : first_counted].tolist() == [7, 8]


@pytest.mark.parametrize("vocabulary", [5, 264, 4096, 50257])
def test_the_largest_logits_are_those_of_topk(vocabulary):
    logits = torch.randn(7, vocabulary, generator=torch.Generator().manual_seed(vocabulary))
    logits[0, :4] += 9  # several in one block
    for count in 1, 10, 40:
        assert all(map(torch.equal, largest(logits, count), logits.topk(min(count, vocabulary))))
