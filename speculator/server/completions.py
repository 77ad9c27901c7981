"""Token ids in, token ids out, through an OpenAI-compatible server."""

import logging
import re
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fms_fsdp.base.generation import Turn
from fms_fsdp.base.loading.names import split_revision
from speculator.server.connection import Connection, Refused, ServerError, Transient
from speculator.server.state_files import take_states

log = logging.getLogger(__name__)
PROBE_TEXT, PROBE_TOKENS = "The three longest rivers of Europe are", 8


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    ended: bool  # the last token is an end token; otherwise the limit was reached
    text: str
    model: str | None
    exact: bool = True  # the server gave these ids; otherwise they encode its text
    states_file: Path | None = None
    states: Tensor | None = None  # of the prompt: [tokens, layers, width]


class Server:
    """Opening it finds the model, how the server is best asked, and whether it extracts hidden states."""

    def __init__(self, connection: Connection, name: str, config: Any, tokenizer: Any, served_name: str | None) -> None:
        self.connection, self.name, self.config, self.tokenizer = connection, name, config, tokenizer
        listing = connection.submit(connection.retrying(lambda _: connection.call("/v1/models"))).result()
        with self._parsing():
            card = self._choose_card(listing["data"], served_name)
            meta = card.get("meta") or {}
            self.model: str = card["id"]
            self.context_length: int = int(card.get("max_model_len") or meta.get("n_ctx") or 2**31)
        # llama.cpp gives token ids only on its own endpoint, which takes the same fields.
        self._llama_cpp = card.get("owned_by") == "llamacpp"
        self._takes_extra_fields = True
        self._first: Completion | None = None
        self._check_card(str(card.get("root") or self.model), meta.get("n_embd"))
        self._first = self._probe()
        connection.established = True

    @property
    def states_folder(self) -> Path | None:
        return self._first.states_file.parent if self._first and self._first.states_file else None

    @property
    def extracts(self) -> bool:
        return self.states_folder is not None

    def check_context(self, tokens: int) -> None:
        if tokens > self.context_length:
            raise ServerError(
                f"This job needs {tokens} tokens of context, and the server at {self.connection.url} has "
                f"{self.context_length}. Start it with more: --max-model-len for vLLM, --context-length for SGLang, "
                "or for llama.cpp --ctx-size, which its slots share."
            )

    async def complete(self, turn: Turn, top_k: int, seed: Sequence[int], with_states: bool = False) -> Completion:
        """Continue `turn.given`, which is the whole prompt."""
        self.check_context(len(turn.given) + turn.limit)

        async def ask(internal_errors: int) -> Completion:
            # llama.cpp fails on a sample that is not valid UTF-8, and would again with the same seed.
            number = int(np.random.SeedSequence([*seed, internal_errors]).generate_state(1)[0]) >> 1
            path = "/completion" if self._llama_cpp else "/v1/completions"
            reply = await self.connection.call(path, self._body(turn, top_k, number))
            with self._parsing():
                made = self._from_llama_cpp(reply, turn) if self._llama_cpp else self._from_openai(reply, turn)
            if made.states_file:
                made = replace(made, states=await take_states(made.states_file, turn.given, with_states))
            return made

        def attempt(internal_errors: int) -> Awaitable[Completion]:
            # An abandoned request would leave its file of hidden states behind.
            return self.connection.to_the_end(ask(internal_errors)) if self.extracts else ask(internal_errors)

        made = await self.connection.retrying(attempt)
        if self._first and made.model != self._first.model:
            raise ServerError(f"The server now serves {made.model}, not {self._first.model}. Start it as before.")
        # Not every server takes stop tokens.
        stop = next((count for count, token in enumerate(made.tokens, 1) if token in turn.stop), None)
        return replace(made, tokens=made.tokens[:stop], ended=True) if stop else made

    def _body(self, turn: Turn, top_k: int, seed: int) -> dict[str, Any]:
        """Every sampler is set, since servers have defaults of their own and take more from the model's config."""
        body = {"model": self.model, "prompt": [int(token) for token in turn.given], "max_tokens": turn.limit}
        body |= {"temperature": turn.temperature, "seed": seed, "top_p": 1}
        body |= {"presence_penalty": 0, "frequency_penalty": 0}
        if self._takes_extra_fields:
            body |= {"top_k": top_k if top_k < self.config.vocab_size else -1, "min_p": 0}
            if self._llama_cpp:
                body |= {"repeat_penalty": 1, "return_tokens": True}
            else:
                body |= {"repetition_penalty": 1, "return_token_ids": True, "stop_token_ids": sorted(turn.stop)}
        return body

    def _from_llama_cpp(self, reply: dict[str, Any], turn: Turn) -> Completion:
        self._check_tokens(reply["tokens"], reply["tokens_predicted"], reply["tokens_evaluated"], turn)
        return Completion(reply["tokens"], reply["stop_type"] == "eos", reply["content"], reply.get("model"))

    def _from_openai(self, reply: dict[str, Any], turn: Turn) -> Completion:
        choice, usage = reply["choices"][0], reply.get("usage") or {}
        if choice["finish_reason"] not in ("stop", "length"):  # vLLM aborts its requests when it shuts down
            raise Transient(f"a request ended with {choice['finish_reason']!r}")
        ended, text, tokens = choice["finish_reason"] == "stop", choice["text"], choice.get("token_ids")
        if tokens is None:
            tokens = self.tokenizer.encode(text, add_special_tokens=False)
            ended = (ended or not tokens) and len(tokens) < turn.limit
            tokens = [*tokens, self.tokenizer.eos_token_id] if ended else tokens[: turn.limit]
            return Completion(tokens, ended, text, reply.get("model"), exact=False)
        echoed = choice.get("prompt_token_ids")
        if echoed is not None and echoed != list(turn.given):
            raise self._invalid("it read other tokens than were sent")
        self._check_tokens(tokens, usage.get("completion_tokens"), usage.get("prompt_tokens"), turn)
        path = (reply.get("kv_transfer_params") or {}).get("hidden_states_path")
        return Completion(tokens, ended, text, reply.get("model"), states_file=Path(path) if path else None)

    def _check_tokens(self, tokens: list[int], written: int | None, read: int | None, turn: Turn) -> None:
        """`written` and `read` are the server's own counts."""
        if read not in (None, len(turn.given)):
            raise self._invalid(f"it read {read} tokens of a prompt of {len(turn.given)}")
        if not 0 < len(tokens) <= turn.limit or written not in (None, len(tokens)):
            raise self._invalid(f"it gave {len(tokens)} tokens and counted {written}, under a limit of {turn.limit}")
        if not all(isinstance(token, int) and 0 <= token < self.config.vocab_size for token in tokens):
            raise self._invalid(f"it gave tokens outside the vocabulary of {self.name}")

    def _choose_card(self, cards: list[dict[str, Any]], served_name: str | None) -> dict[str, Any]:
        wanted = served_name or split_revision(self.name)[0]
        named = [card for key in ("id", "root") for card in cards if card.get(key) == wanted]
        if named or (len(cards) == 1 and not served_name):
            return (named or cards)[0]
        raise ServerError(
            f"The server at {self.connection.url} has no model {wanted}. Give one of its own as --server_model: "
            f"{', '.join(card['id'] for card in cards[:20]) or 'it has none'}."
        )

    def _check_card(self, served: str, width: int | None) -> None:
        if width not in (None, self.config.hidden_size):
            raise self.other_model(f"{served} is {width} wide, not {self.config.hidden_size}")
        ours, theirs = (
            _letters(Path(name).name.removesuffix(".gguf")).lower() for name in (split_revision(self.name)[0], served)
        )
        if ours not in theirs and theirs not in ours:
            log.warning("The server calls its model %s. Make sure that it is %s.", served, self.name)

    def _probe(self) -> Completion:
        turn = Turn(self.tokenizer.encode(PROBE_TEXT), PROBE_TOKENS, temperature=0)
        try:
            made = self.connection.submit(self.complete(turn, 1, [0])).result()
        except Refused:
            if self._llama_cpp or not self._takes_extra_fields:
                raise
            self._takes_extra_fields = False
            return self._probe()
        ours = self.tokenizer.decode(made.tokens, skip_special_tokens=True)
        if not made.exact:
            log.warning("The server gives no token ids, so its text is encoded again, and some tokens will differ.")
        elif SequenceMatcher(None, _letters(ours), _letters(made.text)).ratio() < 0.6:
            raise self.other_model(f"the tokens of its {made.text!r} spell {ours!r} here")
        return made

    def other_model(self, evidence: str) -> ServerError:
        return ServerError(
            f"The server at {self.connection.url} does not serve {self.name}: {evidence}. Start it with that model, "
            "or give its model as --model_path."
        )

    def _invalid(self, fault: str) -> ServerError:
        return ServerError(
            f"The server at {self.connection.url} gave an invalid response: {fault}. Check that it is an "
            f"OpenAI-compatible server of {self.name}, and see its log."
        )

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise self._invalid(f"a field is missing or malformed ({error})") from None


def _letters(text: str) -> str:
    return re.sub("[^A-Za-z0-9]", "", text)
