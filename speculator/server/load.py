"""Sending prompts to a server as its users would, timing the answers, and reading its own count of its drafts."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from fms_fsdp.data.prompts import Prompt
from fms_fsdp.data.rows.examples import Chat, Message
from speculator.server.connection import ENGINES, Connection, Refused, Transient, neutral_sampling
from speculator.settings.commands import SamplingSettings

MESSAGE_FIELDS = "role", "content", "reasoning_content", "tool_call_id", "name"
GENERATED_FIELDS = "reasoning", "reasoning_content", "content"
# vLLM updates its counters just after it has answered.
SETTLING_SECONDS = 0.05
Batch = Sequence[tuple[int, Prompt]]  # with their numbers, which seed them
# Of drafts, draft tokens and accepted tokens. A number counts the drafts whose token at that position was accepted.
Counts = Counter[str | int]
DRAFTS, DRAFTED, ACCEPTED = "drafts", "draft_tokens", "accepted_tokens"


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
    def __init__(self, connection: Connection, card: dict[str, Any]) -> None:
        """`card` is the server's entry for the model."""
        self.connection = connection
        self.model: str = card["id"]
        self.engine = ENGINES.get(str(card.get("owned_by")))
        # vLLM gives the weights' place as `root`. A hub name and a folder of the same model end alike.
        self.names = {PurePath(str(name)).name.lower() for name in (self.model, card.get("root")) if name}

    def run(
        self, prompts: Batch, config: SamplingSettings, concurrency: int = 1, seconds: float | None = None
    ) -> Round:
        """Raises TimeoutError after `seconds`. A timed request is never sent twice."""
        return self.connection.submit(self._run(prompts, config, concurrency)).result(seconds)

    async def _run(self, prompts: Batch, config: SamplingSettings, concurrency: int) -> Round:
        waiting = iter(prompts)
        replies, failures = {}, []

        async def client() -> None:
            for number, prompt in waiting:
                try:
                    replies[number] = await asyncio.wait_for(self._ask(prompt, number, config), self.connection.timeout)
                except (Transient, Refused) as error:
                    failures.append(f"prompt {number + 1}: {error}")
                except TimeoutError:
                    failures.append(f"prompt {number + 1}: no answer in {self.connection.timeout:g} s")

        before = await self._metrics()
        start = time.perf_counter()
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
            response = await asyncio.wait_for(self.connection.request("/metrics"), self.connection.timeout)
            return _from_metrics(response.text) if response.is_success else None
        except (Transient, TimeoutError, ValueError, LookupError):  # which a server need not have
            return None

    async def _ask(self, prompt: Prompt, number: int, config: SamplingSettings) -> Reply:
        chat = prompt.content
        body = {"model": self.model, "max_tokens": config.max_new_tokens, "seed": (config.seed + number) % 2**31}
        if not isinstance(chat, Chat):
            path, body["prompt"] = "/v1/completions", list(chat)
        elif config.raw or chat.raw:
            path, body["prompt"] = "/v1/completions", prompt.text
        else:
            path, body["messages"] = "/v1/chat/completions", [_as_sent(message) for message in chat.messages]
            tools = [tool | {"function": _without_nulls(tool["function"])} for tool in chat.tools or ()]
            body |= {name: x for name, x in {"tools": tools, "chat_template_kwargs": chat.kwargs}.items() if x}
            if tools and self.engine == "vLLM":  # it refuses the default without a parser, and shows the tools anyway
                body["tool_choice"] = "none"
        start = time.perf_counter()
        reply = await self.connection.call(path, body | self._sampling(config))
        seconds = time.perf_counter() - start
        try:
            choice, tokens = reply["choices"][0], int(reply["usage"]["completion_tokens"])
            if choice["finish_reason"] not in ("stop", "length", "tool_calls") or tokens < 1:
                raise Transient(f"it ended with {choice['finish_reason']!r} after {tokens} tokens")
            parts = [choice["text"]] if "text" in choice else map(choice["message"].get, GENERATED_FIELDS)
            return Reply("".join(filter(None, parts)), tokens, seconds, _from_response(reply))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Transient(f"a field of the response is missing or malformed ({error})") from None

    def _sampling(self, config: SamplingSettings) -> dict[str, Any]:
        """Without --generation_config every sampler is set, so that this measures what `evaluate` does."""
        fields = {} if config.generation_config else neutral_sampling(self.engine)
        given = {"temperature": config.temperature, "top_p": config.top_p, "top_k": config.top_k}
        fields |= {name: value for name, value in given.items() if value is not None}
        if self.engine == "llama.cpp" and config.temperature and not config.generation_config:
            fields["samplers"] = ["top_k", "temperature", "top_p"]  # it would apply the temperature last
        if fields.get("top_k") == 0:
            fields["top_k"] = -1
        own = {"llama.cpp": {"cache_prompt": False}, "SGLang": {"return_spec_tokens_details": True}}
        return fields | own.get(self.engine or "", {})


def _without_nulls(function: dict[str, Any]) -> dict[str, Any]:
    """vLLM fills those in for its template, and other servers may refuse them."""
    return {name: value for name, value in function.items() if value is not None}


def _as_sent(message: Message) -> dict[str, Any]:
    sent = {name: message[name] for name in MESSAGE_FIELDS if name in message}
    if "media" in message:
        sent["content"] = [
            {"type": "text", "text": x}
            if isinstance(x, str)
            else {"type": "image_url", "image_url": {"url": x.data_url()}}
            for x in message["media"]
        ]
    for number, call in enumerate(message.get("tool_calls", ())):
        arguments = call["function"]["arguments"]
        function = call["function"] | {"arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
        sent.setdefault("tool_calls", []).append({"id": f"call{number:05}", **call, "function": function})
    return sent


def _from_metrics(text: str) -> Counts:
    """vLLM's and llama.cpp's /metrics, over all of a server's ranks. They name these alike."""
    counts: Counts = Counter()
    lines = "".join(line for line in text.splitlines(keepends=True) if ":spec_decode_num_" in line and line[0] != "#")
    for sample in (sample for family in text_string_to_metric_families(lines) for sample in family.samples):
        name = sample.name.partition(":spec_decode_num_")[2]
        if name == f"{ACCEPTED}_per_pos_total":
            counts[int(sample.labels["position"])] += int(sample.value)
        elif name.removesuffix("_total") in (DRAFTS, DRAFTED, ACCEPTED):
            counts[name.removesuffix("_total")] += int(sample.value)
    return counts


def _from_response(reply: dict[str, Any]) -> Counts:
    """SGLang's, and llama.cpp's without --metrics."""
    if details := (reply.get("sglext") or {}).get("spec_tokens_details"):
        passes = details.get("spec_correct_drafts_histogram") or []  # by how many drafts they accepted
        counts: Counts = Counter({position: sum(passes[position + 1 :]) for position in range(len(passes) - 1)})
        keys = {DRAFTS: "spec_verify_ct", DRAFTED: "spec_num_proposed_drafts", ACCEPTED: "spec_num_correct_drafts"}
        counts.update({name: int(details[key]) for name, key in keys.items()})
        return counts
    timings = reply.get("timings") or {}
    if not timings.get("draft_n"):
        return Counter()
    # The prefill gives the first token, and each verification one more than it accepted.
    accepted = int(timings["draft_n_accepted"])
    passes = max(int(timings["predicted_n"]) - 1 - accepted, 1)
    return Counter({DRAFTS: passes, DRAFTED: int(timings["draft_n"]), ACCEPTED: accepted})
