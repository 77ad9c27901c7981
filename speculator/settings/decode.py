"""The settings of `evaluate` and `generate`."""

from dataclasses import MISSING, dataclass

from fms_fsdp.options import option
from speculator.settings.drafter import SPECULATOR_PATH
from speculator.settings.model import ModelSettings
from speculator.settings.sampling import PromptSettings, SamplingSettings


@dataclass(frozen=True, kw_only=True)
class DecodeSettings(SamplingSettings, ModelSettings):
    speculator_path: str | None = option(None, f"{SPECULATOR_PATH} Unset: the model's MTP head.", section="Decoding")
    draft_tokens: int | None = option(None, "Tokens that it drafts ahead. Unset: as in training.", low=1, high=64)
    tree_size: int | None = option(
        None, "Drafted tokens in a pass. Unset: as many as pay on this machine.", low=0, high=256
    )


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(PromptSettings, DecodeSettings):
    """Measure acceptance length, speed-up and mismatches. The base model is remembered; --model_path overrides it."""

    timed: bool = option(
        True, "False measures acceptance alone, from batched answers, several times sooner.", section="Measuring"
    )
    output: str | None = option(None, "Write the figures and the answers to this JSON file.")


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(DecodeSettings):
    """Stream the model's answer, decoded speculatively. Standard output is the new text alone."""

    prompt: str = option(MISSING, "The text to answer or continue.", may_be_empty=True)
    compare: bool = option(False, "Decode plainly too, and show both speeds.")
