import json
import shutil

import pytest
import torch
import yaml
from kills import kill_at, same
from tiny import ARCHITECTURES, save_tiny
from transformers import LlamaConfig

from fms_fsdp.data.stream.shards import read_shard
from fms_fsdp.mesh import World
from speculator.cli import main
from speculator.drafters import FAMILIES, FROM_SCRATCH
from speculator.settings.train import TrainConfig
from speculator.training.plan.drafter_flags import new_shape
from speculator.training.plan.recipes import with_defaults
from speculator.training.trainer import Trainer

CASES = [pytest.param(family, "llama", marks=[pytest.mark.slow] * ("dflash" in family)) for family in FROM_SCRATCH]
CASES += [pytest.param("mlp", name, marks=pytest.mark.slow) for name in ARCHITECTURES if name != "llama"]


@pytest.mark.parametrize(("family", "architecture"), CASES)
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(family, architecture, train, tmp_path, monkeypatch):
    flags = {"drafter": family, "model_path": save_tiny(tmp_path / "model", architecture)}
    flags["draft_vocab_size"] = 200 * FAMILIES[family].reduces_vocabulary
    weights, metrics = train(tmp_path / "unbroken", **flags)
    kill_at(6, monkeypatch, train, tmp_path / "broken", **flags)  # in stage 1
    kill_at(8, monkeypatch, train, tmp_path / "broken", **flags)  # in stage 2
    resumed, lines = train(tmp_path / "broken", **flags)
    assert same(resumed, weights)
    for key in "step", "stage", "loss", "lr", "tokens_seen":
        assert [line[key] for line in lines] == [line[key] for line in metrics]
    assert [line["stage"] for line in lines] == [1] * 8 + [2] * 4


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(train, tmp_path, capsys):
    weights, _ = train(tmp_path)
    part = next((tmp_path / "checkpoints/step_12_ckp").glob("*.safetensors"))
    part.write_bytes(part.read_bytes()[:-1] + b"x")
    (tmp_path / "checkpoints/step_9_ckp/manifest.json").unlink()
    shutil.rmtree(tmp_path / "speculator")
    assert same(train(tmp_path)[0], weights)
    said = capsys.readouterr().err
    assert "step_12_ckp is damaged" in said and "step_9_ckp is damaged" in said
    assert f"Resuming from {tmp_path}/checkpoints/step_6_ckp" in said


def test_a_resume_of_something_else_is_refused(train, finished_run, tmp_path, refusal):
    run = shutil.copytree(finished_run, tmp_path / "run")
    assert "width was 32, and is now 48" in refusal(train, run, speculator_width=48)
    assert "the model" in refusal(train, run, model_path=save_tiny(tmp_path / "other", seed=1))
    assert "--use_dummy_dataset was False" in refusal(train, run, use_dummy_dataset=True)
    assert "the source of the data" in refusal(train, run, data_path=finished_run / "corpus")


def test_a_non_finite_loss_stops_the_run_and_spares_the_checkpoint(train, tmp_path, refusal, monkeypatch):
    weights, _ = train(tmp_path / "unbroken")
    kill_at(5, monkeypatch, train, tmp_path / "run")
    step = Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda self, parts, *_: step(self, parts, 1e38))
        assert "not finite" in refusal(train, tmp_path / "run")
    assert same(train(tmp_path / "run")[0], weights)


def test_a_budgeted_run_keeps_its_plan_and_its_config_repeats_it(train, tmp_path):
    unset = dict.fromkeys(["num_steps", "stage2_start_step", "corpus_tokens", "report_interval", "checkpoint_interval"])
    weights, metrics = train(tmp_path / "run", minutes=0.03, **unset)
    settings = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert 0 < settings["stage2_start_step"] < settings["num_steps"] == metrics[-1]["step"]

    shutil.rmtree(tmp_path / "run/checkpoints")
    shutil.rmtree(tmp_path / "run/speculator")
    assert same(train(tmp_path / "run", minutes=0.01, **unset)[0], weights)
    main(["train", f"--config={tmp_path}/run/config.yaml", f"--ckpt_save_path={tmp_path}/again"])
    again = tmp_path / "again/speculator/model.safetensors"
    assert again.read_bytes() == (tmp_path / "run/speculator/model.safetensors").read_bytes()


@pytest.mark.parametrize("family", FROM_SCRATCH)
def test_num_steps_extends_a_budgeted_run(family, train, tmp_path):
    unset = {"drafter": family, "speculator_width": None, "optimizer": None, "stage2_start_step": 2, "seq_length": 8}
    steps = train(tmp_path, minutes=0.001, num_steps=None, **unset)[1][-1]["step"]
    assert train(tmp_path, num_steps=steps + 1, **unset)[1][-1]["step"] == steps + 1


