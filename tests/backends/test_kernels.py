import copy
import shutil
from array import array
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch
import torch.nn.functional as F
from drafting import VARIANTS, make_drafter
from tiny import VOCAB_SIZE, tiny_base, tiny_model

from fms_fsdp.backends import backend_of
from fms_fsdp.backends.cuda import Cuda
from fms_fsdp.backends.plain import Plain
from fms_fsdp.backends.x86 import library
from fms_fsdp.backends.x86.backend import X86
from fms_fsdp.backends.x86.elementwise import calls_for
from fms_fsdp.backends.x86.linear import PanelLinear
from fms_fsdp.backends.x86.recording import Recording, Unrecordable
from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.models.fast_path import additive
from fms_fsdp.base.models.static import StaticModel
from fms_fsdp.errors import UserError
from speculator.decoding.decoder import Sampling, decode, tokens_of
from speculator.decoding.drafting import FrozenDrafter, Strategy
from speculator.drafters.draft_cache import DraftCache


@pytest.mark.parametrize("published", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("backend", [Plain(), backend_of(torch.device("cpu"))], ids=["torch", "installed"])
def test_a_packed_linear_layer_is_the_plain_one(published, backend):
    torch.manual_seed(0)
    weight, bias, values = torch.randn(40, 24).to(published).float(), torch.randn(40), torch.randn(2, 3, 24)
    torch.testing.assert_close(backend.linear(weight, bias)(values), values @ weight.T + bias)


def test_rows_in_bfloat16_go_to_torchs_matmul(kernel):
    """Which uses AMX or AVX512-BF16 where the processor has them."""
    weight, values = torch.randn(40, 64).bfloat16(), torch.randn(3, 64).bfloat16()
    with patch.object(library, "call") as ours:
        torch.testing.assert_close(X86().linear(weight)(values), F.linear(values, weight))
    assert not ours.called


def test_panels_multiply_any_shape_and_a_row_alike_in_any_batch(kernel):
    torch.manual_seed(0)
    for rows in *range(36), 97, 200:
        inputs, outputs = torch.randint(1, 100, (2,)).tolist()
        weight, values = torch.randn(inputs, outputs).bfloat16().float().T, torch.randn(inputs, rows).T
        linear, exact = PanelLinear(weight, None), values.double() @ weight.double().T
        torch.testing.assert_close(linear(values), exact.float(), atol=3e-5, rtol=10 * torch.finfo().eps)
        assert all(torch.equal(linear(row), product) for row, product in zip(values, linear(values)))


@pytest.mark.parametrize("values", [torch.ones(2, 7), torch.ones(2, 8).bfloat16(), torch.ones(2, 8, device="meta")])
def test_panels_refuse_what_they_would_misread(kernel, values):
    with pytest.raises(ValueError, match=r"rows of 8 torch\.float32"):
        PanelLinear(torch.ones(4, 8), None)(values)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@torch.no_grad()
def test_a_model_published_in_bfloat16_runs_on_panels(kernel, architecture):
    stock = tiny_model(architecture)
    for weight in stock.parameters():
        weight.copy_(weight.bfloat16())
    base, tokens = StaticModel.sharing_weights(stock), torch.randint(VOCAB_SIZE, (2, 9))
    assert any(isinstance(linear, PanelLinear) for linear in base.kernels.values())
    with patch.object(library, "call", wraps=library.call) as ours:
        base.stock_logits(tokens)
        assert not ours.called
        (hidden,) = base.run(tokens, torch.arange(9)[None]).values()
        assert ours.call_count == len(base.kernels) - 1  # all but the LM head
    torch.testing.assert_close(base.logits(hidden), stock(tokens).logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_is_the_plain_formula_and_reads_no_hidden_block(kernel, dtype):
    torch.manual_seed(0)
    for _ in range(12):
        rows, key_heads, group, tokens, blocks, key_width, value_width = torch.randint(1, 5, (7,)).tolist()
        group += 3 * (rows == 1)
        query = (3 * torch.randn(rows, tokens, key_heads * group, 16 * key_width)).to(dtype).transpose(1, 2)
        keys, values = (
            torch.randn(rows, key_heads, 16 * blocks + 48, 16 * n).to(dtype)[:, :, :-16]
            for n in (key_width, value_width)
        )
        visible = torch.rand(rows if blocks % 2 else 1, 1, tokens, keys.shape[2]) < 0.3
        visible[..., 0], visible[..., 16:32] = True, False
        mask = torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
        wide_keys, wide_values = (x.double().repeat_interleave(group, 1) for x in (keys, values))
        expected = (query.double() @ wide_keys.mT * 0.2).masked_fill(~visible, -torch.inf).softmax(-1) @ wide_values
        keys[:, :, 16:32] = values[:, :, 16:32] = torch.nan
        torch.testing.assert_close(X86().attention(query, keys, values, mask, 0.2), expected.transpose(1, 2).to(dtype))


@pytest.mark.parametrize(("past", "document", "ours"), [(100, 160, False), (0, 160, False), (4, 10, True)])
def test_a_long_prefill_goes_to_torch_unless_most_slots_are_hidden(kernel, past, document, ours):
    torch.manual_seed(0)
    query, (keys, values) = torch.randn(1, 4, 160, 16), torch.randn(2, 1, 2, 512, 16)
    own, slots = torch.arange(160)[:, None], torch.arange(512) - past
    visible = (slots < 0) | (slots <= own) & (slots // document == own // document)
    scores = (query @ keys.repeat_interleave(2, 1).mT * 0.2).masked_fill(~visible, -torch.inf)
    expected = scores.softmax(-1) @ values.repeat_interleave(2, 1)
    keys[:, :, 272:] = values[:, :, 272:] = torch.nan
    with patch.object(library, "call", wraps=library.call) as call:
        found = X86().attention(query, keys, values, additive(visible[None], torch.float32), 0.2)
    torch.testing.assert_close(found, expected.transpose(1, 2))
    assert call.called == ours


def small_operations(x, weight, stored, slots):
    wide = x.float()
    normed = weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)
    turned = torch.cat([-normed[..., 3:], normed[..., :3]], dim=-1).transpose(1, 2)
    stored.index_copy_(2, slots, turned)
    total = turned.mT.contiguous()
    total += F.silu(40 * turned.mT)
    stored.transpose(1, 2)[0].index_copy_(0, slots, F.gelu(turned[0]).transpose(0, 1))
    picked = stored.movedim(2, 0)[slots - 6] / 3, F.rms_norm(wide, wide.shape[-1:], eps=0.1), F.gelu(4 * wide)
    others = torch.add(x, x.cos(), alpha=2) * (x > 0), x.max(-1).values, F.gelu(x, approximate="tanh")
    return total, picked, others


@pytest.mark.parametrize("shape", [(1, 1, 1, 5), (2, 3, 4, 37), (7, 9, 5, 64)])
@pytest.mark.parametrize(("mode", "dtype"), [(torch.no_grad, torch.float32), (torch.inference_mode, torch.bfloat16)])
def test_a_replay_on_new_inputs_gives_what_torch_does(kernel, shape, mode, dtype):
    def inputs(seed):
        torch.manual_seed(seed)
        stored = torch.randn(shape[0], shape[2], 12, shape[3])
        numbers = torch.randn(shape), torch.randn(shape[3]), stored
        return *(values.to(dtype) for values in numbers), torch.randperm(12)[: shape[1]]

    with mode():
        recording, fixed, new = Recording(), inputs(0), inputs(1)
        results = recording.record(lambda: small_operations(*fixed))
        for old, values in zip(fixed, new):
            old.copy_(values)
        recording.replay()
        torch.testing.assert_close((results, fixed), (small_operations(*new), new), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_recordings_constants_ignore_the_default_dtype_and_it_is_not_copied(kernel, dtype):
    recording, values = Recording(), torch.ones(20)
    library.constant.cache_clear()
    torch.set_default_dtype(dtype)
    try:
        result = recording.record(lambda: -values * 0.3)
    finally:
        torch.set_default_dtype(torch.float32)
    recording.replay()
    torch.testing.assert_close(result, torch.full([20], -0.3))
    with pytest.raises(UserError, match="cannot be copied"):
        copy.deepcopy(recording)


@pytest.mark.parametrize("tensor", [torch.ones(2).half(), torch.ones(2).double(), torch.ones(2, device="meta")])
def test_no_kernel_is_given_what_it_would_misread(kernel, tensor):
    with pytest.raises(ValueError, match="cannot read"):
        library.call("lanes", tensor)


def test_a_kernel_that_gets_no_memory_says_so_and_ends_a_replay(kernel):
    huge, values = 2**50, torch.ones(2, 8)
    calls = [("attend", *[0] * 15, 1, 1, 1, 1, huge, 16, 16, 4), ("multiply_int8", 0, 0, 0, 1, huge, 32, 4, 0)]
    untouched = torch.zeros(2, 8)
    (following,) = calls_for(torch.ops.aten.clone.default, (values,), {}, untouched)
    for call in calls:
        with pytest.raises(MemoryError):
            library.call(*call)
        with pytest.raises(MemoryError):
            library.run("replay", array("q", [*library.encoded(*call), *library.encoded(*following), 0]))
    assert not untouched.any()
    library.call(*following)
    assert untouched.all()


def test_a_library_built_from_other_source_is_left_unused(kernel, tmp_path, monkeypatch):
    sources = [shutil.copy(source, tmp_path) for source in library.SOURCES.glob("*.[ch]")]
    monkeypatch.setattr(library, "SOURCES", tmp_path)
    monkeypatch.setattr(library, "log", log := Mock())
    for source in map(Path, sources):
        assert library.load_kernels("AVX2")
        text = source.read_text()
        source.write_text(text[:-2])
        assert library.load_kernels("AVX2") is None
        source.write_text(text)
    assert log.warning.call_count == len(sources) > 0


@pytest.mark.parametrize("work", [lambda x: float(x.sum()), lambda x: x[x > 0], torch.nonzero])
def test_work_that_depends_on_values_is_not_recorded(kernel, work):
    with pytest.raises(Unrecordable):
        Recording().record(lambda: work(torch.ones(3)))


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {}),
        ("qwen3", {}),
        ("mixtral", {}),
        ("gemma3_text", {"sliding_window": 5, "sliding_window_pattern": 2}),
    ],
)
@torch.no_grad()
def test_recorded_passes_give_transformers_tokens(architecture, changes):
    if not library.KERNELS:
        pytest.skip("the kernels were not built")
    stock = tiny_model(architecture, head_dim=16, num_hidden_layers=2, **changes)
    for weight in stock.parameters():
        weight.copy_(weight.bfloat16())
    base, prompts = StaticModel.sharing_weights(stock), [[5, 6, 7, 5, 6], [9, 8]]
    expected = [
        stock.generate(torch.tensor([p]), max_new_tokens=20, do_sample=False)[0, len(p) :].tolist() for p in prompts
    ]
    assert base.graphs
    with patch.object(Recording, "replay", autospec=True, side_effect=Recording.replay) as replay:
        trace = generate(base, [Request([Turn(prompt, 20)], [0]) for prompt in prompts], top_k=1)
        alone = [tokens_of(decode(base, Strategy(lookup=True, costs=[1.0] * 4), p, Sampling(20))) for p in prompts]
    assert [tokens[mask].tolist() for tokens, mask in zip(trace.tokens, trace.mask)] == alone == expected
    assert replay.call_count > 10


