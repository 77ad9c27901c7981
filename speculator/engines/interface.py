"""What an engine must give: its command for a model and a draft, and the settings that are worth searching."""

import json
import os
import re
import shlex
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Any, ClassVar, Self

from fms_fsdp.errors import UserError
from speculator.engines.served import Draft, Served

Flags = Iterator[list[str]]  # each flag with its value
Knobs = dict[str, Sequence[Any]]  # fields of a Draft, the most promising first, each with its values in order
TOKENS = 1, 2, 3, 5, 8, 12, 16
MATCHES = 2, 3, 5, 8
ASSIGNMENT = re.compile(r"\w+=")


@dataclass(frozen=True)
class Engine(ABC):
    """`words` are its program and the user's own flags. Where the user gives a flag, ours is left out."""

    name: ClassVar[str]
    title: ClassVar[str]
    program: ClassVar[str]  # on PATH where it is installed
    usual_words: ClassVar[tuple[str, ...]]
    model_flags: ClassVar[tuple[str, ...]]
    drafting_flags: ClassVar[str]  # a pattern of those that `tune` chooses
    synonyms: ClassVar[dict[str, str]] = {}
    overrides_flag: ClassVar[str | None] = None  # changes the model's config, and with it the drafter's

    words: tuple[str, ...]

    @classmethod
    def usual(cls) -> Self:
        return cls(cls.usual_words)

    @classmethod
    def typed(cls, text: str) -> Self:
        """From --engine_command, as a shell would split it."""
        try:
            words = [text] if shutil.which(text) else shlex.split(text.replace("\\\n", " "))
        except ValueError as error:
            raise UserError(f"--engine_command cannot be split into words: {error}. Check its quotes.") from None
        words = [os.path.expanduser(word) for word in words]
        program = next(dropwhile(lambda word: word == "env" or ASSIGNMENT.match(word), words), "")
        if not shutil.which(program):
            raise UserError(
                f"--engine_command starts with {program!r}, which is no program here. Give the program and then "
                f"your flags, such as --engine_command='{shlex.join(cls.usual_words)} --port 8000'."
            )
        if chosen := [flag_name(word) for word in words if re.fullmatch(cls.drafting_flags, flag_name(word))]:
            raise UserError(
                f"--engine_command has {chosen[0]}, which is for `tune` to choose. Leave it out, and name any "
                "drafter in --candidates."
            )
        return cls(("env", *words) if ASSIGNMENT.match(words[0]) else tuple(words))

    def taking(self, names: Collection[str]) -> tuple[Self, str | None]:
        """Without these flags, and the last one's value."""
        kept, value, words = list[str](), None, iter(self.words)
        for word in words:
            is_pythons = word == "-m" and re.search(r"python[\d.]*$", kept[-1])
            if flag_name(word) in names and not is_pythons:
                value = word.partition("=")[2] or next(words, None)
            else:
                kept.append(word)
        return replace(self, words=tuple(kept)), value

    def taking_model(self) -> tuple[Self, str | None]:
        """Users paste the command that they serve with."""
        return self.taking(self.model_flags)

    def command(self, served: Served, draft: Draft | None = None) -> list[str]:
        served = served.under(draft)
        theirs = {self.synonyms.get(name, name) for name in map(flag_name, self.words)}
        flags = [*self.model_settings(served, draft), *(self.drafting(served, draft) if draft else ())]
        ours = [word for flag in flags if flag_name(flag[0]) not in theirs for word in flag]
        return [*self.with_model(served, draft), *ours]

    def on_loopback(self, port: int) -> Self:
        """For a server that only we will ask, and whose counters we need."""
        words = self.taking(("--host", "--port"))[0].words
        counting = [word for word in words if flag_name(word) != "--disable-log-stats"]
        return replace(self, words=(*counting, "--host", "127.0.0.1", "--port", str(port)))

    def request_name(self, served: Served) -> str | None:
        """The model that a request must name, if the server has several."""
        return served.adapter.name if served.adapter else None

    @abstractmethod
    def with_model(self, served: Served, draft: Draft | None) -> list[str]:
        """The words, with the model among them."""

    @abstractmethod
    def model_settings(self, served: Served, draft: Draft | None) -> Flags: ...

    @abstractmethod
    def drafting(self, served: Served, draft: Draft) -> Flags: ...

    @abstractmethod
    def knobs(self, draft: Draft, has_gpu: bool) -> Knobs: ...


def flag_name(word: str) -> str:
    """Engines read an underscore in it as a hyphen."""
    return word.partition("=")[0].replace("_", "-") if word.startswith("-") else ""


def given(*flags: tuple[str, Any]) -> Flags:
    """Those that have a value. True makes a switch."""
    for name, value in flags:
        if value is True:
            yield [name]
        elif value:
            yield [name, json.dumps(value) if isinstance(value, dict) else str(value)]


def joined(flags: Flags) -> Flags:
    return (["=".join(flag)] for flag in flags)
