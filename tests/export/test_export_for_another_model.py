"""`export --model_path`, and the type that a DFlash names."""

import json

import pytest
from drafting import make_drafter
from tiny import save_tiny, tiny_base

from speculator.cli import main
from speculator.drafters.stored import Speculator, write_speculator


def export(tmp_path, family, format, model):
    base = tiny_base()
    write_speculator(Speculator(make_drafter(family, base), "/moved/away", base.config), tmp_path / "run")
    flags = {"speculator_path": tmp_path / "run", "format": format, "output": tmp_path / "out", "model_path": model}
    main(["export", *(f"--{name}={value}" for name, value in flags.items())])
    return json.loads((tmp_path / "out/config.json").read_text())


@pytest.mark.parametrize(
    ("family", "format", "name", "size"),
    [
        ("mlp", "fms", "hidden_size", 64),
        ("eagle3", "speculators", "num_hidden_layers", 2),
        ("dflash", "sglang", "hidden_size", 64),
        ("llama", "gguf", "vocab_size", 300),
    ],
)
def test_a_model_that_does_not_fit_or_is_not_there_is_refused(family, format, name, size, refusal, tmp_path):
    other = save_tiny(tmp_path / "other", **{name: size})
    assert f"whose {name} is" in refusal(export, tmp_path, family, format, other)
    assert "no such folder" in refusal(export, tmp_path, family, format, tmp_path / "missing")
    assert not (tmp_path / "out").exists()


def test_an_export_describes_the_model_that_was_given(tmp_path):
    other = save_tiny(tmp_path / "other", "qwen3", max_position_embeddings=4096)
    config = export(tmp_path, "eagle3", "speculators", other)
    assert config["speculators_config"]["verifier"] == {"name_or_path": other, "architectures": ["Qwen3ForCausalLM"]}
    assert config["transformer_layer_config"]["max_position_embeddings"] == 4096


@pytest.mark.parametrize("variant", ["dflash", "dspark"])
def test_a_dflash_asks_vllm_for_bfloat16_beside_a_model_in_float16(variant, tmp_path):
    """vLLM builds its config of the drafter from `transformer_layer_config`, and ignores the `dtype` beside that."""
    config = export(tmp_path, variant, "speculators", save_tiny(tmp_path / "other", dtype="float16"))
    assert config["transformer_layer_config"]["dtype"] == "bfloat16"
