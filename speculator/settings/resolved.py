"""The settings of a run once the unset ones have values, as types that say which do."""

from dataclasses import dataclass
from typing import TypeVar

from fms_fsdp.options import fields
from speculator.settings.train import TrainConfig

Config = TypeVar("Config", bound=TrainConfig)


@dataclass(frozen=True, kw_only=True)
class Resolved(TrainConfig):
    """With all that follows from the recipe, the device and the ranks."""

    model_path: str
    recipe: str
    sharding_strategy: str
    tp_size: int
    answer_length: int
    generation_batch_size: int
    validation_share: float
    seq_length: int
    draft_vocab_size: int
    batch_size: int
    global_batch_size: int
    stage2_batch_size: int
    stage2_prompt_length: int
    stage2_seq_length: int
    optimizer: str


@dataclass(frozen=True, kw_only=True)
class Scheduled(Resolved):
    """And with what depends on the drafter and on timing it."""

    num_steps: int
    stage2_start_step: int
    learning_rate: float
    checkpoint_interval: int
    report_interval: int


def narrowed(config: TrainConfig, kind: type[Config]) -> Config:
    """The same settings as a `kind`, all of whose own fields must have been filled."""
    values = {field.name: getattr(config, field.name) for field in fields(kind)}
    unset = [name for name in kind.__annotations__ if values[name] is None]
    assert not unset, f"{unset} have no value yet"
    return kind(**values)
