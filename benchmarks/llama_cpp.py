"""llama.cpp's server as a peer: the model in F16, on as many threads as ours."""

import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx2
import torch

from benchmarks.setting import Setting
from fms_fsdp.base.generation import Request
from speculator.decoding.decoder import Sampling
from speculator.export.gguf.writing import write_base


@dataclass(frozen=True)
class LlamaCpp:
    client: httpx2.Client
    slots: int

    def decode(self, prompt: list[int], sampling: Sampling) -> list[int]:
        return self._complete(prompt, sampling.max_new_tokens, temperature=sampling.temperature, cache_prompt=False)[0]

    def count_targets(self, requests: Sequence[Request], top_k: int) -> int:
        """Write these documents of the corpus, all slots at once."""

        def write(request: Request) -> int:
            text, targets = [], 0
            for turn in request.turns:
                text += turn.given
                new, ended = self._complete(
                    text, turn.limit, temperature=turn.temperature, top_k=top_k, top_p=1, min_p=0
                )
                text, targets = text + new[: len(new) - ended], targets + turn.counts * len(new)
            return targets

        with ThreadPoolExecutor(self.slots) as threads:
            return sum(threads.map(write, requests))

    def _complete(self, prompt: list[int], limit: int, **how: float) -> tuple[list[int], bool]:
        """The new tokens, and whether the last ends the text. A sample that is not UTF-8 gives none."""
        body = {"prompt": prompt, "n_predict": limit, "return_tokens": True, **how}
        reply = self.client.post("/completion", json=body).json()
        return reply.get("tokens", []), reply.get("stop_type") == "eos"


@contextmanager
def llama_cpp(setting: Setting, program: str, slots: int = 1, context: int = 2048) -> Iterator[LlamaCpp]:
    """`program` is a llama-server, and each of its slots holds `context` tokens."""
    if not (model := setting.folder / "base.gguf").exists():
        write_base(setting.model_path, setting.tokenizer, model)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags = {"model": model, "port": port, "threads": torch.get_num_threads(), "parallel": slots}
    flags |= {"host": "127.0.0.1", "ctx-size": slots * context, "cache-ram": 0}
    command = [program, *(word for name, value in flags.items() for word in (f"--{name}", str(value)))]
    log = setting.folder / "llama-server.log"
    with log.open("w") as output, httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=None) as client:
        server = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            while not _is_ready(client):
                if server.poll() is not None:
                    raise SystemExit(f"{program} did not start. See {log}.")
                time.sleep(0.1)
            yield LlamaCpp(client, slots)
        finally:
            server.kill()
            server.wait()


def _is_ready(client: httpx2.Client) -> bool:
    with suppress(httpx2.TransportError):
        return client.get("/health").is_success
    return False
