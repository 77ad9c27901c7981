import datetime
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist
from data_fixtures import (
    END,
    TOKENIZER,
    VOCAB_SIZE,
    answer_ok,
    assistant,
    byte_tokenizer,
    exchange,
    marked_documents,
    open_corpus,
    prepared,
    settings,
    stored,
    user,
    write_foreign,
    write_jsonl,
)

from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.prepare import growth, preparation
from fms_fsdp.data.prepare.preparation import check_source, ensure_shards, prepare
from fms_fsdp.data.prepare.sampling import Lengths, sample_lengths
from fms_fsdp.data.stream.corpus import Corpus
from fms_fsdp.data.stream.rows import Stream, prompt_bound
from fms_fsdp.data.stream.shards import write_shard
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from speculator.cli import main


class Killed(BaseException):
    pass


class Model:
    """Answers with the seed key of each prompt, and keeps count."""

    def __init__(self, survives=None):
        self.batches, self.survives = [], survives

    def __call__(self, prompts, first):
        if len(self.batches) == self.survives:
            raise Killed
        self.batches.append(len(prompts))
        return [[*TOKENIZER.encode(str(first + n)), END] for n in range(len(prompts))]


def run(source, tokenizer=TOKENIZER, **changes):
    return prepare(str(source), source.parent / "out", tokenizer, **settings(**changes))


def questions(tmp_path, count):
    return write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"q{n}"} for n in range(count)])


def test_the_summary_counts_and_names_bad_rows(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "completion": "a"}, {"text": ""}, {"text": "xyz"}])
    path.write_text(path.read_text() + "\n{broken\n")
    summary = run(path)
    tokens = sum(len(document["tokens"]) for document in stored(tmp_path / "out"))
    assert (summary.documents, summary.tokens, summary.trained_tokens, summary.empty) == (2, tokens, 6, 1)
    for text in "Rows skipped: 1 of 4", "not valid JSON", "a.jsonl, line 5", "assistant\n⟦a<end>⟧", f"{6 / tokens:.1%}":
        assert text in str(summary)
    assert marked_documents(tmp_path / "out") == [exchange("q", "a"), "«xyz<end>»"]


def test_too_many_bad_rows_stop_it(tmp_path):
    good, bad = [{"text": "t"}], [{"text": {}}]
    assert run(write_jsonl(tmp_path / "a.jsonl", bad * 20 + good * 180)).documents == 180
    with pytest.raises(UserError, match="21 of 200"):
        run(write_jsonl(tmp_path / "a.jsonl", bad * 21 + good * 179))


def test_long_documents_are_split_and_long_prompts_are_named(tmp_path):
    text = "".join(map(str, range(100)))
    summary = run(write_jsonl(tmp_path / "a.jsonl", [{"text": text}, {"prompt": text}]), context_length=50)
    pieces = [document["tokens"] for document in stored(tmp_path / "out")]
    assert max(map(len, pieces)) == 50 and [t for piece in pieces for t in piece] == [*TOKENIZER.encode(text), END]
    assert summary.split == 1 and "no room to answer" in str(summary)


def test_given_answers_stay_unless_regenerated(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [[user("q"), assistant("a"), user("r")]])
    assert prepared(path) == [exchange("q", "a") + "\n" + exchange("r", "ok")]
    assert prepared(path, regenerate=True) == [exchange("q", "ok") + "\n" + exchange("r", "ok")]


def test_a_greeting_is_neither_trained_nor_regenerated(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [[assistant("hi"), user("q"), assistant("ok")]])
    assert prepared(path) == prepared(path, regenerate=True) == ["<start>assistant\nhi<end>\n" + exchange("q", "ok")]


def test_an_answer_cut_short_gets_no_end_token(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"turns": ["q", "r"]}])
    (text,) = prepared(path, answer=lambda prompts, first: [TOKENIZER.encode("so")] * len(prompts))
    assert text == "<start>user\nq<end>\n<start>assistant\n«so»<end>\n<start>user\nr<end>\n<start>assistant\n«so»"


