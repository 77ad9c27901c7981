"""An engine that we start on loopback, and always stop."""

import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fms_fsdp.errors import UserError
from speculator.server.connection import Connection, ServerError, Transient
from speculator.server.load import DRAFTS, Batch, LoadedServer, Round
from speculator.server.race import WARM_UP
from speculator.settings.commands import SamplingSettings

POLL_SECONDS, DYING_SECONDS, WARM_UP_TOKENS = 0.1, 1, 8
# The engine is no rank of a training job, and needs no key on loopback.
WITHHELD = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|(VLLM|LLAMA)_API_KEY"
)
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}
# The first line that is like the first of these is the cause: later ones report its consequences.
CAUSES = r"Value error, .*", r"\b[\w.]*(Error|Exception): .*", r"(?i).*\b(error|failed|cannot|not compatible)\b.*"
ROUTINE = re.compile(r"\b(INFO|WARNING|DEBUG)\b|^[\d.]+ [IWD] ")
LONGEST_LINE = 400


class EngineFailure(UserError):
    def __init__(self, fault: str, log: Path) -> None:
        line = telling_line(log)
        self.cause = f"The engine {fault}. " + (f"Its log says: {line}" if line else "Its log is empty.")
        super().__init__(f"{self.cause} (see {log})")


@dataclass
class RunningEngine:
    server: LoadedServer
    process: subprocess.Popen[bytes]
    log: Path
    must_draft: bool = False

    def run(self, batch: Batch, sampling: SamplingSettings, concurrency: int, seconds: float) -> Round:
        """All of it within `seconds`."""
        self.server.connection.timeout = 2 * seconds
        try:
            made = self.server.run(batch, sampling, concurrency, seconds)
        except TimeoutError:
            raise self.failure(f"gave no answer in {seconds:.0f} s") from None
        except ServerError as error:
            raise self.failure(f"could not be asked ({error})") from None
        if made.failures:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(DYING_SECONDS)
            raise self.failure(f"failed at {made.failures[0].rstrip('.')}")
        return made

    def check_drafts(self, rounds: Sequence[Round]) -> None:
        """Engines skip a drafter that they cannot load, and serve without it."""
        if self.must_draft and not any(made.counts[DRAFTS] for made in rounds):
            raise EngineFailure("started, but drafted nothing", self.log)

    def failure(self, fault: str) -> EngineFailure:
        return _failure(self.process, self.log, fault)


@contextmanager
def running(
    command: Callable[[int], list[str]], log: Path, model: str | None, sampling: SamplingSettings, seconds: float
) -> Iterator[RunningEngine]:
    """`command` is given a port. The engine has `seconds` to start and to answer a first request."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    supervised = [sys.executable, "-I", str(Path(__file__).with_name("supervisor.py")), *command(port)]
    deadline = time.monotonic() + seconds
    with (
        log.open("wb") as output,
        # Leaving this closes the pipe, and waits. A session of its own keeps Ctrl-C from the supervisor.
        subprocess.Popen(
            supervised, stdin=subprocess.PIPE, stdout=output, stderr=output, env=_environment(), start_new_session=True
        ) as process,
        closing(Connection(f"127.0.0.1:{port}", seconds)) as connection,
    ):
        while not _is_ready(connection, deadline):
            if process.poll() is not None or time.monotonic() > deadline:
                raise _failure(process, log, f"was not ready in {seconds:.0f} s" if process.poll() is None else "")
            time.sleep(POLL_SECONDS)
        try:
            card = connection.model_cards()[0] | ({"id": model} if model else {})
        except ServerError as error:
            raise _failure(process, log, f"could not be asked ({error})") from None
        engine = RunningEngine(LoadedServer(connection, card), process, log)
        left = max(deadline - time.monotonic(), DYING_SECONDS)
        engine.run([(0, WARM_UP)], replace(sampling, max_new_tokens=WARM_UP_TOKENS), 1, left)
        yield engine


def _environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not WITHHELD.fullmatch(name)}
    if "LOCAL_RANK" in os.environ:  # a launcher has divided the cores among the ranks
        environment.pop("OMP_NUM_THREADS", None)
    return PRIVATE | environment


def _is_ready(connection: Connection, deadline: float) -> bool:
    with suppress(Transient, TimeoutError):
        health = connection.submit(connection.request("/health"))
        return not health.result(max(deadline - time.monotonic(), POLL_SECONDS)).is_server_error
    return False


def _failure(process: subprocess.Popen[bytes], log: Path, fault: str) -> EngineFailure:
    if (status := process.poll()) is not None:
        fault = f"ended with status {status}"
    return EngineFailure(fault, log)


def telling_line(log: Path) -> str:
    """That which names the cause of a failure, or else the last."""
    text = re.sub(r"\x1b\[[\d;]*m", "", log.read_text(errors="replace"))
    lines = [line[: 4 * LONGEST_LINE].strip() for line in text.splitlines() if line.strip()]
    unusual = [line for line in lines if not ROUTINE.search(line)]
    found = (
        match[0] for among in (unusual, lines) for cause in CAUSES for x in among if (match := re.search(cause, x))
    )
    return next(found, lines[-1] if lines else "")[:LONGEST_LINE]
