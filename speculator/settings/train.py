"""The settings of `train` and `plan`."""

from dataclasses import dataclass
from pathlib import Path

from fms_fsdp.errors import UserError
from fms_fsdp.options import option
from speculator.settings.drafter import DrafterSettings
from speculator.settings.model import ModelSettings
from speculator.settings.server import ServerSettings

# configs/ lies beside the package in a checkout, and inside it, as presets/, in a wheel.
PRESETS = {
    path.stem: path for name in ("../configs", "presets") for path in (Path(__file__).parents[1] / name).glob("*.yaml")
}
MINUTES = 20.0
# Compiling the base model takes some seconds, and saves a tenth of its time.
WORTH_COMPILING_MINUTES, WORTH_COMPILING_STEPS = 10, 2000
PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
NEEDLESS = "Accepted from fms-fsdp scripts, and needless here:"


@dataclass(frozen=True, kw_only=True)
class TrainConfig(DrafterSettings, ServerSettings, ModelSettings):
    """Train a speculator, measure it, and write it to the run folder. Running the command again resumes.

    Settings that are left unset are sized for the model, the machine and --minutes.
    """

    data_path: str | None = option(
        None,
        "Arrow shards, or text, chat or prompts in any form that `prepare` reads. Unset: the model writes a corpus.",
        section="Data",
    )
    datasets: tuple[str, ...] = option((), "Folders under --data_path to mix, separated by commas.")
    weights: tuple[float, ...] = option((), "Each data set's share of the targets. Unset: by size.", low=0)
    file_type: str = option("auto", "What --data_path holds.", choices=("auto", "arrow", "hf_parquet"))
    col_name: str | None = option(None, "The column to read, where there is doubt.")
    regenerate: bool = option(False, "Replace the answers in the data by the base model's own.")
    answer_length: int | None = option(
        None, "Most tokens in an answer that the base model writes. Unset: 12 times more if it reasons first.", low=4
    )
    answer_temperature: float | None = option(
        None,
        "Temperature of those answers: the one that you serve at. Unset: 0 and 0.7, or 0.6 with --regenerate.",
        low=0,
    )
    corpus_tokens: int | None = option(
        None, "Size of the corpus that the model writes when there is no data. More extends a finished run.", low=1
    )
    corpus_int8: bool | None = option(
        None,
        "On a CPU, write that corpus with the model in 8 bits. Unset: with --minutes, where that is quicker. "
        "False also recomputes such states in --data_path.",
    )
    replay_tokens: int | None = option(
        None, "Tokens of --data_path whose hidden states are stored and replayed; 0 stores none.", low=0, recipe=0
    )
    trace_gb: float = option(20.0, "Most disk space for stored hidden states, in GB.", low=0)
    generation_batch_size: int | None = option(None, "Most rows of the corpus that a rank generates at once.", low=1)
    validation_share: float | None = option(
        None, "Share of documents held out. Unset: 0.02.", low=0, high=0.5, recipe=0
    )
    use_dummy_dataset: bool = option(False, "Train on counting tokens, to time a set-up.")
    vocab_size: int | None = option(None, "Range of the dummy tokens. Unset: the model's vocabulary.", low=2)
    seq_length: int | None = option(None, "Targets in a stage 1 row. A chat's prompt comes on top.", low=1, recipe=4096)
    bos_token: int | None = option(None, "Token put before each document of fms-fsdp shards.", low=0, may_be_empty=True)
    eos_token: int | None = option(
        None, "Token put after each document of fms-fsdp shards. Unset: the model's.", low=0, may_be_empty=True
    )
    bol_token: int | None = option(None, "Token put at the start of each row.", low=0, may_be_empty=True)
    eol_token: int | None = option(None, "Token put at the end of each row.", low=0, may_be_empty=True)
    strip_tokens: tuple[int, ...] = option((), "Tokens removed from both ends of fms-fsdp documents.", low=0)
    resuming_dataset: bool = option(False, "Go on from the data position of the checkpoint in --ckpt_load_path.")

    minutes: float | None = option(
        None,
        f"Time for writing the corpus and training. More than a finished run had extends it. Unset: {MINUTES:g}.",
        above=0,
        section="Training",
    )
    num_steps: int | None = option(None, "Steps in both stages together. Replaces --minutes.", low=1)
    recipe: str | None = option(
        None,
        "Whose values unset flags take. Unset: fms_fsdp for an MLP with --num_steps and no --engine, or else tuned.",
        choices=("fms_fsdp", "tuned"),
    )
    stage2_share: float | None = option(
        None, "Stage 2's share of the training time, or of --num_steps; 0 leaves it out.", low=0, high=1
    )
    stage2_start_step: int | None = option(None, "The last step of stage 1.", low=0, recipe=15000)
    batch_size: int | None = option(None, "Rows in one pass of one rank.", low=1, recipe=2)
    global_batch_size: int | None = option(None, "Rows in a step. Unset: --batch_size on each starting rank.", low=1)
    stage2_batch_size: int | None = option(None, "Prompts that take the place of a batch in stage 2.", low=1, recipe=96)
    stage2_prompt_length: int | None = option(None, "Tokens in a stage 2 prompt of plain text.", low=1, recipe=64)
    stage2_seq_length: int | None = option(None, "Tokens generated from each stage 2 prompt.", low=2, recipe=256)
    optimizer: str | None = option(
        None,
        "AdamW, or Muon for the matrices with AdamW for the rest. Unset: muon.",
        choices=("adamw", "muon"),
        recipe="adamw",
    )
    learning_rate: float | None = option(None, "Peak learning rate.", above=0, recipe=3e-4)
    grad_clip_thresh: float = option(1.0, "Largest gradient norm.", above=0)
    loss: str = option(
        "kl",
        "Cross-entropy on the text, KL to the base model, -log of the acceptance rate, or KL turning into total "
        "variation as acceptance rises.",
        choices=("ce", "kl", "lk", "lk_hybrid"),
    )
    teacher_temperature: float = option(0.6, "Temperature of the distribution that is distilled.", above=0)
    depth_decay: float = option(0.8, "Weight of each depth's loss relative to the one before.", above=0, high=1)
    seed: int = option(2023, "Seed of the weights, the order of the data and all sampling.", low=0, high=2**32)
    speculator_sharding: str = option(
        "no_shard",
        "How the drafter lies over the ranks.",
        choices=("no_shard", "sdp", "fsdp", "hybrid", "hybrid_zero2"),
    )
    mixed_precision: bool = option(True, "Compute in bfloat16 where the device is fast at it. Weights stay float32.")
    param_dtype: str | None = option(None, "Compute precision, overriding --mixed_precision.", choices=PRECISIONS)
    reduce_dtype: str = option("fp32", "Precision in which ranks sum their gradients.", choices=PRECISIONS)
    backward_prefetch: bool = option(True, "Gather a sharded drafter's next block during the backward pass.")
    fsdp_activation_checkpointing: bool = option(False, "Recompute the drafter's activations in the backward pass.")
    use_torch_compile: bool | None = option(
        None, "Compile the drafter, and on a GPU the base model. Unset, a long run compiles only the base model."
    )

    ckpt_save_path: str | None = option(
        None, "The run folder. Unset: runs/MODEL-DRAFTER or runs/MODEL-from-INIT_FROM, and -ENGINE.", section="Output"
    )
    ckpt_load_path: str | None = option(
        None, "Start from this run's weights if the run folder has no checkpoint.", may_be_empty=True
    )
    checkpoint_interval: int | None = option(None, "Steps between checkpoints.", low=1, recipe=10000)
    checkpoint_memory_interval: int = option(0, "Steps between checkpoints in shared memory; 0 is none.", low=0)
    keep_checkpoints: int = option(3, "Checkpoints kept on disk.", low=1)
    report_interval: int | None = option(None, "Steps between lines of metrics.", low=1, recipe=100)
    smoke_test: str | None = option(
        None,
        "The prompt that the base model answers first. Unset: chat, if the run needs the model's blocks at all.",
        choices=("chat", "code", "none"),
    )
    evaluate: bool = option(True, "End by measuring the speculator on the built-in prompts.")
    eval_prompts: int = option(16, "Prompts in that measurement.", low=1)
    eval_tokens: int = option(128, "New tokens for each of them.", low=2)
    use_profiler: bool = option(False, "Write a torch profiler trace of a few steps to the run folder.")
    profiler_rank0_only: bool = option(True, "Profile only the first rank.")
    tracker: str | None = option(
        None, "Also send metrics here.", choices=("wandb", "aim", "tensorboard"), may_be_empty=True
    )
    tracker_dir: str | None = option(None, "The tracker's folder. Unset: the run folder.", may_be_empty=True)
    tracker_project_name: str = option("speculator", "The tracker's project.")
    tracker_run_id: str | None = option(
        None, "Continue this tracker run. A resumed run continues its own.", may_be_empty=True
    )

    logical_shards: int | None = option(
        None, f"{NEEDLESS} any number of ranks reads the same rows.", section="Needless"
    )
    num_workers: int | None = option(None, f"{NEEDLESS} rows are read straight from memory-mapped files.")
    selective_checkpointing: str | None = option(None, f"{NEEDLESS} the frozen base model keeps no activations.")
    training_stage: str | None = option(None, f"{NEEDLESS} speculators have one schedule.")

    def __post_init__(self) -> None:
        self.required_model_path()
        if (self.datasets or self.regenerate) and not (self.data_path or self.use_dummy_dataset):
            raise UserError("--datasets and --regenerate need --data_path.")
        if self.weights and len(self.weights) != max(len(self.datasets), 1):
            raise UserError(
                f"--weights has {len(self.weights)} values for {len(self.datasets)} --datasets. Give one each."
            )

    @property
    def compile_blocks(self) -> bool:
        """For `BaseOptions`."""
        if self.use_torch_compile is not None:
            return self.use_torch_compile
        return (
            self.minutes >= WORTH_COMPILING_MINUTES if self.minutes else (self.num_steps or 0) >= WORTH_COMPILING_STEPS
        )


@dataclass(frozen=True, kw_only=True)
class PlanConfig(TrainConfig):
    """Estimate a run's mesh, memory, traffic and tokens from the model's config. Loads no weights."""

    world_size: int | None = option(None, "Ranks in the job. Unset: --nproc.", low=1, section="Plan")
