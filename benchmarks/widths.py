"""An EAGLE-3's step at the widths of real models, against the machine's matmul speed. The states are random."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig

from benchmarks.setting import LLAMA_8B, Setting
from fms_fsdp.backends.devices import fast_dtype
from fms_fsdp.backends.timing import now, peak_flops, seconds_for
from fms_fsdp.base.models.description import Head
from fms_fsdp.base.trace import FINAL, Trace
from fms_fsdp.mesh import World
from speculator.drafters.eagle3 import Eagle3
from speculator.settings.train import TrainConfig
from speculator.training.plan.drafter_flags import new_shape
from speculator.training.traces.sources import Part
from speculator.training.trainer import Trainer

# Of a chat: its tokens, and those of its prompt.
CHAT, PROMPT = 256, 64


def widths(setting: Setting, widths: Sequence[int] = (2048, 4096)) -> dict[str, Any]:
    return {f"width {width}": _figures(setting.config(drafter="eagle3"), width, setting.device) for width in widths}


def random_step(config: TrainConfig, width: int, device: torch.device) -> tuple[Trainer, list[Part]]:
    model = LlamaConfig(**LLAMA_8B | {"hidden_size": width, "vocab_size": config.draft_vocab_size})
    with device:
        drafter, table = (
            Eagle3(new_shape(model, config)),
            torch.randn(model.vocab_size, width, dtype=fast_dtype(device)),
        )
    slots = torch.arange(config.seq_length * CHAT // (CHAT - PROMPT)).expand(config.batch_size, -1)
    shape, layers = (*slots.shape, width), {FINAL, *drafter.aux_layers}
    states = {layer: torch.randn(shape, device=device, dtype=torch.bfloat16) for layer in layers}
    trace = Trace(torch.randint(2048, slots.shape), slots // CHAT, slots % CHAT >= PROMPT, states)
    counts = np.arange(model.vocab_size, 0, -1) if config.sampled_softmax else None
    trainer = Trainer(drafter.initialize(table, table), Head(table / width**0.5), config, World(device), counts)
    return trainer, [Part(trace, [(row,) for row in range(len(slots))], lambda: trace)]


def _figures(config: TrainConfig, width: int, device: torch.device) -> dict[str, float]:
    trainer, parts = random_step(config, width, device)
    update, updates = trainer.replica.step, []

    def timed_update(rate: float) -> torch.Tensor:
        start, norm = now(device), update(rate)
        updates.append(now(device) - start)
        return norm

    with FlopCounterMode(display=False) as whole:
        trainer.replica.step = lambda _: torch.zeros((), device=device)  # type: ignore[method-assign, assignment]
        trainer.step(parts, 1e-4)
    trainer.replica.step = timed_update  # type: ignore[method-assign, assignment]
    seconds = seconds_for(lambda: trainer.step(parts, 1e-4), trainer.world, 1)
    return {
        "seconds": seconds,
        "optimizer_share": updates[-1] / seconds,
        # The optimizer's own matmuls are not counted as work.
        "share_of_matmul_speed": whole.get_total_flops() / seconds / peak_flops(device, trainer.replica.dtype),
    }
