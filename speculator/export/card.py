"""An export's model card."""

from pathlib import Path

from fms_fsdp.folders import replacing_folder
from speculator.drafters.model_card import write_model_card
from speculator.drafters.stored import Speculator
from speculator.export.serving import serving_command, tune_command


def write_card(speculator: Speculator, format: str, folder: Path) -> None:
    command, tune = serving_command(speculator, format, "."), tune_command(speculator, format, ".")
    write_model_card(speculator.describe(), folder, command, tune)


def update_card(speculator: Speculator, format: str, export: Path) -> None:
    """With what has been measured since its weights were written."""
    with replacing_folder(export, amend=True) as partial:
        write_card(speculator, format, partial)