@pytest.mark.parametrize(("architecture", "count"), [("llama", 9), ("qwen3", 17), ("gemma2", 0), ("gpt_bigcode", 0)])
@torch.no_grad()
def test_only_norms_with_the_plain_formula_are_fused(architecture, count):
    fused = Cuda().fused_layers(tiny_model(architecture))
    assert len(fused) == count
    for (norm, stand_in), dtype in zip(fused.items(), [torch.float32, torch.bfloat16] * count):
        states = torch.randn(2, 3, len(norm.weight.normal_()), dtype=dtype)
        torch.testing.assert_close(stand_in(states), norm(states))


@pytest.mark.parametrize("variant", VARIANTS)
@torch.inference_mode()
def test_a_recorded_drafter_guesses_what_a_plain_one_does(variant):
    if not library.KERNELS:
        pytest.skip("the kernels are not built")
    base, random = tiny_base(), torch.Generator().manual_seed(0)
    recorded, plain = (FrozenDrafter(make_drafter(variant, base), base) for _ in range(2))
    plain._graphs, caches = None, (DraftCache(16), DraftCache())
    text = torch.randint(VOCAB_SIZE, [40], generator=random).tolist()
    features = torch.randn(40, len(plain.module.aux_layers) * base.config.hidden_size, generator=random)
    for end in range(2, 32, 2):
        found = []
        for drafter, cache in zip((recorded, plain), caches):
            guesser = drafter.guesser(cache, text[: end + 1], features[end - 2 : end], 3)
            found.append(guesser.after([()]) + guesser.after([(end,), (7,)]) + guesser.after([(7, end)]))
        assert found[0] == [pytest.approx(guesses, rel=1e-3) for guesses in found[1]]
    assert sum(not isinstance(step, int) for step in caches[0].graphs.values()) >= 3
