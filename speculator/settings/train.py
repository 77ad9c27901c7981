"""The settings of `train`, by owner. Those that are unset at first are annotated as they are once the run has begun."""

from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

from fms_fsdp.data.options import DataOptions
from fms_fsdp.errors import UserError
from fms_fsdp.optim.options import ReplicaOptions
from fms_fsdp.options import changeable, curing, needless, option, per_launch
from speculator.settings.drafter import DrafterSettings
from speculator.settings.model import EngineSettings, ModelSettings, ServerSettings

# configs/ lies beside the package in a checkout, and inside it, as presets/, in a wheel.
PRESETS = {
    path.stem: path for name in ("../configs", "presets") for path in (Path(__file__).parents[1] / name).glob("*.yaml")
}
MINUTES = 20.0
# Compiling the base model takes a while, which only a long run wins back.
WORTH_COMPILING_MINUTES, WORTH_COMPILING_STEPS = 10, 2000
extensible = partial(option, None, resume="extension")


@dataclass(frozen=True, kw_only=True)
class DataSettings(DataOptions):
    regenerate: bool = option(False, "Replace the answers in the data by the base model's own.", of_text=True)
    answer_length: int = option(
        None, "Most tokens in a generated answer. Unset: by device, 12 times that if it reasons.", low=4, of_text=True
    )
    answer_temperature: float | None = option(
        None, "Temperature of answers. Unset: 0 and 0.7, or 0.6 with --regenerate.", low=0, of_text=True
    )
    corpus_tokens: int | None = extensible(
        "Tokens that the model generates when there is no --data_path.", low=1, of_text=True
    )
    example_prompts: str | None = option(
        None,
        "A few of your prompts, in any form that `prepare` reads. The model writes its corpus like them.",
        of_text=True,
    )
    system_prompt: str | None = option(None, "A text file with the system prompt for that corpus.", of_text=True)
    tools: str | None = option(None, "A JSON file with the list of tools for that corpus.", of_text=True)
    corpus_int8: bool | None = option(
        None,
        "On a CPU, generate that corpus with the model in 8 bits. Unset: with --minutes, where that is quicker. "
        "False also recomputes such states in --data_path.",
        of_text=True,
    )
    replay_tokens: int | None = extensible(
        "Tokens of --data_path whose hidden states are stored for offline training; 0 is none.",
        low=0,
        of_text=True,
        fms_fsdp=0,
    )
    trace_gb: float | None = changeable(
        None, "Most GB of hidden states held at once. Unset: 20 on disk, or what the ranks' memory has free.", low=0
    )
    generation_batch_size: int = curing(None, "Most chats in a shard of the corpus.", low=1)
    use_dummy_dataset: bool = option(False, "Train on counting tokens, to time a set-up.")
    vocab_size: int | None = option(None, "Range of the dummy tokens. Unset: the model's vocabulary.", low=2)
    resuming_dataset: bool = option(False, "Go on from the data position of the checkpoint in --ckpt_load_path.")
    logical_shards: int | None = needless("any number of ranks reads the same rows")
    num_workers: int | None = needless("rows are read straight from memory-mapped files")

    @property
    def has_examples(self) -> bool:
        return bool(self.example_prompts or self.system_prompt or self.tools)


@dataclass(frozen=True)
class ObjectiveOptions:
    loss: str = option(
        "kl",
        "Cross-entropy on the text, KL to the base model, -log of the acceptance rate, or KL turning into total "
        "variation as acceptance rises.",
        choices=("ce", "kl", "lk", "lk_hybrid"),
        section="Objective",
    )
    teacher_temperature: float = option(0.6, "Temperature of the distribution that is distilled.", above=0)
    depth_decay: float | None = option(
        None,
        "Weight of each depth's loss relative to the one before. Unset: each draft's chance of being reached.",
        above=0,
        high=1,
        fms_fsdp=0.8,
    )
    unroll_interval: int = option(
        None,
        "Train past the first draft position in one step of so many. Unset: 1, or on a CPU as the recipe has it.",
        low=1,
    )
    sampled_softmax: bool = option(
        None, "Score a draft vocabulary of over 4,096 tokens on a sample. Unset: in the tuned recipe on a CPU."
    )
    fsdp_activation_checkpointing: bool = per_launch(False, "Recompute the drafter's activations in the backward pass.")
    selective_checkpointing: str | None = needless("the frozen base model keeps no activations")
    use_torch_compile: bool | None = per_launch(
        None, "Compile the drafter, and on a GPU the base model. Unset, a long run compiles only the base model."
    )


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    ckpt_save_path: str | None = per_launch(
        None, "The run folder. Unset: runs/MODEL-DRAFTER or runs/MODEL-from-INIT_FROM, and -ENGINE.", section="Output"
    )
    check_memory: bool = per_launch(True, "Refuse a run that `speculator plan` expects to run out of memory.")
    ckpt_load_path: str | None = changeable(
        None, "Start from this run's weights if the run folder has no checkpoint.", may_be_empty=True
    )
    checkpoint_interval: int = changeable(
        None, "Steps between checkpoints. Unset: a tenth of the run.", low=1, fms_fsdp=10000
    )
    checkpoint_memory_interval: int = changeable(0, "Steps between checkpoints in shared memory; 0 is none.", low=0)
    keep_checkpoints: int = changeable(3, "Checkpoints kept on disk.", low=1)
    report_interval: int = changeable(
        None, "Steps between lines of metrics. Unset: about 50 lines in all.", low=1, fms_fsdp=100
    )
    smoke_test: str | None = per_launch(
        None,
        "The prompt that the base model answers first. Unset: chat, if the run needs the model's blocks at all.",
        choices=("chat", "code", "none"),
    )
    evaluate: bool = per_launch(
        True, "End by measuring the speculator, on your held-out chats or the built-in prompts, and in any --engine."
    )
    eval_prompts: int | None = per_launch(
        None, "Prompts in that measurement. Unset: 16, and 64 of your chats for what is not timed.", low=1
    )
    eval_tokens: int = per_launch(128, "New tokens for each of them.", low=2)
    use_profiler: bool = per_launch(False, "Write a torch profiler trace of a few steps to the run folder.")
    profiler_rank0_only: bool = per_launch(True, "Profile only the first rank.")
    tracker: str | None = per_launch(
        None, "Also send metrics here.", choices=("wandb", "aim", "tensorboard"), may_be_empty=True
    )
    tracker_dir: str | None = per_launch(None, "The tracker's folder. Unset: the run folder.", may_be_empty=True)
    tracker_project_name: str = per_launch("speculator", "The tracker's project.")
    tracker_run_id: str | None = per_launch(None, "Continue this tracker run. Unset: the run's own.", may_be_empty=True)


