"""fms-fsdp's learning rate for speculators: two stages, each a warm-up into a cosine."""

import math


def rate_factor(steps_done: int, stage2_start_step: int, num_steps: int) -> float:
    """The share of the peak rate for the next step. Stage 2 runs at a tenth of stage 1."""
    if stage2_start_step and steps_done <= stage2_start_step:
        return _stage(steps_done, stage2_start_step)
    return 0.1 * _stage(steps_done - stage2_start_step, max(num_steps - stage2_start_step, 1))


def _stage(done: int, length: int) -> float:
    warmup = min(2000, length // 20)
    rising = 1 - (1 - min(done, warmup) / warmup) ** 2 if warmup else 1.0
    return min(rising, 0.1 + 0.45 * (1 + math.cos(math.pi * min(done, length) / length)))
