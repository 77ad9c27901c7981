"""What the tests of --server share."""

import io
import shlex
from contextlib import contextmanager, redirect_stdout

import torch
from stand_in import StandIn, load
from tiny import tiny_model, tiny_tokenizer

from fms_fsdp.base.trace import FINAL
from fms_fsdp.data.stream.shards import read_shard
from fms_fsdp.mesh import join_world
from fms_fsdp.options import parse
from speculator.cli import main
from speculator.commands.opening import choose_runner, describe_base, open_base, open_server
from speculator.settings.train import TrainConfig

# On top of SMALL_RUN, since the stand-in writes one token at a time.
BRIEF = {"num_steps": 5, "stage2_start_step": 2, "corpus_tokens": 300, "answer_length": 12, "stage2_seq_length": 5}
BRIEF |= {"base_dtype": "fp32", "server_timeout": 30}


def save_ascii_model(folder, **changes):
    """A tiny Llama that writes valid UTF-8, as a trained model does."""
    model, tokenizer = tiny_model(**changes), tiny_tokenizer()
    texts = tokenizer.batch_decode([[token] for token in range(model.config.vocab_size)])
    unwanted = torch.tensor([not (text and text.isascii()) for text in texts])
    with torch.no_grad():  # one dimension of the residual stream stays large, and the head uses it as a bias
        model.model.embed_tokens.weight[:, 0] = 1
        for block in model.model.layers:
            block.self_attn.o_proj.weight[0] = block.mlp.down_proj.weight[0] = 0
        model.lm_head.weight[:, 0] = -1000.0 * unwanted
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def extracting(model, folder, *vllm_flags, **train_flags):
    """A stand-in, started with the very command that `speculator vllm` prints."""
    with redirect_stdout(io.StringIO()) as printed:
        main(["vllm", *flags(model_path=model, hidden_states_path=folder, **train_flags)])
    program, *words = shlex.split(printed.getvalue())
    assert program == "vllm"
    return StandIn(*words, *vllm_flags)


def flags(**settings):
    return [f"--{name}={value}" for name, value in settings.items() if value is not None]


@contextmanager
def runner_of(model, server=None, **settings):
    given = {"model_path": model, "server": server, "device": "cpu", "base_dtype": "fp32", **settings}
    config = parse(TrainConfig, {name: value for name, value in given.items() if value is not None})
    with open_server(config) as opened, join_world(config.device) as world:
        yield choose_runner(config, opened, lambda: open_base(config, world), world, describe_base(config, world))


@torch.no_grad()
def assert_plain_states(model, trace, layers, tolerance=1e-4):
    """Each chat of the trace has the states of transformers' own pass over that whole chat alone.

    Nothing is predicted from the last state, and generating never computes it.
    """
    chats = [span.slots for span in trace.spans() if trace.mask.flatten()[span.own.start : span.own.stop].any()]
    for slots in chats:
        plain = load(model)[0](trace.tokens.flatten()[None, slots], output_hidden_states=True).hidden_states
        for layer in FINAL, *layers:
            ours = trace.states[layer].flatten(0, 1).cpu()[slots].float()
            torch.testing.assert_close(ours[:-1], plain[layer][0, :-1], atol=tolerance, rtol=tolerance)
    assert len(chats) >= len(trace.tokens) > 0


def stored_tokens(folder):
    return [document["tokens"].tolist() for path in sorted(folder.rglob("*.arrow")) for document in read_shard(path)]
