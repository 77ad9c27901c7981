"""What the model writes in a turn: from the end of its prompt up to and including the token at which it stops.

Nothing here knows any model's markup. It is learnt by rendering sample chats, and the text of a message is never
searched for where a turn starts or ends.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fms_fsdp.data.chat.renderer import (
    ANSWER,
    ARGUMENT,
    QUESTION,
    REASONING,
    RESULT,
    SYSTEM,
    USER,
    Renderer,
    calls_as_text,
    tool_use,
)
from fms_fsdp.data.chat_options import chat_options
from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.rows.examples import Message, Rendering, answer

_PIECE = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\s+|[^\s<\[]+|.")
_CLOSING_TAG = re.compile(r"</([^<>\s'\"]+)>|\[/([^\[\]\s'\"]+)\]")
_EMPTY_PAIR = re.compile(r"(<([^<>/]+)>)\s*(</\2>)\s*$")
_TEXTS = ("content", "reasoning_content", "tool_calls")
_AWKWARD_TEXT = "a\r\n\n\n  b\t\"'\\{&>é"


@dataclass(frozen=True)
class Ending:
    """How the last turn of a rendered chat differs from what the model writes."""

    stop: str  # the token at which the model stops
    missing: str = ""  # up to and including that token, where the template writes it only before the next turn
    surplus: str = ""  # what the template writes after that token
    passed: int = 0  # end tokens that the template writes before the turn has said anything
    trailer: str = ""  # an instruction that the template puts after every chat, where nothing has ended the turn


class TurnFormat:
    def __init__(self, renderer: Renderer, tokenizer: Any):
        self.renderer, self._bos = renderer, tokenizer.bos_token or ""
        ids = chat_options(tokenizer).end_tokens
        ends = {tokenizer.eos_token, *(tokenizer.convert_ids_to_tokens(end) for end in ids if end < len(tokenizer))}
        self._end_token = _any_of(ends)
        self._special_token = _any_of(tokenizer.get_added_vocab())

        self.cue = renderer.probe(USER, cue=True).rpartition(QUESTION)[2]
        self._ending = self._find_ending([USER, answer(ANSWER)], ANSWER, USER | {"content": RESULT})
        question, call, result = tool_use("call00001")
        self._call_ending = self._find_ending([question, call], ARGUMENT, result)
        self._before, _, self._after = self._sample(answer(ANSWER)).partition(ANSWER)
        sample = self._sample(call | {"content": ANSWER})
        self.shows_text_with_calls = not renderer.shows_calls or (ANSWER in sample and ARGUMENT in sample)
        self._trims = self._sample(answer(f" {ANSWER} ")) == self._sample(answer(ANSWER))

        # The text around the reasoning, as the model writes it after the cue.
        reasoned = self._sample(answer(ANSWER) | {"reasoning_content": REASONING})
        self._has_reasoning_field = REASONING in reasoned
        before, _, rest = reasoned.partition(REASONING)
        markup = (before, rest.partition(ANSWER)[0]) if self._has_reasoning_field else self._other_markup()
        self.knows_reasoning = markup is not None
        self._opening, self._closing = markup or ("<think>\n", "\n</think>\n\n")
        self._open_mark = _marks(self.cue + self._opening)[-1]
        self._close_mark = _marks(self._closing)[0]
        self._reasoned = re.compile(rf"(.*?){_loosely(self._closing)}\s*", re.DOTALL)

        # Whether an ordinary answer is always the same text around its content, so that it need not be rendered.
        verbatim = _AWKWARD_TEXT in renderer.probe(USER, answer(_AWKWARD_TEXT))
        self._predictable = verbatim and renderer.probe(USER, answer(ANSWER)).startswith(renderer.probe(USER, cue=True))
        spaced = f" {ANSWER} ", f"\n{ANSWER}\n"
        self._keeps_space = all(self._sample(answer(text)) == self._before + text + self._after for text in spaced)

    @property
    def reasons(self) -> bool:
        """Whether the model may reason before it answers."""
        return self.knows_reasoning and not self.closes_reasoning(self.cue)

    def closes_reasoning(self, prompt: str) -> bool:
        """Whether the prompt switches thinking off, by holding the end of the reasoning itself."""
        return prompt.rstrip().endswith(self._close_mark) and not self._opening.strip().startswith(self._close_mark)

    def written(self, history: list[Message], message: Message, tools: Any, prompt: str) -> tuple[str, str]:
        """What the model writes after the prompt, and what the template would add to end the chat there."""
        if "tool_calls" in message and not self.renderer.shows_calls:
            message = calls_as_text(message)
        elif "tool_calls" in message and not self.shows_text_with_calls:
            message = message | {"content": ""}
        if self._is_ordinary(history[-1], message, prompt):
            written = self._before + message["content"] + self._after
            ending = self._ending
        else:
            ending = self._call_ending if "tool_calls" in message else self._ending
            written = self._rendered(history, message, tools, prompt, ending)
        if message.get("cut_short"):
            said = (message["content"] or message.get("reasoning_content", "")).strip()
            if "tool_calls" not in message and said in written:
                return written[: written.rindex(said) + len(said)], ""
            return written.removesuffix(ending.stop), ""
        return written, ending.surplus

    def read(self, reply: str, ended: bool) -> Message:
        """The message that a server makes of what the model wrote, given without its end token."""
        reasoning, closing = "", self._after.removesuffix(self._ending.stop)
        if self.reasons and (opened := re.match(rf"\s*{_loosely(self._opening)}\s*", reply)):
            if closed := self._reasoned.match(reply, opened.end()):
                reasoning, reply = closed[1].rstrip(), reply[closed.end() :]
            elif not ended:
                reasoning, reply = reply[opened.end() :], ""
        message = answer(reply.removeprefix(self._before).removesuffix(closing))
        return message | ({"reasoning_content": reasoning} if reasoning else {})

    def is_rendered(self, text: str) -> bool:
        """Whether a text has been through the template: it starts as a chat does, and holds the header of an answer."""
        starts, header = self._signs
        return bool(header.strip()) and self._unopened(text).startswith(starts) and header.rstrip() in text

    def answers_in(self, text: str) -> Rendering:
        """A rendered chat with its answers marked, and with the BOS token that the template would give it."""
        bos = self._bos if self.renderer.probe(USER, cue=True).startswith(self._bos) else ""
        text, header = bos + self._unopened(text), self._signs[1]
        # An answer ends at an end token, or with the text if no other turn follows.
        stop = f"{self._end_token.pattern}|{_any_of([self._ending.stop]).pattern}"
        turn = re.compile(rf"(?:{re.escape(self.cue)}|{re.escape(header)})(.*?(?:{stop})|.+)", re.DOTALL)
        spans = [found.span(1) for found in turn.finditer(text) if found[1].strip()]
        if not spans or any(header in text[start:end] for start, end in spans):
            raise BadRow("has been through the chat template, and its answers cannot be found: give its messages")
        return Rendering(text[: spans[-1][1]], spans)

    @functools.cached_property
    def _signs(self) -> tuple[tuple[str, ...], str]:
        """The first marks that a chat can have, and the text between a question and its answer in any turn."""
        probe = self.renderer.probe
        chats = probe(USER, cue=True), probe({"role": "system", "content": SYSTEM}, USER, cue=True)
        openings = (self._unopened(re.split(f"{SYSTEM}|{QUESTION}", chat)[0]) for chat in chats)
        earlier = probe(USER, answer(ANSWER), USER, cue=True).partition(QUESTION)[2]
        starts = tuple(_marks(opening)[0] for opening in openings if opening and not self.renderer.plain)
        return starts, self.cue[: _shared_length(self.cue, earlier)]

    def _unopened(self, text: str) -> str:
        return text.lstrip().removeprefix(self._bos).lstrip()

    def _is_ordinary(self, last: Message, message: Message, prompt: str) -> bool:
        content = message["content"]
        return bool(
            self._predictable
            and last["role"] == "user"
            and len(message) == 2
            and prompt.endswith(self.cue)
            and (content if self._keeps_space else content == content.strip() != "")
            and self._close_mark not in content
        )

    def _rendered(self, history: list[Message], message: Message, tools: Any, prompt: str, ending: Ending) -> str:
        message, inline = self._with_reasoning_apart(message, prompt)
        reasoning, content = message.get("reasoning_content", ""), message["content"]
        text = self.renderer.render([*history, message], tools)
        if text.startswith(prompt) and not inline and reasoning.strip() in text[len(prompt) :]:
            return self._ended(text[len(prompt) :], ending, message)

        # The template lays out the history or the start of a turn in another way once the turn is finished, or it drops
        # the reasoning. So the turn is found after a mark in the history, and with marks in place of its own texts.
        history = [*history[:-1], history[-1] | {"content": QUESTION}]
        cue = self.renderer.render(history, tools, cue=True).rpartition(QUESTION)[2]
        marked = {name: value for name, value in message.items() if name != "reasoning_content"}
        marked["content"] = content and ANSWER

        def after_cue(turn: Message) -> str:
            text = self.renderer.render([*history, *self.renderer.repaired([turn])], tools)
            return self._ended(_beyond(cue, text.rpartition(QUESTION)[2]), ending, turn)

        written = after_cue(marked)
        opened = cue.rstrip().endswith(self._open_mark) and self._open_mark != self._close_mark
        if inline:
            written = (inline.lstrip().removeprefix(self._open_mark).lstrip() if opened else inline) + written
        elif not (self.closes_reasoning(cue) or self.closes_reasoning(self.cue)):
            reasoned = after_cue(marked | {"reasoning_content": REASONING}) if self._has_reasoning_field else ""
            if REASONING not in reasoned:
                reasoned = self._with_reasoning(written, opened)
            # Once the prompt has opened the reasoning, the model must close it even if it has nothing to say there.
            if reasoning or (self.knows_reasoning and reasoned.lstrip().startswith(REASONING)):
                written = reasoned
        texts = {REASONING: reasoning.strip(), ANSWER: content.strip() if self._trims else content}
        return re.sub(f"{REASONING}|{ANSWER}", lambda mark: texts[mark[0]], written)

    def _with_reasoning(self, written: str, opened: bool) -> str:
        """A turn with the mark for reasoning, which the template did not put in."""
        opening = "" if opened else self._opening or self._open_mark + self.cue.rpartition(self._open_mark)[2]
        rest = written.removeprefix(self._before)
        # To a template that knows of no reasoning, it is the start of the content.
        header = "" if self.knows_reasoning else written.removesuffix(rest)
        return header + opening + REASONING + self._closing + rest

    def _with_reasoning_apart(self, message: Message, prompt: str) -> tuple[Message, str]:
        """A server without a reasoning parser logs the reasoning in the content. It moves to its own field if the
        template has one, and is otherwise returned as it was written."""
        content = message["content"]
        if not self.knows_reasoning or "reasoning_content" in message or not (found := self._reasoned.match(content)):
            return message, ""
        if not self._has_reasoning_field:
            return message | {"content": content[found.end() :]}, "" if self.closes_reasoning(prompt) else found[0]
        if not (content.lstrip().startswith(self._open_mark) or prompt.rstrip().endswith(self._open_mark)):
            return message, ""
        reasoning = found[1].strip().removeprefix(self._open_mark).strip()
        return message | {"content": content[found.end() :], "reasoning_content": reasoning}, ""

    def _ended(self, written: str, ending: Ending, message: Message) -> str:
        """The model stops at its first end token, not counting any that the message's own text spells out."""
        spelled = ending.passed + len(self._end_token.findall(str([message.get(name) for name in _TEXTS])))
        written = written.removesuffix(ending.trailer)
        stops = list(self._end_token.finditer(written))
        if len(stops) > spelled:
            return written[: stops[spelled].end()]
        return written.removesuffix(ending.surplus) + ending.missing

    def _sample(self, message: Message) -> str:
        """What the model writes for a message after one question."""
        finished = self.renderer.probe(USER, message).rpartition(QUESTION)[2]
        return self._ended(
            _beyond(self.cue, finished), self._call_ending if "tool_calls" in message else self._ending, message
        )

    def _find_ending(self, chat: list[Message], mark: str, following: Message) -> Ending:
        before, _, last = self.renderer.probe(*chat).rpartition(QUESTION)[2].partition(mark)
        earlier = self.renderer.probe(*chat, following, cue=True).partition(mark)[2].partition(RESULT)[0]
        if stop := self._end_token.search(last):
            trailer = _shared_end(last, self.renderer.probe(USER))
            to_stop = last[len(last) - len(trailer) : stop.end()].strip()
            if to_stop != stop[0] and to_stop not in earlier:
                return Ending(stop[0], missing=stop[0], trailer=trailer)
            passed = len(self._end_token.findall(_beyond(self.cue, before))) if before.startswith(self.cue) else 0
            return Ending(stop[0], surplus=last[stop.end() :], passed=passed)
        # Some turns are ended by the next speaker's token, and some templates leave the last turn open.
        common = _shared_length(last, earlier)
        stop = self._end_token.search(earlier)
        if not stop:
            # The model's files do not say where it stops, so a special token near the end of the turn must do.
            closing = list(self._special_token.finditer(last[:common]))
            if closing and not (following["role"] == "tool" and self._ending.missing):
                return Ending(closing[-1][0], surplus=last[closing[-1].end() :])
            stop = self._special_token.search(earlier, common)
        return Ending(stop[0], missing=earlier[common : stop.end()]) if stop else Ending("")

    def _other_markup(self) -> tuple[str, str] | None:
        """The text around reasoning, for a template that does not show it as a field of a plain answer."""
        if empty := _EMPTY_PAIR.search(self._before):  # it is there, with nothing in it
            middle = (empty.end(1) + empty.start(3)) // 2
            return self._before[:middle], self._before[middle:]
        call = tool_use("call00001")[1]
        parts = [{"type": "thinking", "thinking": REASONING}, {"type": "text", "text": ANSWER}]
        in_parts = answer(ANSWER) | {"content": parts}
        for plain, reasoned in (call, call | {"reasoning_content": REASONING}), (answer(ANSWER), in_parts):
            before, found, after = self._sample(reasoned).partition(REASONING)
            closing = after.removesuffix(self._sample(plain))
            if found and closing != after and closing.strip() and "type" not in before:  # which is a part as JSON
                return before, closing
        if not (tags := self._reasoning_tags()):
            return None
        return "" if self.cue.rstrip().endswith(tags[0]) else f"{tags[0]}\n", f"\n{tags[1]}\n\n"

    def _reasoning_tags(self) -> tuple[str, str] | None:
        """A pair that the template leaves empty to switch thinking off, cuts out of history, or opens in its cue."""
        renderer = self.renderer
        if empty := _EMPTY_PAIR.search(renderer.probe(USER, cue=True, enable_thinking=False)):
            return empty[1], empty[3]
        for tag in dict.fromkeys(found[0] for found in _CLOSING_TAG.finditer(renderer.source)):
            opening = tag.replace("/", "", 1)
            later = renderer.probe(USER, answer(f"{opening}{REASONING}{tag}{ANSWER}"), USER, cue=True)
            if ANSWER in later and REASONING not in later:
                return opening, tag
        end, header = _marks(self.cue)[-1], renderer.probe(USER, answer(ANSWER)).rpartition(QUESTION)[2]
        closing = f"{end[0]}/{end[1:]}"
        opens = _CLOSING_TAG.fullmatch(closing) and not {"/", "|"} & set(end) and end not in header.partition(ANSWER)[0]
        return (end, closing) if opens else None


