"""Folders as other trainers write them, and folders that would be misread."""

import json

import pytest
import torch
from drafting import make_drafter, random_tokens, read, unrolled_logits
from safetensors.torch import load_file, save_file
from tiny import tiny_base, tiny_model

from fms_fsdp.errors import UserError
from speculator.drafters.stored import Speculator
from speculator.export import export, exported_base_name, load_exported

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}


def load(folder, base=None):
    base = base or tiny_base()
    return load_exported(folder, lambda: (base.embedding, base.head.weight), base.config)


def publish(folder, variant, format, config=None, tensors=None):
    """Export, then change fields and tensors. None removes one, and a function makes one from the tensors."""
    base = tiny_base()
    drafter = make_drafter(variant, base)
    export(Speculator(drafter, base.name, base.config), format, folder)
    fields = json.loads((folder / "config.json").read_text()) | (config or {})
    (folder / "config.json").write_text(json.dumps({key: x for key, x in fields.items() if x is not None}))
    weights = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    weights |= {name: make and make(weights).clone() for name, make in (tensors or {}).items()}
    save_file({name: x for name, x in weights.items() if x is not None}, folder / "model.safetensors")
    return drafter


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}}),
        ("qwen3", {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, **YARN}}),
    ],
)
@torch.no_grad()
def test_a_sharded_transformers_model_drafts_as_it_predicts(tmp_path, architecture, changes):
    model, tokens = tiny_model(architecture, seed=3, **changes), random_tokens(2, 30)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    drafter = load(tmp_path)
    ours = unrolled_logits(drafter, read(tiny_base(), drafter, tokens), depth=1)[:, :, 0]
    torch.testing.assert_close(ours, model(tokens).logits[:, 1:], atol=2e-4, rtol=1e-4)
    assert exported_base_name(tmp_path) is None


@pytest.mark.parametrize(
    ("variant", "format", "config", "tensors"),
    [
        ("eagle3", "speculators", {}, {"embed_tokens.weight": None}),
        ("eagle3", "sglang", {"eagle_aux_hidden_state_layer_ids": None, "rope_parameters": None}, {"t2d": None}),
        ("eagle3", "sglang", {"architectures": ["LlamaForCausalLM"], "eagle_config": None, "head_dim": None}, {}),
        ("dflash", "speculators", {}, {"embed_tokens.weight": None, "lm_head.weight": None}),
        ("mlp", "fms", {}, {"speculator.emb.2.weight": lambda x: x["speculator.emb.0.weight"]}),
    ],
)
@torch.no_grad()
def test_what_other_writers_omit_or_repeat_changes_nothing(tmp_path, variant, format, config, tensors):
    drafter = publish(tmp_path, variant, format, config, tensors)
    again, trace = load(tmp_path), read(tiny_base(), drafter, random_tokens(1, 12))
    logits = unrolled_logits(again, trace)[..., torch.searchsorted(again.vocabulary, drafter.vocabulary)]
    torch.testing.assert_close(logits, unrolled_logits(drafter, trace), atol=1e-4, rtol=1e-4)


MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 7, "use_sliding_window": True}


@pytest.mark.parametrize(
    ("top", "nested", "sliding", "causal"),
    [
        ({}, {"projector_type": "dspark", "attention_mode": "gqa", "confidence_head_alpha": 1.0}, (), ()),
        (MIXED, {}, (0,), (0,)),
        (MIXED | {"is_causal": False}, {}, (0,), ()),
        (MIXED, {"causal": True}, (0,), (0, 1)),
        ({}, {"use_swa": True, "swa_window_size": 7}, (0, 1), ()),
    ],
)
def test_other_trainers_dspark_configs_mean_what_they_do_in_vllm(tmp_path, top, nested, sliding, causal):
    own = {"mask_token_id": 0, "target_layer_ids": [0, 1, 2]}
    publish(tmp_path / "theirs", "dspark", "sglang", {**top, "dflash_config": own | nested})
    drafter, base = load(tmp_path / "theirs"), tiny_base()
    assert (drafter.shape.sliding_layers, drafter.shape.causal_layers) == (sliding, causal)
    assert drafter.shape.sliding_window == (7 if sliding else None)
    export(Speculator(drafter, base.name, base.config), "sglang", tmp_path / "ours")
    assert load(tmp_path / "ours").shape == drafter.shape


def test_a_bfloat16_model_with_a_tied_lm_head_trains_in_float32_untied(tmp_path):
    tiny_model(tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path)
    drafter = load(tmp_path)
    assert all(p.dtype == torch.float32 and p.requires_grad for p in drafter.parameters())
    assert drafter.lm_head.weight.data_ptr() != drafter.embed_tokens.weight.data_ptr()


