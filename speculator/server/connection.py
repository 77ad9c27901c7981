"""HTTP to a server that may be slow, restarting or rate-limiting. Requests run on an event loop in its own thread."""

import asyncio
import ipaddress
import itertools
import logging
import os
import random
import re
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import httpx2

from fms_fsdp.errors import UserError
from speculator.training.traces.runner import RunnerError

T = TypeVar("T")
log = logging.getLogger(__name__)
# Not OPENAI_API_KEY: many users have that set, and it is not meant for this server.
KEY_VARIABLE = "SPECULATOR_API_KEY"
KEY_VARIABLES = {"--server": KEY_VARIABLE, "--baseline_server": "SPECULATOR_BASELINE_API_KEY"}
CONNECT_SECONDS, FIRST_PAUSE, LONGEST_PAUSE, SECONDS_BETWEEN_WARNINGS = 20, 0.1, 10, 60
CLOSING_SECONDS = 30
# Unless the user says otherwise, a server may be silent or busy for so many seconds, and down for so many.
TIMEOUT, DOWN_TIMEOUT = 600.0, 30.0
BUSY = 429, 503
ENGINES = {"llamacpp": "llama.cpp", "vllm": "vLLM", "sglang": "SGLang"}


class ServerError(RunnerError):
    """The server cannot be used as it is."""


class Refused(ServerError):
    """The server found the request invalid."""


class Transient(Exception):
    """A failure that may pass."""

    def __init__(self, reason: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.status, self.retry_after = status, retry_after


def neutral_sampling(engine: str | None) -> dict[str, Any]:
    """Greedy, with every sampler off: servers have defaults of their own, and take more from the model's config."""
    fields = {"temperature": 0.0, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
    penalty = "repeat_penalty" if engine == "llama.cpp" else "repetition_penalty"
    return fields | {"top_k": -1, "min_p": 0, penalty: 1} if engine else fields


def root_url(typed: str, flag: str = "--server") -> str:
    """The server's root, from any form in which its address is commonly written."""
    typed = typed.strip()
    try:
        url = httpx2.URL(typed if "://" in typed else f"http://{typed}")
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.userinfo or url.query:  # the run folder keeps the settings
        raise UserError(f"{flag} must hold no password or query. Put an API key in {KEY_VARIABLES[flag]}.")
    if url.scheme not in ("http", "https") or not re.search("[a-z.:]", url.host) or not 0 < (url.port or 80) < 2**16:
        raise UserError(f"{flag} is not an HTTP address. Write it like {flag}=http://localhost:8000.")
    return re.sub(r"(/v1(/models|(/chat)?/completions)?)?/*$", "", str(url.copy_with(fragment=None)), count=1)


def _is_this_machine(host: str) -> bool:
    if host.rstrip(".").rpartition(".")[2] == "localhost" or host == socket.gethostname().lower():
        return True
    with suppress(OSError, ValueError):  # behind a proxy, other machines' names need not resolve
        address = ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0])
        address = getattr(address, "ipv4_mapped", None) or address
        return address.is_loopback or address.is_unspecified
    return False


