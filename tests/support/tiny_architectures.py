"""Tiny random checkpoints with the config structure of published models.

Windows, chunks and switch points are scaled down, so that a text of 100 tokens crosses them.
"""
# ruff: noqa: C408, E501
# fmt: off

import json
import os

import torch
from tiny import VOCAB_SIZE, tiny_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

V, H, W = VOCAB_SIZE, 128, 32  # the vocabulary, the width and the window
BASE = dict(vocab_size=V, hidden_size=H, intermediate_size=128, num_hidden_layers=6, num_attention_heads=4,
            num_key_value_heads=2, max_position_embeddings=4096, initializer_range=0.1,
            bos_token_id=1, eos_token_id=0, pad_token_id=0)
GQA = dict(BASE, head_dim=64)
QMOE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
DELTA = dict(linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=2, linear_num_value_heads=4,
             num_hidden_layers=8)
DMOE = dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, n_group=1, topk_group=1)
MLA = dict(BASE, **DMOE, num_key_value_heads=4, kv_lora_rank=32, q_lora_rank=32, qk_rope_head_dim=16,
           qk_nope_head_dim=32, v_head_dim=32)
INDEX = dict(index_topk=W, index_head_dim=32, index_n_heads=16)
YARN = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=1024, beta_fast=32.0,
            beta_slow=1.0)
DYARN = dict(YARN, mscale=1.0, mscale_all_dim=1.0)
QVIS = dict(depth=2, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=H, num_position_embeddings=16)
QIDS = dict(image_token_id=5, video_token_id=6, vision_start_token_id=7, vision_end_token_id=8)
MROPE = dict(rope_type="default", rope_theta=5e6, mrope_section=[12, 10, 10], mrope_interleaved=True)
MROPE_PART = dict(MROPE, mrope_section=[3, 3, 2], partial_rotary_factor=0.25)
VIS = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
PIXTRAL = dict(VIS, model_type="pixtral", head_dim=16, image_size=28, patch_size=14)
MAMBA = dict(mamba_n_heads=8, mamba_d_state=16, mamba_chunk_size=16)
G3N = dict(GQA, num_hidden_layers=10, sliding_window=W, vocab_size_per_layer_input=V, hidden_size_per_layer_input=8,
           num_kv_shared_layers=5, laurel_rank=8, activation_sparsity_pattern=[0.95] * 3 + [0.0] * 7)
G4 = dict(GQA, sliding_window=W, global_head_dim=128, final_logit_softcapping=30.0, vocab_size_per_layer_input=V)
G4BIG = dict(G4, hidden_size_per_layer_input=0, attention_k_eq_v=True, num_global_key_value_heads=2,
             use_bidirectional_attention="vision")
G4WRAP = dict(vision_config=dict(VIS, num_key_value_heads=2, head_dim=16, position_embedding_size=16),
              image_token_id=5, video_token_id=6, audio_token_id=7, boi_token_id=8, eoi_token_id=9, boa_token_id=10,
              eoa_token_index=11)


def without(d, *keys):
    return {k: v for k, v in d.items() if k not in keys}


