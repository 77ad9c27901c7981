"""The presets' peak memory beside the estimate of `speculator plan`: on a real GPU, or else on meta tensors.

The weights are random. One rank of the job is played alone, with collectives that send nothing. `pytest -rP` shows the
figures.
"""

import gc
from unittest.mock import patch

import meta_memory
import numpy as np
import pytest
import torch
from gpus import REAL, on_gpu
from torch.distributed import init_process_group
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.setting import LLAMA_8B
from fms_fsdp.backends.cuda import Cuda
from fms_fsdp.backends.devices import pick_device
from fms_fsdp.backends.timing import Stopwatch
from fms_fsdp.base.generation import Request, Turn
from fms_fsdp.base.models.interface import Layout
from fms_fsdp.base.models.static import StaticModel
from fms_fsdp.base.parallel.tensor_parallel import block_plan, split_block
from fms_fsdp.base.trace import FINAL, Trace
from fms_fsdp.data.prepare.conversion import BATCH_SIZE
from fms_fsdp.data.prepare.sampling import ASSUMED_PROMPT
from fms_fsdp.data.stream.packing import Piece
from fms_fsdp.mesh import World
from fms_fsdp.options import parse
from speculator.commands.plan import estimate_for
from speculator.settings.commands import PlanConfig
from speculator.settings.train import PRESETS
from speculator.training.corpus.answerer import answerer
from speculator.training.corpus.prompts import LONGEST_QUESTION, TOP_K
from speculator.training.plan.drafter_flags import new_shape
from speculator.training.plan.estimate import ANSWERS, CHECKPOINT, CORPUS, STAGES, START
from speculator.training.start import Start
from speculator.training.traces.runner import LocalRunner
from speculator.training.traces.sources import Generating, Passes, Reading, step_parts
from speculator.training.trainer import Trainer

LLAMA_70B = LLAMA_8B | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
SHAPES = {"llama3.1-8b": LLAMA_8B, "llama3.1-70b": LLAMA_70B | {"num_attention_heads": 64}}
DATA = {"chat data": {"data_path": "DATA"}, "regenerate": {"data_path": "DATA", "regenerate": True}, "no data": {}}
OWN_STAGE2 = "in stage 2 with no data"
PHASES = {"chat data": [STAGES[2]], "regenerate": [STAGES[2], ANSWERS], "no data": [OWN_STAGE2, CORPUS]}


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "ranks"), [("llama3.1-8b", 8), ("llama3.1-70b", 64)])
def test_a_preset_peaks_below_70_gb_and_near_its_plan(preset, ranks, tmp_path):
    LlamaConfig(**SHAPES[preset], dtype="bfloat16").save_pretrained(tmp_path)
    peaks, planned = on_gpu(measure_phases, preset, ranks, str(tmp_path))
    for data, phases in PHASES.items():
        peaks[data] = max(peaks[phase] for phase in (START, STAGES[1], CHECKPOINT, *phases))
    print(f"{f'{preset} on {ranks} GPUs, in GB':40}{'peak':>8}{'plan':>8}")
    for name, peak in peaks.items():
        print(f"  {name:38}{peak / 1e9:8.1f}{planned.get(name, float('nan')) / 1e9:8.1f}")
    for data in DATA:
        assert peaks[data] <= 70e9 and planned[data] == pytest.approx(peaks[data], rel=0.15), data


@pytest.mark.parametrize("family", ["eagle3", "dspark"])
@pytest.mark.parametrize("preset", SHAPES)
def test_starting_a_drafter_takes_about_what_is_planned(preset, family, tmp_path):
    LlamaConfig(**SHAPES[preset], dtype="bfloat16").save_pretrained(tmp_path)
    peak, planned = on_gpu(measure_start, str(tmp_path), family)
    print(f"{preset}: {peak / 1e9:.1f} GB, and {planned / 1e9:.1f} planned")
    assert 0.9 * peak < planned < 1.5 * peak


def measure_start(folder, family):
    estimate = estimate_for(parse(PlanConfig, {"model_path": folder, "drafter": family, "device": "cuda"}))
    if not REAL:
        meta_memory.install()
    shape = estimate.drafter.shape
    tokens = torch.randint(1000, (1, estimate.drafter.sample_size(shape.width)))
    with pick_device("cuda"):
        table = torch.ones(shape.vocab_size, shape.width, dtype=torch.bfloat16)
        before = torch.cuda.memory_allocated()
        states = {k: torch.ones(*tokens.shape, shape.width, dtype=table.dtype) for k in (FINAL, *shape.taps)}
        drafter = type(estimate.drafter)(shape)
    drafter.initialize(table, table[: shape.draft_vocab_size]).prime(Trace(tokens, tokens * 0, tokens >= 0, states))
    return torch.cuda.max_memory_allocated() - before, estimate.phases()[START]


class OneRank(World):
    """The first of ranks that are all alike."""

    def gather(self, value):
        return [value] * self.size

    def from_leader(self, value):
        return value

    def sum(self, values):
        return values.detach().cpu() * self.size