def test_a_killed_run_looks_unfinished_and_resumes(tmp_path):
    path = questions(tmp_path, 600)
    with pytest.raises(Killed):
        run(path, answer=Model(survives=1))
    with pytest.raises(UserError, match="interrupted"):
        check_source(DataOptions(str(tmp_path / "out")))
    model = Model()
    assert run(path, answer=model).answered == 600 and model.batches == [256, 88]
    assert marked_documents(tmp_path / "out") == [exchange(f"q{n}", n) for n in range(600)]


def test_unfinished_work_of_another_model_is_not_resumed(tmp_path):
    path = questions(tmp_path, 257)
    with pytest.raises(Killed):
        run(path, answer=Model(survives=1))
    assert prepared(path, answerer_identity="b") == [exchange(f"q{n}", "ok") for n in range(257)]


def test_shards_are_reused_only_while_nothing_has_changed(tmp_path):
    path = questions(tmp_path, 2)
    changes = [{"tokenizer": byte_tokenizer("brackets")}, {"tokenizer": byte_tokenizer(extra=["zz"])}]
    for change in *changes, {"answerer_identity": "b"}, {"regenerate": True}, {"context_length": 99}:
        assert not run(path).reused and run(path).reused and not run(path, **change).reused
    run(path)
    path.write_text(path.read_text().replace("q1", "q2"))
    assert prepared(path)[1] == exchange("q2", "ok")
    (tmp_path / "out/shards/0000000.arrow").write_bytes(b"ARROW1")
    assert not run(path).reused
    run(write_jsonl(path, [{"text": "t"}]))
    assert run(path, answerer_identity="b").reused


def test_a_folder_that_it_did_not_make_is_left_alone(tmp_path):
    precious = write_foreign(tmp_path / "out/shards/a.arrow", [[5]])
    with pytest.raises(UserError, match="did not make"):
        run(questions(tmp_path, 1))
    assert [path for path in (tmp_path / "out").rglob("*") if path.is_file()] == [precious]


@pytest.mark.parametrize("name", ["notes.txt", ".git/HEAD", "mine.arrow", "0000001.arrow"])
def test_what_the_user_adds_to_the_shards_is_kept(tmp_path, name):
    run(questions(tmp_path, 1))
    added = write_foreign(tmp_path / "out/shards" / name, [[5]])
    assert run(questions(tmp_path, 1)).reused and added.exists()
    model = Model()
    with pytest.raises(UserError, match=f"did not write .*{name.split('/')[0]}. Move it"):
        run(questions(tmp_path, 2), answer=model)
    assert added.exists() and not model.batches


def test_a_shard_put_in_the_place_of_ours_or_added_during_the_work_is_kept(tmp_path):
    run(questions(tmp_path, 1))
    note = tmp_path / "out/shards/note"

    def answer(prompts, first):
        note.touch()
        return answer_ok(prompts, first)

    with pytest.raises(UserError, match=r"did not write .*note"):
        run(questions(tmp_path, 2), answer=answer)
    note.unlink()
    assert run(questions(tmp_path, 2), answer=Model(survives=0)).documents == 2
    write_foreign(tmp_path / "out/shards/0000000.arrow", [[5]])
    with pytest.raises(UserError, match=r"did not write .*0000000\.arrow"):
        run(questions(tmp_path, 2))
    assert stored(tmp_path / "out") == [{"tokens": [5]}]


def test_links_that_the_user_made_are_kept(tmp_path):
    run(questions(tmp_path, 1))
    (tmp_path / "out/shards").symlink_to((tmp_path / "out/shards").rename(tmp_path / "larger_disk"))
    assert run(questions(tmp_path, 1)).reused
    with pytest.raises(UserError, match=r"did not write .*out/shards\. Move it"):
        run(questions(tmp_path, 2))
    (tmp_path / "out/2024-logs").symlink_to(tmp_path / "larger_disk")
    write_jsonl(tmp_path / "data/a.jsonl", [{"text": "a"}])
    ensured(tmp_path, datasets=("a.jsonl",))
    assert len(stored(tmp_path / "out")) == 2 and (tmp_path / "out/2024-logs").is_symlink()


