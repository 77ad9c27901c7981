"""Each format that users keep chats in gives the documents of the plain list of messages."""

import csv
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_shapes import Shape, tokenizer_with
from data_fixtures import assistant, byte_tokenizer, marked_documents, prepared, settings, user, write_jsonl

from fms_fsdp.data.prepare.preparation import prepare
from fms_fsdp.data.rows.records import read_records
from fms_fsdp.errors import UserError

TOKENIZER = Shape().tokenizer()
THINKER = Shape(reasoning="last only").tokenizer()
ASKED, SAID = [user("2+5?")], assistant("7")
SEVEN = "<user>2+5?<bot>«7<end>»"
REQUEST = {"model": "m", "messages": ASKED, "temperature": 0.5}
RESPONSE = {"object": "chat.completion", "choices": [{"index": 0, "message": SAID, "finish_reason": "stop"}]}
CLAUDE = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "7"}], "stop_reason": "end_turn"}
ITEM = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "7", "annotations": []}]}
HUMAN, GPT = {"from": "human", "value": "2+5?"}, {"from": "gpt", "value": "7"}


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def events(*chunks):
    names = (f"event: {one['type']}\n" if "type" in one else "" for one in chunks)
    return "".join(f"{name}data: {json.dumps(one)}\n\n" for name, one in zip(names, chunks))


def block(start, *deltas):
    yield {"type": "content_block_start", "content_block": start}
    yield from ({"type": "content_block_delta", "delta": delta} for delta in deltas)


def claude_stream(*blocks):
    return events({"type": "message_start"}, *blocks, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}})


CHUNKS = [chunk(role="assistant", content=""), chunk(content="7"), chunk("stop"), {"choices": [], "usage": {}}]
ONE_TURN = {
    "a server's log": {"request": REQUEST, "response": RESPONSE},
    "a request with its choices": REQUEST | {"choices": RESPONSE["choices"]},
    "bodies as text": {"request_body": json.dumps(REQUEST), "response_body": json.dumps(RESPONSE)},
    "HTTP": {"request": {"url": "/", "body": REQUEST}, "response": {"status_code": 200, "body": RESPONSE}},
    "LiteLLM": {"messages": ASKED, "response": RESPONSE, "model_parameters": {"top_p": 1}},
    "LiteLLM's spend log": {"messages": "{}", "proxy_server_request": REQUEST, "response": RESPONSE},
    "Langfuse": {"input": ASKED, "output": SAID},
    "Langfuse as text": {"input": json.dumps(ASKED), "output": json.dumps(SAID)},
    "OpenPipe": {"input": REQUEST, "output": RESPONSE},
    "Bedrock": {"input": {"inputBodyJson": REQUEST}, "output": {"outputBodyJson": {"output": {"message": SAID}}}},
    "Bedrock's batch": {"modelInput": REQUEST, "modelOutput": CLAUDE},
    "Ollama": {"request": REQUEST, "response": {"message": SAID, "done": True, "done_reason": "stop"}},
    "Anthropic": {"request": REQUEST, "response": CLAUDE},
    "Responses": {"request": {"input": "2+5?"}, "response": {"object": "response", "output": [ITEM]}},
    "Responses in one row": {"input": [user([{"type": "input_text", "text": "2+5?"}])], "output": [ITEM]},
    "chunks": {"request": REQUEST, "response": CHUNKS},
    "events": {"request": REQUEST, "response": events(*CHUNKS) + "data: [DONE]\n\n"},
    "Anthropic's events": {
        "request": REQUEST,
        "response": claude_stream(*block({"type": "text", "text": ""}, {"type": "text_delta", "text": "7"})),
    },
    "events of Responses": {
        "request": REQUEST,
        "response": events(
            {"type": "response.created"}, {"type": "response.completed", "response": {"output": [ITEM]}}
        ),
    },
    "parts with a value": {"messages": [user([{"type": "text", "value": "2+5?"}]), SAID]},
    "chosen": {"prompt": "2+5?", "chosen": "7", "rejected": "8"},
    "chosen messages": {"prompt": ASKED, "chosen": [SAID], "rejected": [assistant("8")]},
    "chosen with the prompt": {"chosen": [*ASKED, SAID], "rejected": [*ASKED, assistant("8")]},
    "chosen beside the prompt": {"prompt": "2+5?", "chosen": [*ASKED, SAID], "rejected": [*ASKED, assistant("8")]},
    "Anthropic's transcripts": {
        "chosen": "\n\nHuman: 2+5?\n\nAssistant: 7",
        "rejected": "\n\nHuman: 2+5?\n\nAssistant: 8",
    },
    "OpenAI's preferences": {
        "input": {"messages": ASKED},
        "preferred_output": [SAID],
        "non_preferred_output": [assistant("8")],
    },
    "LLaMA-Factory's preferences": {"conversations": [HUMAN], "chosen": GPT, "rejected": GPT | {"value": "8"}},
    "a good KTO label": {"instruction": "2+5?", "input": "", "output": "7", "kto_tag": True},
}

