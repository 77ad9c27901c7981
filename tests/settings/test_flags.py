"""A flag is obeyed or refused, config.yaml is true, and --config takes it back."""

import contextlib
import json
import re
import shutil
import typing
from concurrent.futures import ThreadPoolExecutor
from dataclasses import MISSING, asdict, fields
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from kills import same
from tiny import SMALL_RUN, tiny_tokenizer
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import speculator
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from fms_fsdp.options import parse, to_yaml
from speculator.cli import COMMANDS, main, read_flags
from speculator.settings.train import TrainConfig
from speculator.settings.unused import without_unused
from speculator.training.plan.recipes import with_defaults

SHORT = {"num_steps": 3, "stage2_start_step": 2, "corpus_tokens": 100, "answer_length": 8, "stage2_seq_length": 5}
SHORT |= {"param_dtype": "fp32", "base_dtype": "fp32"}
# The other flags are tried on a replay, which is several times quicker.
NEED_THE_MODEL = "answer_length", "recipe", "stage2_start_step", "stage2_batch_size", "stage2_seq_length"
# With any of these a short run ends with other weights.
CHANGE_THE_WEIGHTS = {
    "n_speculator_heads": 2,
    "speculator_width": 16,
    "speculator_tie_weights": False,
    "speculator_scale_input": False,
    "speculator_tables": "random",
    "draft_vocab_size": 100,
    "answer_length": 12,
    "validation_share": 0.5,
    "seq_length": 8,
    "recipe": "tuned",
    "stage2_start_step": 1,
    "batch_size": 1,
    "global_batch_size": 4,
    "stage2_batch_size": 2,
    "stage2_seq_length": 6,
    "optimizer": "adamw",
    "learning_rate": 0.01,
    "grad_clip_thresh": 1e-9,
    "loss": "ce",
    "teacher_temperature": 1.0,
    "depth_decay": 0.5,
    "seed": 1,
    "param_dtype": "bf16",
}
# These need another flag, or mean nothing here.
WITHOUT_EFFECT = {
    "model_variant": "7b",
    "tp_size": 2,
    "vocab_size": 9,
    "col_name": "text",
    "bos_token": 1,
    "resuming_dataset": True,
    "profiler_rank0_only": False,
    "tracker_dir": "there",
    "tracker_run_id": "id",
    "logical_shards": 8,
    "num_workers": 2,
    "selective_checkpointing": "1/2",
    "training_stage": "initial",
}


def every_flag():
    for command, kind in COMMANDS.items():
        hints = typing.get_type_hints(kind)
        for field in fields(kind):
            yield command, field, next(iter(typing.get_args(hints[field.name])), hints[field.name])


