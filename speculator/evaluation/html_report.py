"""One self-contained page about a run, finished or not, or about several."""

import base64
import logging
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment

from fms_fsdp.errors import UserError
from fms_fsdp.folders import replace_text
from fms_fsdp.options import parse
from speculator.drafters.stored import read_speculator
from speculator.evaluation import bench_report
from speculator.evaluation.charts import Lines, category_chart, training_chart
from speculator.evaluation.stored_figures import read_evaluation, read_lines
from speculator.evaluation.text_report import before_and_after, details, sentence
from speculator.export import formats_for, serving_command
from speculator.settings.train import TrainConfig
from speculator.storage.run_folder import RunFolder

log = logging.getLogger(__name__)
SAMPLES = 4
RECENT_LINES = 10
# Held-out loss this far above the training loss means that the corpus is being learnt by heart.
OVERFIT = 1.1
# Twice the budget adds about this share to a chain's gain over 1.0. docs/benchmarks.md has the measurements.
DOUBLING = 0.1


@dataclass(frozen=True)
class Run:
    path: Path
    settings: TrainConfig
    lines: Lines
    result: dict[str, Any] | None
    benches: list[dict[str, Any]]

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
        return cls(path, settings, lines, result, list(_benches(path)))

    @property
    def outcome(self) -> str:
        if self.result:
            return f"{sentence(self.result)} {before_and_after(self.result)}".strip()
        progress = f"At step {self.lines[-1]['step']} of {self.settings.num_steps}" if self.lines else "Trained"
        return f"{progress}, and not evaluated yet."

    @property
    def outside_vocabulary(self) -> float | None:
        """The share of the targets that the drafter can never draft."""
        shares = [line["outside_vocabulary"] for line in self.lines if "outside_vocabulary" in line]
        return fmean(shares[-RECENT_LINES:]) if shares else None

    @property
    def advice(self) -> str:
        """Whether more data or more steps would help."""
        validated = [line for line in self.lines if line["stage"] == 1 and "validation_loss" in line]
        if len(validated) < 2:
            return "There are too few held-out measurements to judge."
        middle, last = validated[(len(validated) - 1) // 2], validated[-1]
        training = [line["loss"] for line in self.lines if line["stage"] == 1 and line["step"] <= last["step"]][-3:]
        ratio = last["validation_loss"] * len(training) / max(sum(training), 1e-9)
        gain = 1 - last["validation_loss"] / max(middle["validation_loss"], 1e-9)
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
    def outlook(self) -> str:
        if not self.result or not self.settings.minutes:
            return ""
        added = DOUBLING * (self.result["chain_acceptance_length"] - 1)
        return f"Twice the time, --minutes={2 * self.settings.minutes:g}, should add about {added:.2f} to the chain."

    @property
    def commands(self) -> list[tuple[str, str, str]]:
        """For each format: its name, the command that exports to it, and, once trained, the one that serves that."""
        folder = RunFolder(self.path).speculator
        speculator = read_speculator(folder) if folder.is_dir() else None
        export = ["speculator", "export", f"--speculator_path={self.path}"]
        return [
            (
                name,
                shlex.join([*export, f"--format={name}", f"--output={self.path / name}"]),
                serving_command(speculator, name, self.path / name) if speculator else "",
            )
            for name in formats_for(self.settings.family, speculator)
        ]


def _benches(run: Path) -> Iterator[dict[str, Any]]:
    for path in sorted(run.glob("bench*.json")):
        try:
            yield bench_report.read_bench(path)
        except UserError as error:  # the name may be the user's own
            log.warning("The report leaves a file out. %s", error)


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<title>Speculator report</title>" in file.read(1024)


def write_report(runs: list[Run], output: Path, benches: Sequence[dict[str, Any]] = ()) -> None:
    page = Environment(autoescape=True).from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    training = training_chart({str(run.path): run.lines for run in runs})
    html = page.render(
        runs=runs,
        benches=benches,
        bench_report=bench_report,
        details=details,
        samples=SAMPLES,
        training=_embedded(training),
        categories=[_embedded(category_chart(run.result)) if run.result else None for run in runs],
    )
    replace_text(output, html)


def _embedded(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
