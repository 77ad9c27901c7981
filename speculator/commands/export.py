"""`speculator export`: write a speculator in an engine's format."""

import logging
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from fms_fsdp.base.loading.load import load_description
from fms_fsdp.base.loading.names import canonical_name
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.errors import UserError
from fms_fsdp.folders import check_replaceable
from fms_fsdp.mesh import World
from speculator.drafters.stored import Speculator
from speculator.export import export as export_speculator
from speculator.export import is_export
from speculator.export.hub import check_repository, push
from speculator.export.serving import serving_command, tune_command
from speculator.settings.commands import ExportConfig
from speculator.storage.locate import base_name_of, find_ours, find_speculator, for_model

log = logging.getLogger(__name__)


def export(config: ExportConfig) -> None:
    if config.output:
        check_replaceable(Path(config.output).expanduser(), is_export)  # before any weights load
    repository = config.push_to_hub and check_repository(config.push_to_hub)
    speculator = find_ours(config.speculator_path) or find_speculator(config.speculator_path, _base_of_export(config))
    speculator = replace(speculator, trust_remote_code=config.trust_remote_code)
    if config.tokenizer_path:
        speculator = replace(speculator, tokenizer_path=canonical_name(config.tokenizer_path))
    if config.model_path:
        speculator = for_model(speculator, config.model_path)
    with TemporaryDirectory() as temporary:
        output = Path(config.output or Path(temporary, "export")).expanduser()
        export_speculator(speculator, config.format, output)
        if config.output:
            print_command(speculator, config.format, output)
        if repository:
            push(output, repository, speculator)


def print_command(
    speculator: Speculator, format: str, output: Path, engine: str | None = None, run: Path | None = None
) -> None:
    """Tuning a `run` records the result in it."""
    if tune := tune_command(speculator, format, run or output, engine):
        log.info("Not measured: this may be slower than no drafter. Where it will be served, run\n\n  %s\n", tune)
    log.info("To serve %s:", output)
    print(serving_command(speculator, format, output, engine))


def _base_of_export(config: ExportConfig) -> BaseDescription:
    name = config.model_path or base_name_of(config.speculator_path)
    try:
        return load_description(BaseOptions(name, trust_remote_code=config.trust_remote_code), World())
    except UserError as error:
        hint = f" The export names {name} as its base model; if that has moved, give --model_path."
        raise UserError(f"{error}{'' if config.model_path else hint}") from None
