"""A corpus like a few of the user's prompts, or for their system prompt and tools."""

import json
import re

import pytest
from data_fixtures import user, write_jsonl
from serving import save_ascii_model, stored_tokens
from tiny import TEMPLATE, tiny_tokenizer

TOOL = {"type": "function", "function": {"name": "refund", "description": "Pays back.", "parameters": {}}}
SYSTEM = "You answer for Acme bicycles."
RUN = {"corpus_tokens": 8000, "num_steps": 2, "stage2_start_step": 1, "answer_length": 16}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_ascii_model(tmp_path_factory.mktemp("ascii"))


def chats(folder):
    return [tiny_tokenizer().decode(tokens) for tokens in stored_tokens(folder / "corpus")]


def test_the_corpus_has_the_examples_system_prompt_and_layout_and_new_questions(model, train, refusal, tmp_path):
    asked = [f"Context:\nPart {n} has a long warranty.\nQuestion: does part {n} break?" for n in range(5)]
    rows = [{"messages": [{"role": "system", "content": SYSTEM}, user(text)]} for text in asked]
    flags = RUN | {"model_path": model, "example_prompts": write_jsonl(tmp_path / "five.jsonl", rows)}
    train(tmp_path / "run", **flags)
    like = [chat for chat in chats(tmp_path / "run") if chat.startswith(f"<|start|>system\n{SYSTEM}<|end|>\n")]
    questions = [text for chat in like for text in re.findall(r"user\n(.*?)<\|end\|>\n<\|start\|>as", chat, re.DOTALL)]
    assert 0.7 < len(like) / len(chats(tmp_path / "run")) < 1 and len(questions) > len(like)
    assert all(re.fullmatch("Context:\nPart.*\nQuestion: does.*", text, re.DOTALL) for text in questions)
    assert len(set(questions) - set(asked)) > 0.8 * len(questions)
    write_jsonl(tmp_path / "five.jsonl", rows[1:])
    assert "the examples" in refusal(train, tmp_path / "run", **flags | {"num_steps": 3})


def test_a_system_prompt_and_tools_are_enough(model, train, tmp_path):
    (tmp_path / "system.txt").write_bytes(f"\ufeff{SYSTEM}\r\n".encode())
    (tmp_path / "tools.json").write_text(json.dumps({"tools": [TOOL]}))
    template = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}" + TEMPLATE
    given = {"system_prompt": tmp_path / "system.txt", "tools": tmp_path / "tools.json", "chat_template": template}
    train(tmp_path / "run", **RUN, **given, model_path=model)
    opening = f"[refund]<|start|>system\n{SYSTEM}<|end|>\n<|start|>user\n"
    like = [chat for chat in chats(tmp_path / "run") if chat.startswith(opening)]
    assert len(set(like)) == len(like) > 0.7 * len(chats(tmp_path / "run"))
    assert not any(b"Acme" in path.read_bytes() for path in (tmp_path / "run/speculator").iterdir())


@pytest.mark.parametrize(
    ("flag", "content", "cause"),
    [
        ("system_prompt", None, "Name a text file"),
        ("system_prompt", b" \n", "is empty"),
        ("system_prompt", "Hi".encode("utf-16"), "UTF-8"),
        ("tools", b'[{"type": "web_search"}]', "not a function"),
        ("tools", b"[{", "not valid JSON"),
        ("example_prompts", b'{"input_ids": [1, 2]}', "as text"),
    ],
)
def test_a_bad_file_is_refused_before_any_work(train, refusal, tmp_path, flag, content, cause):
    if content:
        (tmp_path / "given.json").write_bytes(content)
    assert cause in refusal(train, tmp_path / "run", **{flag: tmp_path / "given.json"})
    assert not (tmp_path / "run").exists()