@pytest.mark.parametrize(
    ("variant", "format", "config", "tensors", "message"),
    [
        ("eagle3", "sglang", {}, {"fc.weight": None}, "lacks fc.weight"),
        ("eagle3", "sglang", {}, {"lm_head.weight": None}, "lacks lm_head.weight"),
        ("eagle3", "sglang", {}, {"fc.bias": lambda x: x["norm.weight"]}, "unexpected fc.bias"),
        ("eagle3", "sglang", {}, {"d2t": None}, "lacks a d2t"),
        ("eagle3", "sglang", {}, {"d2t": lambda x: x["d2t"] + 500}, "ascending tokens"),
        ("eagle3", "sglang", {}, {"t2d": lambda x: ~x["t2d"]}, "different tokens"),
        ("eagle3", "sglang", {}, {"fc.weight": lambda x: x["fc.weight"] / 0}, "not finite"),
        ("eagle3", "sglang", {}, {"fc.weight": lambda x: x["fc.weight"].to(torch.int8)}, "quantized"),
        ("eagle3", "sglang", {"eagle_aux_hidden_state_layer_ids": [0, 1]}, {}, "vLLM read"),
        ("eagle3", "sglang", {"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
        ("eagle3", "sglang", {"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "dynamic"),
        ("eagle3", "sglang", {"rope_scaling": {"rope_type": "llama3"}}, {}, "RoPE"),
        ("eagle3", "sglang", {"hidden_size": "wide"}, {}, "hidden_size.*valid integer"),
        ("eagle3", "sglang", {"intermediate_size": 7}, {}, "where its config means"),
        ("eagle3", "speculators", {"norm_before_residual": None}, {}, "norm_before_residual is missing"),
        ("eagle3", "speculators", {"eagle_aux_hidden_state_layer_ids": [2, 40]}, {}, "lie among"),
        ("eagle3", "speculators", {"speculators_model_type": "peagle"}, {}, "peagle"),
        ("eagle3", "speculators", {"transformer_layer_config": []}, {}, "transformer_layer_config.*valid dictionary"),
        ("dflash", "sglang", {"layer_types": ["sliding_attention"] * 2}, {}, "sliding_window is missing"),
        ("dflash", "sglang", {"layer_types": ["linear_attention"] * 2}, {}, "layer_types"),
        ("dspark", "sglang", {"dflash_config": {"projector_type": "domino"}}, {}, "domino"),
        ("dspark", "sglang", {"dflash_config": {"attention_mode": "mla"}}, {}, "mla"),
        ("llama", "transformers", {"layer_types": ["sliding_attention"] * 2, "sliding_window": 4}, {}, "sliding"),
        ("dflash", "sglang", {"dflash_config": {"conv_kernel_size": 2}}, {}, "conv_kernel_size"),
        ("dflash", "sglang", {}, {"lm_head.weight": None}, "lacks lm_head.weight"),
        ("dflash", "speculators", {"mask_token_id": 9999}, {}, "mask_token_id"),
        ("dspark", "speculators", {"markov_head_type": "rnn"}, {}, "rnn"),
        ("mlp", "fms", {}, {"speculator.emb.1.weight": lambda x: -x["speculator.emb.0.weight"]}, "unexpected emb.1"),
        ("mlp", "fms", {"vocab_size": 500}, {}, "vocab_size is 500.*--model_path"),
        ("mlp", "arctic", {"architectures": ["ArcticLSTMSpeculatorPreTrainedModel"]}, {}, "LSTM.*no speculator"),
        ("llama", "transformers", {"quantization_config": {"bits": 4}}, {}, "quantization_config"),
        ("llama", "transformers", {"hidden_act": "gelu"}, {}, "gelu"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, variant, format, config, tensors, message):
    publish(tmp_path, variant, format, config, tensors)
    with pytest.raises(UserError, match=message):
        load(tmp_path)


def test_a_speculator_for_a_model_of_another_width_is_refused(tmp_path):
    publish(tmp_path, "eagle3", "speculators")
    with pytest.raises(UserError, match="hidden_size is 32"):
        load(tmp_path, tiny_base(hidden_size=64))


def test_weights_that_are_cut_short_pickled_or_absent_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"config\.json"):
        load(tmp_path)
    publish(tmp_path, "llama", "transformers")
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match="cannot be read"):
        load(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="convert them to safetensors"):
        load(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "lost.safetensors"}}')
    with pytest.raises(UserError, match=r"lost\.safetensors cannot be read"):
        load(tmp_path)
