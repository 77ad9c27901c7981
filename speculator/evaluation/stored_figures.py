"""What the reports read of an evaluation, an engine's figures and a run's metrics. These files have no checksums."""

import logging
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from fms_fsdp.errors import UserError
from fms_fsdp.folders import check_version, read_json
from fms_fsdp.metrics import read_metrics
from speculator.engines.served import Draft
from speculator.evaluation.comparison import Comparison

log = logging.getLogger(__name__)
EVALUATION_VERSION, BENCH_VERSION, TUNING_VERSION, FORECAST_VERSION = 1, 1, 1, 1
Intervals = dict[str, Annotated[list[float], Field(min_length=2)] | None]
Stored = TypeVar("Stored", bound=BaseModel)


class Figures(BaseModel):
    """Of some prompts. Every table and chart calls a figure by its title here."""

    prompts: int = Field(title="prompts")
    chain_acceptance_length: float = Field(title="acceptance length")
    acceptance_length: float = Field(title="with our tree and lookup")
    lookup_acceptance_length: float = Field(title="lookup alone")
    tree_size: float = Field(title="tree size")
    speedup: float | None = Field(title="speed-up")
    mismatches: int | None = Field(title="mismatches")


TITLES = {key: str(field.title) for key, field in Figures.model_fields.items()}


class Mismatch(BaseModel):
    prompt: str
    position: int
    logit_gap: float
    tie: bool = False


class Sample(BaseModel):
    prompt: str
    spans: list[tuple[str, bool]]


class Context(BaseModel):
    up_to: int
    chain_acceptance_length: float


class Evaluation(Figures):
    """The first release wrote none of the keys that have a default."""

    device: str
    max_new_tokens: int
    temperature: float
    baseline: str | None
    tokens_per_second: float | None
    categories: dict[str, Figures]
    mismatch_list: list[Mismatch]
    answers: list[Sample]
    checked_against: str | None = None
    chain_acceptance_length_before: float | None = None
    acceptance_by_position: list[float] = []
    context_lengths: list[Context] = []
    intervals: Intervals = {}
    generation_config_left_out: dict[str, Any] = {}
    on: str = "prompts"
    comparisons: list[Comparison] = []


class Speeds(BaseModel):
    tokens_per_second: float
    latency_median: float
    latency_p90: float
    seconds_per_token: float


class Level(Speeds):
    """At one concurrency. A server may count no drafts, and have no baseline."""

    concurrency: int
    prompts_left_out: int
    acceptance_length: float | None = None
    acceptance_rate: float | None = None
    acceptance_by_position: list[float] | None = None
    counters: dict[str, int] | None = None
    baseline: Speeds | None = None
    speedup: float | None = None
    differing_answers: int | None = None
    intervals: Intervals
    rounds: list[tuple[PositiveInt, float]] = []  # each one's new tokens and seconds


class Bench(BaseModel):
    format_version: int = BENCH_VERSION
    server: str
    baseline_server: str | None
    engine: str | None
    model: str
    prompts: int
    max_new_tokens: int
    temperature: float | None
    top_p: float | None
    top_k: int | None
    generation_config: bool
    concurrencies: list[Level] = Field(min_length=1)
    speedup_ends_at: int | None
    failures: list[str]
    baseline_file: str | None = None
    prompts_digest: str | None = None


class Trial(BaseModel):
    """One start of the engine, on the prompts that `tune` chooses by."""

    candidate: str
    draft: Draft | None
    command: list[str]
    tokens_per_second: float | None = None
    speedup: float | None = None
    acceptance_length: float | None = None
    failure: str | None = None


class Tuning(BaseModel):
    format_version: int = TUNING_VERSION
    command: list[str]
    speedup: float  # of that command, so 1 for the plain server's
    intervals: Intervals
    drafts: bool  # whether that command does
    engine: str
    model: str
    machine: str
    concurrency: int
    max_new_tokens: int
    temperature: float | None
    top_p: float | None
    top_k: int | None
    generation_config: bool
    trial_prompts: int
    trial_tokens: int
    trials: list[Trial] = Field(min_length=1)
    untried: list[str]
    best: Trial | None
    confirmation: Level | None  # of the best trial, on other prompts and in turns with the plain server
    confirmation_prompts: int
    minutes: float


class StepCost(BaseModel):
    """With some count of draft tokens. The unit is the plain server's time for a token."""

    draft_tokens: int
    step: float
    prefill: float
    plain_prefill: float

    def speedup(self, acceptance_length: float, new_tokens: int) -> float:
        steps = new_tokens - 1  # the prefill gives the first
        return (self.plain_prefill + steps) / (self.prefill + steps * self.step / acceptance_length)

    def break_even(self, new_tokens: int) -> float:
        return (new_tokens - 1) * self.step / max(new_tokens - 1 + self.plain_prefill - self.prefill, 1e-9)


class Forecast(BaseModel):
    format_version: int = FORECAST_VERSION
    engine: str
    method: str
    machine: str
    max_new_tokens: int
    plain_tokens_per_second: float
    costs: list[StepCost] = Field(min_length=1)

    def step_cost(self, draft_tokens: int) -> float:
        """On the line through those that were measured. With no draft it is a plain step."""
        (few, low), (many, high) = [(0, 1.0), *((cost.draft_tokens, cost.step) for cost in self.costs)][-2:]
        return low + max(high - low, 0) * (draft_tokens - few) / (many - few)


class Metrics(BaseModel):
    """One line of them."""

    step: int
    stage: int
    lr: float
    loss: float
    loss_by_depth: list[float]
    accuracy_by_depth: list[float]
    validation_loss: float | None = None
    validation_acceptance_length: float | None = None
    outside_vocabulary: float | None = None


def read_lines(path: Path) -> list[Metrics]:
    lines = []
    for line in read_metrics(path):
        try:
            lines.append(Metrics.model_validate(line))
        except ValidationError:
            log.warning("Step %d of %s is damaged, and is left out. Training does not need it.", line["step"], path)
    return lines


def read_evaluation(path: Path) -> Evaluation:
    return _read(path, Evaluation, EVALUATION_VERSION, "evaluate")


def read_bench(path: Path) -> Bench:
    return _read(path, Bench, BENCH_VERSION, "bench")


def read_tuning(path: Path) -> Tuning:
    return _read(path, Tuning, TUNING_VERSION, "tune")


def read_forecast(path: Path) -> Forecast:
    return _read(path, Forecast, FORECAST_VERSION, "train")


def is_tuning(path: Path) -> bool:
    return bool(read_tuning(path))


def is_forecast(path: Path) -> bool:
    return bool(read_forecast(path))


def is_evaluation(path: Path) -> bool:
    return bool(read_evaluation(path))


def is_bench(path: Path) -> bool:
    return bool(read_bench(path))


def _read(path: Path, kind: type[Stored], version: int, command: str) -> Stored:
    result = read_json(path)
    check_version({"format_version": version} | result, version, path)
    try:
        return kind.model_validate(result)
    except ValidationError:
        raise UserError(f"{path} is damaged, or not from `{command}`. Move it away, or measure again.") from None
