"""What "no mismatch" was checked against, and that neither a tie nor our own kernels can hide one."""

import pytest
import torch
from drafting import make_drafter
from tiny import tiny_model, tiny_tokenizer

from fms_fsdp.base.models.static import StaticModel
from fms_fsdp.data.prompts import Prompt
from speculator.decoding.decoder import Sampling, speculative_strategy
from speculator.evaluation import answers
from speculator.evaluation.measure import evaluate
from speculator.evaluation.sections import summary


def test_a_wrong_kernel_shows_also_where_generate_is_no_longer_timed(tiny_folder, monkeypatch):
    base = StaticModel.sharing_weights(tiny_model(), tiny_tokenizer())
    base.name = tiny_folder
    strategy = speculative_strategy(base, make_drafter("mlp", base), 3)
    prompts = [Prompt.from_text(text) for text in ("one", "two")]
    assert "no mismatch against transformers" in summary(evaluate(base, strategy, prompts, Sampling(6)))
    monkeypatch.setattr(base, "stock_generate", lambda *_: None)
    monkeypatch.setitem(base.kernels, base.output_layer, lambda hidden: base.output_layer(hidden).roll(1, -1))
    assert evaluate(base, strategy, prompts, Sampling(6))["mismatches"] == 2


@pytest.mark.parametrize(
    ("answer", "others", "expected"),
    [
        ([0, 1, 2], [[0, 1, 2]], None),
        ([1, 1, 2], [[0, 1, 2]], (0, 0.0, True)),
        ([1, 1, 0], [[0, 1, 2]], (2, 3.0, False)),
        ([1, 1, 2], [[2, 1, 2], [0, 1, 2]], (0, 4.0, False)),
        ([0, 1, 2], [[0, 1]], (2, 0.0, False)),
    ],
)
def test_a_tie_hides_no_real_difference(answer, others, expected):
    logits = torch.tensor([[5.0, 5, 1], [0, 2, 1], [1, 0, 4]])
    found = answers._mismatch(logits, 1e-7, answer, others)
    assert (found and tuple(found.values())) == expected
