"""A damaged shard is named, and a damaged index is built again. Neither changes what training reads."""

import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from data_fixtures import TOKENIZER, open_corpus

from fms_fsdp.data.stream.packing import pack
from fms_fsdp.data.stream.rows import Stream
from fms_fsdp.data.stream.shards import Shard, is_intact, is_shard, read_shard, tokenizer_identity, write_shard
from fms_fsdp.errors import UserError

IDENTITY = tokenizer_identity(TOKENIZER)
OLD_SHARD = Path(__file__).parents[1] / "stored/v1/run/corpus/shard_000000.arrow"


def document(length, width=2, first=10):
    states = torch.randn(length, width, generator=torch.Generator().manual_seed(first)).bfloat16()
    tokens = np.arange(first, first + length)
    return {"tokens": tokens, "mask": tokens % 3 > 0, "state": states.view(torch.int16).numpy()}


def flipped(content, bit):
    changed = bytearray(content)
    changed[bit // 8] ^= 1 << bit % 8
    return changed


def everything_in(path):
    assert is_shard(path, None)
    shard = Shard(path)
    documents = [shard.read(number, sorted(shard.columns)) for number in range(len(shard))]
    return shard.identity, [{name: values.tolist() for name, values in d.items()} for d in documents]


def test_no_flipped_bit_or_cut_changes_what_a_shard_gives(tmp_path):
    path = tmp_path / "a.arrow"
    write_shard(path, [document(3), document(3, first=20), document(1, first=30)], IDENTITY)
    content, expected, named = path.read_bytes(), everything_in(path), 0
    cuts = (content[:length] for length in range(0, len(content), 97))
    for damaged in *cuts, *(flipped(content, bit) for bit in range(0, 8 * len(content), 7)):
        path.write_bytes(damaged)
        try:
            assert everything_in(path) == expected  # padding, or a field that no reader uses
        except UserError as error:
            assert str(error).startswith(f"{path} is truncated, damaged")
            named += 1
    assert named > len(content) / 2


def test_a_read_checks_the_blocks_that_it_touches(tmp_path):
    path, written = tmp_path / "a.arrow", document(100, width=4096)  # 8 tokens to a block
    write_shard(path, [written], IDENTITY)
    assert is_intact(path) and not is_intact(tmp_path / "absent.arrow")
    content = path.read_bytes()
    path.write_bytes(flipped(content, 8 * content.index(written["state"][50].tobytes())))
    shard = Shard(path)
    for start, stop in (0, 48), (56, None), (3, 9), (99, 500):
        assert np.array_equal(shard.read(0, ["state"], start, stop)["state"], written["state"][start:stop])
    for start, stop in (0, 51), (50, None), (50, 51):
        with pytest.raises(UserError, match="column state of document 1 does not match its checksum"):
            shard.read(0, ["state"], start, stop)
    assert not is_intact(path)


@pytest.mark.parametrize("value", [float("nan"), -float("nan"), float("inf"), -float("inf")])
def test_states_that_are_not_finite_name_their_shard(tmp_path, value):
    largest = torch.finfo(torch.bfloat16).max
    states = torch.tensor([[largest, -largest], [-0.0, value]]).bfloat16().view(torch.int16).numpy()
    write_shard(tmp_path / "a.arrow", [{"tokens": [5], "state": state[None]} for state in states], IDENTITY)
    with pytest.raises(UserError, match=r"a\.arrow .*document 2 holds NaN or infinity"):
        list(read_shard(tmp_path / "a.arrow", ["state"]))


def test_training_on_states_that_are_not_finite_names_the_shard(tmp_path, train, finished_run, refusal):
    path = next(shutil.copytree(finished_run / "corpus", tmp_path / "data").glob("*.arrow"))
    shard = Shard(path)
    spoilt = [
        own | {name: np.full_like(own[name], 0x7FC0) for name in shard.columns}
        for own in read_shard(path, sorted(shard.columns))
    ]
    write_shard(path, spoilt, shard.identity)
    message = refusal(train, tmp_path / "run", data_path=tmp_path / "data", corpus_tokens=None)
    assert str(path) in message and "NaN" in message and "learning_rate" not in message


def test_a_shard_from_before_checksums_opens():
    reader = pa.ipc.open_file(OLD_SHARD)
    assert b"speculator.checksum" not in reader.schema.metadata and is_intact(OLD_SHARD)
    assert everything_in(OLD_SHARD)[1] == [reader.get_batch(n).to_pydict() for n in range(reader.num_record_batches)]


def test_damage_to_a_shard_from_before_checksums_gives_no_traceback(tmp_path):
    path, content, opened = tmp_path / "a.arrow", OLD_SHARD.read_bytes(), 0
    # The schema and the first batch's header lie at the start, and the footer at the end.
    bits = [*range(0, 8 * 1500, 23), *range(8 * (len(content) - 1000), 8 * len(content), 11)]
    for bit in bits:
        path.write_bytes(flipped(content, bit))
        with suppress(UserError):
            opened += is_intact(path)
    assert 0 < opened < len(bits)


def test_a_damaged_index_is_built_again(tmp_path):
    write_shard(tmp_path / "data/a.arrow", [document(5, first=10 * n) for n in range(1, 9)], IDENTITY)

    def read():
        corpus = open_corpus(tmp_path / "data", validation_share=0.3)
        streams = [Stream(corpus, 4, 0, held_out=held_out) for held_out in (False, True)]
        return (
            corpus.fingerprint,
            corpus.columns,
            [pack(s.row(i))["tokens"].tolist() for s in streams for i in range(10)],
        )

    expected, rng = read(), np.random.default_rng(0)
    contents = {path: path.read_bytes() for path in (tmp_path / "index").iterdir() if path.suffix != ".lock"}
    assert len(contents) == 4
    for path, content in contents.items():
        for damaged in b"", content[:-9], *(flipped(content, bit) for bit in rng.integers(8 * len(content), size=6)):
            path.write_bytes(damaged)
            if path.name.startswith("shard"):  # only read to build the others
                next((tmp_path / "index").glob("*.record")).unlink()
            assert read() == expected and path.read_bytes() == content
