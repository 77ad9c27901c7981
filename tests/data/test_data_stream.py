import itertools
import random
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch
from data_fixtures import END, TOKENIZER, VOCAB_SIZE, byte_tokenizer, open_corpus, write_foreign

from fms_fsdp.base.stored_traces import known_states
from fms_fsdp.data.stream.order import Mixture, keyed, permute
from fms_fsdp.data.stream.packing import pack
from fms_fsdp.data.stream.rows import DummyStream, Stream
from fms_fsdp.data.stream.shards import read_shard, tokenizer_identity, write_shard
from fms_fsdp.errors import UserError

IDENTITY = tokenizer_identity(TOKENIZER)


def numbered(lengths, first=10):
    """Documents in which no token occurs twice."""
    tokens = itertools.count(first)
    return [list(itertools.islice(tokens, length)) for length in lengths]


def ours(folder, documents):
    write_shard(folder / "0.arrow", [{"tokens": np.array(tokens, int)} for tokens in documents], IDENTITY)
    return folder


def epoch(stream, number=0):
    return [pack(stream.row(number * stream.rows_per_epoch + i)) for i in range(stream.rows_per_epoch)]


def token_set(stream):
    return {token for row in epoch(stream) for token in row["tokens"].tolist()}


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_permute_is_a_bijection(size):
    assert sorted(permute(position, size, 5) for position in range(size)) == list(range(size))


def test_permute_scatters_neighbours():
    places = np.array([[permute(position, 1000, keyed(key)) for position in range(1000)] for key in range(2)])
    for one, other in (places[0], np.arange(1000)), places, (places[0, 1:], places[0, :-1]):
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.15


def test_mixture_numbers_each_source_in_order_and_follows_the_weights():
    rng = random.Random(0)
    for _ in range(20):
        weights = [rng.choice([0, 1e-3, 1, 7.5, 300]) for _ in range(4)] + [rng.random()]
        rng.shuffle(weights)
        mixture, seen = Mixture(weights), Counter()
        for position in range(300):
            source, before = mixture.pick(position)
            assert before == seen[source] and weights[source]
            seen[source] += 1
        assert all(abs(seen[k] - 300 * weight / sum(weights)) < len(weights) for k, weight in enumerate(weights))


def test_shards_have_the_layout_of_fms_fsdp_and_round_trip(tmp_path):
    states = np.arange(-6, 6, dtype=np.int16).reshape(4, 3) * 1000
    documents = [
        {"tokens": np.array([5, 6, 7, 8]), "mask": np.array([0, 1, 1, 0], bool), "layer_2": states},
        {"tokens": np.array([9]), "layer_2": states[:1]},
    ]
    write_shard(tmp_path / "a.arrow", documents, IDENTITY)
    reader = pa.ipc.open_file(tmp_path / "a.arrow")
    assert [reader.get_batch(n)["tokens"].to_pylist() for n in range(2)] == [[5, 6, 7, 8], [9]]
    first, second = read_shard(tmp_path / "a.arrow", ["layer_2"])
    assert all(np.array_equal(first[name], documents[0][name]) for name in documents[0])
    assert second["mask"].tolist() == [True] and not first["layer_2"].flags.owndata
    assert "layer_2" not in next(read_shard(tmp_path / "a.arrow"))


def test_a_failed_write_leaves_no_file(tmp_path):
    with pytest.raises(ValueError, match="mask"):
        write_shard(tmp_path / "a.arrow", [{"tokens": [1]}, {"tokens": [1], "mask": [True]}], IDENTITY)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("seed", range(12))
def test_an_epoch_is_the_corpus_cut_into_rows(tmp_path, seed):
    rng = random.Random(seed)
    documents = numbered([rng.choice([0, 1, 1, 2, 5, 40]) for _ in range(rng.randint(1, 20))] + [1])
    for shard in range(3):
        parts = [np.array(tokens, int) for tokens in documents[shard * 7 : shard * 7 + 7]]
        made = [{"tokens": t, "state": np.stack([t, 2 * t], 1).astype(np.int16)} for t in parts]
        write_shard(tmp_path / f"data/{shard}.arrow", made, IDENTITY)
    corpus, length = open_corpus(tmp_path / "data"), rng.choice([1, 3, 16, 200])
    ring, starts = sum(documents, []), {tokens[0] for tokens in documents if tokens}  # noqa: RUF017
    assert corpus.tokens == len(ring) and corpus.columns == {"state"}
    stream = Stream(corpus, length, seed, {0: "state"})
    states = known_states([stream.row(0)])[0].view(torch.int16)
    assert states[0, :, 1].tolist() == (2 * pack(stream.row(0))["tokens"]).tolist()
    for number in 0, 1, 10**9:
        rows = epoch(stream, number)
        counts = Counter(token for row in rows for token in row["tokens"].tolist())
        assert counts.keys() == set(ring) and counts.total() < len(ring) + length
        for row in rows:
            tokens = row["tokens"]
            assert tokens.tolist() == [ring[(ring.index(tokens[0]) + k) % len(ring)] for k in range(length)]
            assert np.diff(row["documents"]).tolist() == [token in starts for token in tokens[1:]]
            assert row["mask"].all()
            assert (tokens.dtype, row["mask"].dtype, row["documents"].dtype) == (np.int64, bool, np.int32)