# name: (model_type, config)
SPECS = {
    "qwen3": ("qwen3", GQA),
    "qwen3_moe": ("qwen3_moe", dict(GQA, **QMOE)),
    "qwen3_next": ("qwen3_next", dict(GQA, **QMOE, **DELTA, shared_expert_intermediate_size=32)),
    "qwen3_5": ("qwen3_5", dict(QIDS, vision_config=QVIS, text_config=dict(GQA, **DELTA, rope_parameters=MROPE_PART))),
    "qwen3_5_moe": ("qwen3_5_moe", dict(QIDS, vision_config=QVIS, text_config=dict(
        without(GQA, "intermediate_size"), **DELTA, **QMOE, shared_expert_intermediate_size=32,
        rope_parameters=MROPE_PART))),
    "qwen3_vl": ("qwen3_vl", dict(QIDS, vision_config=dict(QVIS, deepstack_visual_indexes=[0]),
                                  text_config=dict(GQA, rope_parameters=MROPE))),
    "gemma3": ("gemma3", dict(
        vision_config=dict(VIS, image_size=28, patch_size=14), mm_tokens_per_image=4, image_token_index=5,
        boi_token_index=6, eoi_token_index=7, text_config=dict(GQA, sliding_window=W, query_pre_attn_scalar=64,
        rope_parameters=dict(full_attention=dict(rope_type="linear", factor=8.0, rope_theta=1e6),
                             sliding_attention=dict(rope_type="default", rope_theta=1e4))))),
    "gemma3n_text": ("gemma3n_text", G3N),
    "gemma3n": ("gemma3n", dict(
        text_config=dict(G3N, vocab_size=V + 256), image_token_id=V + 1, audio_token_id=V + 129, boi_token_id=5,
        eoi_token_id=V, boa_token_id=6, eoa_token_id=V + 128,
        vision_config=dict(architecture="test_resnet", hidden_size=96, vocab_offset=V),
        audio_config=dict(hidden_size=32, conf_num_attention_heads=2, conf_num_hidden_layers=1, vocab_offset=V + 128))),
    "gemma4_31b": ("gemma4", dict(G4WRAP, text_config=G4BIG)),
    "gemma4_moe": ("gemma4", dict(G4WRAP, text_config=dict(
        G4BIG, enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=32))),
    "gemma4_e4b": ("gemma4", dict(G4WRAP, text_config=dict(
        G4, num_hidden_layers=12, hidden_size_per_layer_input=8, num_kv_shared_layers=6))),
    "gpt_oss": ("gpt_oss", dict(GQA, num_local_experts=4, num_experts_per_tok=2, sliding_window=W,
                                rope_parameters=dict(YARN, rope_theta=150000.0, truncate=False))),
    "deepseek_v3": ("deepseek_v3", dict(MLA, first_k_dense_replace=1, rope_parameters=DYARN)),
    "deepseek_v32": ("deepseek_v32", dict(MLA, **INDEX, first_k_dense_replace=1, rope_parameters=DYARN)),
    "deepseek_v4": ("deepseek_v4", dict(without(GQA, "intermediate_size"), **without(DMOE, "n_group", "topk_group"),
                                        **INDEX, num_key_value_heads=1, q_lora_rank=32, o_groups=2, o_lora_rank=16,
                                        sliding_window=W)),
    "glm4_moe": ("glm4_moe", dict(GQA, **DMOE, attention_bias=True, use_qk_norm=True, partial_rotary_factor=0.5)),
    "glm4_moe_lite": ("glm4_moe_lite", MLA),
    "glm5": ("glm_moe_dsa", dict(MLA, **INDEX, first_k_dense_replace=1)),
    "kimi_k25": ("kimi_k25", dict(
        QIDS, tie_word_embeddings=False, projection_hidden_size=32, vision_config=dict(VIS, pos_emb_height=4, pos_emb_width=4),
        text_config=dict(MLA, model_type="kimi_k2", first_k_dense_replace=1, rope_parameters=DYARN))),
    "kimi_linear": ("kimi_linear", dict(
        without(MLA, "n_routed_experts"), q_lora_rank=None, num_local_experts=4, linear_head_dim=16, linear_num_heads=4,
        num_hidden_layers=4, layer_types=["linear_attention"] * 3 + ["full_attention"],
        mlp_layer_types=["dense"] + ["sparse"] * 3)),
    "minimax_m1": ("minimax", dict(GQA, num_local_experts=4, block_size=16)),
    "minimax_m2": ("minimax_m2", dict(GQA, num_local_experts=4, num_experts_per_tok=2, partial_rotary_factor=0.5)),
    "llama4": ("llama4", dict(
        image_token_index=5, boi_token_index=6, eoi_token_index=7,
        vision_config=dict(VIS, image_size=28, intermediate_size=128, vision_output_dim=32, projector_input_dim=32,
                           projector_output_dim=32),
        text_config=dict(GQA, intermediate_size_mlp=128, num_local_experts=4, attention_chunk_size=W, floor_scale=W))),
    "mistral3": ("mistral3", dict(tie_word_embeddings=False, vision_config=PIXTRAL,
                                  text_config=dict(GQA, model_type="mistral", sliding_window=None))),
    "ministral3": ("mistral3", dict(tie_word_embeddings=False, vision_config=PIXTRAL, text_config=dict(
        GQA, model_type="ministral3", rope_parameters=dict(DYARN, llama_4_scaling_beta=0.1)))),
    "mistral_small4": ("mistral3", dict(tie_word_embeddings=False, vision_config=PIXTRAL, text_config=dict(
        MLA, model_type="mistral4", rope_parameters=dict(DYARN, llama_4_scaling_beta=0.1)))),
    "granite4_hybrid": ("granitemoehybrid", dict(
        BASE, **MAMBA, num_local_experts=4, shared_intermediate_size=64, position_embedding_type="nope",
        layer_types=["mamba", "mamba", "attention"] * 2, logits_scaling=6.0, embedding_multiplier=12.0,
        residual_multiplier=0.22, attention_multiplier=0.03)),
    "granite4_micro": ("granitemoehybrid", dict(  # the same class with attention layers only
        BASE, **MAMBA, num_local_experts=0, num_experts_per_tok=0, shared_intermediate_size=64,
        position_embedding_type="rope", layer_types=["attention"] * 6, logits_scaling=6.0, embedding_multiplier=12.0,
        residual_multiplier=0.22, attention_multiplier=0.03)),
    "nemotron_h": ("nemotron_h", dict(
        without(GQA, "num_hidden_layers"), **DMOE, hybrid_override_pattern="MEM*EM", mamba_num_heads=8, mamba_head_dim=32,
        n_groups=2, ssm_state_size=16, chunk_size=16, moe_shared_expert_intermediate_size=32)),
    "lfm2": ("lfm2", dict(BASE, full_attn_idxs=[2, 5])),
    "falcon_h1": ("falcon_h1", dict(GQA, **MAMBA, mamba_d_ssm=128, lm_head_multiplier=0.5)),
    "phi4": ("phi3", BASE),
    "phi4_mini": ("phi3", dict(  # LongRoPE, with its switch (4,096 in the published model) scaled down to 64
        BASE, tie_word_embeddings=False, original_max_position_embeddings=64, sliding_window=262144,
        rope_parameters=dict(rope_type="longrope", rope_theta=1e4, partial_rotary_factor=0.75,
                             original_max_position_embeddings=64, short_factor=[1.0] * 12,
                             long_factor=[1.0 + 2 * i for i in range(12)]))),
    "olmo3": ("olmo3", dict(BASE, sliding_window=W, rope_parameters=dict(
        full_attention=dict(YARN, rope_theta=5e5), sliding_attention=dict(rope_type="default", rope_theta=5e5)))),
}


