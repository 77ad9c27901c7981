"""Folders as other trainers write them, and folders that would be misread."""

import json
from dataclasses import replace

import pytest
import quantizing
import torch
from drafting import make_drafter, random_tokens, read, unrolled_logits
from safetensors.torch import load_file, save_file
from tiny import VOCAB_SIZE, tiny_base, tiny_model

from fms_fsdp.errors import UserError
from speculator.drafters.layers.attention import attend
from speculator.drafters.layers.shapes import TransformerShape
from speculator.drafters.layers.transformer import Layer, Rotary
from speculator.drafters.stored import Speculator
from speculator.export import export, exported_base_name, load_exported
from speculator.export.formats.layers import read_layers
from speculator.export.source import Fields, Source

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
MSCALE = {"mscale": 1.0, "mscale_all_dim": 0.7}
LATENT = {"q_lora_rank": 12, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
LATENT |= {"num_key_value_heads": 4, "num_hidden_layers": 1}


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
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {}),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}}),
        ("qwen3", {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, **YARN}}),
    ],
)
@torch.no_grad()
def test_a_sharded_transformers_model_drafts_as_it_predicts(tmp_path, architecture, changes):
    model, tokens = tiny_model(architecture, seed=3, **changes), random_tokens(2, 30)
    for name, bias in model.named_parameters():
        bias += name.endswith("bias") * torch.randn_like(bias)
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
        ("eagle3", "sglang", {"model_type": "qwen2", "tie_word_embeddings": True}, {}),
        ("eagle3", "sglang", {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}, {}),
        ("eagle3", "sglang", {"rope_theta": 1e8, "rope_scaling": {"type": "dynamic", "alpha": 1e3}}, {}),
        ("eagle3", "sglang", {"logit_scale": 4}, {"lm_head.weight": lambda x: x["lm_head.weight"] / 4}),
        (
            "dflash",
            "sglang",
            {"model_type": "dflash"},
            {"encoder.fc.weight": lambda x: x["fc.weight"], "fc.weight": None},
        ),
        ("llama", "transformers", {"logit_scale": 4}, {"lm_head.weight": lambda x: x["lm_head.weight"] / 4}),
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


@pytest.mark.parametrize("rows", [VOCAB_SIZE - 4, VOCAB_SIZE + 56])
@torch.no_grad()
def test_a_small_model_may_pad_its_vocabulary_otherwise(tmp_path, rows):
    model, tokens = tiny_model(vocab_size=rows), random_tokens(1, 12).clamp(max=200)
    model.save_pretrained(tmp_path)
    drafter, shared = load(tmp_path), min(rows, VOCAB_SIZE)
    ours = unrolled_logits(drafter, read(tiny_base(), drafter, tokens), depth=1)[:, :, 0]
    torch.testing.assert_close(ours[..., :shared], model(tokens).logits[:, 1:, :shared], atol=2e-4, rtol=1e-4)
    assert ours.shape[-1] == VOCAB_SIZE and (ours.argmax(-1) < shared).all()


def in_nvfp4(weight):
    values, groups = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), weight.unflatten(1, (-1, 16))
    scale = (groups.abs().amax(2, keepdim=True) * 100 / 6).to(quantizing.FP8)
    sizes = (groups.abs() * 100 / scale.float())[..., None].sub(values).abs().argmin(-1)
    codes = (sizes + 8 * (groups < 0)).flatten(1)
    stored = {"weight_packed": (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), "weight_scale": scale[..., 0]}
    rounded = groups.sign() * values[sizes] * scale.float() / 100
    return stored | {"weight_global_scale": torch.tensor([100.0]), "input_global_scale": torch.ones(1)}, rounded


