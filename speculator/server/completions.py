"""Token ids in, token ids out, through an OpenAI-compatible server."""

import asyncio
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fms_fsdp.base.generation import Turn
from fms_fsdp.base.loading.names import split_revision
from fms_fsdp.data.stream.images import has_images
from speculator.server.connection import ENGINES, Connection, Refused, ServerError, Transient, neutral_sampling
from speculator.server.state_files import take_states
from speculator.server.throttle import Throttle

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
    states: Tensor | None = None  # of the prompt, or of all but the last token: [tokens, layers, width]


class Server:
    """Opening it finds the model, how the server is best asked, and whether it extracts hidden states."""

    def __init__(self, connection: Connection, name: str, config: Any, tokenizer: Any, served_name: str | None) -> None:
        self.connection, self.name, self.config, self.tokenizer = connection, name, config, tokenizer
        card = connection.model_card(served_name, split_revision(name)[0])
        self.model: str = card["id"]
        with self._parsing():
            meta = card.get("meta") or {}
            self.context_length = int(card.get("max_model_len") or meta.get("n_ctx") or 2**31)
            if meta.get("n_embd") not in (None, config.hidden_size):
                raise self.other_model(f"{self.model} is {meta['n_embd']} wide, not {config.hidden_size}")
        # A server that does not say what it is is asked as vLLM is, until it refuses that.
        self._engine: str | None = ENGINES.get(str(card.get("owned_by")), "vLLM")
        self._answers_as: str | None = None
        self.states_folder: Path | None = None
        self.throttle = Throttle(connection)
        self.drafts = connection.submit(self._has_drafter()).result()
        first = self._probe()
        self._answers_as = first.model
        self.states_folder = first.states_file.parent if first.states_file else None
        self.drafts &= not self.extracts  # which is a speculative method too
        connection.established = True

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
        if has_images(turn.given):
            raise ServerError(
                "The data has images, whose hidden states no server gives for token ids. Start it without extraction, "
                "so that the trainer loads the model."
            )

        async def ask(internal_errors: int) -> Completion:
            # llama.cpp fails on a sample that is not valid UTF-8, and would again with the same seed.
            number = int(np.random.SeedSequence([*seed, internal_errors]).generate_state(1)[0]) >> 1
            body = neutral_sampling(self._engine) | {"temperature": turn.temperature, "seed": number}
            body |= {"model": self.model, "prompt": [int(token) for token in turn.given], "max_tokens": turn.limit}
            if with_states and self.extracts and turn.limit > 1:
                body["kv_transfer_params"] = {"include_output_tokens": True}
            # vLLM 0.32 has died in its top-k code while it verified drafts.
            if self._engine and top_k < self.config.vocab_size and not self.drafts:
                body["top_k"] = top_k
            with self._parsing():
                made = await (self._ask_llama_cpp if self._engine == "llama.cpp" else self._ask_openai)(body, turn)
            if made.states_file:
                return replace(made, states=await take_states(made.states_file, turn.given, made.tokens, with_states))
            return made

        async def in_turn(internal_errors: int) -> Completion:
            async with self.throttle.place() as start:
                # An abandoned request would leave its file of hidden states behind.
                made = await (self.connection.to_the_end if self.extracts else asyncio.create_task)(
                    ask(internal_errors)
                )
                self.throttle.answered(start, len(turn.given), len(made.tokens))
            return made

        made = await self.connection.retrying(in_turn)
        if self._answers_as not in (None, made.model):
            raise ServerError(f"The server now serves {made.model}, not {self._answers_as}. Start it as before.")
        # Not every server takes stop tokens.
        stop = next((count for count, token in enumerate(made.tokens, 1) if token in turn.stop), None)
        return replace(made, tokens=made.tokens[:stop], ended=True) if stop else made

    async def _ask_llama_cpp(self, body: dict[str, Any], turn: Turn) -> Completion:
        """It gives token ids only on its own endpoint, which takes the same fields."""
        reply = await self.connection.call("/completion", body | {"return_tokens": True})
        self._check_tokens(reply["tokens"], reply["tokens_predicted"], reply["tokens_evaluated"], turn)
        return Completion(reply["tokens"], reply["stop_type"] == "eos", reply["content"], reply.get("model"))

    async def _ask_openai(self, body: dict[str, Any], turn: Turn) -> Completion:
        own = {"return_token_ids": True, "stop_token_ids": sorted(turn.stop)} if self._engine else {}
        reply = await self.connection.call("/v1/completions", body | own)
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

    def _check_tokens(self, tokens: list[int], generated: int | None, read: int | None, turn: Turn) -> None:
        """`generated` and `read` are the server's own counts."""
        if read not in (None, len(turn.given)):
            raise self._invalid(f"it read {read} tokens of a prompt of {len(turn.given)}")
        if not 0 < len(tokens) <= turn.limit or generated not in (None, len(tokens)):
            raise self._invalid(f"it gave {len(tokens)} tokens and counted {generated}, under a limit of {turn.limit}")
        if not all(isinstance(token, int) and 0 <= token < self.config.vocab_size for token in tokens):
            raise self._invalid(f"it gave tokens outside the vocabulary of {self.name}")

    async def _has_drafter(self) -> bool:
        with suppress(Transient, TimeoutError):  # a server need not have metrics
            response = await asyncio.wait_for(self.connection.request("/metrics"), self.connection.timeout)
            return ":spec_decode_num_" in response.text and self._engine == "vLLM"
        return False

    def _probe(self) -> Completion:
        turn = Turn(self.tokenizer.encode(PROBE_TEXT), PROBE_TOKENS, temperature=0)
        try:
            made = self.connection.submit(self.complete(turn, 1, [0])).result()
        except Refused:
            if self._engine in (None, "llama.cpp"):
                raise
            self._engine = None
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
