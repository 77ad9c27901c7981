"""Chats as a server gives them to the model.

The text before a trained turn is the prompt for that turn, and the trained text is what the model then writes. Turns
share a document for as long as each prompt continues the text before it.
"""

import functools
import json
import logging
import re
from dataclasses import dataclass
from typing import Any

from fms_fsdp.data.chat_options import chat_options
from fms_fsdp.data.examples import BadRow, Chat, Message, answer, is_trained
from fms_fsdp.data.renderer import ANSWER, QUESTION, USER, Renderer
from fms_fsdp.data.turns import TurnFormat
from fms_fsdp.errors import UserError

_warn_once = functools.cache(logging.getLogger(__name__).warning)
# The arguments of transformers' `apply_chat_template`, which would not reach the template as variables.
RESERVED = frozenset(
    """messages conversation tools chat_template add_generation_prompt continue_final_message tokenize padding
    truncation max_length return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs""".split()  # noqa: SIM905
)

# Of all the documents of one chat. Where each turn needs its own, they grow with the square of the turns.
MOST_CHARACTERS = 64_000_000


@dataclass(frozen=True, slots=True)
class Rendering:
    """Text, and the ranges of its characters that are trained on."""

    text: str
    spans: list[tuple[int, int]]
    add_special_tokens: bool