def test_a_resumed_stream_goes_on_where_it_was_and_seeds_and_epochs_shuffle(tmp_path):
    folder = ours(tmp_path / "data", numbered([20] * 20))

    def firsts(seed, numbers):
        stream = Stream(open_corpus(folder), 8, seed)
        return [stream.row(i)[0].tokens[0] for i in numbers]

    whole = firsts(0, range(100))
    assert firsts(0, range(30, 100)) == whole[30:]
    assert sorted(whole[:50]) != whole[:50] != whole[50:] and firsts(1, range(50)) != whole[:50]


def test_weights_are_shares_of_tokens_and_no_row_comes_twice_in_an_epoch(tmp_path):
    ours(tmp_path / "data/short", numbered([2] * 100))
    ours(tmp_path / "data/long", numbered([200] * 2, first=500))
    stream = Stream(open_corpus(tmp_path / "data", datasets=("short", "long"), weights=(7, 3)), 4, 0)
    assert np.mean([pack(stream.row(i))["tokens"] < 500 for i in range(500)]) == pytest.approx(0.7, abs=0.005)
    assert len({tuple(row["tokens"]) for row in epoch(stream)}) == stream.rows_per_epoch >= 50 / 0.7
    assert open_corpus(tmp_path / "data", datasets=("short", "long")).weights == pytest.approx((1 / 3, 2 / 3))


def test_foreign_shards_get_delimiters_and_survive_empty_and_one_token_documents(tmp_path):
    write_foreign(tmp_path / "data/a.arrow", [[10], [], [9, 11, 12, END], [END], [7, 9, 13, 7], [14]])
    plain = open_corpus(tmp_path / "data")
    expected = [[10, END], [9, 11, 12, END], [7, 9, 13, 7, END], [14, END]]
    assert [document["tokens"].tolist() for document in plain.documents(0)] == expected
    corpus = open_corpus(tmp_path / "data", bos_token=7, eos_token=8, strip_tokens=(9, END))
    ring = [7, 10, 8, 7, 11, 12, 8, 7, 9, 13, 8, 7, 14, 8]
    for length in 1, 2, 7:
        rows = sorted(row["tokens"].tolist() for row in epoch(Stream(corpus, length, 0)))
        assert rows == sorted(ring[start : start + length] for start in range(0, 14, length))


def test_line_tokens_frame_each_row(tmp_path):
    write_foreign(tmp_path / "data/a.arrow", [[10, 11, 12]], column="ids")
    row = pack(Stream(open_corpus(tmp_path / "data", bol_token=5, eol_token=6), 6, 0).row(0))
    assert row["tokens"].tolist() == [5, 10, 11, 12, END, 6] and row["mask"].tolist() == [0, 1, 1, 1, 1, 0]


@pytest.mark.parametrize(("count", "share"), [(2, 0.001), (2, 0.999), (400, 0.25)])
def test_held_out_documents_are_never_trained_on_and_survive_rewriting(tmp_path, count, share):
    write_foreign(tmp_path / "data/a.arrow", numbered([2] * count))
    corpus = open_corpus(tmp_path / "data", validation_share=share)
    training, held_out = (token_set(Stream(corpus, 6, 0, held_out=part)) - {END} for part in (False, True))
    assert training and held_out and not training & held_out and len(training | held_out) == 2 * count
    assert count == 2 or len(held_out) / (2 * count) == pytest.approx(share, abs=0.07)
    write_shard(tmp_path / "copy/a.arrow", list(corpus.documents(0))[::-1], IDENTITY)
    copy = open_corpus(tmp_path / "copy", validation_share=share)
    assert token_set(Stream(copy, 6, 1, held_out=True)) - {END} == held_out
    assert Stream(open_corpus(tmp_path / "data"), 6, 0, held_out=True).rows_per_epoch == 0


def test_the_fingerprint_follows_the_content_and_the_data_folder_is_untouched(tmp_path):
    folder = ours(tmp_path / "data", numbered([5, 5]))
    with ThreadPoolExecutor(4) as pool:
        (before,) = set(pool.map(lambda _: open_corpus(folder).fingerprint, range(4)))
    assert [path.name for path in folder.iterdir()] == ["0.arrow"]
    assert open_corpus(shutil.copytree(folder, tmp_path / "moved")).fingerprint == before
    assert open_corpus(folder, validation_share=0.5).fingerprint != before
    assert open_corpus(ours(folder, numbered([5, 5], first=11))).fingerprint != before


