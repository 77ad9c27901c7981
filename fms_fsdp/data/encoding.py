"""Turning text and rendered chats into tokens, a batch at a time."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from fms_fsdp.data.delimiters import Delimiters
from fms_fsdp.data.examples import Ids
from fms_fsdp.data.shards import Document
from fms_fsdp.data.template import Rendering, Template, shared_length


class Encoder:
    def __init__(self, tokenizer: Any, delimiters: Delimiters):
        self.tokenizer, self.template, self._delimiters = tokenizer, Template(tokenizer), delimiters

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

    def chats(self, renderings: Sequence[Rendering]) -> list[Document]:
        if not renderings:
            return []
        batch = self._encode([rendering.text for rendering in renderings], self.template.adds_special_tokens)
        documents = []
        for number, (rendering, ids) in enumerate(zip(renderings, batch["input_ids"])):
            mask = np.zeros(len(ids), bool)
            for start, stop in rendering.spans:
                if batch.encodings:
                    mask[_overlapping(batch.encodings[number], start, stop)] = True
                else:
                    mask[self._shared(ids, rendering.text[:start]) : self._shared(ids, rendering.text[:stop])] = True
            documents.append({"tokens": np.array(ids, np.int32), "mask": mask})
        return documents

    def _shared(self, ids: list[int], prefix: str) -> int:
        """How many tokens a prefix of the text accounts for, where the tokenizer gives no offsets."""
        return shared_length(ids, self._encode([prefix], self.template.adds_special_tokens)["input_ids"][0])

    def _encode(self, texts: Sequence[str], add_special_tokens: bool) -> Any:
        return self.tokenizer(
            list(texts), add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
        )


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
