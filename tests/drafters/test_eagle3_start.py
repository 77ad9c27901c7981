from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from drafting import random_tokens, read
from tiny import tiny_base
from transformers import LlamaConfig

from fms_fsdp.base.trace import FINAL
from speculator.drafters.eagle3 import Eagle3
from speculator.drafters.llama import Llama
from speculator.settings.drafter import DrafterSettings
from speculator.training.objective.alignment import align
from speculator.training.plan.drafter_flags import as_begun
from speculator.training.start import Start

CONFIG = LlamaConfig(hidden_size=576, num_attention_heads=9, num_key_value_heads=3, num_hidden_layers=30)


@torch.no_grad()
def test_a_new_eagle3_copies_from_a_thousand_tokens_back():
    heads = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}  # SmolLM2-135M's
    base = tiny_base(**heads, num_hidden_layers=2, initializer_range=0.005, max_position_embeddings=2048)
    torch.manual_seed(0)
    drafter = Eagle3(Eagle3.shape_for(base.config, DrafterSettings())).initialize(base.embedding, base.head.weight)
    drafter.prime(read(base, drafter, random_tokens(24, 128)))
    passage = torch.arange(10, 70)[torch.randperm(60)]
    trace = read(base, drafter, torch.cat([passage, torch.randint(70, 100, (1000,)), passage])[None])
    batch = align(trace, 1)
    drafts = drafter.logits(drafter.unroll(trace, batch.anchors(base.device)), 0).argmax(-1)
    assert (drafts == batch.tokens[..., 1:])[0, -51:-1].float().mean() > 0.8


@torch.no_grad()
def test_a_new_eagle3_drafts_what_the_features_tell_of_the_next_final_state():
    base = tiny_base()
    torch.manual_seed(0)
    drafter = Eagle3(Eagle3.shape_for(base.config, DrafterSettings())).initialize(base.embedding, base.head.weight)
    width = drafter.shape.width
    telling = torch.randn(len(drafter.aux_layers) * width, width)

    def told(seed):
        trace = read(base, drafter, random_tokens(8, 60, seed=seed))
        states = {layer: torch.randn(8, 60, width) for layer in drafter.aux_layers}
        return replace(trace, states=states | {FINAL: (drafter.features(states) @ telling).roll(1, dims=1)})

    drafter.prime(told(0))
    trace = told(1)
    anchors = align(trace, 1).anchors(base.device)
    outputs = drafter.unroll(trace, anchors)[:, :, 0]
    own, following = (
        F.cosine_similarity(outputs, anchors.pick(trace.states[FINAL].roll(-ahead, dims=1)), dim=-1).mean()
        for ahead in (0, 1)
    )
    assert abs(own) < 0.1 and following > 0.3  # the random weights and the copying heads write to the state too


def test_a_run_of_the_first_release_keeps_its_shape():
    new = Eagle3.shape_for(CONFIG, DrafterSettings())
    old = replace(new, taps=(2, 15, 27), rope_theta=1e6, heads=9, key_heads=9, head_width=64)
    assert as_begun(new, DrafterSettings(), asdict(old) | {"taps": [2, 15, 27]}) == old != new
    new = Llama.shape_for(CONFIG, DrafterSettings())
    old = replace(new, width=384, heads=6, key_heads=6, head_width=64, inner_width=1024)
    assert as_begun(new, DrafterSettings(), asdict(old)) == old != new


@pytest.mark.parametrize(("extracted", "taps"), [({2, 15, 27}, (2, 15, 27)), ({2, 15, 20, 27, 29}, (2, 20, 29))])
def test_a_server_that_extracts_the_papers_layers_serves_a_new_run(extracted, taps):
    start, server = (
        Start("eagle3", Eagle3.shape_for(CONFIG, DrafterSettings())),
        SimpleNamespace(gives=extracted.issuperset),
    )
    assert start.for_layers_of(server, SimpleNamespace(config=CONFIG)).aux_layers == taps