def test_a_data_set_that_was_linked_is_not_prepared_into(tmp_path):
    shard = write_foreign(tmp_path / "data/web/a.arrow", [[5]])
    write_jsonl(tmp_path / "data/chat.jsonl", [{"prompt": "q"}])
    ensured(tmp_path, datasets=("web", "chat.jsonl"))
    shard.unlink()
    rows = write_jsonl(shard.with_suffix(".jsonl"), [{"tokens": [6]}])
    assert ensured(tmp_path, datasets=("web", "chat.jsonl"))[1][0] == [[6, END]]
    assert list(rows.parent.iterdir()) == [rows]


def test_no_changed_key_in_a_manifest_without_a_checksum_gives_a_traceback(tmp_path):
    source = Path(__file__).parents[1] / "stored/v1/prepared"
    text = (source / "out/shards/prepared.json").read_text("utf-8")
    for key in "recipe", "summary", "documents", "skips", "counts", "shards":
        folder = shutil.copytree(source, tmp_path / key)
        (folder / "out/shards/prepared.json").write_text(text.replace(f'"{key}"', f'"{key.title()}"'), "utf-8")
        with pytest.raises(UserError, match=r"prepared\.json is damaged. Move"):
            run(folder / "my_questions.txt")


def test_a_damaged_shard_is_made_again_and_a_damaged_manifest_is_named(tmp_path):
    path, shard = questions(tmp_path, 1), tmp_path / "out/shards/0000000.arrow"
    run(path)
    content = shard.read_bytes()
    shard.write_bytes(content.replace(*(np.int32(TOKENIZER.encode(text)).tobytes() for text in ("q0", "q1"))))
    assert not run(path).reused and shard.read_bytes() == content
    manifest = shard.with_name("prepared.json")
    text = manifest.read_text()
    changes = ("documents", "documenta"), ("checksum", "checksul"), ('version": 1', 'version": 3')
    for damaged in "", text[:-9], *(text.replace(*change) for change in changes):
        manifest.write_text(damaged)
        with pytest.raises(UserError, match=r"prepared\.json is damaged. Move"):
            run(path)


def test_a_manifest_that_names_a_column_with_half_a_character_is_not_damaged(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "t"}, {"prompt": "q", "\ud83d": 1}, {"\ud83d": 1, "x": 2}])
    first, again = run(path), run(path)
    assert again.reused and again.notes() == first.notes() and again.skips.total == 1


def test_a_source_is_read_for_its_checksum_only_if_it_was_touched(tmp_path, monkeypatch):
    path, hashed, checksum = questions(tmp_path, 1), [], growth.checksum
    monkeypatch.setattr(growth, "checksum", lambda file: hashed.append(file) or checksum(file))
    assert not run(path).reused and run(path).reused and len(hashed) == 1
    os.utime(path, (1, 1))
    assert run(path).reused and run(path).reused and len(hashed) == 2
    path.write_text(path.read_text().replace("q0", "q1"))
    os.utime(path, (1, 1))
    assert prepared(path) == [exchange("q1", "ok")]


def test_a_run_keeps_the_shards_that_the_first_release_prepared(tmp_path, caplog):
    """It read this file as prompts, by its name. A run that began on those must go on with them."""
    shutil.copytree(Path(__file__).parents[1] / "stored/v1/prepared", tmp_path, dirs_exist_ok=True)
    for _ in range(2):
        ensure_shards(DataOptions(str(tmp_path / "my_questions.txt")), tmp_path / "out", TOKENIZER, **settings())
        assert marked_documents(tmp_path / "out") == [exchange("q", "ok"), exchange("r", "ok")]
    assert "from an earlier release" in caplog.text
    assert prepared(tmp_path / "my_questions.txt", context_length=99) == ["«q\nr\n<end>»"]


def test_shards_of_an_earlier_reader_are_made_again_and_stay_at_hand_for_runs(tmp_path, caplog):
    shutil.copytree(Path(__file__).parents[1] / "stored/v1/prepared", tmp_path, dirs_exist_ok=True)
    before = open_corpus(tmp_path / "out").fingerprint
    assert prepared(tmp_path / "my_questions.txt") == ["«q\nr\n<end>»"]
    kept = Path(caplog.text.partition("--data_path=")[2].strip())
    assert open_corpus(kept).fingerprint == before != open_corpus(tmp_path / "out").fingerprint


