"""From --engine and the drafter flags to a shape. Each flag is obeyed, refused, or said to have no effect."""

import logging
from contextlib import suppress
from dataclasses import MISSING, fields, replace
from typing import Any, TypeVar

import torch

from fms_fsdp.base.loading.adapters import MERGE_IT
from fms_fsdp.base.loading.files import ModelFiles
from fms_fsdp.base.loading.pretrained import load_config
from fms_fsdp.base.trace import FINAL
from fms_fsdp.errors import UserError
from speculator.drafters import FAMILIES, FROM_SCRATCH
from speculator.drafters.draft_vocabulary import weight_sizes
from speculator.drafters.interface import Drafter
from speculator.drafters.llama import Llama
from speculator.engines.support import check_family, check_servable, families_served
from speculator.export.formats.mtp import check_mergeable
from speculator.settings.drafter import DrafterSettings
from speculator.settings.train import TrainConfig

Config = TypeVar("Config", bound=TrainConfig)
log = logging.getLogger(__name__)
DECIDED_BY = {
    "speculator_attention_heads": ["heads", "head_width"],
    "speculator_width": ["width"],
    "n_speculator_heads": ["depth"],
    "sliding_window": ["sliding_window", "sliding_layers"],
}


def new_shape(model_config: Any, config: DrafterSettings) -> Any:
    family = FAMILIES[config.family]
    flags = config if family.reduces_vocabulary else replace(config, draft_vocab_size=0)
    return family.shape_for(model_config, flags)


def every_family_layers(model_config: Any) -> set[int]:
    layers = {FINAL}
    for family in (FAMILIES[name] for name in FROM_SCRATCH):
        with suppress(UserError), torch.device("meta"):  # not every family suits every model
            layers.update(family(family.shape_for(model_config, DrafterSettings())).aux_layers)
    return layers


def as_begun(shape: Any, given: DrafterSettings, trained: dict[str, Any] | None) -> Any:
    """A run keeps what no flag decides, since another release may choose otherwise."""
    names = ["taps", "rope_theta", "inner_width", "key_heads", "causal_layers", "rescaled"]
    names += [name for flag, decided in DECIDED_BY.items() if getattr(given, flag) is None for name in decided]
    # A field that the run does not know has the value that was always meant then.
    own = {field.name: field.default for field in fields(shape) if field.default is not MISSING} | (trained or {})
    kept = {name: own[name] for name in names if trained and name in own and hasattr(shape, name)}
    return replace(shape, **{name: tuple(x) if isinstance(x, list) else x for name, x in kept.items()})


def inherited_shape(drafter: Drafter, given: DrafterSettings, trained: dict[str, Any] | None) -> Any:
    """The drafter's shape, with the changes that its weights allow: another vocabulary, often another depth, and
    fewer layers of a small model."""
    family, shape, trained = type(drafter), drafter.shape, trained or {}
    deeper = replace(shape, depth=trained.get("depth", given.n_speculator_heads or shape.depth))
    if weight_sizes(family, deeper) == weight_sizes(family, shape):
        shape = deeper
    if isinstance(drafter, Llama):
        shape = replace(shape, layers=min(trained.get("layers", given.speculator_layers or shape.layers), shape.layers))
    size = _flags(given, shape.vocab_size).get("draft_vocab_size", shape.draft_vocab_size)
    size = trained.get("draft_vocab_size", size)
    return replace(shape, draft_vocab_size=size) if family.reduces_vocabulary else shape


def unused_flags(given: DrafterSettings, family: str, shape: Any) -> dict[str, Any]:
    """Warn of the flags that belong to other families, and give their defaults."""
    own = {"engine", "drafter", "init_from", *shape.settings()}
    others = (field for field in fields(DrafterSettings) if field.name not in own)
    unused = {field.name: field.default for field in others if getattr(given, field.name) != field.default}
    for name in unused:
        log.warning("--%s has no effect with --drafter=%s.", name, family)
    return unused


def check_obeyed(given: DrafterSettings, family: str, shape: Any, origin: str | None) -> None:
    """`origin` is where the drafter comes from, if it is not new."""
    true, holder = {"drafter": family, **shape.settings()}, origin or f"the {family} drafter"
    faults = [
        f"--{name}={getattr(given, name)} cannot be obeyed, since {holder} has {name}={true[name]}"
        for name, value in _flags(given, shape.vocab_size).items()
        if true.get(name, value) != value and not (name == "speculator_units" and true[name] <= max(value, 64))
    ]
    if faults:
        cure = "train a new drafter, without --init_from or --ckpt_load_path" if origin else "choose another --drafter"
        raise UserError(f"{'; '.join(faults)}. Leave that out, or {cure}.")


def _flags(given: DrafterSettings, vocab_size: int) -> dict[str, Any]:
    """Those that differ from their defaults, with the size that --draft_vocab_size stands for."""
    flags = {f.name: value for f in fields(DrafterSettings) if (value := getattr(given, f.name)) != f.default}
    if "draft_vocab_size" in flags:
        flags["draft_vocab_size"] = min(flags["draft_vocab_size"] or vocab_size, vocab_size)
    return flags


def for_engine(config: Config, quiet: bool = False) -> Config:
    """With the first family that the engine serves for this model and these flags. Needs no weights."""
    if not config.engine or config.init_from:  # which is checked once it has been read
        return config
    model_config = load_config(config.base_name(), config.trust_remote_code)
    if config.drafter:
        return _fitted(config, config.engine, model_config)
    refusals = []
    for family in families_served(config.engine, model_config):
        try:
            fitted = _fitted(replace(config, drafter=family), config.engine, model_config)
        except UserError as error:
            if family != "mtp":  # which most models lack
                refusals.append(error)
        else:
            for refusal in refusals[: not quiet]:
                log.info("Another family was passed over: %s", refusal)
            return fitted
    raise refusals[0]


def _fitted(config: Config, engine: str, model_config: Any) -> Config:
    if engine == "llama.cpp" and config.family == "eagle3":
        if config.fc_norm:
            raise UserError("llama.cpp's EAGLE-3 has no fc_norm. Leave out --fc_norm.")
        config = replace(config, fc_norm=False)
    if engine == "sglang" and config.family == "llama" and ModelFiles.named(config.base_name()).adapted_model():
        raise UserError(f"SGLang serves no llama drafter beside an adapter. {MERGE_IT}")
    check_family(engine, config.family, model_config)
    FAMILIES[config.family].check_model(config.base_name(), model_config)
    if config.family == "mtp":
        check_mergeable(config.base_name(), model_config)
    check_servable(engine, config.family, new_shape(model_config, config), model_config)
    return config
