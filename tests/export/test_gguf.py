"""GGUF files. Those that llama.cpp serves are in tests/server/test_served_exports.py."""

import httpx2
import pytest
import torch
from drafting import make_drafter, random_tokens, read, unrolled_logits
from llama_cpp import LlamaServer
from tiny import save_tiny, tiny_base, tiny_model, tiny_tokenizer
from transformers import AutoTokenizer

from fms_fsdp.errors import UserError
from speculator.drafters.stored import Speculator
from speculator.export import export, load_exported, serving_command
from speculator.export.gguf.writing import can_convert, write_base

DEEP = {"num_hidden_layers": 8}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("deep"), **DEEP)


def exported(model, folder, variant, **changes):
    base = tiny_base(**DEEP)
    drafter = make_drafter(variant, base, **changes)
    export(Speculator(drafter, model, base.config), "gguf", folder)
    return base, drafter


def load(folder, base):
    return load_exported(folder, lambda: (base.embedding, base.head.weight), base.config)


@pytest.mark.parametrize("variant", ["eagle3", "dflash", "dflash-sliding", "dspark", "dflash2", "llama"])
@torch.no_grad()
def test_an_export_reads_back(variant, model, tmp_path, monkeypatch):
    monkeypatch.setattr("speculator.export.gguf.writing.PRECISION", "F32")
    base, drafter = exported(model, tmp_path, variant, fc_norm=False)
    again, trace = load(tmp_path, base), read(base, drafter, random_tokens(1, 12))
    logits = unrolled_logits(again, trace)[..., torch.searchsorted(again.vocabulary, drafter.vocabulary)]
    torch.testing.assert_close(logits, unrolled_logits(drafter, trace), atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_an_eagle3_with_its_own_norms_is_folded_and_says_so(model, tmp_path, caplog):
    base, drafter = exported(model, tmp_path, "eagle3")
    trace = read(base, drafter, random_tokens(4, 30))
    ours, folded = (unrolled_logits(x, trace, depth=1) for x in (drafter, load(tmp_path, base)))
    # Sharp induction heads magnify the difference between the norms. Unrelated logits would give 1.4.
    assert (ours - folded).std() < 0.4 * ours.std() and "--engine=llama.cpp" in caplog.text


def test_damage_is_named_and_nothing_of_an_earlier_export_is_left(model, tmp_path):
    base, drafter = exported(model, tmp_path, "dflash")
    damaged = bytearray((tmp_path / "model.gguf").read_bytes())
    damaged[-99] ^= 1
    (tmp_path / "model.gguf").write_bytes(damaged)
    with pytest.raises(UserError, match="fails its checksum"):
        load(tmp_path, base)
    gemma2 = tiny_base("gemma2", **DEEP).config
    other = Speculator(drafter, save_tiny(tmp_path / "gemma2", "gemma2", **DEEP), gemma2)
    export(other, "gguf", tmp_path)
    assert not (tmp_path / "base.gguf").exists() and "convert_hf_to_gguf.py" in serving_command(other, "gguf", tmp_path)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}, "tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 16}),
    ],
)
@torch.no_grad()
def test_llama_cpp_runs_a_converted_base_model_as_transformers_does(architecture, changes, tmp_path):
    stock, prompt = tiny_model(architecture, **changes), random_tokens(1, 40)
    for name, bias in stock.named_parameters():
        if name.endswith("bias"):
            bias.normal_()
    stock.save_pretrained(tmp_path)
    assert can_convert(stock.config, tiny_tokenizer())
    write_base(str(tmp_path), tiny_tokenizer(), tmp_path / "base.gguf", "F32")
    with LlamaServer(tmp_path / "base.gguf") as server:
        request = {"prompt": prompt[0].tolist(), "n_predict": 1, "n_probs": 8, "grammar": 'root ::= "a"'}
        (first,) = httpx2.post(f"{server.url}/completion", json=request).json()["completion_probabilities"]
    best, tokens = stock(prompt).logits[0, -1].log_softmax(-1).topk(8)
    assert [item["id"] for item in first["top_logprobs"]] == tokens.tolist()
    assert [item["logprob"] for item in first["top_logprobs"]] == pytest.approx(best.tolist(), abs=1e-3)


def test_llama_cpp_splits_text_as_the_models_tokenizer_does(tmp_path):
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_start|>It's  12345 km,\n\n  naïve 日本!<|im_end|>"
    tokenizer = AutoTokenizer.from_pretrained(name)
    tiny_model(vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    write_base(str(tmp_path), tokenizer, tmp_path / "base.gguf")
    with LlamaServer(tmp_path / "base.gguf") as server:
        reply = httpx2.post(f"{server.url}/tokenize", json={"content": text, "add_special": True}).json()
    assert reply["tokens"] == tokenizer.encode(text)
