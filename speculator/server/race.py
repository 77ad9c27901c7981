"""A server with a drafter, measured in turn with one that has none."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix
from pathlib import PurePath
from typing import Any

import numpy as np

from fms_fsdp.data.prompts import Prompt
from fms_fsdp.data.stream.shards import digest
from fms_fsdp.errors import UserError
from fms_fsdp.terminal import Progress
from speculator.evaluation.figures import ratio_interval
from speculator.evaluation.stored_figures import Bench, Level, Speeds
from speculator.server.load import ACCEPTED, DRAFTED, DRAFTS, Counts, LoadedServer, Round
from speculator.settings.commands import BenchConfig, SamplingSettings

log = logging.getLogger(__name__)
CONCURRENCIES = 1, 4, 16
# Each client sends this many prompts in a round, so that most of the round runs at the full concurrency.
PROMPTS_PER_CLIENT = 4
WARM_UP = Prompt.from_text("Count from one to twenty in words.")
MOST_FAILED_IN_A_ROW = 3
CONDITIONS = "max_new_tokens", "temperature", "top_p", "top_k", "generation_config"
# Two servers of one model part only where rounding breaks a tie. Two models soon part on such open questions.
TOPICS = "a lighthouse", "chess", "a desert town", "yeast", "an old clock", "glaciers", "a night train", "bees"
TOPIC_TOKENS, LEAST_SHARED = 32, 0.4


def race(servers: Sequence[LoadedServer], prompts: list[Prompt], config: BenchConfig, saved: Bench | None) -> Bench:
    """The baseline is the second server, or a `saved` measurement."""
    if too_high := [count for count in config.concurrency if count > len(prompts)]:
        raise UserError(f"--concurrency={too_high[0]} needs as many prompts, and there are {len(prompts)}. Give more.")
    counts = sorted(set(config.concurrency)) or [count for count in CONCURRENCIES if count <= len(prompts)]
    server, *baselines = servers
    conditions: dict[str, Any] = {name: getattr(config, name) for name in CONDITIONS}
    conditions |= {"prompts": len(prompts), "prompts_digest": digest(repr([prompt.content for prompt in prompts]))}
    if saved:
        counts = sorted(set(config.concurrency)) or [level.concurrency for level in saved.concurrencies]
        _check_saved(saved, server, conditions, counts)
    for baseline in baselines:
        _check_baseline(server, baseline, config)
    if not _answered(server, [WARM_UP], config).counts[DRAFTS]:
        log.warning("%s counted no drafts on a first prompt. It may have no drafter.", server.connection.url)
    levels, failures = [], list[str]()
    with Progress("Measuring", len(counts) * len(prompts), "prompts") as progress:
        for done, concurrency in enumerate(counts):
            rounds, failed = [], 0
            pieces = np.array_split(range(len(prompts)), max(len(prompts) // (PROMPTS_PER_CLIENT * concurrency), 1))
            for number, piece in enumerate(pieces):
                batch = [(index, prompts[index]) for index in piece.tolist()]
                order = servers[::-1] if number % 2 else servers  # so that a drift in speed favours neither
                made = {each: each.run(batch, config, concurrency) for each in order}
                faults = [f"{each.connection.url}, {fault}" for each in servers for fault in made[each].failures]
                failures += faults
                # One server's failure leaves the round out for both, so that they are compared on the same prompts.
                if not faults:
                    rounds.append([made[each] for each in servers])
                failed = failed + 1 if faults else 0
                if failed in (MOST_FAILED_IN_A_ROW, len(pieces)):
                    raise UserError(
                        f"Too many requests failed at a concurrency of {concurrency}, so no figure is given. The last: "
                        f"{faults[-1].rstrip('.')}. See the server's log, and run this again."
                    )
                progress.show(done * len(prompts) + batch[-1][0] + 1)
            levels.append(level_of(concurrency, rounds, len(prompts), config))
            if saved:
                _compare(levels[-1], saved)
    return Bench(
        server=server.connection.url,
        baseline_server=baselines[0].connection.url if baselines else None,
        engine=server.engine,
        model=server.model,
        baseline_file=config.baseline,
        concurrencies=levels,
        speedup_ends_at=next((level.concurrency for level in levels if level.speedup and level.speedup <= 1), None),
        failures=failures,
        **conditions,
    )


def _check_saved(saved: Bench, server: LoadedServer, conditions: dict[str, Any], counts: list[int]) -> None:
    theirs = saved.model_dump() | {"temperature": saved.temperature or 0.0}
    theirs["prompts_digest"] = saved.prompts_digest or conditions["prompts_digest"]
    ours = conditions | {"temperature": conditions["temperature"] or 0.0}
    levels = {level.concurrency: level for level in saved.concurrencies if not level.prompts_left_out}
    faults = {
        f"is of {saved.model}, not {server.model}": PurePath(saved.model).name.lower() not in server.names,
        "is of a server that drafts": any(level.counters for level in saved.concurrencies),
        "is of other prompts": any(theirs[name] != ours[name] for name in ("prompts", "prompts_digest")),
        **{f"has --{name}={theirs[name]}, not {ours[name]}": theirs[name] != ours[name] for name in CONDITIONS},
        **{f"has no whole measurement at --concurrency={count}": count not in levels for count in counts},
    }
    if fault := next((fault for fault, found in faults.items() if found), None):
        raise UserError(f"--baseline {fault}. Measure the server with no drafter under the same flags, with --output.")


def _compare(level: Level, saved: Bench) -> None:
    """Not if this server left prompts out, since the two would then be of different text."""
    plain = next(other for other in saved.concurrencies if other.concurrency == level.concurrency)
    if level.prompts_left_out:
        return
    level.baseline = Speeds(**plain.model_dump(include=set(Speeds.model_fields)))
    level.speedup = level.tokens_per_second / plain.tokens_per_second
    if plain.rounds:
        scaled = [seconds * ours / tokens for (ours, _), (tokens, seconds) in zip(level.rounds, plain.rounds)]
        own = [seconds for _, seconds in level.rounds]
        level.speedup, level.intervals["speedup"] = sum(scaled) / sum(own), ratio_interval(scaled, own)


def _check_baseline(server: LoadedServer, baseline: LoadedServer, config: BenchConfig) -> None:
    """It must serve the same model, with no drafter. This also warms it up."""
    if server.names.isdisjoint(baseline.names):
        raise UserError(
            f"--server has {server.model} and --baseline_server has {baseline.model}. Serve one model on both, under "
            "one name: --served-model-name for vLLM and SGLang, or --alias for llama.cpp."
        )
    greedy = replace(config, temperature=0, generation_config=False, max_new_tokens=TOPIC_TOKENS)
    prompts = [Prompt.from_text(f"Write something surprising about {topic}.") for topic in TOPICS]
    pairs = list(zip(*([reply.text for reply in _answered(x, prompts, greedy).replies] for x in (server, baseline))))
    shared = sum(len(commonprefix(pair)) for pair in pairs)  # noqa: RUF071
    length = sum(max(map(len, pair)) for pair in pairs)
    if shared < LEAST_SHARED * length:
        raise UserError(
            f"The two servers generate different greedy text ({shared / length:.0%} is shared), so they do not serve "
            "the same model. Give both the same weights, quantization and chat template."
        )
    if _answered(baseline, [WARM_UP], config).counts[DRAFTS]:
        raise UserError(f"{baseline.connection.url} drafts, so it is no baseline. Start it with no drafter.")


def _answered(server: LoadedServer, prompts: list[Prompt], config: BenchConfig) -> Round:
    made, url = server.run(list(enumerate(prompts)), config), server.connection.url
    if made.failures:
        raise UserError(f"The server at {url} cannot answer: {made.failures[0].partition(': ')[2]}. See its log.")
    return made


def level_of(concurrency: int, rounds: Sequence[Sequence[Round]], prompts: int, config: SamplingSettings) -> Level:
    """Each round is that of a server, and then that of any baseline."""
    ours, *baselines = zip(*rounds)
    seconds, drafts = [made.seconds for made in ours], [made.counts[DRAFTS] for made in ours]
    intervals = {
        "tokens_per_second": ratio_interval([made.tokens for made in ours], seconds),
        "acceptance_length": ratio_interval([made.counts[DRAFTS] + made.counts[ACCEPTED] for made in ours], drafts),
    }
    left_out = prompts - sum(len(made.replies) for made in ours)
    level = Level(**vars(_speeds(ours)), concurrency=concurrency, prompts_left_out=left_out, intervals=intervals)
    level.rounds = [(made.tokens, made.seconds) for made in ours]
    counts: Counts = sum((made.counts for made in ours), Counter())
    if counts[DRAFTS]:
        positions = max((key + 1 for key in counts if isinstance(key, int)), default=0)
        level.acceptance_length = 1 + counts[ACCEPTED] / counts[DRAFTS]
        level.acceptance_rate = counts[ACCEPTED] / max(counts[DRAFTED], 1)
        level.acceptance_by_position = [counts[position] / counts[DRAFTS] for position in range(positions)] or None
        level.counters = {name: counts[name] for name in (DRAFTS, DRAFTED, ACCEPTED)}
    for plain in baselines:
        # Answers can differ in length, so the baseline's time is scaled to as many tokens.
        scaled = [other.seconds * made.tokens / other.tokens for made, other in zip(ours, plain)]
        level.baseline = _speeds(plain)
        level.speedup = sum(scaled) / sum(seconds)
        level.intervals["speedup"] = ratio_interval(scaled, seconds)
        if config.temperature == 0 or not (config.temperature or config.generation_config):
            pairs = (pair for made, other in zip(ours, plain) for pair in zip(made.replies, other.replies))
            level.differing_answers = sum(one.text != other.text for one, other in pairs)
    return level


def _speeds(rounds: Sequence[Round]) -> Speeds:
    latencies = [reply.seconds for made in rounds for reply in made.replies]
    tokens = sum(made.tokens for made in rounds)
    return Speeds(
        tokens_per_second=tokens / sum(made.seconds for made in rounds),
        latency_median=float(np.median(latencies)),
        latency_p90=float(np.quantile(latencies, 0.9)),
        seconds_per_token=sum(latencies) / tokens,
    )
