"""Recognising a row by the names of its columns."""

import functools
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.rows import logs
from fms_fsdp.data.rows.examples import Chat, Example, Ids, Message, Text, answer
from fms_fsdp.data.rows.media import IMAGES, images_in, with_images
from fms_fsdp.data.rows.messages import has_speaker, read_messages, read_tools, read_transcript
from fms_fsdp.data.rows.values import (
    as_fields,
    as_integers,
    as_list,
    as_text,
    first,
    is_false,
    is_set,
    plain_name,
    unquoted,
)
from fms_fsdp.data.stream.shards import TOKEN_COLUMNS

IDS = TOKEN_COLUMNS
CHATS = ("messages", "conversations", "conversation", "turns")
PROMPTS = ("instruction", "prompt", "question", "query", "problem", "instructions", "prompts", "questions")
TEXTS = ("text", "content", "document")
DATA = IDS + CHATS + PROMPTS + TEXTS
INPUTS = ("input", "inputs", "context")
_ANSWER = ("output", "completion", "answer", "response", "solution", "target")
ANSWERS = _ANSWER + tuple(f"{name}s" for name in _ANSWER)
CHOSEN = ("chosen", "chosen_response", "preferred_output", "preferred_completion")
MASKS = ("mask", "loss_mask", "assistant_masks", "completion_mask")
SYSTEMS = ("system", "system_prompt")
TOOLS = ("tools", "functions")
LISTS = frozenset(CHATS + IDS + MASKS + ("attention_mask", "labels", "tools", "instances", "images"))
_BESIDE_A_CHAT = frozenset(SYSTEMS + TOOLS + logs.TEMPLATE_FIELDS + ("history", "kto_tag"))
KNOWN = _BESIDE_A_CHAT | {*DATA, *INPUTS, *ANSWERS, *CHOSEN, "request", "choices", "category", *IMAGES}
# Each turn is rendered with its history, so the work grows with the square of this.
MOST_MESSAGES = 1000
# A chat is tokenized whole, at 200 bytes for each character. This is about half a million tokens.
LONGEST_CHAT = 1 << 21
# Templates walk a tool's schema and a call's arguments by recursion.
DEEPEST_CHAT = 64
_IGNORED_LABEL = -100


def named_columns(col_name: str | None) -> list[str]:
    """`--col_name` names the main column, or a prompt's and an answer's with a comma between."""
    return [plain_name(name) for name in (col_name or "").split(",") if name.strip()]


def is_message(value: Any) -> bool:
    """Whether a value is one message of a chat, and not a row that happens to have a role."""
    return has_speaker(value) and not any(plain_name(name) in PROMPTS + CHATS for name in value)


def read_examples(row: Any, col_name: str | None = None, text_is_prompt: bool = False) -> list[Example]:
    """The examples in a row: none if it is empty, and several if it has `instances` or several logged answers."""
    if isinstance(row, BadRow):
        raise row
    if isinstance(row, int | float):
        raise BadRow("is a bare number")
    if isinstance(row, list) and len(row) > 1 and any(isinstance(cell, str) for cell in row):
        raise BadRow("is a list of cells without column names: write an object, with several prompts under `turns`")
    if is_message(row) and not col_name:
        raise BadRow("is a single message: list each chat's under `messages`, or choose a column with --col_name")
    if not isinstance(row, dict):
        # A bare string is a prompt; a bare list is a chat or token ids.
        return read_examples({"prompt" if isinstance(row, str) else "value": row}, None, text_is_prompt)
    fields = filled(row)
    if not fields:
        return []
    if logged := _logged(fields, named_columns(col_name)):
        return [replace(chat, logged=True) for chat in logged if isinstance(chat, Chat)]
    main, reply = _choose(tuple(row), frozenset(fields), col_name)
    if main not in fields:
        if reply in fields:
            raise BadRow("has an answer but no prompt")
        return []
    value = fields[main]
    if main in IDS or isinstance(value, np.ndarray) or (isinstance(value, list) and value and type(value[0]) is int):
        return _ids(as_integers(value), fields)
    if main in CHATS or isinstance(value, list) or read_transcript(value if main not in TEXTS else None):
        return [*_chats(fields, main, reply)]
    if main in PROMPTS + INPUTS or reply or text_is_prompt:
        instances = as_list(fields.pop("instances", []))
        if rows := [fields | as_fields(instance) for instance in instances]:
            return [chat for row in rows for chat in _exchange(row, main, _reply(row))]
        return _exchange(fields, main, reply)
    return [Text(as_text(value))]


def filled(row: Any) -> dict[str, Any]:
    return {name: cell for name, cell in as_fields(row).items() if _holds_data(name, cell)} if type(row) is dict else {}


