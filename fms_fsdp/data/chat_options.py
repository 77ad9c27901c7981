"""What a server knows about chats beyond its tokenizer's files. It is kept on the tokenizer, which goes everywhere."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from fms_fsdp.data.chat.vision import Vision


@dataclass(frozen=True)
class ChatOptions:
    template: str | None = None  # Jinja text that replaces the tokenizer's own template
    kwargs: dict[str, Any] = field(default_factory=dict)  # the template's variables, unless a row sets them
    end_tokens: frozenset[int] = frozenset()  # where the model stops, besides the tokenizer's own end token
    vocab_size: int = sys.maxsize  # of the model's embedding, which may lack the tokenizer's last tokens
    vision: Vision = field(default_factory=Vision)

    def overrides(self) -> dict[str, Any]:
        """What the user chose, as JSON values under the names of the flags. Empty for the model's own format."""
        chosen: dict[str, Any] = {"chat_template": self.template, "chat_template_kwargs": self.kwargs}
        chosen["mm_processor_kwargs"] = self.vision.kwargs
        return {name: value for name, value in chosen.items() if value}


def chat_options(tokenizer: Any) -> ChatOptions:
    return getattr(tokenizer, "chat_options", ChatOptions())


def set_chat_options(
    tokenizer: Any,
    template: str | None = None,
    kwargs: dict[str, Any] | None = None,
    end_tokens: Iterable[int] = (),
    vocab_size: int = sys.maxsize,
    vision: Vision | None = None,
) -> None:
    tokenizer.chat_options = ChatOptions(template, kwargs or {}, frozenset(end_tokens), vocab_size, vision or Vision())
    tokenizer.chat_template = template or tokenizer.chat_template