SCHEMA = {"type": "object", "properties": {}}
FUNCTION = {"name": "tide", "description": "d", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
CALLED = {"name": "tide", "arguments": '{"port":"A"}'}
CALLER = assistant(None, tool_calls=[{"id": "c1", "type": "function", "function": CALLED}])
USE = {"type": "tool_use", "id": "c1", "name": "tide", "input": {"port": "A"}}
CALL = 'tide? <user>2+5?<bot>«<call>tide{"port": "A"}<end>»'
TOOL_USE = {
    "OpenAI": {
        "tools": [TOOL],
        "messages": [*ASKED, CALLER, {"role": "tool", "tool_call_id": "c1", "content": "high"}, SAID],
    },
    "OpenAI's functions": {
        "functions": [FUNCTION],
        "messages": [
            *ASKED,
            assistant(None, function_call=CALLED),
            {"role": "function", "name": "tide", "content": "high"},
            SAID,
        ],
    },
    "Responses": {
        "tools": [{"type": "function"} | FUNCTION],
        "input": [
            *ASKED,
            {"type": "function_call", "call_id": "c1"} | CALLED,
            {"type": "function_call_output", "call_id": "c1", "output": "high"},
        ],
        "output": [ITEM],
    },
    "Anthropic": {
        "tools": [{"name": "tide", "input_schema": SCHEMA}],
        "messages": [
            *ASKED,
            assistant([USE]),
            user([{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "high"}]}]),
        ],
        "response": CLAUDE,
    },
    "ShareGPT": {
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            HUMAN,
            {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "A"}}'},
            {"from": "observation", "value": "high"},
            GPT,
        ],
    },
}


@pytest.fixture
def documents(tmp_path):
    def make(*rows, tokenizer=TOKENIZER, **changes):
        return prepared(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer, **changes)

    return make


def summary_of(tmp_path, *rows):
    return prepare(str(write_jsonl(tmp_path / "a.jsonl", rows)), tmp_path / "out", TOKENIZER, **settings())


@pytest.mark.parametrize("name", ONE_TURN)
def test_a_logged_answer_is_kept_unless_it_is_to_be_regenerated(tmp_path, documents, name):
    assert not summary_of(tmp_path, ONE_TURN[name]).unread
    assert marked_documents(tmp_path / "out", TOKENIZER) == [SEVEN]
    assert documents(ONE_TURN[name], regenerate=True) == ["<user>2+5?<bot>«ok<end>»"]


@pytest.mark.parametrize("name", TOOL_USE)
def test_calls_of_tools(documents, name):
    assert documents(TOOL_USE[name]) == [CALL + "<tool>high<bot>«7<end>»"]


@pytest.mark.parametrize("name", ["a server's log", "Langfuse", "chosen messages", "LLaMA-Factory's preferences"])
def test_a_log_saved_as_a_table(tmp_path, name):
    row = ONE_TURN[name]
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, map(json.dumps, row.values())])
    for file in "a.parquet", "a.csv":
        assert prepared(tmp_path / file, TOKENIZER) == [SEVEN]
    (tmp_path / "a.json").write_text(json.dumps(row, indent=1))
    assert prepared(tmp_path / "a.json", TOKENIZER) == [SEVEN]


