"""`speculator evaluate`: measure a speculator on prompts, alone or beside another."""

from functools import partial

from fms_fsdp.data.prompts import read_prompts
from fms_fsdp.errors import NotBetter
from fms_fsdp.folders import write_json
from fms_fsdp.mesh import join_world
from speculator.commands.opening import decodes, open_speculator
from speculator.commands.outputs import output_file
from speculator.decoding.decoder import speculative_strategy
from speculator.decoding.frozen_drafter import FrozenDrafter
from speculator.decoding.model_sampling import sampling_for
from speculator.evaluation import measure
from speculator.evaluation.comparison import Comparison
from speculator.evaluation.sections import summary
from speculator.evaluation.stored_figures import is_evaluation
from speculator.settings.commands import EvaluateConfig
from speculator.storage.locate import check_fit, find_speculator, local_folder


def evaluate(config: EvaluateConfig) -> None:
    prompts = read_prompts(
        config.prompts or str(measure.BUILT_IN_PROMPTS), config.col_name, config.max_prompts, config.fetch_images
    )
    output = output_file(config.output, is_evaluation) if config.output else None
    if config.baseline:
        local_folder(config.baseline)  # a wrong name is refused before the model loads
    timed = not config.baseline if config.timed is None else config.timed
    with join_world(config.device) as world:
        base, speculator = open_speculator(config, world)
        base, baselines = base.seeing(any(prompt.has_images for prompt in prompts)), {}
        if config.baseline:
            check_fit(other := find_speculator(config.baseline, base), base)
            baselines[config.baseline] = FrozenDrafter(other.drafter, base, config.draft_tokens).unrounded
        if not decodes(base):
            return
        strategy = speculative_strategy(base, speculator.drafter, config.tree_size, config.draft_tokens)
        measured = partial(measure.evaluate, base, strategy, prompts, sampling_for(config, base.name), config.raw)
        result = measured(timed, baselines=baselines)
        if timed and baselines:
            result["comparisons"] = measured(False, baselines=baselines)["comparisons"]
    if world.leader:
        print(summary(result))
        if output:
            write_json(output, result)
        if baselines and not (against := Comparison(**result["comparisons"][0])).better:
            raise NotBetter(f"It is not shown to be better than {config.baseline}: {against.verdict}.")
