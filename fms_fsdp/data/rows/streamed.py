"""Streamed responses, put together again."""

import re
from typing import Any

from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.rows.values import as_fields, as_list, as_text, parse_json

_EVENTS = re.compile(r"\s*(event: ?[\w.]+\s+)?data: ?\{")
_DATA = re.compile(r"^data: ?(\{.*)", re.MULTILINE)
_GROWING = ("content", "text", "thinking", "reasoning", "reasoning_content", "arguments", "partial_json")
_DEEPEST = 4


def whole_response(value: Any) -> Any:
    """The response that server-sent events or a list of chunks add up to. Any other value as it is."""
    if isinstance(value, str) and _EVENTS.match(value):
        value = list(map(parse_json, _DATA.findall(value)))
    if not (isinstance(value, list) and value and all(isinstance(chunk, dict) for chunk in value)):
        return value
    if "choices" in value[0]:
        return _chat_completion(value)
    if value[0].get("type") == "message_start":
        return _anthropic_message(value)
    if value[0].get("type") == "response.created":  # the last event of OpenAI's Responses API repeats it all
        if "response" not in value[-1]:
            raise BadRow("logs a stream that broke off")
        return value[-1]["response"]
    return value


def _chat_completion(chunks: list[dict[str, Any]]) -> dict[str, Any]:
    choices: dict[str, dict[str, Any]] = {}
    for chunk in chunks:
        if "error" in chunk:
            return chunk
        for piece in as_list(chunk.get("choices") or []):
            unfinished = {"finish_reason": "incomplete"}
            _extend(choices.setdefault(str(as_fields(piece).get("index", 0)), unfinished), piece, _DEEPEST)
    return {"choices": list(choices.values())}


def _anthropic_message(events: list[dict[str, Any]]) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "stop_reason": "incomplete"}
    blocks: list[dict[str, Any]] = []
    for event in events:
        if event.get("type") == "content_block_start":
            blocks.append(as_fields(event.get("content_block")))
        elif event.get("type") == "content_block_delta" and blocks:
            _extend(blocks[-1], as_fields(event.get("delta")) | {"type": None}, 0)
        elif event.get("type") in ("message_delta", "error"):
            message |= as_fields(event.get("delta", event))
    return message | {"content": [block | {"input": block.get("partial_json")} for block in blocks]}


def _extend(whole: dict[str, Any], piece: Any, depth: int) -> None:
    for name, value in as_fields(piece).items():
        if name == "tool_calls" and depth > 0:
            calls = whole.setdefault(name, [])
            for call in as_list(value):
                if not calls or calls[-1].get("index") != as_fields(call).get("index", object()):
                    calls.append({})
                _extend(calls[-1], call, depth - 1)
        elif isinstance(value, dict) and depth > 0 and isinstance(whole.setdefault(name, {}), dict):
            _extend(whole[name], value, depth - 1)
        elif isinstance(value, str) and name in _GROWING:
            whole[name] = as_text(whole.get(name, "")) + value
        elif value != "":
            whole[name] = value
