"""What a row of the user's data turns out to be: text, token ids or a chat."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fms_fsdp.data.read.images import Image

# As templates take it: `role`, `content`, and perhaps `reasoning_content`, `tool_calls`, `tool_call_id` and `name`.
# An assistant's content is None until the model has answered. Its `weight` is 0 if it is only context, and `cut_short`
# says that it did not reach its end token. `developer` marks a system message of that role, and `parts` holds the texts
# of a content that was sent as several. One with images has its texts and those, in order, as `media`.
Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Ids:
    tokens: np.ndarray
    mask: np.ndarray | None = None


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)  # variables for the chat template
    raw: bool = False  # a text completion, which a server gives the model without its template
    add_special_tokens: bool | None = None  # as the request says. By default, only where no template writes them
    # The row's fields that might matter and that are not understood. A chat is known by its repr, where their order
    # would differ from one process to the next.
    unread: frozenset[str] = field(default=frozenset(), repr=False)
    bare: bool = field(default=False, compare=False)  # the question was a column of text, perhaps a whole prompt
    logged: bool = field(default=False, compare=False)  # the row is one call of a server

    @property
    def opening(self) -> int:
        """The number of messages up to the user's first. An assistant's greeting among them answers nothing."""
        return [message["role"] for message in self.messages].index("user") + 1

    @property
    def images(self) -> list[Image]:
        return [part for m in self.messages if "media" in m for part in m["media"] if isinstance(part, Image)]

    @property
    def unanswered(self) -> int | None:
        """The position of the first turn that waits for the model's answer."""
        return next((turn for turn, message in enumerate(self.messages) if message["content"] is None), None)

    def before(self, turn: int | None) -> "Chat":
        return self if turn is None else replace(self, messages=self.messages[:turn])

    def answered(self, message: Message) -> "Chat":
        waiting = self.unanswered
        return replace(self, messages=[message if turn == waiting else m for turn, m in enumerate(self.messages)])

    def without_answers(self) -> "Chat":
        """Turns that are only context stay. So do calls of tools, since their results would not fit another answer."""
        opening, middle = self.messages[: self.opening], self.messages[self.opening : -1]
        middle = [answer(None) if is_trained(m) and "tool_calls" not in m else m for m in middle]
        return replace(self, messages=[*opening, *middle, answer(None)])


@dataclass(frozen=True, slots=True)
class Rendering:
    """A chat as text, and the ranges of its characters that are trained on. Running text has none."""

    text: str
    spans: list[tuple[int, int]]
    add_special_tokens: bool = False


Example = Text | Ids | Chat


def answer(content: str | None) -> Message:
    return {"role": "assistant", "content": content}


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0
