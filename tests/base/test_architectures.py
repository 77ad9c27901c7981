"""Models load and give transformers' logits, or are refused with the reason."""

import json

import pytest
import sentencepiece
import torch
from agreement import load
from safetensors.torch import load_file, save_file
from tiny import VOCAB_SIZE, save_tiny, tiny_model
from transformers import LlamaForCausalLM, T5Config

from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.loading import load as loading
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.base.loading.pretrained import load_tokenizer
from fms_fsdp.base.models.architecture import active_parameters
from fms_fsdp.base.parallel.layout import check_layout
from fms_fsdp.base.trace import FINAL
from fms_fsdp.errors import UserError

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
WORKING = {
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.2},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 4},
    "phi": {},
    "phi3": {},
    "falcon": {},
    "olmo2": {},
    "cohere": {},
    "qwen2": {},
    "gpt_oss": {**EXPERTS, "sliding_window": 5},
    "llama4_text": {**EXPERTS, "intermediate_size_mlp": 64, "attention_chunk_size": 6},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "moe_intermediate_size": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 6,
    },
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


@torch.no_grad()
def assert_matches(base, stock):
    """Packed documents, then batched decoding on the cache."""
    tokens = torch.randint(VOCAB_SIZE, (1, 32), generator=torch.Generator().manual_seed(0))
    tokens[0, 5] = 0  # the padding token is text like any other
    documents = torch.tensor([[0] * 2 + [1] * 30])
    trace = base.read(tokens, documents, documents >= 0, layers=[2])
    for span in slice(0, 2), slice(2, 32):
        alone = stock(tokens[:, span], output_hidden_states=True)
        torch.testing.assert_close(base.logits(trace.states[FINAL][:, span]), alone.logits, atol=5e-4, rtol=1e-4)
        entering = alone.hidden_states[1 if stock.config.model_type == "mamba" else 2]  # Mamba omits the embeddings
        torch.testing.assert_close(trace.states[2][:, span], entering, atol=5e-4, rtol=1e-4)
    prompts = [[5, 6, 7, 20], [5, 6, 9, 10, 11, 12, 13, 14]]
    trace = generate(base, [Request([Turn(prompt, 6, 0.0)], [0]) for prompt in prompts])
    for row, prompt in enumerate(prompts):
        expected = stock.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
        assert trace.tokens[row][trace.documents[row] == 0].tolist() == expected[0].tolist()


@pytest.mark.parametrize("architecture", WORKING)
def test_architecture_matches_transformers(tmp_path, architecture):
    changes = WORKING[architecture]
    base = load(save_tiny(tmp_path, architecture, **changes))
    assert base.fast_path == (architecture != "llama4_text")
    assert_matches(base, tiny_model(architecture, **changes))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_rounding_does_not_fail_the_probe(tmp_path, dtype):
    base = load(save_tiny(tmp_path, "mixtral"), base_dtype=dtype)
    assert base.fast_path and base.embedding.element_size() == 2


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("bloom", {}),
        ("falcon", {"alibi": True}),
        ("gpt_neo", {"attention_types": [[["global", "local"], 2]], "window_size": 200}),
        ("mamba", {}),
    ],
)
def test_a_model_that_cannot_verify_trees_takes_the_general_path(tmp_path, architecture, changes):
    base = load(save_tiny(tmp_path, architecture, **changes))
    assert not base.fast_path
    assert_matches(base, tiny_model(architecture, **changes))


@pytest.mark.parametrize(
    ("architecture", "changes", "reason"),
    [("bert", {}, "need a causal model"), ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 16}, "narrower")],
)
def test_a_model_that_no_drafter_can_serve_is_refused(tmp_path, architecture, changes, reason):
    with pytest.raises(UserError, match=reason):
        load(save_tiny(tmp_path, architecture, **changes))


def test_an_encoder_decoder_is_refused(tmp_path):
    T5Config().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="encoder-decoder"):
        load(tmp_path)


def change_logits(monkeypatch, change):
    forward = LlamaForCausalLM.forward

    def changed(self, **arguments):
        output = forward(self, **arguments)
        output.logits = change(output.logits)
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", changed)


def test_a_scale_and_a_cap_of_the_logits_are_found_whatever_their_names(tmp_path, monkeypatch):
    change_logits(monkeypatch, lambda logits: 3 * torch.tanh(1.1 * logits / 3))
    head = load(save_tiny(tmp_path)).head
    assert (head.scale, head.cap) == pytest.approx((1.1, 3))


def test_the_probe_notices_any_other_change_to_the_logits(tmp_path, monkeypatch):
    change_logits(monkeypatch, lambda logits: logits + logits.sin())
    with pytest.raises(UserError, match="off its own logits"):
        load(save_tiny(tmp_path))


