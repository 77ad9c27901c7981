"""What llama.cpp compares between a drafter and its base model, with the values that its converter writes."""

import io

import pytest
import sentencepiece
from drafting import make_drafter
from gguf import GGUFReader, GGUFWriter, TokenType
from tiny import VOCAB_SIZE, tiny_base, tiny_tokenizer
from tokenizers import AddedToken
from transformers import AutoConfig, AutoTokenizer, GemmaTokenizer, LlamaTokenizer

from speculator.drafters.stored import Speculator
from speculator.export import export
from speculator.export.gguf.vocabulary import add_tokenizer

ADDED = [AddedToken(text, normalized=False, special=False) for text in ("▁▁▁", "<unused▁0>")]


def vocabulary_in(path):
    fields = GGUFReader(path).fields.items()
    return {name.removeprefix("tokenizer.ggml."): x.contents() for name, x in fields if name.startswith("tokenizer")}


def written(tokenizer, model_type, folder):
    writer = GGUFWriter(folder / "vocabulary.gguf", "llama")
    add_tokenizer(writer, tokenizer, AutoConfig.for_model(model_type, vocab_size=VOCAB_SIZE))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return vocabulary_in(folder / "vocabulary.gguf")


def of_pieces(kind):
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", "a", "▁a"]
    return kind(vocab={piece: number for number, piece in enumerate(pieces)}, merges=[("▁", "a")])


@pytest.mark.parametrize(
    ("model_type", "tokenizer", "kind", "spaces"),
    [
        ("gemma2", lambda: of_pieces(GemmaTokenizer), "llama", "   "),
        ("gemma3_text", lambda: of_pieces(GemmaTokenizer), "llama", "   "),
        ("gemma4_text", lambda: of_pieces(GemmaTokenizer), "gemma4", "▁▁▁"),
        ("llama", lambda: of_pieces(LlamaTokenizer), "llama", "▁▁▁"),
        ("llama", tiny_tokenizer, "gpt2", "   "),
    ],
)
def test_added_tokens_are_spelled_as_the_converter_does(model_type, tokenizer, kind, spaces, tmp_path):
    tokenizer = tokenizer()
    tokenizer.add_tokens(ADDED)
    found, first = written(tokenizer, model_type, tmp_path), len(tokenizer) - 2
    assert found["model"] == kind and found["tokens"][first : first + 3] == [spaces, "<unused▁0>", f"[PAD{first + 2}]"]
    assert found["token_type"][first : first + 3] == [TokenType.USER_DEFINED, TokenType.CONTROL, TokenType.UNUSED]
    assert kind == "gpt2" or found["tokens"][7] == "▁a"
    assert kind != "gemma4" or (found["add_bos_token"] and found["merges"] == ["▁ a"])


def test_a_sentencepiece_file_makes_the_converter_spell_spaces(tmp_path):
    model = io.BytesIO()
    settings = {"vocab_size": 12, "model_type": "bpe", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["a cab", "bad"]), model_writer=model, **settings)
    tokenizer = of_pieces(LlamaTokenizer)
    tokenizer.add_tokens(ADDED)
    tokenizer.save_pretrained(tmp_path)
    assert "▁▁▁" in written(AutoTokenizer.from_pretrained(tmp_path), "llama", tmp_path)["tokens"]
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    assert "   " in written(AutoTokenizer.from_pretrained(tmp_path), "llama", tmp_path)["tokens"]


def test_a_base_model_in_gguf_gives_its_own_vocabulary(tiny_folder, tmp_path):
    base = tiny_base()
    drafter = make_drafter("llama", base)
    export(Speculator(drafter, str(tiny_folder), base.config), "gguf", tmp_path / "first")
    own = tmp_path / "first/base.gguf"
    own.write_bytes(own.read_bytes().replace(b"[PAD263]", b"its own."))
    export(Speculator(drafter, str(own), base.config), "gguf", tmp_path / "second")
    found = vocabulary_in(tmp_path / "second/model.gguf")
    assert found.items() <= vocabulary_in(own).items() and found["tokens"][263] == "its own."
