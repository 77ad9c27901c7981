"""A tokenizer as llama.cpp's converter writes it. A server drafts nothing unless the drafter and the base model agree
in the vocabulary's type, in the tokens that they add to a text, and in the spelling of every token."""

import json
import re
from pathlib import Path
from typing import Any

from gguf import GGUFReader, GGUFWriter, TokenType

# llama.cpp knows how to split text by name. These are the names of the patterns with which a tokenizer may do it.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "ByteLevel"): "llama-bpe",
    (_WORDS.replace("DIGITS", r"\p{N}"), "ByteLevel"): "qwen2",
}
# Added tokens that the converter takes for control tokens, whatever the tokenizer says.
LOOKS_SPECIAL = re.compile(r"<pad>|<mask>|<2mass>|\[@BOS@]|<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>")
SPACE = "\u2581"  # SentencePiece's


def splitter(tokenizer: Any) -> str | None:
    """llama.cpp's name for how this byte-level BPE tokenizer splits text, if it is one that we know."""
    saved = _saved(tokenizer)
    steps = (first := saved.get("pre_tokenizer") or {}).get("pretokenizers", [first])
    if saved.get("model", {}).get("type") != "BPE" or any(step.get("add_prefix_space") for step in steps):
        return None
    return SPLITTERS.get(tuple(step.get("pattern", {}).get("Regex", step.get("type")) for step in steps))


def copy_tokenizer(writer: GGUFWriter, base: Path) -> None:
    """From a base model that is a GGUF file already, whose tokens transformers spells otherwise."""
    for name, field in GGUFReader(base).fields.items():
        if name.startswith("tokenizer.ggml.") and "mask" not in name and field.data:  # DFlash has its own mask
            writer.add_key_value(name, field.contents(), *field.types[:2])


def add_tokenizer(writer: GGUFWriter, tokenizer: Any, config: Any) -> None:
    """Enough for a drafter, which llama.cpp only compares with its base model. With a known `splitter`, all of it."""
    saved = _saved(tokenizer)
    byte_level = "ByteLevel" in json.dumps(saved.get("decoder"))
    kind = "gemma4" if config.model_type.startswith("gemma4") else "gpt2" if byte_level else "llama"
    # Without a SentencePiece file the converter leaves such a vocabulary as it is. Every Gemma before 4 has one.
    respells = byte_level or (kind == "llama" and (config.model_type.startswith("gemma") or _has_pieces(tokenizer)))
    tokens = {number: (text, TokenType.NORMAL) for text, number in tokenizer.get_vocab().items()}
    for number, added in tokenizer.added_tokens_decoder.items():
        text = added.content
        if kind == "gpt2" and not added.normalized:
            text = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False))
        if added.special or LOOKS_SPECIAL.fullmatch(text):
            tokens[number] = text, TokenType.CONTROL
        else:
            tokens[number] = text.replace(SPACE, " ") if respells else text, TokenType.USER_DEFINED
    texts, types = zip(*(tokens.get(n, (f"[PAD{n}]", TokenType.UNUSED)) for n in range(config.vocab_size)))
    writer.add_token_list(texts)
    writer.add_token_types(types)
    writer.add_tokenizer_model(kind)
    if kind == "gpt2":
        writer.add_tokenizer_pre(splitter(tokenizer) or "default")
    if kind != "llama":
        merges = [" ".join(pair) for pair in saved["model"].get("merges", [])]
        writer.add_token_merges(merges or ["[PAD] [PAD]"])  # it insists on one
    sample = tokenizer.encode("a")
    writer.add_add_bos_token(kind == "gemma4" or sample[0] == tokenizer.bos_token_id)
    writer.add_add_eos_token(sample[-1] == tokenizer.eos_token_id)
    for role in "bos", "eos":
        if (token := getattr(tokenizer, f"{role}_token_id")) is not None:
            writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token)


def _has_pieces(tokenizer: Any) -> bool:
    return str(getattr(tokenizer, "vocab_file", None) or tokenizer.init_kwargs.get("vocab_file")).endswith(".model")


def _saved(tokenizer: Any) -> dict[str, Any]:
    return json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else {}