def test_the_probe_notices_ignored_positions(tmp_path, monkeypatch):
    decoder = type(tiny_model().model)
    forward = decoder.forward
    monkeypatch.setattr(decoder, "forward", lambda self, position_ids=None, **rest: forward(self, **rest))
    assert not load(save_tiny(tmp_path)).fast_path


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_probe_looks_past_a_length_that_its_text_does_not_reach(tmp_path, dtype):
    """From `floor_scale` on, Llama 4 scales its queries by their slots in the cache."""
    changes = {
        **WORKING["llama4_text"],
        "floor_scale": 8192,
        "max_position_embeddings": 16384,
        "no_rope_layer_interval": 2,
    }
    assert not load(save_tiny(tmp_path, "llama4_text", **changes), base_dtype=dtype).fast_path


def test_the_run_says_which_path_it_takes_and_a_flag_forces_the_general_one(tmp_path, caplog):
    caplog.set_level("INFO", "fms_fsdp")
    assert load(save_tiny(tmp_path)).fast_path and "takes the fast path" in caplog.text
    assert not load(tmp_path, general_path=True).fast_path and "--general_path is set" in caplog.text
    with pytest.raises(UserError, match="Leave out one"):
        load(tmp_path, general_path=True, model_arch="embedllama")


def test_a_token_passes_through_its_own_experts_and_the_shared_one():
    model = tiny_model("deepseek_v3", **WORKING["deepseek_v3"])
    idle = 3 * (4 - 2) * 3 * 32 * 16  # layers with experts, experts not chosen, and three matrices in each
    whole = sum(weight.numel() for weight in model.model.layers.parameters())
    assert active_parameters(model.config, model.model.layers) == whole - idle


@pytest.mark.parametrize("model_arch", [None, "embedllama"])
@pytest.mark.parametrize("replacement", [{}, {"model.layers.1.mlp.up_proj.weight": torch.zeros(3, 3)}])
def test_a_missing_or_misshapen_weight_is_refused(tmp_path, model_arch, replacement):
    save_tiny(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights | replacement, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.up_proj"):
        load(tmp_path, model_arch=model_arch)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {}),
        ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "hidden_act": "gelu", "mlp_bias": True}),
        ("mixtral", {}),
        ("gpt_bigcode", {}),
    ],
)
def test_ibm_fms_matches_transformers(tmp_path, architecture, changes):
    pytest.importorskip("fms")
    base = load(save_tiny(tmp_path, architecture, **changes), model_arch=f"embed{architecture}", model_variant="7b")
    assert type(base.module).__module__.startswith("fms.")
    assert_matches(base, tiny_model(architecture, **changes))


@pytest.mark.parametrize(
    ("architecture", "changes", "model_arch", "reason"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "embedllama", "misread.*linear"),
        ("llama", {"head_dim": 16}, "embedllama", "misread.*head_dim"),
        ("mixtral", {"sliding_window": 8}, "embedmixtral", "misread.*sliding_window"),
        ("gpt_bigcode", {"multi_query": False}, "embedgpt_bigcode", "misread.*multi_query"),
        ("granite", {}, "embedllama", "is a granite model"),
        ("mixtral", {}, "embedllama", "use --model_arch=embedmixtral"),
        ("llama", {}, "llama7", "one of embedllama"),
    ],
)
def test_what_ibm_fms_would_misread_is_refused(architecture, changes, model_arch, reason):
    with pytest.raises(UserError, match=reason):
        check_layout(BaseOptions("", model_arch=model_arch), tiny_model(architecture, **changes).config, 1, 1)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"speculator\[fms\]"):
        load(save_tiny(tmp_path), model_arch="embedllama")


@pytest.mark.parametrize(
    ("architecture", "strategy", "tp_size", "ranks", "reason"),
    [
        ("llama", "tp", 4, 4, "2 key-value heads.*of 1 or 2"),
        ("llama", "tp", 2, 3, "number of ranks, 3.*On 3, use 1"),
        ("llama", "tp", 2, 1, "number of ranks, 1"),
        ("llama", "tp", 0, 2, "not a number of ranks"),
        ("gpt_bigcode", "tp", 2, 2, "no tensor-parallel plan.*embedgpt_bigcode"),
        ("llama", "hsdp", 1, 3, "as many ranks on every node"),
    ],
)
def test_an_impossible_layout_is_refused_with_what_would_work(architecture, strategy, tp_size, ranks, reason):
    options = BaseOptions("", sharding_strategy=strategy, tp_size=tp_size)
    with pytest.raises(UserError, match=reason):
        check_layout(options, tiny_model(architecture).config, ranks, min(ranks, 2))


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_a_sentencepiece_file_tokenizes_as_sentencepiece_does(tmp_path, model_type):
    lines = [json.dumps({"draft": n, "verify": "the quick brown fox jumps"[: n % 26]}) for n in range(200)]
    with open(tmp_path / "tokenizer.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=file,
            model_type=model_type,
            vocab_size=330,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    reference = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    for path in tmp_path, tmp_path / "tokenizer.model":
        tokenizer = load_tokenizer(str(path))
        assert tokenizer.eos_token_id == reference.eos_id()
        for text in "the quick fox", "verify 123  drafts\nof naïve text":
            assert tokenizer.encode(text) == reference.encode(text, add_bos=True)
            assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text
