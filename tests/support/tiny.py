"""Tiny random models of real architectures, with a byte-level tokenizer."""

import functools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from fms_fsdp.base.models.interface import Layout
from fms_fsdp.base.models.static import StaticModel
from fms_fsdp.mesh import World

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
VOCAB_SIZE = 264
SMALL_RUN = {
    "num_steps": 12,
    "stage2_start_step": 8,
    "seq_length": 32,
    "speculator_width": 32,
    "answer_length": 24,
    "corpus_tokens": 800,
    "stage2_batch_size": 4,
    "stage2_prompt_length": 6,
    "stage2_seq_length": 10,
    "optimizer": "muon",
    "learning_rate": 3e-3,
    "report_interval": 1,
    "checkpoint_interval": 3,
    "smoke_test": "none",
    "evaluate": False,
    "device": "cpu",
}
_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
ARCHITECTURES = {
    "llama": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 8},
    "mixtral": {**_LLAMA, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_bigcode": {"n_embd": 32, "n_layer": 4, "n_head": 4, "n_positions": 512},
    "granite": {**_LLAMA, "logits_scaling": 0.5, "embedding_multiplier": 2.0, "attention_multiplier": 0.3},
    "gemma2": {**_LLAMA, "head_dim": 8, "sliding_window": 6, "final_logit_softcapping": 5.0},
}


def tiny_tokenizer(chat=True):
    symbols = ["<|end|>", "<|start|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(symbols[:2])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=TEMPLATE if chat else None
    )


def tiny_model(architecture="llama", seed=0, **changes):
    """A stock transformers model. Its weights are large enough for attention and positions to matter."""
    common = {
        "vocab_size": VOCAB_SIZE,
        "initializer_range": 0.2,
        "bos_token_id": 1,
        "eos_token_id": 0,
        "pad_token_id": 0,
    }
    config = AutoConfig.for_model(architecture, **{**common, **ARCHITECTURES.get(architecture, _LLAMA), **changes})
    torch.manual_seed(seed)
    attention = {"attn_implementation": "eager"} if architecture == "gemma2" else {}
    return AutoModelForCausalLM.from_config(config, **attention).eval()


@functools.cache
def tiny_base(architecture="llama", **changes):
    """The same weights as `tiny_model`, behind our interface."""
    return StaticModel(f"tiny-{architecture}", tiny_model(architecture, **changes), tiny_tokenizer(), Layout(World()))


def save_tiny(folder, architecture="llama", chat=True, **changes):
    tiny_model(architecture, **changes).save_pretrained(folder)
    tiny_tokenizer(chat).save_pretrained(folder)
    return str(folder)


def stock_answer(prompt, tokens):
    tokenizer = tiny_tokenizer()
    chat = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)["input_ids"]
    output = tiny_model().generate(torch.tensor([chat]), max_new_tokens=tokens, do_sample=False)
    return tokenizer.decode(output[0, len(chat) :], skip_special_tokens=True)
