"""The run folder: where its files are, and who may write to it."""

import fcntl
import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fms_fsdp.checkpoint.keeper import has_checkpoints
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from speculator.settings.train import TrainConfig

log = logging.getLogger(__name__)


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"shard_{number:06d}.arrow"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.plan = path / "plan.json"
        self.spare_plan = path / ".plan.json"
        self.failed = path / ".failed"  # the last launch ended in an error that other settings may cure
        self.metrics = path / "metrics.jsonl"
        self.corpus = path / "corpus"  # written by the model
        self.prepared = path / "prepared"  # the user's data as shards
        self.traces = path / "traces"  # the user's data with its hidden states
        self.index = path / "index"
        self.checkpoints = path / "checkpoints"
        self.checkpoint_request = path / "do_ckpt"
        self.speculator = path / "speculator"
        self.held_out = path / "held_out.jsonl"  # prompts of the user's that it was not trained on
        self.updates = path / "updates"
        self.evaluation = path / "evaluation.json"
        self.forecast = path / "forecast.json"
        self.tuning = path / "tune.json"
        self.serving = path / "serving"  # what `tune` gives the engine, and the engine's logs
        self.report = path / "report.html"

    @property
    def previous(self) -> "RunFolder":
        """Holds the speculator and the export that the latest update replaced."""
        return RunFolder(self.updates / "previous")

    @classmethod
    def of(cls, config: TrainConfig) -> "RunFolder":
        drafter = f"from-{Path(config.init_from).resolve().name}" if config.init_from else config.family
        default = "runs/" + "-".join(filter(None, [Path(str(config.model_path)).name, drafter, config.engine]))
        return cls(Path(config.ckpt_save_path or default).expanduser())

    def has_text(self) -> bool:
        return any(self.corpus.rglob("*.arrow")) or any(self.traces.rglob("*.arrow"))

    def has_weights(self, run_id: str) -> bool:
        return self.speculator.exists() or has_checkpoints(self.checkpoints, run_id)

    def remove_if_unused(self) -> None:
        if [path.name for path in self.path.iterdir()] == [".lock"]:
            shutil.rmtree(self.path)

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """A file of its own, since any rank may be the one that fails."""
        try:
            yield
        except (UserError, RuntimeError, MemoryError):
            with suppress(OSError):
                self.failed.touch()
            raise

    @contextmanager
    def claimed(self, world: World, cure: str = "another --ckpt_save_path") -> Iterator[None]:
        """Hold the folder for this job alone. The system lets go of the lock when its holder dies."""
        with ExitStack() as held:
            if problem := world.from_leader(self._claim(held, cure) if world.leader else None):
                raise UserError(problem)
            yield

    def _claim(self, held: ExitStack, cure: str) -> str | None:
        if foreign := self._foreign_file():
            return f"{foreign} is not from a run of ours, and would be overwritten. Give {cure}."
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = held.enter_context((self.path / ".lock").open("a"))
        except OSError as error:
            return f"Cannot write to {self.path}: {error.strerror}. Give {cure}."
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return f"Another job is running in {self.path}. Wait for it, or give {cure}."
        except OSError:  # A marker file in its place would outlive a killed job, and block the requeued one.
            log.warning("The file system of %s has no locks. Take care to run only one job in it.", self.path)
        return None

    def _foreign_file(self) -> Path | None:
        has_lost_its_plan = self.config.exists() and self.metrics.exists() and (self.path / ".lock").exists()
        if self.plan.exists() or self.spare_plan.exists() or has_lost_its_plan:
            return None
        written = self.config, self.metrics, self.corpus, self.traces, self.speculator, self.evaluation, self.report
        return next((path for path in written if path.exists()), None)
