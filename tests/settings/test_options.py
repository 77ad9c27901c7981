import subprocess
import sys
from dataclasses import fields

import pytest
import torch

from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from fms_fsdp.options import parse
from speculator.cli import COMMANDS, main, read_flags
from speculator.drafters import FAMILIES
from speculator.settings.commands import GenerateConfig
from speculator.settings.train import PRESETS, TrainConfig
from speculator.training.objective.losses import LOSSES
from speculator.training.plan.recipes import with_defaults


def settings(*arguments):
    return parse(TrainConfig, read_flags(["--model_path=m", *arguments]), PRESETS)


def test_flags_win_over_the_file_which_wins_over_defaults(tmp_path):
    (tmp_path / "c.yaml").write_text("seed: 5\nminutes: 3\nweights: [1, 2e1]\ndatasets: a, b\n")
    config = settings(f"--config={tmp_path}/c.yaml", "--seed", "6")
    assert (config.seed, config.minutes, config.weights, config.datasets) == (6, 3.0, (1.0, 20.0), ("a", "b"))
    assert config.grad_clip_thresh == 1.0


@pytest.fixture(autouse=True)
def any_data_path(monkeypatch):
    monkeypatch.setattr(TrainConfig, "__post_init__", lambda self: None)


def test_values_take_their_fields_type():
    config = settings("--datasets='dataset=commoncrawl'", "--weights='1'", "--evaluate=false", "--num_steps=1e3")
    assert (config.datasets, config.weights) == (("dataset=commoncrawl",), (1.0,))
    assert config.evaluate is False and config.num_steps == 1000
    assert settings("--smoke_test=None", "--tracker=None", "--use-dummy-dataset").use_dummy_dataset
    for prompt in "123", "a,b", "1e3", "[x]", "None", " two words ":
        assert parse(GenerateConfig, read_flags(["--speculator_path=7", f"--prompt={prompt}"])).prompt == prompt


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--learning_rte=1", "Did you mean learning_rate"),
        ("--batch_size=0", "a whole number, at least 1"),
        ("--batch_size=2.5", "a whole number"),
        ("--num_steps=21.000", "a whole number"),
        ("--minutes=nan", "a number, above 0"),
        ("--minutes=1,5", "a number"),
        ("--drafter=medusa", "one of mlp"),
        ("--evaluate=maybe", "true or false"),
        ("stray", "belongs to no flag"),
    ],
)
def test_a_bad_flag_is_refused_with_its_cure(flag, message):
    with pytest.raises(UserError, match=message):
        settings(flag)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(encoding, tmp_path):
    text = "# My run\r\n\r\nLearning_Rate: 1E-3\r\nloss: CE\r\ntracker_project_name: café\r\nevaluate: No\r\n"
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    config = settings(f"--config={tmp_path}/c.yaml")
    assert (config.learning_rate, config.loss, config.tracker_project_name, config.evaluate) == (
        1e-3,
        "ce",
        "café",
        False,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("training:\n  seed: 1", "not nested"),
        ("seed=1", "name: value"),
        ("seed: " + "[" * 5000, "not valid YAML"),
        ("#" * 100_000, "too large"),
        ("format_version: 99", "format version 99"),
        ("chat_template_kwargs: {a: &a [1], b: [*a, *a]}", "alias"),
    ],
    ids=range(7),
)
def test_an_ambiguous_config_is_refused(text, message, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        settings(f"--config={tmp_path}/c.yaml")


def test_variables_for_the_chat_template_keep_their_types(tmp_path):
    (tmp_path / "c.yaml").write_text("chat_template_kwargs:\n  enable_thinking: false\n  effort: '1'\n")
    assert settings(f"--config={tmp_path}/c.yaml").template_kwargs() == {"enable_thinking": False, "effort": "1"}


def test_num_steps_brings_the_recipes_values():
    config = with_defaults(settings("--num_steps=21000"), World(size=8, ranks_per_node=8))
    assert (config.seq_length, config.speculator_width, config.learning_rate) == (4096, 4096, 3e-4)
    assert (config.stage2_start_step, config.global_batch_size, config.sharding_strategy) == (15000, 16, "hsdp")


@pytest.mark.parametrize(
    ("flags", "recipe"),
    [
        ("--num_steps=9 --drafter=mlp", "fms_fsdp"),
        ("--config=fms_fsdp --engine=vllm", "fms_fsdp"),
        ("--num_steps=9 --drafter=eagle3 --recipe=fms_fsdp", "fms_fsdp"),
        ("--num_steps=9 --engine=vllm", "tuned"),
        ("--num_steps=9 --drafter=eagle3", "tuned"),
        ("--num_steps=9 --init_from=other", "tuned"),
        ("--config=llama3.1-8b", "tuned"),
        ("--config=llama3.1-70b", "tuned"),
    ],
)
def test_fms_fsdps_recipe_is_for_its_own_job_or_for_whoever_names_it(flags, recipe):
    config = with_defaults(settings(*flags.split()), World(torch.device("cuda"), size=8, ranks_per_node=8))
    expected = {"fms_fsdp": ("adamw", 0, 0), "tuned": ("muon", 32000, None)}[recipe]
    assert (config.recipe, config.optimizer, config.draft_vocab_size, config.replay_tokens) == (recipe, *expected)


def test_one_more_step_never_costs_a_run_its_stage_2():
    counts = 14_999, 15_000, 15_001, 20_999, 21_000, 30_000
    ends = [with_defaults(settings(f"--num_steps={steps}"), World()).stage2_start_step for steps in counts]
    assert ends == [10_714, 10_714, 10_715, 14_999, 15_000, 15_000]


def test_the_choices_offered_are_those_that_exist():
    choices = {field.name: set(field.metadata["choices"]) for field in fields(TrainConfig)}
    assert (choices["drafter"], choices["loss"]) == (set(FAMILIES), set(LOSSES))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_explains_every_flag(command, capsys):
    main([command, "--help"])
    shown = capsys.readouterr().out
    assert all(f"--{field.name}\n" in shown for field in fields(COMMANDS[command]))


def test_help_does_not_wait_for_torch():
    code = "import sys, speculator.cli as c; c.main(['train', '--help']); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
