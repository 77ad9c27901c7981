"""The settings of the commands other than `train`. Each class's docstring is its command's help."""

from dataclasses import MISSING, dataclass
from typing import Any

from fms_fsdp.data.options import FETCH_IMAGES
from fms_fsdp.errors import UserError
from fms_fsdp.options import option
from speculator.settings.drafter import SPECULATOR_PATH
from speculator.settings.model import ChatSettings, EngineSettings, ModelSettings, ServerSettings
from speculator.settings.train import TrainConfig


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    max_new_tokens: int = option(128, "Most new tokens for a prompt.", low=1, section="Sampling")
    temperature: float | None = option(None, "Unset or 0 is greedy.", low=0)
    top_p: float | None = option(None, "Sample from the likeliest tokens that hold this probability.", above=0, high=1)
    top_k: int | None = option(None, "Sample from this many likeliest tokens; 0 or -1 is all.", low=-1)
    generation_config: bool = option(False, "Take an unset temperature, top_p and top_k from the model's own config.")
    seed: int = option(0, "Seed for sampling.", low=0, high=2**32)
    raw: bool = option(False, "Use no chat template.")


@dataclass(frozen=True, kw_only=True)
class PromptSettings:
    prompts: str | None = option(
        None, "Prompts or conversations, in any form that `prepare` reads. Unset: the built-in ones.", section="Prompts"
    )
    col_name: str | None = option(None, "The column of prompts, where there is doubt.")
    max_prompts: int | None = option(None, "Use only the first so many.", low=1)
    fetch_images: bool = option(False, FETCH_IMAGES)


@dataclass(frozen=True, kw_only=True)
class DecodeSettings(SamplingSettings, ModelSettings):
    speculator_path: str | None = option(None, f"{SPECULATOR_PATH} Unset: the model's MTP head.", section="Decoding")
    draft_tokens: int | None = option(None, "Tokens that it drafts ahead. Unset: as in training.", low=1, high=64)
    tree_size: int | None = option(
        None, "Drafted tokens that a forward pass verifies. Unset: as many as pay on this machine.", low=0, high=256
    )


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(PromptSettings, DecodeSettings):
    """Measure acceptance length, speed-up and mismatches. The base model is remembered; --model_path overrides it."""

    baseline: str | None = option(
        None,
        "Another speculator, to draft along the same answers. The exit status is 3 unless ours is shown to be better.",
        section="Measuring",
    )
    timed: bool | None = option(
        None,
        "False measures acceptance alone, from batched answers, several times sooner. Unset: true without --baseline.",
    )
    output: str | None = option(None, "Write the figures and the answers to this JSON file.")


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(DecodeSettings):
    """Stream the model's answer, decoded speculatively. Standard output is the new text alone."""

    prompt: str = option(MISSING, "The text to answer or continue.", may_be_empty=True, section="Prompt")
    images: tuple[str, ...] = option((), "Files or URLs of images that go before it, separated by commas.")
    compare: bool = option(False, "Decode plainly too, and show both speeds.")


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    """Write a speculator in the format that a serving engine loads."""

    speculator_path: str = option(MISSING, SPECULATOR_PATH)
    format: str = option(
        MISSING, "The format.", choices=("fms", "arctic", "speculators", "sglang", "transformers", "gguf", "mtp")
    )
    output: str | None = option(None, "The folder to write. Needed unless it is pushed to the hub.")
    push_to_hub: str | None = option(
        None, "Upload it to this repository of the Hugging Face hub. A new one is private."
    )
    model_path: str | None = option(None, "The base model, if not the one that the speculator names.")
    tokenizer_path: str | None = option(None, "The tokenizer, if the one that the speculator names has moved.")
    trust_remote_code: bool = option(False, "Run Python code that comes with the base model.")

    def __post_init__(self) -> None:
        if not (self.output or self.push_to_hub):
            raise UserError("--output is needed: the folder to write. Or give --push_to_hub.")


@dataclass(frozen=True, kw_only=True)
class BenchConfig(PromptSettings, SamplingSettings):
    """Measure speed and acceptance in a running vLLM, SGLang or llama.cpp. It needs none of the model's files."""

    server: str = option(
        MISSING,
        "The URL of the server with the drafter. An API key is read from SPECULATOR_API_KEY.",
        section="Servers",
    )
    baseline_server: str | None = option(
        None,
        "The URL of a server of the same model with no drafter. Its API key is read from SPECULATOR_BASELINE_API_KEY.",
    )
    baseline: str | None = option(None, "In its place, the --output of an earlier `bench` of such a server.")
    server_model: str | None = option(None, "The model's name on a server that has several.")
    server_timeout: float = option(600.0, "Seconds after which a request counts as dropped.", above=0)
    concurrency: tuple[int, ...] = option(
        (), "Requests in flight; all prompts are sent at each. Unset: 1, 4 and 16.", low=1, high=4096
    )
    output: str | None = option(None, "Write the figures to this JSON file. RUN/bench*.json joins that run's report.")

    def __post_init__(self) -> None:
        if self.baseline and self.baseline_server:
            raise UserError("--baseline and --baseline_server are both given. Give one.")