def saved(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_every_flag_of_every_command_has_a_test():
    tests = "\n".join(path.read_text() for path in Path(__file__).parents[1].rglob("*.py"))
    words = set(re.findall(r"\w+", tests))
    assert not {field.name for _, field, _ in every_flag()} - words


def test_a_flag_with_no_value_is_refused():
    for command, field, kind in every_flag():
        if kind is bool:
            continue
        empty_is_a_value = field.default == () or field.metadata.get("may_be_empty")
        for typed in [f"--{field.name}"] + [f"--{field.name}=", f"--{field.name}= "] * (not empty_is_a_value):
            with pytest.raises(UserError, match=f"--{field.name} has no value"):
                parse(COMMANDS[command], read_flags([typed]))


@pytest.mark.parametrize("command", COMMANDS)
def test_any_value_of_any_flag_comes_back_from_a_config_file(command, tmp_path, monkeypatch):
    monkeypatch.setattr(COMMANDS[command], "__post_init__", lambda self: None, raising=False)
    typed = {}
    for _, field, kind in (flag for flag in every_flag() if flag[0] == command):
        number = min(max(field.metadata.get("low", 7), 7), field.metadata.get("high", 7))
        others = {bool: not field.default, int: number, float: number / 3e5, str: "a: 'b' #é"}
        typed[field.name] = [*field.metadata["choices"]][-1] if field.metadata["choices"] else others[kind]
    config = parse(COMMANDS[command], read_flags([f"--{name}={value}" for name, value in typed.items()]))
    (tmp_path / "config.yaml").write_text(to_yaml(asdict(config)), encoding="utf-8")
    assert parse(COMMANDS[command], {"config": tmp_path / "config.yaml"}) == config
    assert sum(getattr(config, field.name) != field.default for field in fields(config)) >= len(typed) - 2


@pytest.fixture(scope="module")
def short_run(train, tmp_path_factory):
    run = tmp_path_factory.mktemp("flags") / "run"
    return run, train(run, **SHORT)[0]


@pytest.fixture(scope="module")
def replay(train, short_run):
    flags = SHORT | {"data_path": short_run[0] / "corpus", "corpus_tokens": None, "num_steps": 2}
    run = short_run[0].with_name("replay")
    return run, train(run, **flags)[0], flags


@pytest.mark.parametrize("flag", CHANGE_THE_WEIGHTS)
def test_a_new_run_obeys_a_flag_and_a_finished_one_refuses_it(flag, short_run, replay, train, tmp_path, refusal):
    run, weights, flags = (*short_run, SHORT) if flag in NEED_THE_MODEL else replay
    flags = flags | {flag: CHANGE_THE_WEIGHTS[flag]}
    assert not same(train(tmp_path / "new", **flags)[0], weights)
    assert saved(tmp_path / "new")[flag] == CHANGE_THE_WEIGHTS[flag]
    assert "and is now" in refusal(train, shutil.copytree(run, tmp_path / "finished"), **flags)
    assert saved(tmp_path / "finished") == saved(run)


def test_the_flags_that_change_the_algorithm_are_obeyed(train, tmp_path, monkeypatch):
    monkeypatch.setattr("speculator.training.plan.recipes.FEWEST_MUON_ROWS", 8)
    monkeypatch.setattr("speculator.training.objective.sampled_softmax.COMMON", 8)
    monkeypatch.setattr("speculator.training.objective.sampled_softmax.OTHERS", 8)
    flags = SHORT | {"sampled_softmax": False, "muon_blocks": False}
    plain, _ = train(tmp_path / "plain", **flags)
    for flag in "sampled_softmax", "muon_blocks":
        assert not same(train(tmp_path / flag, **flags | {flag: True})[0], plain)


def test_a_flag_with_no_effect_is_named_and_not_recorded(short_run, train, tmp_path, capsys):
    assert same(train(tmp_path, **SHORT, **WITHOUT_EFFECT)[0], short_run[1])
    named = " ".join(line for line in capsys.readouterr().err.splitlines() if "no effect" in line)
    assert [flag for flag in WITHOUT_EFFECT if f"--{flag}" not in named] == []
    assert saved(tmp_path) | {"ckpt_save_path": ""} == saved(short_run[0]) | {"ckpt_save_path": ""}


def test_the_defaults_of_every_command_draw_no_warning(caplog):
    for kind in COMMANDS.values():
        needed = {
            field.name: [*field.metadata["choices"], "a"][0] for field in fields(kind) if field.default is MISSING
        }
        needed |= {"output": "a"} if hasattr(kind, "push_to_hub") else {}
        config = parse(kind, needed | ({"model_path": "a"} if hasattr(kind, "model_path") else {}))
        assert without_unused(config) == config
    assert not caplog.text


def test_config_yaml_repeats_a_fine_tuning_of_another_family(train, tmp_path):
    train(tmp_path / "eagle3", drafter="eagle3", speculator_width=None, **SHORT)
    train(tmp_path / "tuned", init_from=tmp_path / "eagle3", speculator_width=None, **SHORT)
    assert (saved(tmp_path / "tuned")["drafter"], saved(tmp_path / "tuned")["speculator_width"]) != ("mlp", 4096)
    main(["train", f"--config={tmp_path}/tuned/config.yaml", f"--ckpt_save_path={tmp_path}/again"])
    tuned, again = ((tmp_path / run / "speculator/model.safetensors").read_bytes() for run in ("tuned", "again"))
    assert tuned == again


def test_num_steps_says_that_it_brings_fms_fsdps_values(train, tmp_path, capsys):
    flags = SHORT | {"optimizer": None, "num_steps": 1}
    train(tmp_path / "implied", **flags)
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "fms-fsdp's values" in line)
    assert "optimizer=adamw" in line and "--recipe=tuned" in line and "seq_length" not in line
    train(tmp_path / "tuned", recipe="tuned", **flags)
    assert "fms-fsdp" not in capsys.readouterr().err
    assert [saved(tmp_path / run)["optimizer"] for run in ("implied", "tuned")] == ["adamw", "muon"]


