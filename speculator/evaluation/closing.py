"""The evaluation that closes a training run."""

from dataclasses import replace
from functools import partial
from typing import Any

from fms_fsdp.base.generation import generate
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.data.prompts import read_prompts
from fms_fsdp.folders import write_json
from fms_fsdp.mesh import World
from speculator.decoding.decoder import Sampling, speculative_strategy
from speculator.decoding.drafting import FrozenDrafter, Strategy
from speculator.drafters.interface import Drafter
from speculator.drafters.model_card import FIGURES
from speculator.drafters.stored import Speculator, write_speculator
from speculator.evaluation import measure
from speculator.evaluation.answers import Generate, untimed_answers
from speculator.evaluation.text_report import summary
from speculator.storage.run_folder import RunFolder


def evaluate_run(
    base: BaseDescription,
    speculator: Speculator,
    folder: RunFolder,
    world: World,
    max_prompts: int,
    max_new_tokens: int,
    served: Generate | None = None,
) -> None:
    """Measure the speculator, and record and print the figures. Every rank calls this.

    `base` is the loaded model, unless a server generates the answers, through `served`.
    """
    prompts = read_prompts(str(measure.BUILT_IN_PROMPTS), limit=max_prompts)
    sampling = Sampling(max_new_tokens)

    def untimed(generator: Generate, drafter: Drafter) -> dict[str, Any]:
        strategy = Strategy(FrozenDrafter(drafter, base), lookup=True, costs=[1.0] * (drafter.shape.depth + 1))
        answer = partial(untimed_answers, generator, base.config.vocab_size)
        return measure.measure_answers(base, strategy, answer, prompts, sampling)

    if served:
        result = untimed(served, speculator.drafter)
    else:
        assert isinstance(base, BaseModel)
        if not (world.leader or base.layout.lockstep):
            return
        served = partial(generate, base)
        result = measure.evaluate(base, speculative_strategy(base, speculator.drafter), prompts, sampling)
    if (shipped := speculator.drafter.pretrained(base, speculator.drafter.shape)) is not None:
        result["chain_acceptance_length_before"] = untimed(served, shipped)["chain_acceptance_length"]
    if world.leader:
        write_json(folder.evaluation, result)
        write_speculator(replace(speculator, figures={key: result[key] for key in FIGURES}), folder.speculator)
        print(summary(result))
