"""Having the base model write the answers that chats lack, a turn at a time."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fms_fsdp.data.prepare.encoding import Encoder, add_turn, check_embedded
from fms_fsdp.data.prepare.summary import Summary
from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.rows.examples import Chat
from fms_fsdp.data.stream.shards import Document
from fms_fsdp.mesh import World

# From a batch of prompts and the seed key of the first, the new tokens: ending in an end token, unless cut short.
Answerer = Callable[[list[list[int]], int], list[list[int]]]
BATCH_SIZE = 256
# Later turns draw their seeds from ranges of their own.
_TURN_STRIDE = 1 << 32


@dataclass
class Dialogue:
    """A chat that waits for answers, and the documents made of it so far."""

    where: str
    chat: Chat
    documents: list[Document]


@dataclass(frozen=True)
class Answering:
    answer: Answerer
    encoder: Encoder
    context_length: int
    world: World

    def complete(self, dialogues: Sequence[Dialogue], first: int, summary: Summary) -> None:
        """All ranks call the model equally often, also with nothing to ask, since it may be sharded over them."""
        for turn in itertools.count():
            asked = [(dialogue, prompt) for dialogue in dialogues if (prompt := self._prompt(dialogue, summary))]
            if not self.world.any(bool(asked)):
                return
            replies = self.answer([prompt for _, prompt in asked], first + turn * _TURN_STRIDE)
            for (dialogue, prompt), reply in zip(asked, replies, strict=True):
                add_turn(dialogue.documents, prompt, reply)  # the very tokens that the model wrote
                message = self.encoder.template.read_reply(dialogue.chat, reply)
                summary.cut_short += "cut_short" in message
                dialogue.chat = dialogue.chat.answered(message)
            summary.answered += len(asked)
            dialogues = [dialogue for dialogue, _ in asked]

    def _prompt(self, dialogue: Dialogue, summary: Summary) -> list[int]:
        if dialogue.chat.unanswered is None:
            return []
        try:
            prompt = self.encoder.template.prompt(dialogue.chat.before(dialogue.chat.unanswered))
            check_embedded(prompt, self.encoder.tokenizer)
            if len(prompt) >= self.context_length:
                raise BadRow("leaves the model no room to answer", f"{len(prompt)} of {self.context_length} tokens")
        except BadRow as fault:
            if dialogue.documents:
                summary.stopped_early += 1
            else:
                summary.skips.skip(dialogue.where, fault)
            return []
        return prompt
