"""What the base model is asked, so that the corpus that it writes for itself is like a server's traffic."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fms_fsdp.base.generation import Request, Turn
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.data.chat.template import Template
from fms_fsdp.data.prepare.encoding import encode_continuation
from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.stream.prefixes import common_length
from fms_fsdp.errors import UserError
from speculator.training.corpus.examples import Example, Examples

# Left alone, a model asks much the same few questions. These first words send it in different directions.
OPENERS = yaml.safe_load(Path(__file__).with_name("openers.yaml").read_text(encoding="utf-8"))
PASSAGE_SHARE, FOLLOW_UP_SHARE = 0.3, 0.2
# One chat in so many has a system prompt.
SYSTEM_INTERVAL = 4
# With the user's examples, one chat in so many is still of any kind, so that the drafter keeps what it knows.
GENERAL_INTERVAL = 8
TOP_K = 40
# The user's text is sampled for variety. Answers are what the model says when it is served, greedily or not.
QUESTION_TEMPERATURE = 1.0
ANSWER_TEMPERATURES = 0.0, 0.7
LONGEST_QUESTION, LONGEST_PASSAGE = 128, 512
# About what a template and an opener add to a question.
TEMPLATE_TOKENS = 64
# By default a model that reasons may write this many times as much, or its answers would end inside their reasoning.
REASONING_FACTOR = 12
# Tokenizers number their commoner pieces first. Topics are words that come between these.
TOPIC_IDS = range(1000, 32000)


def latest_answer(answer_length: int) -> int:
    """The most tokens that the model writes before a chat's last answer."""
    return answer_length + min(answer_length // 4, LONGEST_QUESTION) * 3 // 2


def longest_chat(answer_length: int, example_tokens: int = 0) -> int:
    return TEMPLATE_TOKENS + example_tokens + latest_answer(answer_length) + answer_length


@dataclass(frozen=True)
class CorpusPrompts:
    """The requests of the corpus, as a function of their place in it."""

    base: BaseDescription
    answer_length: int
    seed: int
    temperature: float | None = None  # of the answers
    examples: Examples = field(default_factory=Examples)

    def request(self, row: int) -> Request:
        random, length = np.random.default_rng([self.seed, 4, 0, row]), self.answer_length
        temperature = float(random.choice(ANSWER_TEMPERATURES)) if self.temperature is None else self.temperature
        if self.examples and (row + 1) % GENERAL_INTERVAL:
            return self._like_an_example(row, random, temperature)
        before, after = self._around_question(row)
        passage = random.random() < PASSAGE_SHARE
        opener, task = self._opener("passages" if passage else "questions", random)
        limit = min(length // 2, LONGEST_PASSAGE) if passage else min(length // 4, LONGEST_QUESTION)
        start = self._markup(_joined(before, opener))
        # A served model never writes the question, so it is no target. But a passage is text such as it writes too.
        question = Turn(
            start or [min(self.base.end_tokens, default=0)],
            limit,
            QUESTION_TEMPERATURE,
            passage or not after,
            self._question_ends,
        )
        turns = [question, Turn(self._tokens(task + after), length, temperature)]
        if self._around_follow_up and not passage and random.random() < FOLLOW_UP_SHARE / (1 - PASSAGE_SHARE):
            before, after = self._around_follow_up
            given = self._tokens(_joined(before, self._opener("follow_ups", random)[0]))
            turns += [
                replace(question, given=given, limit=limit // 2),
                Turn(self._tokens(after), length * 3 // 4, temperature),
            ]
        # The markup's last token may merge with what follows.
        shared = common_length([start, self._markup(before)[:-1]])
        return Request(self._fitted(turns), [self.seed, 5, 0, row], (shared,) if shared else ())

    def _like_an_example(self, row: int, random: np.random.Generator, temperature: float) -> Request:
        """After its system prompt and tools: a question, its answer, and often a second of each."""
        example = self.examples.every[random.integers(len(self.examples.every))]
        markup, turns = [self._around(example)], list[Turn]()
        if self._around_follow_up and random.random() < 0.5:
            markup.append(self._around_follow_up)
        for number, (before, after) in enumerate(markup):
            written, rest = self._question_like(example, random, follows=number > 0)
            texts = [*(text for text, _ in written), rest + after]
            texts[0] = _joined(before, texts[0])
            for text, turn in zip(texts, [*(turn for _, turn in written), Turn((), self.answer_length, temperature)]):
                turns.append(replace(turn, given=(self._tokens if turns else self._markup)(text)))
        if sum(len(turn.given) + 2 for turn in turns) >= self.base.context_length:
            raise UserError("The examples leave the model no room to answer within its context. Give shorter ones.")
        shared = common_length([turns[0].given, self._markup(markup[0][0])[:-1]])
        return Request(self._fitted(turns), [self.seed, 5, 0, row], (shared,) if shared else ())

    def _question_like(
        self, example: Example, random: np.random.Generator, follows: bool
    ) -> tuple[list[tuple[str, Turn]], str]:
        """Each text that the model is given, with how it writes on from there; and the text that ends the question."""
        writing = Turn(
            (), min(self.answer_length // 4, LONGEST_QUESTION), QUESTION_TEMPERATURE, False, self._question_ends
        )
        if not (questions := self.examples.questions if follows else example.questions):
            opener, rest = self._opener("follow_ups" if follows else "requests", random, self.examples.topics)
            return [(opener, writing)], rest
        *lines, (rest, _) = self.examples.variation(questions[random.integers(len(questions))], random)
        line = replace(writing, stop=writing.stop | self._line_ends)
        return [(given, replace(line, limit=len(self._tokens(own)) * 3 // 2 + 1)) for given, own in lines], rest

    def _around(self, example: Example) -> tuple[str, str]:
        try:
            return self._template.around_question(example.system, example.tools)
        except BadRow as fault:
            raise UserError(f"A question after your system prompt and tools {fault}. Check --chat_template.") from None

    @cached_property
    def _line_ends(self) -> frozenset[int]:
        """The common ones. Many tokenizers join them to the mark before."""
        return frozenset(self._tokens(mark + end)[-1] for mark in ("", ".", "?") for end in ("\n", "\n\n"))

    def _opener(self, kind: str, random: np.random.Generator, topics: Sequence[str] = ()) -> tuple[str, str]:
        """The user's text before and after what the model adds to it."""
        text = OPENERS[kind][random.integers(len(OPENERS[kind]))]
        topics = topics or self._topics
        topic = topics[int(random.integers(len(topics)))]
        before, _, after = text.format(topic=topic, number=random.integers(10, 100), more="\0").partition("\0")
        return before, after

    def _fitted(self, turns: list[Turn]) -> list[Turn]:
        """Shortened to fit the model's context."""
        room = self.base.context_length - sum(len(turn.given) for turn in turns) - len(turns)
        share = min(room / sum(turn.limit for turn in turns), 1)
        return [replace(turn, limit=max(int(share * turn.limit), 1)) for turn in turns]

    def _markup(self, text: str) -> list[int]:
        return self.base.tokenizer.encode(text, add_special_tokens=not self.base.tokenizer.chat_template)

    def _tokens(self, text: str) -> list[int]:
        return encode_continuation(self.base.tokenizer, text)

    @cached_property
    def _topics(self) -> list[str]:
        tokenizer = self.base.tokenizer
        pieces = tokenizer.convert_ids_to_tokens(list(TOPIC_IDS[: max(len(tokenizer) - TOPIC_IDS.start, 0)]))
        # The mark is a space, in byte-level and SentencePiece vocabularies.
        return [piece[1:] for piece in pieces if piece and re.fullmatch("[Ġ▁][A-Za-z]{5,}", piece)] or ["it"]

    def _around_question(self, row: int) -> tuple[str, str]:
        """The text before a question, and that between it and the answer."""
        plain, *others = self._openings
        number, place = divmod(row, SYSTEM_INTERVAL)
        return others[number % len(others)] if others and place == SYSTEM_INTERVAL - 1 else plain

    @cached_property
    def _openings(self) -> list[tuple[str, str]]:
        """With no system prompt, and then with each that suits the template and the context."""
        try:
            openings = [self._template.around_question()]
        except BadRow as fault:
            raise UserError(
                f"The model cannot write its own corpus, since a plain question {fault}. Give --data_path, or another "
                "--chat_template."
            ) from None
        systems: list[dict[str, Any]] = OPENERS["systems"] if self.base.tokenizer.chat_template else []
        for system in systems:
            with suppress(BadRow):
                before, after = self._template.around_question(system["content"], system.get("tools"))
                openings += [(before, after)] * (len(self._tokens(before)) < self.base.context_length // 4)
        return openings

    @cached_property
    def _around_follow_up(self) -> tuple[str, str] | None:
        return self._template.around_follow_up()

    @cached_property
    def _question_ends(self) -> frozenset[int]:
        """The user's turn often closes with a token that is no end token of the model's."""
        closing = self._tokens(self._openings[0][1])
        return frozenset({*closing[:1], *set(closing).intersection(self.base.tokenizer.get_added_vocab().values())})

    @cached_property
    def _template(self) -> Template:
        return Template(self.base.tokenizer)


def _joined(markup: str, opener: str) -> str:
    """A space belongs to the token after it."""
    return markup + opener if opener else markup.rstrip(" ")
