"""A machine whose clock is moved by the work that a run does, so that a time budget passes at once."""

from dataclasses import dataclass

from fms_fsdp.base.models.static import StaticModel
from speculator.training.plan import clock
from speculator.training.plan.forecast import Rates
from speculator.training.trainer import Trainer


@dataclass
class Machine:
    """`slowness` is a function of the time. The run's forecast is of another machine, as it will be."""

    token_seconds: float = 0.02
    step_seconds: float = 1.0
    slowness: object = lambda _: 1
    now: float = 0.0

    def install(self, monkeypatch):
        run, step = StaticModel.run, Trainer.step
        monkeypatch.setattr(clock, "monotonic", lambda: self.now)
        monkeypatch.setattr(Rates, "of", lambda *_: Rates(6e6, 1e12))
        monkeypatch.setattr(
            StaticModel, "run", lambda *given: self._pass(self.token_seconds * given[1].numel()) or run(*given)
        )
        monkeypatch.setattr(Trainer, "step", lambda *given: self._pass(self.step_seconds) or step(*given))
        return self

    def _pass(self, seconds):
        self.now += seconds * self.slowness(self.now)
