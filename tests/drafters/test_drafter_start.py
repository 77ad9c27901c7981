"""The work that starts a drafter, and the weights that Muon takes."""

import pytest
import torch
from drafting import VARIANTS, make_drafter
from tiny import VOCAB_SIZE, tiny_base

from fms_fsdp.optim.muon import muon_parameters
from speculator.drafters.layers import whitening
from speculator.drafters.mlp import MLP


def test_a_resume_initialises_nothing(train, tmp_path, monkeypatch):
    train(tmp_path, num_steps=3, use_dummy_dataset=True)
    for name in "initialize", "prime":
        monkeypatch.setattr(MLP, name, lambda *_, name=name: pytest.fail(f"{name} ran again"))
    _, metrics = train(tmp_path, num_steps=5, use_dummy_dataset=True)
    assert metrics[-1]["step"] == 5


def test_whitening_in_chunks_gives_columns_of_size_one(monkeypatch):
    torch.manual_seed(0)
    samples = torch.randn(500, 8) @ torch.randn(8, 8)
    whole = whitening.whitening(samples)
    monkeypatch.setattr(whitening, "CHUNK_ROWS", 64)
    torch.testing.assert_close(whitening.whitening(samples), whole)
    assert float((samples @ whole).square().mean()) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_muon_takes_linear_maps_and_no_weight_with_a_row_for_each_token(variant):
    wide = {"width": 40} if variant in ("mlp-untied", "llama-own-tables") else {}  # so that no shape rules them out
    drafter = make_drafter(variant, tiny_base(), **wide)
    matrices = {name: weight for name, weight in drafter.named_parameters() if min(weight.shape[:2]) > 8}
    expected = {name for name, weight in matrices.items() if weight.ndim == 2 and len(weight) not in (100, VOCAB_SIZE)}
    assert expected and muon_parameters(drafter) & matrices.keys() == expected
