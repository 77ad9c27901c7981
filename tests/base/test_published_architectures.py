"""Each published architecture against transformers' own model. CI takes one of each kind, and
scripts/architectures.sh all."""

import json
import logging
from types import SimpleNamespace

import pytest
import torch
from agreement import TEXT, assert_decodes, assert_generates, assert_reads, load
from tiny_architectures import build, chosen, stock_model
from transformers import Cache

from fms_fsdp.base.loading.load import load_description
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.base.loading.pretrained import empty_model
from fms_fsdp.base.models.architecture import suits_fast_path
from fms_fsdp.base.models.footprint import Footprint
from fms_fsdp.base.trace import FINAL
from fms_fsdp.mesh import World
from speculator.cli import main

# A recurrent hybrid in a wrapper, sparse attention, a cache that cannot roll back, several residual streams, a RoPE
# switch, and a wrapper on the fast path whose layers differ.
ONE_OF_EACH_KIND = ["qwen3_5", "deepseek_v32", "minimax_m1", "gemma3n_text", "phi4_mini", "gemma4_moe"]
GENERAL = {
    *("qwen3_next", "qwen3_5", "qwen3_5_moe", "kimi_linear", "minimax_m1", "granite4_hybrid", "nemotron_h", "lfm2"),
    *("falcon_h1", "deepseek_v32", "deepseek_v4", "glm5", "gemma3n_text", "gemma3n", "phi4_mini", "llama4"),
}


@pytest.fixture(scope="module", params=chosen(ONE_OF_EACH_KIND))
def model(request, tmp_path_factory):
    folder = build(request.param, tmp_path_factory.mktemp(request.param))
    return SimpleNamespace(name=request.param, folder=folder, base=load(folder), stock=stock_model(folder))


def test_the_check_at_load_keeps_all_that_works(model):
    base = model.base
    assert base.fast_path == (model.name not in GENERAL)
    assert base.rolls_back == (model.name != "minimax_m1")
    assert base.fast_path or base.caches


def test_packed_rows_give_the_states_and_logits_of_a_plain_pass(model):
    assert_reads(model.base, model.stock)


def test_batched_generation_gives_the_greedy_tokens_and_their_states(model):
    assert_generates(model.base, model.stock)


def test_speculation_gives_the_greedy_tokens(model):
    assert_decodes(model.base, model.stock)


def test_the_description_is_the_models_and_loads_quietly(model, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    described, base = load_description(BaseOptions(model.folder, base_dtype="fp32"), World()), model.base
    assert not [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert torch.equal(described.embedding, base.embedding) and described.end_tokens == base.end_tokens
    tokens, seen = torch.arange(20, 29)[None], []
    twin = next(norm for norm in base.decoder.children() if same_weights(norm, described.final_norm))
    with twin.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        final = base.run(tokens, torch.arange(9)[None])[FINAL]
    torch.testing.assert_close(described.final_norm(seen[0]), final)
    torch.testing.assert_close(described.head(final), model.stock(tokens).logits, atol=2e-3, rtol=0)


def same_weights(one, other):
    return type(one) is type(other) and one.weight.shape == other.weight.shape


def test_the_caches_size_is_known_from_the_config(model):
    footprint = Footprint(model.base.config, torch.float32, torch.device("cpu"), fast_path=False)
    cache = next(
        value for value in model.stock(torch.tensor([TEXT[:100]]), use_cache=True).values() if isinstance(value, Cache)
    )
    held = {tensor.data_ptr(): tensor.nbytes for tensor in tensors_in(cache)}
    assert footprint.cache(1, 100) == pytest.approx(sum(held.values()), rel=0.15)


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    inner = (
        value.values()
        if isinstance(value, dict)
        else value
        if isinstance(value, list)
        else getattr(value, "__dict__", {}).values()
    )
    return [tensor for part in inner if not isinstance(part, type) for tensor in tensors_in(part)]


def test_plan_counts_the_language_model_alone(model, capsys):
    main(["plan", f"--model_path={model.folder}", "--device=cuda", "--drafter=eagle3"])
    assert "base model" in capsys.readouterr().out
    empty = empty_model(model.folder, torch.float32)
    assert [weight.shape for weight in empty.parameters()] == [
        weight.shape for weight in model.base.module.parameters()
    ]
    assert suits_fast_path(model.base.config) == (model.base.fast_path or model.name.startswith(("gemma3n", "llama4")))


def test_no_tower_is_held(model):
    held = {name for name, _ in model.base.module.named_parameters()}
    assert not [name for name in held if any(tower in name for tower in ("visual", "_tower", "vision_model"))]


def test_both_stages_train_and_the_speculator_is_exported(model, train, tmp_path):
    sizes = {"num_steps": 3, "stage2_start_step": 2, "corpus_tokens": 100, "answer_length": 8, "stage2_seq_length": 6}
    settings = {"model_path": model.folder, "base_dtype": "fp32", "drafter": "eagle3", "speculator_width": None}
    _, metrics = train(tmp_path / "run", **settings, **sizes)
    assert [line["stage"] for line in metrics] == [1, 1, 2]
    assert 0 < metrics[0]["loss"] < 100 and 0 < metrics[2]["loss"] < 100
    main(["export", f"--speculator_path={tmp_path / 'run'}", "--format=speculators", f"--output={tmp_path / 'out'}"])
    exported = json.loads((tmp_path / "out/config.json").read_text())
    assert exported["speculators_config"]["verifier"]["architectures"] == [type(model.stock).__name__]