@dataclass(frozen=True, kw_only=True)
class TargetSettings:
    engine: str = option(MISSING, "The engine to start.", choices=("vllm", "sglang", "llama.cpp"), section="Model")
    model_path: str | None = option(None, "The base model. Unset: the one that the speculator names.")
    speculator_path: str | None = option(None, SPECULATOR_PATH)
    revision: str | None = option(None, "A branch, tag or commit of the hub model.")
    trust_remote_code: bool = option(False, "Run Python code that comes with the model, here and in the engine.")


@dataclass(frozen=True, kw_only=True)
class TuneConfig(PromptSettings, SamplingSettings, EngineSettings, ChatSettings, TargetSettings):
    """Start an engine, find the fastest way to serve a model on this machine, and print that command."""

    concurrency: int = option(1, "Requests in flight.", low=1, high=4096, section="Tuning")
    minutes: float | None = option(
        None, "Time for measuring. Unset: 12, or more where the engine is slow to start or to answer.", above=0
    )
    output: str | None = option(None, "Write the result to this JSON file. Unset: a run's tune.json, report and cards.")
    work_path: str | None = option(
        None, "The folder for converted models and the engine's logs. Unset: RUN/serving, or runs/MODEL-serving."
    )

    def __post_init__(self) -> None:
        EngineSettings.__post_init__(self)
        if self.revision and not self.model_path:
            raise UserError("--revision needs --model_path.")


@dataclass(frozen=True, kw_only=True)
class PrepareConfig(ServerSettings, ModelSettings):
    """Turn text, chat or prompts into Arrow shards. The model answers prompts that have no answer."""

    input: str = option(MISSING, "A file, a folder, a glob or a hub data set's name.", section="Input")
    output: str | None = option(None, "The folder to write.")
    show: int | None = option(
        None, "Print this many documents, with the trained tokens in ⟦ ⟧, and write nothing.", low=1
    )
    col_name: str | None = option(None, "The column to read, where there is doubt.")
    fetch_images: bool = option(False, FETCH_IMAGES)
    regenerate: bool = option(False, "Replace the answers in the data by the base model's own.")
    answer_length: int | None = option(
        None, "Most tokens in an answer that the base model writes. Unset: 512, or 6,144 if it reasons first.", low=4
    )
    seed: int = option(2023, "Seed for sampling those answers.", low=0, high=2**32)


@dataclass(frozen=True, kw_only=True)
class CaptureConfig(ModelSettings):
    """Store the outputs of modules of the base model, for each prompt."""

    prompts: str = option(MISSING, "Prompts, in any form that `prepare` reads.", section="Capture")
    modules: tuple[str, ...] = option(MISSING, "Module names such as model.layers.3.mlp, separated by commas.")
    output: str = option(MISSING, "The safetensors file to write.")
    col_name: str | None = option(None, "The column of prompts, where there is doubt.")
    max_prompts: int | None = option(None, "Use only the first so many.", low=1)
    raw: bool = option(False, "Use no chat template.")


@dataclass(frozen=True, kw_only=True)
class ReportConfig:
    """Write a page about a run, finished or not, or compare several. Name the run folders after the command."""

    runs: tuple[str, ...] = option(MISSING, "The run folders.", positional=True)
    bench: tuple[str, ...] = option((), "Outputs of `bench` to show too, beside each run's own bench*.json.")
    output: str | None = option(None, "The file to write. Unset: report.html, in the run folder if there is just one.")


@dataclass(frozen=True, kw_only=True)
class RollbackConfig:
    """Serve again the drafter that a run's latest update replaced. Name the run folder after the command."""

    run: tuple[str, ...] = option(MISSING, "The run folder.", positional=True)

    def __post_init__(self) -> None:
        if len(self.run) != 1:
            raise UserError("Name one run folder.")


@dataclass(frozen=True, kw_only=True)
class PlanConfig(TrainConfig):
    """Estimate a run's mesh, memory, traffic and tokens from the model's config.

    It loads no weights, unless --engine is at hand: then it times that, and forecasts the speed-up.
    """

    world_size: int | None = option(None, "Ranks in the job. Unset: --nproc.", low=1, section="Plan")


@dataclass(frozen=True, kw_only=True)
class VllmConfig(TrainConfig):
    """Print the `vllm serve` command that extracts the hidden states which `train` needs with the same flags."""

    hidden_states_path: str = option(
        MISSING, "A folder that the server and the trainer both see, such as /dev/shm/states.", section="vLLM"
    )
    server_gpus: int | None = option(None, "Divide the model over as many of so many GPUs as its heads allow.", low=1)


COMMANDS: dict[str, Any] = {
    "train": TrainConfig,
    "tune": TuneConfig,
    "evaluate": EvaluateConfig,
    "generate": GenerateConfig,
    "export": ExportConfig,
    "bench": BenchConfig,
    "prepare": PrepareConfig,
    "capture": CaptureConfig,
    "plan": PlanConfig,
    "report": ReportConfig,
    "rollback": RollbackConfig,
    "vllm": VllmConfig,
}
