"""The MTP family against transformers' own `MtpModel`, against a plain computation, and against its own decoding."""

import functools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from drafting import anchors_at, decoded_logits, random_tokens, unrolled_logits
from mtp_models import (
    DEEPSEEK_LAYOUT,
    LAYERS,
    QWEN_LAYOUT,
    final_states,
    mtp_model_logits,
    opened,
    read_checkpoint,
    save_with_head,
    stock_model,
)
from scipy.stats import chisquare

from fms_fsdp.base.loading.files import ModelFiles
from fms_fsdp.base.trace import FINAL, Trace
from speculator.decoding.decoder import Sampling, decode, tokens_of
from speculator.decoding.drafting import FrozenDrafter, Strategy
from speculator.drafters.draft_cache import DraftCache
from speculator.drafters.stored import Speculator, read_speculator, write_speculator
from speculator.training.plan.forecast import flops_per_target

every_architecture = pytest.mark.parametrize("architecture", [*DEEPSEEK_LAYOUT, *QWEN_LAYOUT])
each_layout = pytest.mark.parametrize("architecture", ["deepseek_v3", "qwen3_next"])
DOCUMENTS = torch.tensor([[0] * 9 + [1] * 21, [5] * 9 + [2] * 21])
assert_close = functools.partial(torch.testing.assert_close, atol=2e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda architecture: save_with_head(tmp_path_factory.mktemp(architecture), architecture))


def trace_of(tokens, states, documents=None):
    documents = torch.zeros_like(tokens) if documents is None else documents
    return Trace(tokens, documents, documents >= 0, {FINAL: states})


def random_states(rows, length, seed=0):
    return torch.randn(rows, length, 32, generator=torch.Generator().manual_seed(seed))


def test_a_head_asks_for_each_of_its_files_once_and_not_for_each_tensor(folder_of, monkeypatch):
    (base, drafter), asked, find = opened(folder_of("deepseek_v3")), [], ModelFiles.find
    monkeypatch.setattr(ModelFiles, "find", lambda files, name: asked.append(name) or find(files, name))
    type(drafter).pretrained(base, drafter.shape)
    shards = [name for name in asked if name.endswith(".safetensors")]
    assert 0 < len(shards) <= len(set(shards)) + 1 < len(drafter.state_dict())


@pytest.mark.parametrize("architecture", ["deepseek_v3", "glm4_moe"])
@torch.no_grad()
def test_the_deepseek_layout_gives_the_logits_of_transformers_mtp_model(architecture, folder_of):
    folder, tokens = folder_of(architecture), random_tokens(1, 20)
    base, drafter = opened(folder)
    trace = base.read(tokens, torch.zeros_like(tokens), tokens >= 0, drafter.aux_layers)
    for anchor in 0, 7, 16:
        assert_close(unrolled_logits(drafter, trace, [anchor])[0, 0], mtp_model_logits(folder, tokens, anchor))


@pytest.mark.parametrize("architecture", ["glm4_moe_lite", "deepseek_v32", "glm_moe_dsa"])
@torch.no_grad()
def test_the_layer_computes_what_it_does_as_the_last_of_a_stock_model(architecture, folder_of, tmp_path):
    """`MtpModel` does not load these. A stock model with one more layer reads the head's from the same tensors."""
    folder, tokens, states = folder_of(architecture), random_tokens(1, 20), random_states(1, 20)
    _, drafter = opened(folder)
    deeper = stock_model(folder, deeper=True).model
    tensors = {name.removeprefix(f"model.layers.{LAYERS}."): x for name, x in read_checkpoint(Path(folder)).items()}

    def norm(state, name):
        return F.rms_norm(state, [32], tensors[f"{name}.weight"], deeper.config.rms_norm_eps)

    joined = torch.cat([norm(deeper.embed_tokens(tokens[:, 1:]), "enorm"), norm(states[:, :-1], "hnorm")], dim=-1)
    deeper.layers[LAYERS].register_forward_pre_hook(lambda *_: (joined @ tensors["eh_proj.weight"].T,))
    deeper.norm.weight.copy_(tensors["shared_head.norm.weight"])
    expected = deeper(tokens[:, 1:], use_cache=False).last_hidden_state @ tensors["lm_head.weight"].T
    assert_close(unrolled_logits(drafter, trace_of(tokens, states), depth=1)[:, :, 0], expected)


