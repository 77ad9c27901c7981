"""The stream and `prepare`, on generated data."""

import json
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.setting import Setting
from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.stream.corpus import Corpus
from fms_fsdp.data.stream.packing import pack
from fms_fsdp.data.stream.rows import Stream
from speculator.cli import main

# Weights that are unlike the sizes, and documents of unlike lengths, so that neither can pass for the other.
WEIGHTS = {"web": 0.6, "code": 0.3, "books": 0.1}
MEAN_LENGTHS = {"web": 500, "code": 1500, "books": 5000}
# Each data set has a range of ids of its own, by which its share of the rows is told.
IDS_EACH = 10_000
ROW_LENGTH = 4096
RESUMED_ROW = 10**9


def stream(setting: Setting, tokens: int = 10**8, shards: int = 100, rows: int = 2000) -> dict[str, Any]:
    """Rows from shards in fms-fsdp's layout, which are written once for each folder and read from the page cache."""
    folder, tokenizer = setting.folder / f"stream-{tokens}-{shards}", setting.tokenizer
    _write_shards(folder / "shards", tokens, shards)
    options = DataOptions(data_path=str(folder / "shards"), datasets=tuple(WEIGHTS), weights=tuple(WEIGHTS.values()))

    def opened() -> Stream:
        return Stream(Corpus(options, tokenizer, len(tokenizer), folder / "index"), ROW_LENGTH, seed=0)

    opened()  # which builds the index
    start = time.perf_counter()
    (source := opened()).row(RESUMED_ROW)
    resumed = time.perf_counter()
    read = np.stack([pack(source.row(number))["tokens"] for number in range(rows)])
    seconds, shares = time.perf_counter() - resumed, np.bincount(read.flatten() // IDS_EACH)[1:] / read.size
    return {
        "tokens_per_second": read.size / seconds,
        "seconds_to_resume": resumed - start,
        "largest_error_of_a_weight": float(np.abs(shares / list(WEIGHTS.values()) - 1).max()),
    }


def prepare(setting: Setting, characters: int = 20_000_000, mean_words: int = 500) -> dict[str, Any]:
    """The command, from a file to shards, against the tokenizer alone on the same text in batches of 1,000."""
    tokenizer, figures = setting.tokenizer, {}
    plain = list(_texts(tokenizer, characters, mean_words))
    chats = [[{"role": "user", "content": text[:200]}, {"role": "assistant", "content": text}] for text in plain]
    for column, cells, texts in (
        ("text", plain, plain),
        ("messages", chats, tokenizer.apply_chat_template(chats, tokenize=False)),
    ):
        start = time.perf_counter()
        tokens = sum(
            len(ids) for at in range(0, len(texts), 1000) for ids in tokenizer(texts[at : at + 1000])["input_ids"]
        )
        alone = time.perf_counter() - start
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "rows.jsonl").write_text("".join(json.dumps({column: cell}) + "\n" for cell in cells))
            start = time.perf_counter()
            main(
                [
                    "prepare",
                    f"--model_path={setting.model_path}",
                    f"--input={folder}/rows.jsonl",
                    f"--output={folder}/out",
                ]
            )
            whole = time.perf_counter() - start
        figures[column] = {"tokens_per_second": tokens / whole, "share_of_tokenizer_speed": alone / whole}
    return figures


def _write_shards(folder: Path, tokens: int, shards: int) -> None:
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


def _texts(tokenizer: Any, characters: int, mean_words: int) -> Iterator[str]:
    """Texts of the tokenizer's words, with the long tail that real words have."""
    pieces = (tokenizer.decode([token]).strip() for token in range(len(tokenizer)))
    words = np.array([piece for piece in pieces if re.fullmatch("[a-z]+", piece)], object)
    rng = np.random.default_rng(0)
    while characters > 0:
        ranks = len(words) ** rng.random(rng.integers(1, 2 * mean_words))
        text = " ".join(words[ranks.astype(int) - 1]) + "."
        characters -= len(text)
        yield text
