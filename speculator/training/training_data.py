"""Getting the data ready to train on: the model's own corpus, or the user's, with hidden states stored for replay."""

import shutil
from dataclasses import dataclass
from functools import partial

from fms_fsdp.base.description import BaseDescription
from fms_fsdp.base.trace import Trace
from fms_fsdp.data.corpus import Corpus
from fms_fsdp.data.data_options import DataOptions
from fms_fsdp.data.preparation import ensure_shards
from fms_fsdp.data.stream import DummyStream, Stream
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from fms_fsdp.metrics import Stopwatch, seconds_for
from fms_fsdp.options import subset
from fms_fsdp.stored_traces import state_columns
from speculator.storage.run_folder import RunFolder
from speculator.training import sizing
from speculator.training.answerer import answerer
from speculator.training.corpus_writer import CorpusWriter
from speculator.training.run_plan import Plan
from speculator.training.runner import Runner
from speculator.training.trace_sources import Generating, Reading, Replaying, TraceSource
from speculator.training.trace_store import TraceStore

# Rows are read at least this long for storing, so that most documents keep their context.
RECORDED_LENGTH = 512
HELD_OUT_TOKENS = 4096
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
        config, self.store = self.plan.config, TraceStore(self.base, self.runner, self.world, self.plan)
        self.runner.check(self.layers)
        started = self.world.any(self.folder.traces.exists())
        if config.replay_tokens and config.stage2_start_step != 0 and not (started or config.use_dummy_dataset):
            self._check_room(config.replay_tokens)

    def corpus(self) -> Corpus:
        """The text to train on."""
        config = self.plan.config
        if not config.data_path:
            CorpusWriter(self.store, self.layers).write(self.folder.corpus)
            return self._open(DataOptions(str(self.folder.corpus), validation_share=config.validation_share))
        temperature = config.answer_temperature
        options = ensure_shards(
            subset(config, DataOptions),
            self.folder.prepared,
            self.base.tokenizer,
            regenerate=config.regenerate,
            answer=answerer(self.runner, self.base.context_length, config.answer_length, config.seed, temperature),
            answerer_identity=f"{self.base.fingerprint} {config.answer_length} {config.seed}"
            + f" {temperature}" * (temperature is not None),
            context_length=self.base.context_length,
            world=self.world,
        )
        return self._open(options)

    def sources(self, corpus: Corpus | None, depth: int) -> dict[int, TraceSource]:
        """Of each stage. No corpus stands for dummy data."""
        base, config = self.base, self.plan.config
        length = min(config.seq_length + depth + 1, base.context_length)
        stream: Stream | DummyStream
        first: TraceSource
        if corpus is None:
            stream = DummyStream(min(config.vocab_size or 2**31, base.config.vocab_size), length, config.seed)
            first = Reading(stream, self.runner, self.layers, config.seed)
        else:
            stream = Stream(corpus, length, config.seed)
            first = self._source(self._replayable(corpus), length, config.seed)
        second = Generating(stream, self.runner, self.layers, config, base.context_length)
        generates = config.num_steps is None or (config.stage2_start_step or 0) < config.num_steps
        self.runner.check_lengths(length if first.runner else 0, second.longest if generates else 0)
        return {1: first, 2: second}

    def held_out(self, corpus: Corpus) -> list[Trace]:
        length = min(self.plan.config.seq_length, self.base.context_length)
        source, stopwatch = self._source(corpus, length, 0, held_out=True), Stopwatch(self.world.device)
        rows = range(min(source.stream.rows_per_epoch, -(-HELD_OUT_TOKENS // length)))
        return [trace for row in rows for trace, _ in source(rows[row : row + 1], stopwatch)]

    def _source(self, corpus: Corpus, length: int, seed: int, held_out: bool = False) -> Reading | Replaying:
        columns = self.stored_columns(corpus)
        stream = Stream(corpus, length, seed, list(columns.values()), held_out)
        if columns:
            return Replaying(stream, columns, self.world.device, seed)
        return Reading(stream, self.runner, self.layers, seed)

    def stored_columns(self, corpus: Corpus) -> dict[int, str]:
        """The columns of the states that the drafter needs, if the corpus holds them all."""
        columns = state_columns(self.layers, self.base.fingerprint)
        return columns if corpus.columns >= set(columns.values()) else {}

    def _replayable(self, corpus: Corpus) -> Corpus:
        """The corpus that stage 1 reads: `corpus`, or as much of it as pays to store with its hidden states."""
        config, base = self.plan.config, self.base
        if self.stored_columns(corpus) or config.replay_tokens == 0 or config.stage2_start_step == 0:
            return corpus
        length = min(max(config.seq_length, RECORDED_LENGTH), base.context_length)
        stream = Stream(corpus, length, config.seed)
        self.runner.check_lengths(length, 0)
        if config.replay_tokens is None:

            def rate() -> float:
                seconds = seconds_for(lambda: self.runner.read([stream.row(0)], self.layers), self.world, 1)
                return length * self.world.size / seconds

            fits = partial(self.store.fits, layers=self.layers)
            config = self.plan.resolve(replay_tokens=sizing.replay_tokens(self.plan, corpus.tokens, rate, fits))
        if not config.replay_tokens:
            return corpus
        # Equal shards that come to little more than what was first asked. An extension adds more of that size.
        first = next(filter(None, self.plan.earlier("replay_tokens")), config.replay_tokens)
        rows = -(-first // length)
        each = -(-rows // -(-first // max(RECORDED_SHARD_TOKENS, length)))

        def read(shard: int, missing: int) -> Trace:
            own, following = (range(at * each, (at + 1) * each) for at in (shard, shard + self.world.size))
            then = map(stream.row, following if (self.world.size + self.world.rank) * each * length < missing else ())
            return self.runner.read([stream.row(number) for number in own], self.layers, then)

        self.store.fill("Reading the corpus", self.folder.traces, read, self.layers, config.replay_tokens)
        return self._open(DataOptions(str(self.folder.traces)))

    def _check_room(self, tokens: int) -> None:
        """For a --replay_tokens that was given. One that we choose fits, or is 0."""
        gigabytes = self.store.size(tokens, self.layers) / 1e9
        if not self.store.fits(tokens, self.layers):
            raise UserError(
                f"The hidden states of --replay_tokens={tokens} take {gigabytes:,.3g} GB, and --trace_gb allows "
                f"{self.plan.config.trace_gb:g}. Lower the first or raise the second."
            )
        free = self.world.from_leader(shutil.disk_usage(self.folder.path).free if self.world.leader else 0) / 1e9
        if gigabytes > free:
            raise UserError(
                f"The hidden states of --replay_tokens={tokens} take {gigabytes:,.3g} GB, and {self.folder.path} has "
                f"{free:,.3g} free. Lower it, or put --ckpt_save_path on a larger disk."
            )

    def _open(self, options: DataOptions) -> Corpus:
        return Corpus(options, self.base.tokenizer, self.base.config.vocab_size, self.folder.index)
