"""What keeps a GPU busy: few waits for it, few shapes, and flash attention. Counted, and never timed."""

from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from agreement import refilled
from gpus import REAL, counting_waits, fallbacks, on_gpu
from tiny import VOCAB_SIZE, tiny_model, tiny_tokenizer

from fms_fsdp.backends import flash
from fms_fsdp.backends.cuda import Cuda
from fms_fsdp.backends.devices import pick_device
from fms_fsdp.backends.timing import Stopwatch
from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.models.interface import Layout
from fms_fsdp.base.models.static import StaticModel
from fms_fsdp.base.trace import FINAL
from fms_fsdp.data.stream.packing import Piece
from fms_fsdp.mesh import World
from fms_fsdp.options import parse
from speculator.decoding.decoder import Sampling, decode, speculative_strategy, tokens_of
from speculator.decoding.drafting import Drafting, FrozenDrafter, Strategy
from speculator.evaluation.answers import timed_answers
from speculator.settings.train import TrainConfig
from speculator.training.plan.drafter_flags import new_shape
from speculator.training.plan.recipes import with_defaults
from speculator.training.start import Start
from speculator.training.traces.runner import LocalRunner
from speculator.training.traces.sources import Passes, Reading, step_parts
from speculator.training.trainer import Trainer

FAMILIES = "mlp", "eagle3", "dflash", "llama"


class PackedStream:
    def row(self, number):
        tokens = np.random.default_rng(number).integers(2, VOCAB_SIZE, 40)
        return [Piece(part, part > 0) for part in np.split(tokens, range(7 + number % 5, 40, 7 + number % 5))]


def gpu_base(architecture="llama", dtype=torch.bfloat16, **changes):
    """It has no end token, so every answer reaches its limit."""
    world = World(pick_device("cuda"))
    model = tiny_model(architecture, **{"num_hidden_layers": 2, **changes}).to(dtype)
    for tensor in *model.parameters(), *model.buffers():
        tensor.data = tensor.data.to(world.device)
    base = StaticModel("tiny", model, tiny_tokenizer(), Layout(world))
    base.end_tokens = frozenset([VOCAB_SIZE])
    return base


def new_drafter(base, family):
    flags = {"model_path": "tiny", "drafter": family, "speculator_width": 32, "seq_length": 32, "batch_size": 2}
    config = with_defaults(parse(TrainConfig, {**flags, "global_batch_size": 4}), World(torch.device("cuda")))
    start = Start(family, new_shape(base.config, config))
    source = Reading(
        PackedStream(), LocalRunner(lambda: base), Passes(base.layout.world, 40, (FINAL, *start.aux_layers)), 0
    )
    return start.build(base, None, source, config, base.layout.world), source, config


