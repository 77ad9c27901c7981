"""A new drafter is made on the device, by the first rank, and drafts without waiting for the device."""

import hashlib
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from drafting import VARIANTS, anchors_at, attend_path_by_path, begin, make_drafter, random_tokens, shape_of
from gpus import counting_waits, on_gpu
from tiny import tiny_base, tiny_model, tiny_tokenizer

from fms_fsdp.base.models.interface import Layout
from fms_fsdp.base.models.static import StaticModel
from fms_fsdp.base.trace import Trace
from fms_fsdp.mesh import World, join_world
from speculator.drafters import FAMILIES
from speculator.drafters.draft_cache import DraftCache
from speculator.drafters.interface import Anchors
from speculator.drafters.layers.attention import Visibility, attend
from speculator.training.start import Start
from speculator.training.traces.sources import Part


def built(variant, world, existing=None):
    base = StaticModel("tiny", tiny_model().to(world.device), tiny_tokenizer(), Layout(World(world.device)))
    start = Start(VARIANTS[variant][0], shape_of(variant, base))
    if existing:
        start = replace(start, shape=replace(start.shape, draft_vocab_size=150), existing=existing, new_vocabulary=True)

    def source(numbers, stopwatch):
        tokens = random_tokens(len(numbers), 64, seed=numbers.start)
        trace = base.read(tokens, torch.zeros_like(tokens), tokens >= 0, start.aux_layers)
        return [Part(trace, [], lambda: trace)]

    corpus = SimpleNamespace(token_counts=lambda: random_tokens(base.config.vocab_size).numpy())
    return base, start.build(base, corpus, source, SimpleNamespace(seed=0, seq_length=64, batch_size=2), world)


def digest(drafter):
    weights = drafter.state_dict().items()
    return {name: hashlib.sha256(x.cpu().contiguous().view(torch.uint8).numpy()).hexdigest() for name, x in weights}


def start_every_variant():
    found = {}
    with join_world("cuda") as world:
        for variant, (name, _) in VARIANTS.items():
            family = FAMILIES[name]
            with patch.object(family, "initialize", autospec=True, side_effect=family.initialize) as initialize:
                base, drafter = built(variant, world)
            tensors = drafter.state_dict()
            facts = {
                "initialised": initialize.call_count,
                "devices": sorted({tensor.device.type for tensor in tensors.values()}),
                "copies the embedding": "embedding" in tensors and not tensors["embedding"].is_set_to(base.embedding),
                "trains": all(parameter.requires_grad for parameter in drafter.parameters()),
            }
            found[variant] = world.gather([facts, digest(drafter)])
    return found


def test_the_first_rank_initialises_on_the_device_and_every_rank_gets_its_weights():
    for variant, ((first, weights), (second, received)) in on_gpu(start_every_variant, ranks=2).items():
        common = {"devices": ["cuda"], "copies the embedding": False, "trains": True}
        assert (first, second) == ({"initialised": 1, **common}, {"initialised": 0, **common}), variant
        assert received == weights, variant


def move_every_variant():
    found = {}
    with join_world("cuda") as world:
        for variant in (variant for variant, (name, _) in VARIANTS.items() if FAMILIES[name].reduces_vocabulary):
            _, drafter = built(variant, world, make_drafter(variant, tiny_base()))
            devices = sorted({tensor.device.type for tensor in drafter.state_dict().values()})
            found[variant] = world.gather([devices, len(drafter.heads()[0]), digest(drafter)])
    return found


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_trained_drafter_takes_a_new_vocabulary_on_the_device(ranks):
    for variant, by_rank in on_gpu(move_every_variant, ranks=ranks).items():
        assert by_rank == [[["cuda"], 150, by_rank[0][2]]] * ranks, variant


@torch.no_grad()
def waits_in_drafting():
    found = {}
    with join_world("cuda") as world:
        for variant in VARIANTS:
            base, drafter = built(variant, world)
            tokens, cache = random_tokens(1, 12), DraftCache()
            states = base.read(tokens, torch.zeros_like(tokens), tokens >= 0, drafter.aux_layers).states
            text, features = tokens[0].to(world.device), drafter.features(states)[0]
            with counting_waits() as found[variant]:
                for seen, length in (0, 9), (8, 12):
                    state = begin(drafter, cache, text[:length], features[seen : length - 1])
                    for depth in 1, 2:
                        state = drafter.advance(cache, state, text[:1], depth)
    return found


def waits_in_unrolling():
    found = {}
    with join_world("cuda") as world:
        for variant in VARIANTS:
            base, drafter = built(variant, world)
            tokens, documents = random_tokens(2, 24), (torch.arange(24) // 10).repeat(2, 1)
            trace, chosen = (
                base.read(tokens, documents, tokens >= 0, drafter.aux_layers),
                anchors_at(tokens, range(20), 3),
            )
            anchors = Anchors(chosen.positions.to(world.device), chosen.tokens.to(world.device))
            for _ in "the first pass checks the flash kernel", "the second":
                with counting_waits() as found[variant], torch.autocast("cuda", torch.bfloat16):
                    drafter.unroll(trace, anchors)
    return found


def flash_errors():
    """With a window and a causal block, against the textbook formula for each slot."""
    random, documents = torch.manual_seed(0), (torch.arange(24) // 15).repeat(2, 1)
    shapes = (2, 24, 3, 4, 16), (2, 24, 2, 32), (2, 24, 4, 2, 32)
    query, shared, own = exact = [torch.randn(x, generator=random).bfloat16().float().requires_grad_() for x in shapes]
    distance = torch.arange(24)[:, None] - torch.arange(24)
    visible = (documents[:, :, None] == documents[:, None]) & (distance >= 0) & (distance < 5)
    slots = [attend_path_by_path(query[:, :, [i]], shared, own[:, :, : i + 2], visible) for i in range(3)]
    expected = torch.cat(slots, dim=2)
    with join_world("cuda") as world:
        inputs = [x.detach().to(world.device, torch.bfloat16).requires_grad_() for x in exact]
        positions = torch.arange(24, device=world.device).expand(2, -1)
        with patch("speculator.drafters.layers.attention._masked", side_effect=AssertionError("flash was not taken")):
            ours = attend(
                *inputs, Visibility(Trace(documents, documents, documents >= 0, {}), positions), window=5, causal=True
            )
    pairs = zip(*([y, *torch.autograd.grad(y.square().sum(), x)] for y, x in ((ours, inputs), (expected, exact))))
    return [float((a.detach().cpu() - b.detach()).std() / b.detach().std()) for a, b in pairs]


def test_flash_attention_follows_a_sliding_window():
    assert max(on_gpu(flash_errors)) < 0.03


def test_a_training_pass_over_packed_rows_never_waits_for_the_device():
    assert on_gpu(waits_in_unrolling) == {variant: {} for variant in VARIANTS}


def test_drafting_never_waits_for_the_device():
    assert on_gpu(waits_in_drafting) == {variant: {} for variant in VARIANTS}
