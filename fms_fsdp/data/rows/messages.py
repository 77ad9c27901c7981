"""Messages and tools in the OpenAI, Anthropic and ShareGPT styles, turned into the one form that chat templates take.

A reader adds to `unread` the name of each field that might matter and that it does not understand.
"""

import json
import re
from typing import Any

from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.rows.examples import Message
from fms_fsdp.data.rows.media import IMAGE_PARTS, image_in, images_in, with_media
from fms_fsdp.data.rows.values import as_fields, as_list, as_text, first, is_false, is_set, plain_name, unquoted

_CALLERS = ("function_call", "tool_call")
_RESULTS = ("function_response", "tool_response", "function_call_output")
_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard", "reasoning", *_CALLERS),
    "tool": ("tool", "function", "observation", "ipython", *_RESULTS),
}
_PARTICULAR = (*_CALLERS, "reasoning", "developer")
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_SPEAKER = ("role", "from", "speaker")
_CONTENT = ("content", "value", "text", "parts", "output", "refusal")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHT = ("weight", "loss", "train", "training")
_CALL_ID = ("tool_call_id", "tool_use_id", "call_id")
_ARGUMENTS = ("arguments", "input", "parameters", "args")
_READ = {*_SPEAKER, *_CONTENT, *_REASONING, *_WEIGHT, *_CALL_ID, "name", "arguments", "tool_calls", "function_call"}
_READ |= {"images"}
_HARMLESS = {"type", "id", "status", "model", "usage", "annotations", "cache_control", "created_at", "timestamp"}
_HARMLESS |= {"stop_reason", "stop_sequence", "finish_reason"}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_TRANSCRIPT_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def has_speaker(value: Any) -> bool:
    return isinstance(value, dict) and plain_name(first(as_fields(value), *_SPEAKER)) in _ROLES


def read_messages(values: list[Any], unread: set[str]) -> list[Message]:
    messages: list[Message] = []
    for fields in map(as_fields, values):
        # The items of OpenAI's Responses API that are not messages have only a type.
        speaker = plain_name(first(fields, *_SPEAKER, "type"))
        for message in _read(fields, speaker, unread):
            if messages and _continues(messages[-1], message, speaker):
                last = messages.pop()
                both = last.keys() & message.keys() & {"content", "reasoning_content", "tool_calls"}
                message = last | message | {name: last[name] + message[name] for name in both}
            messages.append(message)
    return messages


def read_transcript(text: Any) -> list[Message]:
    """The turns of a text in Anthropic's "Human: ... Assistant: ..." form. Nothing for any other text."""
    if not (isinstance(text, str) and text.lstrip().startswith("Human: ") and "\n\nAssistant:" in text):
        return []
    _, *pieces = _TRANSCRIPT_TURN.split(as_text(text))
    turns = [{"role": _ROLES[who.lower()], "content": said} for who, said in zip(pieces[::2], pieces[1::2])]
    return turns if turns[-1]["content"].strip() else turns[:-1]


def read_tools(value: Any, in_order_sent: bool = False) -> list[Any]:
    """Definitions as vLLM hands them to a template, which may print them whole: only these fields, in this order."""
    tools = []
    for tool in map(as_fields, map(unquoted, as_list(value))):
        sent = as_fields(unquoted(tool.get("function", tool)))
        if tool.get("type", "function") not in ("function", "custom") or "name" not in sent:
            raise BadRow("has a tool that is not a function", tool.get("type"))
        function = {"name": sent["name"], "description": sent.get("description")}
        function["parameters"] = first(sent, "parameters", "input_schema")
        function |= {name: sent[name] for name in ("strict", "defer_loading") if name in sent}
        if in_order_sent:
            function = {name: None for name in sent if name in function} | function
        tools.append({"type": "function", "function": function})
    return tools


