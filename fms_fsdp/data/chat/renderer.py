"""Running a chat template as a server does, and finding out by trial what it refuses and what it leaves out."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable
from typing import Any

from fms_fsdp.data.chat_options import chat_options
from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.rows.examples import Chat, Message, answer

# Texts that no template holds or changes, to be found again in what it renders.
QUESTION, ANSWER, REASONING, SYSTEM, TOOL, ARGUMENT, RESULT = (f"Probe7f3{letter}" for letter in "abcdefg")
USER: Message = {"role": "user", "content": QUESTION}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "f", "parameters": _PARAMETERS}}]
# Without a template, messages are plain text and an answer ends with the end token.
_PLAIN = (
    "{% for m in messages %}{% if m.tool_calls %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ m.content }}{{ eos_token if m.role == 'assistant' }}{{ '' if loop.last else separator }}{% endfor %}"
)
Repair = Callable[[list[Message]], list[Message]]


class Renderer:
    """The template for chats with these variables, and with or without tools, which may have a template of their own.

    A chat reaches the template as it is, unless the template refuses chats of its kind. No server can have rendered
    such a chat, so it is rewritten to the nearest one that the template takes.
    """

    def __init__(self, tokenizer: Any, kwargs: dict[str, Any], has_tools: bool, raw: bool):
        self._tokenizer, self._probe_tools = tokenizer, _TOOLS if has_tools else None
        # A template writes its own BOS token, and the tokenizer must not add a second.
        self.plain = raw or not tokenizer.chat_template
        self._kwargs = {"chat_template": _PLAIN, "separator": "" if raw else "\n"} if self.plain else kwargs
        self.source = "" if self.plain else str(tokenizer.chat_template)
        # Repairs change a chat. Forms only change how its messages are handed to the template.
        self._repairs: list[Repair] = []
        self._forms: list[Repair] = []
        self._developer = _developer_role if re.search("['\"]developer['\"]", self.source) else _developer_as_system
        # What stands for no definitions. An empty list still chooses the template for tools, and some loop over it.
        self._no_tools: list[Any] | None = [] if has_tools else None
        if not self.probe(USER, cue=True) and self.probe(USER, cue=True, tools=[]):
            self._no_tools = []

        self._repair_if_needed(_content_as_parts, [USER, answer(ANSWER)], ANSWER, self._forms)
        if self.probe(*_content_as_parts([USER]), cue=True) == self.probe(USER, cue=True):
            self._forms.insert(0, _parts_as_sent)
        self._repair_if_needed(_empty_reasoning, [USER, answer(ANSWER)], ANSWER)
        system = {"role": "system", "content": SYSTEM}
        self.joins_system = self._repair_if_needed(_system_in_first_question, [system, USER])
        self._repair_if_needed(_arguments_as_text, tool_use("call00001"), ARGUMENT, self._forms)
        self._repair_if_needed(_short_call_ids, tool_use("call_of_many_characters"))
        self._repair_if_needed(_linked_results, tool_use(None))
        self.flat_tools = self._repair_if_needed(_tools_as_text, [*tool_use("call00001"), answer(ANSWER)])
        # Where a template drops calls after the first, the results that follow would answer calls that nobody made.
        self.splits_calls = self._repair_if_needed(_one_call_a_turn, tool_use("call00001", "call00002"), ARGUMENT + "1")

        self.shows_system = SYSTEM in self.probe(system, USER, cue=True)
        self.shows_later_system = SYSTEM in self.probe(USER, answer(ANSWER), system, USER, cue=True)
        self.shows_tools = TOOL in self.probe(USER, cue=True)
        question, call, result = tool_use("call00001")
        self.shows_calls = ARGUMENT in self.probe(question, call)
        self.shows_results = RESULT in self.probe(question, call, result, cue=True)

    def repaired(self, messages: list[Message]) -> list[Message]:
        for repair in self._repairs:
            messages = repair(messages)
        return messages

    def render(self, messages: list[Message], tools: list[Any] | None, cue: bool = False, **variables: Any) -> str:
        """Repaired messages as text. The `cue` is the generation prompt, after which the model answers."""
        if images := Chat(messages).images:
            messages = [_with_image_parts(message) if "media" in message else message for message in messages]
        for form in self._developer, *self._forms:
            messages = form(messages)
        try:
            text = self._tokenizer.apply_chat_template(
                list(map(_with_every_reasoning_field, messages)),
                self._no_tools if tools is None else tools,
                add_generation_prompt=cue,
                tokenize=False,
                **self._kwargs | variables,
            )
            text.encode()
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRow("is refused by the model's chat template", error) from None
        return chat_options(self._tokenizer).vision.expanded(text, images) if images else text

    def probe(self, *messages: Message, cue: bool = False, **variables: Any) -> str:
        """Empty if the template refuses the messages."""
        try:
            return self.render(self.repaired(list(messages)), cue=cue, **{"tools": self._probe_tools} | variables)
        except BadRow:
            return ""

    def _repair_if_needed(
        self, repair: Repair, sample: list[Message], wanted: str = QUESTION, steps: list[Repair] | None = None
    ) -> bool:
        """Takes up a repair if the template shows the wanted part of the sample with it, and not without."""
        cue, steps = sample[-1]["role"] != "assistant", self._repairs if steps is None else steps
        if wanted in self.probe(*sample, cue=cue):
            return False
        # Each new repair works on the chat as it was read, and leaves its result to the earlier ones.
        steps.insert(0, repair)
        if wanted not in self.probe(*sample, cue=cue):
            steps.remove(repair)
        return repair in steps


def tool_use(*ids: str | None) -> list[Message]:
    """A question, a turn that calls a tool once for each id, and the results."""
    calls, results = [], []
    for number, identifier in enumerate(ids):
        function = {"name": TOOL, "arguments": {"x": f"{ARGUMENT}{number}"}}
        calls.append({"type": "function", "function": function} | ({"id": identifier} if identifier else {}))
        link = {"tool_call_id": identifier, "name": TOOL} if identifier else {}
        results.append({"role": "tool", "content": RESULT} | link)
    return [USER, answer("") | {"tool_calls": calls}, *results]


def calls_as_text(message: Message) -> Message:
    calls = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in message["tool_calls"]]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _with_every_reasoning_field(message: Message) -> Message:
    if "reasoning_content" in message:
        return message | dict.fromkeys(("reasoning", "thinking"), message["reasoning_content"])
    return message


def _with_image_parts(message: Message) -> Message:
    """A text that has been rewritten since follows the images."""
    media, texts = message["media"], [part for part in message["media"] if isinstance(part, str)]
    if "\n".join(texts) != message["content"]:
        media = [*(part for part in media if not isinstance(part, str)), message["content"]]
    parts = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in media]
    return {name: value for name, value in message.items() if name != "media"} | {"content": parts}


def _developer_role(messages: list[Message]) -> list[Message]:
    return [m | {"role": "developer"} if "developer" in m else m for m in messages]


def _developer_as_system(messages: list[Message]) -> list[Message]:
    """For a template that lacks the role, vLLM joins the developer's messages and the system's, and puts them first."""
    if not any("developer" in message for message in messages):
        return messages
    content = "\n\n".join(m["content"] for m in messages if m["role"] == "system" and m["content"])
    return [{"role": "system", "content": content}, *(m for m in messages if m["role"] != "system")]


def _content_as_parts(messages: list[Message]) -> list[Message]:
    """The templates of models that also see images may take only lists of parts."""
    return [_in_parts(m, [m["content"]]) if isinstance(m["content"], str) else m for m in messages]


def _parts_as_sent(messages: list[Message]) -> list[Message]:
    """Servers join the parts of a text only for a template that cannot."""
    return [_in_parts(m, m["parts"]) if "parts" in m and "\n".join(m["parts"]) == m["content"] else m for m in messages]


def _in_parts(message: Message, texts: list[str]) -> Message:
    return message | {"content": [{"type": "text", "text": text} for text in texts]}


def _empty_reasoning(messages: list[Message]) -> list[Message]:
    return [{"reasoning_content": ""} | m if m["role"] == "assistant" else m for m in messages]


def _system_in_first_question(messages: list[Message]) -> list[Message]:
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return messages
    return [messages[1] | {"content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}, *messages[2:]]


def _each_call(messages: list[Message], change: Callable[[dict[str, Any]], dict[str, Any]]) -> list[Message]:
    return [m | {"tool_calls": list(map(change, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    def change(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": text}}

    return _each_call(messages, change)


def _short_call_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(fields: dict[str, Any], name: str) -> dict[str, Any]:
        if name not in fields:
            return fields
        end = fields[name][-9:]
        return fields | {name: end if len(end) == 9 and end.isalnum() else hashlib.sha256(end.encode()).hexdigest()[:9]}

    return [short(message, "tool_call_id") for message in _each_call(messages, lambda call: short(call, "id"))]


def _linked_results(messages: list[Message]) -> list[Message]:
    """Gives every call an id, and every result the id and the name of its call."""
    numbers, linked = itertools.count(1), []
    waiting: list[dict[str, Any]] = []
    for message in _each_call(messages, lambda call: {"id": f"call{next(numbers):05}"} | call):
        if message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        else:
            waiting = list(message.get("tool_calls", ()))
        linked.append(message)
    return linked


def _tools_as_text(messages: list[Message]) -> list[Message]:
    """Calls become JSON in the answer. Results become one turn of the user's, since roles may have to alternate."""
    flat: list[Message] = []
    for before, message in itertools.pairwise([{"role": None}, *messages]):
        if "tool_calls" in message:
            message = calls_as_text(message)
        elif before["role"] == "tool" and message["role"] in ("tool", "user"):
            message = {"role": "user", "content": f"{flat[-1]['content']}\n\n{message['content']}"} | _media(
                flat.pop(), message
            )
        elif message["role"] == "tool":
            message = {"role": "user", "content": message["content"]} | _media(message)
        flat.append(message)
    return flat


def _media(*messages: Message) -> Message:
    media = [part for message in messages for part in message.get("media", ())]
    return {"media": media} if media else {}


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Parallel calls become a turn for each, followed by its result."""
    rest, split = messages[::-1], []
    while rest:
        message = rest.pop()
        if len(message.get("tool_calls", ())) < 2:
            split.append(message)
            continue
        results = []
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        later = answer("") | {name: message[name] for name in message.keys() & {"weight"}}
        for number, call in enumerate(message["tool_calls"]):
            split.append((later if number else message) | {"tool_calls": [call]})
            own = [result for result in results if result.get("tool_call_id") == call.get("id")] or results
            if own:
                split.append(results.pop(results.index(own[0])))
        split += results
    return split
