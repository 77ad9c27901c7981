"""Training on several ranks gives the losses of training on one."""

import json
from importlib.util import find_spec

import pytest
import torch
from runs import STEPS, Workspace
from safetensors.torch import load_file

from fms_fsdp.data.stream.shards import read_shard

VARIED = {
    "mlp": {"optimizer": "muon"},
    "dflash": {"optimizer": "muon", "previous_token_rank": 4, "confidence_head": True, "draft_vocab_size": 100},
}
TO_THE_END = {"smoke_test": "chat", "evaluate": True, "eval_prompts": 1, "eval_tokens": 6}


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("ranks"))


def train(space, name, *arguments, drafter="mlp", **changes):
    return space.train(name, *arguments, drafter=drafter, validation_share=0.02, **VARIED.get(drafter, {}), **changes)


def assert_as_on_one_rank(space, name, drafter="mlp", tolerance=1e-4):
    alone = f"alone-{drafter}"
    if not (space.folder / alone).exists():
        train(space, alone, drafter=drafter)
    assert space.metrics(name, "stage") == [1, 1, 1, 1, 2, 2]
    assert space.metrics(name, "tokens_seen") == space.metrics(alone, "tokens_seen")
    assert space.metrics(name) == pytest.approx(space.metrics(alone), abs=tolerance)
    assert space.metrics(name, "grad_norm") == pytest.approx(space.metrics(alone, "grad_norm"), rel=10 * tolerance)
    print(f"Largest gap in loss: {max(abs(a - b) for a, b in zip(space.metrics(name), space.metrics(alone))):.1e}")


# Four ranks are two nodes of two.
@pytest.mark.parametrize(
    ("ranks", "base", "speculator", "drafter", "others"),
    [
        pytest.param(2, "ddp", "no_shard", "mlp", TO_THE_END, marks=pytest.mark.slow),
        (2, "fsdp", "fsdp", "eagle3", {"low_cpu_fsdp": True, "forward_prefetch": True, **TO_THE_END}),
        pytest.param(2, "hsdp", "sdp", "dflash", {"cpu_offload": True, **TO_THE_END}, marks=pytest.mark.slow),
        (2, "tp", "fsdp", "llama", {"tp_size": 2, "fsdp_activation_checkpointing": True, **TO_THE_END}),
        (4, "hsdp", "hybrid", "dflash", {"backward_prefetch": False}),
        (4, "tp", "hybrid_zero2", "mlp", {"tp_size": 2}),
        pytest.param(
            *(2, "tp", "no_shard", "eagle3", {"tp_size": 2, "model_arch": "embedllama"}),
            marks=pytest.mark.skipif(not find_spec("fms"), reason="needs the fms extra"),
        ),
    ],
)
def test_every_sharding_gives_the_losses_of_one_rank(space, ranks, base, speculator, drafter, others):
    name = f"{base}-{speculator}"
    settings = {"sharding_strategy": base, "speculator_sharding": speculator, "drafter": drafter}
    train(space, name, ranks, **settings, **others)
    assert_as_on_one_rank(space, name, drafter)
    if others.get("evaluate"):
        assert not json.loads((space.folder / name / "evaluation.json").read_text())["mismatches"]


def test_a_run_saved_on_four_ranks_resumes_on_two_and_on_one(space):
    settings = {"speculator_sharding": "fsdp"}
    train(space, "elastic", 4, ("SIGUSR1", 2, 3), expect=75, **settings)
    assert "step_2_ckp" in train(space, "elastic", 2, ("SIGUSR1", 5, 0), expect=75)
    assert "step_5_ckp" in train(space, "elastic", 1, **settings)
    assert_as_on_one_rank(space, "elastic")
    torch.testing.assert_close(space.weights("elastic"), space.weights("alone-mlp"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_sixteen_bits_train_weights_that_stay_float32(space, dtype):
    train(space, dtype, 2, param_dtype=dtype, reduce_dtype=dtype, speculator_sharding="sdp")
    assert_as_on_one_rank(space, dtype, tolerance=0.1)
    parts = (space.folder / dtype / "checkpoints" / f"step_{STEPS}_ckp").glob("*.safetensors")
    tensors = {name: tensor for part in parts for name, tensor in load_file(part).items()}
    assert {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()} == {torch.float32}
    assert ("scaler.scale" in tensors) == (dtype == "fp16")


def test_ranks_share_the_writing_of_the_corpus(space):
    settings = {"data_path": None, "corpus_tokens": 400, "answer_length": 12, "generation_batch_size": 4}
    space.train("own-1", **settings)
    space.train("own-2", 2, sharding_strategy="fsdp", **settings)
    one, two = (
        [text["tokens"].tolist() for path in sorted(space.folder.glob(f"{name}/corpus/*")) for text in read_shard(path)]
        for name in ("own-1", "own-2")
    )
    assert one == two and len(list(space.folder.glob("own-2/corpus/*"))) > 1
    assert space.metrics("own-2") == pytest.approx(space.metrics("own-1"), abs=1e-4)


def test_reports_split_the_time_and_the_profiler_leaves_a_trace_for_each_rank(space):
    space.train("profiled", 2, use_profiler=True, profiler_rank0_only=False, num_steps=4)
    for key in "tokens_per_second", "mfu", "peak_memory_gb", "data_seconds", "base_seconds", "drafter_seconds":
        assert min(space.metrics("profiled", key)) > 0
    assert [seconds > 0 for seconds in space.metrics("profiled", "checkpoint_seconds")] == [False, False, True, False]
    for rank in 0, 1:
        assert json.loads((space.folder / "profiled" / f"profile_rank{rank}.json").read_text())["traceEvents"]


@pytest.mark.skipif(not find_spec("fms"), reason="needs the fms extra")
def test_the_flags_of_an_fms_fsdp_job_run(space):
    theirs = {"model_arch": "embedllama", "model_variant": "7b", "logical_shards": 768, "sharding_strategy": "hsdp"}
    theirs |= {"datasets": "'dataset=commoncrawl'", "weights": "'1'", "use_torch_compile": False}
    said = space.train("theirs", 2, ckpt_load_path=space.folder / "theirs", global_batch_size=None, **theirs)
    assert said.count("--logical_shards has no effect") == 1
    assert space.metrics("theirs", "stage") == [1, 1, 1, 1, 2, 2]