def _holds_data(name: str, cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(cell) and not cell.isspace()
    if isinstance(cell, float):
        return not math.isnan(cell)  # as pandas writes an empty cell
    # Beside the data, `tokens` and `turns` are often counts.
    return not (isinstance(cell, int) and name in IDS + CHATS)


@functools.lru_cache(256)
def _choose(columns: tuple[str, ...], filled: frozenset[str], col_name: str | None) -> tuple[str, str | None]:
    """The main column, and the column of answers if there is one."""
    names = [plain_name(column) for column in columns]
    listing = f"its columns are {', '.join(map(str, columns))}"
    if named := named_columns(col_name):
        if len(named) > 2 or names.count(named[0]) != 1:
            raise BadRow(f"has no single column for --col_name={col_name}", listing)
        if len(named) == 2:
            if named[1] not in names:
                raise BadRow(f"has no column {named[1]}", listing)
            return named[0], named[1]
        found = named[:1]
    else:
        found = [name for name in names if name in filled and name in DATA]
        # Chat data sets often repeat the first turn in a column of its own.
        if not filled.isdisjoint(CHATS) and filled.isdisjoint(ANSWERS):
            found = [name for name in found if name not in PROMPTS]
        for kind in INPUTS, CHOSEN:
            found = found or [name for name in names if name in filled and name in kind]
        # A row may be empty but for its id.
        found = found or [name for name in names if name not in filled and name in CHATS + PROMPTS + TEXTS + INPUTS][:1]
        found = found or (names if len(names) == 1 and names[0] not in IMAGES else [])
    if len(found) != 1:
        problem = "has several columns that could be the data" if found else "has no column with a known name"
        raise BadRow(f"{problem}: choose with --col_name=COLUMN or --col_name=PROMPT,ANSWER", listing)
    if found[0] in ANSWERS and not named:
        raise BadRow("has an answer but no prompt", listing)
    return found[0], _reply(filled) if found[0] in CHATS + PROMPTS + INPUTS else None


def _reply(names: Collection[str]) -> str | None:
    chosen, found = ([name for name in kind if name in names] for kind in (CHOSEN, ANSWERS))
    # Beside an answer and with nothing rejected, `chosen` is more likely a label.
    found = chosen if chosen and (not found or "rejected" in names) else found
    if len(found) > 1:
        raise BadRow("has several columns of answers: choose with --col_name=PROMPT,ANSWER", ", ".join(found))
    return found[0] if found else None


def _ids(tokens: np.ndarray, fields: dict[str, Any]) -> list[Example]:
    mask = next((as_integers(fields[name]) != 0 for name in MASKS if name in fields), None)
    if mask is None and isinstance(fields.get("labels"), list) and len(fields["labels"]) == len(tokens):
        mask = as_integers(fields["labels"]) != _IGNORED_LABEL
    unpadded = as_integers(fields["attention_mask"]) != 0 if "attention_mask" in fields else np.ones(len(tokens), bool)
    if len(unpadded) != len(tokens) or (mask is not None and len(mask) != len(tokens)):
        raise BadRow("has a mask of another length than its tokens")
    return [Ids(tokens[unpadded], None if mask is None else mask[unpadded])] if unpadded.any() else []


def _logged(fields: dict[str, Any], named: list[str]) -> list[Example]:
    """The chats of a row that holds a request, and perhaps its response, in columns of their own."""
    for name in named[:1] or logs.REQUESTS:
        if name in fields and (request := logs.as_request(fields[name], name)):
            break
    else:
        if named or not _is_responses_call(fields):
            if logs.is_batch_result(fields):
                raise BadRow("is the result of a batch, without its request: name a folder that holds both files")
            return []
        name, request, fields = "input", logs.with_responses_api_input(fields), {}
    fields = {column: cell for column, cell in fields.items() if column != name} | request
    reply = next((name for name in named[1:] or CHOSEN + logs.RESPONSES if name in fields), None)
    if "messages" in request:
        return [*_chats(fields, "messages", reply)]
    return _exchange(fields, "prompt", reply, raw="model" in request or isinstance(fields.get(reply or ""), dict))


def _is_responses_call(fields: dict[str, Any]) -> bool:
    """Whether `input` holds messages, or the question of a call to OpenAI's Responses API. Alpaca's holds neither."""
    items = unquoted(fields.get("input"))
    if isinstance(items, list) and any(map(has_speaker, items)):
        return (fields.keys() - {"instructions", "input"}).isdisjoint(DATA + INPUTS)
    return "input" in fields and "instructions" in fields and ("model" in fields or type(fields.get("output")) is list)


def _exchange(fields: dict[str, Any], main: str, reply: str | None, raw: bool = False) -> list[Example]:
    inputs = [name for name in INPUTS if name in fields and name != main]
    prompt = "\n\n".join(text for name in (main, *inputs) if (text := as_text(fields[name])).strip())
    rest = {name: cell for name, cell in fields.items() if name not in inputs}
    chats = _chats(rest | {main: [{"role": "user", "content": prompt}]}, main, reply, raw)
    return [replace(chat, bare=not raw) for chat in chats]


def _chats(fields: dict[str, Any], main: str, reply: str | None, raw: bool = False) -> list[Chat]:
    """The chat in the main column, with what the other columns add to it. One for each answer."""
    fields = dict(fields)
    unread: set[str] = set()
    if len(fields) == 1:  # as in most data sets
        messages = _turns(fields[main], main, False, unread)
        return [_limited(Chat(_answered(messages, [], None), raw=raw, unread=frozenset(unread)))] if messages else []
    for name in fields.keys() & logs.NESTED:
        fields = as_fields(unquoted(fields.pop(name))) | fields
    logs.check_supported(fields)
    messages = _history(fields.get("history", []), unread) + _turns(fields.pop(main), main, reply in fields, unread)
    if not messages:
        return []
    if images := [image for name in IMAGES for image in images_in(fields.pop(name, None))]:
        messages = with_images(messages, images)
    if logs.holds_choices(fields):
        reply, fields["choices"] = "choices", {"choices": fields["choices"]}
    sglang = logs.is_from_sglang(fields.get(reply or ""))
    is_call = reply == "choices" or isinstance(fields.get(reply or ""), dict)
    answers = logs.read_answers(fields.pop(reply), unread) if reply in fields else [[]]
    chats = [_answered(messages, given, reply) for given in answers]

    if is_false(fields.get("kto_tag")) or (reply == "completion" and str(fields.get("label")).lower() == "false"):
        chats = [[*chat[:-1], chat[-1] | {"weight": 0}] for chat in chats]
    system = first(fields, *SYSTEMS)
    opening = read_messages([{"role": "system", "content": system}], unread) if system else []
    if opening and chats[0][0]["role"] == "system" and chats[0][0]["content"] != opening[0]["content"]:
        unread.add("system")  # the chat's own comes first, as in LLaMA-Factory
    chats = [chat if chat[0]["role"] == "system" else opening + chat for chat in chats]
    tools = read_tools(first(fields, *TOOLS) or [], sglang)
    kwargs = logs.template_kwargs(fields, sglang)
    if sglang:
        tools = logs.chosen_tools(tools, fields.pop("tool_choice", None))
    special = not is_false(fields.pop("add_special_tokens")) if "add_special_tokens" in fields else None
    others = fields.keys() - _BESIDE_A_CHAT - logs.HARMLESS
    unread |= {name for name in others if is_set(fields[name])}
    return [
        _limited(Chat(chat, tools or None, kwargs, raw, special, frozenset(unread), logged=is_call)) for chat in chats
    ]


def _limited(chat: Chat) -> Chat:
    if _characters([*chat.messages, chat.tools, chat.kwargs], DEEPEST_CHAT) > LONGEST_CHAT:
        raise BadRow(f"is a chat of over {LONGEST_CHAT:,} characters")
    return chat


def _characters(nest: list[Any] | dict[str, Any], depth: int) -> int:
    if depth < 0:
        raise BadRow("is nested too deeply", f"over {DEEPEST_CHAT} levels")
    size = len(nest)
    for value in [*nest, *nest.values()] if isinstance(nest, dict) else nest:
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, list | dict):
            size += _characters(value, depth - 1)
    return size