def test_either_recipe_goes_with_a_step_count_or_a_time_budget():
    def resolved(**flags):
        return with_defaults(TrainConfig(model_path="m", **flags), World())

    assert (resolved(num_steps=500, recipe="tuned").seq_length, resolved(recipe="fms_fsdp").seq_length) == (1024, 4096)
    assert resolved(recipe="fms_fsdp").stage2_start_step is None
    stage1_ends = [resolved(num_steps=500, **flags).stage2_start_step for flags in ({}, {"stage2_share": 0.1})]
    assert stage1_ends == [500 * 15 // 21, 450]


def test_a_pure_replay_loads_no_block(short_run, train, tmp_path, monkeypatch):
    blocks, build = [], LlamaDecoderLayer.__init__
    monkeypatch.setattr("speculator.commands.job.open_base", lambda *_: pytest.fail("The model was loaded."))
    monkeypatch.setattr(
        LlamaDecoderLayer, "__init__", lambda self, *a, **k: build(self, *a, **k) or blocks.append(self)
    )
    unset = dict.fromkeys(["num_steps", "stage2_start_step", "corpus_tokens", "smoke_test"])
    _, lines = train(tmp_path, data_path=short_run[0] / "corpus", minutes=1e-4, stage2_share=0, **unset)
    assert lines and all(weight.is_meta for block in blocks for weight in block.parameters())


def test_states_past_trace_gb_are_not_stored(short_run, train, tmp_path):
    train(tmp_path, trace_gb=0, **SHORT)
    stored, plain = (sum(path.stat().st_size for path in run.glob("corpus/*")) for run in (short_run[0], tmp_path))
    assert plain < stored / 3


def test_resuming_dataset_goes_on_from_the_other_runs_row(short_run, train, tmp_path):
    train(tmp_path, ckpt_load_path=short_run[0], resuming_dataset=True, **SHORT)
    rows = [json.loads((run / "plan.json").read_text())["trained"]["row"] for run in (short_run[0], tmp_path)]
    assert rows == [6, 12]


def test_tokenizer_path_and_max_prompts_are_obeyed(short_run, tmp_path):
    tokenizer, prompts = tiny_tokenizer(), tmp_path / "prompts.jsonl"
    tokenizer.chat_template = "{{ raise_exception('the other tokenizer') if messages[0].content == 'two' }}x"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    prompts.write_text('{"prompt": "one"}\n{"prompt": "two"}\n')
    flags = [f"--speculator_path={short_run[0]}", f"--prompts={prompts}", f"--tokenizer_path={tmp_path}/tokenizer"]
    flags += ["--max_new_tokens=2", "--tree_size=1", "--timed=false", "--device=cpu"]
    main(["evaluate", *flags, "--max_prompts=1"])
    with pytest.raises(SystemExit):
        main(["evaluate", *flags])


def test_a_models_own_code_runs_only_with_trust_remote_code(tiny_folder, tmp_path, refusal, monkeypatch):
    model, ran = shutil.copytree(tiny_folder, tmp_path / "model"), tmp_path / "ran"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (model / "own.py").write_text(
        f"from transformers import LlamaConfig\nopen({str(ran)!r}, 'w').close()\nclass Own(LlamaConfig): ...\n"
    )
    changes = {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | changes))
    assert "--trust_remote_code" in refusal(main, ["plan", f"--model_path={model}"]) and not ran.exists()
    with contextlib.suppress(SystemExit):  # it has a config, and no model
        main(["plan", f"--model_path={model}", "--trust_remote_code"])
    assert ran.exists()


def test_an_overlong_prompt_is_named(short_run):
    with pytest.raises(UserError, match=r"Prompt 2, 'xxx.*context is 512"):
        speculator.load(short_run[0], tree_size=1, device="cpu").evaluate(["one", "x" * 600])


def test_a_moved_model_brings_a_hint_of_model_path(tmp_path):
    stored = Path(__file__).parents[1] / "stored/v1"  # whose speculator names the folder "model"
    with contextlib.chdir(tmp_path), pytest.raises(UserError, match="if that has moved, give --model_path"):
        shutil.copytree(stored / "run/speculator", "speculator")
        Path("model").mkdir()
        speculator.load("speculator", device="cpu")


def test_training_runs_in_a_thread(tiny_folder, short_run, tmp_path):
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(speculator.train, tiny_folder, **SMALL_RUN | SHORT, ckpt_save_path=tmp_path).result()
    weights = "speculator/model.safetensors"
    assert (run / weights).read_bytes() == (short_run[0] / weights).read_bytes()


def test_version(capsys):
    main(["--version"])
    assert capsys.readouterr().out == f"speculator {version('speculator')}\n"
