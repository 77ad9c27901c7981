"""Measure the stream and `prepare` on generated data. Linux only, since memory is read from /proc.

python scripts/benchmark_data.py stream --folder DIR   # writes 4 GB, and reuses it
python scripts/benchmark_data.py prepare_speed
python scripts/benchmark_data.py prepare_memory
python scripts/benchmark_data.py prepare_chats --against CHECKOUT
"""

import json
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import fire
import numpy as np
import pyarrow as pa
from transformers import AutoTokenizer

from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.stream.corpus import Corpus
from fms_fsdp.data.stream.packing import pack
from fms_fsdp.data.stream.rows import Stream

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Weights that are unlike the sizes, and documents of unlike lengths, so that neither can pass for the other.
WEIGHTS = {"web": 0.6, "code": 0.3, "books": 0.1}
MEAN_LENGTHS = {"web": 500, "code": 1500, "books": 5000}
# Each data set has a range of ids of its own, by which its share of the rows is told.
IDS_EACH = 10_000
ROW_LENGTH = 4096
RESUMED_ROW = 1_000_000 * 1024
# As Qwen3's, it renders the last turn unlike the earlier ones, so that each turn needs a document of its own.
REWRITING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ '<think></think>' if loop.last and m.role == 'assistant' }}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def megabytes(field: str) -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024 / 1e6


def in_child(function: Callable[..., Any], *arguments: Any) -> Any:
    """Run in a process of its own, which has no caches and no peak of memory from an earlier measurement."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def write_shards(folder: Path, tokens: int, shards: int) -> None:
    schema = pa.schema({"tokens": pa.uint32()})
    for shard in range(shards):
        dataset, rng = shard % len(WEIGHTS), np.random.default_rng(shard)
        name = list(WEIGHTS)[dataset]
        path = folder / name / f"{shard:05}.arrow"
        if path.exists():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        ids = pa.array(rng.integers(IDS_EACH, size=tokens // shards, dtype=np.uint32) + (dataset + 1) * IDS_EACH)
        with pa.ipc.new_file(str(path.with_suffix(".partial")), schema) as writer:
            while len(ids):
                length = int(rng.geometric(1 / MEAN_LENGTHS[name]))
                writer.write_batch(pa.record_batch([ids[:length]], schema=schema))
                ids = ids[length:]
        path.with_suffix(".partial").rename(path)


def open_stream(folder: Path, tokenizer: Any) -> Stream:
    options = DataOptions(str(folder / "shards"), tuple(WEIGHTS), tuple(WEIGHTS.values()))
    return Stream(Corpus(options, tokenizer, len(tokenizer), folder / "index"), ROW_LENGTH, seed=0)


def time_to_row(folder: Path, tokenizer: Any, row: int) -> float:
    start = time.perf_counter()
    open_stream(folder, tokenizer).row(row)
    return time.perf_counter() - start


def read_rows(folder: Path, tokenizer: Any, rows: int) -> None:
    before = megabytes("RssAnon")
    source = open_stream(folder, tokenizer)
    rows = min(rows or source.rows_per_epoch, source.rows_per_epoch)
    seconds, seen, counts = 0.0, set(), np.zeros(len(WEIGHTS) + 1)
    for number in range(rows):
        start = time.perf_counter()
        tokens = pack(source.row(number))["tokens"]
        seconds += time.perf_counter() - start
        seen.add(hash(tokens.tobytes()))
        counts += np.bincount(tokens // IDS_EACH, minlength=len(counts))
    start = time.perf_counter()
    for number in range(rows):
        pack(source.row(number))
    again = time.perf_counter() - start
    error = np.abs(counts[1:] / counts[1:].sum() / list(WEIGHTS.values()) - 1).max()
    print(f"Stream: {rows * ROW_LENGTH / seconds / 1e6:.1f} million tokens/s over {rows:,} rows")
    print(f"The same rows again, now in the page cache: {rows * ROW_LENGTH / again / 1e6:.1f} million tokens/s")
    print(f"Private memory: {megabytes('RssAnon') - before:.0f} MB, on top of {before:.0f} MB of imports and tokenizer")
    print(f"Largest relative error of a data set's share of tokens: {error:.2%}")
    print(f"Rows seen twice: {rows - len(seen)} (an epoch has {source.rows_per_epoch:,})", flush=True)


def stream(folder: str, tokens: int = 10**9, shards: int = 1000, rows: int = 0, model_path: str = MODEL) -> None:
    """Read `rows` rows, or a whole epoch, from shards in fms-fsdp's layout."""
    home, tokenizer = Path(folder) / f"{tokens}-{shards}", AutoTokenizer.from_pretrained(model_path)
    in_child(write_shards, home / "shards", tokens, shards)
    if not (home / "index").exists():
        print(f"Indexing, once: {in_child(time_to_row, home, tokenizer, 0):.1f} s")
    print(f"Time to the first row: {in_child(time_to_row, home, tokenizer, 0):.2f} s")
    print(f"The same at row {RESUMED_ROW:,}: {in_child(time_to_row, home, tokenizer, RESUMED_ROW):.2f} s", flush=True)
    in_child(read_rows, home, tokenizer, rows)


