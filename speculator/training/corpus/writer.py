"""Having the base model generate its own training corpus."""

from collections.abc import Sequence
from pathlib import Path

from fms_fsdp.backends.devices import free_memory
from fms_fsdp.backends.x86.linear import BYTES_IN_A_WEIGHT, GROUP
from fms_fsdp.base.generation import Enough, Finished
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.errors import UserError
from speculator.training.corpus.examples import Examples
from speculator.training.corpus.prompts import TOP_K, CorpusPrompts, longest_chat
from speculator.training.plan.run_plan import Plan
from speculator.training.traces.runner import LocalRunner, Runner
from speculator.training.traces.texts import Text

# The weights in 8 bits must leave so much for a batch.
LEAST_BATCH_BYTES = 2e9


class OwnText(Text):
    title = "Generating the corpus"

    def __init__(self, base: BaseDescription, runner: Runner, plan: Plan, folder: Path) -> None:
        self.folder, self.runner, config = folder, _writing_runner(runner, plan), plan.config
        self.in_8_bits = bool(config.corpus_int8) and self.runner is not runner
        examples = Examples.read(config)
        self.prompts = CorpusPrompts(base, config.answer_length, config.seed, config.answer_temperature, examples)
        self.longest_row = min(
            longest_chat(config.answer_length, examples.longest(base.tokenizer)), base.context_length
        )

    def make(self, rows: range, layers: Sequence[int], finished: Finished, enough: Enough | None) -> None:
        self.runner.generate_each(list(map(self.prompts.request, rows)), finished, layers, TOP_K, enough=enough)


def _writing_runner(exact: Runner, plan: Plan) -> Runner:
    """The model in 8 bits, if the run takes it. A run decides once, so that a lost shard is written as it was."""
    if not isinstance(exact, LocalRunner):
        return exact
    is_new = not (plan.record.rounds or "corpus_tokens" in plan.record.facts or plan.record.extensions)
    rounded = LocalRunner(lambda: exact.model.in_8_bits())
    if is_new and plan.config.corpus_int8 is None:
        plan.resolve(corpus_int8=plan.budgeted and _has_room(exact.model) and rounded.model is not exact.model)
    elif is_new and plan.config.corpus_int8 and rounded.model is exact.model:
        raise UserError(
            "--corpus_int8 cannot be used with this model here. It needs an unsharded model whose width is a "
            f"multiple of {GROUP}, our CPU kernels, and AVX2 or AVX512-VNNI without AMX. Leave the flag out."
        )
    return rounded if plan.config.corpus_int8 else exact


def _has_room(model: BaseModel) -> bool:
    needed = BYTES_IN_A_WEIGHT * sum(weight.numel() for weight in model.module.parameters()) + LEAST_BATCH_BYTES
    return needed < free_memory(model.device, model.layout.world.ranks_per_node)
