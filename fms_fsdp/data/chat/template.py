"""Chats as a server gives them to the model.

The text before a trained turn is the prompt for that turn, and the trained text is what the model then writes. Turns
share a document for as long as each prompt continues the text before it.
"""

import functools
import json
import logging
import re
import sys
from typing import Any

from fms_fsdp.data.chat.renderer import ANSWER, QUESTION, USER, Renderer
from fms_fsdp.data.chat.turns import TurnFormat
from fms_fsdp.data.chat_options import chat_options
from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.rows.examples import Chat, Message, Rendering, answer, is_trained
from fms_fsdp.errors import UserError

_warn_once = functools.cache(logging.getLogger(__name__).warning)
# The arguments of transformers' `apply_chat_template`, which would not reach the template as variables.
RESERVED = frozenset(
    """messages conversation tools chat_template add_generation_prompt continue_final_message tokenize padding
    truncation max_length return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs""".split()  # noqa: SIM905
)

# Of all the documents of one chat. Where each turn needs its own, they grow with the square of the turns.
MOST_CHARACTERS = 64_000_000
# Each turn is rendered with its history, so a long chat is first tried in stretches of this many turns.
STRETCH = 8
# One field of a request sets all of these, and a template needs only one.
_SWITCHES = {"enable_thinking", "thinking", "reasoning_effort", "low_effort"}


