"""A few of the user's prompts, or only their system prompt and tools, for the model to write a corpus like them."""

import json
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fms_fsdp.data.prompts import read_prompts
from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.json import json_value
from fms_fsdp.data.read.text import check_decoded, open_text
from fms_fsdp.data.rows.columns import LONGEST_CHAT
from fms_fsdp.data.rows.examples import Chat
from fms_fsdp.data.rows.messages import read_tools
from fms_fsdp.errors import UserError
from speculator.settings.train import DataSettings

MOST_EXAMPLES = 1000
# A line is kept as often as the model writes it anew, after so many of its own words, or more if they are a label.
KEPT_SHARE, MOST_LEADING_WORDS, MOST_REWRITTEN = 0.5, 4, 4
_WORD = re.compile(r"\s*\S+")


@dataclass(frozen=True)
class Example:
    system: str | None
    tools: list[Any] | None
    questions: tuple[str, ...] = ()  # the user's turns


@dataclass(frozen=True)
class Examples:
    every: tuple[Example, ...] = ()

    @classmethod
    def read(cls, settings: DataSettings) -> "Examples":
        """--system_prompt and --tools go with each prompt that has none of its own."""
        given = Example(
            _text(settings.system_prompt) if settings.system_prompt else None,
            _tools(settings.tools) if settings.tools else None,
        )
        if not (source := settings.example_prompts):
            return cls((given,) if given.system or given.tools else ())
        prompts = read_prompts(source, settings.col_name, MOST_EXAMPLES + 1)
        chats = [prompt.content for prompt in prompts if isinstance(prompt.content, Chat) and not prompt.has_images]
        if len(prompts) > MOST_EXAMPLES or len(chats) < len(prompts):
            raise UserError(
                f"--example_prompts takes up to {MOST_EXAMPLES:,} prompts, as text alone. Give {source} as --data_path."
            )
        return cls(tuple(_example(chat, given) for chat in chats))

    def __bool__(self) -> bool:
        return bool(self.every)

    def longest(self, tokenizer: Any) -> int:
        """About the most tokens that they add to a chat: its opening, and two questions that have been rewritten."""

        def length(text: str) -> int:
            return len(tokenizer.encode(text, add_special_tokens=False, verbose=False))

        openings = (length(f"{each.system or ''}{json.dumps(each.tools or '')}") for each in self.every)
        return max(openings, default=0) + 3 * max(map(length, self.questions), default=0)

    @cached_property
    def questions(self) -> list[str]:
        return [question for each in self.every for question in each.questions]

    @cached_property
    def topics(self) -> list[str]:
        text = " ".join(f"{each.system or ''} {each.tools or ''} {' '.join(each.questions)}" for each in self.every)
        return sorted(set(re.findall(r"[^\W\d_]{5,}", text)))

    def variation(self, question: str, random: np.random.Generator) -> list[tuple[str, str]]:
        """Pairs of a text to give the model, and the rest of its line, which the model is to replace by its own.

        Lines that most questions have are their template, and stay. Any other may come from another question.
        """
        lines = question.split("\n")
        own = [number for number, line in enumerate(lines) if line.strip() and line not in self._template]
        alike = [other.split("\n") for other in self.questions if other.count("\n") == len(lines) - 1]
        rewritten = [number for number in own if random.random() > KEPT_SHARE] or own[-1:]
        rewritten = random.permutation(rewritten)[:MOST_REWRITTEN].tolist()
        pairs, given = [], ""
        for number, line in enumerate(lines):
            line = alike[random.integers(len(alike))][number] if number in own and random.random() < 0.5 else line
            if number in rewritten and len(words := _WORD.findall(line)) > 1:
                label = next((count for count, word in enumerate(words[:3], 1) if word[-1] in ":]>)"), 0)
                lead = min(label + int(random.integers(1, MOST_LEADING_WORDS + 1)), len(words) - 1)
                pairs.append((given + "".join(words[:lead]), "".join(words[lead:])))
                given = "\n"
            else:
                given += f"{line}\n"
        return [*pairs, (given[:-1], "")]

    @cached_property
    def _template(self) -> set[str]:
        distinct = [set(question.split("\n")) for question in set(self.questions)]
        counts = Counter(line for own in distinct for line in own)
        return {line for line, count in counts.items() if count > max(len(distinct) / 2, 1)}


def _example(chat: Chat, given: Example) -> Example:
    said = {role: [m["content"] for m in chat.messages if m["role"] == role] for role in ("system", "user")}
    own = replace(given, questions=tuple(said["user"]))
    return replace(own, system=next(iter(said["system"]), given.system), tools=chat.tools or given.tools)


def _text(name: str) -> str:
    try:
        with open_text(path := Path(name).expanduser()) as file:
            text = file.read(LONGEST_CHAT + 1)
    except OSError:
        raise UserError(f"Cannot read --system_prompt={name[:200]}. Name a text file that holds it.") from None
    check_decoded(path, text)
    if not 0 < len(text.strip()) <= LONGEST_CHAT:
        raise UserError(f"--system_prompt={name} is empty, or has over {LONGEST_CHAT:,} characters. Name another file.")
    return text.removesuffix("\n")  # which editors add


def _tools(name: str) -> list[Any]:
    try:
        value = json_value(Path(name).expanduser())
        return read_tools(value.get("tools", [value]) if isinstance(value, dict) else value)
    except (OSError, BadRow, RecursionError) as fault:
        cause = fault if isinstance(fault, BadRow) else "cannot be read"
        raise UserError(
            f"--tools={name[:200]} {cause}. Name a JSON file with the list that your requests have."
        ) from None
