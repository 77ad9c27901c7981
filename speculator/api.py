"""The Python interface. Keyword settings are the flags of the command of the same name."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from fms_fsdp.backends.devices import pick_device
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.module_outputs import capture as capture_modules
from fms_fsdp.data.prompts import Prompt
from fms_fsdp.errors import NotBetter, UserError
from fms_fsdp.isolation import Turns, torch_defaults
from fms_fsdp.mesh import World, join_world
from fms_fsdp.options import parse, read_values
from speculator.commands.opening import open_base, open_speculator
from speculator.commands.train import train as run_training
from speculator.decoding.decoder import Sampling, decode, speculative_strategy, tokens_of
from speculator.decoding.drafting import Strategy
from speculator.decoding.hook import GenerateHook
from speculator.decoding.model_sampling import sampling_for
from speculator.evaluation.measure import evaluate
from speculator.settings.commands import DecodeSettings
from speculator.settings.model import ModelSettings
from speculator.settings.train import PRESETS, TrainConfig
from speculator.settings.unused import without_unused
from speculator.storage.run_folder import RunFolder
from speculator.training.plan.resume import with_forgotten

log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]


class Decoder:
    """A base model with its speculator, as `load` gives it."""

    def __init__(self, base: BaseModel, strategy: Strategy, config: DecodeSettings) -> None:
        self._turns = Turns()
        self._base, self._strategy, self._config = base, strategy, config

    def generate(self, prompt: str, **sampling: float) -> str:
        """The model's answer. `sampling` overrides the settings given to `load`."""
        with self._turns.take():
            tokens = Prompt.from_text(prompt).tokens(self._base.tokenizer, self._config.raw)
            passes = decode(self._base, self._strategy, tokens, self._sampling(sampling))
            return self._base.tokenizer.decode(tokens_of(passes), skip_special_tokens=True)

    def evaluate(self, prompts: Sequence[str], **sampling: float) -> dict[str, Any]:
        """The figures that `speculator evaluate --output` writes."""
        with self._turns.take():
            return evaluate(self._base, self._strategy, _prompts(prompts), self._sampling(sampling), self._config.raw)

    def _sampling(self, given: dict[str, float]) -> Sampling:
        known = [field.name for field in fields(Sampling)]
        if unknown := given.keys() - known:
            raise UserError(f"{unknown.pop()} cannot be set here; {', '.join(known)} can.")
        return sampling_for(replace(self._config, **read_values(DecodeSettings, given)), self._base.name)


@torch_defaults()
def train(model_path: PathLike, **settings: Any) -> Path:
    """Train, resume or update, and return the run folder. For several ranks, start your script with torchrun."""
    flags = read_values(TrainConfig, {"model_path": model_path, **settings}, PRESETS)
    config = _alone(TrainConfig(**with_forgotten(flags)))
    try:
        return run_training(config).path
    except NotBetter as verdict:
        log.warning("%s", verdict)
        return RunFolder.of(config).path


@torch_defaults()
def load(speculator_path: PathLike, **settings: Any) -> Decoder:
    """A speculator and its base model, ready to decode in this process."""
    config = _alone(parse(DecodeSettings, {"speculator_path": speculator_path, **settings}))
    base, speculator = open_speculator(config, World(pick_device(config.device)))
    return Decoder(base, speculative_strategy(base, speculator.drafter, config.tree_size, config.draft_tokens), config)


def custom_generate(speculator_path: PathLike, tree_size: int | None = None) -> Callable[..., Tensor]:
    """Our decoder, for transformers' `model.generate(..., custom_generate=...)`."""
    return GenerateHook(os.fspath(speculator_path), tree_size)


@torch_defaults()
def capture(
    model_path: PathLike,
    prompts: Sequence[str],
    modules: Sequence[str],
    edit: Callable[[str, Tensor], Tensor | None] | None = None,
    raw: bool = False,
    **settings: Any,
) -> dict[str, list[Tensor]]:
    """Each module's output for each prompt. What `edit(name, output)` returns takes that output's place."""
    config = _alone(parse(ModelSettings, {"model_path": model_path, **settings}))
    with join_world(config.device) as world:
        base = open_base(config, world)
        tokens = [prompt.tokens(base.tokenizer, raw) for prompt in _prompts(prompts)]
        return capture_modules(base, tokens, list(modules), edit)


def _prompts(texts: Sequence[str]) -> list[Prompt]:
    if isinstance(texts, str) or not texts:
        raise UserError("`prompts` must be a list of one or more texts.")
    return [Prompt.from_text(text) for text in texts]


def _alone(config: Any) -> Any:
    if config.nproc > 1:
        raise UserError("nproc belongs to the command line. Start your script with torchrun to use several ranks.")
    return without_unused(config)
