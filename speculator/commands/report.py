"""`speculator report`: write the page about one run or several."""

import logging
from pathlib import Path

from speculator.commands.outputs import output_file
from speculator.evaluation.html_report import Run, is_report, write_report
from speculator.evaluation.stored_figures import read_bench
from speculator.settings.commands import ReportConfig
from speculator.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def report(config: ReportConfig) -> None:
    runs = [Path(run).expanduser() for run in config.runs]
    default = RunFolder(runs[0]).report if len(runs) == 1 else Path("report.html")
    output = config.output or default
    benches = [read_bench(Path(name).expanduser()) for name in config.bench]
    write_report([Run.read(run) for run in runs], output_file(output, is_report), benches)
    log.info("Wrote %s.", output)
