"""What preparing made of a source, as the user reads it."""

import itertools
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field

from fms_fsdp.data.read.bad_rows import Skips
from fms_fsdp.data.stream.shards import Document

_SHOWN_CHARACTERS = 400
_SHOWN_STRETCHES = 6
_MOST_NAMES = 100


class Summary(BaseModel, extra="forbid"):
    documents: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    empty: int = 0
    split: int = 0
    truncated: int = 0
    past_context: int = 0
    answered: int = 0
    cut_short: int = 0
    stopped_early: int = 0
    untrained: int = 0
    text_files: int = 0
    other_splits: int = 0
    misfits: dict[str, int] = Field(default_factory=dict)  # chats, by what the template has no place for
    unread: dict[str, int] = Field(default_factory=dict)  # chats, by the name of a field that is not understood
    skips: Skips = Field(default_factory=Skips)
    sample: str = ""
    reused: bool = False

    def add(self, *others: "Summary") -> None:
        for other in others:
            for name, count in other:
                if type(count) is int:
                    setattr(self, name, getattr(self, name) + count)
            tally(self.misfits, other.misfits)
            tally(self.unread, other.unread)
            self.skips.add(other.skips)
            self.sample = self.sample or other.sample

    def __str__(self) -> str:
        return (
            f"{'Already prepared:' if self.reused else 'Prepared'} {self.documents:,} documents of {self.tokens:,} "
            f"tokens, {self.trained_tokens / max(self.tokens, 1):.1%} of them under the loss mask.\n{self.notes()}\n"
            f"A sample, with its trained spans in ⟦ ⟧:\n{self.sample}"
        )

    def notes(self) -> str:
        """All that was changed, left out or skipped."""
        notes = {
            "Answers written by the model": self.answered,
            "Of those, cut off at --answer_length or at the model's context length": self.cut_short,
            "Chats with no answer to train on, by their weights or labels": self.untrained,
            "Chats ended early, at a turn too long for the model or refused by its template": self.stopped_early,
            "Empty rows": self.empty,
            "Texts split at the model's context length": self.split,
            "Chats cut off at the model's context length": self.truncated,
            "Chats skipped, since no answer starts within the model's context": self.past_context,
            "Text files read as running text (for a prompt on each line, give --col_name=prompt)": self.text_files,
            "Files left out, since their names say that they are for validation or tests": self.other_splits,
            **{f"Chats where the template has no place for {what}": count for what, count in self.misfits.items()},
        }
        unread = ", ".join(f"{name!r} ({count:,})" for name, count in sorted(self.unread.items()))
        lines = [
            *(f"{note}: {count:,}" for note, count in notes.items() if count),
            unread and f"Fields that were not read, and in how many chats: {unread}",
            f"Rows skipped: {self.skips.total:,} of {self.skips.rows:,}",
            str(self.skips),
        ]
        return "\n".join(filter(None, lines))


def tally(counts: dict[str, int], more: Mapping[str, int]) -> None:
    """The names come from the data, so only so many are kept apart."""
    for name, count in more.items():
        name = name[:100] if name[:100] in counts or len(counts) < _MOST_NAMES else "others"
        counts[name] = counts.get(name, 0) + count


def marked(document: Document, tokenizer: Any, whole: bool = False) -> str:
    """A document's text with its trained spans in brackets, shortened to fit a screen unless `whole`."""
    tokens = document["tokens"].tolist()
    pairs = zip(tokens, document["mask"].tolist() if "mask" in document else itertools.repeat(True))
    stretches = []
    for trained, group in itertools.groupby(pairs, lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in group])
        if len(text) > _SHOWN_CHARACTERS and not whole:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} … {text[-_SHOWN_CHARACTERS // 2 :]}"
        stretches.append(f"⟦{text}⟧" if trained else text)
    if len(stretches) > _SHOWN_STRETCHES + 1 and not whole:
        stretches[_SHOWN_STRETCHES:] = [" …"]
    return "".join(stretches)
