"""The settings of `bench`."""

from dataclasses import MISSING, dataclass

from fms_fsdp.options import option
from speculator.settings.sampling import PromptSettings, SamplingSettings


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
    server_model: str | None = option(None, "The model's name on a server that has several.")
    server_timeout: float = option(600.0, "Seconds after which a request counts as dropped.", above=0)
    concurrency: tuple[int, ...] = option(
        (), "Requests in flight; all prompts are sent at each. Unset: 1, 4 and 16.", low=1, high=4096
    )
    output: str | None = option(None, "Write the figures to this JSON file. RUN/bench*.json joins that run's report.")
