"""A family takes one file and one line in the registry."""

import pytest
import torch
from drafting import make_drafter
from medusa import Medusa
from tiny import tiny_base, tiny_model, tiny_tokenizer

import speculator
from speculator.cli import main
from speculator.drafters import REGISTRY, family_of
from speculator.drafters.eagle3 import Eagle3
from speculator.drafters.stored import Speculator, read_speculator
from speculator.export import export


def test_a_family_from_one_file_trains_decodes_and_is_stored(train, tmp_path, monkeypatch, refusal):
    monkeypatch.setitem(REGISTRY, "medusa", "medusa:Medusa")
    run = tmp_path / "run"
    flags = {"drafter": "medusa", "n_speculator_heads": 2, "speculator_width": None, "draft_vocab_size": 200}
    weights, metrics = train(run, **flags, learning_rate=0.03)
    _, untrained = train(tmp_path / "untrained", **flags, learning_rate=1e-9)
    assert len(metrics[0]["loss_by_depth"]) == 2
    assert all(ours["loss"] < theirs["loss"] for ours, theirs in zip(metrics[-4:], untrained[-4:]))

    stored = read_speculator(run / "speculator").drafter
    assert type(stored) is Medusa and stored.head.shape == (200, 32)
    assert torch.equal(stored.guesses.weight, weights["guesses.weight"])

    model, inputs = tiny_model(), tiny_tokenizer()("Some text", return_tensors="pt").input_ids
    options = {"inputs": inputs, "max_new_tokens": 12, "do_sample": False}
    drafted = model.generate(**options, custom_generate=speculator.custom_generate(run, tree_size=6))
    assert torch.equal(drafted, model.generate(**options))

    message = refusal(main, ["export", f"--speculator_path={run}", "--format=sglang", f"--output={tmp_path / 'out'}"])
    assert "No engine serves medusa" in message


class Variant(Eagle3):
    pass


def test_a_subclass_is_not_taken_for_its_parent(tmp_path, monkeypatch):
    base = tiny_base()
    drafter = Variant(make_drafter("eagle3", base).shape)
    with pytest.raises(LookupError, match="Variant is not in"):
        family_of(drafter)
    monkeypatch.setitem(REGISTRY, "variant", f"{__name__}:Variant")
    assert family_of(drafter) == "variant"
    with pytest.raises(speculator.UserError, match=r"holds eagle3, dflash.* drafters, and this is variant"):
        export(Speculator(drafter, base.name, base.config), "speculators", tmp_path)