def test_a_call_as_the_logged_answer(documents):
    pieces = [{"id": "c1", "function": {"name": "tide", "arguments": '{"po'}}, {"function": {"arguments": 'rt":"A"}'}}]
    deltas = [{"type": "input_json_delta", "partial_json": piece["function"]["arguments"]} for piece in pieces]
    responses = [
        {"choices": [{"message": CALLER, "finish_reason": "tool_calls"}]},
        [*(chunk(tool_calls=[{"index": 0} | piece]) for piece in pieces), chunk("tool_calls")],
        claude_stream(*block(USE | {"input": {}}, *deltas)),
    ]
    for response in responses:
        assert documents({"request": REQUEST | {"tools": [TOOL]}, "response": response}) == [CALL]


def test_alpacas_history(documents):
    row = {"instruction": "Twice that?", "output": "14", "history": [["2+5?", "7"]], "system": "S"}
    assert documents(row) == [f"<sys>S{SEVEN}<user>Twice that?<bot>«14<end>»"]


def test_one_message_with_two_results_and_text(documents):
    results = [{"type": "tool_result", "content": text} for text in ("11", "22")]
    chat = [*ASKED, assistant([USE, USE]), user([*results, {"type": "text", "text": "Add them."}]), assistant("33")]
    assert documents({"messages": chat})[0].endswith("<end>»<tool>11<tool>22<user>Add them.<bot>«33<end>»")


def test_turns_that_are_only_context_are_not_trained(tmp_path, documents):
    chat = {"messages": [*ASKED, assistant("8", weight=0), user("No."), SAID]}
    assert documents(chat) == ["<user>2+5?<bot>8<end><user>No.<bot>«7<end>»"]
    bad = {"prompt": "q", "completion": "a", "label": False}, {"instruction": "q", "output": "a", "kto_tag": False}
    summary = summary_of(tmp_path, chat, *bad)
    assert (summary.documents, summary.untrained) == (1, 2)


def test_the_instructions_of_responses_are_its_system_prompt(documents):
    row = {"model": "m", "instructions": "S", "input": "2+5?", "output": [ITEM]}
    assert documents(row) == [f"<sys>S{SEVEN}"]


def test_each_choice_is_a_chat_and_one_cut_short_has_no_end_token(documents):
    endings = {"finish_reason": "length"}, {"finish_reason": "stop", "stop_reason": "\n"}, {"finish_reason": "stop"}
    response = {"choices": [{"message": SAID | {"content": text}} | ending for text, ending in zip("567", endings)]}
    cut = "<user>2+5?<bot>«7»"
    assert documents({"request": REQUEST, "response": response}) == [
        cut.replace("«7", "«5"),
        cut.replace("7", "6"),
        SEVEN,
    ]
    assert documents({"request": REQUEST, "response": CHUNKS[:2]}) == [cut]


def test_a_text_completion_gets_no_template(documents):
    response = {"choices": [{"text": " 7", "finish_reason": "stop"}]}
    assert documents({"request": {"model": "m", "prompt": "2+5 ="}, "response": response}) == ["2+5 =« 7<end>»"]


@pytest.mark.parametrize(
    "switch",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
        {"thinking": {"type": "disabled"}},
        {"reasoning_effort": "none"},
        {"reasoning": {"effort": "none"}},
        {"think": False},
    ],
)
def test_a_request_switches_thinking_off(documents, switch):
    row = {"request": REQUEST | switch, "response": RESPONSE}
    assert documents(row, tokenizer=THINKER) == ["<user>2+5?<bot><mull></mull>«7<end>»"]


SGLANG = {"choices": [RESPONSE["choices"][0] | {"matched_stop": 2}]}


def shown(documents, expression, fields, response=RESPONSE):
    """What a template that starts with an expression makes of it for a request."""
    tokenizer = tokenizer_with("{{ " + expression + " }}|" + Shape().text)
    return documents({"request": REQUEST | fields, "response": response}, tokenizer=tokenizer)[0].partition("|")[0]


