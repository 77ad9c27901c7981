"""One self-contained page about a run, finished or not, or about several."""

import base64
import logging
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from jinja2 import Environment

from fms_fsdp.errors import UserError
from fms_fsdp.folders import replace_text
from fms_fsdp.options import parse
from speculator.drafters.stored import read_speculator
from speculator.evaluation.charts import category_chart, training_chart, updates_chart
from speculator.evaluation.engine_sections import bench_section, forecast_section, tuning_outcome, tuning_section
from speculator.evaluation.sections import (
    comparison_section,
    evaluation_section,
    outcome,
    update_lengths,
    updates_section,
)
from speculator.evaluation.stored_figures import (
    Bench,
    Evaluation,
    Forecast,
    Metrics,
    Tuning,
    read_bench,
    read_evaluation,
    read_forecast,
    read_lines,
    read_tuning,
)
from speculator.export import formats_for
from speculator.export.serving import serving_command, tune_command
from speculator.settings.train import TrainConfig
from speculator.storage.run_folder import RunFolder
from speculator.storage.updates import Ending, endings_of

log = logging.getLogger(__name__)
Stored = TypeVar("Stored")
RECENT_LINES = 10
# Held-out loss this far above the training loss means that the corpus is being learnt by heart.
OVERFIT = 1.1


@dataclass(frozen=True)
class Run:
    path: Path
    settings: TrainConfig
    lines: list[Metrics]
    result: Evaluation | None
    benches: list[Bench]
    tuning: Tuning | None
    forecast: Forecast | None
    updates: dict[int, Ending]

    @classmethod
    def read(cls, path: Path) -> "Run":
        folder = RunFolder(path)
        if not (lines := read_lines(folder.metrics)) and not folder.speculator.exists():
            raise UserError(f"{folder.metrics} is empty or missing. Give a run folder in which training has begun.")
        try:
            settings = parse(TrainConfig, {"config": folder.config})
        except UserError:
            raise UserError(
                f"{folder.config} is missing or damaged. Run the training command again, which writes it anew."
            ) from None
        result = read_evaluation(folder.evaluation) if folder.evaluation.exists() else None
        benches = [bench for file in sorted(path.glob("bench*.json")) if (bench := _optional(file, read_bench))]
        in_engine = _optional(folder.tuning, read_tuning), _optional(folder.forecast, read_forecast)
        return cls(path, settings, lines, result, benches, *in_engine, endings_of(folder))

    @property
    def outcome(self) -> str:
        if self.result:
            return outcome(self.result)
        progress = f"At step {self.lines[-1].step} of {self.settings.num_steps}" if self.lines else "Trained"
        return f"{progress}, and not evaluated yet."

    @property
    def outside_vocabulary(self) -> float | None:
        """The share of the targets that the drafter can never draft."""
        shares = [line.outside_vocabulary for line in self.lines if line.outside_vocabulary is not None]
        return fmean(shares[-RECENT_LINES:]) if shares else None

    @property
    def advice(self) -> str:
        """Whether more data or more steps would help."""
        lines = [line for line in self.lines if line.stage == 1]
        held_out = {line.step: line.validation_loss for line in lines if line.validation_loss}
        if len(losses := list(held_out.values())) < 2:
            return "There are too few held-out measurements to judge."
        training = fmean([line.loss for line in lines if line.step <= max(held_out)][-3:])
        ratio = losses[-1] / max(training, 1e-9)
        gain = 1 - losses[-1] / losses[(len(losses) - 1) // 2]
        evidence = (
            f"Held-out loss is {ratio:.2f} times the training loss, and {'fell' if gain >= 0 else 'rose'} by "
            f"{abs(gain):.0%} in the second half of stage 1."
        )
        if ratio > OVERFIT:
            return f"More data would help more than more steps. More --minutes extend the run with both. {evidence}"
        if gain > 0.02:
            return f"More steps would help. More --minutes or --num_steps extend the run. {evidence}"
        return f"Neither is likely to help much; try a wider drafter or another family. {evidence}"

    @property
    def commands(self) -> list[tuple[str, str, str, str | None]]:
        """For each format: its name, the command that exports to it, and, once trained, those that serve and tune."""
        folder = RunFolder(self.path).speculator
        speculator = read_speculator(folder) if folder.is_dir() else None
        if speculator:
            speculator.trust_remote_code = self.settings.trust_remote_code
        export = ["speculator", "export", f"--speculator_path={self.path}"]
        return [
            (
                name,
                shlex.join([*export, f"--format={name}", f"--output={self.path / name}"]),
                serving_command(speculator, name, self.path / name) if speculator else "",
                tune_command(speculator, name, self.path) if speculator else None,
            )
            for name in formats_for(self.settings.family, speculator)
        ]


def _optional(path: Path, read: Callable[[Path], Stored]) -> Stored | None:
    try:
        return read(path) if path.exists() else None
    except UserError as error:  # the name may be the user's own
        log.warning("The report leaves a file out. %s", error)
        return None


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<title>Speculator report</title>" in file.read(1024)


def write_report(runs: list[Run], output: Path, benches: Sequence[Bench] = ()) -> None:
    page = Environment(autoescape=True).from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    training = training_chart({str(run.path): run.lines for run in runs})
    html = page.render(
        runs=runs,
        benches=benches,
        bench_section=bench_section,
        forecast_section=forecast_section,
        tuning_outcome=tuning_outcome,
        tuning_section=tuning_section,
        join=shlex.join,
        evaluation_section=evaluation_section,
        comparison_section=comparison_section,
        updates_section=updates_section,
        over_updates=lambda run: _embedded(updates_chart({n: update_lengths(x) for n, x in run.updates.items()})),
        training=_embedded(training),
        categories=[_embedded(category_chart(run.result)) if run.result else None for run in runs],
    )
    replace_text(output, html)


def _embedded(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
