"""The settings of `prepare`."""

from dataclasses import MISSING, dataclass

from fms_fsdp.options import option
from speculator.settings.model import ModelSettings
from speculator.settings.server import ServerSettings


@dataclass(frozen=True, kw_only=True)
class PrepareConfig(ServerSettings, ModelSettings):
    """Turn text, chat or prompts into Arrow shards. The model answers prompts that have no answer."""

    input: str = option(MISSING, "A file, a folder, a glob or a hub data set's name.", section="Data")
    output: str | None = option(None, "The folder to write.")
    show: int | None = option(
        None, "Print this many documents, with the trained tokens in ⟦ ⟧, and write nothing.", low=1
    )
    col_name: str | None = option(None, "The column to read, where there is doubt.")
    regenerate: bool = option(False, "Replace the answers in the data by the base model's own.")
    answer_length: int | None = option(
        None, "Most tokens in an answer that the base model writes. Unset: 512, or 6,144 if it reasons first.", low=4
    )
    seed: int = option(2023, "Seed for sampling those answers.", low=0, high=2**32)
