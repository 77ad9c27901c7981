"""The settings of `export`."""

from dataclasses import MISSING, dataclass

from fms_fsdp.errors import UserError
from fms_fsdp.options import option
from speculator.settings.drafter import SPECULATOR_PATH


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
