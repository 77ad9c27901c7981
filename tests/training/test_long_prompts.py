"""A chat is trained as it is served: after its whole prompt, at its own positions, and with shared prefixes once."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from tiny import VOCAB_SIZE, save_tiny, tiny_base, tiny_model, tiny_tokenizer
from tiny_architectures import SPECS

from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.loading.probe import choose_path
from fms_fsdp.base.models.fast_path import FastPathModel
from fms_fsdp.base.models.interface import Layout
from fms_fsdp.base.models.static import StaticModel
from fms_fsdp.base.stored_traces import read_rows
from fms_fsdp.base.trace import FINAL
from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.stream.corpus import Corpus
from fms_fsdp.data.stream.packing import TOKENS_PER_TARGET, Piece, drafted, pack, packed_length, split_row
from fms_fsdp.data.stream.prefixes import Prefixes
from fms_fsdp.data.stream.rows import Stream
from fms_fsdp.data.stream.shards import Shard, is_intact, read_shard, tokenizer_identity, write_shard
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from speculator.drafters import FAMILIES, FROM_SCRATCH
from speculator.settings.drafter import DrafterSettings
from speculator.training.objective.alignment import Objective, align
from speculator.training.trainer import Trainer

LAYER = 2
RUN = {"corpus_tokens": None, "answer_length": None, "base_dtype": "fp32", "num_steps": 6, "stage2_start_step": 4}


def chats(seed=0, count=40, system=120, passages=(0, 0, 110)):
    """Most have one system prompt, and some of those one passage. Each has one turn or two."""
    random = np.random.default_rng(seed)
    opening, passage = random.integers(2, VOCAB_SIZE, system), random.integers(2, VOCAB_SIZE, max(passages))
    made = []
    for number in range(count):
        shared = np.append(opening, passage[: passages[number % len(passages)]]) if number % 10 else opening[:0]
        sizes = [len(shared), *random.integers(1, 12, 2 * random.integers(1, 3))]
        tokens = np.append(shared, random.integers(2, VOCAB_SIZE, sum(sizes[1:])))
        made.append({"tokens": tokens, "mask": np.repeat([0, 0, 1, 0, 1][: len(sizes)], sizes).astype(bool)})
    return made


def corpus_of(folder, documents, context_length=2**15):
    write_shard(folder / "data/a.arrow", documents, tokenizer_identity(tiny_tokenizer()))
    return Corpus(DataOptions(str(folder / "data")), tiny_tokenizer(), VOCAB_SIZE, folder / "index", context_length)


def texts_of(trace):
    """The slots of each chat that has a target."""
    return [span.slots for span in trace.spans() if trace.mask.flatten()[span.own.start : span.own.stop].any()]


@torch.no_grad()
def assert_states_of_whole_chats(model, trace, tolerance=1e-4):
    for slots in texts_of(trace):
        plain = model(trace.tokens.flatten()[None, slots], output_hidden_states=True).hidden_states
        assert trace.positions.flatten()[slots].tolist() == list(range(len(slots)))
        for layer, states in trace.states.items():
            ours = states.flatten(0, 1)[slots][:-1].float()
            torch.testing.assert_close(ours, plain[layer][0, :-1], atol=tolerance, rtol=tolerance)


def counting_tokens():
    return patch.object(FastPathModel, "_eager_pass", autospec=True, side_effect=FastPathModel._eager_pass)


def tokens_read(passes):
    return sum(call.args[3].numel() for call in passes.call_args_list)


@pytest.mark.parametrize("seed", range(6))
def test_an_epoch_holds_every_target_once_and_after_its_whole_prompt(tmp_path, seed):
    documents, length = chats(seed), [3, 16, 64][seed % 3]
    stream, seen = Stream(corpus_of(tmp_path, documents), length, seed), Counter()
    for row in map(stream.row, range(stream.rows_per_epoch)):
        assert sum(len(drafted(piece.mask)) for piece in row) == length
        seen.update(tuple(piece.tokens[: at + 1]) for piece in row for at in drafted(piece.mask))
    targets = {tuple(chat["tokens"][: at + 1]) for chat in documents for at in drafted(chat["mask"])}
    assert seen.keys() == targets and seen.total() < len(targets) + length


@pytest.mark.parametrize("seed", range(6))
def test_a_row_is_split_into_bounded_ones_that_hold_each_prefix_once(tmp_path, seed):
    row = Stream(corpus_of(tmp_path, chats(seed)), 200, seed).row(0)
    assert {len(piece.cuts) for piece in row} == {0, 1, 2}
    assert packed_length(row) < 120 + 110 + sum(len(piece.tokens) - piece.shared for piece in row) + 1
    parts = list(split_row(row, 30))
    assert Counter(piece for part in parts for piece in part) == Counter(row)
    assert all(packed_length(part) <= 230 + TOKENS_PER_TARGET * 30 for part in parts)


def test_prefixes_are_those_that_spare_enough_and_stop_a_token_short():
    system, rare = np.arange(100), np.arange(200, 300)
    prompts = [np.append(system, [n + 500] * 30) for n in range(20)] + [np.append(rare, [n]) for n in range(3)]
    cuts = Prefixes(prompts).cuts
    assert [cuts(prompts[0]), cuts(prompts[-1]), cuts(system), cuts(system[:80])] == [(99,), (), (99,), ()]
    assert cuts(np.append(system[:90], [7] * 40)) == ()


@pytest.mark.parametrize(
    ("architecture", "changes", "general"),
    [
        ("llama", {}, False),
        ("gemma2", {}, False),
        ("gpt_bigcode", {}, False),
        ("llama", {}, True),
        ("mistral", {"sliding_window": 20}, True),
        ("qwen3_next", SPECS["qwen3_next"][1], True),
    ],
)
def test_states_are_those_of_transformers_pass_over_the_whole_chat(architecture, changes, general, tmp_path):
    model = tiny_model(architecture, **changes)
    base = StaticModel("tiny", tiny_model(architecture, **changes), tiny_tokenizer(), Layout(World()))
    base, stream = choose_path(base, general), Stream(corpus_of(tmp_path, chats()), 40, 0)
    with patch("fms_fsdp.backends.plain.Plain.prefill_tokens", 50):
        for first in 0, 2:  # the second finds the prefixes kept
            trace = read_rows(base, [pack(stream.row(first)), pack(stream.row(first + 1))], [LAYER])
            assert_states_of_whole_chats(model, trace, 1e-3 if architecture == "qwen3_next" else 1e-4)


def test_a_kept_prefix_changes_no_bit(tmp_path):
    base, stream = tiny_base(), Stream(corpus_of(tmp_path, chats()), 40, 0)
    with patch("fms_fsdp.backends.plain.Plain.prefix_cache_bytes", 0):
        read_rows(base, [pack([Piece(np.arange(200), np.arange(200) > 150, (100,))])], ())  # which evicts all else
    with counting_tokens() as passes:
        first, again = (read_rows(base, [pack(stream.row(0))], ()) for _ in range(2))
    own = sum(len(piece.tokens) - piece.shared for piece in stream.row(0))
    assert torch.equal(first.states[FINAL], again.states[FINAL]) and tokens_read(passes) == first.tokens.numel() + own


@pytest.mark.parametrize("count", [1, 6])
def test_generation_runs_each_prefix_once_and_gives_the_states_of_whole_chats(count):
    base, prompts = tiny_base(), [chat["tokens"] for seed in (1, 2) for chat in chats(seed, passages=[0])[1:][:count]]
    requests = [Request([Turn(prompt.tolist(), 4)], [n], (119,)) for n, prompt in enumerate(prompts)]
    with patch.object(base, "end_tokens", frozenset()):
        expected = generate(base, [replace(request, cuts=()) for request in requests], (), top_k=1).tokens
        generate(base, requests, [LAYER], top_k=1)
        with counting_tokens() as passes:
            trace = generate(base, requests, [LAYER], top_k=1)
    assert torch.equal(trace.tokens, expected) and tokens_read(passes) < 50 * len(requests)
    assert_states_of_whole_chats(tiny_model(), trace)


@pytest.mark.parametrize("family", FROM_SCRATCH)
@pytest.mark.parametrize("kept_pairs", [0, 2**25])
def test_a_drafter_sees_each_chat_as_if_it_were_alone(family, kept_pairs, tmp_path, monkeypatch):
    monkeypatch.setattr("speculator.drafters.layers.attention.MOST_KEPT_PAIRS", kept_pairs)
    base, kind, stream = tiny_base(), FAMILIES[family], Stream(corpus_of(tmp_path, chats()), 40, 0)
    window = {"sliding_window": 125} if family == "dflash" else {}
    torch.manual_seed(0)
    drafter = kind(kind.shape_for(base.config, DrafterSettings(**window))).initialize(base.embedding, base.head.weight)

    def outputs(trace):
        batch = align(trace, 3)
        return drafter.unroll(trace, batch.anchors(base.device))[batch.valid]

    trace = read_rows(base, [pack(stream.row(0)), pack(stream.row(1))], drafter.aux_layers)
    together, alone = outputs(trace), torch.cat([outputs(trace.in_one_row(slots)) for slots in texts_of(trace)])
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=1e-4)
    weights = list(drafter.parameters())  # a selector reads some only after the head
    gradients = [torch.autograd.grad(x.square().mean(), weights, materialize_grads=True) for x in (together, alone)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("replay_tokens", [0, 10**6])
def test_a_run_trains_on_whole_chats_in_both_stages(replay_tokens, train, tmp_path, monkeypatch):
    documents, batches, forward = chats(), [], Objective.forward
    corpus_of(tmp_path, documents)
    monkeypatch.setattr(Objective, "forward", lambda self, batch, n: batches.append(batch) or forward(self, batch, n))
    train(tmp_path / "run", **RUN, data_path=tmp_path / "data", drafter="eagle3", replay_tokens=replay_tokens)
    whole = [chat["tokens"].tolist() for chat in documents]
    assert len(batches) >= 6
    for batch in batches:
        assert batch.valid.any() and not batch.across_documents
        assert_states_of_whole_chats(tiny_model(), batch.trace, 2**-7 if replay_tokens else 1e-4)
        for slots in texts_of(batch.trace):
            prompt = batch.trace.tokens.flatten()[slots][: int(batch.trace.mask.flatten()[slots].byte().argmax())]
            assert any(chat[: len(prompt)] == prompt.tolist() for chat in whole)


def test_a_system_prompt_is_run_once_and_stored_once(train, tmp_path):
    model = save_tiny(tmp_path / "model", max_position_embeddings=2048)
    documents = [chat for chat in chats(count=222, system=1500, passages=[0]) if len(chat["tokens"]) > 1500]
    corpus_of(tmp_path, documents)
    run = {**RUN, "model_path": model, "data_path": tmp_path / "data", "replay_tokens": 10**6, "validation_share": 0}
    with counting_tokens() as passes:
        weights, _ = train(tmp_path / "run", **run)
    distinct = 1500 + sum(len(chat["tokens"]) - 1500 for chat in documents if len(drafted(chat["mask"])))
    assert distinct < tokens_read(passes) < 1.3 * distinct

    traces = tmp_path / "run/traces"
    (prefix,), stored = traces.glob("prefix_*"), [doc for path in traces.glob("shard_*") for doc in read_shard(path)]
    trained = [chat for chat in documents if len(drafted(chat["mask"]))]
    assert sorted(doc["tokens"].tolist() for doc in stored) == sorted(chat["tokens"].tolist() for chat in trained)
    assert sum(path.stat().st_size for path in traces.iterdir()) < 2 * distinct * 32 * 2

    prefix.write_bytes(prefix.read_bytes()[:-2000])
    assert not is_intact(traces / "shard_000000.arrow")
    for made in "speculator", "checkpoints/step_6_ckp":
        (tmp_path / "run" / made).rename(tmp_path / Path(made).name)
    torch.testing.assert_close(train(tmp_path / "run", **run)[0], weights, atol=0, rtol=0)


def test_states_that_were_stored_without_their_prompts_are_made_again(train, tmp_path, capsys):
    corpus_of(tmp_path, chats())
    run = {**RUN, "data_path": tmp_path / "data", "replay_tokens": 10**6}
    weights, _ = train(tmp_path / "run", **run)
    for path in (tmp_path / "run/traces").glob("shard_*"):
        pieces = [{k: x[-5:] for k, x in doc.items()} for doc in read_shard(path, sorted(Shard(path).columns))]
        write_shard(path, pieces, tokenizer_identity(tiny_tokenizer()))
    for made in "speculator", "checkpoints/step_6_ckp":
        (tmp_path / "run" / made).rename(tmp_path / Path(made).name)
    capsys.readouterr()
    torch.testing.assert_close(train(tmp_path / "run", **run)[0], weights, atol=0, rtol=0)
    assert capsys.readouterr().err.count("stored without their prompts, so they are computed again") == 1


def test_a_chat_past_the_context_is_cut_there_and_reported(train, tmp_path, capsys):
    tokens, index = np.arange(600) % 200 + 2, np.arange(600)
    corpus = corpus_of(
        tmp_path, [{"tokens": tokens, "mask": index >= start} for start in (500, 550)] + chats(count=5), 512
    )
    stream = Stream(corpus, 1000, 0)
    assert corpus.cut_chats == 2 and max(len(piece.tokens) for piece in stream.row(0)) == 512
    train(tmp_path / "run", **RUN, data_path=tmp_path / "data")
    assert "2 of the chats go past the model's context of 512 tokens" in capsys.readouterr().err


def test_data_with_nothing_to_draft_is_refused(tmp_path):
    with pytest.raises(UserError, match="no answer of two tokens or more"):
        corpus_of(tmp_path, [{"tokens": np.arange(2, 9), "mask": np.arange(7) == 6}])


def test_stage_2_is_left_out_of_a_budget_that_its_prompts_would_break(train, tmp_path, capsys, monkeypatch):
    random = np.random.default_rng(0)
    corpus_of(tmp_path, [{"tokens": random.integers(2, 200, 400), "mask": np.arange(400) > 380} for _ in range(20)])
    monkeypatch.setattr("speculator.training.plan.forecast.Forecast.prefill", lambda _, tokens: tokens / 100)
    run = {**RUN, "num_steps": None, "stage2_start_step": None, "minutes": 0.02, "stage2_batch_size": 16}
    _, lines = train(tmp_path / "run", **run, data_path=tmp_path / "data")
    assert {line["stage"] for line in lines} == {1} and "one step would take 61 seconds" in capsys.readouterr().err


def test_a_step_holds_the_states_of_one_pass_at_a_time(train, tmp_path, monkeypatch):
    random, events, step = np.random.default_rng(0), [], Trainer.step
    corpus_of(tmp_path, [{"tokens": random.integers(2, 200, 500), "mask": np.arange(500) > 496} for _ in range(20)])
    monkeypatch.setattr("fms_fsdp.backends.plain.Plain.held_states_bytes", 0)

    def noting(self, parts, *rest):
        events.append([(part.text.tokens.shape[1], part.text.states) for part in parts])
        return step(self, parts, *rest)

    monkeypatch.setattr(Trainer, "step", noting)
    train(tmp_path / "run", **RUN, data_path=tmp_path / "data", batch_size=1, stage2_batch_size=16)
    assert all(len(parts) > 1 and all(size <= 4096 and not states for size, states in parts) for parts in events)


LONG_CHAT = """
import resource, sys
from speculator.cli import main
main(["train", *sys.argv[1:]])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.slow
@pytest.mark.parametrize("family", ["eagle3", "llama"])
def test_a_chat_of_32000_tokens_has_its_states_in_little_memory(family, tmp_path):
    changes = {"hidden_size": 64, "max_position_embeddings": 32768}
    model, tokens = save_tiny(tmp_path / "model", **changes), np.random.default_rng(0).integers(2, VOCAB_SIZE, 32000)
    corpus_of(tmp_path, [{"tokens": tokens, "mask": np.arange(32000) >= 31000}])
    flags = {"model_path": model, "data_path": tmp_path / "data", "ckpt_save_path": tmp_path / "run", "drafter": family}
    flags |= {"recipe": "tuned", "num_steps": 2, "stage2_start_step": 1, "stage2_batch_size": 1, "evaluate": False}
    flags |= {"replay_tokens": 32000, "base_dtype": "fp32", "device": "cpu", "smoke_test": "none"}
    words = [f"--{name}={value}" for name, value in flags.items()]
    kilobytes = json.loads(subprocess.check_output([sys.executable, "-c", LONG_CHAT, *words]).splitlines()[-1])
    print(f"Peak memory: {kilobytes / 1e6:.2f} GB")
    assert kilobytes < 3e6
    (shard,) = (Shard(path) for path in (tmp_path / "run/traces").iterdir() if len(Shard(path)))
    (column,) = (name for name in shard.columns if name.startswith("state_final"))
    with torch.no_grad():
        expected = tiny_model(**changes).model(torch.from_numpy(tokens)[None])[0][0]
    stored = torch.tensor(shard.read(0, [column])[column]).view(torch.bfloat16).float()
    torch.testing.assert_close(stored, expected, atol=2**-7, rtol=2**-7)