class Template:
    def __init__(self, tokenizer: Any):
        self._tokenizer, self._kwargs = tokenizer, chat_options(tokenizer).kwargs
        self._cached_format = functools.lru_cache(256)(self._learn_format)

    @property
    def reasons(self) -> bool:
        """Whether the model may reason before it answers."""
        return self._format(Chat([]))[1].reasons

    def check(self) -> None:
        """Refuses a template or variables of the user's that cannot render a question."""
        if reserved := RESERVED.intersection(self._kwargs):
            raise UserError(f"--chat_template_kwargs cannot set {', '.join(sorted(reserved))}. Leave that out.")
        if not self._tokenizer.chat_template:
            raise UserError("--chat_template_kwargs needs a template, and the model has none. Give --chat_template.")
        try:
            self.around_question()
        except BadRow as fault:
            raise UserError(f"A plain question {fault}. Check --chat_template and --chat_template_kwargs.") from None
        for name in self._kwargs:
            if not self._reads(name):
                _warn_once(f"The chat template has no variable {name}, so --chat_template_kwargs sets it in vain.")

    def prompt(self, chat: Chat) -> list[int]:
        """The tokens after which the model writes the next answer."""
        renderer, _ = self._format(chat)
        text = renderer.render(renderer.repaired(chat.messages), chat.tools, cue=True)
        return self._tokenizer.encode(text, add_special_tokens=renderer.plain, verbose=False)

    def around_question(self, system: str | None = None, tools: list[Any] | None = None) -> tuple[str, str]:
        """The prompt for a chat of one question: its text before the question, and after."""
        renderer, _ = self._format(Chat([], tools))
        messages = [{"role": "system", "content": system}, USER] if system else [USER]
        before, *after = renderer.render(renderer.repaired(messages), tools, cue=True).split(QUESTION)
        if len(after) != 1:
            raise BadRow("is not shown once by the model's chat template")
        return before, after[0]

    def around_follow_up(self) -> tuple[str, str] | None:
        """The text between an answer and the next question, and after that. None if the template rewrites answers."""
        renderer, turns = self._format(Chat([]))
        start, text = (
            QUESTION.join(self.around_question()) + ANSWER,
            renderer.probe(USER, answer(ANSWER), USER, cue=True),
        )
        before, found, after = text.removeprefix(start).partition(QUESTION)
        return (before, after) if found and text.startswith(start) and not (turns.reasons or renderer.plain) else None

    def renderings(self, chat: Chat) -> list[Rendering]:
        """One for the whole chat, or several where the template renders a turn differently once it is history."""
        renderer, turns = self._format(chat)
        messages = renderer.repaired(chat.messages)
        renderings: list[Rendering] = []
        size = 0
        for turn in range(Chat(messages).opening, len(messages)):
            history, message = messages[:turn], messages[turn]
            if is_trained(message):
                prompt = renderer.render(history, chat.tools, cue=True)
                written, surplus = turns.written(history, message, chat.tools, prompt)
                spans = [(len(prompt), len(prompt) + len(written))]
                if renderings and prompt.startswith(renderings[-1].text[: renderings[-1].spans[-1][1]]):
                    spans = renderings.pop().spans + spans
                elif (size := size + len(prompt)) > MOST_CHARACTERS:
                    raise BadRow(f"takes more than {MOST_CHARACTERS:,} characters, with the history of each turn")
                renderings.append(Rendering(prompt + written + surplus, spans, renderer.plain))
        return renderings

    def read_reply(self, chat: Chat, reply: list[int]) -> Message:
        """The message that stands for the model's own answer in the history of later turns."""
        ended = reply and reply[-1] in {self._tokenizer.eos_token_id, *chat_options(self._tokenizer).end_tokens}
        text = self._tokenizer.decode(reply[:-1] if ended else reply, clean_up_tokenization_spaces=False)
        return self._format(chat)[1].read(text, bool(ended)) | ({} if ended else {"cut_short": True})

    def misfits(self, chat: Chat) -> list[str]:
        """What the template has no place for in this chat, and what becomes of it."""
        renderer, turns = self._format(chat)
        messages = chat.messages
        roles = [message["role"] for message in messages]
        callers = [message for message in messages if "tool_calls" in message]
        found = {}
        if "system" in roles:
            found["a system prompt, which joins the first question"] = renderer.joins_system
            found["a system prompt, which is left out"] = roles[0] == "system" and not renderer.shows_system
            found["a later system message, which is left out"] = (
                "system" in roles[1:] and not renderer.shows_later_system
            )
        if chat.tools or callers or "tool" in roles:
            flat = renderer.flattens_tools
            found["definitions of tools, which are left out"] = bool(chat.tools) and not renderer.shows_tools
            found["calls of tools, which are trained as JSON"] = bool(callers) and (flat or not renderer.shows_calls)
            found["results of tools, which become turns of the user"] = "tool" in roles and flat
            found["results of tools, which are left out"] = "tool" in roles and not renderer.shows_results
            found["parallel calls, which become a turn each"] = renderer.splits_calls and any(
                len(message["tool_calls"]) > 1 for message in callers
            )
            found["text beside a call, which is left out"] = not turns.shows_text_with_calls and any(
                message["content"] for message in callers
            )
        if any("reasoning_content" in message for message in messages):
            off = turns.closes_reasoning(turns.cue)
            found["reasoning while thinking is switched off, which is left out"] = off
            found["reasoning, which is trained in <think> tags"] = not (off or turns.knows_reasoning)
        found |= {f"the variable {name}, which has no effect": not self._reads(name) for name in chat.kwargs}
        return [misfit for misfit, holds in found.items() if holds]

    def _reads(self, variable: str) -> bool:
        return bool(re.search(rf"\b{re.escape(variable)}\b", str(self._tokenizer.chat_template)))

    def _format(self, chat: Chat) -> tuple[Renderer, TurnFormat]:
        if reserved := RESERVED.intersection(chat.kwargs):
            raise BadRow("has chat_template_kwargs that are no variables of a template", ", ".join(reserved))
        kwargs = json.dumps(self._kwargs | chat.kwargs, default=str) if chat.kwargs else None
        # A log may have lost the definitions of the tools that it calls.
        calls = isinstance(self._tokenizer.chat_template, dict) and any("tool_calls" in m for m in chat.messages)
        return self._cached_format(kwargs, bool(chat.tools) or calls, chat.raw)

    def _learn_format(self, kwargs: str | None, has_tools: bool, raw: bool) -> tuple[Renderer, TurnFormat]:
        renderer = Renderer(self._tokenizer, json.loads(kwargs) if kwargs else self._kwargs, has_tools, raw)
        return renderer, TurnFormat(renderer, self._tokenizer)
