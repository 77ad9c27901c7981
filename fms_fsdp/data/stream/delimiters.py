"""The tokens that mark where a document begins and ends, with fms-fsdp's meaning."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fms_fsdp.data.options import DataOptions


@dataclass(frozen=True)
class Delimiters:
    """Removes one token of `strip` from each end of a document, then puts `head` and `tail` around the rest."""

    head: tuple[int, ...]
    tail: tuple[int, ...]
    strip: tuple[int, ...]

    @classmethod
    def of(cls, options: DataOptions, tokenizer: Any) -> "Delimiters":
        eos = tokenizer.eos_token_id if options.eos_token is None else options.eos_token
        strip = _given(options.bos_token, eos, options.bol_token, options.eol_token, *options.strip_tokens)
        return cls(_given(options.bos_token), _given(eos), strip)

    def apply(self, tokens: np.ndarray, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Positions `start` to `stop` of the delimited document; no more than those is copied. Empty stays empty."""
        first, last = 0, len(tokens)
        first += first < last and tokens.item(first) in self.strip
        last -= first < last and tokens.item(last - 1) in self.strip
        if first == last:
            return np.empty(0, np.int64)
        length = len(self.head) + last - first + len(self.tail)
        stop = length if stop is None else min(stop, length)
        head = self.head[start:stop]
        shift = first - len(self.head)
        body = tokens[start + len(head) + shift : min(stop + shift, last)]
        delimited = np.empty(stop - start, np.int64)
        delimited[len(head) : len(head) + len(body)] = body
        # There is at most one token at each end.
        if head:
            delimited[0] = head[0]
        if len(head) + len(body) < len(delimited):
            delimited[-1] = self.tail[0]
        return delimited


def _given(*tokens: int | None) -> tuple[int, ...]:
    return tuple(token for token in tokens if token is not None)
