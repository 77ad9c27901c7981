"""Requests and responses, as servers, gateways and batch jobs store them."""

import re
from typing import Any

from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.json import parse_json
from fms_fsdp.data.rows.examples import Message, answer
from fms_fsdp.data.rows.messages import has_speaker, read_messages, read_transcript
from fms_fsdp.data.rows.values import as_fields, as_list, as_text, first, is_false, plain_name, unquoted

REQUESTS = ("request", "request_body", "requestbody", "body", "params", "proxy_server_request", "modelinput", "input")
RESPONSES = ("response", "response_body", "responsebody", "result", "modeloutput", "output")
# What an HTTP record, or Amazon Bedrock's log, keeps a request or a response under.
_BODIES = ("body", "inputbodyjson", "outputbodyjson")
# Where clients and gateways put more of a request's fields.
NESTED = ("model_parameters", "extra_body")
TEMPLATE_FIELDS = ("chat_template_kwargs", "reasoning_effort")
# With these the server's prompt is not what the template makes of the logged messages.
_UNSUPPORTED = {"previous_response_id", "continue_final_message", "chat_template", "truncate_prompt_tokens"}
_UNSUPPORTED |= {"echo", "prompt_embeds", "session_params"}
# The same, but in a data set these names hold other things.
_UNSUPPORTED_IN_A_REQUEST = {"input_ids", "conversation"}
_MEDIA = ("video", "videos", "audio", "audios")
# These say how to sample, or describe the call. They change no token of its prompt.
HARMLESS = frozenset(
    """id custom_id object created model method url headers user metadata store service_tier system_fingerprint usage
    timings timestamp category stream stream_options n seed stop stop_sequences max_tokens max_completion_tokens
    max_output_tokens temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty logit_bias
    logprobs top_logprobs parallel_tool_calls add_generation_prompt rejected rejected_response non_preferred_output
    non_preferred_completion anthropic_version request_id rid session_id priority cache_salt cache_prompt min_tokens
    length_penalty repeat_penalty n_predict stop_token_ids skip_special_tokens include_reasoning separate_reasoning
    stream_reasoning prompt_logprobs return_token_ids thinking_token_budget""".split()  # noqa: SIM905
)
_RESULT_FIELDS = {"id", "custom_id", "response", "result", "error"}
_DEEPEST = 4
_CUT_SHORT = ("length", "max_tokens", "stop_sequence", "content_filter", "model_context_window_exceeded", "incomplete")
_EVENTS = re.compile(r"\s*(event: ?[\w.]+\s+)?data: ?\{")
_DATA = re.compile(r"^data: ?(\{.*)", re.MULTILINE)
_GROWING = ("content", "text", "thinking", "reasoning", "reasoning_content", "arguments", "partial_json")


def as_request(value: Any, name: str) -> dict[str, Any] | None:
    """The fields of the request that a column holds, with its chat under `messages` or its text under `prompt`."""
    value = unquoted(value)
    if not isinstance(value, dict):
        return None
    request = as_fields(value)
    if isinstance(body := unquoted(first(request, *_BODIES)), dict):
        request = as_fields(body)
    if request.keys() & {"messages", "input"} and (fields := request.keys() & _UNSUPPORTED_IN_A_REQUEST):
        raise BadRow(f"sets {min(fields)}, so its prompt cannot be made from its messages")
    if "messages" in request:
        return request
    if name == "input":  # which, beside an instruction, may hold any JSON
        return None
    return with_responses_api_input(request) if "input" in request else request if "prompt" in request else None


