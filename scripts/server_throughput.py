"""Time writing a corpus through --server, beside a bare concurrent client that sends the same requests.

    python scripts/server_throughput.py --model_path=MODEL --server=URL --corpus_tokens=N

It takes the flags of `train`. Our time includes getting the hidden states and storing the shards.
"""

import asyncio
import sys
import tempfile
import time
from functools import partial
from typing import Any

import httpx2

from fms_fsdp.base.trace import FINAL
from fms_fsdp.data.stream.shards import read_shard
from fms_fsdp.mesh import join_world
from fms_fsdp.options import parse
from fms_fsdp.terminal import take_terminal
from speculator.cli import read_flags
from speculator.commands.opening import describe_base, open_base
from speculator.commands.runners import choose_runner, open_server
from speculator.server.connection import root_url
from speculator.settings.train import TrainConfig
from speculator.storage.run_folder import RunFolder
from speculator.training.plan.run_plan import Plan
from speculator.training.start import choose_start
from speculator.training.traces.training_data import TrainingData

Call = tuple[str, dict[str, Any]]  # a path and a body


def tokens_of(reply: dict[str, Any]) -> list[int]:
    return reply.get("tokens") or reply["choices"][0]["token_ids"]


def write_corpus(config: TrainConfig) -> tuple[float, int, list[Call], int]:
    """The seconds, the corpus's tokens, the calls that it came from, and the tokens that those sampled."""
    folder, exchanges = RunFolder.of(config), []
    with open_server(config) as server, join_world(config.device) as world, folder.claimed(world):
        assert server is not None, "--server is needed"
        plan = Plan(config, folder, world)
        base = describe_base(plan.config, world)
        runner = choose_runner(config, server, partial(open_base, plan.config, world), world, base)
        data = TrainingData(base, runner, world, (FINAL, *choose_start(base, plan.config, config).taps), plan, folder)
        call = server.connection.call

        async def recorded(path: str, body: dict[str, Any]) -> dict[str, Any]:
            exchanges.append((path, body, tokens := []))
            reply = await call(path, body)
            tokens += tokens_of(reply)
            return reply

        server.connection.call, start = recorded, time.perf_counter()
        data.corpus()
        seconds = time.perf_counter() - start
    documents = [document["tokens"].tolist() for path in folder.corpus.glob("*.arrow") for document in read_shard(path)]
    # What was asked ahead and never stored counts as time, and not as tokens.
    texts = [(path, body, tokens, body["prompt"] + tokens[:-1]) for path, body, tokens in exchanges if tokens]
    used = [made for *made, text in texts if any(document[: len(text)] == text for document in documents)]
    return seconds, sum(map(len, documents)), [(path, body) for path, body, _ in used], sum(len(x[2]) for x in used)


async def bare_rate(url: str, calls: list[Call], concurrency: int) -> float:
    slots = asyncio.Semaphore(concurrency)
    async with httpx2.AsyncClient(base_url=url, timeout=None, limits=httpx2.Limits(max_connections=None)) as client:

        async def ask(path: str, body: dict[str, Any]) -> int:
            async with slots:
                reply = await client.post(path, json=body, headers={"Connection": "close"})
            return len(tokens_of(reply.raise_for_status().json()))

        start = time.perf_counter()
        return sum(await asyncio.gather(*(ask(*call) for call in calls))) / (time.perf_counter() - start)


def main() -> None:
    take_terminal("fms_fsdp", "speculator")
    with tempfile.TemporaryDirectory() as folder:
        config = parse(TrainConfig, {**read_flags(sys.argv[1:]), "ckpt_save_path": folder})
        seconds, stored, calls, sampled = write_corpus(config)
    ours, bare = sampled / seconds, asyncio.run(bare_rate(root_url(config.server), calls, config.server_concurrency))
    print(f"{stored:,} corpus tokens in {seconds:.1f} s, of which {sampled:,} were sampled in {len(calls)} requests.")
    print(f"Sampled tokens/s: {ours:.1f} through --server, {bare:.1f} for a bare client. Ratio: {ours / bare:.3f}.")


if __name__ == "__main__":
    main()
