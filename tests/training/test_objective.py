import math

import numpy as np
import pytest
import torch
from drafting import anchors_at, make_drafter, random_tokens, read
from tiny import VOCAB_SIZE, tiny_base, tiny_model

from fms_fsdp.backends.plain import Plain
from fms_fsdp.base.trace import FINAL, Trace
from fms_fsdp.optim.muon import UPDATE_SIZE, Muon, orthogonalised
from fms_fsdp.optim.schedule import rate_factor
from speculator.drafters.layers.whitening import WhitenedLinear, whitening
from speculator.drafters.mlp import MLP
from speculator.settings.drafter import DrafterSettings
from speculator.settings.train import ObjectiveOptions
from speculator.training.objective import sampled_softmax
from speculator.training.objective.alignment import Objective, align
from speculator.training.objective.losses import LOSSES

DEPTH, TEMPERATURE, DECAY = 3, 0.7, 0.8
DOCUMENTS = [slice(0, 9), slice(9, 11), slice(11, 24)]


def packed_row(base):
    tokens = torch.randint(VOCAB_SIZE, (1, 24), generator=torch.Generator().manual_seed(1))
    documents = torch.tensor([[number for number, span in enumerate(DOCUMENTS) for _ in range(span.start, span.stop)]])
    mask = torch.ones(1, 24, dtype=torch.bool)
    mask[0, 11:14] = False
    return base.read(tokens, documents, mask)


def plain_loss(loss, log_q, teacher_logits, token, vocabulary):
    """One draft's loss, as the papers write it."""
    whole = (teacher_logits / TEMPERATURE).softmax(-1)[vocabulary]
    p, alpha = whole / whole.sum(), torch.minimum(whole, log_q.exp()).sum()
    divergence, share = (torch.xlogy(p, p) - p * log_q).sum(), math.exp(-3 * alpha.item())
    if loss in ("ce", "kl") and token not in vocabulary:
        return 0
    if loss == "ce":
        return -log_q[vocabulary == token][0]
    return {"kl": divergence, "lk": -(alpha + 1e-6).log(), "lk_hybrid": share * divergence + (1 - share) * (1 - alpha)}[
        loss
    ]


@pytest.mark.parametrize("decay", [DECAY, None])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        ("granite", {"draft_vocab_size": VOCAB_SIZE, "speculator_tables": "random", "speculator_tie_weights": False}),
        ("gemma2", {"draft_vocab_size": VOCAB_SIZE // 2}),
    ],
)
def test_the_chunked_loss_has_the_values_and_gradients_of_a_plain_loop(loss, decay, architecture, flags, monkeypatch):
    sizes = DrafterSettings(n_speculator_heads=DEPTH, speculator_width=16, **flags)
    monkeypatch.setattr(Plain, "matmul_rows", 5)
    monkeypatch.setattr(Plain, "elementwise_block", 2 * sizes.draft_vocab_size)
    base, stock = tiny_base(architecture), tiny_model(architecture)
    drafter = MLP(MLP.shape_for(base.config, sizes))
    drafter.vocabulary = vocabulary = torch.arange(0, VOCAB_SIZE, VOCAB_SIZE // sizes.draft_vocab_size)
    drafter.initialize(base.embedding, base.head.weight[vocabulary])
    trace = packed_row(base)
    tokens = trace.tokens[0]

    by_depth = [[] for _ in range(DEPTH)]
    for span in DOCUMENTS:
        teacher = stock(tokens[None, span]).logits[0].detach()
        for t in range(span.start, span.stop - 1):
            state = drafter.begin({}, tokens[: t + 2], trace.states[FINAL][0, : t + 1])
            reach = 1.0
            for d in range(DEPTH):
                if t + 2 + d >= span.stop or not trace.mask[0, t + 1 : t + 3 + d].all():
                    break
                log_q = drafter.logits(state["output"], d)[0].log_softmax(-1)
                by_depth[d].append(
                    reach * plain_loss(loss, log_q, teacher[t + 1 + d - span.start], tokens[t + 2 + d], vocabulary)
                )
                chance = log_q[vocabulary == tokens[t + 2 + d]].exp().sum().item()
                reach *= decay or (1 + chance) / 2
                state = drafter.advance({}, state, tokens[None, t + 2 + d], d + 1)
    expected = sum(sum(losses) / len(losses) for losses in by_depth)

    batch = align(trace, DEPTH)
    total, _, _ = Objective(drafter, base.head, ObjectiveOptions(loss, TEMPERATURE, decay))(
        batch, batch.valid.sum((0, 1))
    )
    torch.testing.assert_close(total, expected, atol=1e-4, rtol=1e-4)
    for ours, plain in zip(*(torch.autograd.grad(value, list(drafter.parameters())) for value in (total, expected))):
        torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-3)


def test_sampled_softmax_estimates_the_whole_gradient_whatever_rows_share_a_pass(monkeypatch):
    for name, size in {"COMMON": 8, "OTHERS": 24, "STEP": 4}.items():
        monkeypatch.setattr(sampled_softmax, name, size)
    torch.manual_seed(0)
    base = tiny_base()
    drafter = MLP(MLP.shape_for(base.config, DrafterSettings(speculator_width=16, speculator_tables="random")))
    drafter.initialize(base.embedding, base.head.weight)
    row, counts = packed_row(base), np.arange(VOCAB_SIZE)

    def gradient(seeds, token_counts=counts):
        objective = Objective(drafter, base.head, ObjectiveOptions("kl", 1.0, 1.0), token_counts)
        loss, _, _ = objective(objective.align(Trace.joined([row] * len(seeds)), seeds), [len(seeds)] * DEPTH)
        return torch.autograd.grad(loss, drafter.proj[0].weight)[0]

    whole, one, other = gradient([(0,)], None), gradient([(0,)]), gradient([(1,)])
    torch.testing.assert_close(gradient([(0,), (1,)]), (one + other) / 2, atol=1e-5, rtol=1e-4)
    assert (gradient([(seed,) for seed in range(100)]) - whole).norm() < 0.25 * (one - whole).norm()


