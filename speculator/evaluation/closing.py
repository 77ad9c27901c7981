"""The evaluation that closes a training run."""

from dataclasses import replace
from typing import Any

from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.data.prompts import read_prompts
from fms_fsdp.folders import write_json
from fms_fsdp.mesh import World
from speculator.decoding.decoder import Sampling, speculative_strategy
from speculator.decoding.drafting import Strategy
from speculator.decoding.frozen_drafter import FrozenDrafter
from speculator.drafters.interface import Drafter
from speculator.drafters.model_card import FIGURES
from speculator.drafters.stored import Speculator, write_speculator
from speculator.evaluation import measure
from speculator.evaluation.answers import Generate
from speculator.storage.run_folder import RunFolder


def evaluate_run(
    base: BaseDescription,
    speculator: Speculator,
    folder: RunFolder,
    world: World,
    max_prompts: int,
    max_new_tokens: int,
    timed: bool,
    served: Generate | None = None,
) -> None:
    """Measure the speculator, and record the figures. Every rank calls this.

    `base` is the loaded model, unless a server generates the answers, through `served`.
    """
    prompts = read_prompts(str(measure.BUILT_IN_PROMPTS), limit=max_prompts)
    sampling = Sampling(max_new_tokens)

    def untimed(drafter: Drafter) -> dict[str, Any]:
        """With no forward pass to time, the tree is as large as a chain."""
        strategy = Strategy(FrozenDrafter(drafter, base), lookup=True, costs=[1.0] * (drafter.shape.depth + 1))
        return measure.evaluate(base, strategy, prompts, sampling, timed=False, served=served)

    if served or not isinstance(base, BaseModel):
        result = untimed(speculator.drafter)
    elif world.leader or base.layout.lockstep:
        if timed:
            result = measure.evaluate(base, speculative_strategy(base, speculator.drafter), prompts, sampling)
        else:
            result = untimed(speculator.drafter)
    else:
        return
    if (shipped := speculator.drafter.pretrained(base, speculator.drafter.shape)) is not None:
        result["chain_acceptance_length_before"] = untimed(shipped)["chain_acceptance_length"]
    if world.leader:
        write_json(folder.evaluation, result)
        figures = speculator.figures | {key: result[key] for key in FIGURES}
        write_speculator(replace(speculator, figures=figures), folder.speculator)
