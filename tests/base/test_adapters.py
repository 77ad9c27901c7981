"""A LoRA adapter as the base model is the model that peft makes of it."""

import json
import shutil

import pytest
import torch
from agreement import load
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from quantizing import assert_is, save_quantized
from tiny import save_tiny, tiny_model, tiny_tokenizer
from tiny_architectures import build, stock_model

from fms_fsdp.base.loading import adapters
from fms_fsdp.base.loading.fingerprint import model_fingerprint
from fms_fsdp.errors import UserError


def save_adapter(folder, stock, base_name, seed=0, **settings):
    torch.manual_seed(seed)
    adapted = get_peft_model(stock, LoraConfig(**{"target_modules": ["q_proj", "down_proj"], "r": 4, **settings}))
    for name, weight in adapted.named_parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight) * ("magnitude" not in name)
    adapted.peft_config["default"].base_model_name_or_path = str(base_name)
    adapted.save_pretrained(folder)
    return adapted.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("tied", "settings"),
    [(True, {}), (False, {"modules_to_save": ["lm_head", "norm"]}), (True, {"target_modules": ["v_proj", "lm_head"]})],
)
def test_an_adapter_gives_pefts_logits(tmp_path, tied, settings):
    base_name = save_tiny(tmp_path / "base", tie_word_embeddings=tied)
    adapted = save_adapter(tmp_path / "lora", tiny_model(tie_word_embeddings=tied), base_name, **settings)
    assert_is(tmp_path / "lora", adapted)


def test_an_adapter_on_a_quantized_model(tmp_path):
    stock = tiny_model()
    base_name = save_quantized(save_tiny(tmp_path / "base"), stock, "compressed-int4")
    assert_is(tmp_path / "lora", save_adapter(tmp_path / "lora", stock, base_name))


def test_an_adapter_on_a_wrapper_and_its_vision_tower(tmp_path):
    base_name = build("gemma3", tmp_path / "base")
    assert_is(tmp_path / "lora", save_adapter(tmp_path / "lora", stock_model(base_name), base_name))


def test_an_adapter_brings_its_chat_template_and_has_its_own_fingerprint(tmp_path):
    base_name = save_tiny(tmp_path / "base", chat=False)
    for seed in 0, 1:
        save_adapter(tmp_path / str(seed), tiny_model(), base_name, seed)
    tiny_tokenizer().save_pretrained(tmp_path / "1")
    assert [bool(load(tmp_path / seed).tokenizer.chat_template) for seed in "01"] == [False, True]
    assert len({model_fingerprint(str(tmp_path / name)) for name in ("base", "0", "1")}) == 3


def test_an_adapter_beside_whole_weights_is_left_out_as_engines_do(tmp_path, caplog):
    save_adapter(tmp_path / "lora", tiny_model(), save_tiny(tmp_path / "both"))
    shutil.copytree(tmp_path / "lora", tmp_path / "both", dirs_exist_ok=True)
    assert_is(tmp_path / "both", tiny_model())
    assert "adapter is left out" in caplog.text


def test_an_adapter_that_cannot_be_used_is_refused_with_the_cure(tmp_path, monkeypatch):
    base_name, folder = save_tiny(tmp_path / "base"), tmp_path / "lora"

    def refused(reason, **changes):
        settings = folder / "adapter_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | changes))
        with pytest.raises(UserError, match=reason):
            load(folder)

    save_adapter(folder, tiny_model(num_hidden_layers=5), base_name)
    refused(r"does not fit its model at .*layers\.4")
    save_adapter(folder, tiny_model(hidden_size=64), base_name)
    refused("does not fit its model")
    refused("the model that the adapter .* names", base_model_name_or_path=str(tmp_path / "moved"))
    refused("Set its base_model_name_or_path", base_model_name_or_path=None)
    get_peft_model(tiny_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)).save_pretrained(
        folder
    )
    refused("acts on the prompt", base_model_name_or_path=base_name)
    monkeypatch.setattr(adapters, "find_spec", lambda name: None)
    refused("pip install peft")
