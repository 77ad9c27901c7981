"""A real llama.cpp server on loopback."""

import os
import shlex
import shutil
import subprocess
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import forked
import httpx2
import pytest
from transformers import AutoTokenizer

from speculator.export.gguf.writing import write_base

# scripts/test.sh installs conda-forge's build. LLAMA_CPP_BIN names the folder of a newer one.
INSTALLED = os.environ.get("LLAMA_CPP_BIN") or Path(__file__).parents[2] / ".venv/llama.cpp/bin"


def program():
    found = shutil.which("llama-server", path=f"{INSTALLED}{os.pathsep}{os.environ['PATH']}")
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "llama-server is not on PATH. scripts/test.sh installs it where there is micromamba."
        )
    return found


class LlamaServer:
    start_seconds = 120

    def __init__(self, model_file, *flags):
        port = forked.free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", Path(model_file).with_suffix(f".{port}.log")
        self.command = [program(), "--model", model_file, "--host", "127.0.0.1", "--port", str(port), "--offline"]
        # With a cache in float32, its logits are transformers' own.
        self.command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--device", "none"]
        self.command += ["--threads", "1", "--parallel", "4", "--ctx-size", "2048", "--cache-ram", "0", *flags]

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)

    def rendered(self, question):
        """The prompt that it would give the model."""
        body = {"messages": [{"role": "user", "content": question}]}
        return httpx2.post(f"{self.url}/apply-template", json=body).json()["prompt"]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        deadline = time.monotonic() + self.start_seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx2.TransportError):
                if httpx2.get(f"{self.url}/health").is_success:
                    return self
            time.sleep(0.05)
        self.kill()
        pytest.fail(f"The server did not start:\n{self.log.read_text()}")

    def __exit__(self, *_):
        self.kill()


def write_gguf(name, path, precision="F32"):
    write_base(name, AutoTokenizer.from_pretrained(name), path, precision)
    return path


def printed(command, *flags):
    """The server that an export's command starts."""
    first, *words = shlex.split(command.splitlines()[-1])
    assert first == "llama-server" and words[0] == "--model"
    return LlamaServer(*words[1:], *flags)


@cache
def serves(kind):
    return kind in subprocess.run([program(), "--help"], capture_output=True, text=True).stdout
