"""The tokens before a trained turn are a server's prompt for it, and the trained ones are what the model writes."""

import itertools
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import template_sweep
from chat_shapes import CHOICES, Shape, tokenizer_with
from data_fixtures import assistant, prepared, settings, stored, user, write_jsonl
from template_sweep import TOOLS, call, result
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fms_fsdp.data.chat import template
from fms_fsdp.data.chat.template import Template
from fms_fsdp.data.prepare.preparation import prepare
from fms_fsdp.data.rows.examples import Chat
from fms_fsdp.errors import UserError
from speculator.training.corpus.prompts import CorpusPrompts

SHAPES = [Shape(*choice) for choice in itertools.product(*CHOICES.values())]
CUE = "{% if add_generation_prompt %}<bot>{% endif %}"
TIDE = [user("Tide?"), call("p1"), result("high1"), assistant("Now.")]
CALL = '<call>tide{"port": "p1"}'


@pytest.fixture
def documents(tmp_path):
    def make(tokenizer, *messages, says=None, **fields):
        row = ({"messages": messages} if messages else {}) | fields
        own = {"answer": lambda prompts, _: [tokenizer.encode(says)] * len(prompts)} if says else {}
        return prepared(write_jsonl(tmp_path / "a.jsonl", [row]), tokenizer, **own)

    return make


def report(tmp_path, tokenizer, *rows):
    return prepare(str(write_jsonl(tmp_path / "b.jsonl", rows)), tmp_path / "b", tokenizer, **settings())


def random_chat(rng, shape):
    def text():
        return "".join(rng.choices(["a", "b c", "é", "🙂", "\nx", "<bot>", "<end>", "<user>", "{{"], k=3)).strip()

    thinks = shape.reasoning != "none" and rng.random() < 0.7
    messages, has_tools = [{"role": "system", "content": text()}] * rng.randrange(2), rng.random() < 0.5
    for _ in range(rng.randint(1, 3)):
        messages.append(user(text()))
        for _ in range(rng.randrange(3) * has_tools):
            ports = ["p1", "p2"][: rng.randint(1, 2 if shape.calls == "all" else 1)]
            messages += [call(*ports), *(result(text() + port) for port in ports)]
        messages.append(assistant(text()))
    for message in messages:
        if message["role"] == "assistant":
            message |= {"reasoning_content": text()} if thinks and rng.random() < 0.7 else {}
            message |= {"weight": 0} if message is not messages[-1] and rng.random() < 0.2 else {}
    kwargs = {} if thinks or rng.random() < 0.5 else {"enable_thinking": False}
    return {"messages": messages, "tools": TOOLS if has_tools else None, "chat_template_kwargs": kwargs}


def what_the_model_writes(shape, message, switched_off):
    """From the shape's description, without rendering anything."""
    reasoning = message.get("reasoning_content", "")
    start = {
        "none": "",
        "kept": f"{reasoning}</mull>",
        "last only": "" if switched_off else f"<mull>{reasoning}</mull>",
        "cut out": f"{reasoning}\n</mull>\n\n",
        "switch only": reasoning and f"<mull>\n{reasoning}\n</mull>\n\n",
    }[shape.reasoning]
    calls = "".join(f"<call>tide{json.dumps(c['function']['arguments'])}" for c in message.get("tool_calls", ()))
    return start + message["content"] + calls + shape.stops[-1 if calls else 0]


@pytest.mark.parametrize("shape", random.Random(0).sample(SHAPES, 40), ids=lambda shape: "-".join(vars(shape).values()))
def test_every_turn_of_any_chat_follows_the_rule(tmp_path, shape):
    rng, tokenizer = random.Random(str(shape)), shape.tokenizer()
    chats = [random_chat(rng, shape) for _ in range(12)]
    expected = []
    for chat in chats:
        messages, kwargs = chat["messages"], chat["chat_template_kwargs"]
        for turn, message in enumerate(messages):
            if message["role"] == "assistant" and "weight" not in message:
                prompt = tokenizer.apply_chat_template(
                    messages[:turn], chat["tools"], add_generation_prompt=True, **kwargs
                )
                expected.append((prompt["input_ids"], what_the_model_writes(shape, message, bool(kwargs))))
    report(tmp_path, tokenizer, *chats)
    turns = []
    for document in stored(tmp_path / "b"):
        edges = np.flatnonzero(np.diff([False, *document["mask"], False])).reshape(-1, 2)
        turns += [(document["tokens"][:start], tokenizer.decode(document["tokens"][start:end])) for start, end in edges]
    assert turns == expected


