"""Recognising a row by the names of its columns."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from fms_fsdp.data.examples import BadRow, Chat, Example, Ids, Message, Text, answer
from fms_fsdp.data.messages import read_message
from fms_fsdp.data.shards import TOKEN_COLUMNS
from fms_fsdp.data.values import as_fields, as_integers, as_list, as_text, plain_name

IDS = TOKEN_COLUMNS
CHATS = ("messages", "conversations", "conversation", "turns")
PROMPTS = ("instruction", "prompt", "question", "query", "problem", "instructions", "prompts", "questions")
TEXTS = ("text", "content", "document")
INPUTS = ("input", "inputs", "context")
ANSWERS = ("output", "completion", "answer", "response", "solution", "outputs", "answers", "target", "targets")
MASKS = ("mask", "loss_mask", "assistant_masks", "completion_mask")
SYSTEMS = ("system", "system_prompt")
KNOWN = frozenset(IDS + CHATS + PROMPTS + TEXTS + INPUTS + ANSWERS + SYSTEMS + ("category",))
# Each turn is rendered with its history, so the work grows with the square of this.
MOST_MESSAGES = 1000
_IGNORED_LABEL = -100


def named_columns(col_name: str | None) -> list[str]:
    """`--col_name` names the main column, or a prompt's and an answer's with a comma between."""
    return [plain_name(name) for name in (col_name or "").split(",") if name.strip()]


def read_examples(row: Any, col_name: str | None = None, text_is_prompt: bool = False) -> list[Example]:
    """The examples in a row: none if it is empty, and several if it has `instances`."""
    if not isinstance(row, dict):
        # A list of bare strings is a prompt list; a bare list is a chat or token ids.
        row, col_name = {"prompt" if isinstance(row, str) else "value": row}, None
    fields = as_fields(row)
    if not fields:
        return []
    main, reply = _choose(tuple(name for name, cell in row.items() if _may_hold_data(name, cell)), col_name)
    value = fields.get(main, "")
    if isinstance(value, str) and not value.strip():
        if reply and str(fields.get(reply, "")).strip():
            raise BadRow("has an answer but no prompt")
        return []
    if main in IDS or isinstance(value, np.ndarray) or (isinstance(value, list) and value and type(value[0]) is int):
        return _ids(as_integers(value), fields)
    if main in CHATS or isinstance(value, list):
        return _chat(_turns(as_list(value)), fields, reply)
    if main in PROMPTS + INPUTS or reply or text_is_prompt:
        instances = [fields | as_fields(instance) for instance in as_list(fields.get("instances", []))]
        if instances:
            return [chat for instance in instances for chat in _exchange(instance, main, _reply(instance))]
        return _exchange(fields, main, reply)
    return [Text(as_text(value))]


def _may_hold_data(name: object, cell: Any) -> bool:
    # Beside the data, `tokens` and `turns` are often counts.
    return cell is not None and not (isinstance(cell, int) and plain_name(name) in IDS + CHATS)


@functools.lru_cache(256)
def _choose(columns: tuple[str, ...], col_name: str | None) -> tuple[str, str | None]:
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
        found = [name for name in names if name in IDS + CHATS + PROMPTS + TEXTS]
        # Chat data sets often repeat the first turn in a column of its own.
        if any(name in CHATS for name in found) and not any(name in ANSWERS for name in names):
            found = [name for name in found if name not in PROMPTS]
        found = found or [name for name in names if name in INPUTS] or (names if len(names) == 1 else [])
    if len(found) != 1:
        problem = "has several columns that could be the data" if found else "has no column with a known name"
        raise BadRow(f"{problem}: choose with --col_name=COLUMN or --col_name=PROMPT,ANSWER", listing)
    if found[0] in ANSWERS and not named:
        raise BadRow("has an answer but no prompt", listing)
    return found[0], _reply(names) if found[0] in CHATS + PROMPTS + INPUTS else None


def _reply(names: Iterable[str]) -> str | None:
    found = [name for name in names if name in ANSWERS]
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


def _exchange(fields: dict[str, Any], main: str, reply: str | None) -> list[Example]:
    inputs = [as_text(fields[name]) for name in INPUTS if name in fields and name != main]
    prompt = "\n\n".join(text for text in (as_text(fields[main]), *inputs) if text.strip())
    return _chat([{"role": "user", "content": prompt}], fields, reply)


def _turns(values: list[Any]) -> list[Message]:
    if all(isinstance(value, str) for value in values):
        return [message for text in values for message in ({"role": "user", "content": as_text(text)}, answer(None))]
    return [read_message(value) for value in values]


def _chat(messages: list[Message], fields: dict[str, Any], reply: str | None) -> list[Example]:
    if not messages:
        return []
    if len(messages) > MOST_MESSAGES:
        raise BadRow(f"has more than {MOST_MESSAGES:,} messages")
    system = next((as_text(fields[name]) for name in SYSTEMS if name in fields), "")
    if system.strip() and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    if messages[-1]["role"] != "assistant":
        given = fields.get(reply or "", "")
        if isinstance(given, dict | list):
            messages = [*messages, *map(read_message, given if isinstance(given, list) else [given])]
        else:
            messages = [*messages, answer(as_text(given))]
    last = messages[-1]
    if last["role"] != "assistant":
        messages = [*messages, answer(None)]
    elif last.keys() == {"role", "content"} and not (last["content"] or "").strip():
        messages = [*messages[:-1], answer(None)]
    if not any(message["role"] == "user" for message in messages):
        raise BadRow("has no message from the user")
    return [Chat(messages, as_list(fields.get("tools") or []) or None)]
