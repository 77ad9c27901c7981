"""Turning text and rendered chats into tokens, a batch at a time."""

import bisect
import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fms_fsdp.data.chat.template import Template
from fms_fsdp.data.chat_options import chat_options
from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.rows.examples import Ids, Rendering
from fms_fsdp.data.stream.delimiters import Delimiters
from fms_fsdp.data.stream.shards import Document


class Encoder:
    def __init__(self, tokenizer: Any, delimiters: Delimiters):
        self.tokenizer, self.template, self._delimiters = tokenizer, Template(tokenizer), delimiters
        self._prompt_end = functools.lru_cache(256)(lambda text: self._encode([text], False)["input_ids"][0][-2:])

    def ids(self, example: Ids) -> Document:
        if example.mask is None:
            return {"tokens": self._delimiters.apply(example.tokens).astype(np.int32)}
        return {"tokens": example.tokens.astype(np.int32), "mask": example.mask}

    def texts(self, texts: Sequence[str]) -> list[Document]:
        documents, bos = [], self.tokenizer.bos_token_id
        for ids in self._encode(texts, add_special_tokens=True)["input_ids"] if texts else ():
            # Text saved with its BOS token written out gets a second from the tokenizer.
            documents.append(self.ids(Ids(np.array(ids[1:] if ids[:2] == [bos, bos] else ids))))
        return documents

    def chats(self, renderings: Sequence[Rendering], context_length: int = sys.maxsize) -> list[list[Document]]:
        """The documents of each rendering: one, unless a prompt has other tokens once an answer follows it."""
        documents: list[list[Document]] = []
        for add_special_tokens, group in itertools.groupby(renderings, lambda rendering: rendering.add_special_tokens):
            alike = list(group)
            batch = self._encode([rendering.text for rendering in alike], add_special_tokens)
            for number, (rendering, ids) in enumerate(zip(alike, batch["input_ids"])):
                mask = self._mask(rendering, ids, batch.encodings[number]) if batch.encodings else None
                whole: dict[str, Any] = {"tokens": np.array(ids, np.int32), "mask": mask}
                documents.append(self._turn_by_turn(rendering, context_length) if mask is None else [whole])
        return documents

    def _mask(self, rendering: Rendering, ids: list[int], encoding: Any) -> Any:
        """None if the tokens before an answer are not those of its prompt alone, as when white space meets at both."""
        mask = np.zeros(len(ids), bool)
        for start, stop in rendering.spans:
            trained = _overlapping(encoding, start, stop)
            near = encoding.token_to_chars(max(trained.start - 4, 0)) or (0, 0)
            if self._prompt_end(rendering.text[near[0] : start]) != ids[max(trained.start - 2, 0) : trained.start]:
                return None
            mask[trained] = True
        return mask

    def _turn_by_turn(self, rendering: Rendering, context_length: int) -> list[Document]:
        documents: list[Document] = []
        for start, stop in rendering.spans:
            texts = [rendering.text[:start], rendering.text[:stop]]
            prompt, both = self._encode(texts, rendering.add_special_tokens)["input_ids"]
            joins = both[: len(prompt)] == prompt
            reply = both[len(prompt) :] if joins else encode_continuation(self.tokenizer, rendering.text[start:stop])
            add_turn(documents, prompt, reply)
            if len(prompt) >= context_length:
                break
        return documents

    def _encode(self, texts: Sequence[str], add_special_tokens: bool) -> Any:
        return self.tokenizer(
            list(texts), add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
        )


def check_embedded(tokens: np.ndarray | list[int], tokenizer: Any) -> None:
    """Some tokenizers were given tokens, such as one for padding or for images, that their model never got."""
    largest = int(np.max(tokens, initial=0))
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
    for anchor in "\n", "0", "":
        before, both = (
            tokenizer.encode(part, add_special_tokens=False, verbose=False) for part in (anchor, anchor + text)
        )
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
