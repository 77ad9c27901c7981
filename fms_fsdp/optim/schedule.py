"""fms-fsdp's learning rate for speculators: two stages, each a warm-up into a cosine."""

import math


def rate_factor(steps_done: int, stage2_start_step: int, num_steps: int, first_step: int = 0) -> float:
    """The share of the peak rate for the next step. Stage 2 runs at a tenth of stage 1.

    A run that is extended from `first_step` goes through both stages again. A short extension gets a lower peak, since
    it has few steps in which to make up for what a high rate unsettles.
    """
    peak = math.sqrt(1 - first_step / num_steps)
    stage2_start_step = max(stage2_start_step, first_step)
    if stage2_start_step > first_step and steps_done <= stage2_start_step:
        return peak * _stage(steps_done - first_step, stage2_start_step - first_step)
    return peak * 0.1 * _stage(steps_done - stage2_start_step, max(num_steps - stage2_start_step, 1))


def _stage(done: int, length: int) -> float:
    warmup = min(2000, length // 20)
    rising = 1 - (1 - min(done, warmup) / warmup) ** 2 if warmup else 1.0
    return min(rising, 0.1 + 0.45 * (1 + math.cos(math.pi * min(done, length) / length)))
