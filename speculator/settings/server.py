"""A running server that takes the base model's place."""

from dataclasses import dataclass

from fms_fsdp.options import option


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Shared by the commands that have the base model write text."""

    server: str | None = option(
        None,
        "The URL of an OpenAI-compatible server of the base model, which then writes all text. Its API key, if it has "
        "one, is read from SPECULATOR_API_KEY.",
        section="Server",
    )
    server_model: str | None = option(None, "The model's name on a server that has several.")
    server_concurrency: int = option(256, "Requests that each rank keeps in flight.", low=1, high=4096)
    server_timeout: float = option(600.0, "Seconds that the server may go without answering any request.", above=0)
    server_layers: tuple[int, ...] = option(
        (), "The layers that a vLLM extracts, if `speculator vllm` did not write its command.", low=0
    )
