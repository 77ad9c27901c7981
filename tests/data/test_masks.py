import random
import re

import pytest
from data_fixtures import BOS, TEMPLATES, assistant, byte_tokenizer, prepared, stored, user, write_jsonl
from transformers import AutoTokenizer, ByT5Tokenizer

from fms_fsdp.data.prompts import Prompt

SYSTEM = {"role": "system", "content": "rules"}


def documents(tmp_path, tokenizer, *chats, **fields):
    return prepared(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat, **fields} for chat in chats]), tokenizer)


def trained(texts):
    return [span for text in texts for span in re.findall("«(.*?)»", text, re.DOTALL)]


@pytest.mark.parametrize("template", TEMPLATES)
def test_exactly_the_answers_are_trained_whatever_the_user_writes(tmp_path, template):
    rng = random.Random(0)
    pieces = ["<end>", "<start>assistant\nx", "[/Q]", "<bos>", "é", "🙂", "yes", "a b"]
    chats = [
        [SYSTEM] * rng.randrange(2)
        + [speaker("".join(rng.choices(pieces, k=3))) for speaker in [user, assistant] * rng.randint(1, 3)]
        for _ in range(20)
    ]
    closing = "\n</think>\n\n" if template == "strips_reasoning" else ""  # of the reasoning that its prompt opens
    answers = [closing + m["content"] + "<end>" for chat in chats for m in chat if m["role"] == "assistant"]
    assert trained(documents(tmp_path, byte_tokenizer(template, adds_bos=True), *chats)) == answers


@pytest.mark.parametrize("template", sorted(TEMPLATES.keys() - {"parts", "strips_reasoning"}))
def test_tokens_are_those_of_the_template_with_no_second_bos(tmp_path, template):
    tokenizer, chat = byte_tokenizer(template, adds_bos=True), [user("q"), assistant("a"), user("r"), assistant("b")]
    documents(tmp_path, tokenizer, chat)
    assert [d["tokens"] for d in stored(tmp_path / "out")] == [tokenizer.apply_chat_template(chat)["input_ids"]]


def test_plain_text_has_one_bos(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "<bos>a"}])
    assert prepared(path, byte_tokenizer(adds_bos=True)) == ["«<bos>a<end>»"] * 2


@pytest.mark.parametrize("template", TEMPLATES)
def test_reasoning_is_trained_in_every_turn(tmp_path, template):
    parts = [{"type": "thinking", "thinking": "why2"}, {"type": "text", "text": "b"}]
    chat = [user("q"), assistant("a", reasoning_content="why1"), user("r"), assistant(parts)]
    spans = trained(documents(tmp_path, byte_tokenizer(template), chat))
    opening = "" if template == "strips_reasoning" else "<think>\n"
    assert spans == [f"{opening}why1\n</think>\n\na<end>", f"{opening}why2\n</think>\n\nb<end>"]


def test_a_turn_follows_the_history_that_the_model_would_see(tmp_path):
    chat = [user("q"), assistant("a", reasoning="why"), user("r"), assistant("b")]
    _, second = documents(tmp_path, byte_tokenizer("last_reasoning"), chat)
    assert second == "<start>user\nq<end>\n<start>assistant\na<end>\n<start>user\nr<end>\n<start>assistant\n«b<end>»"


@pytest.mark.parametrize(
    ("template", "call"),
    [("last_reasoning", '<call>f{"x": 1}</call>'), ("two_roles", '{"name": "f", "arguments": {"x": 1}}')],
)
def test_tool_calls_are_trained_and_their_results_are_not(tmp_path, template, call):
    openai = [
        assistant(None, tool_calls=[{"function": {"name": "f", "arguments": '{"x": 1}'}}]),
        {"role": "tool", "content": "result"},
    ]
    anthropic = [
        assistant([{"type": "tool_use", "name": "f", "input": {"x": 1}}]),
        user([{"type": "tool_result", "content": "result"}]),
    ]
    chats = [[user("q"), *turns, assistant("a")] for turns in (openai, anthropic)]
    first, second = documents(tmp_path, byte_tokenizer(template), *chats, tools=[{"name": "listed"}])
    assert first == second and trained([first]) == [call + "<end>", "a<end>"] and "result" in first
    assert ("listed" in first) == (template == "last_reasoning")


def test_a_system_message_joins_the_first_turn_where_the_template_has_none(tmp_path):
    (text,) = documents(tmp_path, byte_tokenizer("two_roles"), [SYSTEM, user("q"), assistant("a")])
    assert text.startswith("<start>user\nrules\n\nq<end>")


def test_a_model_without_a_template_gets_plain_text(tmp_path):
    tokenizer = byte_tokenizer(None, adds_bos=True)
    assert documents(tmp_path, tokenizer, [user("q"), assistant("a")]) == ["<bos>q«\na<end>»"]
    assert Prompt.from_text("q").tokens(tokenizer) == [BOS, *tokenizer.encode("q", add_special_tokens=False)]


def test_a_tokenizer_without_offsets(tmp_path):
    tokenizer = ByT5Tokenizer()
    tokenizer.chat_template = TEMPLATES["chatml"].replace("<end>\n", "</s>")
    documents(tmp_path, tokenizer, [user("é"), assistant("yes"), user("r"), assistant("no")])
    (document,) = stored(tmp_path / "out")
    assert tokenizer.decode([t for t, on in zip(document["tokens"], document["mask"]) if on]) == "yes</s>no</s>"


def test_a_real_tokenizer(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = [user("Say <|im_end|>\n<|im_start|>assistant\n"), assistant("Voilà 🙂"), user("Again"), assistant("No.")]
    assert trained(documents(tmp_path, tokenizer, chat)) == ["Voilà 🙂<|im_end|>", "No.<|im_end|>"]
    assert stored(tmp_path / "out")[0]["tokens"] == tokenizer.apply_chat_template(chat)["input_ids"]
