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
        if len(tokens) and int(tokens[0]) in self.strip:
            tokens = tokens[1:]
        if len(tokens) and int(tokens[-1]) in self.strip:
            tokens = tokens[:-1]
        if not len(tokens):
            return np.empty(0, np.int64)
        body, tail = len(self.head), len(self.head) + len(tokens)
        stop = tail + len(self.tail) if stop is None else stop
        pieces = (
            self.head[start:stop],
            tokens[max(start - body, 0) : max(stop - body, 0)],
            self.tail[max(start - tail, 0) : max(stop - tail, 0)],
        )
        return np.concatenate(pieces, dtype=np.int64, casting="unsafe")


def _given(*tokens: int | None) -> tuple[int, ...]:
    return tuple(token for token in tokens if token is not None)
