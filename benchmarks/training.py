"""Chain acceptance against wall time, corpus included: our defaults, and the plain recipe."""

import itertools
import json
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import speculator
from benchmarks.plain import DEPTH, PlainRecipe, packed_rows, two_turns, write_corpus
from benchmarks.scoring import answers, predicted_chain
from benchmarks.setting import Setting
from fms_fsdp.optim.schedule import rate_factor
from speculator.drafters.interface import Drafter
from speculator.drafters.stored import read_speculator
from speculator.training.corpus.prompts import TOP_K, CorpusPrompts
from speculator.training.plan.drafter_flags import new_shape

# The plain recipe generates and trains at like speeds, so this share gives it a little more than one epoch.
CORPUS_SHARE, STAGE2_SHARE = 0.45, 0.1
GENERATION_BATCH, POINTS = 128, 2
# Its schedule runs by the clock, in this many ticks.
TICKS = 1000
Point = dict[str, float]


def training(
    setting: Setting, plain_minutes: float = 40, plain_rate: float = 5e-3, our_minutes: Sequence[float] = (2, 4, 8)
) -> dict[str, Any]:
    """Our budgets are separate runs, tried in turn until one passes the plain recipe."""
    traces = answers(setting.decoding_base, setting.prompt_tokens, ())

    def chain(drafter: Drafter) -> float:
        return predicted_chain(drafter.to(setting.device), setting.decoding_base, traces)

    name = f"plain_{plain_minutes:g}_minutes_at_{plain_rate:g}.json"
    plain = _kept(setting.folder / name, lambda: list(_plain(setting, plain_minutes, plain_rate, chain)))
    target, ours = max(point["chain"] for point in plain), []
    for minutes in our_minutes:
        folder = setting.folder / f"ours_{minutes:g}_minutes"
        shutil.rmtree(folder, ignore_errors=True)
        start = time.perf_counter()
        flags = {"device": setting.device.type, "evaluate": False, "smoke_test": "none"}
        speculator.train(setting.model_path, minutes=minutes, ckpt_save_path=folder, **flags)
        spent = (time.perf_counter() - start) / 60
        ours.append({"minutes": spent, "chain": chain(read_speculator(folder / "speculator").drafter)})
        if ours[-1]["chain"] >= target:
            return {"plain": plain, "ours": ours, "time_ratio": spent / plain[-1]["minutes"]}
    return {"plain": plain, "ours": ours, "time_ratio": None}


def _plain(setting: Setting, minutes: float, rate: float, chain: Callable[[Drafter], float]) -> Iterator[Point]:
    """At our width and our batch shapes, which give it far more steps than its own would."""
    config, device = setting.config(), setting.device
    corpus = _kept(setting.folder / f"plain_{minutes:g}_minutes_corpus.json", lambda: _corpus(setting, minutes))
    torch.manual_seed(0)
    recipe = PlainRecipe(setting.stock, new_shape(setting.base.config, config).width)
    rows = packed_rows(corpus["documents"], config.seq_length + DEPTH + 1)
    prompts = packed_rows(corpus["documents"], config.stage2_prompt_length)
    seconds, spent, steps = minutes * 60 - corpus["seconds"], 0.0, 0
    boundary = round(TICKS * (1 - STAGE2_SHARE))
    for point in range(1, POINTS + 1):
        while spent < seconds * point / POINTS:
            start, tick = time.perf_counter(), int(TICKS * spent / seconds)
            factor = rate_factor(tick, boundary, TICKS)
            if tick <= boundary:
                recipe.stage1(torch.stack([next(rows) for _ in range(config.batch_size)]).to(device), rate * factor)
            else:
                batch = torch.stack([next(prompts) for _ in range(config.stage2_batch_size)]).to(device)
                recipe.stage2(batch, config.stage2_seq_length, rate * factor)
            spent, steps = spent + time.perf_counter() - start, steps + 1
        tokens = sum(map(len, corpus["documents"]))
        yield {
            "minutes": (corpus["seconds"] + spent) / 60,
            "chain": chain(recipe.drafter),
            "steps": steps,
            "corpus": tokens,
        }


def _corpus(setting: Setting, minutes: float) -> dict[str, Any]:
    torch.manual_seed(0)
    prompts, start = CorpusPrompts(setting.base, setting.config().answer_length, 0), time.perf_counter()
    requests = (two_turns(prompts.request(row), prompts.answer_length) for row in itertools.count())
    documents = write_corpus(setting.stock, requests, GENERATION_BATCH, TOP_K, minutes * 60 * CORPUS_SHARE)
    return {"seconds": time.perf_counter() - start, "documents": documents}


def _kept(path: Path, make: Callable[[], Any]) -> Any:
    """The baseline is slow and does not change with our code, so it is made once for each folder."""
    if not path.exists():
        path.write_text(json.dumps(make()))
    return json.loads(path.read_text())
