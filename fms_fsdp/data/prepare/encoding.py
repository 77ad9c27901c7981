"""Turning text and rendered chats into tokens, a batch at a time."""

import bisect
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fms_fsdp.data.chat_options import chat_options
from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.rows.examples import Ids, Rendering
from fms_fsdp.data.stream.delimiters import Delimiters
from fms_fsdp.data.stream.images import with_placeholders
from fms_fsdp.data.stream.shards import Document


class Encoder:
    def __init__(self, tokenizer: Any, delimiters: Delimiters, context_length: int):
        self.tokenizer, self.delimiters, self._context_length = tokenizer, delimiters, context_length
        self._bos = tokenizer.bos_token_id
        self._prompt_end = functools.lru_cache(256)(lambda text: self._encode([text], False)["input_ids"][0][-2:])

    def ids(self, example: Ids) -> Document:
        if example.mask is None:
            return {"tokens": self.delimiters.apply(example.tokens).astype(np.int32)}
        return {"tokens": example.tokens.astype(np.int32), "mask": example.mask}

    def encode(self, renderings: Sequence[Rendering]) -> list[list[Document]]:
        """The documents of each: one, unless a prompt has other tokens once an answer follows it."""
        documents: list[list[Document]] = [[] for _ in renderings]
        for special in {rendering.add_special_tokens for rendering in renderings}:
            alike = [(r, own) for r, own in zip(renderings, documents) if r.add_special_tokens == special]
            batch = self._encode([rendering.text for rendering, _ in alike], special)
            for number, ((rendering, own), ids) in enumerate(zip(alike, batch["input_ids"])):
                own += self._documents(rendering, ids, batch.encodings and batch.encodings[number])
        return documents

    def _documents(self, rendering: Rendering, ids: list[int], encoding: Any) -> list[Document]:
        if not rendering.spans:
            # Text saved with its BOS token written out gets a second from the tokenizer.
            return [self.ids(Ids(np.array(ids[1:] if ids[:2] == [self._bos] * 2 else ids)))]
        if encoding is None:  # of a tokenizer that gives no offsets
            return self._turn_by_turn(rendering)
        mask = np.zeros(len(ids), bool)
        for start, stop in rendering.spans:
            trained = _overlapping(encoding, start, stop)
            near = encoding.token_to_chars(max(trained.start - 4, 0)) or (0, 0)
            # The tokens before an answer may not be those of its prompt alone, as when white space meets at both.
            if self._prompt_end(rendering.text[near[0] : start]) != ids[max(trained.start - 2, 0) : trained.start]:
                return self._turn_by_turn(rendering)
            mask[trained] = True
        return [{"tokens": np.array(ids, np.int32), "mask": mask}]

    def _turn_by_turn(self, rendering: Rendering) -> list[Document]:
        documents: list[Document] = []
        for start, stop in rendering.spans:
            texts = [rendering.text[:start], rendering.text[:stop]]
            prompt, both = self._encode(texts, rendering.add_special_tokens)["input_ids"]
            joins = both[: len(prompt)] == prompt
            reply = both[len(prompt) :] if joins else encode_continuation(self.tokenizer, rendering.text[start:stop])
            add_turn(documents, prompt, reply)
            if len(prompt) >= self._context_length:
                break
        return documents

    def _encode(self, texts: list[str], special: bool) -> Any:
        return self.tokenizer(texts, add_special_tokens=special, return_attention_mask=False, verbose=False)


def check_embedded(tokens: np.ndarray | list[int], tokenizer: Any) -> None:
    """Some tokenizers were given tokens, such as one for padding or for images, that their model never got."""
    largest = int(np.max(with_placeholders(tokens), initial=0))
    if chat_options(tokenizer).vocab_size <= largest < len(tokenizer):
        token = tokenizer.convert_ids_to_tokens(largest)
        raise BadRow("has a token that the tokenizer knows and the model's embedding lacks", token)


def add_turn(documents: list[Document], prompt: list[int], reply: list[int]) -> None:
    """Adds a trained reply after its prompt: to the last document if the prompt continues that, or as a new one."""
    tokens = np.array(prompt + reply, np.int32)
    mask = np.arange(len(tokens)) >= len(prompt)
    if documents:
        last = documents[-1]
        end = len(last["mask"]) - last["mask"][::-1].argmax()
        if prompt[:end] == last["tokens"][:end].tolist():
            mask[:end] = documents.pop()["mask"][:end]
    documents.append({"tokens": tokens, "mask": mask})


def encode_continuation(tokenizer: Any, text: str) -> list[int]:
    """The tokens of text that follows other tokens. Alone, it would get the space that some put before a first word."""
    encode = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    for lead in "\n", "0", "":
        before, both = encode(lead), encode(lead + text)
        if both[: len(before)] == before:
            break
    return both[len(before) :]


def _overlapping(encoding: Any, start: int, stop: int) -> slice:
    """The tokens that overlap a range of characters. Bisection, as listing every offset costs more than the search."""
    positions = range(len(encoding))

    def characters(position: int) -> tuple[int, int]:
        # Tokens that the tokenizer adds around the text have no characters.
        return encoding.token_to_chars(position) or ((stop, stop) if position else (-1, -1))

    return slice(
        bisect.bisect_right(positions, start, key=lambda position: characters(position)[1]),
        bisect.bisect_left(positions, stop, key=lambda position: characters(position)[0]),
    )
