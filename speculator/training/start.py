"""The drafter that a run starts from: a new one, or one that exists already."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fms_fsdp.backends import backend_of
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.checkpoint.format import Checkpoint, newest_first
from fms_fsdp.data.stream.corpus import Corpus
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from fms_fsdp.optim.weights import broadcast_weights
from speculator.drafters import FAMILIES, family_of
from speculator.drafters.dflash import dflash_layers
from speculator.drafters.draft_vocabulary import commonest_tokens, weights_for_vocabulary
from speculator.drafters.eagle3 import eagle3_layers
from speculator.drafters.interface import Drafter
from speculator.drafters.llama import Llama
from speculator.drafters.stored import Speculator
from speculator.settings.drafter import DrafterSettings
from speculator.settings.train import TrainConfig
from speculator.storage.locate import check_fit, find_checkpoint, find_speculator, lineage, speculator_in
from speculator.storage.run_folder import RunFolder
from speculator.training.plan.drafter_flags import as_begun, check_obeyed, inherited_shape, new_shape, unused_flags
from speculator.training.traces.runner import Runner
from speculator.training.traces.sources import TraceSource, sample_of

log = logging.getLogger(__name__)
CUTTING_TOKENS = 2048


@dataclass(frozen=True)
class Start:
    """Its shape is known before the data is; its vocabulary and weights only after."""

    family: str
    shape: Any
    settings: dict[str, Any] = field(default_factory=dict)  # for config.yaml, where the settings say otherwise
    existing: Drafter | None = None
    new_vocabulary: bool = False  # for the existing drafter, chosen for this run's data
    row: int = 0
    starts: list[dict[str, Any]] = field(default_factory=list)  # for the card

    @property
    def cuts_layers(self) -> bool:
        return isinstance(self.existing, Llama) and self.existing.shape.layers != self.shape.layers

    def trained_weights(self, base: BaseDescription) -> Drafter | None:
        """What it begins with, if that is trained already and has all its layers."""
        return None if self.cuts_layers else self.existing or FAMILIES[self.family].pretrained(base, self.shape)

    def resumed_from(self, checkpoint: Checkpoint) -> "Start":
        """A resume has all its weights already, so nothing is initialised."""
        return replace(self, existing=speculator_in(checkpoint).drafter, new_vocabulary=False)

    def for_layers_of(self, runner: Runner, base: BaseDescription) -> "Start":
        """A new drafter reads the layers that published ones do, if those are what a server extracts."""
        if not hasattr(self.shape, "taps") or self.existing or runner.gives(self.aux_layers):
            return self
        usual = (eagle3_layers if self.family == "eagle3" else dflash_layers)(base.config.num_hidden_layers)
        return replace(self, shape=replace(self.shape, taps=usual)) if runner.gives(usual) else self

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.blank().aux_layers

    def build(
        self, base: BaseDescription, corpus: Corpus | None, source: TraceSource, config: TrainConfig, world: World
    ) -> Drafter:
        """The same weights on every rank."""
        if self.existing is None and (shipped := FAMILIES[self.family].pretrained(base, self.shape)):
            return self._holding(shipped.state_dict())
        if self.existing is None:
            # Every rank reads these, since a sharded base model needs them all in each forward pass.
            sample = sample_of(source, self.blank().sample_size(base.config.hidden_size), config, world)
            torch.manual_seed(config.seed)
            drafter = self._initialized(base, corpus) if world.leader else self.blank()
            if world.leader:
                drafter.prime(sample)
        elif self.new_vocabulary or self.cuts_layers:
            text = sample_of(source, CUTTING_TOKENS, config, world).tokens[0] if self.cuts_layers else None
            drafter = self._adapted(self.existing, base, corpus, text) if world.leader else self.blank()
        else:
            return self._holding(self.existing.state_dict())
        if world.size > 1:
            broadcast_weights(drafter, world, held=[base.embedding, base.head.weight])
        return drafter

    def untrained(self, base: BaseDescription) -> Drafter:
        """It costs an engine what the trained one will, and needs no data."""
        if isinstance(self.existing, Llama) and self.cuts_layers:
            return self.existing.cut_to(self.shape.layers, self.existing.vocabulary[:1])
        return self.existing or self._initialized(base, None)

    def blank(self) -> Drafter:
        """With no weights."""
        with torch.device("meta"):
            return FAMILIES[self.family](self.shape)

    def _holding(self, weights: dict[str, Tensor]) -> Drafter:
        drafter = self.blank()
        # Copies, since a CPU's matmuls round by the alignment of their memory, and that of a mapped file is arbitrary.
        drafter.load_state_dict(
            {name: x if backend_of(x.device).has_own_memory else x.clone() for name, x in weights.items()}, assign=True
        )
        for parameter in drafter.parameters():
            parameter.data = parameter.data.float()
        return drafter

    def _initialized(self, base: BaseDescription, corpus: Corpus | None) -> Drafter:
        with torch.device(base.device):
            drafter = FAMILIES[self.family](self.shape)
        drafter.vocabulary, head = self._vocabulary(corpus).to(base.device), base.head.weight
        drafter.initialize(base.embedding, head if len(drafter.vocabulary) == len(head) else head[drafter.vocabulary])
        return drafter

    def _adapted(self, existing: Any, base: BaseDescription, corpus: Corpus | None, text: Tensor | None) -> Drafter:
        """With a vocabulary for this data, and with the layers that matter most on any `text`."""
        vocabulary = self._vocabulary(corpus, existing.vocabulary)
        known, kept = len(existing.vocabulary), int(torch.isin(vocabulary, existing.vocabulary.cpu()).sum())
        if not kept == known == len(vocabulary):
            log.info("The draft vocabulary keeps %d of %d tokens, and gains %d.", kept, known, len(vocabulary) - kept)
        existing, vocabulary = existing.to(base.device), vocabulary.to(base.device)
        if text is not None:
            existing = existing.cut_to(self.shape.layers, text[:CUTTING_TOKENS].to(base.device))
        return self._holding(weights_for_vocabulary(existing, vocabulary, base.head.weight))

    def _vocabulary(self, corpus: Corpus | None, known: Tensor | None = None) -> Tensor:
        size, whole = self.shape.draft_vocab_size, self.shape.vocab_size
        counts = corpus.token_counts() if corpus is not None and size < whole else np.zeros(whole, np.int64)
        vocabulary = commonest_tokens(counts, size, known)
        if counts.any():
            outside = 1 - counts[vocabulary.numpy()].sum() / counts.sum()
            log.info("%.1f%% of the targets are outside the draft vocabulary of %d tokens.", 100 * outside, size)
        return vocabulary


def choose_start(
    base: BaseDescription, config: TrainConfig, given: DrafterSettings, trained: dict[str, Any] | None = None
) -> Start:
    """`given` holds the flags before any default. A run that has weights already passes the shape that it `trained`."""
    speculator, row = _existing(base, config, quiet=trained is not None)
    if speculator is None:
        if config.speculator_tables == "base" and base.embedding.shape[1] != base.head.weight.shape[1]:
            raise UserError("This model's embedding and head differ in width. Add --speculator_tables=random.")
        whole = {} if FAMILIES[config.family].reduces_vocabulary else {"draft_vocab_size": 0}
        start = Start(config.family, as_begun(new_shape(base.config, config), given, trained), whole)
    else:
        check_fit(speculator, base)
        drafter = speculator.drafter
        family, shape = family_of(drafter), inherited_shape(drafter, given, trained)
        if trained and "drafter" in trained and isinstance(drafter, FAMILIES[trained["drafter"]]):
            family = trained["drafter"]  # a run keeps its name for a family that has since got one of its own
        resized = shape.draft_vocab_size != drafter.shape.draft_vocab_size
        starts = lineage(speculator, str(config.init_from or config.ckpt_load_path))
        start = Start(family, shape, shape.settings(), drafter, bool(config.init_from) or resized, row, starts)
        # Engines run a small model's whole head, so a smaller vocabulary would only lose its rare tokens.
        if trained is None and given.draft_vocab_size is None and drafter.reduces_vocabulary and drafter.aux_layers:
            _advise_on_vocabulary(shape, config)
    if trained is None:  # a resume compares the flags with the run's own
        origin = (config.init_from or config.ckpt_load_path) if speculator else None
        check_obeyed(given, start.family, start.shape, origin)
    return replace(start, settings=unused_flags(given, start.family, start.shape) | start.settings)


def trained_start(base: BaseDescription, config: TrainConfig, trained: Drafter) -> Drafter | None:
    """The drafter that a run began from, as it was, if that was trained already."""
    speculator, _ = _existing(base, config, quiet=True)
    return speculator.drafter if speculator else trained.pretrained(base, trained.shape)


def _existing(base: BaseDescription, config: TrainConfig, quiet: bool) -> tuple[Speculator | None, int]:
    """The speculator that the flags name, and the row of the data to start from."""
    if config.init_from:
        return find_speculator(config.init_from, base), 0
    if config.ckpt_load_path and Path(config.ckpt_load_path).resolve() != RunFolder.of(config).path.resolve():
        path = Path(config.ckpt_load_path).expanduser()
        if path.is_file() or newest_first([path, RunFolder(path).checkpoints]) or path.name.endswith("_ckp"):
            checkpoint = find_checkpoint(path)
            return speculator_in(checkpoint), checkpoint.state["position"]["row"] if config.resuming_dataset else 0
        if not quiet:
            log.info("There is no checkpoint in %s, so training starts from new weights.", path)
    return None, 0


def _advise_on_vocabulary(shape: Any, config: TrainConfig) -> None:
    if 0 < config.draft_vocab_size < shape.draft_vocab_size == shape.vocab_size:
        log.warning(
            "This speculator drafts from all %d tokens. With --draft_vocab_size=%d it would train much faster.",
            shape.vocab_size,
            config.draft_vocab_size,
        )
