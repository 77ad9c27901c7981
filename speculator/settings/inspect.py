"""The settings of `capture` and `report`."""

from dataclasses import MISSING, dataclass

from fms_fsdp.options import option
from speculator.settings.model import ModelSettings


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
