"""`speculator evaluate`: measure a speculator on prompts."""

from fms_fsdp.data.prompts import read_prompts
from fms_fsdp.folders import write_json
from fms_fsdp.mesh import join_world
from speculator.commands.opening import decodes, open_speculator
from speculator.commands.outputs import output_file
from speculator.decoding.decoder import speculative_strategy
from speculator.decoding.model_sampling import sampling_for
from speculator.evaluation import measure
from speculator.evaluation.sections import summary
from speculator.evaluation.stored_figures import is_evaluation
from speculator.settings.commands import EvaluateConfig


def evaluate(config: EvaluateConfig) -> None:
    prompts = read_prompts(config.prompts or str(measure.BUILT_IN_PROMPTS), config.col_name, config.max_prompts)
    output = output_file(config.output, is_evaluation) if config.output else None
    with join_world(config.device) as world:
        base, speculator = open_speculator(config, world)
        if decodes(base):
            strategy = speculative_strategy(base, speculator.drafter, config.tree_size, config.draft_tokens)
            result = measure.evaluate(
                base, strategy, prompts, sampling_for(config, base.name), config.raw, config.timed
            )
            if world.leader:
                print(summary(result))
                if output:
                    write_json(output, result)
