"""The base model's pass over long chats, and what the general path costs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.setting import Setting
from fms_fsdp.backends.timing import now, seconds_for
from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.loading.load import load_base
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.base.stored_traces import read_rows
from fms_fsdp.base.trace import FINAL
from fms_fsdp.data.stream.packing import Piece, pack
from fms_fsdp.mesh import World

CHATS, OWN_TOKENS, ANSWER_TOKENS = 4, 300, 100


@torch.no_grad()
def prefill(setting: Setting, lengths: Sequence[int] = (600, 2000, 8000)) -> dict[str, Any]:
    """Chats of each length that share all but their last tokens, against transformers' pass over the last one whole."""
    base, stock, figures = setting.base, setting.stock, {}
    text = np.concatenate(setting.prompt_tokens)
    for length in lengths:
        shared, mask = np.resize(text, length - OWN_TOKENS), np.arange(length) >= length - ANSWER_TOKENS
        chats = [np.append(shared, np.resize(np.roll(text, 100 * n), OWN_TOKENS)) for n in range(1, CHATS + 1)]
        start = now(base.device)
        trace = read_rows(base, [pack([Piece(chat, mask, (len(shared) - 1,)) for chat in chats])], ())
        middle = now(base.device)
        expected = stock.base_model(torch.from_numpy(chats[-1])[None].to(base.device))[0][0, -ANSWER_TOKENS:]
        end, found = now(base.device), trace.states[FINAL][0, -ANSWER_TOKENS:]
        figures[f"{length} tokens"] = {
            "relative_error": f"{(found - expected).norm() / expected.norm():.1e}",
            "top_token_agreement": float(
                (base.head(found).argmax(-1) == base.head(expected).argmax(-1)).float().mean()
            ),
            "speed_ratio": CHATS * (end - middle) / (middle - start),
        }
    return figures


def general_path(setting: Setting, rows: int = 16, new_tokens: int = 32) -> dict[str, Any]:
    """Its time over the fast path's, on a model that can take both."""
    world, prompts = World(setting.device), setting.prompt_tokens[:rows]
    requests = [Request([Turn(prompt, new_tokens)], [row]) for row, prompt in enumerate(prompts)]
    row = pack([Piece(np.array(prompt), np.ones(len(prompt), bool)) for prompt in prompts])
    fast, general = (
        load_base(BaseOptions(model_path=setting.model_path, general_path=forced), world) for forced in (False, True)
    )
    jobs = {
        "prefill": lambda base: read_rows(base, [row], ()),
        "generation": lambda base: generate(base, requests, [FINAL]),
    }
    return {
        name: seconds_for(partial(job, general), world, 1) / seconds_for(partial(job, fast), world, 1)
        for name, job in jobs.items()
    }