def _read(fields: dict[str, Any], speaker: str, unread: set[str]) -> list[Message]:
    """One message, after those of the tools whose results it holds."""
    if speaker not in _ROLES:
        raise BadRow("has a message with an unknown role", f"{speaker}; the roles are {', '.join(_SPEAKERS)}")
    role, content = _ROLES[speaker], first(fields, *_CONTENT)
    if len(fields) == 2 and "type" not in fields and isinstance(content, str) and speaker not in _PARTICULAR:
        return [{"role": role, "content": as_text(content)}]  # as nearly all are
    unread.update(name for name in fields.keys() - _READ - _HARMLESS if is_set(fields[name]))

    calls = [*as_list(fields.get("tool_calls", [])), *filter(None, [fields.get("function_call")])]
    if speaker in _CALLERS:
        # ShareGPT has one call or several as JSON, in place of the content. The Responses API has one as fields.
        called = unquoted(content or fields | {"id": fields.get("call_id")})
        calls, content = _listed(called), None
    if content is None and role != "assistant":
        raise BadRow("has a message without content", f"its fields are {', '.join(fields)}")
    if role == "tool" and not isinstance(content, str) and not all(map(_is_part, _listed(content))):
        content = json.dumps(content, ensure_ascii=False, default=str)

    texts, thoughts, results = [], [first(fields, *_REASONING) or ""], []
    media: list[Any] = images_in(fields.get("images"))  # Ollama's
    for part in (as_fields(part) if isinstance(part, dict) else {"text": part} for part in _listed(content)):
        kind, text = part.get("type", "text"), first(part, *_CONTENT)
        if kind in _REASONING or speaker == "reasoning":
            thoughts.append(first(part, *_REASONING, *_CONTENT) or "")
        elif kind == "redacted_thinking":
            unread.add(kind)
        elif kind in ("tool_use", "tool_call"):
            calls.append(part)
        elif kind == "tool_result" and role != "tool":
            results += _read({"content": ""} | part, "tool", unread)
        elif kind in _TEXT_PARTS and text is not None:
            texts.append(text)
            media.append(as_text(text))
        elif kind in IMAGE_PARTS:
            media.append(image_in(part))
        else:
            raise BadRow(
                "has content that is not text or an image, such as audio", first(part, "type") or ", ".join(part)
            )
    if results and not media:
        return results

    # vLLM and llama.cpp both put a line end between the parts of a text, unless the template takes parts.
    message: Message = {"role": role, "content": "\n".join(map(as_text, texts))}
    if len(media) > len(texts):
        message = with_media(message, media)
    elif len(texts) > 1 and role != "assistant":
        message["parts"] = list(map(as_text, texts))
    if speaker == "developer":
        message["developer"] = True
    for name, value in ("name", fields.get("name")), ("tool_call_id", first(fields, *_CALL_ID)):
        if value is not None and speaker not in _CALLERS:
            message[name] = as_text(value)
    if reasoning := "\n".join(filter(None, map(as_text, thoughts))):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    if is_false(first(fields, *_WEIGHT)):
        message["weight"] = 0
    return [*results, message]


def _listed(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [] if content is None else [content]


def _is_part(value: Any) -> bool:
    """A tool's result is parts of content, or else any JSON value."""
    return isinstance(value, dict) and str(value.get("type")).endswith(("text", "image", "image_url", "document"))


def _tool_call(value: Any) -> dict[str, Any]:
    call = as_fields(value) if isinstance(value, dict) else {}
    function = as_fields(call.get("function", call))
    if "name" not in function:
        raise BadRow("has a call of a tool that is not an object with a name and arguments", value)
    identifier = {"id": as_text(call["id"])} if "id" in call else {}
    # Logs hold arguments as JSON text, which a template would quote a second time.
    arguments = unquoted(first(function, *_ARGUMENTS)) or {}
    return {**identifier, "type": "function", "function": {"name": as_text(function["name"]), "arguments": arguments}}


def _continues(last: Message, message: Message, speaker: str) -> bool:
    """Some formats store the reasoning, the text and each call of one turn as items of their own."""
    if not last["role"] == message["role"] == "assistant":
        return False
    return speaker in _CALLERS or not (last["content"] or "tool_calls" in last)
