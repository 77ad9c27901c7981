"""What a run and an export say about the engines' hidden states of a base model."""

import json
import re
from dataclasses import replace

import pytest
from drafting import make_drafter
from mtp_models import opened, save_with_head
from tiny import save_tiny, tiny_base
from transformers import AutoConfig

from fms_fsdp.errors import UserError
from fms_fsdp.options import parse
from speculator.commands import train as train_command
from speculator.drafters.stored import Speculator
from speculator.engines.support import warn_if_unservable
from speculator.export import export
from speculator.settings.train import TrainConfig


@pytest.mark.parametrize(
    ("architecture", "family", "expected"),
    [
        ("Qwen3_5MoeForConditionalGeneration", "eagle3", None),
        ("Lfm2ForCausalLM", "mlp", None),
        ("Lfm2ForCausalLM", "eagle3", r"vLLM \S+ and SGLang \S+ cannot .* use --drafter=dflash or .* --drafter=llama"),
        ("Lfm2ForCausalLM", "dflash", r"^vLLM \S+ cannot .* SGLang \S+ can\."),
        ("NemotronHForCausalLM", "eagle3", r"^SGLang \S+ cannot .* vLLM \S+ can\."),
        ("GraniteMoeHybridForCausalLM", "dflash", r"or use --drafter=llama"),
    ],
)
def test_the_warning_names_the_engine_and_what_would_work(architecture, family, expected, caplog):
    warn_if_unservable(family, AutoConfig.for_model("llama", architectures=[architecture]))
    assert [bool(re.search(expected, message)) for message in caplog.messages] == [True] * bool(expected)


def test_a_run_says_so_before_it_loads_the_model(tmp_path, caplog, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(train_command, "open_server", stop)
    config = parse(TrainConfig, {"model_path": save_tiny(tmp_path, "gemma2"), "drafter": "eagle3"})
    with pytest.raises(KeyboardInterrupt):
        train_command.train(config)
    assert "cannot give the hidden states of Gemma2ForCausalLM" in caplog.text


def test_layers_that_sglang_would_shift_for_deepseek_are_refused(tmp_path):
    config = AutoConfig.for_model("deepseek_v3", architectures=["DeepseekV3ForCausalLM"])
    early = make_drafter("eagle3", tiny_base())
    early.shape = replace(early.shape, taps=(1, 2))
    with pytest.raises(UserError, match="layer 2"):
        export(Speculator(early, "base", config), "sglang", tmp_path)
    export(Speculator(make_drafter("eagle3", tiny_base(num_hidden_layers=8)), "base", config), "sglang", tmp_path)
    assert (
        json.loads((tmp_path / "config.json").read_text())["eagle_config"]["eagle_aux_hidden_state_layer_ids"][0] == 1
    )


def test_an_export_for_a_multimodal_hybrid_names_the_wrapper_and_takes_none_of_its_layout(tmp_path):
    base, _ = opened(save_with_head(tmp_path / "model", "qwen3_5"))
    export(Speculator(make_drafter("eagle3", base), base.name, base.config), "speculators", tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["speculators_config"]["verifier"]["architectures"] == ["Qwen3_5ForConditionalGeneration"]
    layer = config["transformer_layer_config"]
    assert (layer["hidden_size"], layer["vocab_size"]) == (base.config.hidden_size, base.config.vocab_size)
    assert layer["rope_parameters"].keys() == {"rope_type", "rope_theta"} and "layer_types" not in layer
