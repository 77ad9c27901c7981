"""Choosing the fastest way to serve on some prompts, and confirming it on others."""

import logging
import random
import time
from collections.abc import Sequence
from dataclasses import replace

from fms_fsdp.backends.devices import gpus_in_sight
from fms_fsdp.data.prompts import Prompt
from fms_fsdp.errors import UserError
from speculator.engines.served import Draft
from speculator.evaluation.figures import FEWEST_SAMPLES
from speculator.evaluation.stored_figures import Level, Trial, Tuning
from speculator.server.load import Batch, Round
from speculator.server.race import CONDITIONS, PROMPTS_PER_CLIENT, level_of
from speculator.tuning.candidates import Candidate
from speculator.tuning.deployment import MORE_TIME, Deployment, machine
from speculator.tuning.process import EngineFailure, RunningEngine
from speculator.tuning.search import Climb, most_promising

log = logging.getLogger(__name__)
MINUTES, STARTS = 12, 12  # the default time is the longer of these
TRIALS, CONFIRMING_SHARE = 12, 0.4
# A trial's answers are cut short, though to no less than this, before it has fewer than FEWEST_SAMPLES rounds.
SHORTEST_ANSWER = 32
ROUNDS_TO_GIVE_UP = 5


def rounds_of(prompts: Sequence[Prompt], concurrency: int) -> list[Batch]:
    """Shuffled, since files of prompts are sorted by topic, and each once, since engines cache them."""
    distinct = list({repr(prompt.content): (number, prompt) for number, prompt in enumerate(prompts)}.values())
    random.Random(0).shuffle(distinct)
    fewest = (1 + FEWEST_SAMPLES) * concurrency
    if len(distinct) < fewest:
        raise UserError(
            f"Choosing and confirming at --concurrency={concurrency} needs {fewest} different prompts, and there are "
            f"{len(distinct)}. Give more with --prompts."
        )
    size = concurrency * (1 if concurrency == 1 else min(max(len(distinct) // (3 * fewest), 1), PROMPTS_PER_CLIENT))
    return [distinct[start : start + size] for start in range(0, len(distinct) - size + 1, size)]


class Tuner:
    choosing: list[Batch]
    confirming: list[Batch]
    trial_tokens: int  # in an answer

    def __init__(self, deployment: Deployment, rounds: list[Batch], minutes: float | None) -> None:
        self.deployment, self.rounds, self.start = deployment, rounds, time.monotonic()
        self.sampling, self.concurrency = deployment.sampling, deployment.served.concurrency
        if minutes:
            deployment.patience = 60 * minutes
        with deployment.started(None) as plain:
            self.seconds = deployment.patience = 60 * minutes if minutes else self._usual_seconds()
            shortest = min(SHORTEST_ANSWER, self.sampling.max_new_tokens)
            self.round_seconds = self.seconds  # until one has been timed
            self.round_seconds = self._for_whole_answers([self._run(plain, rounds[-1], shortest)], shortest)
            while self._size_trials(shortest) < 0:
                self.seconds *= 1.1
            if minutes and self.seconds > 60 * minutes:
                raise UserError(
                    f"{minutes:g} minutes are too few for a trial and its confirmation: the engine starts in "
                    f"{deployment.start_seconds:.0f} s, and a round of answers takes up to {self.round_seconds:.0f} s. "
                    f"Give at least {self.seconds / 60 + 0.1:.1f}, or fewer new tokens."
                )
            self.plain = [self._run(plain, batch, self.trial_tokens) for batch in self.choosing]
        self.round_seconds = self._for_whole_answers(self.plain, self.trial_tokens)
        rate = sum(made.tokens for made in self.plain) / sum(made.seconds for made in self.plain)
        log.info("The plain server gives %.1f tokens/s. Tuning for up to %.3g minutes.", rate, self.seconds / 60)
        command = deployment.command(None)
        self.trials = [Trial(candidate="no drafter", draft=None, command=command, tokens_per_second=rate, speedup=1)]

    def _usual_seconds(self) -> float:
        return max(60 * MINUTES, STARTS * self.deployment.start_seconds)

    def _left(self) -> float:
        return self.start + self.seconds - time.monotonic()

    def _for_whole_answers(self, rounds: Sequence[Round], tokens: int) -> float:
        """The most that a round takes on average, given these of shorter answers."""
        return sum(made.seconds for made in rounds) / len(rounds) * self.sampling.max_new_tokens / tokens

    def _size_trials(self, shortest: int) -> float:
        """Returns the seconds that are left for the search after its first trial."""
        longest, starting = self.sampling.max_new_tokens, self.deployment.start_seconds
        most = max(min(len(self.rounds) // 3, len(self.rounds) - FEWEST_SAMPLES), 1)
        searching = self._left() - self._confirming_seconds(len(self.rounds) - most)
        # Where starts are slow there are fewer trials, which should not all be starting.
        affordable = max(searching / TRIALS - starting, min(starting, searching / 4) / 2) / self.round_seconds
        count = min(max(int(affordable), FEWEST_SAMPLES), most)
        self.trial_tokens = min(max(int(longest * affordable / count), shortest), longest)
        self.choosing, self.confirming = self.rounds[:count], self.rounds[count:]
        return searching - starting - 2 * count * self.round_seconds * self.trial_tokens / longest

    def _confirming_seconds(self, rounds: int) -> float:
        starts = (2 if self.deployment.fits_twice else 3) * self.deployment.start_seconds
        fewest, every = (starts + 2 * count * self.round_seconds for count in (FEWEST_SAMPLES, rounds))
        return min(max(CONFIRMING_SHARE * self.seconds, fewest), every)

    def _run(self, engine: RunningEngine, batch: Batch, tokens: int | None = None) -> Round:
        sampling = replace(self.sampling, max_new_tokens=tokens or self.sampling.max_new_tokens)
        patience = min(MORE_TIME * self.round_seconds + self.seconds / 10, self.seconds)
        return engine.run(batch, sampling, self.concurrency, patience)

    def tune(self, candidates: Sequence[Candidate], model: str) -> Tuning:
        untried = self._search(candidates)
        best = max((trial for trial in self.trials[1:] if trial.speedup), key=lambda x: x.speedup or 0, default=None)
        level = self._confirm(best) if best else None
        interval = level.intervals["speedup"] if level else None
        chosen = best if level and level.counters and interval and interval[0] > 1 else None
        return Tuning(
            command=(chosen or self.trials[0]).command,
            speedup=level.speedup if chosen and level and level.speedup else 1.0,
            intervals={"speedup": interval if chosen else [1.0, 1.0]},
            drafts=bool(chosen),
            engine=self.deployment.engine.name,
            model=model,
            machine=machine(),
            concurrency=self.concurrency,
            trial_prompts=sum(map(len, self.choosing)),
            trial_tokens=self.trial_tokens,
            trials=self.trials,
            untried=untried,
            best=best,
            confirmation=level,
            confirmation_prompts=len(level.rounds) * len(self.rounds[0]) if level else 0,
            minutes=(time.monotonic() - self.start) / 60,
            **{name: getattr(self.sampling, name) for name in CONDITIONS},
        )

    def _search(self, candidates: Sequence[Candidate]) -> list[str]:
        """Returns the candidates that there was no time for."""
        samples = (
            self.sampling.generation_config if self.sampling.temperature is None else self.sampling.temperature > 0
        )
        has_gpu = bool(gpus_in_sight())
        climbs = [Climb(each.first, each.knobs(self.deployment.engine, has_gpu, samples)) for each in candidates]
        reserve, seconds = self._confirming_seconds(len(self.confirming)), 0.0
        while (number := most_promising(climbs)) is not None and (not seconds or self._left() - seconds > reserve):
            start, draft = time.monotonic(), climbs[number].next
            assert draft is not None
            self.trials.append(trial := self._trial(candidates[number].name, draft))
            log.info("%s, %s: %s", trial.candidate, draft, trial.failure or f"{trial.speedup:.2f} times the speed.")
            climbs[number].record(trial.speedup or 0)
            seconds = self.deployment.start_seconds if trial.failure else time.monotonic() - start
        return [each.name for each, climb in zip(candidates, climbs) if not climb.speedups]

    def _trial(self, name: str, draft: Draft) -> Trial:
        trial = Trial(candidate=name, draft=draft, command=self.deployment.command(draft))
        try:
            with self.deployment.started(draft) as engine:
                rounds = [self._run(engine, batch, self.trial_tokens) for batch in self.choosing]
                engine.check_drafts(rounds)
        except EngineFailure as failure:
            trial.failure = str(failure)
            return trial
        level = self._level(list(zip(rounds, self.plain)))
        trial.tokens_per_second, trial.acceptance_length = level.tokens_per_second, level.acceptance_length
        trial.speedup = level.speedup if level.counters else min(level.speedup or 1, 1)
        return trial

    def _level(self, pairs: Sequence[tuple[Round, Round]]) -> Level:
        return level_of(self.concurrency, pairs, len(pairs) * len(self.rounds[0]), self.sampling)

    def _confirm(self, best: Trial) -> Level | None:
        assert best.draft is not None
        log.info("Confirming %s, %s, on other prompts and in turns with the plain server.", best.candidate, best.draft)

        def is_enough(pairs: list[tuple[Round, Round]]) -> bool:
            if not (interval := self._level(pairs).intervals["speedup"]):
                return False
            seconds = sum(ours.seconds + plain.seconds for ours, plain in pairs) / len(pairs)
            return self._left() < seconds or (len(pairs) >= ROUNDS_TO_GIVE_UP and interval[1] < 1)

        try:
            pairs = self.deployment.in_turns(best.draft, self.confirming, self._left(), self._run, is_enough)
        except EngineFailure as failure:
            best.failure = str(failure)
            return None
        return self._level(pairs)
