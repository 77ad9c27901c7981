"""A tokenizer's chat template, and where the assistant's turns lie in what it renders.

Nothing here knows any model's markup, and nothing searches the user's text for it. A turn starts where the prompt
for it ends, and ends where the chat up to it does.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fms_fsdp.data.examples import BadRow, Chat, Message, answer

_PROBE = "Probe7f3a"
_QUESTION = {"role": "user", "content": "Hello"}


@dataclass(frozen=True, slots=True)
class Rendering:
    """Text, and the ranges of its characters that are trained on."""

    text: str
    spans: list[tuple[int, int]]


class Template:
    """Without a chat template, messages are lines of plain text and an answer ends with the end token."""

    def __init__(self, tokenizer: Any):
        self._tokenizer = tokenizer
        # A template writes its own BOS token, and the tokenizer must not add a second.
        self.adds_special_tokens = not tokenizer.chat_template
        # The templates of models that also see images may take content only as a list of parts.
        self._needs_parts = False
        if _PROBE not in self._probe(_QUESTION, answer(_PROBE)):
            self._needs_parts = _PROBE in self._probe(_as_parts(_QUESTION), _as_parts(answer(_PROBE)))
        call: Message = {"id": "call00001", "type": "function", "function": {"name": _PROBE, "arguments": {}}}
        self._shows_system = _PROBE in self._probe({"role": "system", "content": _PROBE}, _QUESTION)
        self._shows_calls = _PROBE in self._probe(_QUESTION, answer("") | {"tool_calls": [call]})
        result = {"role": "tool", "content": "Result" + _PROBE, "tool_call_id": call["id"]}
        self._shows_results = result["content"] in self._probe(_QUESTION, answer("") | {"tool_calls": [call]}, result)
        self._shows_reasoning = _PROBE in self._probe(_QUESTION, answer("Hi") | _reasoning(_PROBE))
        self._cue = self._probe(_QUESTION | {"content": _PROBE}, cue=True).partition(_PROBE)[2]
        # What closes an answer is the model's own up to the first special token; the rest is the template's.
        self._closing = self._probe(_QUESTION, answer(_PROBE)).partition(_PROBE)[2]
        marks = [(self._closing.find(mark), -len(mark)) for mark in tokenizer.get_added_vocab() if mark.strip()]
        start, negative_length = min((mark for mark in marks if mark[0] >= 0), default=(len(self._closing), 0))
        self._after_end = self._closing[start - negative_length :]

    def prompt(self, chat: Chat) -> list[int]:
        """The tokens after which the model writes the next answer."""
        text = self._render(self._adapt(chat.messages), chat.tools, cue=True)
        return self._tokenizer.encode(text, add_special_tokens=self.adds_special_tokens, verbose=False)

    def renderings(self, chat: Chat) -> list[Rendering]:
        """One for the whole chat, or several where the template rewrites earlier turns, as to drop their reasoning.

        Each turn is then trained once, after the history that the model sees when it writes that turn.
        """
        messages = self._adapt(chat.messages)
        renderings: list[Rendering] = []
        for turn in range(Chat(messages).opening, len(messages)):
            if messages[turn]["role"] == "assistant":
                text, start = self._turn(messages[:turn], messages[turn], chat.tools)
                spans = [(start, len(text.removesuffix(self._after_end)))]
                if renderings and text.startswith(renderings[-1].text[: renderings[-1].spans[-1][1]]):
                    spans = renderings.pop().spans + spans
                renderings.append(Rendering(text, spans))
        return renderings

    def _turn(self, history: list[Message], message: Message, tools: list[Any] | None) -> tuple[str, int]:
        """The chat up to and including a message, and where the model's part of it starts."""
        text, written = self._render([*history, message], tools), message["content"] + self._closing
        # Rendering costs nearly as much as tokenizing, and most turns plainly follow the usual cue.
        if self._cue and text.endswith(self._cue + written):
            return text, len(text) - len(written)
        prompt = self._render(history, tools, cue=True)
        start = len(prompt)
        if not text.startswith(prompt):
            # The template lays out a finished turn in another way. Two finished turns differ where the answer starts.
            start = shared_length(text, self._render([*history, answer("\N{OBJECT REPLACEMENT CHARACTER}")], tools))
        content = message["content"].strip()
        if _lost_its_beginning(content, text.removesuffix(self._closing), start):
            # Some templates remove the reasoning from every finished turn, and open it in the prompt.
            opened = prompt[start:].strip()
            return prompt + content.removeprefix(opened).lstrip() + self._closing, len(prompt)
        return text, start

    def _adapt(self, messages: list[Message]) -> list[Message]:
        """Moves into the content whatever the template would drop or refuse."""
        adapted = [self._adapt_message(message) for message in messages]
        if not self._shows_system and [message["role"] for message in adapted[:2]] == ["system", "user"]:
            adapted[:2] = [adapted[1] | {"content": f"{adapted[0]['content']}\n\n{adapted[1]['content']}"}]
        return adapted

    def _adapt_message(self, original: Message) -> Message:
        message = dict(original)
        if "tool_calls" in message and not self._shows_calls:
            calls = [
                json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.pop("tool_calls")
            ]
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if message["role"] == "tool" and not self._shows_results:
            message["role"] = "user"
        if reasoning := message.pop("reasoning_content", None):
            inline = {"content": f"<think>\n{reasoning}\n</think>\n\n{message['content']}"}
            message |= _reasoning(reasoning) if self._shows_reasoning else inline
        return message

    def _render(self, messages: list[Message], tools: list[Any] | None = None, cue: bool = False) -> str:
        if self.adds_special_tokens:
            end = self._tokenizer.eos_token or ""
            return "\n".join(message["content"] + end * (message["role"] == "assistant") for message in messages)
        if self._needs_parts:
            messages = [_as_parts(message) for message in messages]
        try:
            text = self._tokenizer.apply_chat_template(messages, tools, add_generation_prompt=cue, tokenize=False)
            text.encode()
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRow("is refused by the model's chat template", error) from None
        return text

    def _probe(self, *messages: Message, cue: bool = False) -> str:
        try:
            return self._render(list(messages), cue=cue)
        except BadRow:
            return ""


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of the prefix that both have."""
    return next((n for n, pair in enumerate(zip(one, other)) if pair[0] != pair[1]), min(len(one), len(other)))


def _lost_its_beginning(content: str, text: str, start: int) -> bool:
    if text.endswith(content):
        return False
    said, whole, shown = ("".join(part.split()) for part in (content, text, text[start:]))
    return said.endswith(shown) and not whole.endswith(said)


def _as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _reasoning(text: str) -> dict[str, str]:
    return dict.fromkeys(("reasoning_content", "reasoning", "thinking"), text)
