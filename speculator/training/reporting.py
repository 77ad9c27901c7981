"""Turning steps into lines of metrics, for the run folder and the tracker."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from fms_fsdp.backends.timing import Stopwatch, peak_flops, peak_memory
from fms_fsdp.metrics import MetricsFile
from fms_fsdp.trackers import Tracker
from speculator.settings.train import TrainConfig
from speculator.storage.run_folder import RunFolder
from speculator.training.plan.forecast import flops_per_target
from speculator.training.traces.sources import TraceSource
from speculator.training.trainer import StepResult, Trainer

PARTS = "data", "base", "drafter", "checkpoint"


class Reporter:
    def __init__(
        self,
        folder: RunFolder,
        run_id: str,
        step: int,
        trainer: Trainer,
        sources: dict[int, TraceSource],
        config: TrainConfig,
        stopwatch: Stopwatch,
    ) -> None:
        self.sources, self.stopwatch, self.world = sources, stopwatch, trainer.world
        self.file = MetricsFile(folder.metrics, step) if self.world.leader else None
        self.tracker = Tracker(
            config.tracker if self.world.leader else None,
            Path(config.tracker_dir or folder.path / "tracker"),
            config.tracker_project_name,
            config.tracker_run_id or run_id,
            asdict(config),
        )
        self.peak_flops = peak_flops(self.world.device, trainer.objective.teacher.weight.dtype) * self.world.size
        self.target_flops = flops_per_target(trainer.objective.drafter)
        self._reset()

    def _reset(self) -> None:
        self.results: list[StepResult] = []
        self.start = time.perf_counter()
        self.stopwatch.seconds.clear()

    @contextmanager
    def apart(self) -> Iterator[None]:
        """For work that is no part of a step."""
        before = time.perf_counter()
        yield
        self.start += time.perf_counter() - before

    def report(self, **given: Any) -> dict[str, Any]:
        """Write one line, of the steps since the last. `given` holds at least `step` and `stage`."""
        results, seconds, steps = self.results, time.perf_counter() - self.start, len(self.results)
        tokens = sum(result.tokens for result in results)
        targets = pad_sequence([result.targets_by_depth for result in results]).sum(1)
        hits = pad_sequence([result.hits_by_depth for result in results]).sum(1)
        unrolled = [result for result in results if len(result.targets_by_depth) == len(targets)]
        runner = self.sources[given["stage"]].runner
        flops = (runner.flops_per_token * tokens if runner else 0) + self.target_flops * int(targets.sum())
        line = {
            **given,
            "loss": fmean(result.loss for result in unrolled),
            "loss_by_depth": torch.stack([result.loss_by_depth for result in unrolled]).mean(0).tolist(),
            "accuracy_by_depth": (hits / targets.clamp(min=1)).tolist(),
            "outside_vocabulary": sum(result.outside_vocabulary for result in results) / max(int(targets[0]), 1),
            "grad_norm": fmean(result.grad_norm for result in results),
            "tokens_per_second": tokens / seconds,
            "mfu": flops / seconds / self.peak_flops,
            "peak_memory_gb": max(self.world.gather(peak_memory(self.world.device))) / 1e9,
            **{f"{part}_seconds": self.stopwatch.seconds[part] / steps for part in PARTS},
        }
        if self.file:
            self.file.append(line)
        self.tracker.send(line["step"], line)
        self._reset()
        return line