def test_a_cpu_trains_a_small_eagle3_and_one_for_llama_cpp_has_few_wide_heads():
    model = LlamaConfig(hidden_size=2048, intermediate_size=8192, num_attention_heads=32)

    def shape(**flags):
        found = new_shape(model, with_defaults(TrainConfig(model_path="x", drafter="eagle3", **flags), World()))
        return found.inner_width, found.heads, found.head_width

    assert [shape(), shape(engine="llama.cpp")] == [(1024, 32, 64), (1024, 8, 128)]
    assert shape(engine="llama.cpp", speculator_units=9999) == (5504, 32, 64)


def test_steps_that_do_not_unroll_train_the_first_position_as_the_others_do(train, tmp_path):
    flags = {"drafter": "eagle3", "num_steps": 3, "stage2_start_step": 3}
    (_, every), (_, third) = (train(tmp_path / str(n), **flags, unroll_interval=n) for n in (1, 3))
    assert [len(line["loss_by_depth"]) for line in third] == [1, 1, 7]
    assert third[0]["loss"] == pytest.approx(every[0]["loss_by_depth"][0], rel=0.01)


def test_accumulation_gives_the_losses_of_one_large_batch(train, tmp_path):
    exact = {"base_dtype": "fp32", "param_dtype": "fp32"}  # some processors default to bfloat16
    _, large = train(tmp_path / "large", batch_size=4, stage2_batch_size=8, **exact)
    _, small = train(tmp_path / "small", batch_size=1, stage2_batch_size=2, global_batch_size=4, **exact)
    assert [line["loss"] for line in small] == pytest.approx([line["loss"] for line in large], abs=1e-4)


def test_replayed_states_give_the_losses_of_reading_the_text_again(train, tmp_path):
    text = tmp_path / "text.jsonl"
    text.write_text(json.dumps({"text": "x" * 35}) + "\n")  # with its end token, exactly a row
    flags = {"data_path": text, "batch_size": 1, "num_steps": 1}
    _, read = train(tmp_path / "read", **flags)
    _, replayed = train(tmp_path / "replayed", replay_tokens=36, **flags)
    assert list((tmp_path / "replayed/traces").glob("*.arrow"))
    assert replayed[0]["loss"] == pytest.approx(read[0]["loss"], rel=0.02)


def test_the_original_recipe_counts_its_tokens_and_moves_its_norms(train, tmp_path):
    recipe = {"config": "configs/fms_fsdp.yaml", "optimizer": None, "use_dummy_dataset": True, "stage2_start_step": 12}
    weights, metrics = train(tmp_path, **recipe)
    assert [line["tokens_seen"] for line in metrics] == [8 * (32 + 4) * step for step in range(1, 13)]
    assert weights["emb.0.weight"].shape == weights["head.0.weight"].shape == (264, 32)
    assert weights["ln.0.weight"].dtype == torch.float32 and (weights["ln.0.weight"] != 1).all()
    assert metrics[0]["loss"] == pytest.approx(sum(metrics[0]["loss_by_depth"]))


@pytest.mark.parametrize("chat", [True, False])
def test_the_model_writes_its_own_corpus(chat, train, tmp_path):
    train(tmp_path / "run", model_path=save_tiny(tmp_path / "model", chat=chat), num_steps=1)
    documents = [document for path in (tmp_path / "run/corpus").glob("*.arrow") for document in read_shard(path)]
    assert sum(len(document["tokens"]) for document in documents) >= 800
    assert len({document["tokens"].tobytes() for document in documents}) == len(documents)
    assert all((document["tokens"][0] == 1) == chat and document["mask"][-1] for document in documents)


@pytest.mark.parametrize("flag", ["init_from", "ckpt_load_path"])
def test_a_run_can_start_from_another(flag, train, finished_run, tmp_path):
    first = json.loads((finished_run / "metrics.jsonl").read_text().splitlines()[0])
    _, metrics = train(tmp_path, speculator_width=None, drafter="mlp", **{flag: finished_run})
    assert metrics[0]["step"] == 1 and metrics[0]["loss"] < first["loss"]


@pytest.mark.parametrize(
    "flags", [{"param_dtype": "bf16"}, {"param_dtype": "fp16"}, {"fsdp_activation_checkpointing": 1}]
)
def test_precisions_and_recomputation_follow_float32(flags, train, tmp_path):
    _, plain = train(tmp_path / "plain", param_dtype="fp32", num_steps=4)
    _, other = train(tmp_path / "other", num_steps=4, **flags)
    assert [line["loss"] for line in other] == pytest.approx([line["loss"] for line in plain], rel=0.03)


def test_a_folder_with_someone_elses_files_is_not_overwritten(train, tmp_path, refusal):
    (tmp_path / "config.yaml").write_text("mine: true\n")
    assert "would be overwritten" in refusal(train, tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine: true\n"
