"""The model in 8 bits, which writes a CPU's corpus."""

import json
import shutil

import pytest
import torch
import yaml
from drafting import VARIANTS, make_drafter
from kills import BUDGETED
from tiny import VOCAB_SIZE, save_tiny, tiny_base, tiny_model

from fms_fsdp.backends import backend_of
from fms_fsdp.backends.x86 import library
from fms_fsdp.backends.x86.backend import X86
from fms_fsdp.backends.x86.linear import GROUP, Int8Linear
from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.models.general import GeneralModel
from fms_fsdp.base.models.static import StaticModel
from fms_fsdp.base.trace import FINAL
from speculator.decoding import frozen_drafter
from speculator.decoding.frozen_drafter import FrozenDrafter
from speculator.drafters.draft_cache import DraftCache
from speculator.training.corpus import writer as corpus_writer

WIDE = {"hidden_size": GROUP, "num_hidden_layers": 2, "initializer_range": 0.05}
A_MOMENT = BUDGETED | {"minutes": 0.01, "corpus_tokens": 200}


@pytest.fixture(autouse=True)
def without_a_matrix_unit(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    if not backend_of(torch.device("cpu")).has_int8(torch.ones(1, GROUP)):
        pytest.skip("this processor has no kernel for 8 bits")


def rounded(numbers, largest):
    groups = numbers.float().unflatten(-1, (-1, GROUP))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / largest
    if library.lanes() == 8:
        halves = [groups[..., (torch.arange(GROUP) // 2) % 2 == half].norm(dim=-1, keepdim=True) for half in (0, 1)]
        scales = scales.maximum(torch.maximum(*halves) / 125)
    return ((groups / scales).round() * scales).flatten(-2).double()


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_is_the_product_of_rounded_groups(dtype):
    torch.manual_seed(0)
    for rows in *range(19), 129, 300:
        inputs, outputs = GROUP * (1 + rows % 3), int(torch.randint(1, 100, ()))
        weight, bias = torch.randn(outputs, inputs).bfloat16().to(dtype), torch.randn(outputs).to(dtype)
        # Whole numbers, whose rounding cannot tie, times a scale for each group. The extremes must not saturate.
        whole = torch.randint(-30, 31, (rows, inputs // GROUP, GROUP)).index_fill(2, torch.arange(4), 127)
        values = (whole * 2.0 ** torch.randint(-9, -3, (rows, inputs // GROUP, 1))).flatten(1).to(dtype)
        weight[0], values[1:2] = 1, 0
        linear = Int8Linear(weight, bias)
        exact = values.double() @ rounded(weight, 127 if library.lanes() == 16 else 63).T + bias
        tolerance = 20 * torch.finfo(dtype).eps * (10 if dtype == torch.float32 else 1)
        torch.testing.assert_close(linear(values), exact.to(dtype), atol=2 * tolerance, rtol=tolerance)
        assert all(torch.equal(linear(row), product) for row, product in zip(values, linear(values)))


@pytest.mark.usefixtures("kernel")
def test_rows_that_lie_along_the_weights_do_not_overflow():
    """These make the largest sums that their norms allow."""
    random = torch.Generator().manual_seed(0)
    signs = torch.randn(40, 2 * GROUP, generator=random).sign()
    sparse = signs * (torch.rand(signs.shape, generator=random) < torch.linspace(0.05, 1, 40)[:, None])
    for weight in signs, sparse, sparse.abs(), torch.randn(40, 2 * GROUP, generator=random):
        for values in weight, -weight:
            found, exact = Int8Linear(weight, None)(values), values @ weight.T
            torch.testing.assert_close(found.diagonal(), exact.diagonal(), rtol=0.04, atol=0)


@pytest.mark.parametrize("general", [False, True])
@torch.no_grad()
def test_the_twin_is_near_transformers_and_leaves_the_model_exact(general):
    stock = tiny_model(**WIDE)
    base = (GeneralModel if general else StaticModel).sharing_weights(stock)
    requests = [Request([Turn(torch.randint(2, VOCAB_SIZE, [4 + row]).tolist(), 12)], [row]) for row in range(3)]

    def error(model):
        trace = generate(model, requests, [FINAL])
        known = (trace.documents == 0) & trace.mask.roll(-1, 1)
        exact = stock.model(trace.tokens).last_hidden_state[known]
        return (trace.states[FINAL][known] - exact).norm() / exact.norm()

    assert 1e-3 < error(base.in_8_bits()) < 0.05
    assert error(base) < 1e-5


def test_a_model_that_rounding_spoils_stays_exact(monkeypatch, caplog):
    monkeypatch.setattr(X86, "rounded_linear", lambda _, weight, bias: Int8Linear(weight.flip(0), bias))
    base = StaticModel.sharing_weights(tiny_model(**WIDE))
    assert base.in_8_bits() is base
    assert "The model in 8 bits is" in caplog.text


def test_a_processor_with_amx_keeps_the_exact_model(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    base = StaticModel.sharing_weights(tiny_model(**WIDE))
    assert base.in_8_bits() is base


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("wide"), **WIDE)


def in_8_bits(run):
    return yaml.safe_load((run / "config.yaml").read_text())["corpus_int8"]


def shards(run):
    return [path.read_bytes() for path in sorted(run.glob("corpus/*.arrow"))]


def test_a_budget_takes_8_bits_and_a_step_count_or_a_full_memory_does_not(train, wide, tmp_path, monkeypatch):
    train(tmp_path / "budget", model_path=wide, **A_MOMENT)
    train(tmp_path / "declined", model_path=wide, **A_MOMENT, corpus_int8=False)
    train(tmp_path / "steps", model_path=wide, num_steps=2, stage2_start_step=2)
    monkeypatch.setattr(corpus_writer, "free_memory", lambda *_: 1e9)
    train(tmp_path / "full", model_path=wide, **A_MOMENT)
    assert [in_8_bits(tmp_path / name) for name in ("budget", "declined", "steps", "full")] == [True, *[False] * 3]
    budget, declined, full = (shards(tmp_path / name)[0] for name in ("budget", "declined", "full"))
    assert budget != declined == full  # whether more follow is up to the clock


@pytest.mark.parametrize("first_release", [False, True])
def test_a_lost_shard_is_written_as_it_was(train, wide, tmp_path, first_release):
    with pytest.MonkeyPatch.context() as patch:
        if first_release:  # which made no choice
            patch.setattr(corpus_writer, "_writing_runner", lambda runner, _: runner)
        train(tmp_path, model_path=wide, **A_MOMENT)
    before = shards(tmp_path)
    assert ("corpus_int8" in json.loads((tmp_path / "plan.json").read_text())["chosen"]) != first_release
    shutil.rmtree(tmp_path / "corpus")
    train(tmp_path, model_path=wide, **A_MOMENT | {"minutes": 0.02})
    assert shards(tmp_path) == before


def test_the_flag_is_refused_for_a_model_that_has_no_kernel(train, tmp_path, refusal):
    assert "--corpus_int8 cannot be used" in refusal(train, tmp_path, corpus_int8=True)


@pytest.mark.parametrize("variant", VARIANTS)
@torch.inference_mode()
def test_a_packed_drafter_guesses_nearly_what_its_own_weights_do(variant, monkeypatch):
    base = tiny_base(**WIDE)
    drafter, text = make_drafter(variant, base), [5, 9, 7, 5, 9]
    features = torch.randn(4, len(drafter.aux_layers) * GROUP, generator=torch.Generator().manual_seed(0))

    def probabilities():
        guesser = FrozenDrafter(drafter, base).guesser(DraftCache(), text, features, VOCAB_SIZE)
        return torch.tensor([[x[key] for key in sorted(x)] for x in guesser.after([()]) + guesser.after([(7,)])])

    monkeypatch.setattr(frozen_drafter, "WORTH_ROUNDING", 0)
    packed = probabilities()
    monkeypatch.setattr("fms_fsdp.backends.plain.Plain.packs", lambda *_: False)
    most = 0.2 if library.lanes() == 16 else 0.5  # AVX2 has weights of 7 bits
    assert 0 < (packed - probabilities()).abs().sum(-1).max() < most
