"""A run that starts from trained weights: it hands back none that are worse, and its card says whose they were."""

import pytest
import torch
import yaml
from drafting import random_tokens, read, unrolled_logits
from huggingface_hub import metadata_load
from safetensors.torch import load_file
from tiny import save_tiny, tiny_base, tiny_model

from speculator.cli import main
from speculator.drafters.model_card import start_entry
from speculator.export import load_exported
from speculator.settings.train import TrainConfig
from speculator.training.start import choose_start

RUN = {"speculator_width": None, "corpus_tokens": 2000, "validation_share": 0.2, "answer_temperature": 0}
RUN |= {"num_steps": 4, "stage2_start_step": 4, "batch_size": 2}


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    """The base model itself, so no drafter is better."""
    folder = tmp_path_factory.mktemp("published") / "little `twin`"
    save_tiny(folder)
    (folder / "README.md").write_text("---\nlicense: other\nlicense_name: share-alike\n---\nA model.")
    return folder


@pytest.mark.parametrize(
    "ranks", [{}, pytest.param({"nproc": 2, "speculator_sharding": "sdp"}, marks=pytest.mark.slow)]
)
def test_training_that_does_harm_is_undone(twin, train, tmp_path, capfd, ranks):
    weights, _ = train(tmp_path / "run", **RUN, **ranks, init_from=twin, learning_rate=1.0)
    torch.testing.assert_close(weights["lm_head.weight"], tiny_model().lm_head.weight, atol=0, rtol=0)
    said = capfd.readouterr().err
    assert said.index("Before any training") < said.index("the start's weights are kept")


def test_an_extension_that_does_harm_is_undone_also_after_the_speculator_was_damaged(twin, train, tmp_path):
    flags = {**RUN, "init_from": twin, "learning_rate": 1.0}
    first, _ = train(tmp_path / "run", **flags)
    longer, _ = train(tmp_path / "run", **flags | {"num_steps": 6, "stage2_start_step": 6})
    (tmp_path / "run/speculator/model.safetensors").unlink()
    again, _ = train(tmp_path / "run", **flags | {"num_steps": 6, "stage2_start_step": 6})
    torch.testing.assert_close([longer, again], [first, first], atol=0, rtol=0)


def test_training_that_helps_is_kept(train, tmp_path, capsys):
    stranger = save_tiny(tmp_path / "stranger", seed=1)
    flags = RUN | {"num_steps": 40, "stage2_start_step": 40, "report_interval": 40, "checkpoint_interval": 40}
    weights, _ = train(tmp_path / "run", **flags, init_from=stranger, learning_rate=0.03)
    assert not torch.equal(weights["lm_head.weight"], tiny_model(seed=1).lm_head.weight)
    assert "start's weights" not in capsys.readouterr().err


def test_the_rate_follows_the_size_of_the_weights(train, tmp_path):
    rates = []
    for size in 0.2, 0.02:
        start = save_tiny(tmp_path / f"start{size}", initializer_range=size)
        train(tmp_path / f"run{size}", **RUN, init_from=start, learning_rate=None, recipe="tuned")
        rates.append(yaml.safe_load((tmp_path / f"run{size}/config.yaml").read_text())["learning_rate"])
    assert rates[0] == pytest.approx(10 * rates[1], rel=0.01)


def test_every_card_names_the_starts_and_their_licences(twin, train, tmp_path):
    train(tmp_path / "first", **RUN, init_from=twin)
    main(["export", f"--speculator_path={tmp_path}/first", "--format=transformers", f"--output={tmp_path}/served"])
    train(tmp_path / "second", **RUN, init_from=tmp_path / "served")
    main(["export", f"--speculator_path={twin}", f"--model_path={twin}", "--format=gguf", f"--output={tmp_path}/gguf"])
    published = {"name": twin.name, "license": "share-alike"}
    for folder in "first/speculator", "served", "gguf":
        assert metadata_load(tmp_path / folder / "README.md")["started_from"] == [published]
    card = tmp_path / "second/speculator/README.md"
    assert metadata_load(card)["started_from"] == [published, {"name": "served", "license": None}]
    assert "from `` little `twin` ``, whose licence is `share-alike`" in card.read_text()
    assert str(twin.parent) not in card.read_text()


@pytest.mark.parametrize(
    ("text", "license"),
    [
        (b"\xef\xbb\xbf---\r\nlicense: mit\r\n---\r\nCaf\xe9", "mit"),
        (b"\n---\nlicense:\n- mit\n- gemma\n---\n", "mit, gemma"),
        (b"---\nlicense: [\n---\n", None),
        (b"---\n- a list\n---\n", None),
        (b"# No metadata", None),
    ],
)
def test_a_card_is_read_however_it_was_saved(tmp_path, text, license):
    (tmp_path / "README.md").write_bytes(text)
    assert start_entry("owner/name", tmp_path / "README.md") == {"name": "owner/name", "license": license}


@torch.no_grad()
def with_idle_layers(folder):
    model = tiny_model(seed=2, num_hidden_layers=5)
    for layer in model.model.layers[1], model.model.layers[3]:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.save_pretrained(folder)
    return model


def test_a_small_model_loses_the_layers_that_do_least(train, refusal, tmp_path):
    model, tokens, base = with_idle_layers(tmp_path / "small"), random_tokens(1, 12), tiny_base()
    flags = {**RUN, "init_from": tmp_path / "small", "learning_rate": 1e-9, "engine": "transformers"}
    train(tmp_path / "run", **flags, speculator_layers=3)
    assert "model.layers.3.mlp.up_proj.weight" not in load_file(tmp_path / "run/transformers/model.safetensors")
    drafter = load_exported(tmp_path / "run/transformers", tuple, base.config)
    ours = unrolled_logits(drafter, read(base, drafter, tokens), depth=1)[:, :, 0]
    torch.testing.assert_close(ours, model(tokens).logits[:, 1:], atol=1e-3, rtol=0)
    assert "cannot be obeyed" in refusal(train, tmp_path / "more", **flags, speculator_layers=6)


def test_a_forecast_times_a_small_model_as_it_will_be_cut(tmp_path):
    with_idle_layers(tmp_path)
    config = TrainConfig(model_path="any", init_from=str(tmp_path), speculator_layers=3)
    start = choose_start(tiny_base(), config, config)
    weights = start.untrained(tiny_base()).exported_weights()
    assert {name.split(".")[2] for name in weights if ".layers." in name} == {"0", "1", "2"}
    assert not any(weight.is_meta for weight in weights.values()) and len(start.existing.layers) == 5
