"""What a serving command must say: which model, with which chat format, and how it drafts."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fms_fsdp.base.loading.files import ADAPTER_CONFIG, ModelFiles
from fms_fsdp.base.loading.names import split_revision
from fms_fsdp.folders import read_json
from speculator.drafters import BLOCK_DRAFTERS

NGRAM = "ngram"


@dataclass(frozen=True)
class Draft:
    """One way to draft. A setting at its default is left to the engine."""

    method: str  # ngram, arctic or a family; any small model is a llama
    path: str | None = None  # none for ngram and the model's own MTP head
    tokens: int = 3
    threshold: float = 0.0  # a draft stops at a token that the drafter finds less likely
    sampled: bool = False
    precision: str | None = None
    threads: int | None = None
    ngram: int | None = None  # tokens that a lookup must match. Beside a drafter, lookup comes first.

    def __str__(self) -> str:
        settings = {
            f"{self.tokens} draft token{'s' * (self.tokens > 1)}": True,
            f"threshold {self.threshold:g}": self.threshold,
            "sampled": self.sampled,
            str(self.precision): self.precision,
            f"{self.threads} thread{'s' * (self.threads != 1)}": self.threads,
            f"lookup of {self.ngram}": self.ngram,
        }
        return ", ".join(text for text, is_set in settings.items() if is_set)

    @property
    def reads_hidden_states(self) -> bool:
        """With attention layers of its own, which are not the base model's kind."""
        return self.method in ("eagle3", *BLOCK_DRAFTERS)


@dataclass(frozen=True)
class Adapter:
    name: str  # which requests ask for
    path: str
    rank: int


@dataclass(frozen=True)
class Served:
    """The base model as its users serve it."""

    model: str
    revision: str | None = None
    adapter: Adapter | None = None
    alias: str | None = None  # what requests call it, if not `model`
    tokenizer: str | None = None
    template_file: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    config: Any = None  # transformers'
    concurrency: int = 1

    @classmethod
    def named(cls, name: str, tokenizer: str | None = None, **rest: Any) -> "Served":
        """Engines take a revision apart from its model, and an adapter apart from the model that it goes on."""
        files, adapter = ModelFiles.named(name), None
        if tokenizer and Path(tokenizer).is_file():  # a bare tokenizer.model, which they cannot take
            tokenizer = None
        with suppress(OSError, ValueError):  # a model that has moved still gets its command
            if adapted := files.adapted_model():
                settings = read_json(files.folder() / ADAPTER_CONFIG)
                rank = max([settings.get("r", 1), *(settings.get("rank_pattern") or {}).values()])
                adapter, name = Adapter(files.repository, files.repository, rank), adapted
                tokenizer = tokenizer or (files.repository if files.find("tokenizer_config.json") else None)
        return cls(*split_revision(name), adapter, tokenizer=tokenizer and split_revision(tokenizer)[0], **rest)

    def under(self, draft: Draft | None) -> "Served":
        """The export of a tuned MTP head is the whole model, with its tokenizer and any adapter."""
        if draft and draft.method == "mtp" and draft.path:
            return replace(self, model=draft.path, revision=None, adapter=None, tokenizer=None)
        return self