def spying(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def count_in_training_and_decoding():
    base, counts = gpu_base(), {}
    for family in FAMILIES:
        drafter, source, config = new_drafter(base, family)
        world, trainer = base.layout.world, Trainer(drafter, base.head, config, base.layout.world)
        trainer.step(step_parts(source, 0, config, world, Stopwatch(world.device)), 1e-3)
        with counting_waits() as in_step, spying(F, "scaled_dot_product_attention") as masked:
            trainer.step(step_parts(source, 4, config, world, Stopwatch(world.device)), 1e-3)
        counts[family] = {"step": in_step, "masked attention": masked.call_count, "passes": []}
        for temperature in 0.0, 1.0:
            strategy, sampling = speculative_strategy(base, drafter, 8), Sampling(8, temperature)
            list(decode(base, strategy, [5, 6, 7] * 6, sampling))
            passes = decode(base, strategy, [5, 6, 7] * 6, sampling)
            next(passes)
            for _ in range(2):
                with counting_waits() as in_pass:
                    next(passes)
                counts[family]["passes"].append(in_pass)
    return counts


@pytest.fixture(scope="module")
def counts():
    return on_gpu(count_in_training_and_decoding)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_training_step_and_a_speculative_pass_wait_at_most_twice(counts, family):
    print({"step": counts[family]["step"], "pass": counts[family]["passes"][0]})
    for waits in counts[family]["step"], *counts[family]["passes"]:
        assert 1 <= sum(waits.values()) <= 2, waits


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_rows_need_no_mask_in_the_base_model_or_the_drafter(counts, family):
    assert counts[family]["masked attention"] == 0


def count_in_generation():
    base = gpu_base(num_hidden_layers=1, max_position_embeddings=1024)
    requests = [Request([Turn([5] * (1 + row), 512 - 100 * row)], [row]) for row in range(3)]
    with counting_waits() as waits, spying(torch, "bmm") as attention:
        trace = generate(base, requests, [FINAL])
    batched = {tuple(tensor.shape for tensor in call.args[:2]) for call in attention.call_args_list}
    with spying(torch, "bmm") as attention:
        alone = tokens_of(decode(base, Strategy(lookup=True, costs=[1.0] * 16), [5, 6, 7], Sampling(512)))
    single = {tuple(tensor.shape for tensor in call.args[:2]) for call in attention.call_args_list}
    return {"waits": waits, "tokens": [int(trace.mask[0].sum()), len(alone)], "shapes": [len(batched), len(single)]}


def test_512_tokens_take_few_waits_and_few_attention_shapes():
    found = on_gpu(count_in_generation)
    print(found)
    assert found["tokens"] == [512, 512]
    assert 0 < sum(found["waits"].values()) <= 512 / 8, found["waits"]
    assert all(0 < shapes <= 8 for shapes in found["shapes"])


def losses_with_a_faulty_kernel(fault):
    attend, said = flash.Sequences.attend, fallbacks()
    faults = {
        "none": attend,
        "fails": lambda *_: 1 / 0,
        "ignores documents": lambda _, query, key, *rest: attend(
            flash.Sequences.of([len(query)], [len(key)], key.device), query, key, *rest
        ),
    }
    with patch.object(flash.Sequences, "attend", faults[fault]):
        base = gpu_base()
        drafter, source, config = new_drafter(base, "eagle3")
        world, trainer = base.layout.world, Trainer(drafter, base.head, config, base.layout.world)
        parts = step_parts(source, 0, config, world, Stopwatch(world.device))
        return {"losses": [trainer.step(parts, 1e-3).loss for _ in range(2)], "said": said}


def test_a_kernel_that_fails_or_differs_costs_one_line_and_not_the_results():
    sound = on_gpu(losses_with_a_faulty_kernel, "none")
    assert sound["said"] == []
    for fault, cause in ("fails", "ZeroDivisionError"), ("ignores documents", "off the eager path"):
        found = on_gpu(losses_with_a_faulty_kernel, fault)
        assert found["losses"] == pytest.approx(sound["losses"], rel=0.01)
        assert [cause in line and "eager path is used" in line for line in found["said"]] == [True, True]


def flash_error(architecture, changes):
    """Against transformers' float32 pass over each document by itself, on the CPU."""
    base, stock = gpu_base(architecture, **changes), tiny_model(architecture, num_hidden_layers=2, **changes)
    tokens = torch.randint(VOCAB_SIZE, (1, 40), generator=torch.Generator().manual_seed(0))
    with spying(flash.PackedRows, "attend") as kernel:
        found = base.read(tokens, torch.arange(40)[None] // 20, tokens >= 0).states[FINAL].float().cpu()
    expected = stock.model(tokens.view(2, 20))[0].detach().view(found.shape)
    return {"error": float((found - expected).norm() / expected.norm()), "calls": kernel.call_count}


@pytest.mark.parametrize(("architecture", "changes"), [("qwen3", {}), ("mistral", {"sliding_window": 9})], ids=str)
def test_flash_attention_gives_the_states_of_each_document_alone(architecture, changes):
    found = on_gpu(flash_error, architecture, changes)
    assert found["error"] < 0.05 and found["calls"] == 4  # two layers, in the check and then in earnest


def decode_with_graphs(fault):
    """Greedy tokens of a batch, and of two answers that share a cache."""
    base, said, on_host = gpu_base(dtype=torch.float32), fallbacks(), torch.zeros(())
    faults = {
        "none": lambda state: state,
        "waits": lambda state: state + 0 * float(state.sum()),
        # A number that changes with each pass of a cache, and which a replay would not see change.
        "reads the host": lambda state: state * (1 + on_host.add_(1).item() % 4),
    }
    base.decoder.norm.register_forward_hook(lambda _, __, state: faults[fault](state))
    prompts, strategy = [[5, 6, 7, 5, 6], [9, 8]], Strategy(lookup=True, costs=[1.0] * 4)
    with spying(torch.cuda.CUDAGraph, "replay") as replay, spying(torch.cuda.CUDAGraph, "capture_end") as capture:
        trace = generate(base, [Request([Turn(prompt, 10)], [0]) for prompt in prompts], top_k=1)
        alone = [tokens_of(decode(base, strategy, prompt, Sampling(10))) for prompt in prompts * 2]
    batched = [tokens[mask].tolist() for tokens, mask in zip(trace.tokens, trace.mask)]
    return {"tokens": batched + alone, "said": said, "replays": replay.call_count, "captures": capture.call_count}


@pytest.mark.parametrize(
    ("fault", "cause"), [("none", None), ("waits", "synchronizing"), ("reads the host", "off the")]
)
def test_cuda_graphs_give_transformers_tokens_or_make_way(fault, cause):
    found, stock = on_gpu(decode_with_graphs, fault), tiny_model(num_hidden_layers=2)
    how = {"max_new_tokens": 10, "do_sample": False, "eos_token_id": VOCAB_SIZE}
    expected = [stock.generate(torch.tensor([p]), **how)[0, len(p) :].tolist() for p in ([5, 6, 7, 5, 6], [9, 8])]
    assert found["tokens"] == expected * 3
    said = [line for line in found["said"] if not line.startswith("Paged")]  # whose check also meets changing numbers
    assert [cause in line for line in said] == ([True] if cause else []) and (cause or not found["said"])
    assert found["replays"] < 4 if cause else found["replays"] > 30 and found["captures"] <= 4


def decode_compiled(architecture, compiler):
    """The greedy tokens of a model whose passes were captured before, and the calls of its compiled blocks."""
    base, said, prompt, calls = gpu_base(architecture, torch.float32), fallbacks(), [5, 6, 7, 5, 6], []
    list(decode(base, Strategy(), prompt, Sampling(6)))
    compilers = {
        "real": torch.compile,
        "none": lambda forward: forward,
        "wrong": lambda forward: lambda *args, **how: -forward(*args, **how),
    }

    def counted(forward):
        compiled = compilers[compiler](forward)
        return lambda *args, **how: calls.append(1) or compiled(*args, **how)

    with patch.object(torch, "compile", counted):
        base.compile()
    calls.clear()
    tokens = tokens_of(decode(base, Strategy(lookup=True, costs=[1.0] * 4), prompt, Sampling(12)))
    return len(calls), tokens, said, bool(base.graphs)


@pytest.mark.parametrize(
    ("architecture", "compiler"),
    [("qwen2", "none"), ("gpt_bigcode", "none"), ("llama", "wrong"), *[("qwen3", "real")] * REAL],
)
def test_a_compiled_model_gives_transformers_tokens_or_makes_way(architecture, compiler):
    calls, tokens, said, captures = on_gpu(decode_compiled, architecture, compiler)
    how = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": VOCAB_SIZE}
    expected = tiny_model(architecture, num_hidden_layers=2).generate(torch.tensor([[5, 6, 7, 5, 6]]), **how)
    assert tokens == expected[0, 5:].tolist() and captures and (calls > 0) == (compiler != "wrong")
    assert [line.startswith("Compiling") for line in said] == [True] * (compiler == "wrong")


def decode_as_the_compiler_fails():
    base, said, calls = gpu_base(dtype=torch.float32), fallbacks(), []

    def compiler(forward):
        return lambda *args, **how: 1 / 0 if calls else forward(*args, **how)

    with patch.object(torch, "compile", compiler):
        base.compile()
    calls.append("after the first check")
    return tokens_of(decode(base, Strategy(), [5, 6, 7, 5, 6], Sampling(6))), said


def test_compiled_blocks_that_fail_later_make_way_too():
    (tokens, said), how = on_gpu(decode_as_the_compiler_fails), {"max_new_tokens": 6, "eos_token_id": VOCAB_SIZE}
    assert tokens == tiny_model(num_hidden_layers=2).generate(torch.tensor([[5, 6, 7, 5, 6]]), **how)[0, 5:].tolist()
    assert len(said) == 1 and said[0].startswith("Compiling the base model failed (ZeroDivisionError")


def captures_of_a_mixture(capability):
    base = gpu_base("mixtral")
    assert base.graphs
    for_a_token = base.active_parameters / len(base.blocks) * 2
    with (
        patch.object(torch.cuda, "get_device_capability", lambda *_: capability),
        patch("fms_fsdp.base.models.fast_path.MOST_COPIED_BYTES", 4 * for_a_token),
        spying(torch.cuda.CUDAGraph, "capture_end") as capture,
    ):
        counts = []
        for rows in 2, 8:
            generate(base, [Request([Turn([5], 4)], [row]) for row in range(rows)])
            counts.append(capture.call_count - sum(counts))
    return counts


@pytest.mark.parametrize(("capability", "captures"), [((8, 0), [1, 0]), ((9, 0), [1, 1])])
def test_a_batch_through_experts_is_captured_only_with_a_grouped_matmul(capability, captures):
    assert on_gpu(captures_of_a_mixture, capability) == captures


def guesses_with_and_without_graphs(family):
    """Along a text that crosses a bucket of the drafter's cache, and then along another in the same cache."""
    base, said = gpu_base(dtype=torch.float32), fallbacks()
    drafter, random = new_drafter(base, family)[0], torch.Generator().manual_seed(0)
    on_host = SimpleNamespace(device=torch.device("cpu"), embedding=base.embedding, head=base.head)
    with (
        patch.multiple("fms_fsdp.backends.plain.Plain", packs=lambda *_: False, draft_cache_bucket=32),
        patch("fms_fsdp.backends.cuda.Cuda.draft_cache_bucket", 32),
    ):
        strategies = [Strategy.chain(FrozenDrafter(drafter, where)) for where in (base, on_host)]
        strategies[1].drafter._graphs = None
        texts = torch.randint(VOCAB_SIZE, (2, 44), generator=random).tolist()
        features = torch.randn(44, len(drafter.aux_layers) * base.config.hidden_size, generator=random)

        @torch.inference_mode()
        def chains(strategy, text):
            drafting, known = Drafting(strategy), features.to(strategy.drafter.device)
            ends = [0, *range(14, 44, 3)]
            return [drafting.propose(text[: b + 1], known[a:b], 3).tokens for a, b in pairwise(ends)]

        with spying(torch.cuda.CUDAGraph, "replay") as replay:
            found, expected = ([chains(strategy, text) for text in texts] for strategy in strategies)
    return found, expected, said, replay.call_count


@pytest.mark.parametrize("family", FAMILIES)
def test_a_captured_drafter_drafts_what_a_cpu_does_step_by_step(family):
    found, expected, said, replays = on_gpu(guesses_with_and_without_graphs, family)
    assert found == expected and said == [] and replays >= 12


def mismatches_in_bfloat16():
    base = gpu_base()
    strategy = speculative_strategy(base, new_drafter(base, "mlp")[0], 8)
    questions = [([3 + row, 9, 3 + row, 9], Sampling(24)) for row in range(3)]
    sound = [answer.mismatch for _, answer in timed_answers(base, strategy, questions)]
    with patch.object(base, "stock_generate", lambda prompt, count, *_: [1] * count):
        return sound, next(timed_answers(base, strategy, questions))[1].mismatch


def test_in_bfloat16_answers_part_only_at_ties():
    sound, planted = on_gpu(mismatches_in_bfloat16)
    assert all(mismatch is None or mismatch["tie"] for mismatch in sound)
    assert not planted["tie"]


def refill_on_a_gpu():
    Cuda.finish_interval = 2
    refilled("llama", "cuda")


def test_refilled_rows_give_transformers_tokens_and_states():
    on_gpu(refill_on_a_gpu)