def test_the_sweep_passes_our_shapes_and_finds_a_wrong_mask(monkeypatch):
    def faults(shape):
        tokenizer = shape.tokenizer()
        own, chats = Template(tokenizer), template_sweep.CHATS.values()
        return [fault for chat in chats for fault in template_sweep.faults(tokenizer, own, chat, shape.stops)]

    assert not faults(Shape("moves", "next speaker", "last only", "first"))
    monkeypatch.setattr(template.TurnFormat, "written", lambda self, history, message, *_: (message["content"], ""))
    assert faults(Shape())


def test_a_chat_stays_one_document_where_it_can(documents):
    assert documents(Shape().tokenizer(), *TIDE) == [f"<user>Tide?<bot>«{CALL}<end>»<tool>high1<bot>«Now.<end>»"]


def test_a_system_prompt_that_shows_only_while_the_question_is_last(documents):
    chat = {"role": "system", "content": "Speak French."}, user("Hello"), assistant("Salut")
    assert documents(Shape(system="moves").tokenizer(), *chat) == ["<user>Speak French. Hello<bot>«Salut<end>»"]


@pytest.mark.parametrize("stops", [["<user>", "<tool>"], []], ids=["listed", "not in the model's files"])
def test_the_next_speakers_token_ends_a_turn(documents, stops):
    tokenizer = tokenizer_with(Shape(ending="next speaker").text, stops)
    assert documents(tokenizer, user("2+5?"), assistant("7")) == ["<user>2+5?<bot>«7<user>»"]
    assert documents(tokenizer, *TIDE) == [f"<user>Tide?<bot>«{CALL}<tool>»high1<bot>«Now.<user>»"]


def test_named_templates(documents):
    default = "{% for m in messages %}<user>{{ m.content }}<end>{% endfor %}"
    tokenizer = tokenizer_with({"default": default, "tool_use": Shape().text})
    assert documents(tokenizer, *TIDE, tools=TOOLS) == [
        f"tide? <user>Tide?<bot>«{CALL}<end>»<tool>high1<bot>«Now.<end>»"
    ]
    assert documents(tokenizer, *TIDE) == [f"<user>Tide?<bot>«{CALL}<end>»<tool>high1<bot>«Now.<end>»"]
    assert documents(tokenizer, user("q"), assistant("a")) == ["<user>q<end>«<user>a<end>»"]


def test_the_thinking_switch_of_a_row_comes_before_that_of_the_flag(documents):
    off, on = "<user>q<bot><mull></mull>«a<end>»", "<user>q<bot>«a<end>»"
    shape, switch = Shape(reasoning="last only"), "chat_template_kwargs"
    assert documents(shape.tokenizer(), prompt="q", says="a<end>", **{switch: {"enable_thinking": False}}) == [off]
    assert documents(shape.tokenizer(enable_thinking=False), prompt="q", says="a<end>") == [off]
    tokenizer = shape.tokenizer(enable_thinking=False)
    assert documents(tokenizer, prompt="q", says="a<end>", **{switch: {"enable_thinking": True}}) == [on]


@pytest.mark.parametrize("calls", ["first", "one"])
def test_parallel_calls_become_a_turn_each_where_a_turn_takes_one(documents, calls):
    chat = user("q"), call("p1", "p2"), result("r2"), result("r1"), assistant("a")
    assert documents(Shape(calls=calls).tokenizer(), *chat) == [
        f'<user>q<bot>«{CALL}<end>»<tool>r1<bot>«<call>tide{{"port": "p2"}}<end>»<tool>r2<bot>«a<end>»'
    ]


