"""The drafter settings that follow from `--engine`."""

import logging
from dataclasses import replace
from typing import Any, TypeVar

from fms_fsdp.base.loading.pretrained import load_config
from fms_fsdp.errors import UserError
from speculator.drafters import FAMILIES
from speculator.export.engines import check_family, check_servable, families_served
from speculator.export.formats.merged_adapter import check_mergeable
from speculator.settings.train import TrainConfig
from speculator.training.plan.drafter_flags import new_shape

Config = TypeVar("Config", bound=TrainConfig)
log = logging.getLogger(__name__)


def for_engine(config: Config) -> Config:
    """With the best family that the engine serves for this model and these flags. Needs no weights."""
    if not config.engine:
        return config
    model_config = load_config(config.base_name(), config.trust_remote_code)
    if config.init_from:  # which is checked once it has been read
        return config
    return (_fitted if config.drafter else _best)(config, config.engine, model_config)


def _best(config: Config, engine: str, model_config: Any) -> Config:
    refusals = []
    for family in families_served(engine, model_config):
        try:
            fitted = _fitted(replace(config, drafter=family), engine, model_config)
        except UserError as error:
            if family != "mtp":  # which most models lack
                refusals.append(error)
        else:
            log.info("For %s, the drafter is %s.", engine, family)
            for refusal in refusals:
                log.info("Another family was passed over: %s", refusal)
            return fitted
    raise refusals[0]


def _fitted(config: Config, engine: str, model_config: Any) -> Config:
    if engine == "llama.cpp" and config.family == "eagle3":
        if config.fc_norm:
            raise UserError("llama.cpp's EAGLE-3 has no fc_norm. Leave out --fc_norm.")
        config = replace(config, fc_norm=False)
    check_family(engine, config.family, model_config)
    FAMILIES[config.family].check_model(config.base_name(), model_config)
    if config.family == "mtp":
        check_mergeable(config.base_name(), model_config)
    check_servable(engine, config.family, new_shape(model_config, config), model_config)
    return config
