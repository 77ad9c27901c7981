"""A server with a drafter, measured in turn with one that has none."""

import copy
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any

import numpy as np

from fms_fsdp.data.prompts import Prompt
from fms_fsdp.errors import UserError
from fms_fsdp.terminal import Progress
from speculator.evaluation.bench_report import FORMAT_VERSION
from speculator.evaluation.intervals import ratio_interval
from speculator.server.counters import ACCEPTED, DRAFTS, acceptance_figures
from speculator.server.load import LoadedServer, Round
from speculator.settings.commands import BenchConfig

log = logging.getLogger(__name__)
CONCURRENCIES = 1, 4, 16
# Each client sends this many prompts in a round, so that most of the round runs at the full concurrency.
PROMPTS_PER_CLIENT = 4
WARM_UP = Prompt.from_text("Count from one to twenty in words.")
MOST_FAILED_IN_A_ROW = 3
# Two servers of one model part only where rounding breaks a tie. Two models soon part on such open questions.
TOPICS = "a lighthouse", "chess", "a desert town", "yeast", "an old clock", "glaciers", "a night train", "bees"
TOPIC_TOKENS, LEAST_SHARED = 32, 0.4


def concurrencies(config: BenchConfig, prompts: int) -> list[int]:
    if too_high := [count for count in config.concurrency if count > prompts]:
        raise UserError(f"--concurrency={too_high[0]} needs as many prompts, and there are {prompts}. Give more.")
    return sorted(set(config.concurrency)) or [count for count in CONCURRENCIES if count <= prompts]