def test_what_a_template_has_no_place_for_is_counted(tmp_path):
    tokenizer = tokenizer_with("{% for m in messages if m.role != 'system' %}{{ m.content }}<end>{% endfor %}")
    system, variables = {"role": "system", "content": "s"}, {"effort": 1}
    rows = [{"messages": TIDE, "tools": TOOLS}] * 2 + [{"messages": [system, *TIDE], "chat_template_kwargs": variables}]
    summary = report(tmp_path, tokenizer, *rows)
    assert summary.misfits == {
        "definitions of tools, which are left out": 2,
        "calls of tools, which are trained as JSON": 3,
        "a system prompt, which is left out": 1,
        "the variable effort, which has no effect": 1,
    }
    assert "no place for definitions of tools, which are left out: 2" in str(summary)


def turns(body, after=CUE):
    """A template from the text of an answer."""
    start = "{% for m in messages %}{% if m.role != 'assistant' %}<{{ m.role }}>{{ m.content }}{% else %}"
    return start + body + "{% endif %}{% endfor %}" + after


ARGUMENTS = "{{ m.tool_calls[0].function.arguments | tojson }}"
ODD_TEMPLATES = {
    "arguments only as text": (
        turns("<bot>{{ '<call>' + m.tool_calls[0].function.arguments if m.tool_calls else m.content }}<end>"),
        call("p1"),
        '«<call>{"port": "p1"}<end>»',
    ),
    "an instruction after every chat": (
        turns(
            "<bot>{{ m.content }}" + "{% if m.tool_calls %}" + ARGUMENTS + "{% else %}<end>{% endif %}",
            "<sys>Act.<end>" + CUE,
        ),
        call("p1"),
        '«{"port": "p1"}<end>»',
    ),
    "a call as a message of its own": (
        turns("<bot>{{ m.content }}<end>{% if m.tool_calls %}<call>" + ARGUMENTS + "<end>{% endif %}"),
        call("p1"),
        '«<end><call>{"port": "p1"}<end>»',
    ),
    "text and a call as two turns": (
        turns(
            "<bot>{% if m.content %}{{ m.content }}<end>{% endif %}{% if m.tool_calls %}"
            + ARGUMENTS
            + "<end>{% endif %}"
        ),
        call("p1", content="Wait."),
        '«{"port": "p1"}<end>»',
    ),
    "reasoning that the cue always closes": (
        turns("<bot>{{ m.content }}<end>", CUE.replace("<bot>", "<bot><mull>\n</mull>")),
        assistant("a"),
        "</mull>«a<end>»",
    ),
    "reasoning that is always shown empty": (
        turns("<bot><mull></mull>{{ m.content }}<end>"),
        assistant("a", reasoning_content="r"),
        "<bot>«<mull>r</mull>a<end>»",
    ),
    "a list of tools that must be there": (
        "{{ tools | length }}" + turns("<bot>{{ m.content }}<end>"),
        assistant("a"),
        "0<user>q<bot>«a<end>»",
    ),
}


@pytest.mark.parametrize("name", ODD_TEMPLATES)
def test_odd_templates(documents, name):
    text, message, ending = ODD_TEMPLATES[name]
    (document,) = documents(tokenizer_with(text), user("q"), message)
    assert document.endswith(ending)


@pytest.mark.parametrize("reasoning", ["kept", "last only", "cut out", "switch only"])
def test_reasoning_that_a_server_logged_in_the_content_is_trained_as_written(documents, reasoning):
    opened = reasoning in ("kept", "cut out")
    (document,) = documents(
        Shape(reasoning=reasoning).tokenizer(), user("q"), assistant("<mull>" * (not opened) + "r</mull>a")
    )
    assert document.endswith(f"«{'<mull>' * (not opened)}r</mull>a<end>»")


