"""However the base model lies over four ranks, it gives the results of transformers on one."""

import json
import traceback
from importlib.util import find_spec

import forked
import pytest
import torch
from safetensors import safe_open
from tiny import VOCAB_SIZE, save_tiny, tiny_base, tiny_model
from torch.distributed.tensor import DTensor

from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.loading import load as loading
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.base.module_outputs import capture, save_capture
from fms_fsdp.base.trace import FINAL
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import join_world

TP = {"sharding_strategy": "tp", "tp_size": 2}
LOW = {"low_cpu_fsdp": True}
# The architecture, the options, and how many ranks should share the blocks' weights.
CASES = {
    "ddp": ("llama", {"cpu_offload": True, **LOW}, 1),
    "fsdp": ("llama", {"sharding_strategy": "fsdp", "forward_prefetch": True, **LOW}, 4),
    "hsdp": ("gemma2", {"sharding_strategy": "hsdp", "cpu_offload": True, **LOW}, 2),
    "tp": ("qwen3", {**TP, **LOW}, 2),
    "tp-experts": ("mixtral", TP, 2),
    "tp-fused": ("phi3", TP, 2),
    "tp-biases": ("gpt_neox", TP, 2),
}
if find_spec("fms"):
    CASES |= {
        "fms-hsdp": ("llama", {"model_arch": "embedllama", "sharding_strategy": "hsdp", **LOW}, 2),
        "fms-tp": ("llama", {"model_arch": "embedllama", **TP}, 2),
        "fms-tp-experts": ("mixtral", {"model_arch": "embedmixtral", **TP, **LOW}, 2),
        "fms-tp-multi-query": ("gpt_bigcode", {"model_arch": "embedgpt_bigcode", **TP, "tp_size": 4}, 4),
    }
PROMPTS = [[5, 6, 7], [8, 9], [10, 11, 12, 13, 14]]
EDITED = "model.layers.0.mlp.up_proj"
CAPTURED = [EDITED, "model.layers.1", "model.layers.2.self_attn.q_proj", "model.layers.2.mlp.act_fn", "lm_head"]


def reverse_units(name, output):
    """An edit that goes wrong if it sees only a rank's share."""
    return output.flip(-1) if name == EDITED else None


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-4)


def stock_with_biases(architecture):
    stock = tiny_model(architecture).requires_grad_(False)
    for name, parameter in stock.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.1)
    return stock


def check_captures(base, stock, names):
    captured = capture(base, PROMPTS, names, reverse_units)
    expected = {name: [] for name in names}
    stock.get_submodule(EDITED).register_forward_hook(lambda _, __, output: output.flip(-1))
    for name in names:
        stock.get_submodule(name).register_forward_hook(lambda _, __, out, name=name: expected[name].append(out[0]))
    for prompt in PROMPTS:
        stock(torch.tensor([prompt]))
    assert_close(captured, expected)
    return captured


def check_case(case, folder, world):
    architecture, options, sharing = CASES[case]
    reads, load_model = [], loading.load_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "load_model", lambda *arguments: reads.append(1) or load_model(*arguments))
        base = loading.load_base(BaseOptions(str(folder / architecture), base_dtype="fp32", **options), world)
    assert len(reads) == (world.leader or not options.get("low_cpu_fsdp"))
    stock = stock_with_biases(architecture)

    held = sum((p.to_local() if isinstance(p, DTensor) else p).numel() for p in base.blocks[1].parameters())
    whole = sum(p.numel() for name, p in stock.named_parameters() if ".1." in name)
    assert held / whole == pytest.approx(1 / sharing, abs=0.05)
    assert torch.equal(base.embedding, stock.get_input_embeddings().weight)

    seed = world.rank // base.layout.tp_size
    tokens = torch.randint(VOCAB_SIZE, (2, 9 + seed), generator=torch.Generator().manual_seed(seed))
    trace = base.read(tokens, torch.zeros_like(tokens), tokens >= 0, layers=[2])
    expected = stock(tokens, output_hidden_states=True)
    assert_close(base.head(trace.states[FINAL]), expected.logits)
    assert_close(trace.states[2], expected.hidden_states[2])

    prompts = PROMPTS[world.rank :]  # uneven work, and none for the last rank
    trace = generate(base, [Request([Turn(prompt, 2 + world.rank, 0.0)], [0]) for prompt in prompts])
    for row, prompt in enumerate(prompts):
        expected = stock.generate(torch.tensor([prompt]), max_new_tokens=2 + world.rank, do_sample=False)
        assert trace.tokens[row][trace.documents[row] == 0].tolist() == expected[0].tolist()

    if case in ("ddp", "fsdp", "tp"):
        check_captures(base, stock, CAPTURED + ["model.layers.3.self_attn.q_norm"] * (case == "tp"))
    if case == "fms-tp":
        block = capture(base, PROMPTS, ["base_model.layers.1"])["base_model.layers.1"]
        assert_close(block[2], stock(torch.tensor(PROMPTS[2:]), output_hidden_states=True).hidden_states[2][0])
        with pytest.raises(UserError, match="no rank holds"):
            capture(base, PROMPTS, ["base_model.layers.1.attn.dense"])


def check_all(folder):
    with join_world("cpu") as world:
        for case in CASES:
            report = folder / f"{case}.{world.rank}.json"
            try:
                check_case(case, folder, world)
            except BaseException:
                report.write_text(json.dumps(traceback.format_exc()))
                raise
            report.write_text("null")


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    for architecture in {architecture for architecture, *_ in CASES.values()}:
        save_tiny(folder / architecture, architecture)
        stock_with_biases(architecture).save_pretrained(folder / architecture)
    forked.finish(forked.start(4, check_all, folder, per_node=2))
    return folder


@pytest.mark.parametrize("case", CASES)
def test_sharded_model_matches_transformers(reports, case):
    outcomes = [json.loads(path.read_text()) for path in reports.glob(f"{case}.*.json")]
    assert outcomes == [None] * 4, "\n".join(filter(None, outcomes)) or "an earlier case ended the ranks"


def test_captures_are_saved_by_module_and_prompt(tmp_path):
    captured = check_captures(tiny_base(), stock_with_biases("llama"), CAPTURED)
    save_capture(captured, tmp_path / "seen.safetensors")
    with safe_open(tmp_path / "seen.safetensors", "pt") as file:
        assert file.metadata() == {"format_version": "1"}
        assert len(file.keys()) == len(CAPTURED) * len(PROMPTS)
        assert torch.equal(file.get_tensor("model.layers.1/2"), captured["model.layers.1"][2])


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("model.layer.1.mlp", r"Did you mean model\.layers\.1\.mlp"),
        ("q_proj", r"Did you mean model\.layers\.0\.self_attn\.q_proj"),
        ("xyz", r"model\.embed_tokens"),
        ("model.layers", "gave no tensor"),
    ],
)
def test_a_wrong_module_name_is_explained(name, reason):
    with pytest.raises(UserError, match=reason):
        capture(tiny_base(), PROMPTS, [name])