@dataclass(frozen=True, kw_only=True)
class TuningSettings(EngineSettings):
    tune_minutes: float | None = per_launch(None, "The --minutes of the `tune` that ends the run.", above=0)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(
    TuningSettings,
    OutputSettings,
    ReplicaOptions,
    ObjectiveOptions,
    DrafterSettings,
    DataSettings,
    ServerSettings,
    ModelSettings,
):
    """Train a speculator, measure it, and write it to the run folder. Running the command again resumes.

    Once it has finished, the same command on logs that have grown makes an update. That exits with status 3 unless its
    drafter is shown to be better, and so takes the served one's place.

    Settings that are left unset are sized for the model, the machine and --minutes.
    """

    minutes: float | None = changeable(
        None, f"Time for the corpus and training. More extends a run. Unset: {MINUTES:g}.", above=0, section="Schedule"
    )
    num_steps: int = extensible("Steps in both stages together. Replaces --minutes.", low=1)
    course: str | None = per_launch(None, "What the clock decided in a run, as its config.yaml has it to repeat it.")
    recipe: str = option(
        None,
        "Whose values unset flags take. Unset: fms_fsdp for an MLP with --num_steps and no --engine, or else tuned.",
        choices=("fms_fsdp", "tuned"),
    )
    seed: int = option(2023, "Seed of the weights, the data's order and all sampling.", low=0, high=2**32, of_text=True)
    seq_length: int = curing(None, "Targets in a stage 1 row. A chat's prompt comes on top.", low=1, fms_fsdp=4096)
    batch_size: int = curing(None, "Rows in one forward pass of one rank (the micro-batch).", low=1, fms_fsdp=2)
    global_batch_size: int = option(None, "Rows in a step. Unset: --batch_size on each starting rank.", low=1)
    stage2_share: float | None = extensible("Stage 2's share of the time or the steps; 0 leaves it out.", low=0, high=1)
    stage2_start_step: int = extensible(
        "The last step of stage 1. Stage 2 trains on fresh samples.", low=0, fms_fsdp=15000
    )
    stage2_batch_size: int = curing(None, "Prompts that take the place of a batch in stage 2.", low=1, fms_fsdp=96)
    stage2_prompt_length: int = option(None, "Tokens in a stage 2 prompt of plain text.", low=1, fms_fsdp=64)
    stage2_seq_length: int = curing(None, "Tokens generated from each stage 2 prompt.", low=2, fms_fsdp=256)
    training_stage: str | None = needless("speculators have one schedule")

    def __post_init__(self) -> None:
        self.base_name()  # which is needed
        TuningSettings.__post_init__(self)
        if self.asks_for_engine and self.engine in (None, "transformers"):
            raise UserError(f"--{self.asks_for_engine} needs --engine=vllm, sglang or llama.cpp.")
        if (self.datasets or self.regenerate) and not (self.data_path or self.use_dummy_dataset):
            raise UserError("--datasets and --regenerate need --data_path.")
        if self.weights and len(self.weights) != max(len(self.datasets), 1):
            raise UserError(
                f"--weights has {len(self.weights)} values for {len(self.datasets)} --datasets. Give one each."
            )

    @property
    def asks_for_engine(self) -> str | None:
        """A flag that only a running engine can obey."""
        return next((field.name for field in fields(TuningSettings) if getattr(self, field.name)), None)

    @property
    def compile_blocks(self) -> bool:
        if self.use_torch_compile is not None:
            return self.use_torch_compile
        if self.minutes:
            return self.minutes >= WORTH_COMPILING_MINUTES
        return (self.num_steps or 0) >= WORTH_COMPILING_STEPS
