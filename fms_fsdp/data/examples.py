"""What a row of the user's data turns out to be: text, token ids or a chat."""

from dataclasses import dataclass
from typing import Any

import numpy as np

# `role` and `content` as chat templates take them. An assistant's content is None until the model has answered.
Message = dict[str, Any]


class BadRow(Exception):
    """A row that cannot be used. The reason completes "the row ...", and rows are counted by it."""

    def __init__(self, reason: str, detail: object = ""):
        super().__init__(f"{reason} ({str(detail)[:300]})" if detail else reason)
        self.reason = reason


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

    @property
    def opening(self) -> int:
        """The number of messages up to the user's first. An assistant's greeting among them answers nothing."""
        return [message["role"] for message in self.messages].index("user") + 1

    @property
    def unanswered(self) -> int | None:
        """The position of the first turn that waits for the model's answer."""
        return next((turn for turn, message in enumerate(self.messages) if message["content"] is None), None)

    def before(self, turn: int | None) -> "Chat":
        return Chat(self.messages[:turn], self.tools)

    def answered(self, content: str) -> "Chat":
        waiting = self.unanswered
        return Chat([answer(content) if turn == waiting else m for turn, m in enumerate(self.messages)], self.tools)

    def without_answers(self) -> "Chat":
        """Calls of tools stay, since the results that follow them would make no sense after another answer."""
        opening, rest = self.messages[: self.opening], self.messages[self.opening :]
        rest = [answer(None) if m["role"] == "assistant" and "tool_calls" not in m else m for m in rest]
        return Chat(opening + rest, self.tools)


Example = Text | Ids | Chat


def answer(content: str | None) -> Message:
    return {"role": "assistant", "content": content}
