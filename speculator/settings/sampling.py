"""How tokens are picked, and for which prompts, in the commands that decode or measure."""

from dataclasses import dataclass

from fms_fsdp.options import option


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
