"""The training loop: steps, reports and checkpoints, from where the run stands to its end."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from fms_fsdp.backends.timing import Stopwatch
from fms_fsdp.base.trace import Trace
from fms_fsdp.checkpoint.keeper import Checkpoints
from fms_fsdp.errors import UserError
from fms_fsdp.optim.schedule import rate_factor
from fms_fsdp.signals import Stopped, listening
from fms_fsdp.terminal import Progress
from speculator.settings.train import TrainConfig
from speculator.storage.plan_file import Position
from speculator.storage.run_folder import RunFolder
from speculator.training.reporting import Reporter
from speculator.training.traces.runner import RunnerError
from speculator.training.traces.sources import TraceSource, step_parts
from speculator.training.trainer import StepResult, Trainer

log = logging.getLogger(__name__)
REPORTS_PER_VALIDATION = 5
STOPPED = "Stopped with a checkpoint at step {}. Run the same command to go on."


@dataclass
class Loop:
    trainer: Trainer
    sources: dict[int, TraceSource]  # by stage
    config: TrainConfig
    held_out: list[Trace]
    folder: RunFolder
    run_id: str
    checkpoints: Checkpoints
    description: dict[str, Any]  # stored in every checkpoint
    first_step: int  # of the learning rate's schedule
    stopwatch: Stopwatch = field(init=False)

    def run(self, position: Position) -> None:
        config, self.stopwatch = self.config, Stopwatch(self.trainer.world.device)
        for stage, last_step in (1, config.stage2_start_step), (2, config.num_steps):
            first_step = position.step if stage == 1 else max(position.step, config.stage2_start_step)
            if first_step < min(last_step, config.num_steps) and (runner := self.sources[stage].runner):
                runner.start()  # now, since it may fail
        reporter = Reporter(self.folder, self.run_id, position.step, self.trainer, self.sources, config, self.stopwatch)
        note, saved = "", position.step
        with (
            ExitStack() as leaving,
            closing(reporter.tracker),
            listening(self.folder.checkpoint_request, self.trainer.world) as requests,
            self._profiler() as profile_step,
            Progress("Training", config.num_steps, "steps", position.step) as progress,
        ):
            leaving.callback(self.checkpoints.disk.wait)  # whatever stops the run, the write under way ends first
            while position.step < config.num_steps:
                stage = 1 if position.step < config.stage2_start_step else 2
                factor = rate_factor(position.step, config.stage2_start_step, config.num_steps, self.first_step)
                rate = config.learning_rate * factor
                try:
                    reporter.results.append(self._step(position, stage, rate))
                except RunnerError:  # as when a server stays down
                    if position.step > saved:
                        self._save(position, lasting=True)
                    self.checkpoints.close()
                    if requests.poll()[1]:
                        raise Stopped(STOPPED.format(position.step)) from None
                    raise
                profile_step()

                step = position.step
                stage_ends = step in (config.stage2_start_step, config.num_steps)
                if stage_ends or step % config.report_interval == 0:
                    validating = stage_ends or step % (REPORTS_PER_VALIDATION * config.report_interval) == 0
                    measured = self.trainer.validate(self.held_out) if validating and self.held_out else {}
                    line = reporter.report(
                        step=step, stage=stage, lr=rate, tokens_seen=position.tokens_seen, **measured
                    )
                    note = f"Stage {stage}, loss {line['loss']:.3f}, accuracy {line['accuracy_by_depth'][0]:.1%}"

                self.checkpoints.check()
                asked, stop = requests.poll()
                lasting = asked or step == config.num_steps or step % config.checkpoint_interval == 0
                if lasting or (config.checkpoint_memory_interval and step % config.checkpoint_memory_interval == 0):
                    self._save(position, lasting)
                    saved = step if lasting else saved
                progress.show(step, note)
                if stop:
                    self.checkpoints.close()
                    raise Stopped(STOPPED.format(step))
            self.checkpoints.close()

    def _save(self, position: Position, lasting: bool) -> None:
        with self.stopwatch("checkpoint"):
            state = {**self.description, "position": asdict(position)}
            self.checkpoints.save(position.step, self.trainer.replica.state(), state, lasting)

    def _step(self, position: Position, stage: int, rate: float) -> StepResult:
        config, world = self.config, self.trainer.world
        last = min(config.stage2_start_step, config.num_steps) if stage == 1 else config.num_steps
        parts = step_parts(self.sources[stage], position.row, config, world, self.stopwatch, last - position.step - 1)
        result = self.trainer.step(parts, rate, self.stopwatch)
        # Under loss scaling an infinite gradient only means that the step was skipped.
        if not math.isfinite(result.loss + (0 if self.trainer.replica.scaler.is_enabled() else result.grad_norm)):
            raise UserError(
                f"The loss or its gradient is not finite at step {position.step + 1}. The last checkpoint is intact: "
                "run again with a lower --learning_rate, or with --param_dtype=fp32."
            )
        position.step += 1
        position.row += self.config.global_batch_size
        position.tokens_seen += result.tokens
        return result

    @contextmanager
    def _profiler(self) -> Iterator[Callable[[], None]]:
        config, world = self.config, self.trainer.world
        if not config.use_profiler or (config.profiler_rank0_only and not world.leader):
            yield lambda: None
            return
        path = self.folder.path / f"profile_rank{world.rank}.json"
        schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
        with torch.profiler.profile(schedule=schedule, on_trace_ready=lambda p: p.export_chrome_trace(str(path))) as p:
            yield p.step