class Template:
    def __init__(self, tokenizer: Any):
        self._tokenizer, self._kwargs = tokenizer, chat_options(tokenizer).kwargs
        self._cached_format = functools.lru_cache(256)(self._learn_format)

    @functools.cached_property
    def default(self) -> TurnFormat:
        """For chats without tools or variables of their own."""
        return self._format(Chat([]))

    @property
    def reasons(self) -> bool:
        return self.default.reasons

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
        renderer = self._format(chat).renderer
        text = renderer.render(self._messages(chat), chat.tools, cue=True)
        tokens = self._tokenizer.encode(text, add_special_tokens=self._adds_special_tokens(chat), verbose=False)
        return chat_options(self._tokenizer).vision.keyed(tokens, chat.images).tolist() if chat.images else tokens

    def around_question(self, system: str | None = None, tools: list[Any] | None = None) -> tuple[str, str]:
        """The prompt for a chat of one question: its text before the question, and after."""
        renderer = self._format(Chat([], tools)).renderer
        messages = [{"role": "system", "content": system}, USER] if system else [USER]
        before, *after = renderer.render(renderer.repaired(messages), tools, cue=True).split(QUESTION)
        if len(after) != 1:
            raise BadRow("is not shown once by the model's chat template")
        return before, after[0]

    def around_follow_up(self) -> tuple[str, str] | None:
        """The text between an answer and the next question, and after that. None if the template rewrites answers."""
        start = QUESTION.join(self.around_question()) + ANSWER
        text = self.default.renderer.probe(USER, answer(ANSWER), USER, cue=True)
        before, found, after = text.removeprefix(start).partition(QUESTION)
        follows = found and text.startswith(start) and not (self.reasons or self.default.renderer.plain)
        return (before, after) if follows else None

    def renderings(self, chat: Chat, context_length: int = sys.maxsize) -> list[Rendering]:
        """One for the whole chat, or several where the template renders a turn differently once it is history.

        They may end with the first turn that is found to lie past the context.
        """
        messages = self._messages(chat)
        whole = self._in_stretches(chat, messages)
        return [whole] if whole else self._turn_by_turn(chat, messages, context_length)

    def _turn_by_turn(self, chat: Chat, messages: list[Message], context_length: int = sys.maxsize) -> list[Rendering]:
        turns, renderings = self._format(chat), list[Rendering]()
        # Tokens are counted only each time the characters have doubled.
        size, count_at = 0, 4 * context_length
        for turn in _trained_turns(messages):
            history = messages[:turn]
            prompt = turns.renderer.render(history, chat.tools, cue=True)
            written, surplus = turns.written(history, messages[turn], chat.tools, prompt)
            spans = [(len(prompt), len(prompt) + len(written))]
            if renderings and prompt.startswith(renderings[-1].text[: renderings[-1].spans[-1][1]]):
                spans = renderings.pop().spans + spans
            elif (size := size + len(prompt)) > MOST_CHARACTERS:
                raise BadRow(f"takes more than {MOST_CHARACTERS:,} characters, with the history of each turn")
            renderings.append(Rendering(prompt + written + surplus, spans, self._adds_special_tokens(chat)))
            if len(prompt) > count_at:
                if len(self._tokenizer.encode(prompt, add_special_tokens=False, verbose=False)) > context_length:
                    break
                count_at = 2 * len(prompt)
        return renderings

    def _in_stretches(self, chat: Chat, messages: list[Message]) -> Rendering | None:
        """A long chat in time that is linear in its turns: each stretch is rendered as if it followed the first
        question. None unless they join up to the very prompt of the last turn."""
        trained = _trained_turns(messages)
        if len(trained) <= 2 * STRETCH:
            return None
        opening = messages[: Chat(messages).opening]
        text, spans = "", list[tuple[int, int]]()
        for first in range(0, len(trained) - 1, STRETCH):
            # With the first turn of the next stretch, which shows what leads up to that.
            turns = trained[first : first + STRETCH + 1]
            stretch = opening + messages[turns[0] if first else len(opening) : turns[-1] + 1]
            try:
                own, *others = self._turn_by_turn(chat, stretch)
            except BadRow:
                return None
            if others:
                return None
            begin = own.spans[0][0] if first else 0
            end = None if turns[-1] == trained[-1] else own.spans.pop()[0]
            spans += [(start - begin + len(text), stop - begin + len(text)) for start, stop in own.spans]
            text += own.text[begin:end]
        last_prompt = self._format(chat).renderer.render(messages[: trained[-1]], chat.tools, cue=True)
        return Rendering(text, spans, own.add_special_tokens) if text[: spans[-1][0]] == last_prompt else None

    def _adds_special_tokens(self, chat: Chat) -> bool:
        return self._format(chat).renderer.plain if chat.add_special_tokens is None else chat.add_special_tokens

    def _messages(self, chat: Chat) -> list[Message]:
        if chat.bare and self.default.is_rendered(chat.messages[chat.opening - 1]["content"]):
            raise BadRow("has been through the chat template already, and would go through it twice")
        return self._format(chat).renderer.repaired(chat.messages)

    def read_reply(self, chat: Chat, reply: list[int]) -> Message:
        """The message that stands for the model's own answer in the history of later turns."""
        ended = reply and reply[-1] in {self._tokenizer.eos_token_id, *chat_options(self._tokenizer).end_tokens}
        text = self._tokenizer.decode(reply[:-1] if ended else reply, clean_up_tokenization_spaces=False)
        return self._format(chat).read(text, bool(ended)) | ({} if ended else {"cut_short": True})

    def misfits(self, chat: Chat) -> list[str]:
        """What the template has no place for in this chat, and what becomes of it."""
        turns = self._format(chat)
        renderer = turns.renderer
        roles = [message["role"] for message in chat.messages]
        callers = [message for message in chat.messages if "tool_calls" in message]
        parallel = any(len(message["tool_calls"]) > 1 for message in callers)
        says_more = any(message["content"] for message in callers)
        reasons = any("reasoning_content" in message for message in chat.messages)
        off = reasons and turns.closes_reasoning(turns.cue)
        found = {
            "a system prompt, which joins the first question": "system" in roles and renderer.joins_system,
            "a system prompt, which is left out": roles[0] == "system" and not renderer.shows_system,
            "a later system message, which is left out": "system" in roles[1:] and not renderer.shows_later_system,
            "definitions of tools, which are left out": chat.tools and not renderer.shows_tools,
            "calls of tools, which are trained as JSON": callers and (renderer.flat_tools or not renderer.shows_calls),
            "results of tools, which become turns of the user": "tool" in roles and renderer.flat_tools,
            "results of tools, which are left out": "tool" in roles and not renderer.shows_results,
            "parallel calls, which become a turn each": parallel and renderer.splits_calls,
            "text beside a call, which is left out": says_more and not turns.shows_text_with_calls,
            "reasoning while thinking is switched off, which is left out": off,
            "reasoning, which is trained in <think> tags": reasons and not (off or turns.knows_reasoning),
        }
        idle = [name for name in chat.kwargs if not self._reads(name)]
        switched = _SWITCHES.intersection(chat.kwargs).difference(idle)
        found |= {f"the variable {name}, which has no effect": not (switched and name in _SWITCHES) for name in idle}
        return [misfit for misfit, holds in found.items() if holds]

    def _reads(self, variable: str) -> bool:
        return bool(re.search(rf"\b{re.escape(variable)}\b", str(self._tokenizer.chat_template)))

    def _format(self, chat: Chat) -> TurnFormat:
        if reserved := RESERVED.intersection(chat.kwargs):
            raise BadRow("has chat_template_kwargs that are no variables of a template", ", ".join(reserved))
        kwargs = json.dumps(self._kwargs | chat.kwargs, default=str) if chat.kwargs else None
        # A log may have lost the definitions of the tools that it calls.
        calls = isinstance(self._tokenizer.chat_template, dict) and any("tool_calls" in m for m in chat.messages)
        return self._cached_format(kwargs, bool(chat.tools) or calls, chat.raw)

    def _learn_format(self, kwargs: str | None, has_tools: bool, raw: bool) -> TurnFormat:
        renderer = Renderer(self._tokenizer, json.loads(kwargs) if kwargs else self._kwargs, has_tools, raw)
        return TurnFormat(renderer, self._tokenizer)


def _trained_turns(messages: list[Message]) -> list[int]:
    return [turn for turn in range(Chat(messages).opening, len(messages)) if is_trained(messages[turn])]
