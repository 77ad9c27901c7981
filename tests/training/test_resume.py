"""A run is what was asked: a resume keeps forgotten settings, and refuses contradicted ones."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import sentencepiece
import yaml
from kills import Killed, dying, kill_at, same
from safetensors.torch import load_file
from tiny import SMALL_RUN, save_tiny, tiny_model, tiny_tokenizer
from transformers import AutoTokenizer

import speculator
from fms_fsdp.backends.plain import Plain
from fms_fsdp.base.loading import load as loading
from fms_fsdp.base.loading.fingerprint import model_fingerprint
from fms_fsdp.base.loading.pretrained import load_tokenizer
from speculator.cli import main
from speculator.drafters.stored import Speculator
from speculator.export.formats.llama import add_tokenizer
from speculator.storage.plan_file import ASKED, read_plan, write_plan
from speculator.storage.run_folder import RunFolder
from speculator.training.plan import resume
from speculator.training.plan.run_plan import Plan
from speculator.training.trainer import Trainer

BRIEF = {"num_steps": 4, "stage2_start_step": 3, "corpus_tokens": 100, "answer_length": 8, "checkpoint_interval": 2}
OWN = BRIEF | {"seed": 1, "loss": "ce", "answer_temperature": 0.3, "depth_decay": 0.5, "speculator_tie_weights": False}


def go_on(run, *flags):
    main(["train", f"--ckpt_save_path={run}", "--evaluate=false", "--smoke_test=none", "--device=cpu", *flags])
    return load_file(run / "speculator/model.safetensors")


def saved(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def without_its_flags(run):
    """As the release before stored it."""
    record = read_plan(folder := RunFolder(run))
    del record.facts[ASKED]
    record.facts["recipe"] = record.chosen.pop("recipe")
    write_plan(record, folder)


@pytest.fixture(scope="module")
def runs(train, tmp_path_factory):
    """One run: stopped with text alone, stopped with weights, and finished."""
    root = tmp_path_factory.mktemp("resume")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Plan, "follow_the_clock", dying(Plan.follow_the_clock, 2))
        train(root / "text", **OWN)
    kill_at(3, pytest.MonkeyPatch(), train, root / "weights", **OWN)
    train(root / "finished", **OWN)
    return root


@pytest.fixture
def copy_of(runs, tmp_path):
    return lambda name: shutil.copytree(runs / name, tmp_path / name)


@pytest.mark.parametrize("stored", ["text", "weights", "weights of the release before"])
def test_forgotten_flags_are_the_runs_own(stored, runs, copy_of):
    run = copy_of(stored.split()[0])
    if "before" in stored:
        without_its_flags(run)
    assert same(go_on(run), load_file(runs / "finished/speculator/model.safetensors"))
    assert saved(run) | {"ckpt_save_path": ""} == saved(runs / "finished") | {"ckpt_save_path": ""}


@pytest.mark.parametrize(
    ("stored", "flag", "values"),
    [
        ("text", "--seed=2", "1, and is now 2"),
        ("text", "--answer_temperature=none", "0.3, and is now None"),
        ("weights", "--seed=2023", "1, and is now 2023"),  # the default, but stated
        ("weights", "--loss=kl", "ce, and is now kl"),
        ("weights", "--seq_length=16", "32, and is now 16"),
        ("weights", "--learning_rate=0.001", "0.003, and is now 0.001"),
        ("weights", "--batch_size=1", "2, and is now 1"),  # which we chose
        ("weights", "--num_steps=3", "4, and is now 3"),
        ("weights", "--stage2_start_step=1", "3, and is now 1"),
        ("weights", "--recipe=tuned", "fms_fsdp, and is now tuned"),
    ],
)
def test_a_contradiction_is_refused_with_both_values(stored, flag, values, copy_of, refusal):
    run = copy_of(stored)
    before = {path: path.read_bytes() for path in run.iterdir() if path.is_file()}
    assert f"{flag.partition('=')[0]} was {values}" in refusal(go_on, run, flag)
    assert before == {path: path.read_bytes() for path in run.iterdir() if path.is_file()}


def test_a_run_keeps_its_algorithm_on_another_kind_of_device(train, tmp_path, monkeypatch):
    flags = BRIEF | {"recipe": "tuned", "param_dtype": "fp32", "use_dummy_dataset": True}
    kill_at(3, monkeypatch, train, tmp_path / "moved", **flags)
    monkeypatch.setattr(Plain, "is_compute_bound", False)
    for run, expected in ("moved", True), ("new", False):
        train(tmp_path / run, **flags)
        assert saved(tmp_path / run)["sampled_softmax"] is expected


def test_a_launch_inherits_no_server_and_no_trust(copy_of):
    folder = RunFolder(copy_of("weights"))
    record = read_plan(folder)
    record.settings |= {"server": "localhost:1", "trust_remote_code": True, "tracker": "wandb", "nproc": 2}
    write_plan(record, folder)
    without_its_flags(folder.path)
    flags = resume.with_forgotten({"ckpt_save_path": str(folder.path)})
    assert flags["seed"] == 1 and not flags.keys() & {"server", "trust_remote_code", "tracker", "nproc"}


def test_the_shape_and_the_batch_may_change_until_there_are_weights(copy_of):
    go_on(run := copy_of("text"), "--speculator_width=16", "--batch_size=1")
    assert [saved(run)[name] for name in ("speculator_width", "global_batch_size", "seed")] == [16, 1, 1]


def test_a_run_that_has_stored_nothing_starts_afresh(copy_of, train):
    shutil.rmtree((run := copy_of("text")) / "corpus")
    train(run, **BRIEF)
    assert (saved(run)["seed"], saved(run)["loss"]) == (2023, "kl")


def test_a_run_that_failed_takes_the_cure_that_its_error_names(copy_of, refusal, monkeypatch):
    run, step = copy_of("weights"), Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda self, parts, rate, *rest: step(self, parts, 1e38, *rest))
        assert "lower --learning_rate" in refusal(go_on, run)
    assert "--seed was" in refusal(go_on, run, "--learning_rate=0.001", "--seed=2")
    kill_at(2, monkeypatch, lambda run: go_on(run, "--learning_rate=0.001", "--param_dtype=fp32"), run)
    assert "--learning_rate was 0.001" in refusal(go_on, run, "--learning_rate=0.002")
    go_on(run)
    assert (saved(run)["learning_rate"], saved(run)["param_dtype"]) == (0.001, "fp32")


def test_an_extension_keeps_forgotten_flags_and_refuses_others(copy_of, refusal):
    run = copy_of("finished")
    assert "--seed was 1" in refusal(go_on, run, "--corpus_tokens=200", "--seed=2")
    go_on(run, "--corpus_tokens=200")
    assert [saved(run)[name] for name in ("num_steps", "seed", "loss")] == [8, 1, "ce"]


def test_a_fine_tuning_has_its_own_folder(runs, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags, name = (
        SMALL_RUN | BRIEF | {"init_from": runs / "finished", "use_dummy_dataset": True},
        Path(tiny_folder).name,
    )
    run = speculator.train(tiny_folder, **flags)
    assert run == Path(f"runs/{name}-from-finished")
    without_its_flags(plain := run.rename(f"runs/{name}-mlp"))
    assert speculator.train(tiny_folder, **flags, ckpt_save_path=plain) == plain and not run.exists()
    with pytest.raises(speculator.UserError, match="--init_from was"):
        speculator.train(tiny_folder, **flags | {"init_from": runs / "weights", "ckpt_save_path": plain})


@pytest.mark.parametrize("shard_size", ["1GB", "50KB"])
def test_a_weight_file_that_the_model_does_not_load_makes_no_other_model(shard_size, tmp_path):
    for seed in 0, 1:
        tiny_model(seed=seed).save_pretrained(tmp_path / str(seed), max_shard_size=shard_size)
    model = str(tmp_path / "0")
    stored = model_fingerprint(model, every_file=True)
    (tmp_path / "0/consolidated.safetensors").write_bytes(b"Mistral's own format")
    assert model_fingerprint(model) == stored != model_fingerprint(str(tmp_path / "1"))


def test_a_run_whose_hash_took_in_such_a_file_still_resumes(runs, train, tmp_path, monkeypatch):
    model = save_tiny(tmp_path / "model")
    (tmp_path / "model/consolidated.safetensors").write_bytes(b"Mistral's own format")
    with monkeypatch.context() as patch:
        patch.setattr(loading, "model_fingerprint", lambda name: model_fingerprint(name, every_file=True))
        kill_at(3, monkeypatch, train, tmp_path / "run", model_path=model, **OWN)
    assert same(go_on(tmp_path / "run"), load_file(runs / "finished/speculator/model.safetensors"))


def test_the_speculator_remembers_its_tokenizer(train, tmp_path, monkeypatch):
    model, tokenizer, run = save_tiny(tmp_path / "model"), tiny_tokenizer(), tmp_path / "run"
    tokenizer.add_tokens(["<own>"])
    tokenizer.chat_template = "{{ raise_exception('mine') if messages[0].content == 'q' }}" + tokenizer.chat_template
    tokenizer.save_pretrained(tmp_path / "private")
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        train(run, model_path=model, tokenizer_path="private", drafter="llama", use_dummy_dataset=True, **BRIEF)
    with pytest.raises(speculator.UserError, match="mine"):
        speculator.load(run, tree_size=1, device="cpu").generate("q")
    main(["export", f"--speculator_path={run}", "--format=transformers", f"--output={tmp_path}/export"])
    assert AutoTokenizer.from_pretrained(tmp_path / "export").get_vocab() == tokenizer.get_vocab()
    assert not [path for path in (tmp_path / "export").iterdir() if b"private" in path.read_bytes()]
    (tmp_path / "private").rename(tmp_path / "moved")
    with pytest.raises(speculator.UserError, match="give --tokenizer_path"):
        speculator.load(run, device="cpu")


def test_an_export_holds_a_sentencepiece_tokenizer_as_it_was(tmp_path):
    lines, own = iter(["the quick brown fox jumps over the lazy dog"] * 50), tmp_path / "own.model"
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_prefix=tmp_path / "own", vocab_size=30)
    (export := tmp_path / "export").mkdir()
    add_tokenizer(Speculator(None, "model", None, tokenizer_path=str(own)), export)
    expected = sentencepiece.SentencePieceProcessor(str(own)).encode("the fox", add_bos=True)
    assert load_tokenizer(str(export)).encode("the fox") == expected


def test_python_sees_a_stop_as_stopped_and_resumes_with_the_runs_settings(copy_of, tiny_folder, monkeypatch):
    run, step = copy_of("weights"), Trainer.step
    launch = {"ckpt_save_path": run, "evaluate": False, "smoke_test": "none", "device": "cpu"}
    monkeypatch.setattr(Trainer, "step", lambda *arguments: os.kill(os.getpid(), signal.SIGUSR1) or step(*arguments))
    with pytest.raises(speculator.Stopped, match="step 3"):
        speculator.train(tiny_folder, **launch)
    assert json.loads((run / "plan.json").read_text())["settings"]["seed"] == 1
