"""vLLM's `extract_hidden_states`: the command that turns it on, and the files that it leaves."""

import asyncio
import fcntl
import json
import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from safetensors import SafetensorError, safe_open
from torch import Tensor

from fms_fsdp.base.trace import FINAL
from speculator.engines.served import Served
from speculator.engines.vllm import Vllm
from speculator.server.connection import ServerError, Transient

LOCK_POLL_SECONDS = 0.005


def layer_id(layer: int, block_count: int) -> int:
    """vLLM numbers layers as we do. One past the last is that block's output, before the final norm."""
    return block_count if layer == FINAL else layer


def serve_command(name: str, ids: Iterable[int], folder: Path, trust_remote_code: bool = False) -> str:
    """Neither vLLM's files nor its API say which layers it extracts, so the folder is named after them."""
    ids = sorted(set(ids))
    speculative = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": ids}},
    }
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": str(folder / "-".join(["layers", *map(str, ids)]))},
    }
    words = Vllm.usual().command(Served.named(name, trust_remote_code=trust_remote_code))
    words += ["--no-enable-prefix-caching"]  # with it, some releases leave out the states of a cached prefix
    words += ["--speculative-config", json.dumps(speculative), "--kv-transfer-config", json.dumps(transfer)]
    return shlex.join(words)


def layers_named_by(folder: Path) -> tuple[int, ...]:
    return tuple(map(int, folder.name.split("-")[1:])) if re.fullmatch(r"layers(-\d+)+", folder.name) else ()


async def take_states(path: Path, prompt: Sequence[int], answer: Sequence[int], wanted: bool) -> Tensor | None:
    """The states in a request's file, as [tokens, layers, width]. vLLM leaves the file for its client to delete."""
    lock = path.with_name(f"{path.name}.lock")
    try:
        with lock.open("rb") as held:
            await _written(held)
            if not path.exists():
                lock.unlink()
                raise Transient(
                    f"it failed to write hidden states to {path.parent}, as its own log will show. vLLM's CPU build "
                    "cannot extract them, and otherwise that folder may be full"
                )
            states = await asyncio.to_thread(_read, path, prompt, answer, wanted)
        path.unlink()
        lock.unlink()
    except (FileNotFoundError, SafetensorError) as error:
        raise Transient(
            f"its hidden states cannot be read ({error}). The trainer must see {path.parent} under the same path, "
            "and it must have free space"
        ) from None
    except OSError as error:
        raise ServerError(
            f"Cannot take the server's hidden states: {error}. The trainer must be able to lock, read and delete the "
            f"files in {path.parent}."
        ) from None
    return states


async def _written(lock: BinaryIO) -> None:
    """The response can come before the write ends. Not filelock, which needs write access to the lock file."""
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        await asyncio.sleep(LOCK_POLL_SECONDS)


def _read(path: Path, prompt: Sequence[int], answer: Sequence[int], wanted: bool) -> Tensor | None:
    with safe_open(path, "pt") as file:
        # This also keeps us from deleting a file that was not written for this request.
        if file.get_tensor("token_ids").tolist() not in ([*prompt], [*prompt, *answer[:-1]]):
            raise ServerError(
                f"{path} holds the hidden states of other tokens than were sent. Start the server with the command "
                "that `speculator vllm` prints."
            )
        return file.get_tensor("hidden_states").clone() if wanted else None