def test_token_counts_are_of_training_targets(tmp_path):
    document = {"tokens": np.array([5, 6, 6, 7]), "mask": np.array([0, 1, 1, 1], bool)}
    write_shard(tmp_path / "data/a.arrow", [document] * 3, IDENTITY)
    corpus = open_corpus(tmp_path / "data")
    assert corpus.token_counts().tolist() == np.bincount([6, 6, 7] * 3, minlength=VOCAB_SIZE).tolist()
    assert corpus.token_counts(limit=6).sum() == 4


def test_prompts_end_where_an_answer_starts(tmp_path):
    chat = {"tokens": np.arange(10, 18), "mask": np.array([0, 0, 0, 1, 1, 0, 1, 1], bool)}
    long = {"tokens": np.arange(1502) % 900, "mask": np.arange(1502) >= 1500}
    write_shard(tmp_path / "data/a.arrow", [chat, long], IDENTITY)
    stream = Stream(open_corpus(tmp_path / "data"), 8, 0)
    prompts = [tuple(stream.prompt(i, 2).tokens) for i in range(4)]
    assert set(prompts[:2]) == {(10, 11, 12), tuple(long["tokens"][:1500])}
    assert (10, 11, 12, 13, 14, 15) in prompts[2:]


def test_prompts_of_plain_text_lie_within_a_document(tmp_path):
    documents = numbered([1, 3, 50])
    write_foreign(tmp_path / "data/a.arrow", documents)
    stream = Stream(open_corpus(tmp_path / "data"), 8, 0)
    prompts = {tuple(stream.prompt(i, 4).tokens) for i in range(60)}
    assert len(prompts) > 10 and prompts <= {(10,), (11, 12, 13), *(tuple(documents[2][k : k + 4]) for k in range(47))}


@pytest.mark.parametrize("seed", range(8))
def test_no_prompt_is_longer_than_the_stream_says(tmp_path, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, rng.choice([30, 3000]), 5)
    documents = [{"tokens": np.full(size, 5), "mask": np.arange(size) >= rng.integers(size)} for size in sizes]
    write_shard(tmp_path / "data/a.arrow", documents[: 5 * (seed % 2)], IDENTITY)
    write_foreign(tmp_path / "data/b.arrow", [[5] * size for size in sizes[:2]])
    stream = Stream(open_corpus(tmp_path / "data"), 8, 0)
    for length in 1, 16, 2000:
        longest = max(len(stream.prompt(i, length).tokens) for i in range(14))
        assert longest <= stream.longest_prompt(length) <= longest + 1


def test_the_dummy_stream_counts():
    stream = DummyStream(10, 4, 0)
    assert stream.row(2)[0].tokens.tolist() == [8, 9, 0, 1] and stream.prompt(1, 3).tokens.tolist() == [3, 4, 5]
    assert stream.longest_prompt(3) == 3


def test_a_token_outside_the_vocabulary_is_refused(tmp_path):
    write_foreign(tmp_path / "data/a.arrow", [[5], [5, VOCAB_SIZE, 5]])
    with pytest.raises(UserError, match=r"a\.arrow, document 2, holds token 1000"):
        open_corpus(tmp_path / "data")
    with pytest.raises(UserError, match="--eos_token=5000"):
        open_corpus(tmp_path / "data", eos_token=5000)


def test_another_tokenizer_template_or_version_is_refused(tmp_path, monkeypatch):
    text = ours(tmp_path / "text", [[5, 6]])
    write_shard(tmp_path / "chat/a.arrow", [{"tokens": [5], "mask": [True]}], IDENTITY)
    open_corpus(text, byte_tokenizer("brackets"))
    with pytest.raises(UserError, match=r"0\.arrow was made with another tokenizer"):
        open_corpus(text, byte_tokenizer(extra=["zz"]))
    with pytest.raises(UserError, match=r"a\.arrow was made with another template"):
        open_corpus(tmp_path / "chat", byte_tokenizer("brackets"))
    monkeypatch.setattr("fms_fsdp.data.stream.shards.FORMAT_VERSION", 1)
    with pytest.raises(UserError, match="format version 2"):
        open_corpus(tmp_path / "chat")


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_truncated_shard_is_named(tmp_path, kept):
    path = write_foreign(tmp_path / "data/a.arrow", numbered([50]))
    open_corpus(tmp_path / "data")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(UserError, match=r"a\.arrow is truncated"):
        open_corpus(tmp_path / "data")
