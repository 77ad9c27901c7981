"""The family, size and depth that will make an engine fastest, from the run's budget and the cost of a step there."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from fms_fsdp.errors import UserError
from speculator.drafters import BLOCK_DRAFTERS, FAMILIES
from speculator.settings.drafter import LONG_DEPTH
from speculator.settings.train import TrainConfig
from speculator.training.plan.course import MOST_EPOCHS
from speculator.training.plan.drafter_flags import Config, for_engine, new_shape
from speculator.training.plan.estimate import Estimate
from speculator.training.plan.forecast import Rates
from speculator.training.plan.recipes import with_defaults

StepCosts = Callable[[int], float]  # of a step with so many drafts, in plain steps
# By kind and layers: the drafts accepted of seven, at some budgets. docs/drafters.md says where each point is from.
ACCEPTED = {
    ("eagle3", 1): {3e5: 0.83, 5e6: 1.3, 1e10: 1.66},
    ("block", 2): {3e5: 0.48, 1e8: 1.15, 1e10: 2.11},
    ("block", 5): {3e5: 0.4, 1e8: 1.07, 1e10: 2.72},
}
# Those of block drafters have a wide gap, so such a one must be expected to win by this factor.
DOUBT = 1.15
DEPTHS = {"eagle3": (3, 5, 7), "block": (3, 7, 15)}
# The first `k` drafts are all accepted as often as the first alone, to the power of `k` to this power.
PERSISTENCE = 0.75
# What verifying one more draft adds to a step, unless it is measured: where it is bound by memory, and on a CPU.
VERIFYING, VERIFYING_ON_A_CPU = 0.01, 0.15
BYTES_IN_A_TOKEN = 4


@dataclass(frozen=True)
class Option:
    """A family and size."""

    config: TrainConfig
    accepted: float  # of seven drafts, once it is trained
    depths: tuple[int, ...]
    assumed_costs: StepCosts

    def best(self, costs: StepCosts | None = None) -> tuple[float, int]:
        """The speed-up to expect, and the depth that gives it."""
        cost, doubt = costs or self.assumed_costs, DOUBT if self.config.family in BLOCK_DRAFTERS else 1
        return max((acceptance_length(self.accepted, depth) / cost(depth) / doubt, depth) for depth in self.depths)


def acceptance_length(accepted: float, depth: int) -> float:
    firsts = np.linspace(0, 1, 101)[:, None]
    sums = (firsts ** np.arange(1, max(depth, LONG_DEPTH) + 1) ** PERSISTENCE).cumsum(axis=1)
    return 1 + float(np.interp(accepted, sums[:, LONG_DEPTH - 1], sums[:, depth - 1]))


def families_to_choose_from(given: Config) -> list[Config]:
    """The engine's usual one first."""
    found = [for_engine(given, quiet=True)]
    if found[0].drafter == "eagle3" and not (given.drafter or given.ckpt_load_path):
        with suppress(UserError):
            found.append(for_engine(replace(given, drafter="dspark")))
    return found


def options_for(given: TrainConfig, estimate: Estimate, rates: Rates) -> list[Option]:
    """Those that the flags leave open. None for a family, or a start, that has nothing to choose."""
    if not given.engine or given.init_from or given.ckpt_load_path:
        return []
    options, budget = [], np.log(budget_tokens(estimate, rates))
    for config in families_to_choose_from(given):
        kind = "block" if config.family in BLOCK_DRAFTERS else config.family
        sizes = [layers for known, layers in ACCEPTED if known == kind]
        for layers in [given.speculator_layers] if given.speculator_layers and sizes else sizes:
            points = ACCEPTED[kind, min(sizes, key=lambda size: abs(size - layers))]
            accepted = float(np.interp(budget, np.log([*points]), [*points.values()]))
            sized = replace(config, speculator_layers=layers) if len(sizes) > 1 else config
            most = given.n_speculator_heads  # an engine may draft fewer than were trained
            depths = (*(depth for depth in DEPTHS[kind] if depth < most), most) if most else DEPTHS[kind]
            options.append(Option(sized, accepted, depths, _assumed_costs(sized, estimate)))
    return options


def budget_tokens(estimate: Estimate, rates: Rates) -> float:
    """What the base model could read in the run's time, or in four epochs of its text if that is less."""
    config = estimate.config
    if config.num_steps:
        tokens = float(config.num_steps * config.global_batch_size * config.seq_length)
    else:
        tokens = 60 * (config.minutes or 0) * estimate.world.size * rates.flops / (2 * estimate.active)
    text = config.corpus_tokens or tokens
    if config.data_path and (path := Path(config.data_path).expanduser()).exists():
        text = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()) / BYTES_IN_A_TOKEN
    return max(min(tokens, MOST_EPOCHS * text), 1)


def _assumed_costs(config: TrainConfig, estimate: Estimate) -> StepCosts:
    """A pass takes the time to read its weights, and that of one of the base model's layers to start."""
    with torch.device("meta"):
        drafter = FAMILIES[config.family](new_shape(estimate.model, with_defaults(config, estimate.world)))
    shape = drafter.shape
    weights = sum(x.numel() for x in drafter.parameters() if len(x) != shape.vocab_size)
    weights += shape.draft_vocab_size * shape.width
    one_pass = weights / (estimate.active + estimate.in_head) + 1 / estimate.model.num_hidden_layers
    on_a_cpu = config.engine == "llama.cpp" and estimate.backend.is_compute_bound
    each = (VERIFYING_ON_A_CPU if on_a_cpu else VERIFYING) + one_pass * (config.family not in BLOCK_DRAFTERS)
    return lambda depth: 1 + each * depth + one_pass * (config.family in BLOCK_DRAFTERS)
