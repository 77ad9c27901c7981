"""What a run and an update share: the base model as training runs it, the smoke test, and the closing measurement."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fms_fsdp.base.generation import Request, Turn
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.data.prompts import Prompt
from fms_fsdp.mesh import DTYPES, World
from speculator.commands.opening import choose_runner, decodes, describe_base, for_decoding, open_base
from speculator.drafters.interface import Drafter
from speculator.evaluation.closing import Closing
from speculator.server.completions import Server
from speculator.settings.train import TrainConfig
from speculator.training.plan.memory_check import check_memory, needs_blocks
from speculator.training.traces.runner import LocalRunner, Runner

log = logging.getLogger(__name__)
SMOKE_PROMPTS = {"chat": "Give me three tips for making a good chicken soup.", "code": "def bubble_sort(items):\n"}
SMOKE_TOKENS = 100


@dataclass
class Job:
    """The model's blocks load when they are first needed. All ranks make the same calls."""

    config: TrainConfig
    server: Server | None
    world: World

    def __post_init__(self) -> None:
        self.extracts = bool(self.server and self.server.extracts)  # then no block of the model is ever loaded
        self.base = describe_base(self.config, self.world)
        self.runner = choose_runner(self.config, self.server, lambda: self.model, self.world, self.base)
        if self.config.smoke_test not in (None, "none"):
            if self.extracts:
                _smoke_test(self.base, str(self.config.smoke_test), self.runner)
            else:
                self.model  # noqa: B018

    @cached_property
    def model(self) -> BaseModel:
        config = self.config
        if not (needs_blocks(config) or config.server):  # it had looked like a pure replay
            check_memory(config, self.world, blocks=True)
        model = open_base(config, self.world)
        model.share_weights(self.base)
        if config.smoke_test != "none":
            _smoke_test(model, config.smoke_test or "chat", LocalRunner(lambda: model))
        return model

    def measure(
        self, drafter: Drafter, start: Drafter | None, prompts: Mapping[str, list[Prompt]], timed: bool
    ) -> dict[str, Any] | None:
        """On the first rank at least. It ends the job."""
        config, exact = self.config, for_decoding(self.config, self.world)
        if self.extracts:
            closing = Closing(self.base, config.eval_prompts, config.eval_tokens, False, self.runner.generate)
            return closing.measure(drafter, start, prompts)
        if exact.base_dtype and DTYPES[exact.base_dtype] != self.base.embedding.dtype:
            del self.runner  # which frees the model that training used
            vars(self).pop("model", None)
            self.model = open_base(exact, self.world)
        closing = Closing(self.model, config.eval_prompts, config.eval_tokens, timed)
        return closing.measure(drafter, start, prompts) if decodes(self.model) else None


def _smoke_test(base: BaseDescription, kind: str, runner: Runner) -> None:
    prompt = Prompt.from_text(SMOKE_PROMPTS[kind]).tokens(base.tokenizer, raw=kind == "code")
    turn = Turn(prompt, min(SMOKE_TOKENS, base.context_length - len(prompt)), temperature=0)
    trace = runner.generate([Request([turn], [0])], (), top_k=1)
    answer = base.tokenizer.decode(trace.tokens[trace.mask].tolist(), skip_special_tokens=True)
    log.info("Smoke test: %s\n%s\n", SMOKE_PROMPTS[kind], answer)