def _beyond(cue: str, finished: str) -> str:
    """The rest of a finished turn, after the part of it that the cue has already given."""
    if finished.startswith(cue):
        return finished[len(cue) :]
    start = re.split(f"{REASONING}|{ANSWER}|{ARGUMENT}", finished)[0]
    given, pieces = _PIECE.findall(cue), _PIECE.findall(start)
    common = _shared_length(given, pieces)
    place = len("".join(pieces[:common]))
    for skipped in range(common, len(given)):
        end = "".join(given[skipped:]).strip()
        if end and (found := start.find(end, place)) >= 0:
            return finished[found + len(end) :].removeprefix(cue[len(cue.rstrip()) :])
    return finished[place:]


def _shared_length(one: Sequence[str], other: Sequence[str]) -> int:
    return next((n for n, pair in enumerate(zip(one, other)) if pair[0] != pair[1]), min(len(one), len(other)))


def _shared_end(one: str, other: str) -> str:
    """In whole tags and words."""
    pieces = _PIECE.findall(one)
    return "".join(pieces[len(pieces) - _shared_length(pieces[::-1], _PIECE.findall(other)[::-1]) :])


def _marks(text: str) -> list[str]:
    """The tags and words of some markup. One that occurs nowhere, if it has none."""
    return [piece for piece in _PIECE.findall(text) if not piece.isspace()] or [REASONING]


def _loosely(markup: str) -> str:
    """A pattern for markup that allows other white space."""
    return r"\s*".join(map(re.escape, _marks(markup))) if markup.strip() else ""


def _any_of(tokens: Iterable[str | None]) -> re.Pattern[str]:
    longest_first = sorted((token for token in tokens if token and token.strip()), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
