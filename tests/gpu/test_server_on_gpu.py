"""Training on a GPU through a server."""

import json

import pytest
from gpus import on_gpu
from serving import BRIEF, assert_plain_states, extracting, flags, runner_of
from stand_in import StandIn
from tiny import SMALL_RUN

from fms_fsdp.base.generation import Request, Turn
from speculator.cli import main


def train_through(model, url, folder):
    with runner_of(model, url, device="cuda") as runner:
        trace = runner.generate([Request([Turn([1, 40, 41], 4 + row)], [row]) for row in range(3)], {2}, 10)
        assert all(states.is_cuda for states in trace.states.values())
        assert_plain_states(model, trace, {2}, tolerance=1e-3)
    run = {**SMALL_RUN, **BRIEF, "drafter": "eagle3", "device": "cuda", "base_dtype": None, "evaluate": True}
    main(["train", *flags(**run, model_path=model, server=url, ckpt_save_path=folder, eval_prompts=1, eval_tokens=6)])
    return json.loads((folder / "evaluation.json").read_text())


@pytest.mark.parametrize("extracts", [pytest.param(False, marks=pytest.mark.slow), True])
def test_hidden_states_reach_the_gpu_and_a_run_ends(extracts, tiny_folder, tmp_path):
    states = tmp_path / "states"
    with extracting(tiny_folder, states, drafter="eagle3") if extracts else StandIn("serve", tiny_folder) as server:
        result = on_gpu(train_through, tiny_folder, server.url, tmp_path / "run")
    assert result["chain_acceptance_length"] >= 1 and (result["speedup"] is None) == extracts