# Overrides that leave one layer of each kind, for tests in which passes are slow.
SHALLOW = {
    "qwen3_next": dict(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]),
    "qwen3_moe": dict(num_hidden_layers=2),
    "gpt_oss": dict(num_hidden_layers=2),
    "nemotron_h": dict(hybrid_override_pattern="ME*"),
    "llama4": dict(text_config=dict(SPECS["llama4"][1]["text_config"], num_hidden_layers=2, no_rope_layer_interval=2)),
}


def chosen(usual):
    """The names to test: these, unless ARCHITECTURES gives others or says "all". The gemma3n wrapper needs timm."""
    names = os.environ.get("ARCHITECTURES", "").split()
    return [name for name in SPECS if name != "gemma3n"] if names == ["all"] else names or usual


def auto_class(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def build(name, folder, **overrides):
    """Write the bfloat16 checkpoint."""
    model_type, settings = SPECS[name]
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps({**settings, **overrides})))
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
            model.get_input_embeddings().weight.mul_(0.3)  # or a tied head would only repeat its input
        model.get_output_embeddings().weight[5:12] = 0  # so that it writes no image's placeholder
        for key, weight in model.named_parameters():
            if key.endswith("bias") and not weight.any():
                weight.normal_(std=0.05)
            weight.data = weight.data.bfloat16()  # and not the buffers: MiniMax's decays must agree with one another
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def stock_model(folder):
    """As transformers itself loads it, in float32."""
    return auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