class Chats:
    """Random chats, with three tokens of prompt for each target.

    One prompt in eight is as long as a prompt can be, and no two start alike.
    """

    def __init__(self, length, longest):
        self.length, self.longest = length, longest

    def row(self, number):
        chats = np.random.default_rng(number).integers(1, 1000, (self.length // 256, 1024))
        return [Piece(tokens, np.arange(1024) >= 767) for tokens in chats]

    def prompt(self, number, length):
        tokens = self.row(number)[0].tokens[: self.longest // (1 + number % 8)]
        return Piece(tokens, tokens < 0)

    def longest_prompt(self, length):
        return self.longest


def measure_phases(preset, ranks, folder):
    flags = {"config": preset, "model_path": folder, "world_size": ranks}
    plans = {data: estimate_for(parse(PlanConfig, flags | own, PRESETS)) for data, own in DATA.items()}
    planned = plans["no data"].totals() | plans["regenerate"].totals() | {d: plan.peak() for d, plan in plans.items()}
    planned[OWN_STAGE2] = plans["no data"].totals()[STAGES[2]]
    if not REAL:
        meta_memory.install()
    config, device, peaks = plans["chat data"].config, pick_device("cuda"), {}
    world = OneRank(device, 0, ranks, 8)
    init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    base = random_base(plans["chat data"].model, world, config.tp_size)
    runner = LocalRunner(lambda: base)
    if not REAL:
        spare_the_arithmetic(base)

    def measure(name, action):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        result, (free, total) = action(), torch.cuda.mem_get_info()
        context = total - free - torch.cuda.memory_reserved() if REAL else Cuda.runtime_bytes
        peaks[name] = torch.cuda.max_memory_allocated() + context
        return result

    length = config.seq_length + config.n_speculator_heads + 1
    chats, own = Chats(length, ASSUMED_PROMPT), Chats(length, plans["no data"].longest_prompt)
    start = Start(config.drafter, new_shape(base.config, config))
    answer = answerer(runner, base.context_length, config.answer_length, 0)
    requests = [
        Request([Turn([1] * 40, LONGEST_QUESTION), Turn([2] * 8, config.answer_length)], [row])
        for row in range(config.generation_batch_size)
    ]
    # A batch takes all its memory at its first token, so these may end after a few.
    with patch.multiple(base, logits=lambda hidden: ending_at_once(base.head(hidden)), end_tokens=frozenset([0])):
        measure(ANSWERS, lambda: answer([chats.prompt(row, 0).tokens.tolist() for row in range(BATCH_SIZE)], 0))
        measure(CORPUS, lambda: runner.generate_each(requests, lambda *_: None, start.aux_layers, TOP_K))

    passes = Passes(world, length, tuple({FINAL, *start.aux_layers}), as_served=True)
    reading = Reading(chats, runner, passes, 0)
    drafter = measure(START, lambda: start.build(base, None, reading, config, world))
    trainer = Trainer(drafter, base.head, config, world)

    def step(source):
        trainer.step(step_parts(source, 0, config, world, Stopwatch(device)), 0.0)

    step(reading)  # which makes the optimizer's state
    measure(STAGES[1], lambda: step(reading))
    measure(STAGES[2], lambda: step(Generating(chats, runner, passes, config, base)))
    measure(OWN_STAGE2, lambda: step(Generating(own, runner, passes, config, base)))
    measure(CHECKPOINT, lambda: len(trainer.replica.state()))
    return peaks, planned


def spare_the_arithmetic(base):
    """With no numbers there is nothing to check, and a pass of a shape that has been seen shows nothing new."""
    run, seen = base._eager_pass, set()

    def once(cache, layers, tokens, *rest):
        key = layers, tokens.shape, cache and cache.span
        if key in seen and (cache is None or cache.layers):  # a cache's first pass allocates it
            return {k: base.embedding.new_empty(*tokens.shape, base.config.hidden_size) for k in {FINAL, *layers}}
        seen.add(key)
        return run(cache, layers, tokens, *rest)

    base._eager_pass, base.graphs, base._has_flash, base.reads_pages = once, None, True, True
    patch("speculator.drafters.layers.attention._flash_agrees").start()


def ending_at_once(logits):
    logits[:, 0] = logits.amax(-1) + 1
    return logits


def random_base(config, world, tp_size):
    """Made a block at a time, since the whole may not fit. No answer ends before its limit."""
    with world.device:
        small = type(config)(**config.to_dict() | {"num_hidden_layers": 0, "eos_token_id": config.vocab_size - 1})
        model = AutoModelForCausalLM.from_config(small, dtype=torch.bfloat16)
    with torch.device("meta"):
        blocks = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).model.layers
    group = world.mesh(dp=world.size // tp_size, tp=tp_size).get_group("tp")
    for block in blocks:
        for weight in block.to_empty(device=world.device).requires_grad_(False).parameters():
            weight.normal_(std=0.02) if weight.ndim == 2 else weight.fill_(1)
        block.self_attn.config = model.config
        if tp_size > 1:
            split_block(block, group, block_plan(config))
    model.model.layers, model.config.num_hidden_layers = blocks, len(blocks)
    return StaticModel("random", model, None, Layout(world, tp_size > 1, tp_size))
