"""Chats with none, one and several images, against transformers' own processor, pass and `generate`."""

import json

import numpy as np
import pytest
import torch
from data_fixtures import assistant, user, write_jsonl
from tiny_vision import KINDS, part, picture, save_seeing, stock, stock_inputs, text

from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.stored_traces import read_rows
from fms_fsdp.base.trace import FINAL
from fms_fsdp.data.prompts import read_prompts
from fms_fsdp.data.stream.images import with_placeholders
from fms_fsdp.data.stream.packing import Piece, pack
from fms_fsdp.mesh import World
from speculator.commands.opening import open_base
from speculator.decoding.decoder import Sampling, decode, speculative_strategy, tokens_of
from speculator.drafters.llama import Llama
from speculator.settings.drafter import DrafterSettings
from speculator.settings.model import ModelSettings

WIDE, TALL, OTHER = part(picture(0)), part(picture(1, (16, 48))), part(picture(2))
CHATS = [
    [user("Nothing to see.")],
    [user([WIDE, text("What is it?")])],
    [user([OTHER, text("What is it?")])],
    [user([text("Compare"), WIDE, TALL, text("these.")]), assistant("Alike."), user([text("And?\n"), OTHER])],
]
NEW = 24


@pytest.fixture(scope="module", params=KINDS)
def case(request, tmp_path_factory):
    folder = save_seeing(request.param, tmp_path_factory.mktemp(request.param))
    base, (model, processor) = open_base(ModelSettings(model_path=folder, base_dtype="fp32"), World()), stock(folder)
    prompts = read_prompts(str(write_jsonl(tmp_path_factory.mktemp("data") / "x.jsonl", CHATS)))
    inputs = [stock_inputs(processor, chat) for chat in CHATS]
    answers = [model.generate(**x, max_new_tokens=NEW, do_sample=False)[0, x["input_ids"].shape[1] :] for x in inputs]
    yield base, model, inputs, [prompt.tokens(base.tokenizer) for prompt in prompts], [x.tolist() for x in answers]
    del prompts  # which hold the images


def test_text_alone_loads_no_tower_and_keeps_the_fast_path(case):
    base, _, _, prompts, answers = case
    trace = generate(base, [Request([Turn(prompts[0], NEW, 0)], [0])], (), 1)
    assert trace.tokens[trace.mask].tolist() == answers[0] and base.fast_path and base._twin is None


def test_the_prompts_are_the_processors(case):
    _, _, inputs, prompts, answers = case
    assert list(map(with_placeholders, prompts)) == [x["input_ids"][0].tolist() for x in inputs]
    assert prompts[1] != prompts[2] and answers[1] != answers[2]


def test_packed_chats_have_the_states_of_transformers_own_pass(case):
    base, model, inputs, prompts, _ = case
    trace = read_rows(base, [pack([Piece(np.array(x), np.ones(len(x), bool)) for x in prompts])], [1, 3])
    for span, given in zip(trace.spans(), inputs, strict=True):
        entering = {}
        with torch.no_grad():
            blocks = model.get_decoder().layers
            hooks = [blocks[k].register_forward_pre_hook(lambda _, x, k=k: entering.update({k: x[0]})) for k in (1, 3)]  # noqa: B023
            entering[FINAL] = model.model(**given).last_hidden_state
        for hook in hooks:
            hook.remove()
        for layer, expected in entering.items():
            torch.testing.assert_close(trace.states[layer][0, span.slots], expected[0], atol=2e-4, rtol=1e-3)


def test_a_batch_writes_transformers_tokens_and_encodes_each_image_once(case, monkeypatch):
    base, _, _, prompts, answers = case
    features, encoded = base.seeing().features, []
    features._recent.clear()
    monkeypatch.setattr(features, "_encoded", lambda key, real=features._encoded: encoded.append(key) or real(key))
    requests = [Request([Turn(prompt, NEW - 5 * n, 0)], [0]) for n, prompt in enumerate(prompts[::-1])]
    trace = generate(base, requests, [2], 1)
    for n, answer in enumerate(answers[::-1]):
        assert trace.tokens[n, trace.mask[n]].tolist() == answer[: NEW - 5 * n]
    again = read_rows(base, [pack([Piece(trace.tokens[0].numpy(), trace.mask[0].numpy())])], [2])
    torch.testing.assert_close(again.states[2][0, :-1], trace.states[2][0, :-1], atol=2e-4, rtol=1e-3)
    assert len(encoded) == len(set(encoded)) == 3


def test_greedy_speculation_gives_transformers_tokens(case):
    base, _, _, prompts, answers = case
    drafter = Llama(Llama.shape_for(base.config, DrafterSettings())).initialize(base.embedding, base.head.weight)
    strategy, drafted = speculative_strategy(base.seeing(), drafter, tree_size=3), 0
    for prompt, answer in zip(prompts, answers):
        passes = list(decode(base.seeing(), strategy, prompt, Sampling(NEW)))
        drafted += sum(made.drafted for made in passes)
        assert tokens_of(passes) == answer, json.dumps(prompt)
    assert drafted > 10