def test_a_run_keeps_the_other_splits_that_an_earlier_reader_took(tmp_path, monkeypatch):
    for name in "train", "test":
        write_jsonl(tmp_path / f"data/{name}.jsonl", [{"prompt": name}])
    with monkeypatch.context() as earlier:
        earlier.setattr("fms_fsdp.data.prepare.destination.READER_VERSION", 2)
        earlier.setattr(preparation, "training_split", lambda files, _: files)
        both = prepared(tmp_path / "data")
    ensure_shards(DataOptions(str(tmp_path / "data")), tmp_path / "out", TOKENIZER, **settings())
    assert marked_documents(tmp_path / "out") == both and len(both) == 2
    assert prepared(tmp_path / "data") == [exchange("train", "ok")]


def test_an_output_inside_the_source_is_not_read_back(tmp_path):
    questions(tmp_path, 2)
    summaries = [prepare(str(tmp_path), tmp_path / "out", TOKENIZER, **settings()) for _ in range(2)]
    assert summaries[1].reused and summaries[1].documents == 2


def on_ranks(size, work):
    """Ranks as threads, each with a gloo group of its own."""
    store = dist.HashStore()

    def rank(number):
        group = dist.ProcessGroup(store, number, size)
        backend = dist.ProcessGroupGloo(store, number, size, datetime.timedelta(seconds=60))
        group._register_backend(World().device, dist.ProcessGroup.BackendType.GLOO, backend)
        group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        return work(World(rank=number, size=size, control=group))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(rank, range(size)))


def test_ranks_share_the_answering_in_step_and_give_the_shards_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    rows = [{"turns": ["q", "again"]}] + [{"prompt": f"q{n}"} for n in range(520)]
    alone = prepared(write_jsonl(tmp_path / "one/a.jsonl", rows), answer=Model())
    path, models = write_jsonl(tmp_path / "two/a.jsonl", rows), [Model(), Model()]
    summaries = on_ranks(2, lambda world: run(path, byte_tokenizer(), answer=models[world.rank], world=world))
    assert [model.batches for model in models] == [[256, 1, 9], [256, 0, 0]]
    assert summaries[0] == summaries[1] and marked_documents(tmp_path / "two/out") == alone

    def refused(world):
        with pytest.raises(UserError, match="does not exist"):
            run(tmp_path / "absent.jsonl", byte_tokenizer(), world=world)

    on_ranks(2, refused)


def ensured(tmp_path, **options):
    options = ensure_shards(DataOptions(str(tmp_path / "data"), **options), tmp_path / "out", TOKENIZER, **settings())
    corpus = Corpus(options, TOKENIZER, VOCAB_SIZE, tmp_path / "index")
    return corpus, [[d["tokens"].tolist() for d in corpus.documents(n)] for n in range(len(corpus.weights))]


def test_shards_are_used_in_place(tmp_path):
    write_foreign(tmp_path / "data/dataset=web/part/a.arrow", [[5]])
    write_jsonl(tmp_path / "data/meta/counts.csv", ["dataset/filename,documents,tokens"])
    assert ensured(tmp_path, datasets=("dataset=web",), col_name="tokens")[1] == ensured(tmp_path)[1] == [[[5, END]]]
    assert not (tmp_path / "out").exists()
    with pytest.raises(UserError, match="--regenerate needs chats"):
        ensure_shards(DataOptions(str(tmp_path / "data")), tmp_path / "out", TOKENIZER, **settings(regenerate=True))


@pytest.mark.parametrize("lost", ["plan.json", "config.yaml", ".lock"])
def test_runs_and_models_in_the_data_folder_are_not_data(tmp_path, lost):
    write_jsonl(tmp_path / "data/chats.jsonl", [{"text": "a"}])
    for name in "run", "model":
        shutil.copytree(Path(__file__).parents[1] / "stored/v1" / name, tmp_path / "data/runs" / name)
    (tmp_path / "data/runs/run/.lock").touch()
    (tmp_path / "data/runs/run" / lost).unlink()
    assert ensured(tmp_path)[1] == [[[*TOKENIZER.encode("a"), END]]]


