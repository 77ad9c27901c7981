"""`speculator rollback`: serve again the drafter that the latest update replaced."""

import logging
from pathlib import Path

from fms_fsdp.errors import UserError
from fms_fsdp.folders import keep_if_changed
from fms_fsdp.mesh import World
from speculator.commands.served import copy_served
from speculator.evaluation.html_report import Run, is_report, write_report
from speculator.export import FORMATS
from speculator.settings.commands import RollbackConfig
from speculator.storage.run_folder import RunFolder
from speculator.storage.updates import Update, endings_of

log = logging.getLogger(__name__)


def rollback(config: RollbackConfig) -> None:
    run = RunFolder(Path(config.run[0]).expanduser())
    if not run.previous.speculator.is_dir():
        raise UserError(f"No update has replaced the drafter of {run.path}. Give a run folder in which one has.")
    with run.claimed(World(), "another run"):
        winners = {n: x for n, x in endings_of(run).items() if n and x.outcome in ("won", "served", "rolled back")}
        if not winners or winners[number := max(winners)].outcome == "rolled back":
            raise UserError(f"{run.path} serves its earlier drafter already, and only that one is kept.")
        formats = [name for name in FORMATS if (run.previous.path / name).is_dir()]
        copy_served(run.previous, run, formats)
        Update(run, number).end(winners[number].model_copy(update={"outcome": "rolled back"}))
        keep_if_changed(run.report, is_report)
        write_report([Run.read(run.path)], run.report)
    log.info("Update %d is undone, and its logs are set aside. Restart the server.", number)
