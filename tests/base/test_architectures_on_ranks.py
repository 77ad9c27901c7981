"""Hybrids and mixtures of experts on two ranks give the numbers of one."""

import json
import shutil
import traceback
from itertools import product

import forked
import huggingface_hub.constants
import pytest
from agreement import TEXT, assert_reads, greedy, load
from runs import Workspace
from tiny import save_tiny
from tiny_architectures import SHALLOW, build, chosen, stock_model
from torch.distributed.tensor import DTensor

from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.loading.fingerprint import model_fingerprint
from fms_fsdp.base.loading.load import load_base, load_description
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import join_world

# Experts that are transposed, interleaved and biased; that have no gate; and that the plan names, in a model whose
# passes differ in number from rank to rank.
NAMES = chosen(["gpt_oss", "nemotron_h", "llama4"])
LAYOUTS = {"fsdp": {"low_cpu_fsdp": True}, "tp": {"tp_size": 2}}


def check(folder, strategy, world):
    if strategy == "tp" and folder.name == "falcon_h1":
        with pytest.raises(UserError, match="no tensor-parallel plan"):
            load(folder, world, sharding_strategy=strategy, **LAYOUTS[strategy])
        return
    base, stock = load(folder, world, sharding_strategy=strategy, **LAYOUTS[strategy]), stock_model(folder)
    held, whole = (
        sum(
            (p.to_local() if isinstance(p, DTensor) else p).numel()
            for name, p in model.named_parameters()
            if ".experts." in name
        )
        for model in (base.module, stock)
    )
    assert held == pytest.approx(whole / 2, rel=0.01)
    assert_reads(base, stock)
    base.end_tokens, prompts = frozenset(), [TEXT[:5], TEXT[9:12]][world.rank :]
    trace = generate(base, [Request([Turn(prompt, 2 + world.rank, 0.0)], [0]) for prompt in prompts])
    for tokens, mask, prompt in zip(trace.tokens, trace.mask, prompts):
        assert tokens[mask].tolist() == greedy(stock, prompt, 2 + world.rank)


def check_all(root):
    with join_world("cpu") as world:
        for name, strategy in product(NAMES, LAYOUTS):
            try:
                outcome = check(root / name, strategy, world)
            except Exception:
                outcome = traceback.format_exc()
            (root / f"{name}.{strategy}.{world.rank}.json").write_text(json.dumps(outcome))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    root = tmp_path_factory.mktemp("architectures")
    for name in NAMES:
        build(name, root / name, **SHALLOW.get(name, {}))
    forked.finish(forked.start(2, check_all, root), patience=200 * len(NAMES))
    return root


@pytest.mark.parametrize("strategy", LAYOUTS)
@pytest.mark.parametrize("name", NAMES)
def test_each_rank_holds_half_of_the_experts_and_gives_the_models_numbers(outcomes, name, strategy):
    found = [json.loads(path.read_text()) for path in outcomes.glob(f"{name}.{strategy}.*.json")]
    assert found == [None, None], "\n".join(filter(None, found)) or "an earlier case ended the ranks"


def test_a_hybrid_with_experts_trains_to_the_losses_of_one_rank(tmp_path):
    space = Workspace(tmp_path)
    settings = {
        "model_path": build("qwen3_next", tmp_path / "hybrid", **SHALLOW["qwen3_next"]),
        "num_steps": 3,
        "stage2_start_step": 2,
    }
    space.train("alone", **settings)
    for strategy, options in LAYOUTS.items():
        space.train(strategy, 2, sharding_strategy=strategy, **options, **settings)
        assert space.metrics(strategy) == pytest.approx(space.metrics("alone"), abs=1e-4)


def check_fingerprints(root):
    with join_world("cpu") as world:
        huggingface_hub.constants.HF_HUB_CACHE, huggingface_hub.constants.HF_HUB_OFFLINE = (
            str(root / f"node{world.rank}"),
            True,
        )
        options = BaseOptions("owner/model", sharding_strategy="fsdp", low_cpu_fsdp=True)
        for loader in load_description, load_base:
            assert loader(options, world).fingerprint == model_fingerprint(str(root / "model"))


def test_a_node_that_never_downloads_the_weights_has_their_fingerprint(tmp_path):
    save_tiny(tmp_path / "model")
    for node, absent in ("node0", []), ("node1", ["*.safetensors"]):
        cached = tmp_path / node / "models--owner--model"
        shutil.copytree(tmp_path / "model", cached / "snapshots" / ("a" * 40), ignore=shutil.ignore_patterns(*absent))
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text("a" * 40)
    assert forked.finish(forked.start(2, check_fingerprints, tmp_path, per_node=1)) == [0, 0]
