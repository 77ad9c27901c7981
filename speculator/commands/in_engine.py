"""What `train` and `plan` do in the engine that --engine names, where that can be started."""

import logging
from dataclasses import fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fms_fsdp.data.prompts import read_prompts
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from speculator.drafters.stored import Speculator
from speculator.engines import SERVERS
from speculator.evaluation.measure import BUILT_IN_PROMPTS
from speculator.evaluation.stored_figures import Forecast
from speculator.settings.commands import TuneConfig
from speculator.settings.drafter import LONG_DEPTH
from speculator.settings.model import ChatSettings, EngineSettings
from speculator.settings.train import TrainConfig
from speculator.training.plan.choice import Config, Option, options_for
from speculator.training.plan.drafter_flags import for_engine
from speculator.training.plan.estimate import Estimate
from speculator.training.plan.forecast import Rates
from speculator.training.plan.recipes import with_defaults
from speculator.training.start import choose_start
from speculator.tuning.candidates import OWN_HEAD, candidate_of
from speculator.tuning.forecast import forecast
from speculator.tuning.process import EngineFailure
from speculator.tuning.setup import Setup
from speculator.tuning.tuner import rounds_of
from speculator.tuning.work_folder import downloaded

log = logging.getLogger(__name__)
# An option is timed in the engine if its speed-up is thought to be this share of the best one's.
CONTENDING = 0.85


def tuning_of(config: TrainConfig) -> TuneConfig | None:
    """The flags of the `tune` that goes with this run, if its engine is at hand.

    Unless a flag asks for it, none is started beside the user's own server.
    """
    if config.engine not in SERVERS or not (config.asks_for_engine or (config.evaluate and not config.server)):
        return None
    shared = {
        field.name: getattr(config, field.name) for kind in (ChatSettings, EngineSettings) for field in fields(kind)
    }
    tuning = TuneConfig(
        engine=str(config.engine),
        model_path=config.base_name(),
        trust_remote_code=config.trust_remote_code,
        max_new_tokens=config.eval_tokens,
        minutes=config.tune_minutes,
        **shared,
    )
    try:
        Setup(tuning, config.tokenizer_path)
    except UserError as error:
        if config.asks_for_engine:
            raise
        log.info("Its speed in the engine will not be measured: %s", error)
        return None
    for name in config.candidates:
        downloaded(name)  # a wrong name is refused before the training, and not after it
    return tuning


def choose(
    given: Config, tuning: TuneConfig | None, estimate: Estimate, rates: Rates, place: Path | None = None
) -> tuple[Config, Forecast | None]:
    """The settings with the drafter that should make the engine fastest, and its forecast if the engine is at hand."""
    world, options = estimate.world, options_for(given, estimate, rates)
    if not options:
        usual = for_engine(given, quiet=True)
        return usual, forecast_for(usual, tuning, world, place) if tuning else None
    rated: list[tuple[tuple[float, int], Option, Forecast | None]] = []
    enough = CONTENDING * max(1, *(option.best()[0] for option in options))
    for option in options:
        if tuning and (option is options[0] or option.best()[0] >= enough):
            config = replace(option.config, n_speculator_heads=given.n_speculator_heads or LONG_DEPTH)
            # Only the usual family must run: an engine may be too old for another.
            if result := forecast_for(config, tuning, world, place, is_needed=option is options[0]):
                rated.append((option.best(result.step_cost), option, result))
    rated = rated or [(option.best(), option, None) for option in options]
    # Where none pays, the least harmful is no reason to leave the first.
    (_, depth), option, result = max(rated, key=lambda entry: max(entry[0][0], 1))
    chosen: Any = replace(option.config, n_speculator_heads=given.n_speculator_heads or depth)
    layers = f" of {chosen.speculator_layers} layers" if chosen.speculator_layers else ""
    log.info(
        "For %s the drafter is %s%s, with %d drafts. That suits this budget and %s.",
        chosen.engine,
        chosen.family,
        layers,
        chosen.n_speculator_heads,
        "what a step was measured to cost" if result else "what a step usually costs",
    )
    return chosen, result


def forecast_for(
    config: TrainConfig, tuning: TuneConfig, world: World, place: Path | None = None, is_needed: bool = True
) -> Forecast | None:
    """Its files are temporary, in `place`. An engine that fails is an error only if a flag asked for it."""
    log.info("Timing an untrained drafter in %s, for a forecast.", SERVERS[tuning.engine].title)
    with TemporaryDirectory(prefix=".forecast.", suffix=".partial", dir=place) as temporary:
        setup = Setup(replace(tuning, work_path=temporary), config.tokenizer_path)
        # The drafter's size depends on the device that trains it, though the engine is to have all of that one.
        start = choose_start(setup.base, with_defaults(config, world), config)
        if start.family == "mtp":
            draft = OWN_HEAD.first
        else:
            speculator = Speculator.trained_on(setup.base, start.untrained(setup.base), config.tokenizer_path)
            speculator.trust_remote_code = config.trust_remote_code
            draft = candidate_of(speculator, "", setup.engine, setup.work).first
        rounds = rounds_of(read_prompts(str(BUILT_IN_PROMPTS)), 1)
        try:
            return forecast(setup.deployment(), replace(draft, tokens=start.shape.depth), rounds)
        except EngineFailure as failure:
            if config.asks_for_engine and is_needed:
                raise UserError(f"{failure.cause} Check --engine_command and --served_model.") from None
            log.warning("There is no forecast for %s. %s", start.family, failure.cause)
            return None