def test_the_developer_role_and_parts_of_text_reach_only_a_template_that_takes_them(documents):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    chat = {"role": "developer", "content": "d"}, user(parts), assistant("c")
    assert documents(Shape().tokenizer(), *chat) == ["<sys>d<user>a\nb<bot>«c<end>»"]
    text = (
        "{% for m in messages %}{{ {'developer': 'D:', 'assistant': '<bot>'}[m.role] }}"
        "{{ m.content if m.content is string else m.content | map(attribute='text') | join }}<end>{% endfor %}"
    )
    assert documents(tokenizer_with(text + CUE), *chat) == ["D:d<end>ab<end><bot>«c<end>»"]


def test_a_prompt_keeps_its_tokens_where_they_would_merge_with_the_answers(tmp_path):
    vocabulary = {symbol: number for number, symbol in enumerate(["<end>", "q", "a", ":", "\n", "\n\n"])}
    model = Tokenizer(models.BPE(vocabulary, [("\n", "\n")]))
    model.pre_tokenizer, model.decoder = pre_tokenizers.Split("<end>", "isolated"), decoders.Fuse()
    text = "{% for m in messages %}{{ m.content }}{{ ':\\n' if m.role == 'user' else '<end>' }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=model, eos_token="<end>", chat_template=text)
    report(tmp_path, tokenizer, {"messages": [user("q"), assistant("\na")]})
    assert stored(tmp_path / "b") == [{"tokens": [1, 3, 4, 4, 2, 0], "mask": [False] * 3 + [True] * 3}]


@pytest.mark.parametrize("reasoning", ["last only", "switch only"])
def test_the_models_own_reasoning_leaves_the_history(documents, reasoning):
    assert documents(Shape(reasoning=reasoning).tokenizer(), turns=["One?", "Two?"], says="<mull>~</mull>#<end>") == [
        "<user>One?<bot>«<mull>~</mull>#<end>»",
        "<user>One?<bot>#<end><user>Two?<bot>«<mull>~</mull>#<end>»",
    ]


def test_the_models_own_answers_share_a_document_where_the_next_speaker_ends_them(documents):
    tokenizer = Shape(ending="next speaker").tokenizer()
    assert documents(tokenizer, turns=["1", "2"], says="#<user>") == ["<user>1<bot>«#<user>»2<bot>«#<user>»"]


@pytest.mark.parametrize("reasoning", CHOICES["reasoning"])
def test_a_model_reasons_if_its_template_allows_and_the_switch_is_not_off(reasoning):
    assert Template(Shape(reasoning=reasoning).tokenizer()).reasons == (reasoning != "none")
    assert Template(Shape(reasoning=reasoning).tokenizer(enable_thinking=False)).reasons == (
        reasoning in ("kept", "cut out")
    )


@pytest.mark.parametrize("shape", [Shape(), Shape("moves", "next speaker", "cut out"), Shape(reasoning="last only")])
def test_the_corpus_asks_as_a_server_does_and_trains_only_the_answer(shape):
    tokenizer = shape.tokenizer(enable_thinking=False)
    base = SimpleNamespace(tokenizer=tokenizer, end_tokens=frozenset([0]), context_length=512)
    requests = (CorpusPrompts(base, 32, 0).request(row) for row in range(0, 80, 4))
    question, reply = next(request.turns for request in requests if not request.turns[0].counts)[:2]
    text = tokenizer.decode(question.given).removeprefix("<user>") + "?"
    served = tokenizer.apply_chat_template([user(text)], add_generation_prompt=True, enable_thinking=False)
    assert [*question.given, *tokenizer.encode("?"), *reply.given] == served["input_ids"]
    assert tokenizer.convert_tokens_to_ids("<bot>") in question.stop
    assert reply.counts


def test_a_chat_past_the_limits_is_refused(tmp_path, monkeypatch):
    tokenizer = Shape(reasoning="last only").tokenizer()
    with pytest.raises(UserError, match="more than 1,000 messages"):
        report(tmp_path, tokenizer, {"messages": [user("q"), assistant("a")] * 501})
    assert len(Template(tokenizer).renderings(Chat([user("q"), assistant("a")] * 200))) == 200
    monkeypatch.setattr(template, "MOST_CHARACTERS", 1000)
    with pytest.raises(UserError, match="more than 1,000 characters"):
        report(tmp_path, tokenizer, {"messages": [user("q"), assistant("a")] * 20})
