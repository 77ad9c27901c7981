"""The weights that a run began with, if those were trained already. It hands back none that are worse."""

import logging

from torch import Tensor

from fms_fsdp.base.trace import Trace
from speculator.drafters.draft_vocabulary import weights_for_vocabulary
from speculator.drafters.interface import Drafter
from speculator.training.trainer import Trainer

log = logging.getLogger(__name__)
# Of the way to the trained weights. Part of it often beats both ends (WiSE-FT, arXiv 2109.01903).
SHARES = 1, 2 / 3, 1 / 3, 0


class Yardstick:
    """All ranks make the same calls."""

    def __init__(self, start: Drafter, trainer: Trainer, head: Tensor, held_out: list[Trace]) -> None:
        self.trainer, self.held_out, device = trainer, held_out, start.vocabulary.device
        weights = weights_for_vocabulary(start, trainer.objective.vocabulary.to(device), head.to(device))
        self.start = trainer.replica.own_part({f"drafter.{name}": tensor for name, tensor in weights.items()})
        self.lengths: dict[float, float] = {}  # by share

    def announce(self) -> None:
        """Before the first step."""
        self.lengths[0] = length = self._measure()
        if length:
            log.info("Before any training, its acceptance length on held-out text is %.2f.", length)

    def keep_best(self) -> None:
        replica, lengths = self.trainer.replica, self.lengths
        trained = replica.own_part()
        for share in [share for share in SHARES if share not in lengths]:
            replica.blend(self.start, trained, share)
            lengths[share] = self._measure()
        best = max(SHARES, key=lengths.__getitem__)
        replica.blend(self.start, trained, best)
        if not lengths[best]:
            log.warning("No text is held out, so nothing shows that this beats its start. Raise --validation_share.")
            return
        outcomes = {1.0: "The trained weights are kept", 0.0: "Training did not help, so the start's weights are kept"}
        log.info(
            "On held-out text the acceptance length went from %.2f to %.2f. %s.",
            lengths[0],
            lengths[1],
            outcomes.get(best, f"Weights {best:.0%} of the way there reach {lengths[best]:.2f}, and are kept"),
        )

    def _measure(self) -> float:
        measured = self.trainer.validate(self.held_out) if self.held_out else {}
        return self.trainer.world.from_leader(measured.get("validation_acceptance_length", 0.0))