def test_sampled_entries_depend_on_their_rows_seed_alone():
    trace = packed_row(tiny_base())
    every, some = align(trace, DEPTH), align(trace, DEPTH, [0.5] * DEPTH, [(7,)])
    assert some.valid[..., 0].sum() == math.ceil(every.valid[..., 0].sum() / 2)
    assert set(some.positions[0].tolist()) < set(every.positions[0].tolist())
    assert torch.equal(some.positions, align(trace, DEPTH, [0.5] * DEPTH, [(7,)]).positions)
    assert not torch.equal(some.positions, align(trace, DEPTH, [0.5] * DEPTH, [(8,)]).positions)


@pytest.mark.parametrize("seed", range(5))
def test_each_depth_gets_its_share_of_the_anchors_and_those_come_first(seed):
    tokens = torch.zeros(2, 400, dtype=torch.long)
    mask = torch.arange(400) >= torch.tensor([[20], [100 + seed]])
    trace, shares = Trace(tokens, tokens, mask, {}), [1, 0.5, 0.125]
    every, some = align(trace, DEPTH), align(trace, DEPTH, shares, [(seed, 0), (seed, 1)])
    for depth, (share, count) in enumerate(zip(shares, some.counts)):
        wanted = share * every.valid[..., 0].sum(1)
        assert ((some.valid[..., depth].sum(1) - wanted).abs() <= depth + 1).all()
        assert not some.valid[:, count:, depth].any() and count < wanted.max() + 64


def test_a_selector_is_trained_on_the_heads_best_tokens_and_its_choice_is_what_counts():
    base, stock, tokens = tiny_base(), tiny_model(), random_tokens(1, 14)
    drafter = make_drafter("dflash2", base, depth=1)
    drafter.candidate_selector.successor_codebook.weight.data.normal_()
    trace = read(base, drafter, tokens)
    output = drafter.unroll(trace, anchors_at(tokens, range(12), 1))[0, :, 0]
    teacher, unary = stock(tokens).logits[0, 1:13].detach().softmax(-1), output[:, :32] @ drafter.head.T
    best, candidates = unary.detach().topk(drafter.candidates)
    chosen = best + (drafter.candidate_selector.successor_codebook.weight[candidates] @ output[:, 32:, None])[..., 0]
    expected = (teacher * (teacher.log() - unary.log_softmax(-1))).sum()
    expected = (expected - (teacher.gather(1, candidates) * chosen.log_softmax(-1)).sum()) / 12

    batch = align(trace, 1)
    objective = Objective(drafter, base.head, ObjectiveOptions("kl", 1.0))
    total = objective(batch, [12])[0]
    for ours, plain in zip(*(torch.autograd.grad(value, list(drafter.parameters())) for value in (total, expected))):
        torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-3)
    batch.tokens[0, :, 1] = candidates.gather(1, chosen.argmax(-1, keepdim=True))[:, 0]
    assert objective(batch, [12])[2].all() and (chosen.argmax(-1) > 0).any()


def test_the_schedule_is_the_recipes():
    factors = {0: 0, 375: 0.75, 7500: 0.55, 15000: 0.1, 15150: 0.075, 18000: 0.055, 21000: 0.01}
    for steps, factor in factors.items():
        assert rate_factor(steps, 15000, 21000) == pytest.approx(factor)


def test_short_and_empty_stages_have_no_warm_up():
    assert rate_factor(0, 5, 8) == pytest.approx(1)
    assert rate_factor(0, 0, 8) == pytest.approx(0.1)
    assert all(0.01 <= rate_factor(step, start, 8) <= 1 for start in range(10) for step in range(8))


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muons_update_is_near_the_polar_factor(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    in_its_axes = left.T @ orthogonalised(matrix) @ right.T
    torch.testing.assert_close(in_its_axes, torch.diag(in_its_axes.diag()), atol=1e-4, rtol=0)
    assert ((in_its_axes.diag() - 1).abs() < 0.6).all()


@pytest.mark.parametrize(("shape", "rows"), [((576, 300), 192), ((512, 600), 256), ((263, 300), 263), ((600, 90), 600)])
def test_muon_in_float32_takes_a_large_matrix_in_blocks_at_the_same_size(shape, rows):
    weight = torch.nn.Parameter(torch.zeros(shape))
    weight.grad = (
        torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.arange(1, shape[0] + 1)[:, None]
    )
    muon = Muon([weight], dtype=torch.float32, rows=256)
    muon.param_groups[0]["lr"] = 1
    muon.step()
    expected = torch.cat([orthogonalised(block) for block in weight.grad.split(rows)])
    torch.testing.assert_close(-weight / weight.norm(), expected / expected.norm(), atol=1e-5, rtol=0)
    assert weight.detach().std() == pytest.approx(UPDATE_SIZE, rel=0.2)


def test_whitening_evens_out_the_directions_and_multiplies_out():
    torch.manual_seed(0)
    samples = torch.randn(2000, 6) * torch.tensor([1, 1, 2, 2, 3, 3]) + 1
    linear = WhitenedLinear(6, 4)
    linear.whitening = whitening(samples)
    white = samples @ linear.whitening
    torch.testing.assert_close(white.T @ white / len(white), torch.eye(6), atol=0.1, rtol=0)
    torch.testing.assert_close(linear(samples), samples @ linear.multiplied_out().T)