@pytest.mark.parametrize(
    ("quantize", "settings"),
    [
        *quantizing.FORMATS.values(),
        (quantizing.as_gptq, {"quant_method": "gptq", "bits": 4}),
        (quantizing.as_awq, {"quant_method": "awq", "bits": 4, "version": "gemm"}),
        (in_nvfp4, {"quant_method": "compressed-tensors"}),
    ],
)
def test_quantized_weights_are_read_as_what_they_stand_for(tmp_path, monkeypatch, quantize, settings):
    monkeypatch.setitem(quantizing.FORMATS, "this", (quantize, settings))
    model = tiny_model()
    model.save_pretrained(tmp_path)
    weights = load(quantizing.save_quantized(tmp_path, model, "this")).exported_weights()
    torch.testing.assert_close(weights, dict(model.named_parameters()), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(
    ("architecture", "changes", "settings"),
    [
        ("glm", {"head_dim": 16, "attention_bias": False}, {"is_neox_style": False}),
        ("stablelm", {"partial_rotary_factor": 0.5}, {}),
        ("deepseek_v3", {**LATENT, "rope_parameters": {"rope_type": "yarn", "rope_theta": 50.0, **YARN, **MSCALE}}, {}),
    ],
)
@torch.no_grad()
def test_other_kinds_of_attention_are_those_of_transformers(tmp_path, architecture, changes, settings):
    model, inputs, positions = tiny_model(architecture, **changes), torch.randn(1, 9, 32), torch.arange(9)[None]
    stock, mask = model.model.layers[0].self_attn, torch.full((9, 9), -torch.inf).triu(1)[None, None]
    expected = stock(inputs, position_embeddings=model.model.rotary_emb(inputs, positions), attention_mask=mask)[0]

    config = Fields(model.config.to_dict() | settings, tmp_path)
    source = Source(tmp_path, config, {f".{name}": x for name, x in stock.state_dict().items()}, None, model.config)
    shape = TransformerShape(depth=1, **read_layers(source, config))
    ours, rotation = Layer(shape).self_attn, Rotary(shape)(positions)
    ours.load_state_dict({name[1:]: tensor for name, tensor in source.tensors.items()})
    query, keys_values = ours.query(inputs, rotation)[:, :, None], ours.keys_values(inputs, rotation)
    attended = attend(query, keys_values, None, positions[..., None] >= positions)
    torch.testing.assert_close(ours.output(attended[:, :, 0]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"base_width": 32, "width": 16},
        {"rotary_width": 4, "attention_bias": True},
        {"latent": {"q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 6}, "rotary_width": 4, "key_heads": 4},
    ],
)
@torch.no_grad()
def test_a_variant_of_eagle3_is_written_as_it_was_read(tmp_path, changes):
    base, drafter = tiny_base(), make_drafter("eagle3-own-head", tiny_base(), attention_heads=4, draft_vocab_size=0)
    drafter = type(drafter)(replace(drafter.shape, **changes))
    for weight in drafter.embedding, *drafter.parameters():
        weight.normal_(std=0.3)
    export(Speculator(drafter, base.name, base.config), "sglang", tmp_path)
    again, trace = load(tmp_path), read(base, drafter, random_tokens(1, 12))
    assert again.shape == drafter.shape
    torch.testing.assert_close(unrolled_logits(again, trace), unrolled_logits(drafter, trace))


@torch.no_grad()
def test_dflash2s_scales_mean_what_they_say(tmp_path):
    drafter, base = publish(tmp_path, "dflash2", "sglang"), tiny_base()
    config = json.loads((tmp_path / "config.json").read_text())
    config["dflash_config"] |= {"input_embedding_scale": 3.0, "output_multiplier": 0.5, "attention_value_scale": 2.0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    drafter.embedding, drafter.head = 3 * drafter.embedding, 0.5 * drafter.head
    for layer in drafter.layers:
        layer.self_attn.v_proj.weight *= 2
    trace = read(base, drafter, random_tokens(1, 12))
    torch.testing.assert_close(
        unrolled_logits(load(tmp_path), trace), unrolled_logits(drafter, trace), atol=2e-2, rtol=0
    )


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
    own = {"mask_token_id": 0, "target_layer_ids": [1, 2]}
    publish(tmp_path / "theirs", "dflash-markov-unwindowed", "sglang", {**top, "dflash_config": own | nested})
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
        ("eagle3", "sglang", {"partial_rotary_factor": 2}, {}, "partial_rotary_factor"),
        ("eagle3", "sglang", {"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "dynamic"),
        ("eagle3", "sglang", {"rope_scaling": {"rope_type": "llama3"}}, {}, "RoPE"),
        ("eagle3", "sglang", {"hidden_size": "wide"}, {}, "hidden_size.*valid integer"),
        ("eagle3", "sglang", {"intermediate_size": 7}, {}, "where its config means"),
        ("eagle3", "speculators", {"norm_before_residual": None}, {}, "norm_before_residual is missing"),
        ("eagle3", "speculators", {"eagle_aux_hidden_state_layer_ids": [2, 40]}, {}, "lie among"),
        ("eagle3", "speculators", {"speculators_model_type": "peagle"}, {}, "peagle"),
        ("eagle3", "speculators", {"transformer_layer_config": []}, {}, "transformer_layer_config.*valid dictionary"),
        ("dflash", "sglang", {"sliding_window": None}, {}, "sliding_window is missing"),
        ("dflash", "sglang", {"layer_types": ["linear_attention"] * 2}, {}, "layer_types"),
        ("dspark", "sglang", {"dflash_config": {"projector_type": "domino"}}, {}, "domino"),
        ("dspark", "sglang", {"dflash_config": {"attention_mode": "mla"}}, {}, "mla"),
        ("llama", "transformers", {"layer_types": ["sliding_attention"] * 2, "sliding_window": 4}, {}, "sliding"),
        ("dflash", "sglang", {"dflash_config": {"attention_sink_bias": True}}, {}, "attention_sink_bias"),
        ("dflash2", "speculators", {"conv_group_size": 5}, {}, "conv_group_size"),
        ("dflash", "sglang", {}, {"lm_head.weight": None}, "lacks lm_head.weight"),
        ("dflash", "speculators", {"mask_token_id": 9999}, {}, "mask_token_id"),
        ("dspark", "speculators", {"markov_head_type": "rnn"}, {}, "rnn"),
        ("mlp", "fms", {}, {"speculator.emb.1.weight": lambda x: -x["speculator.emb.0.weight"]}, "unexpected emb.1"),
        ("mlp", "fms", {"vocab_size": 500}, {}, "vocab_size is 500.*--model_path"),
        ("mlp", "arctic", {"architectures": ["ArcticLSTMSpeculatorPreTrainedModel"]}, {}, "LSTM.*no speculator"),
        ("llama", "transformers", {"quantization_config": {"quant_method": "hqq"}}, {}, "hqq"),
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
