"""Sending prompts to a server as its users would, and timing the answers. A timed request is never sent twice."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from fms_fsdp.data.prompts import Prompt
from fms_fsdp.data.rows.examples import Chat, Message
from speculator.server.connection import Connection, Refused, ServerError, Transient
from speculator.server.counters import DRAFTS, Counts, from_metrics, from_response
from speculator.settings.commands import BenchConfig

MESSAGE_FIELDS = "role", "content", "reasoning_content", "tool_call_id", "name"
WRITTEN_FIELDS = "reasoning", "reasoning_content", "content"
ENGINES = {"llamacpp": "llama.cpp", "vllm": "vLLM", "sglang": "SGLang"}
# vLLM updates its counters just after it has answered.
SETTLING_SECONDS = 0.05


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    seconds: float
    counts: Counts


@dataclass(frozen=True)
class Round:
    """Some prompts, sent to one server together."""

    replies: list[Reply]
    failures: list[str]
    seconds: float
    counts: Counts

    @property
    def tokens(self) -> int:
        return sum(reply.tokens for reply in self.replies)


class LoadedServer:
    def __init__(self, connection: Connection, config: BenchConfig) -> None:
        self.connection, self.config = connection, config
        listing = connection.submit(connection.retrying(lambda _: connection.call("/v1/models"))).result()
        try:
            cards = {card["id"]: card for card in listing["data"]}
        except (LookupError, TypeError):
            raise ServerError(f"{connection.url} lists no models. Give an OpenAI-compatible server.") from None
        self.model = config.server_model or next(iter(cards), "")
        if self.model not in cards or (len(cards) > 1 and not config.server_model):
            raise ServerError(
                f"Give a model of {connection.url} as --server_model: {', '.join(cards) or 'it has none'}."
            )
        self.engine = ENGINES.get(cards[self.model].get("owned_by"))
        # vLLM gives the weights' place as `root`. A hub name and a folder of the same model end alike.
        self.names = {PurePath(str(x)).name.lower() for x in (self.model, cards[self.model].get("root")) if x}

    def run(self, prompts: Sequence[tuple[int, Prompt]], concurrency: int) -> Round:
        """Prompts come with their numbers, which seed them."""
        return self.connection.submit(self._run(prompts, concurrency)).result()

    async def _run(self, prompts: Sequence[tuple[int, Prompt]], concurrency: int) -> Round:
        waiting, replies, failures = iter(prompts), {}, []

        async def client() -> None:
            for number, prompt in waiting:
                try:
                    replies[number] = await asyncio.wait_for(self._ask(prompt, number), self.config.server_timeout)
                except (Transient, Refused) as error:
                    failures.append(f"prompt {number + 1}: {error}")
                except TimeoutError:
                    failures.append(f"prompt {number + 1}: no answer in {self.config.server_timeout:g} s")

        before, start = await self._metrics(), time.perf_counter()
        await asyncio.gather(*(client() for _ in range(concurrency)))
        seconds = time.perf_counter() - start
        await asyncio.sleep(SETTLING_SECONDS)
        after = await self._metrics()
        if (before is None) != (after is None):
            failures.append("its counters could not be read")
        counts = (after or Counter()) - (before or Counter())
        counts = counts if counts[DRAFTS] else sum((reply.counts for reply in replies.values()), Counter())
        return Round([replies[number] for number in sorted(replies)], failures, seconds, counts)

    async def _metrics(self) -> Counts | None:
        try:
            return from_metrics(await asyncio.wait_for(self.connection.page("/metrics"), self.config.server_timeout))
        except (Transient, TimeoutError, ValueError, LookupError):  # which a server need not have
            return None

    async def _ask(self, prompt: Prompt, number: int) -> Reply:
        config, chat = self.config, prompt.content
        body = {"model": self.model, "max_tokens": config.max_new_tokens, "seed": (config.seed + number) % 2**31}
        if not isinstance(chat, Chat):
            path, body["prompt"] = "/v1/completions", list(chat)
        elif config.raw or chat.raw:
            path, body["prompt"] = "/v1/completions", prompt.text
        else:
            path, body["messages"] = "/v1/chat/completions", [_as_sent(message) for message in chat.messages]
            tools = [tool | {"function": _without_nulls(tool["function"])} for tool in chat.tools or ()]
            body |= {name: x for name, x in {"tools": tools, "chat_template_kwargs": chat.kwargs}.items() if x}
        start = time.perf_counter()
        reply = await self.connection.call(path, body | self._sampling())
        seconds = time.perf_counter() - start
        try:
            choice, tokens = reply["choices"][0], int(reply["usage"]["completion_tokens"])
            if choice["finish_reason"] not in ("stop", "length", "tool_calls") or tokens < 1:
                raise Transient(f"it ended with {choice['finish_reason']!r} after {tokens} tokens")
            parts = [choice["text"]] if "text" in choice else map(choice["message"].get, WRITTEN_FIELDS)
            return Reply("".join(filter(None, parts)), tokens, seconds, from_response(reply))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Transient(f"a field of the response is missing or malformed ({error})") from None

    def _sampling(self) -> dict[str, Any]:
        """Without --generation_config every sampler is set, so that this measures what `evaluate` does."""
        config = self.config
        given = {"temperature": config.temperature, "top_p": config.top_p, "top_k": config.top_k}
        fields: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        if not config.generation_config:
            fields = {"temperature": 0, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0} | fields
            if self.engine:
                penalty = "repeat_penalty" if self.engine == "llama.cpp" else "repetition_penalty"
                fields = {"top_k": -1, "min_p": 0, penalty: 1} | fields
            if self.engine == "llama.cpp" and config.temperature:  # which otherwise applies the temperature last
                fields["samplers"] = ["top_k", "temperature", "top_p"]
        if fields.get("top_k") == 0:
            fields["top_k"] = -1
        own = {"llama.cpp": {"cache_prompt": False}, "SGLang": {"return_spec_tokens_details": True}}
        return fields | own.get(self.engine or "", {})


def _without_nulls(function: dict[str, Any]) -> dict[str, Any]:
    """vLLM fills those in for its template, and other servers may refuse them."""
    return {name: value for name, value in function.items() if value is not None}


def _as_sent(message: Message) -> dict[str, Any]:
    sent = {name: message[name] for name in MESSAGE_FIELDS if name in message}
    for number, call in enumerate(message.get("tool_calls", ())):
        arguments = call["function"]["arguments"]
        function = call["function"] | {"arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
        sent.setdefault("tool_calls", []).append({"id": f"call{number:05}", **call, "function": function})
    return sent
