"""What preparing made of a source, as the user reads it."""

import dataclasses
import itertools
from dataclasses import dataclass, field
from typing import Any

from fms_fsdp.data.shards import Document
from fms_fsdp.data.skips import Skips

_SHOWN_CHARACTERS = 400
_SHOWN_STRETCHES = 6


@dataclass
class Summary:
    documents: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    empty: int = 0
    split: int = 0
    answered: int = 0
    stopped_early: int = 0
    text_files: int = 0
    skips: Skips = field(default_factory=Skips)
    sample: str = ""
    reused: bool = False

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Summary":
        return cls(**{**stored, "skips": Skips(**stored["skips"])})

    def add(self, other: "Summary") -> None:
        for name in (count.name for count in dataclasses.fields(self) if count.type is int):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.skips.add(other.skips)
        self.sample = self.sample or other.sample

    def __str__(self) -> str:
        notes = {
            "Answers written by the model": self.answered,
            "Chats ended early, at a turn too long for the model or refused by its template": self.stopped_early,
            "Empty rows": self.empty,
            "Documents split at the model's context length": self.split,
            "Text files read as running text (for a prompt on each line, give --col_name=prompt)": self.text_files,
        }
        lines = [
            f"{'Already prepared:' if self.reused else 'Prepared'} {self.documents:,} documents of {self.tokens:,} "
            f"tokens, {self.trained_tokens / max(self.tokens, 1):.1%} of them under the loss mask.",
            *(f"{note}: {count:,}" for note, count in notes.items() if count),
            f"Rows skipped: {self.skips.total:,} of {self.skips.rows:,}",
            str(self.skips),
            "A sample, with its trained spans in ⟦ ⟧:",
            self.sample,
        ]
        return "\n".join(filter(None, lines))


def marked(document: Document, tokenizer: Any) -> str:
    """A document's text with its trained spans in brackets, shortened to fit a screen."""
    tokens = document["tokens"].tolist()
    pairs = zip(tokens, document["mask"].tolist() if "mask" in document else itertools.repeat(True))
    stretches = []
    for trained, group in itertools.groupby(pairs, lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in group])
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} … {text[-_SHOWN_CHARACTERS // 2 :]}"
        stretches.append(f"⟦{text}⟧" if trained else text)
    return "".join(stretches[:_SHOWN_STRETCHES]) + " …" * (len(stretches) > _SHOWN_STRETCHES + 1)
