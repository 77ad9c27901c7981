import pytest
import torch
from drafting import VARIANTS, anchors_at, attend_path_by_path, make_drafter, random_tokens, read, unrolled_logits
from tiny import tiny_base

from fms_fsdp.errors import UserError
from speculator.drafters.dflash import dflash_layers
from speculator.drafters.eagle3 import eagle3_layers
from speculator.drafters.layers.attention import attend


def attention_inputs(own_keys):
    torch.manual_seed(0)
    shapes = (2, 5, 3, 4, 8), (2, 11, 2, 16), (2, 5, own_keys, 2, 16)
    return [(torch.randn(shape) * 2).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("own_keys", [0, 1, 3])
@pytest.mark.parametrize("masked", [False, True])
def test_attention_has_the_values_and_gradients_of_the_textbook(own_keys, masked):
    query, shared, own = inputs = attention_inputs(own_keys)
    visible = (torch.rand(2, 5, 11) < 0.6) | (not masked)
    ours = attend(query, shared, own if own_keys else None, visible if masked else None)
    expected = attend_path_by_path(*inputs, visible)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    direction, used = torch.randn_like(ours), inputs[: 2 + bool(own_keys)]
    gradients = (torch.autograd.grad(output, used, direction) for output in (ours, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("own_keys", [0, 2])
def test_blocks_of_queries_skip_only_the_keys_that_none_of_them_sees(own_keys, monkeypatch):
    monkeypatch.setattr("fms_fsdp.backends.plain.Plain.attention_queries", 6)
    monkeypatch.setattr("speculator.drafters.layers.attention.KEY_STEP", 2)
    query, shared, own = inputs = attention_inputs(own_keys)
    visible = torch.arange(11) <= torch.tensor([[0, 2, 3, 7, 9], [1, 2, 6, 0, 0]])[..., None]
    ours, expected = attend(query, shared, own if own_keys else None, visible), attend_path_by_path(*inputs, visible)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(output.square().sum(), (query, shared)) for output in (ours, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_attention_holds_up_in_bfloat16():
    inputs, visible = [x.bfloat16() for x in attention_inputs(3)], torch.rand(2, 5, 11) < 0.6
    expected = attend_path_by_path(*(x.float() for x in inputs), visible)
    assert (attend(*inputs, visible) - expected).std() < 0.015 * expected.std()


@pytest.mark.parametrize("family", ["eagle3", "dflash"])
def test_what_training_keeps_grows_no_faster_than_depth(family):
    def kept(depth):
        base, tokens, sizes = tiny_base(), random_tokens(1, 500), {}
        drafter = make_drafter(family, base, depth=depth)
        trace = read(base, drafter, tokens)

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            drafter.unroll(trace, anchors_at(tokens, range(500), depth))
        return sum(sizes.values())

    # Keys laid side by side would take over ten times as much.
    assert kept(8) < 5.5 * kept(2)


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_learns_a_short_text_by_heart(variant):
    base = tiny_base()
    drafter = make_drafter(variant, base).train()
    drafter.candidates = drafter.candidates and len(drafter.vocabulary)  # or most targets would have no gradient
    labels = torch.randint(100, (1, 14), generator=torch.Generator().manual_seed(0))
    trace, targets = read(base, drafter, drafter.vocabulary[labels]), labels[:, 2:].unfold(1, 3, 1)
    optimizer = torch.optim.Adam(drafter.parameters(), lr=1e-2)
    for _ in range(40):
        logits = unrolled_logits(drafter, trace, range(10))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.flatten(0, 2), targets.flatten()).backward()
        optimizer.step()
    assert (logits.argmax(-1) == targets).float().mean() > 0.8


def test_the_confidence_head_learns_acceptance_and_leaves_the_drafts_alone():
    drafter = make_drafter("dspark", tiny_base())
    outputs, acceptance = torch.randn(8, 32, requires_grad=True), torch.linspace(0.1, 0.9, 8)
    optimizer = torch.optim.Adam(drafter.parameters(), lr=2e-2)
    for _ in range(200):
        optimizer.zero_grad()
        drafter.extra_loss(outputs, acceptance).backward()
        optimizer.step()
    torch.testing.assert_close(drafter.confidence(outputs).sigmoid()[:, 0], acceptance, atol=0.02, rtol=0)
    assert drafter.needs_acceptance and outputs.grad is None


def test_auxiliary_layers_exist_and_dflash_has_those_of_eagle3():
    assert (eagle3_layers(30), dflash_layers(30)) == ((2, 15, 27), (2, 7, 15, 22, 27))
    for layers in range(1, 40):
        assert set(eagle3_layers(layers)) <= set(dflash_layers(layers)) <= set(range(layers))


@pytest.mark.parametrize(
    ("variant", "sizes", "message"),
    [
        ("llama", {"attention_heads": 5}, "divides 16"),
        ("llama", {"width": 33, "attention_heads": 3}, r"Leave out --speculator_attention_heads\.$"),
        ("dflash", {"width": 64}, "as wide as"),
        ("dflash", {"confidence_head": True}, "--drafter=dspark"),
        ("dflash", {"tables": "random"}, "speculator_tables=base"),
    ],
)
def test_impossible_sizes_are_refused(variant, sizes, message):
    with pytest.raises(UserError, match=message):
        make_drafter(variant, tiny_base(), **sizes)