@pytest.mark.parametrize(
    ("fields", "in_vllm", "in_sglang"),
    [
        ({}, ",,", ",,"),
        ({"reasoning_effort": "high"}, "True,high,", "True,high,True"),
        ({"reasoning_effort": "none"}, "False,none,", "False,none,False"),
        ({"reasoning_effort": "None"}, "False,None,", "False,None,False"),
        ({"reasoning": {"effort": "minimal"}}, "True,minimal,", "True,minimal,True"),
        ({"reasoning": {"enabled": True}}, "True,,", "True,,True"),
        ({"output_config": {"effort": "max"}}, "True,max,", "True,max,True"),
        ({"thinking": {"type": "adaptive", "effort": "low"}}, "True,low,", "True,low,True"),
        ({"think": "high"}, "True,high,", "True,high,True"),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "max"}},
            "False,low,",
            "False,max,True",
        ),
    ],
)
def test_the_variables_that_a_request_for_reasoning_sets(documents, fields, in_vllm, in_sglang):
    variables = "enable_thinking ~ ',' ~ reasoning_effort ~ ',' ~ thinking"
    assert [shown(documents, variables, fields, response) for response in (RESPONSE, SGLANG)] == [in_vllm, in_sglang]


def test_an_effort_switches_thinking_on(tmp_path):
    tokenizer = Shape(reasoning="last only").tokenizer(enable_thinking=False)
    response = {"choices": [{"message": SAID | {"reasoning": "why"}}]}
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"request": REQUEST | {"reasoning_effort": "high"}, "response": response}]
    )
    assert not prepare(str(path), tmp_path / "out", tokenizer, **settings()).misfits
    assert marked_documents(tmp_path / "out", tokenizer) == ["<user>2+5?<bot>«<mull>why</mull>7<end>»"]


def test_tools_reach_the_template_as_each_engine_hands_them_over(documents):
    sent = [{"function": {"parameters": {}, "name": name, "extra": 1}, "type": "function"} for name in "fg"]
    in_vllm = [{"type": "function", "function": {"name": n, "description": None, "parameters": {}}} for n in "fg"]
    in_sglang = [{"type": "function", "function": {"parameters": {}, "name": n, "description": None}} for n in "fg"]
    for choice, left in ("auto", in_sglang), ("none", None), ({"function": {"name": "g"}}, in_sglang[1:]):
        fields = {"tools": sent, "tool_choice": choice}
        assert shown(documents, "tools | tojson", fields) == json.dumps(in_vllm)
        assert shown(documents, "tools | tojson", fields, SGLANG) == json.dumps(left)


def test_a_developers_messages_join_the_system_prompt(documents):
    messages = [{"role": "system", "content": "S"}, *ASKED, {"role": "developer", "content": "D"}]
    assert documents({"request": {"messages": messages}, "response": RESPONSE}) == [f"<sys>S\n\nD{SEVEN}"]


def test_a_request_says_whether_special_tokens_are_added(documents):
    tokenizer, text = byte_tokenizer(adds_bos=True), {"choices": [{"text": "7"}]}
    for request, response, default in (REQUEST, RESPONSE, False), ({"model": "m", "prompt": "q"}, text, True):
        for added in None, True, False:
            row = {"request": request | {"add_special_tokens": added}, "response": response}
            assert documents(row, tokenizer=tokenizer)[0].startswith("<bos>") == (default if added is None else added)


