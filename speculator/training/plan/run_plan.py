"""The values chosen for the settings that the user left unset. They are saved, so that a resume follows them."""

import logging
from dataclasses import replace
from typing import Any

from fms_fsdp.data.prompts import Prompt
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from speculator.settings.train import MINUTES, TrainConfig
from speculator.storage.plan_file import (
    ASKED,
    Extension,
    PlanRecord,
    Position,
    course_as_text,
    follow_course,
    read_plan,
    saved_settings,
    write_plan,
)
from speculator.storage.run_folder import RunFolder
from speculator.training.plan.clock import Clock
from speculator.training.plan.recipes import fill, recipe_values, with_defaults
from speculator.training.plan.resume import OF_THE_TEXT, RULES, as_stored, bound_names, changes, kept

log = logging.getLogger(__name__)
DATA = "the data (a hash of it and its mixture)"
STEP_COUNTS = "num_steps", "stage2_start_step"
# An extension chooses these anew.
COUNTS = *STEP_COUNTS, "corpus_tokens", "replay_tokens", "report_interval", "checkpoint_interval"


class Plan:
    """`config` holds what the user gave, then what an earlier start of this run chose, then what this one chooses."""

    def __init__(self, given: TrainConfig, folder: RunFolder, world: World, reasons: bool = False) -> None:
        self.folder, self.world = folder, world
        self.held_out: list[Prompt] = []  # of the user's conversations, once the data is ready
        record = world.from_leader(read_plan(folder))  # every rank reads it, so that a refusal is everyone's
        self.has_weights = world.any(folder.has_weights(record.run_id))
        if not world.any(self.has_weights or folder.has_text()):
            record = PlanRecord(record.run_id)  # nothing has been made by the earlier plan
        self.record, self.clock = record, Clock(record, world)
        if given.course and not (record.rounds or record.paces or self.has_weights):
            follow_course(record, given.course, given)
        given = replace(given, course=None)

        given = self._without_own_counts(given)
        in_force = record.chosen | (
            record.settings or world.from_leader(saved_settings(folder) if self.has_weights else {})
        )
        extensions = len(record.extensions)
        given = self._extend_if_asked(given) if record.finished else self._within_the_plan(given)
        has_more_steps = (given.num_steps or 0) > (in_force.get("num_steps") or 0)
        self._check_settings(given, in_force, extending=has_more_steps or len(record.extensions) > extensions)
        if given.minutes and given.num_steps:
            log.warning("--minutes has no effect with --num_steps. Give --num_steps=none for a time budget.")
        if given.stage2_share is not None and given.stage2_start_step is not None:
            log.warning("--stage2_share has no effect with --stage2_start_step.")
        self.given = given
        self.budgeted = given.num_steps is None
        self.config = with_defaults(self._with_earlier_choices(given), world, reasons)
        # An earlier release chose its counts once, and an extension by --corpus_tokens follows from the old ones.
        self.is_timed = self.budgeted and (self.config.num_steps is None or bool(record.paces))
        self.fixed_stage1 = given.stage2_start_step if self.is_timed else self.config.stage2_start_step

    def _without_own_counts(self, given: TrainConfig) -> TrainConfig:
        """A count of ours that has come back through --config, or that an extension replaced, is no request."""
        own = [self.record.chosen, *(extension.replaced for extension in self.record.extensions)]
        own += map(vars, self.record.paces if self.record.minutes else ())
        unset: dict[str, Any] = {name: None for name in COUNTS if any(getattr(given, name) == x.get(name) for x in own)}
        return replace(given, **unset)

    def _within_the_plan(self, given: TrainConfig) -> TrainConfig:
        """An unfinished run keeps its size."""
        planned: dict[str, Any] = {
            "minutes": self.record.minutes,
            "corpus_tokens": self.record.facts.get("corpus_tokens"),
        }
        for name, size in planned.items():
            if size and getattr(given, name) not in (None, size):
                log.warning("This run goes on with its planned --%s=%.12g. Once it ends, more extend it.", name, size)
                given = replace(given, **{name: size})
        return given

    def _extend_if_asked(self, given: TrainConfig) -> TrainConfig:
        record, earlier = self.record, self.record.settings
        assert record.trained is not None
        more_minutes = given.num_steps is None and (given.minutes or 0) > record.minutes
        corpus = record.facts.get("corpus_tokens")
        added_text = max((given.corpus_tokens or 0) / corpus - 1, 0) if corpus else 0
        if not more_minutes and not added_text:
            return given

        done, planned = record.trained.step, earlier["num_steps"] - self.start.step
        stage2_share = max(earlier["num_steps"] - earlier["stage2_start_step"], 0) / planned
        # A size that the user repeats is still obeyed, but step counts that the run has reached cannot be.
        replaced = {name: earlier[name] for name in COUNTS if getattr(given, name) is None or name in STEP_COUNTS}
        replaced |= {"minutes": record.minutes, "corpus_tokens": None}
        if corpus and (given.corpus_tokens is None or added_text):
            shards = sum(len(each.shards) for each in record.rounds)
            replaced |= {"corpus_tokens": record.facts.pop("corpus_tokens"), "corpus_shards": shards}
        record.extensions.append(Extension(record.trained, replaced))
        record.chosen = {name: value for name, value in record.chosen.items() if name not in COUNTS}
        record.settings, record.seconds_spent, record.paces = {}, record.minutes * 60, []
        record.minutes = max(record.minutes, given.minutes or 0)
        given = self._without_own_counts(given)
        if not more_minutes:  # as many steps for each new token as the old ones had
            steps = given.num_steps or done + max(round(done * added_text), 1)
            stage1_end = given.stage2_start_step or steps - round((steps - done) * stage2_share)
            record.chosen |= {"num_steps": steps, "stage2_start_step": stage1_end}
        log.info("Extending the run, which finished at step %d.", done)
        return given

    def _check_settings(self, given: TrainConfig, in_force: dict[str, Any], extending: bool) -> None:
        record = self.record
        changed = changes(given, record.facts.get(ASKED, {}), in_force)
        failed = self.world.any(self.folder.failed.exists()) and not record.finished
        bound = bound_names(given, self.has_weights, extending, failed)
        self._refuse({f"--{name}": values for name, values in changed.items() if name in bound})
        # Our other choices may have followed from the old values.
        if not self.has_weights and any(RULES[name] != "freely" for name in changed):
            record.chosen = {name: value for name, value in record.chosen.items() if name in OF_THE_TEXT}
            record.settings, record.paces, record.clocked_step = {}, [], 0
            record.rounds = [replace(first, steps=0) for first in record.rounds[:1]]
        record.facts[ASKED] = kept(given)

    def _with_earlier_choices(self, given: TrainConfig) -> TrainConfig:
        record = self.record
        counts = {name: record.settings.get(name) for name in STEP_COUNTS}
        config = fill(fill(given, **counts, corpus_tokens=record.facts.get("corpus_tokens")), **record.chosen)
        if config.recipe is None and (values := recipe_values(config)):
            log.info(
                "With --num_steps, unset flags take fms-fsdp's values (%s). --recipe=tuned takes ours instead.",
                ", ".join(f"{name}={value}" for name, value in values.items()),
            )
        if config.num_steps is None:
            record.minutes = record.minutes or given.minutes or MINUTES
        return replace(config, minutes=record.minutes or None)

    @property
    def run_id(self) -> str:
        return self.record.run_id

    @property
    def start(self) -> Position:
        """Where the learning rate's schedule starts: at step 0, or where the latest extension does."""
        return self.record.extensions[-1].start if self.record.extensions else Position()

    @property
    def replaced(self) -> dict[str, Any]:
        """The counts that the latest extension chose anew, as they were before."""
        return self.record.extensions[-1].replaced if self.record.extensions else {}

    @property
    def seconds_allowed(self) -> float:
        """For the run, or for its latest extension."""
        return (self.record.minutes - self.replaced.get("minutes", 0)) * 60

    def resolve(self, **values: Any) -> TrainConfig:
        """Take the leader's values for settings that are still unset, and save the plan."""
        self.config = fill(self.config, **self.world.from_leader(values))
        unset = (name for name, value in kept(self.given).items() if value is None and name != "minutes")
        self.record.chosen |= {name: value for name in unset if (value := getattr(self.config, name)) is not None}
        self.save()
        return self.config

    def revise(self, **values: Any) -> None:
        """Replace choices of ours."""
        own = {name: value for name, value in values.items() if getattr(self.given, name) is None}
        self.config = replace(self.config, **own)
        self.record.settings |= own if self.record.settings else {}
        self.resolve()

    def follow_the_clock(self) -> None:
        """Save the course, with the counts that it has come to."""
        latest = vars(self.record.paces[-1]) if self.is_timed and self.record.paces else {}
        self.revise(**{name: latest[name] for name in STEP_COUNTS if latest})

    def finish(self, position: Position) -> None:
        record, name = self.record, "replay_tokens" if self.config.data_path else "corpus_tokens"
        if self.is_timed and record.rounds:
            self.revise(**{name: sum(each.tokens for each in record.rounds)})
            record.facts |= {} if self.config.data_path else {name: self.config.corpus_tokens}
        record.trained, record.settings["course"] = position, course_as_text(record)
        self.save()

    def save(self) -> None:
        if self.world.leader:
            write_plan(self.record, self.folder)

    def check_matches(self, facts: dict[str, Any], binding: bool = True) -> None:
        """Record what this run is of. If an earlier start recorded otherwise, and that binds, refuse to go on."""
        recorded, facts = self.record.facts, as_stored(facts)
        if binding:
            self._refuse({name: (recorded[name], x) for name, x in facts.items() if recorded.get(name, x) != x})
        self.record.facts |= facts

    def _refuse(self, changed: dict[str, tuple[Any, Any]]) -> None:
        if changed:
            differing = "; ".join(f"{name} was {old}, and is now {new}" for name, (old, new) in changed.items())
            raise UserError(
                f"Cannot resume the run in {self.folder.path}: {differing}. Restore the earlier settings, or start a "
                "new run with another --ckpt_save_path."
            )