def texts(tokenizer: Any, characters: int, mean_words: int = 500) -> Iterator[str]:
    """Texts of the tokenizer's words, with the long tail that real words have."""
    pieces = (tokenizer.decode([token]).strip() for token in range(len(tokenizer)))
    words = np.array([piece for piece in pieces if re.fullmatch("[a-z]+", piece)], object)
    rng = np.random.default_rng(0)
    while characters > 0:
        ranks = len(words) ** rng.random(rng.integers(1, 2 * mean_words))
        text = " ".join(words[ranks.astype(int) - 1]) + "."
        characters -= len(text)
        yield text


def as_chat(text: str) -> list[dict[str, str]]:
    return [
        {"role": "user", "content": text[: len(text) // 4]},
        {"role": "assistant", "content": text[len(text) // 4 :]},
    ]


def time_prepare(tokenizer: Any, rows: Any, checkout: str | None = None) -> float:
    """With the code of another checkout, it must run in a child."""
    if checkout:
        sys.path.insert(0, checkout)
        for name in [name for name in sys.modules if name.startswith("fms_fsdp")]:
            del sys.modules[name]
    module = "prepare.preparation"
    prepare, world = import_module(f"fms_fsdp.data.{module}").prepare, import_module("fms_fsdp.mesh").World()

    def answer(prompts: list[list[int]], first: int) -> list[list[int]]:
        raise AssertionError("Every row has its answer.")

    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "rows.jsonl"
        with source.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        start = time.perf_counter()
        settings: dict[str, Any] = {"answer": answer, "answerer_identity": "", "context_length": 8192, "world": world}
        prepare(str(source), Path(folder) / "prepared", tokenizer, **settings)
        return time.perf_counter() - start


def prepare_speed(characters: int = 20_000_000, mean_words: int = 500, model_path: str = MODEL) -> None:
    """`prepare`, from file to shards, against the tokenizer alone on the same text in batches of 1,000."""
    tokenizer = AutoTokenizer.from_pretrained(model_path)
    plain = list(texts(tokenizer, characters, mean_words))
    chats = [as_chat(text) for text in plain]
    cases = ("text", plain, plain), ("messages", chats, tokenizer.apply_chat_template(chats, tokenize=False))
    tokenizer(plain[:1000])
    for column, cells, rendered in cases:
        start = time.perf_counter()
        batches = (tokenizer(rendered[n : n + 1000])["input_ids"] for n in range(0, len(rendered), 1000))
        tokens = sum(len(ids) for batch in batches for ids in batch)
        alone = time.perf_counter() - start
        whole = time_prepare(tokenizer, ({column: cell} for cell in cells))
        print(f"{column}: {tokens / whole / 1e6:.2f} million tokens/s, {alone / whole:.2f} of the tokenizer's speed")


def prepare_chats(against: str, characters: int = 3_000_000, rounds: int = 3, model_path: str = MODEL) -> None:
    """`prepare` on ordinary chats, interleaved with that of another checkout. Then on one long chat."""
    tokenizer = AutoTokenizer.from_pretrained(model_path)

    def chats(turns: int, mean_words: int, size: int) -> list[dict[str, Any]]:
        pairs = list(map(as_chat, texts(tokenizer, size, mean_words)))
        starts = range(0, len(pairs) - turns + 1, turns)
        return [{"messages": [message for pair in pairs[n : n + turns] for message in pair]} for n in starts]

    for turns, mean_words in (1, 100), (4, 100), (1, 500):
        rows = chats(turns, mean_words, characters)
        times = [[in_child(time_prepare, tokenizer, rows, code) for code in (against, None)] for _ in range(rounds)]
        ratios = [theirs / ours for theirs, ours in times]
        spread = f"{statistics.median(ratios):.2f} of the other's speed ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{len(rows):,} chats of {turns} x {mean_words} words: {spread}", flush=True)
    rows = chats(200, 50, 200_000)[:1]
    for kind, template in ("one document", tokenizer.chat_template), ("a document for each turn", REWRITING_TEMPLATE):
        tokenizer.chat_template = template
        print(f"A chat of 200 x 50 words, as {kind}: {in_child(time_prepare, tokenizer, rows):.1f} s", flush=True)


def peak_memory(tokenizer: Any, characters: int) -> float:
    time_prepare(tokenizer, ({"text": text} for text in texts(tokenizer, characters)))
    return megabytes("VmHWM")


def prepare_memory(characters: int = 20_000_000, model_path: str = MODEL) -> None:
    """The peak memory of `prepare`, on an input and on one ten times its size."""
    tokenizer = AutoTokenizer.from_pretrained(model_path)
    for size in characters, 10 * characters:
        print(f"{size / 1e6:.0f} MB of text: a peak of {in_child(peak_memory, tokenizer, size):.0f} MB", flush=True)


if __name__ == "__main__":
    fire.Fire({command.__name__: command for command in (stream, prepare_speed, prepare_chats, prepare_memory)})
