"""Getting the data ready to train on: the model's own corpus, or the user's, with hidden states stored for replay."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

from fms_fsdp.arithmetic import ceil_div
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.stored_traces import state_columns
from fms_fsdp.base.trace import Trace
from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.prepare.preparation import ensure_shards
from fms_fsdp.data.stream.corpus import Corpus
from fms_fsdp.data.stream.packing import Piece, Row, pack
from fms_fsdp.data.stream.rows import DummyStream, Stream, WholeChats
from fms_fsdp.data.stream.shards import DamagedFile, Shard
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from speculator.storage.run_folder import RunFolder
from speculator.training.corpus.answerer import answerer
from speculator.training.corpus.writer import CorpusWriter
from speculator.training.plan import sizing
from speculator.training.plan.run_plan import Plan
from speculator.training.traces.runner import Runner
from speculator.training.traces.sources import Generating, Passes, Reading, TraceSource, first_parts, prefill_rate
from speculator.training.traces.store import TraceStore

log = logging.getLogger(__name__)
# Running text is read in rows at least this long for storing, so that most documents keep their context.
RECORDED_LENGTH = 512
# Validation takes this many targets, unless their prompts come to more tokens than this.
HELD_OUT_TARGETS, HELD_OUT_TOKENS = 4096, 8192
RECORDED_SHARD_TOKENS = 2**13


@dataclass
class TrainingData:
    base: BaseDescription
    runner: Runner
    world: World
    layers: tuple[int, ...]  # those that the drafter reads, and FINAL
    plan: Plan
    folder: RunFolder

    def __post_init__(self) -> None:
        """Refuses what would otherwise fail after long work."""
        self.store = TraceStore(self.base, self.runner, self.world, self.plan)
        self.runner.check(self.layers)

    def corpus(self) -> Corpus:
        """The text to train on."""
        config = self.plan.config
        if not config.data_path:
            CorpusWriter(self.store, self.layers).write(self.folder.corpus)
            return self._open(DataOptions(str(self.folder.corpus), validation_share=config.validation_share))
        temperature = config.answer_temperature
        identity = self.base.fingerprint, config.answer_length, config.seed, temperature
        options = ensure_shards(
            config,
            self.folder.prepared,
            self.base.tokenizer,
            regenerate=config.regenerate,
            answer=answerer(self.runner, self.base.context_length, config.answer_length, config.seed, temperature),
            answerer_identity=" ".join(str(part) for part in identity if part is not None),
            context_length=self.base.context_length,
            world=self.world,
        )
        corpus = self._open(options)
        if corpus.cut_chats:
            log.warning(
                "%d of the chats go past the model's context of %d tokens, and are trained only up to there.",
                corpus.cut_chats,
                self.base.context_length,
            )
        return corpus

    def sources(self, corpus: Corpus | None, depth: int) -> dict[int, TraceSource]:
        """Of each stage. No corpus stands for dummy data."""
        base, config = self.base, self.plan.config
        length = min(config.seq_length + depth + 1, base.context_length)
        as_served = bool(corpus and config.data_path and corpus.longest_chat and not self._has_states(corpus))
        passes = Passes(self.world, length, self.layers, as_served)
        stream: Stream | DummyStream
        if corpus is None:
            stream = DummyStream(min(config.vocab_size or 2**31, base.config.vocab_size), length, config.seed)
            first = Reading(stream, self.runner, passes, config.seed)
        else:
            if self._has_states(corpus) and (objection := self._objection(corpus)):
                log.info("The hidden states in %s %s, so they are computed again.", corpus.options.data_path, objection)
            stream = Stream(corpus, length, config.seed)
            first = self._reading(self._replayable(corpus), passes, config.seed)
        second = Generating(stream, self.runner, passes, config, base)
        generates = config.num_steps is None or (config.stage2_start_step or 0) < config.num_steps
        longest = max(length, corpus.longest_chat if corpus else 0)
        self.runner.check_lengths(longest if first.runner else 0, second.longest if generates else 0)
        return {1: first, 2: second}

    def held_out(self, corpus: Corpus) -> list[Trace]:
        length = min(self.plan.config.seq_length, self.base.context_length)
        source = self._reading(corpus, Passes(self.world, length, self.layers), 0, held_out=True)
        rows = min(source.stream.rows_per_epoch, ceil_div(HELD_OUT_TARGETS, length))
        if rows and source.runner:
            source.runner.start()
        with self.store.on_the_clock():
            return list(first_parts(source, rows, HELD_OUT_TOKENS, self.world))

    def _reading(self, corpus: Corpus, passes: Passes, seed: int, held_out: bool = False) -> Reading:
        columns = self.stored_columns(corpus)
        stream = Stream(corpus, passes.length, seed, columns, held_out)
        return Reading(stream, None if columns else self.runner, passes, seed)

    def stored_columns(self, corpus: Corpus) -> dict[int, str]:
        """The columns of the states that the drafter needs, if the corpus holds them all and this run takes them."""
        usable = self._has_states(corpus) and not self._objection(corpus)
        return state_columns(self.layers, self.base.fingerprint) if usable else {}

    def _has_states(self, corpus: Corpus) -> bool:
        return corpus.columns >= set(state_columns(self.layers, self.base.fingerprint).values())

    def _objection(self, corpus: Corpus) -> str:
        """A run's own shards of version 1 were written under the settings that it still has."""
        is_own = Path(corpus.options.data_path) in (self.folder.corpus, self.folder.traces)
        return max((self.store.objection(found) for found in corpus.provenances if found or not is_own), default="")

    def _replayable(self, corpus: Corpus) -> Corpus:
        """The corpus that stage 1 reads: `corpus`, or as much of it as pays to store with its hidden states."""
        config, base, world, folder = self.plan.config, self.base, self.world, self.folder.traces
        if self.stored_columns(corpus) or config.replay_tokens == 0 or config.stage2_start_step == 0:
            return corpus
        length = min(max(config.seq_length, RECORDED_LENGTH), base.context_length)
        stream = WholeChats(corpus, length, config.seed)
        self.runner.check_lengths(max(length, corpus.longest_chat), 0)
        tokens = self._replay_tokens(corpus, stream)
        if not tokens:
            return corpus
        self._drop_stale_states(corpus)
        # Equal shards that come to little more than what was first asked. An extension adds more of that size.
        first = next(filter(None, self.plan.earlier("replay_tokens")), tokens)
        shards = ceil_div(first, max(round(RECORDED_SHARD_TOKENS / corpus.distinct_share), length))
        each = ceil_div(first, length * shards)

        def row_of(shard: int) -> Row:
            numbers = range(shard * each, min((shard + 1) * each, stream.rows_in_all))
            return pack([piece for number in numbers for piece in stream.row(number)] or [Piece.blank()])

        def read(shard: int, missing: int) -> Trace:
            goes_on = (world.size + world.rank) * each * length < missing
            return self.runner.read([row_of(shard)], self.layers, [row_of(shard + world.size)] if goes_on else [])

        self.store.fill("Prefilling the corpus", folder, read, self.layers, tokens, ceil_div(stream.rows_in_all, each))
        return self._open(DataOptions(str(folder)))

    def _replay_tokens(self, corpus: Corpus, stream: WholeChats) -> int:
        """Counted in whole chats, though only one copy of a shared prefix takes time and room."""
        config, folder = self.plan.config, self.folder.traces

        def rate() -> float:
            self.runner.start()
            with self.store.on_the_clock():
                pieces = chain.from_iterable(map(stream.row, count()))
                each_rank = prefill_rate(self.runner, pieces, self.layers, self.world)
            return each_rank * self.world.size / corpus.distinct_share

        def fits(tokens: int) -> bool:
            return self.store.fits(tokens * corpus.distinct_share, self.layers, folder)

        if config.replay_tokens is None:
            chosen = sizing.replay_tokens(self.plan, corpus, rate, fits)
            return self.plan.resolve(replay_tokens=chosen).replay_tokens or 0
        if not fits(tokens := min(config.replay_tokens, corpus.tokens)):
            raise UserError(
                f"The hidden states of --replay_tokens={config.replay_tokens} take "
                f"{self.store.size(tokens * corpus.distinct_share, self.layers) / 1e9:,.3g} GB. --trace_gb allows "
                f"{config.trace_gb:g}, and the disk of {self.folder.path} has room for "
                f"{self.store.disk(folder) / 1e9:,.3g}. Lower the first, or make more room."
            )
        return config.replay_tokens

    def _drop_stale_states(self, corpus: Corpus) -> None:
        """Shards of version 1 hold chats in pieces, each read without what came before it."""
        reasons = set()
        for path in self.folder.traces.glob("*.arrow") if self.world.leader else ():
            with suppress(DamagedFile):  # which is written again in any case
                provenance = Shard(path).identity.get("states")
                if provenance is None and corpus.longest_chat:
                    reasons.add("were stored without their prompts")
                elif provenance and (objection := self.store.objection(provenance)):
                    reasons.add(objection)
                else:
                    continue
                path.unlink()
        for reason in reasons:
            log.info("The hidden states in %s %s, so they are computed again.", self.folder.traces, reason)
        self.world.barrier()

    def _open(self, options: DataOptions) -> Corpus:
        base = self.base
        return Corpus(options, base.tokenizer, base.config.vocab_size, self.folder.index, base.context_length)