def plain_qwen_head(tensors, states, tokens):
    """The output after the last of `states` [length, width], each with its next token. No code of ours or of
    transformers' is used."""

    def norm(state, name):
        return state * (state.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + tensors[f"mtp.{name}.weight"])

    def linear(state, name):
        return state @ tensors[f"mtp.layers.0.{name}.weight"].T

    def feed_forward(state, name):
        return linear(
            F.silu(linear(state, f"{name}.gate_proj")) * linear(state, f"{name}.up_proj"), f"{name}.down_proj"
        )

    def rotated(heads):  # the first half of each head of 16
        angles = torch.arange(len(heads))[:, None, None] * 1e4 ** -(torch.arange(4) / 4)
        turned = torch.complex(heads[..., :4], heads[..., 4:8]) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag, heads[..., 8:]], dim=-1)

    embedding = next(x for name, x in tensors.items() if name.endswith("embed_tokens.weight"))
    joined = torch.cat([norm(embedding[tokens], "pre_fc_norm_embedding"), norm(states, "pre_fc_norm_hidden")], dim=-1)
    state = joined @ tensors["mtp.fc.weight"].T
    inputs = norm(state, "layers.0.input_layernorm")
    query, gate = linear(inputs, "self_attn.q_proj").view(-1, 4, 32).chunk(2, dim=-1)
    query = rotated(norm(query, "layers.0.self_attn.q_norm"))[-1]
    keys = rotated(norm(linear(inputs, "self_attn.k_proj").view(-1, 2, 16), "layers.0.self_attn.k_norm"))
    values = linear(inputs, "self_attn.v_proj").view(-1, 2, 16)
    heads = [(keys[:, head // 2] @ query[head] / 4).softmax(0) @ values[:, head // 2] for head in range(4)]
    state = state[-1] + linear((torch.stack(heads) * gate[-1].sigmoid()).flatten(), "self_attn.o_proj")

    inputs = norm(state, "layers.0.post_attention_layernorm")
    if "mtp.layers.0.mlp.gate.weight" not in tensors:
        return norm(state + feed_forward(inputs, "mlp"), "norm")
    weights, experts = linear(inputs, "mlp.gate").softmax(0).topk(3)
    for weight, expert in zip(weights / weights.sum(), experts.tolist()):
        state = state + weight * feed_forward(inputs, f"mlp.experts.{expert}")
    return norm(
        state + linear(inputs, "mlp.shared_expert_gate").sigmoid() * feed_forward(inputs, "mlp.shared_expert"), "norm"
    )


@pytest.mark.parametrize("architecture", QWEN_LAYOUT)
@torch.no_grad()
def test_the_qwen_layout_gives_the_logits_of_a_plain_computation(architecture, folder_of):
    folder, tokens = folder_of(architecture), random_tokens(1, 20)
    (base, drafter), tensors = opened(folder), read_checkpoint(Path(folder))
    ours = unrolled_logits(drafter, base.read(tokens, torch.zeros_like(tokens), tokens >= 0, drafter.aux_layers))[0]
    for anchor in 0, 7, 16:
        states = final_states(stock_model(folder), tokens)[0, : anchor + 1]
        for depth in range(3):
            output = plain_qwen_head(tensors, states, tokens[0, 1 : len(states) + 1])
            assert_close(ours[anchor, depth], tensors["lm_head.weight"] @ output)
            states = torch.cat([states, output[None]])


@every_architecture
@torch.no_grad()
def test_training_on_packed_rows_gives_the_logits_of_decoding(architecture, folder_of):
    (_, drafter), tokens, states = opened(folder_of(architecture)), random_tokens(2, 30), random_states(2, 30)
    ends = [0, 4, 5, 9, 17]
    trained = unrolled_logits(drafter, trace_of(tokens, states, DOCUMENTS), [9 + end for end in ends])[1]
    text, features, cache, seen = tokens[1, 9:], states[1, 9:], DraftCache(8), 0
    for expected, end in zip(trained, ends):
        paths = torch.stack([random_tokens(2, seed=1), text[end + 2 : end + 4], random_tokens(2, seed=2)])
        assert_close(decoded_logits(drafter, cache, text[: end + 2], features[seen : end + 1], paths)[1], expected)
        seen = end + 1


@every_architecture
@torch.no_grad()
def test_no_logit_depends_on_a_later_token_or_another_document(architecture, folder_of):
    _, drafter = opened(folder_of(architecture))
    traces = [trace_of(random_tokens(2, 30, seed=seed), random_states(2, 30, seed), DOCUMENTS) for seed in (0, 1)]
    traces[1].tokens[:, 9:20] = traces[0].tokens[:, 9:20]
    traces[1].states[FINAL][:, 9:20] = traces[0].states[FINAL][:, 9:20]
    before, after = (unrolled_logits(drafter, trace) for trace in traces)
    for depth in range(3):
        assert_close(after[:, 9 : 19 - depth, depth], before[:, 9 : 19 - depth, depth])
    assert not torch.allclose(after[:, 19, 0], before[:, 19, 0], atol=1e-3)


@each_layout
def test_the_experts_have_the_gradients_of_transformers_own_loop(architecture, folder_of, monkeypatch):
    _, drafter = opened(folder_of(architecture))
    tokens = random_tokens(2, 30)

    def gradients():
        outputs = drafter.unroll(trace_of(tokens, random_states(2, 30), DOCUMENTS), anchors_at(tokens, range(30), 3))
        return torch.autograd.grad((outputs @ drafter.head.T).logsumexp(-1).mean(), list(drafter.parameters()))

    ours = gradients()
    monkeypatch.setattr(drafter.layer.mlp.experts.config, "_experts_implementation", "eager")
    assert_close(ours, gradients(), atol=1e-5)
    assert all(gradient.any() for gradient in ours)


def wide_tree(base, drafter, size):
    frozen = FrozenDrafter(drafter, base)
    return Strategy(frozen, costs=[1.0] * (size + 1), breadth=size, min_probability=0.0, branches=base.fast_path)


@pytest.mark.parametrize("architecture", ["glm4_moe", "deepseek_v3", "qwen3_5"])
def test_greedy_speculation_gives_the_tokens_of_transformers(architecture, tmp_path):
    folder, prompt = save_with_head(tmp_path, architecture, vocab_size=6), [3, 4, 5, 3, 2]
    base, drafter = opened(folder)
    base.end_tokens = frozenset()
    passes = list(decode(base, wide_tree(base, drafter, 12), prompt, Sampling(40)))
    stock = stock_model(folder).generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False, eos_token_id=None)
    assert tokens_of(passes) == stock[0, len(prompt) :].tolist()
    assert len(passes) < 40


@torch.no_grad()
def test_sampled_speculation_has_the_models_distribution(tmp_path):
    folder, prompt, samples = save_with_head(tmp_path, "glm4_moe", vocab_size=3), [1, 2, 2, 1], 200
    base, drafter = opened(folder)
    base.end_tokens, strategy = frozenset(), wide_tree(base, drafter, 2)
    texts = torch.cartesian_prod(*[torch.arange(3)] * 3)
    logits = stock_model(folder)(torch.cat([torch.tensor(prompt).expand(27, -1), texts], 1)).logits[:, -4:-1]
    expected = logits.double().softmax(-1).gather(2, texts[..., None]).prod(1).view(3, 9).sum(0) * samples
    drawn = torch.tensor([tokens_of(decode(base, strategy, prompt, Sampling(3, 1.0, seed))) for seed in range(samples)])
    observed = (drawn[:, 1] * 3 + drawn[:, 2]).bincount(minlength=9)
    common = expected >= 5
    observed, expected = ([*x[common].tolist(), x[~common].sum() + 1e-9] for x in (observed, expected))
    assert len(expected) > 3 and chisquare(observed, expected).pvalue > 0.001


@each_layout
@torch.no_grad()
def test_in_bfloat16_the_rotations_and_the_routers_biases_stay_exact(architecture, folder_of):
    _, drafter = opened(folder_of(architecture))
    vectors = {name: buffer.clone() for name, buffer in drafter.named_buffers() if buffer.ndim == 1}
    tokens, states = random_tokens(12), random_states(1, 11)[0]
    exact, rough = (
        decoded_logits(drafter.to(dtype), DraftCache(), tokens, states.to(dtype), random_tokens(2, 1))
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (rough - exact).abs().median() < 0.1 * exact.std()
    assert_close({name: drafter.get_buffer(name) for name in vectors}, vectors, atol=0, rtol=0)


@each_layout
@pytest.mark.parametrize("freeze_experts", [False, True])
@torch.no_grad()
def test_a_saved_head_stands_alone(architecture, freeze_experts, folder_of, tmp_path):
    base, drafter = opened(folder_of(architecture), freeze_experts=freeze_experts)
    write_speculator(Speculator(drafter, "gone", base.config), tmp_path)
    again, trace = read_speculator(tmp_path).drafter, trace_of(random_tokens(1, 12), random_states(1, 12))
    assert again.shape == drafter.shape
    assert any(weight.ndim == 3 for weight in again.parameters()) != freeze_experts
    assert_close(unrolled_logits(again, trace), unrolled_logits(opened(folder_of(architecture))[1], trace))


def test_the_arithmetic_of_a_step_counts_only_the_experts_that_a_token_is_routed_to(folder_of):
    _, drafter = opened(folder_of("qwen3_next"))
    five_of_eight_experts = 5 * 3 * 32 * 16
    weights = sum(parameter.numel() for parameter in drafter.parameters()) - five_of_eight_experts
    assert flops_per_target(drafter) == 6 * weights + 4 * drafter.head.numel()