class Connection:
    def __init__(self, url: str, timeout: float | None, flag: str = "--server") -> None:
        self.url, self.timeout, self.flag = root_url(url, flag), timeout or TIMEOUT, flag
        self._down_timeout = timeout or DOWN_TIMEOUT
        # Until then only a busy server is retried, so that a mistake in the set-up is reported at once.
        self.established = False
        self._key = os.environ.get(KEY_VARIABLES[flag], "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLES[flag]} holds a character that no API key has. Set it again.")
        # An idle connection holds one of llama.cpp's threads, and costs little to open beside a generation.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            limits=limits,
            # A client that is given its transport takes no proxy from the environment.
            transport=httpx2.AsyncHTTPTransport(limits=limits) if _is_this_machine(httpx2.URL(self.url).host) else None,
        )
        self._last_answer = self._last_warning = float("-inf")
        self._must_end: set[asyncio.Task[Any]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        """Abandon the requests under way."""

        async def cancel_all() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                self._loop.call_later(CLOSING_SECONDS if task in self._must_end else 0, task.cancel)
            await asyncio.gather(*others, return_exceptions=True)
            await self._client.aclose()

        self.submit(cancel_all()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def to_the_end(self, work: Coroutine[Any, Any, T]) -> T:
        """The work goes on even if its result is no longer wanted."""
        task = asyncio.create_task(work)
        self._must_end.add(task)
        task.add_done_callback(self._must_end.discard)
        return await asyncio.shield(task)

    def model_cards(self) -> list[dict[str, Any]]:
        cards = self.submit(self.retrying(lambda _: self.call("/v1/models"))).result().get("data")
        if not (cards and isinstance(cards, list) and all(isinstance(card, dict) and "id" in card for card in cards)):
            raise ServerError(f"{self.url} lists no models. Give an OpenAI-compatible server.")
        return cards

    def model_card(self, served_name: str | None, own_name: str | None = None) -> dict[str, Any]:
        """The server's entry for the model of either name, or for its only one."""
        cards, wanted = self.model_cards(), served_name or own_name
        named = [card for key in ("id", "root") for card in cards if wanted and card.get(key) == wanted]
        if named or (len(cards) == 1 and not served_name):
            return (named or cards)[0]
        listed = ", ".join(str(card["id"]) for card in cards[:20])
        raise ServerError(f"Give one of the models of {self.url} as --server_model: {listed}.")

    async def request(self, path: str, body: dict[str, Any] | None = None) -> httpx2.Response:
        """One attempt: a POST of `body`, or a GET."""
        try:
            return await self._client.request("POST" if body else "GET", self.url + path, json=body)
        except httpx2.RequestError as error:
            raise Transient(str(error) or type(error).__name__) from None

    async def call(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """The same, for a response in JSON."""
        response = await self.request(path, body)
        status = response.status_code
        if response.is_success:
            with suppress(ValueError, TypeError, RecursionError):
                return dict(response.json())
        # Servers quote a key that they reject.
        text = response.text.replace(self._key, "[key]") if self._key else response.text
        said = f"HTTP {status} for {path}: {' '.join(text[:300].split())!r}"
        if status in (408, 429) or response.is_server_error:
            asked = response.headers.get("Retry-After", "")
            raise Transient(said, status, float(asked) if asked.isdecimal() else 0)
        if status in (401, 403):
            raise ServerError(f"The server at {self.url} gave {said}. Put its API key in {KEY_VARIABLES[self.flag]}.")
        raise (Refused if status in (400, 422) else ServerError)(
            f"The server at {self.url} gave {said}. Check that {self.flag} names an OpenAI-compatible server of this "
            "model, and see its log."
        )

    async def retrying(self, attempt: Callable[[int], Awaitable[T]]) -> T:
        """Try until the server has answered nothing for `timeout` since this first failed.

        `attempt` is told how many earlier ones ended in an internal error, which the request itself may have caused.
        """
        first_failure, internal_errors = float("inf"), 0
        for count in itertools.count():
            try:
                result = await self._while_answering(attempt(internal_errors))
            except Transient as failure:
                first_failure = min(first_failure, time.monotonic())
                internal_errors += failure.status == 500
                await self._pause(failure, count, max(first_failure, self._last_answer))
            else:
                break
        self._last_answer = time.monotonic()
        return result

    async def _while_answering(self, attempt: Awaitable[T]) -> T:
        """A request may stand long in the server's queue, so it times out only once the others stall too."""
        task, start = asyncio.ensure_future(attempt), time.monotonic()
        try:
            while not task.done():
                left = max(start, self._last_answer) + self.timeout - time.monotonic()
                if left <= 0:
                    raise Transient(f"no answer in {self.timeout:g} s")
                await asyncio.wait([task], timeout=left)
            return task.result()
        finally:
            task.cancel()

    async def _pause(self, failure: Transient, count: int, since: float) -> None:
        timeout = self.timeout if failure.status in BUSY else min(self.timeout, self._down_timeout)
        now, deadline = time.monotonic(), since + timeout
        if not self.established and failure.status not in BUSY:
            raise ServerError(f"Cannot use the server at {self.url}: {failure}. Check {self.flag}, and that it is up.")
        if now >= deadline:
            raise ServerError(
                f"The server at {self.url} has failed for {timeout:g} s: {failure}. Start it again or raise "
                "--server_timeout, then run the same command to go on."
            )
        if now - self._last_warning > SECONDS_BETWEEN_WARNINGS:
            self._last_warning = now
            log.warning("The server at %s failed (%s). Retrying for up to %g s.", self.url, failure, timeout)
        backoff = min(FIRST_PAUSE * 2 ** min(count, 16), LONGEST_PAUSE) * random.uniform(0.5, 1)
        await asyncio.sleep(min(max(backoff, failure.retry_after), deadline - now))
