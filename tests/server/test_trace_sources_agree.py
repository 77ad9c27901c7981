"""Every source gives the hidden states of transformers' plain pass over the same document."""

import numpy as np
import pytest
from serving import assert_plain_states, extracting, runner_of
from stand_in import StandIn
from tiny import VOCAB_SIZE, save_tiny, tiny_base, tiny_tokenizer

from fms_fsdp.backends.timing import Stopwatch
from fms_fsdp.base.stored_traces import state_columns, write_traces
from fms_fsdp.base.trace import FINAL
from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.stream.corpus import Corpus
from fms_fsdp.data.stream.packing import Piece, pack
from fms_fsdp.data.stream.rows import Stream
from fms_fsdp.data.stream.shards import tokenizer_identity, write_shard
from fms_fsdp.mesh import World
from speculator.settings.train import TrainConfig
from speculator.training.plan.run_plan import with_defaults
from speculator.training.traces.sources import Generating, Passes, Reading

SIZES = {"batch_size": 1, "stage2_batch_size": 3, "stage2_prompt_length": 7, "stage2_seq_length": 6}


def opened(folder):
    return Corpus(DataOptions(str(folder)), tiny_tokenizer(), VOCAB_SIZE, folder.with_suffix(".index"))


# Their final norms differ, and two scale their embeddings.
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "granite", "gpt_bigcode"])
def test_reading_generating_and_replaying_through_each_runner(architecture, tmp_path, monkeypatch):
    model, random = save_tiny(tmp_path / "model", architecture), np.random.default_rng(0)
    identity, system = tokenizer_identity(tiny_tokenizer()), random.integers(0, VOCAB_SIZE, 90)
    texts = [{"tokens": random.integers(0, VOCAB_SIZE, length)} for length in random.integers(1, 20, 15)]
    chats = [np.append(system, random.integers(0, VOCAB_SIZE, length)) for length in random.integers(8, 20, 15)]
    chats = [{"tokens": tokens, "mask": np.arange(len(tokens)) >= 95} for tokens in chats]
    write_shard(tmp_path / "text/shard.arrow", chats + texts, identity)
    stream, stopwatch = Stream(opened(tmp_path / "text"), 40, 0), Stopwatch(World().device)
    config = with_defaults(TrainConfig(model_path=model, **SIZES), World())
    monkeypatch.setattr("speculator.commands.vllm.check_extraction", lambda _: None)  # vLLM cannot for Gemma 2
    with StandIn("serve", model) as writer, extracting(model, tmp_path / "states", drafter="eagle3") as extractor:
        layers, traces = (*extractor.layers[:-1], FINAL), []
        passes = Passes(World(), 40, layers)
        for url in None, writer.url, extractor.url:
            with runner_of(model, url) as runner:
                for source in (
                    Generating(stream, runner, passes, config, tiny_base()),
                    Reading(stream, runner, passes, 0),
                ):
                    for numbers, following in (range(2), range(2, 4)), (range(2, 4), ()):
                        traces += [part.traced() for part in source(numbers, stopwatch, following)]
    for trace in traces:
        assert_plain_states(model, trace, layers)
    assert sum(span.is_prefix for trace in traces for span in trace.spans()) >= 6

    columns = state_columns(layers, "model")
    for number, trace in enumerate(traces):
        write_traces(tmp_path / f"traces/{number}.arrow", [trace], columns, identity)
    replayed = Reading(Stream(opened(tmp_path / "traces"), 160, 0, columns), None, passes, 0)
    trace = replayed(range(1), stopwatch)[0].traced()
    assert any(span.is_prefix for span in trace.spans()) and len(list((tmp_path / "traces").glob("prefix_*"))) == 1
    whole = [span for span in trace.spans() if span.prefixes]
    assert_plain_states(model, trace.in_one_row(whole[-1].slots), layers, tolerance=2**-8)  # stored as bfloat16


def test_a_document_may_fill_the_servers_context(tiny_folder, tmp_path):
    row = pack([Piece(np.arange(50, 110), np.ones(60, bool))])
    with (
        extracting(tiny_folder, tmp_path, "--max-model-len", 60) as server,
        runner_of(tiny_folder, server.url) as runner,
    ):
        trace = runner.read([row], ())
    assert trace.states[FINAL].shape[1] == 60
    assert_plain_states(tiny_folder, trace, ())
