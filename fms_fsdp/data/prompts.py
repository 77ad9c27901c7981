"""Prompts to evaluate or capture on, from any source that training reads."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fms_fsdp.data.chat.template import Template
from fms_fsdp.data.prepare.encoding import check_embedded
from fms_fsdp.data.read.bad_rows import BadRow, Skips
from fms_fsdp.data.read.files import TEXT, format_of, source_files, training_split
from fms_fsdp.data.read.images import Image
from fms_fsdp.data.rows.examples import Chat, Example, Ids, Text
from fms_fsdp.data.rows.media import with_media
from fms_fsdp.data.rows.records import read_records
from fms_fsdp.data.rows.values import as_text
from fms_fsdp.data.stream.images import STORE, has_images, keys_in
from fms_fsdp.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    """A chat that waits for the model's next turn, or token ids."""

    content: Chat | tuple[int, ...]
    category: str | None = None

    @classmethod
    def from_text(cls, text: str, category: str | None = None, images: Sequence[Image] = ()) -> "Prompt":
        message = {"role": "user", "content": text}
        return cls(Chat([with_media(message, [*images, text]) if images else message]), category)

    @property
    def has_images(self) -> bool:
        return bool(self.content.images) if isinstance(self.content, Chat) else has_images(self.content)

    @property
    def text(self) -> str:
        return self.content.messages[-1]["content"] if isinstance(self.content, Chat) else str(list(self.content))

    def tokens(self, tokenizer: Any, raw: bool = False) -> list[int]:
        try:
            if raw and self.has_images:
                raise BadRow("has an image, which --raw has no place for")
            if isinstance(self.content, Chat):
                tokens = tokenizer.encode(as_text(self.text)) if raw else Template(tokenizer).prompt(self.content)
            elif max(self.content) < len(tokenizer) and (not self.has_images or _are_stored(self.content)):
                tokens = list(self.content)
            else:
                raise UserError(f"The prompt {self.text[:80]} has ids outside the vocabulary. Give it as text instead.")
            check_embedded(tokens, tokenizer)
            return tokens
        except BadRow as fault:
            raise UserError(f"The prompt {self.text[:80]!r} {fault}. Correct or remove it.") from None


def _are_stored(tokens: tuple[int, ...]) -> bool:
    keys = keys_in(np.array(tokens))
    return bool(keys) and all(key in STORE for key in keys)


def read_prompts(
    source: str, col_name: str | None = None, limit: int | None = None, fetch_images: bool = False
) -> list[Prompt]:
    skips = Skips()
    prompts = list(itertools.islice(_prompts(source, col_name, fetch_images, skips), limit))
    skips.check(source)
    if not prompts:
        raise UserError(f"{source} holds no prompts. Give a file with one on each line, or with a prompt column.")
    if skips.total:
        log.warning("Skipped %d of %d rows of %s:\n%s", skips.total, skips.rows, source, skips)
    return prompts


def _prompts(source: str, col_name: str | None, fetch_images: bool, skips: Skips) -> Iterator[Prompt]:
    for path in training_split(source_files(source), source):
        column = col_name or ("prompt" if format_of(path) in TEXT else None)
        for record in read_records(path, col_name=column, text_is_prompt=True, fetch_images=fetch_images):
            prompt = _prompt(record.example, record.category) if record.example else None
            try:
                for image in prompt.content.images if prompt and isinstance(prompt.content, Chat) else ():
                    image.size  # noqa: B018
            except BadRow as fault:
                prompt, record.fault = None, fault
            skips.count(path, record.place, record.fault)
            if prompt:
                yield prompt


def _prompt(example: Example, category: str | None) -> Prompt:
    if isinstance(example, Text):
        return Prompt.from_text(example.text, category)
    if isinstance(example, Ids):
        first_trained = 0 if example.mask is None else example.mask.argmax()
        return Prompt(tuple(example.tokens[: first_trained or None].tolist()), category)
    # Up to the first question that has no answer, as in MT-Bench, or else the whole chat but for its last answer.
    asked = example.before(example.unanswered)
    last = max(turn for turn, message in enumerate(asked.messages) if message["role"] in ("user", "tool"))
    return Prompt(asked.before(last + 1), category)