def race(servers: Sequence[LoadedServer], prompts: list[Prompt], config: BenchConfig) -> dict[str, Any]:
    """The second server, if there is one, is the baseline."""
    counts = concurrencies(config, len(prompts))
    if servers[1:]:
        _check_same_model(*servers)
    _warm_up(servers)
    levels, failures = [], list[str]()
    with Progress("Measuring", len(counts) * len(prompts), "prompts") as progress:
        for done, concurrency in enumerate(counts):
            rounds, failed = [], 0
            pieces = np.array_split(range(len(prompts)), max(len(prompts) // (PROMPTS_PER_CLIENT * concurrency), 1))
            for number, piece in enumerate(pieces):
                batch = [(index, prompts[index]) for index in piece.tolist()]
                order = servers[::-1] if number % 2 else servers  # so that a drift in speed favours neither
                made = {server: server.run(batch, concurrency) for server in order}
                faults = [f"{x.connection.url}, {fault}" for x in servers for fault in made[x].failures]
                failures += faults
                # One server's failure leaves the round out for both, so that they are compared on the same prompts.
                rounds += [] if faults else [[made[server] for server in servers]]
                failed = failed + 1 if faults else 0
                if failed == MOST_FAILED_IN_A_ROW or (failed and not rounds and number + 1 == len(pieces)):
                    raise UserError(
                        f"Too many requests failed at a concurrency of {concurrency}, so no figure is given. The last: "
                        f"{faults[-1].rstrip('.')}. See the server's log, and run this again."
                    )
                progress.show(done * len(prompts) + batch[-1][0] + 1)
            levels.append(_level(concurrency, rounds, len(prompts), config))
    no_gain = (level["concurrency"] for level in levels if level["speedup"] is not None and level["speedup"] <= 1)
    return {
        "format_version": FORMAT_VERSION,
        "server": servers[0].connection.url,
        "baseline_server": servers[1].connection.url if servers[1:] else None,
        "engine": servers[0].engine,
        "model": servers[0].model,
        "prompts": len(prompts),
        **{name: getattr(config, name) for name in ("max_new_tokens", "temperature", "top_p", "top_k")},
        "generation_config": config.generation_config,
        "concurrencies": levels,
        "speedup_ends_at": next(no_gain, None),
        "failures": failures,
    }


def _check_same_model(server: LoadedServer, baseline: LoadedServer) -> None:
    if server.names.isdisjoint(baseline.names):
        raise UserError(
            f"--server has {server.model} and --baseline_server has {baseline.model}. Serve one model on both, under "
            "one name: --served-model-name for vLLM and SGLang, or --alias for llama.cpp."
        )
    pairs = list(zip(_greedy_texts(server), _greedy_texts(baseline)))
    shared = sum(len(commonprefix(pair)) for pair in pairs)  # noqa: RUF071
    length = sum(max(map(len, pair)) for pair in pairs)
    if shared < LEAST_SHARED * length:
        raise UserError(
            f"The two servers write different greedy text ({shared / length:.0%} is shared), so they do not serve the "
            "same model. Give both the same weights, quantization and chat template."
        )


def _greedy_texts(server: LoadedServer) -> list[str]:
    greedy = copy.copy(server)
    greedy.config = replace(server.config, temperature=0, generation_config=False, max_new_tokens=TOPIC_TOKENS)
    made = _answered(greedy, [Prompt.from_text(f"Write something surprising about {topic}.") for topic in TOPICS])
    return [reply.text for reply in made.replies]


def _answered(server: LoadedServer, prompts: list[Prompt]) -> Round:
    made, url = server.run(list(enumerate(prompts)), 1), server.connection.url
    if made.failures:
        raise UserError(f"The server at {url} cannot answer: {made.failures[0].partition(': ')[2]}. See its log.")
    return made


def _warm_up(servers: Sequence[LoadedServer]) -> None:
    for server in servers:
        made, url = _answered(server, [WARM_UP]), server.connection.url
        if server is not servers[0] and made.counts[DRAFTS]:
            raise UserError(f"The server at {url} drafts, so it is no baseline. Start it with no drafter.")
        if server is servers[0] and not made.counts[DRAFTS]:
            log.warning("The server at %s counted no drafts on a first prompt. It may have no drafter.", url)


def _level(concurrency: int, rounds: list[list[Round]], prompts: int, config: BenchConfig) -> dict[str, Any]:
    ours, *baseline = zip(*rounds)
    passes = [made.counts[DRAFTS] for made in ours]
    level = {
        "concurrency": concurrency,
        "prompts_left_out": prompts - sum(len(made.replies) for made in ours),
        **_speeds(ours),
        **acceptance_figures(sum((made.counts for made in ours), Counter())),
        **dict.fromkeys(["baseline", "speedup", "differing_answers"]),
        "intervals": {
            "tokens_per_second": ratio_interval([made.tokens for made in ours], [made.seconds for made in ours]),
            "acceptance_length": ratio_interval([x + made.counts[ACCEPTED] for x, made in zip(passes, ours)], passes),
        },
    }
    for plain in baseline:
        # Answers can differ in length, so the baseline's time is scaled to as many tokens.
        times = (
            [other.seconds * made.tokens / other.tokens for made, other in zip(ours, plain)],
            [x.seconds for x in ours],
        )
        level |= {"baseline": _speeds(plain), "speedup": sum(times[0]) / sum(times[1])}
        level["intervals"]["speedup"] = ratio_interval(*times)
        if config.temperature == 0 or not (config.temperature or config.generation_config):
            pairs = (pair for made, other in zip(ours, plain) for pair in zip(made.replies, other.replies))
            level["differing_answers"] = sum(one.text != other.text for one, other in pairs)
    return level


def _speeds(rounds: Sequence[Round]) -> dict[str, float]:
    latencies = [reply.seconds for made in rounds for reply in made.replies]
    tokens = sum(made.tokens for made in rounds)
    return {
        "tokens_per_second": tokens / sum(made.seconds for made in rounds),
        "latency_median": float(np.median(latencies)),
        "latency_p90": float(np.quantile(latencies, 0.9)),
        "seconds_per_token": sum(latencies) / tokens,
    }
