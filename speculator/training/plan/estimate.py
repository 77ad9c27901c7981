"""What a run will need, from the model's config and from models without weights.

Batches are sized by the same functions that size them in the run.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fms_fsdp.arithmetic import ceil_div
from fms_fsdp.backends import backend_of
from fms_fsdp.backends.devices import fast_dtype
from fms_fsdp.backends.x86.linear import BYTES_IN_A_WEIGHT
from fms_fsdp.base.loading.pretrained import empty_model, load_config, load_tokenizer
from fms_fsdp.base.loading.quantized import packed_bytes, stays_packed
from fms_fsdp.base.loading.towers import vision_of
from fms_fsdp.base.models.architecture import active_parameters, expert_count
from fms_fsdp.base.models.footprint import Footprint, generation_budget
from fms_fsdp.base.models.interface import Layout
from fms_fsdp.base.models.parts import blocks_of
from fms_fsdp.base.parallel.layout import check_layout, mesh_shape
from fms_fsdp.base.trace import FINAL
from fms_fsdp.data.chat_options import set_chat_options
from fms_fsdp.data.prepare.conversion import BATCH_SIZE
from fms_fsdp.data.prepare.sampling import ASSUMED_PROMPT, Lengths, sample_lengths
from fms_fsdp.data.stream.packing import TOKENS_PER_TARGET
from fms_fsdp.data.stream.rows import prompt_bound
from fms_fsdp.mesh import DTYPES, World
from fms_fsdp.optim.muon import muon_parameters
from speculator.drafters import FAMILIES
from speculator.drafters.interface import Drafter
from speculator.settings.train import TrainConfig
from speculator.training.corpus.examples import Examples
from speculator.training.corpus.prompts import TEMPLATE_TOKENS, latest_answer, longest_chat
from speculator.training.objective.alignment import chunk_rows
from speculator.training.objective.losses import WHOLE_TEACHER
from speculator.training.plan.activations import kept_for_backward
from speculator.training.plan.drafter_flags import every_family_layers, new_shape
from speculator.training.plan.recipes import with_defaults
from speculator.training.traces.sources import prompts_per_row, row_targets

CORPUS_TOKENS_PER_TARGET = 1.5
# A chat of the corpus may come to this many times --answer_length, on average.
MEAN_LIMIT = 1.7
# What generation keeps for a token, states aside.
TOKEN_BYTES = 64
LIBRARIES, BASE, DRAFTER = "libraries", "base model", "drafter and optimizer"
CORPUS, ANSWERS, CHECKPOINT = "while generating the corpus", "while answering prompts", "while gathering a checkpoint"
START = "while starting the drafter"
STAGES = {1: "in a step of stage 1", 2: "in a step of stage 2"}


@dataclass(frozen=True)
class Work:
    """What one rank asks of the base model in one part of a step."""

    rows: int
    length: int
    generated: int = 0


class Estimate:
    """Sizes are in bytes, for one rank that may use `capacity`. Without `blocks`, hidden states come from elsewhere.

    The drafter is that of the flags, or a `start` with no weights.
    """

    def __init__(
        self, given: TrainConfig, world: World, capacity: float, blocks: bool = True, start: Drafter | None = None
    ) -> None:
        self.world, self.device, self.capacity, self.blocks = world, world.device, capacity, blocks
        self.backend = backend_of(world.device)
        self.config = config = with_defaults(given, world)
        self.model = load_config(config.base_name(), config.trust_remote_code)
        check_layout(config, self.model, world.size, world.ranks_per_node)
        self.sharing = mesh_shape(config, world.size, world.ranks_per_node)[1]

        # The GPU need not be on this machine.
        fast = torch.bfloat16 if self.backend.has_own_memory else fast_dtype(self.device)
        self.dtype = DTYPES.get(config.base_dtype or "", fast)
        self.compute_dtype = DTYPES.get(config.param_dtype or "", fast if config.mixed_precision else torch.float32)
        fast_path = False if config.general_path else None
        self.footprint = Footprint(self.model, self.dtype, self.device, config.tp_size, fast_path)
        empty = empty_model(config.base_name(), self.dtype, config.trust_remote_code)
        self.parameters, self.in_blocks = _count(empty), sum(map(_count, blocks_of(empty)))
        self.active = active_parameters(self.model, blocks_of(empty))
        self.in_head = _count(empty.get_output_embeddings())
        with torch.device("meta"):
            self.drafter = start or FAMILIES[config.family](new_shape(self.model, config))
        self.knows_drafter = bool(start) or not (config.init_from or config.ckpt_load_path)
        self.trained, self.layers = _count(self.drafter), len({FINAL, *self.drafter.aux_layers})
        self.shards = config.shards(world.size, world.ranks_per_node)

        rows = min(config.batch_size, config.global_batch_size // world.size)
        self.parts = ceil_div(config.global_batch_size // world.size, rows)
        generated = config.stage2_seq_length
        self.stages = {
            1: Work(rows, config.seq_length + self.drafter.shape.depth + 1),
            2: Work(rows * prompts_per_row(config), self.longest_prompt + generated, generated),
        }
        self.steps: dict[int, int] = {}
        if config.num_steps is not None:
            first = min(config.stage2_start_step or 0, config.num_steps)
            self.steps = {1: first, 2: config.num_steps - first}
            self.stages = {stage: work for stage, work in self.stages.items() if self.steps[stage]}

    @cached_property
    def lengths(self) -> Lengths:
        config = self.config
        if config.use_dummy_dataset:
            return Lengths(0, 0, 0, 1)
        if not config.data_path:
            latest = TEMPLATE_TOKENS + self._example_tokens + latest_answer(config.answer_length)
            per_target = CORPUS_TOKENS_PER_TARGET + self._example_tokens / config.answer_length
            return Lengths(latest, 0, latest + config.answer_length, per_target)
        if not Path(config.data_path).expanduser().exists():
            return Lengths(longest_unanswered=config.regenerate * ASSUMED_PROMPT)
        tokenizer = self._tokenizer()
        vision = vision_of(config.base_name(), config.trust_remote_code, config.processor_kwargs())
        set_chat_options(
            tokenizer, config.template_text(tokenizer.chat_template), config.template_kwargs(), vision=vision
        )
        return sample_lengths(config, tokenizer, config.regenerate, config.answer_length)

    def _tokenizer(self) -> Any:
        return load_tokenizer(self.config.tokenizer_path or self.config.base_name(), self.config.trust_remote_code)

    @cached_property
    def _example_tokens(self) -> int:
        return Examples.read(self.config).longest(self._tokenizer()) if self.config.has_examples else 0

    @property
    def longest_prompt(self) -> int:
        """Of stage 2."""
        length = self.config.stage2_prompt_length
        return min(prompt_bound(self.lengths.latest_answer, length, length), self.context_length)

    def held(self) -> dict[str, float]:
        """What stays on the device. The drafter comes once the data is ready."""
        config, on_cpu = self.config, not self.backend.has_own_memory
        block = self.in_blocks / self.model.num_hidden_layers
        blocks = block if config.cpu_offload and not on_cpu else self.in_blocks / self.sharing
        gathered = 2 * block if self.sharing > config.tp_size else 0
        in_a_weight = packed_bytes(self.model) if stays_packed(self.model) else self.dtype.itemsize
        base = (self.parameters - self.in_blocks) * self.dtype.itemsize + self.blocks * (
            blocks + gathered
        ) * in_a_weight
        layout = Layout(World(self.device), lockstep=self.sharing > 1)
        if self.blocks and layout.packs(self.dtype) and not stays_packed(self.model):
            base += (self.in_blocks + self.in_head) * min(self._stored_size, self.dtype.itemsize)
        drafter = self._optimizer_state / self.shards + self._tables + on_cpu * (self._checkpoint_copy + self._blended)
        return {LIBRARIES: self.backend.runtime_bytes, BASE: base, DRAFTER: drafter}

    def phases(self) -> dict[str, float]:
        """What comes on top, one at a time."""
        config, held, phases = self.config, self.held(), {START: self._starting}
        before_training = held[LIBRARIES] + held[BASE]
        if not config.data_path and not config.use_dummy_dataset:
            phases[CORPUS] = self._writing_corpus()
        elif asked := self.lengths.longest_unanswered:
            answers = Work(BATCH_SIZE, asked + config.answer_length, config.answer_length)
            phases[ANSWERS] = self._generating(answers, 0, before_training)
        for stage, work in self.stages.items():
            phases[STAGES[stage]] = self._step(work, before_training + held[DRAFTER])
        if self.shards > 1:
            phases[CHECKPOINT] = self._optimizer_state
        return phases

    def totals(self) -> dict[str, float]:
        """All that the device holds in each phase."""
        held = self.held()
        return {
            name: size + sum(held.values()) - (name in (ANSWERS, START)) * held[DRAFTER]
            for name, size in self.phases().items()
        }

    def peak(self) -> float:
        working = max(self.totals().values())
        return working if self.backend.has_own_memory else max(working, self.backend.runtime_bytes + self._loading)

    def on_host(self) -> dict[str, float]:
        readers = "the first rank only" if self.config.low_cpu_fsdp else "every rank"
        sizes = {f"while loading, on {readers}": self._loading}
        if self.backend.has_own_memory:
            sizes["copy for checkpoints"] = self._checkpoint_copy
            if self._blended:
                sizes["the start and the trained weights, to blend"] = self._blended
            if self.config.cpu_offload:
                sizes["offloaded base model"] = self.in_blocks / self.sharing * self.dtype.itemsize
        return sizes

    @property
    def held_on_host(self) -> float:
        """By a GPU's rank, once the model has loaded."""
        return self.backend.runtime_bytes + sum([*self.on_host().values()][1:])

    @property
    def loading_on_node(self) -> float:
        """What a node's ranks allocate on the host while they load. They share the mapped files, which give way."""
        is_converted = self.model.dtype != self.dtype and not stays_packed(self.model)
        # transformers stacks a mixture's experts, and so copies them.
        copied = self.parameters if is_converted else self.in_blocks * bool(expert_count(self.model))
        readers = 1 if self.config.low_cpu_fsdp else self.world.ranks_per_node
        return self.blocks * (not stays_packed(self.model)) * copied * self.dtype.itemsize * readers

    @cached_property
    def every_layer(self) -> tuple[int, ...]:
        return tuple({*self.drafter.aux_layers, *every_family_layers(self.model)})

    def batch(self, requests: int, longest: int, mean: float) -> tuple[int, int]:
        """The rows and slots with which the corpus is generated."""
        return self._corpus_footprint.batch(requests, longest, mean, self.layers, self._corpus_budget)

    def traffic(self) -> dict[str, float]:
        """By ring collectives: a gather or a scatter sends (n - 1) / n of the whole, and a sum twice that."""
        config, model, sent = self.config, self.model, {}
        for stage, work in self.stages.items():
            if config.tp_size > 1:  # two sums in each block
                whole = 4 * model.num_hidden_layers * config.tp_size * work.rows * work.length * model.hidden_size
            else:
                whole = max(work.generated, 1) * self.in_blocks
            sent[f"base model, stage {stage}"] = self.parts * whole * self.dtype.itemsize * (1 - 1 / self.sharing)
        gathers = 2 if config.speculator_sharding in ("fsdp", "hybrid") else 1
        reduced, copies = DTYPES[config.reduce_dtype].itemsize, self.world.size // self.shards
        within = self.parts * (gathers * self.compute_dtype.itemsize + reduced) * (1 - 1 / self.shards)
        return sent | {"drafter": self.trained * (within + 2 * reduced * (1 - 1 / copies) / self.shards)}

    def tokens(self) -> dict[int, int]:
        """The most that a step of each stage trains on."""
        config = self.config
        each = {1: config.seq_length, 2: prompts_per_row(config) * config.stage2_seq_length}
        return {stage: config.global_batch_size * each[stage] for stage in self.stages}

    @property
    def context_length(self) -> int:
        return getattr(self.model, "max_position_embeddings", None) or 2**31

    @property
    def _stored_size(self) -> int:
        return getattr(self.model.dtype, "itemsize", 4)

    @cached_property
    def _kept(self) -> tuple[float, float]:
        drafter, width = self.drafter, self.model.hidden_size
        per_position, per_anchor = kept_for_backward(drafter, width, drafter.trained_depths)
        if self.backend.has_flash_attention:  # with which no depth keeps a copy of the text's keys
            per_position = kept_for_backward(drafter, width, 1)[0]
        return per_position, per_anchor

    @property
    def _loading(self) -> float:
        """The mapped checkpoint, and its converted copy if it needs one."""
        read = self.parameters - (not self.blocks) * self.in_blocks
        return read * (self._stored_size + (self.model.dtype != self.dtype) * self.dtype.itemsize)

    @property
    def _optimizer_state(self) -> float:
        """float32 weights, with Muon's one moment or AdamW's two."""
        by_muon = muon_parameters(self.drafter) if self.config.optimizer == "muon" else ()
        return sum(p.numel() * (8 if name in by_muon else 12) for name, p in self.drafter.named_parameters())

    @property
    def _tables(self) -> float:
        """The drafter's frozen copies of the base model's embedding and head, and the teacher's head."""
        teacher = self.drafter.shape.draft_vocab_size * self.model.hidden_size
        return (sum(buffer.numel() for buffer in self.drafter.buffers()) + teacher) * self.dtype.itemsize

    @property
    def _checkpoint_copy(self) -> float:
        writers = 1 / self.world.size + bool(self.config.checkpoint_memory_interval) / self.world.ranks_per_node
        return (self._optimizer_state + self._tables) * writers

    @property
    def _blended(self) -> float:
        """A run that starts from trained weights ends with two float32 copies on the host."""
        config = self.config
        return (
            bool(config.init_from or config.ckpt_load_path or config.family == "mtp") * 8 * self.trained / self.shards
        )

    @property
    def _starting(self) -> float:
        """The new weights, a sample of states, and the float32 and float64 matrices that are fitted to it."""
        width = self.model.hidden_size
        tokens = self.drafter.sample_size(width) + TOKENS_PER_TARGET * row_targets(self.config.seq_length)
        features = max(self.layers - 1, 1) * width
        fitting = 4 * tokens * features + max(4 * tokens * features, 12 * features**2) + 16 * width**2
        return 4 * self.trained + self._tables + self.footprint.states(tokens, self.layers) + fitting

    @property
    def _rounded(self) -> float:
        return bool(self.config.corpus_int8) * BYTES_IN_A_WEIGHT * (self.in_blocks + self.in_head)

    @cached_property
    def _corpus_footprint(self) -> Footprint:
        return replace(self.footprint, cache_dtype=torch.bfloat16 if self.config.corpus_int8 else None)

    @cached_property
    def _corpus_budget(self) -> float:
        """In a later round the drafter is there too."""
        return generation_budget(self.device, self.capacity - sum(self.held().values()) - self._rounded)

    def _writing_corpus(self) -> float:
        """Beside the buffer, which takes what is left."""
        config, longest = (
            self.config,
            min(longest_chat(self.config.answer_length, self._example_tokens), self.context_length),
        )
        if config.server:
            return self.blocks * self.footprint.reading(self.backend.overlapped_tokens + longest, longest, self.layers)
        requests = min(config.generation_batch_size, ceil_div(config.corpus_tokens or 2**62, config.answer_length))
        rows, slots = self.batch(
            requests * config.tp_size, longest, min(MEAN_LIMIT * config.answer_length + self._example_tokens, longest)
        )
        return self._rounded + self._corpus_footprint.generating(rows, slots, longest, self.layers)

    def _generating(self, work: Work, layers: int, held: float) -> float:
        # The texts, and then the same as one trace.
        trace, footprint = self.footprint.states(work.rows * work.length, layers), self.footprint
        trace += work.rows * work.length * TOKEN_BYTES
        if self.config.server:
            return 2 * trace + self.blocks * footprint.reading(work.rows * work.length, work.length, layers)
        budget = generation_budget(self.device, self.capacity - held - trace)
        rows, slots = footprint.batch(work.rows * self.config.tp_size, work.length, work.length, layers, budget)
        batch = footprint.generating(rows, slots, work.length, layers) - footprint.states(slots, layers)
        return trace + max(batch, trace)

    def _step(self, work: Work, held: float) -> float:
        """The drafter takes a step's passes in turn. Only generated states are there before their pass."""
        config, lengths, footprint = self.config, self.lengths, self.footprint
        rows, length = min(config.batch_size, work.rows), config.seq_length + self.drafter.shape.depth + 1
        making = generated = 0.0
        if work.generated:
            longest, per_target = work.length, work.length / work.generated
            targets = min(work.rows * work.generated, rows * row_targets(length))
            generated = footprint.states(self.parts * work.rows * work.length, self.layers)
            generated *= not config.server and generated <= self.backend.held_states_bytes
            earlier = generated * (1 - 1 / self.parts)
            making = earlier + self._generating(work, self.layers * bool(generated), held + earlier)
        else:
            longest, per_target = min(lengths.longest_chat, self.context_length), lengths.tokens_per_target
            targets = rows * length
        tokens = int(max(min(targets * per_target, rows * TOKENS_PER_TARGET * row_targets(length)), longest))
        trace, prefixes = footprint.states(tokens, self.layers), 0.0
        if self.blocks and not generated:
            making = max(making, footprint.reading(tokens * config.tp_size, longest, 0) + config.tp_size * trace)
        if self.blocks and config.data_path:
            prompt = footprint.cache(1, self.longest_prompt) + footprint.states(self.longest_prompt, self.layers)
            prefixes = min(prompt * (lengths.latest_answer > 0), self.backend.prefix_cache_bytes)
        return prefixes + max(making, generated + trace + self._drafter_pass(tokens, targets))

    def _drafter_pass(self, tokens: int, targets: int) -> float:
        config, drafter = self.config, self.drafter
        shares = drafter.anchor_shares(drafter.trained_depths)
        anchors = targets * shares[0]
        per_position, per_anchor = self._kept
        # Norms stay in float32 whatever the precision, and they keep about half.
        kept = (tokens * per_position + anchors * per_anchor) * (4 + self.compute_dtype.itemsize) / 8
        vocabulary = self.model.vocab_size if config.loss in WHOLE_TEACHER else drafter.shape.draft_vocab_size
        logits = min(chunk_rows(self.device, vocabulary), targets * sum(shares)) * vocabulary
        # Gradients, and whole copies of the weights and their gradients in the precision of the pass.
        copied = self.world.size > 1 or self.compute_dtype != torch.float32
        weights = self.trained * (4 / self.shards + copied * 2 * self.compute_dtype.itemsize)
        return weights + kept + 4 * self.backend.loss_copies * logits


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