def with_responses_api_input(request: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's Responses API has other names for the messages and the system prompt."""
    rest, given = dict(request), unquoted(request["input"])
    messages = given if isinstance(given, list) and any(map(has_speaker, given)) else rest["input"]
    messages = messages if isinstance(messages, list) else [{"role": "user", "content": messages}]
    system = [{"role": "system", "content": rest.pop("instructions")}] if rest.get("instructions") else []
    del rest["input"]
    return rest | {"messages": system + messages}


def is_batch_result(row: Any) -> bool:
    return isinstance(row, dict) and "custom_id" in row and row.keys() <= _RESULT_FIELDS


def holds_choices(fields: dict[str, Any]) -> bool:
    """Whether a row is itself a response. The `choices` of a quiz are not."""
    choices = unquoted(fields.get("choices"))
    return isinstance(choices, list) and any(isinstance(c, dict) and c.keys() & {"message", "delta"} for c in choices)


def check_supported(request: dict[str, Any]) -> None:
    for name in request.keys() & {*_MEDIA, *_UNSUPPORTED, "add_generation_prompt"}:
        value = unquoted(request[name])
        off = is_false(value) or value == []
        if name in _MEDIA and not off:
            raise BadRow("has content that is not text or an image, such as audio", name)
        if name not in _MEDIA and off == (name == "add_generation_prompt"):
            raise BadRow(f"sets {name}, so its prompt cannot be made from its messages")


def is_from_sglang(response: Any) -> bool:
    """Where engines make different prompts of a request we follow vLLM, unless a field of SGLang's own shows."""
    return bool(re.search(r"""['"]matched_stop['"]:""", str(response)))


def template_kwargs(request: dict[str, Any], sglang: bool) -> dict[str, Any]:
    """The variables that a request gives the template. Fields that are taken for one are removed from it, since rows
    of other kinds hold other things under the same names."""
    given = unquoted(request.get("chat_template_kwargs", {}))
    if not isinstance(given, dict):
        raise BadRow("has chat_template_kwargs that are not an object")
    # Parquet gives every row every key that any row has.
    kwargs = {name: value for name, value in given.items() if value is not None}
    documents = unquoted(request.get("documents"))
    if isinstance(documents, list) and documents and all(isinstance(document, dict) for document in documents):
        kwargs["documents"] = unquoted(request.pop("documents"))
    effort, thinks = _reasoning(request)
    if effort is not None and not (sglang and "reasoning_effort" in kwargs):
        kwargs["reasoning_effort"] = effort
    if thinks is not None:
        kwargs.setdefault("enable_thinking", thinks)
        if sglang:
            kwargs = {"thinking": thinks, "low_effort": kwargs.get("reasoning_effort") == "low"} | kwargs
    return kwargs


def _reasoning(request: dict[str, Any]) -> tuple[Any, bool | None]:
    """The effort that a request asks for, and whether the model is to think. None for what it leaves open."""
    reasoning, thinking, output = (
        as_fields(unquoted(request.pop(name))) if isinstance(unquoted(request.get(name)), dict) else {}
        for name in ("reasoning", "thinking", "output_config")
    )
    # Ollama's is a switch or an effort.
    think = request.pop("think") if request.get("think") in (True, False, "low", "medium", "high") else None
    efforts = thinking.get("effort"), first(reasoning, "effort", "reasoning_effort"), output.get("effort")
    effort = next((e for e in (*efforts, request.get("reasoning_effort"), think) if type(e) in (str, int, float)), None)
    if thinking:
        return effort, thinking.get("type") not in ("disabled", "between_tools")
    if effort is not None:
        return effort, plain_name(effort) not in ("none", "off")
    switch = first(reasoning, "enabled", "enable") if think is None else think
    return None, None if switch is None else not is_false(switch)


def chosen_tools(tools: list[Any], choice: Any) -> list[Any]:
    """SGLang shows the model only the tools that `tool_choice` lets it call."""
    if isinstance(choice := unquoted(choice), dict):
        name = as_fields(choice.get("function") or choice).get("name")
        return [tool for tool in tools if tool["function"]["name"] == name]
    return [] if choice == "none" else tools


def read_answers(value: Any, unread: set[str], depth: int = 0) -> list[list[Message]]:
    """The messages of each answer in a text, a message, a list of messages, or a response of any API."""
    if depth > _DEEPEST:
        raise BadRow("is nested too deeply")
    if isinstance(value, str) and _is_structured(parsed := unquoted(value)):
        value = parsed
    value = _whole_response(value)
    if isinstance(value, list):
        if not all(isinstance(item, dict) for item in value):
            raise BadRow("has a list of texts where one answer belongs")
        return [read_messages(value, unread)]
    if not isinstance(value, dict):
        return [read_transcript(value) or [answer(as_text(value))]]

    response = as_fields(value)
    if response.get("error") or response.get("type") in ("errored", "canceled", "expired") or _failed(response):
        raise BadRow("logs a request that failed", first(response, "error", "type", "body", "message"))
    if "choices" in response:
        choices = map(as_fields, as_list(response["choices"]))
        return [_ended(choice, first(choice, "message", "delta", "text"), unread) for choice in choices] or [[]]
    inner = first(response, *_BODIES, "output", "message")
    if response.keys() & set(_BODIES) or (isinstance(inner, dict) and response.get("type") == "succeeded"):
        return read_answers(inner, unread, depth + 1)
    if isinstance(inner, dict) and not has_speaker(inner):  # Bedrock's Converse API
        inner = inner.get("message", inner)
    return [_ended(response, inner or value, unread)]


def _failed(response: dict[str, Any]) -> bool:
    status = first(response, "status_code", "status")
    return response.get("object") == "error" or (isinstance(status, int) and status >= 400)


def _is_structured(value: Any) -> bool:
    """An answer may itself be JSON, so only what is plainly a response or a message is taken for one."""
    one = value[0] if isinstance(value, list) and value else value
    if not isinstance(one, dict):
        return False
    plain_message = has_speaker(one) and one.keys() & {"content", "value", "tool_calls"}
    reply = has_speaker(one.get("message")) or one.get("object") in ("response", "text_completion")
    return bool(
        holds_choices(one) or plain_message or reply or one.get("type") in ("message_start", "response.created")
    )


def _ended(response: dict[str, Any], said: Any, unread: set[str]) -> list[Message]:
    """What a response says, marked if it was stopped before the model's end token."""
    if isinstance(said, str):
        messages = [answer(as_text(said))]
    else:
        items = said if isinstance(said, list) else [{"role": "assistant"} | as_fields(said)]
        messages = read_messages(items, unread)
        if not isinstance(said, list) and not has_speaker(said) and messages == [answer("")]:
            raise BadRow("has a response in an unknown format", f"its fields are {', '.join(response)}")
    reason = first(response, "finish_reason", "stop_reason", "stopreason", "done_reason", "status")
    # vLLM names the request's own stop string, if that ended the answer.
    if messages and (reason in _CUT_SHORT or (reason == "stop" and isinstance(response.get("stop_reason"), str))):
        messages[-1]["cut_short"] = True
    return messages


def _whole_response(value: Any) -> Any:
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
