"""Every command, family and layout of the ranks, on a GPU."""

import json

import pytest
import runs
from gpus import REAL, fallbacks, on_gpu
from runs import Workspace
from safetensors.torch import load_file

from speculator.cli import COMMANDS, main

FORMATS = {"mlp": "fms", "eagle3": "speculators", "dflash": "sglang", "llama": "transformers"}
EVALUATED = {"evaluate": True, "eval_prompts": 1, "eval_tokens": 6}
# The device's own precision, and a corpus that the model writes.
AS_BY_DEFAULT = {"device": "cuda", "base_dtype": None, "mixed_precision": None, "data_path": None}
AS_BY_DEFAULT |= {"corpus_tokens": 150, "answer_length": 8, "optimizer": "muon", "global_batch_size": 2}


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("gpu"))


def run_commands(*commands):
    said = fallbacks()
    for arguments in commands:
        main([str(argument) for argument in arguments])
    return said


def stop_and_resume(flags, *then):
    with pytest.raises(SystemExit, match="75"):
        runs.work(flags, ("SIGUSR1", 3, 0))
    return run_commands(["train", *flags], *then)


@pytest.mark.parametrize("family", FORMATS)
def test_the_main_job_with_a_resume(space, family):
    run, exported = space.folder / family, space.folder / f"{family}-exported"
    export = "export", f"--speculator_path={run}", f"--format={FORMATS[family]}", f"--output={exported}"
    flags = space.flags(family, drafter=family, **AS_BY_DEFAULT, **EVALUATED)
    assert on_gpu(stop_and_resume, flags, export) == []
    assert space.metrics(family, "stage") == [1, 1, 1, 1, 2, 2]
    figures = json.loads((run / "evaluation.json").read_text())
    assert figures["mismatches"] == 0 and figures["device"].endswith("bfloat16")
    assert (exported / "config.json").exists()


def test_every_other_command(space, tmp_path):
    start, prompts = started(space, "mlp"), tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "Why?"}\n{"prompt": "And why not, then?"}\n')
    model, cuda = f"--model_path={space.folder / 'model'}", "--device=cuda"
    decoding = f"--speculator_path={start}", "--max_new_tokens=6", cuda
    figures, seen = tmp_path / "figures.json", tmp_path / "seen.safetensors"
    commands = [
        [
            "evaluate",
            *decoding,
            f"--prompts={prompts}",
            "--timed=false",
            "--temperature=1",
            "--top_p=0.9",
            f"--output={figures}",
        ],
        ["generate", *decoding, "--prompt=Why?", "--temperature=0.7", "--top_p=0.9", "--compare", "--tree_size=4"],
        ["prepare", model, cuda, f"--input={prompts}", f"--output={tmp_path / 'shards'}", "--answer_length=6"],
        ["capture", model, cuda, f"--prompts={prompts}", "--modules=model.layers.1.mlp", f"--output={seen}"],
        ["plan", model, cuda],
        ["vllm", model, cuda, f"--hidden_states_path={tmp_path}"],
        ["report", start, f"--output={tmp_path / 'report.html'}"],
    ]
    takes_a_device = {name for name, settings in COMMANDS.items() if hasattr(settings, "device")}
    assert takes_a_device <= {"train", *(arguments[0] for arguments in commands)}
    assert on_gpu(run_commands, *commands) == []
    assert json.loads(figures.read_text())["prompts"] == len(load_file(seen)) == 2
    assert list((tmp_path / "shards").rglob("*.arrow"))


def started(space, family):
    """A drafter to start from, since a GPU draws other random weights than a CPU."""
    if not (space.folder / f"{family}-start").exists():
        space.train(f"{family}-start", drafter=family, num_steps=1, stage2_start_step=1)
    return space.folder / f"{family}-start"


def losses(space, name, family, ranks=1, **changes):
    flags = {"init_from": started(space, family), "drafter": family, "optimizer": "muon", **changes}
    if changes:
        assert on_gpu(run_commands, ["train", *space.flags(name, device="cuda", **flags)], ranks=ranks) == []
    elif not (space.folder / name).exists():
        space.train(name, **flags)
    return space.metrics(name)


@pytest.mark.parametrize(
    ("base", "sharding", "family", "others"),
    [
        ("ddp", "no_shard", "mlp", {"data_path": None, "corpus_tokens": 150, "answer_length": 8, **EVALUATED}),
        ("fsdp", "fsdp", "eagle3", {"low_cpu_fsdp": True, "forward_prefetch": True}),
        pytest.param("hsdp", "sdp", "dflash", {}, marks=pytest.mark.slow),
        ("tp", "hybrid", "llama", {"tp_size": 2, "fsdp_activation_checkpointing": True, **EVALUATED}),
        ("ddp", "hybrid_zero2", "mlp", {"cpu_offload": True}),
    ],
)
def test_every_layout_on_two_gpus_gives_the_losses_of_a_cpu(space, base, sharding, family, others):
    name = f"{base}-{sharding}"
    found = losses(space, name, family, 2, sharding_strategy=base, speculator_sharding=sharding, **others)
    if "data_path" in others:
        space.train(f"{name}-cpu", init_from=started(space, family), drafter=family, optimizer="muon", **others)
        expected = space.metrics(f"{name}-cpu")
    else:
        expected = losses(space, f"{family}-cpu", family)
    # A corpus stores its states in bfloat16, where two kernels' last digits can round apart.
    assert found == pytest.approx(expected, abs=1e-3 if REAL or "data_path" in others else 1e-4)


SIXTEEN_BITS = [(family, {"param_dtype": "bf16"}) for family in ("mlp", "dflash")] + [
    ("eagle3", {"param_dtype": "fp16"})
]
SIXTEEN_BITS += [
    pytest.param(family, {"param_dtype": "bf16"}, marks=pytest.mark.slow) for family in ("eagle3", "llama")
]
COMPILED = [(family, {"param_dtype": "bf16", "use_torch_compile": True}) for family in ("mlp", "eagle3") if REAL]


@pytest.mark.parametrize(("family", "flags"), SIXTEEN_BITS + COMPILED, ids=str)
def test_sixteen_bits_and_flash_attention_follow_float32_on_a_cpu(space, family, flags):
    name = "-".join([family, *map(str, flags.values())])
    found = losses(space, name, family, base_dtype=flags["param_dtype"], num_steps=4, **flags)
    assert found == pytest.approx(losses(space, f"{family}-cpu", family)[:4], rel=0.05)
