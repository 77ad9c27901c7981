from dataclasses import replace

import pytest
import torch
from drafting import VARIANTS, anchors_at, decoded_logits, make_drafter, random_tokens, read, unrolled_logits
from tiny import ARCHITECTURES, tiny_base

from speculator.drafters import FROM_SCRATCH
from speculator.drafters.draft_cache import DraftCache
from speculator.drafters.stored import Speculator, read_speculator, write_speculator

every_variant = pytest.mark.parametrize("variant", VARIANTS)
every_pairing = pytest.mark.parametrize(
    ("variant", "architecture"),
    sorted({(f, a) for f in FROM_SCRATCH for a in ARCHITECTURES} | {(variant, "llama") for variant in VARIANTS}),
)
DOCUMENTS = torch.tensor([[0] * 9 + [1] * 21, [5] * 9 + [2] * 21])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@every_pairing
@torch.no_grad()
def test_training_on_packed_rows_gives_the_logits_of_decoding(variant, architecture):
    base = tiny_base(architecture)
    drafter, tokens = make_drafter(variant, base), random_tokens(2, 30)
    ends = [0, 4, 5, 9, 17]
    trained = unrolled_logits(drafter, read(base, drafter, tokens, DOCUMENTS), [9 + end for end in ends])[1]

    text, cache, seen = tokens[1, 9:], DraftCache(8), 0
    features = drafter.features(read(base, drafter, text[None]).states)[0]
    for expected, end in zip(trained, ends):
        # The true path runs between two others, which must not disturb it or what is cached.
        paths = torch.stack([random_tokens(2, seed=1), text[end + 2 : end + 4], random_tokens(2, seed=2)])
        assert_close(decoded_logits(drafter, cache, text[: end + 2], features[seen : end + 1], paths)[1], expected)
        seen = end // 2  # so some anchors are observed again


@every_pairing
@torch.no_grad()
def test_no_logit_depends_on_a_later_token_or_another_document(variant, architecture):
    base = tiny_base(architecture)
    drafter, tokens = make_drafter(variant, base), random_tokens(2, 30)
    changed = random_tokens(2, 30, seed=1)
    changed[:, 9:20] = tokens[:, 9:20]
    before, after = (unrolled_logits(drafter, read(base, drafter, x, DOCUMENTS)) for x in (tokens, changed))
    for depth in range(3):
        # Anchor `t` has been fed token `t+1+depth`.
        assert_close(after[:, 9 : 19 - depth, depth], before[:, 9 : 19 - depth, depth])
    assert not torch.allclose(after[:, 19, 0], before[:, 19, 0], atol=1e-3)


@every_variant
@torch.no_grad()
def test_fewer_depths_are_the_first_of_all(variant):
    base = tiny_base()
    drafter = make_drafter(variant, base)
    trace = read(base, drafter, random_tokens(2, 12))
    assert_close(unrolled_logits(drafter, trace, [7, 2], depth=1), unrolled_logits(drafter, trace, [7, 2])[:, :, :1])


@every_variant
@torch.no_grad()
def test_anchors_that_go_less_deep_change_no_output_that_is_needed(variant):
    base = tiny_base()
    drafter, tokens, counts = make_drafter(variant, base), random_tokens(2, 20), (6, 4, 1)
    trace, anchors = read(base, drafter, tokens), anchors_at(tokens, [9, 2, 5, 14, 0, 7], 3)
    every, some = drafter.unroll(trace, anchors), drafter.unroll(trace, replace(anchors, counts=counts))
    for depth, count in enumerate(counts):
        assert_close(some[:, :count, depth], every[:, :count, depth])


@every_variant
@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("autocast", [False, True])
def test_every_parameter_gets_a_gradient(variant, depth, autocast):
    base = tiny_base()
    drafter, tokens = make_drafter(variant, base, depth=depth), random_tokens(2, 30)
    trace = read(base, drafter, tokens, DOCUMENTS)
    if autocast:
        trace.states = {layer: state.bfloat16() for layer, state in trace.states.items()}
        for buffer in drafter.buffers():
            buffer.data = buffer.bfloat16() if buffer.is_floating_point() else buffer
    with torch.autocast("cpu", enabled=autocast):
        # Up to the row's last position, as padded anchors may be.
        outputs = drafter.unroll(trace, anchors_at(tokens, range(30), depth)).flatten(0, 2)
        loss = sum(drafter.logits(outputs, d).logsumexp(dim=-1).mean() for d in range(depth))
        loss = loss + drafter.extra_loss(outputs, torch.rand(len(outputs)))
    loss.backward()
    for name, parameter in drafter.named_parameters():
        assert parameter.ndim > 0 and parameter.grad is not None and parameter.grad.isfinite().all(), name


@every_variant
@torch.no_grad()
def test_it_decodes_in_bfloat16(variant):
    base = tiny_base()
    drafter, tokens = make_drafter(variant, base), random_tokens(1, 12)
    states = read(base, drafter, tokens).states
    exact, rough = (
        decoded_logits(
            drafter.to(dtype), DraftCache(), tokens[0], drafter.features(states)[0, :-1], random_tokens(2, 2)
        )
        for dtype in (torch.float32, torch.bfloat16)
    )
    drafted = exact.isfinite() & rough.isfinite()  # a selector rules out most tokens
    assert (
        drafted.sum() > 0.7 * exact.isfinite().sum()
        and (rough - exact)[drafted].std() < 0.1 * exact[drafted].square().mean().sqrt()
    )


@every_variant
@torch.no_grad()
def test_a_saved_drafter_stands_alone(variant, tmp_path):
    base = tiny_base()
    drafter = make_drafter(variant, base)
    write_speculator(Speculator(drafter, base.name, base.config), tmp_path / "saved")
    again, trace = read_speculator(tmp_path / "saved").drafter, read(base, drafter, random_tokens(1, 12))
    assert again.shape == drafter.shape
    assert_close(unrolled_logits(again, trace), unrolled_logits(drafter, trace))