def _history(value: Any, unread: set[str]) -> list[Message]:
    """Alpaca's earlier turns: pairs of a question and its answer."""
    pairs = unquoted(value)
    if not isinstance(pairs, list):
        unread.add("history")
        return []
    if all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        pairs = [{"role": role, "content": text} for pair in pairs for role, text in zip(("user", "assistant"), pair)]
    return read_messages(pairs, unread)


def _turns(value: Any, column: str, has_answer: bool, unread: set[str]) -> list[Message]:
    if transcript := read_transcript(value):
        return transcript
    values = as_list(value)
    if len(values) > MOST_MESSAGES:
        raise BadRow(f"has more than {MOST_MESSAGES:,} messages")
    if not values or not all(isinstance(value, str) for value in values):
        return read_messages(values, unread)
    if column in TEXTS or (has_answer and len(values) > 1):
        raise BadRow("has a list of texts where one belongs: write a row for each", column)
    return [message for text in values for message in ({"role": "user", "content": as_text(text)}, answer(None))][:-1]


def _answered(messages: list[Message], given: list[Message], column: str | None) -> list[Message]:
    """A chat that ends with an answer: its own, the one given beside it, or one that the model is to write."""
    if messages[-1] == answer(""):
        messages = messages[:-1] or messages
    if given and given[0]["role"] != "assistant":  # preference data often repeats the prompt in each answer
        messages = given
    elif messages[-1]["role"] != "assistant":
        messages = messages + given
    elif given and given[-1]["content"] != messages[-1]["content"]:
        raise BadRow("has an answer beside a chat that already ends with another, or with the start of one", column)
    last = messages[-1]
    if last["role"] != "assistant":
        messages = [*messages, answer(None)]
    elif not (last.keys() & {"tool_calls", "reasoning_content"} or (last["content"] or "").strip()):
        messages = [*messages[:-1], answer(None)]
    if len(messages) > MOST_MESSAGES:
        raise BadRow(f"has more than {MOST_MESSAGES:,} messages")
    if not any(message["role"] == "user" for message in messages):
        raise BadRow("has no message from the user")
    return messages
