"""The training loop: steps, reports and checkpoints, from where the run stands to its end."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch

from fms_fsdp.backends.timing import Stopwatch
from fms_fsdp.base.trace import Trace
from fms_fsdp.checkpoint.keeper import Checkpoints
from fms_fsdp.errors import UserError
from fms_fsdp.optim.schedule import rate_factor
from fms_fsdp.signals import Stopped, listening
from fms_fsdp.terminal import Progress
from speculator.storage.plan_file import Pace, Position
from speculator.training.plan.run_plan import Plan
from speculator.training.reporting import Reporter
from speculator.training.traces.runner import RunnerError
from speculator.training.traces.sources import TraceSource, step_parts
from speculator.training.traces.training_data import TrainingData
from speculator.training.trainer import StepResult, Trainer

log = logging.getLogger(__name__)
REPORTS_PER_VALIDATION = 5
STOPPED = "Stopped with a checkpoint at step {}. Run the same command to go on."


@dataclass
class Loop:
    trainer: Trainer
    data: TrainingData
    plan: Plan
    held_out: list[Trace]
    checkpoints: Checkpoints
    description: dict[str, Any]  # stored in every checkpoint

    def __post_init__(self) -> None:
        self.config, self.folder, self.stopwatch = self.plan.config, self.plan.folder, Stopwatch(self.plan.world.device)
        self.sources: dict[int, TraceSource] = {2: self.data.stage2}  # by stage
        self._note = self._acceptance = ""

    def run(self, position: Position) -> None:
        course, config, record = self.data.course, self.config, self.plan.record
        pace, saved = course.pace_at(position.step), position.step
        if position.step < min(pace.stage2_start_step, pace.num_steps) and (
            runner := self.data.stage1(position).runner
        ):
            runner.start()  # now, since it may fail
        if max(position.step, pace.stage2_start_step) < pace.num_steps:
            self.data.stage2.runner.start()
        reporter = Reporter(
            self.folder, record.run_id, position.step, self.trainer, self.sources, config, self.stopwatch
        )
        with (
            ExitStack() as leaving,
            closing(reporter.tracker),
            listening(self.folder.checkpoint_request, self.trainer.world) as requests,
            self._profiler() as profile_step,
            Progress("Training", pace.num_steps, "steps", position.step) as progress,
        ):
            leaving.callback(self.checkpoints.disk.wait)  # whatever stops the run, the write under way ends first
            course.start_timing()
            while position.step < pace.num_steps:
                with self.plan.clock.running(position.step >= record.clocked_step):
                    try:
                        pace = self._advance(position, reporter)
                    except RunnerError:  # as when a server stays down
                        if position.step > saved:
                            self._save(position, lasting=True)
                        self.checkpoints.close()
                        if requests.poll()[1]:
                            raise Stopped(STOPPED.format(position.step)) from None
                        raise
                    profile_step()
                    self.checkpoints.check()
                    step, (asked, stop) = position.step, requests.poll()
                    lasting = asked or step == pace.num_steps or step % config.checkpoint_interval == 0
                    if lasting or (config.checkpoint_memory_interval and step % config.checkpoint_memory_interval == 0):
                        self._save(position, lasting)
                        saved = step if lasting else saved
                progress.show(step, self._note, pace.num_steps)
                if stop:
                    self.checkpoints.close()
                    raise Stopped(STOPPED.format(step))
            self.checkpoints.close()

    def _advance(self, position: Position, reporter: Reporter) -> Pace:
        """One step, after new text if that is due. Gives the pace that holds from then on."""
        course, config = self.data.course, self.config
        if position.step < course.pace_at(position.step).stage2_start_step:
            with reporter.apart():
                self.sources.pop(1, None)  # which may hold the last round's states
                self.sources[1] = self.data.stage1(position)
        pace = course.pace_at(position.step)
        stage = 1 if position.step < pace.stage2_start_step else 2
        rate = rate_factor(position.step, pace.stage2_start_step, pace.num_steps, self.plan.start.step)
        rate *= config.learning_rate
        reporter.results.append(self._step(position, stage, rate, pace))
        course.stepped(position.step, stage)

        step, pace = position.step, course.pace_at(position.step)
        stage_ends = step in (pace.stage2_start_step, pace.num_steps)
        if stage_ends or step % config.report_interval == 0:
            validating = stage_ends or step % (REPORTS_PER_VALIDATION * config.report_interval) == 0
            measured = self.trainer.validate(self.held_out) if validating and self.held_out else {}
            line = reporter.report(step=step, stage=stage, lr=rate, tokens_seen=position.tokens_seen, **measured)
            if measured:
                course.start_timing()  # taken for part of a step, it would cut the schedule short
                self._acceptance = f", held-out acceptance length {measured['validation_acceptance_length']:.2f}"
            self._note = f"Stage {stage}, loss {line['loss']:.3f}{self._acceptance}"
        return pace

    def _save(self, position: Position, lasting: bool) -> None:
        with self.stopwatch("checkpoint"):
            if self.data.course.allowed:  # first, so that the steps which the checkpoint holds are never decided anew
                self.plan.record.clocked_step = max(position.step, self.plan.record.clocked_step)
                self.plan.save()
            state = {**self.description, "position": asdict(position)}
            self.checkpoints.save(position.step, self.trainer.replica.state(), state, lasting)

    def _step(self, position: Position, stage: int, rate: float, pace: Pace) -> StepResult:
        config, world = self.config, self.trainer.world
        last = min(pace.stage2_start_step, pace.num_steps) if stage == 1 else pace.num_steps
        parts = step_parts(self.sources[stage], position.row, config, world, self.stopwatch, last - position.step - 1)
        unrolls = stage == 2 or (position.step + 1) % config.unroll_interval == 0
        result = self.trainer.step(parts, rate, self.stopwatch, unrolls)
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