def test_training_on_the_current_folder_reads_its_chats(tmp_path, monkeypatch, train, finished_run):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished_run, "runs/earlier")
    write_jsonl(Path("chats.jsonl"), [[user(f"q{n}"), assistant(f"a{n}")] for n in range(20)])
    for _ in range(2):
        train(Path("runs/new"), data_path=".", corpus_tokens=None)
        assert len(stored(Path("runs/new/prepared"))) == 20


def test_data_that_lies_unread_beside_shards_is_named(tmp_path, caplog):
    write_foreign(tmp_path / "data/web/a.arrow", [[5]])
    write_jsonl(tmp_path / "data/README.md", [])
    assert ensured(tmp_path)[1] == [[[5, END]]] and not caplog.text
    write_jsonl(tmp_path / "data/chats.jsonl", [{"text": "a"}])
    assert ensured(tmp_path)[1] == [[[5, END]]]
    assert "web/a.arrow" in caplog.text and "chats.jsonl" in caplog.text


@pytest.mark.parametrize(
    "rows", [[{"text": "t" * 99}], [{"prompt": "q" * 99}], [{"turns": ["q", "r"]}], [{"prompt": "q" * 2000}]]
)
def test_the_longest_prompt_is_estimated_from_raw_data_and_from_shards(tmp_path, rows):
    write_jsonl(tmp_path / "data/a.jsonl", rows)
    expected = Stream(ensured(tmp_path)[0], 8, 0).longest_prompt(16)
    for folder in "data", "out":
        lengths = sample_lengths(DataOptions(str(tmp_path / folder)), TOKENIZER, False, 2)
        assert prompt_bound(lengths.latest_answer, 16, 16) == expected
        assert lengths.longest_unanswered == (lengths.latest_answer if folder == "data" else 0)
    assert sample_lengths(DataOptions("owner/name"), TOKENIZER, False, 2) == Lengths()


def test_the_estimate_takes_shards_with_ids_beyond_the_tokenizer(tmp_path):
    tokens = np.full(50, len(TOKENIZER) + 1)
    write_shard(tmp_path / "a.arrow", [{"tokens": tokens, "mask": np.arange(50) >= 40}], {})
    assert sample_lengths(DataOptions(str(tmp_path)), TOKENIZER, False, 2).latest_answer == 40


def test_data_sets_are_prepared_apart_and_mix_with_shards(tmp_path):
    write_foreign(tmp_path / "data/web/a.arrow", [[5]])
    write_jsonl(tmp_path / "data/chat.jsonl", [{"prompt": "q"}])
    for _ in range(2):
        corpus, (web, chat) = ensured(tmp_path, datasets=("web", "chat.jsonl"), weights=(1, 3))
        assert corpus.weights == (0.25, 0.75) and web == [[5, END]] and chat[0][-3:] == answer_ok([[]], 0)[0]


def test_parquet_gets_the_delimiters_of_the_flags(tmp_path):
    write_jsonl(tmp_path / "data/ignored.jsonl", [{"text": "no"}])
    pq.write_table(pa.table({"body": ["a"], "text": ["no"]}), tmp_path / "data/a.parquet")
    _, documents = ensured(tmp_path, file_type="hf_parquet", col_name="body", bos_token=7, eos_token=8)
    assert documents == [[[7, *TOKENIZER.encode("a"), 8]]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"datasets": ("wbe",)}, "wbe does not exist.*Did you mean web"),
        ({"datasets": ("web",), "weights": (1, 2)}, "2 values for 1"),
        ({"weights": (0,)}, "not all zero"),
        ({"weights": (float("nan"),)}, "finite"),
        ({"file_type": "hf_parquet"}, "no file of --file_type"),
    ],
)
def test_check_source(tmp_path, options, message):
    write_foreign(tmp_path / "web/a.arrow", [[5]])
    check_source(DataOptions(str(tmp_path), ("web",), (1,)))
    with pytest.raises(UserError, match=message):
        check_source(DataOptions(str(tmp_path), **options))


@pytest.mark.parametrize(
    ("flag", "message"), [("--file_type=csv", "auto, arrow, hf_parquet"), ("--validation_share=1", "0.5")]
)
def test_wrong_data_flags_are_refused(tmp_path, refusal, flag, message):
    assert message in refusal(main, ["train", "--model_path=m", f"--data_path={tmp_path}", flag])
