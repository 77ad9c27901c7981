import json
import os
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from tiny import SMALL_RUN, save_tiny

from fms_fsdp.data.stream.images import STORE
from speculator.cli import main
from speculator.evaluation.html_report import write_report

# These files take longest. They start first, so that no worker is left with one at the end.
LONGEST = "test_real_model", "test_commands_on_gpu", "test_faults", "test_training", "test_many_ranks"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker("gpu")
        if {"forked", "runs", "Workspace"} & vars(item.module).keys() - {*item.fixturenames}:
            item.add_marker("ranks")
    items.sort(key=lambda item: item.path.stem not in LONGEST)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not (os.environ.get("SLOW_TESTS") or torch.cuda.is_available()):
        pytest.skip("It is slow. Set SLOW_TESTS=1.")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def train(tiny_folder):
    """Runs `speculator train` on a tiny model, and returns the speculator's weights and the lines of metrics."""

    def run(folder, **flags):
        flags = {"model_path": tiny_folder, "ckpt_save_path": folder, **SMALL_RUN, **flags}
        main(["train", *(f"--{name}={value}" for name, value in flags.items() if value is not None)])
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        return load_file(folder / "speculator/model.safetensors"), [json.loads(line) for line in lines]

    return run


@pytest.fixture(scope="session")
def finished_run(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    with patch("speculator.commands.train.write_report", write_report):
        train(folder, evaluate=True, eval_prompts=2, eval_tokens=12)
    return folder


@pytest.fixture(scope="session", autouse=True)
def no_report():
    """Its charts take longer than a tiny run's training. The run that all tests share still has one."""
    with patch("speculator.commands.train.write_report", lambda *_: None):
        yield


@pytest.fixture
def refusal(capsys):
    """Calls a command that must fail, and returns its message."""

    def call(command, *arguments, **flags):
        with pytest.raises(SystemExit) as stop:
            command(*arguments, **flags)
        assert stop.value.code == 2
        return capsys.readouterr().err

    return call


@pytest.fixture(autouse=True, scope="module")
def forget_other_images():
    """The store is the process's, and would find the features that another file's tests have kept."""
    STORE._folders.clear()
