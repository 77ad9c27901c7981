"""The evaluation that closes a training run: on any held-out conversations of the user's, and beside its start."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.data.prompts import Prompt, read_prompts
from fms_fsdp.folders import write_json
from speculator.decoding.decoder import Sampling, speculative_strategy
from speculator.decoding.drafting import Strategy
from speculator.decoding.frozen_drafter import FrozenDrafter
from speculator.drafters.interface import Drafter
from speculator.drafters.model_card import FIGURES
from speculator.drafters.stored import Speculator, write_speculator
from speculator.evaluation import measure
from speculator.evaluation.answers import Generate
from speculator.evaluation.comparison import BUILT_IN, LOOKUP, START
from speculator.storage.run_folder import RunFolder

# Unless --eval_prompts says otherwise. A comparison needs more than a timing can afford.
FEW_PROMPTS, CONVERSATIONS = 16, 64


@dataclass(frozen=True)
class Closing:
    """`base` is the loaded model, unless a server generates the answers, through `served`."""

    base: BaseDescription
    max_prompts: int | None
    max_new_tokens: int
    timed: bool
    served: Generate | None = None

    def measure(self, drafter: Drafter, start: Drafter | None, prompts: Mapping[str, list[Prompt]]) -> dict[str, Any]:
        """The figures are of the first of these sets of prompts. The others, and the built-in ones, are compared."""
        sets = {name: own[: self.max_prompts or CONVERSATIONS] for name, own in prompts.items() if own}
        if start or not sets:
            sets[BUILT_IN] = read_prompts(str(measure.BUILT_IN_PROMPTS), limit=self.max_prompts or FEW_PROMPTS)
        base, sampling, first = self.base, Sampling(self.max_new_tokens), next(iter(sets))
        if isinstance(base, BaseModel):
            base = base.seeing(any(prompt.has_images for own in sets.values() for prompt in own))
        timed = self.timed and not self.served and isinstance(base, BaseModel)
        # With no forward pass to time, the tree is as large as a chain.
        strategy = Strategy(FrozenDrafter(drafter, base), lookup=True, costs=[1.0] * (drafter.shape.depth + 1))
        baselines = {START: FrozenDrafter(start, base).unrounded} if start else {}
        results = {
            name: measure.evaluate(base, strategy, own, sampling, False, False, self.served, baselines, name)
            for name, own in sets.items()
            if start or name != BUILT_IN or not timed
        }
        comparisons = [each for result in results.values() for each in result["comparisons"]]
        if timed and isinstance(base, BaseModel):
            few = sets[first][: self.max_prompts or FEW_PROMPTS]
            results[first] = measure.evaluate(base, speculative_strategy(base, drafter), few, sampling, on=first)
        result = results[first] | {
            "comparisons": [x for x in comparisons if x["on"] == first or x["baseline"] != LOOKUP]
        }
        if start and comparisons[0]["prompts"] == result["prompts"]:
            result["chain_acceptance_length_before"] = comparisons[0]["baseline_acceptance_length"]
        if first != BUILT_IN:  # a report gets passed around, so the users' text stays out of it
            result["answers"] = results[BUILT_IN]["answers"] if BUILT_IN in results else []
            result["mismatch_list"] = [each | {"prompt": f"one of the {first}"} for each in result["mismatch_list"]]
        return result


def record_evaluation(result: dict[str, Any], speculator: Speculator, folder: RunFolder) -> None:
    write_json(folder.evaluation, result)
    figures = speculator.figures | {key: result[key] for key in FIGURES}
    write_speculator(replace(speculator, figures=figures), folder.speculator)
