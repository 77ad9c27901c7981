"""Chat logs in the OpenAI, Anthropic and ShareGPT styles, turned into the messages that chat templates take."""

from contextlib import suppress
from typing import Any

from fms_fsdp.data.examples import BadRow, Message
from fms_fsdp.data.values import as_fields, as_list, as_text, parse_json, plain_name

_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard", "function_call"),
    "tool": ("tool", "function", "function_response", "observation", "ipython"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_REASONING = ("reasoning_content", "reasoning", "thinking")


def read_message(value: Any) -> Message:
    fields = as_fields(value)
    speaker = _first(fields, "role", "from", "speaker")
    role = _ROLES.get(plain_name(speaker))
    if role is None:
        raise BadRow("has a message with an unknown role", f"{speaker}; the roles are {', '.join(_SPEAKERS)}")
    content = _first(fields, "content", "value", "text", "parts")
    calls = list(as_list(fields.get("tool_calls", [])))
    if "function_call" in fields:
        calls.append(fields["function_call"])
    if content is None and not calls and role != "assistant":
        raise BadRow("has a message without content", f"its fields are {', '.join(fields)}")

    texts, thoughts = [], [_first(fields, *_REASONING) or ""]
    for part in _parts(content):
        kind = part.get("type", "text")
        if kind in _REASONING:
            thoughts.append(_first(part, *_REASONING, "text") or "")
        elif kind == "tool_use":
            calls.append(part)
        elif kind == "tool_result":
            role = "tool"
            texts += [inner.get("text") for inner in _parts(part.get("content"))]
        elif "text" in part:
            texts.append(part["text"])
        else:
            raise BadRow("has content that is not text", kind)

    message: Message = {"role": role, "content": "".join(map(as_text, texts))}
    message |= {name: as_text(fields[name]) for name in ("name", "tool_call_id") if name in fields}
    if reasoning := "".join(map(as_text, thoughts)):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    return message


def _first(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _parts(content: Any) -> list[dict[str, Any]]:
    parts = content if isinstance(content, list) else [] if content is None else [content]
    return [as_fields(part) if isinstance(part, dict) else {"text": part} for part in parts]


def _tool_call(value: Any) -> dict[str, Any]:
    call = as_fields(value)
    function = as_fields(call.get("function", call))
    arguments = _first(function, "arguments", "input") or {}
    # Logs hold arguments as JSON text, which a template would quote a second time.
    if isinstance(arguments, str):
        with suppress(BadRow):
            arguments = parse_json(arguments)
    identifier = {"id": call["id"]} if "id" in call else {}
    return {
        **identifier,
        "type": "function",
        "function": {"name": as_text(function.get("name")), "arguments": arguments},
    }