def test_logged_reasoning(documents):
    responses = [
        {"choices": [{"message": SAID | {"reasoning": "why"}}]},
        CLAUDE | {"content": [{"type": "thinking", "thinking": "why", "signature": "x"}, *CLAUDE["content"]]},
        {"output": [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": "why"}]}, ITEM]},
    ]
    for row in ({"request": REQUEST, "response": response} for response in responses):
        assert documents(row, tokenizer=THINKER) == ["<user>2+5?<bot>«<mull>why</mull>7<end>»"]


def test_fields_that_are_not_understood_are_named(tmp_path):
    request = {"messages": [user("q") | {"prefix": True}], "response_format": {"type": "json_object"}, "seed": 1}
    summary = summary_of(tmp_path, {"request": request, "response": RESPONSE})
    assert "Fields that were not read, and in how many chats: 'prefix' (1), 'response_format' (1)" in str(summary)


def test_columns_that_only_share_a_name_with_a_known_field_are_named(tmp_path):
    others = {"documents": ["a", "b"], "history": "long", "chosen": 1, "reasoning": "why"}
    assert summary_of(tmp_path, {"prompt": "2+5?", "response": "7"} | others).unread.keys() == others.keys()
    assert marked_documents(tmp_path / "out", TOKENIZER) == [SEVEN]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"request": REQUEST, "response": {"error": {"message": "overloaded"}}}, "failed.*overloaded"),
        ({"request": REQUEST, "response": {"status_code": 500, "body": "Oh"}}, "failed"),
        ({"request": REQUEST, "response": {"candidates": [1]}}, "unknown format.*candidates"),
        ({"request": REQUEST | {"continue_final_message": True}}, "continue_final_message"),
        ({"request": REQUEST | {"input_ids": [5]}}, "sets input_ids"),
        ({"request": {"input": "q", "conversation": "c"}}, "sets conversation"),
        ({"request": {"model": "m", "prompt": "q", "echo": True}}, "sets echo"),
        ({"request": {"input": "q", "previous_response_id": "r"}}, "previous_response_id"),
        ({"messages": [user([{"type": "video_url", "video_url": {}}])]}, "not text.*video_url"),
        ({"messages": ASKED, "chat_template_kwargs": {"tokenize": True}}, "no variables.*tokenize"),
        ({"custom_id": "1", "response": {"body": RESPONSE}}, "result of a batch"),
    ],
)
def test_a_row_that_cannot_be_rendered_is_refused_with_its_cause(documents, row, cause):
    with pytest.raises(UserError, match=f"(?s){cause}"):
        documents(row)


@pytest.mark.parametrize("api", ["OpenAI", "Anthropic"])
def test_a_batchs_results_join_its_requests(tmp_path, api):
    if api == "OpenAI":
        body, good, bad = (
            "body",
            {"response": {"status_code": 200, "body": RESPONSE}, "error": None},
            {"error": {"code": "x"}},
        )
    else:
        body, good, bad = (
            "params",
            {"result": {"type": "succeeded", "message": CLAUDE}},
            {"result": {"type": "expired"}},
        )
    requests = [{"custom_id": name, body: {"messages": [user(name)]}} for name in "abcde"]
    results = [{"custom_id": name} | (bad if name == "d" else good) for name in "zdcba"]
    write_jsonl(tmp_path / "batch/requests.jsonl", requests)
    write_jsonl(tmp_path / "batch/done.jsonl", results)
    summary = prepare(str(tmp_path / "batch"), tmp_path / "out", TOKENIZER, **settings())
    expected = [f"<user>{name}<bot>«{answer}<end>»" for name, answer in zip("abce", ["7", "7", "7", "ok"])]
    assert marked_documents(tmp_path / "out", TOKENIZER) == expected
    assert summary.skips.total == 2 and "failed" in str(summary) and "without its request" in str(summary)
    write_jsonl(tmp_path / "batch/more.jsonl", requests)
    with pytest.raises(UserError, match="repeats the custom_id 'a'"):
        prepared(tmp_path / "batch", TOKENIZER)


def test_a_value_of_any_kind_in_any_place_is_read_or_refused(tmp_path):
    rng, odd = random.Random(0), [None, 1, True, "", "x", "[", "{}", [], [1], [[]], [{}], {}, {"a": 1}, ["x"], [None]]

    def damaged(value):
        if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
            return rng.choice(odd)
        place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        value[place] = damaged(value[place])
        return value

    rows = [damaged(row) for row in [*ONE_TURN.values(), *TOOL_USE.values()] for _ in range(100)]
    faults = {record.place: record.fault for record in read_records(write_jsonl(tmp_path / "all.jsonl", rows))}
    usable = [row for row, fault in zip(rows, faults.values(), strict=True) if not fault]
    assert 0 < len(usable) < len(rows)
    assert summary_of(tmp_path, *usable).documents
