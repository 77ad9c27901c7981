"""A chat stays whole up to the model's context, however it arrives, and holds only tokens that the model has."""

import random
import shutil

import pytest
from chat_shapes import CHOICES, Shape
from data_fixtures import (
    TOKENIZER,
    assistant,
    byte_tokenizer,
    exchange,
    marked_documents,
    prepared,
    settings,
    stored,
    user,
    write_jsonl,
)
from transformers import AutoTokenizer

from fms_fsdp.data.chat.template import Template
from fms_fsdp.data.prepare.preparation import prepare
from fms_fsdp.data.rows.examples import Chat
from fms_fsdp.errors import UserError
from speculator.cli import main

CHAT = [{"role": "system", "content": "s"}, user("q"), assistant("a"), user("r"), assistant("b")]


def turns(count):
    return [message for n in range(count) for message in (user(f"q{n:03}"), assistant(f"a{n:03}"))]


def summary_of(tmp_path, rows, tokenizer=TOKENIZER, **changes):
    return prepare(str(write_jsonl(tmp_path / "a.jsonl", rows)), tmp_path / "out", tokenizer, **settings(**changes))


def test_a_chat_past_the_context_is_cut_or_skipped_and_counted(tmp_path):
    chats = [
        [user("q"), assistant("a")],
        [user("q"), assistant("a" * 100)],
        [user("p"), assistant("a"), user("r" * 100), assistant("b")],
        [user("q" * 100), assistant("a")],
    ]
    summary = summary_of(tmp_path, [{"messages": chat} for chat in chats], context_length=40)
    cut = exchange("q", "a" * 20).replace("<end>»", "»")
    assert marked_documents(tmp_path / "out") == [exchange("q", "a"), cut, exchange("p", "a")]
    assert (summary.truncated, summary.past_context, summary.split, summary.skips.total) == (2, 1, 0, 0)
    assert "cut off at the model's context length: 2" in str(summary) and "model's context: 1" in str(summary)
    with pytest.raises(UserError, match="no answer starts within the model's context: 1"):
        summary_of(tmp_path, [{"messages": chats[-1]}], context_length=40)


def test_token_ids_are_a_chat_if_some_are_not_trained(tmp_path):
    ids = list(range(10, 20))
    rows = [{"input_ids": ids, "labels": labels} for labels in ([-100] * 3 + ids[3:], ids)]
    summary_of(tmp_path, rows, context_length=6)
    assert [document["tokens"] for document in stored(tmp_path / "out")] == [ids[:6], ids[:6], ids[6:]]


@pytest.mark.parametrize(("template", "context_length"), [("chatml", 10**6), ("brackets", 100)])
def test_the_work_grows_no_faster_than_a_chats_turns(tmp_path, monkeypatch, template, context_length):
    """The second template needs a document for each turn, and only the context bounds those."""
    tokenizer, rendered, work = byte_tokenizer(template), [], []
    render = tokenizer.apply_chat_template

    def counted(messages, *rest, **variables):
        rendered.extend(messages)
        return render(messages, *rest, **variables)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counted)
    for count in 100, 400:
        rendered.clear()
        summary_of(tmp_path, [{"messages": [CHAT[0], *turns(count)]}], tokenizer, context_length=context_length)
        work.append(len(rendered))
    assert work[1] <= 4 * work[0]


@pytest.mark.parametrize("seed", range(12))
def test_a_long_chat_has_the_prompts_that_the_template_gives(seed):
    rng = random.Random(seed)
    shape = Shape(**{name: rng.choice(list(choices)) for name, choices in CHOICES.items()}) if seed % 2 else Shape()
    tokenizer, messages = shape.tokenizer(), [CHAT[0], *turns(17 + seed)]
    if seed % 3 == 1:  # a template that numbers its turns, which no stretch can know
        tokenizer.chat_template = shape.text.replace("<user>", "<user>{{ loop.index }}")
    found = [
        (r.text[:start], r.text[start:stop])
        for r in Template(tokenizer).renderings(Chat(messages))
        for start, stop in r.spans
    ]
    for turn, (prompt, written) in zip(range(2, len(messages), 2), found, strict=True):
        assert prompt == tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, tokenize=False)
        assert written.endswith(messages[turn]["content"] + shape.stops[0])


@pytest.mark.parametrize("template", ["chatml", "always_cues", "brackets", "closes_chat", "last_reasoning"])
@pytest.mark.parametrize("keeps_bos", [True, False])
def test_a_text_that_has_been_through_the_template_is_masked_as_its_chat(tmp_path, template, keeps_bos):
    tokenizer, chat = byte_tokenizer(template, adds_bos=True), CHAT[template == "brackets" :]
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    (expected,) = prepared(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat}]), tokenizer)
    rows = [{"text": text if keeps_bos else text.removeprefix("<bos>") + "<end>"}]
    assert prepared(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer) == [expected[: expected.rindex("»") + 1]]
    assert expected.count("«") == 2


def test_text_that_only_mentions_the_template_is_running_text(tmp_path):
    text = "It writes " + TOKENIZER.apply_chat_template(CHAT, tokenize=False)
    assert prepared(write_jsonl(tmp_path / "a.jsonl", [{"text": text}])) == [f"«{text}<end>»"]


def test_rendered_chats_that_cannot_be_masked_are_refused(tmp_path):
    prompt = TOKENIZER.apply_chat_template(CHAT[:2], add_generation_prompt=True, tokenize=False)
    for row, cause in ({"text": prompt}, "cannot be found"), ({"prompt": prompt, "completion": "a"}, "twice"):
        with pytest.raises(UserError, match=cause):
            summary_of(tmp_path, [row])
    with pytest.raises(UserError, match="--regenerate needs their messages"):
        summary_of(tmp_path, [{"text": prompt + "a<end>"}], regenerate=True)
    (tmp_path / "chats.txt").write_text(f"{prompt}a<end>\n" * 2)
    with pytest.raises(UserError, match="does not say where each ends"):
        prepared(tmp_path / "chats.txt")


def test_a_token_that_the_embedding_lacks(tiny_folder, finished_run, refusal, tmp_path, capsys):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens([f"<extra{n}>" for n in range(100)])
    tokenizer.save_pretrained(model)
    lacking, cause = "a <extra99>", "the model's embedding lacks"
    bad = [{"text": lacking}, {"prompt": lacking}, {"prompt": "q", "answer": lacking}, {"tokens": [len(tokenizer) - 1]}]
    data, common = write_jsonl(tmp_path / "a.jsonl", [{"text": "fine"}] * 6 + bad), [f"--model_path={model}"]
    main(["prepare", *common, f"--input={data}", f"--output={tmp_path / 'out'}", "--device=cpu"])
    assert f"4 × the row has a token that the tokenizer knows and {cause}" in capsys.readouterr().out
    assert len(stored(tmp_path / "out")) == 6

    prompts, run = f"--prompts={write_jsonl(tmp_path / 'b.jsonl', bad[1:2])}", f"--speculator_path={finished_run}"
    capture = "capture", prompts, "--modules=model.norm", f"--output={tmp_path / 'captured'}"
    for command in ("generate", run, f"--prompt={lacking}"), ("evaluate", run, prompts), capture:
        assert f"{cause} (<extra99>)" in refusal(main, [*command, *common, "--device=cpu"])
