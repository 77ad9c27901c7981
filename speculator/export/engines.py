"""What each engine serves, and so what `--engine` chooses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fms_fsdp.errors import UserError
from speculator.drafters.stored import Speculator
from speculator.export.formats import mtp as mtp_format
from speculator.export.formats import sglang
from speculator.export.formats.vllm_options import vllm_command
from speculator.export.registry import BY_NAME, serving_command
from speculator.export.targets import RELEASES, gives_hidden_states


@dataclass(frozen=True)
class Route:
    """How a family gets into an engine."""

    format: str
    own_command: Callable[[Speculator, str], str] | None = None  # where the format's is for another engine

    def command(self, speculator: Speculator, path: Path | str) -> str:
        if self.own_command:
            return self.own_command(speculator, str(path))
        return serving_command(speculator, self.format, path)


# Each engine's families, the best first.
ENGINES = {
    "vllm": {
        "mtp": Route("mtp", mtp_format.vllm_command),
        "eagle3": Route("speculators"),
        "dflash": Route("speculators"),
        "llama": Route("transformers", lambda speculator, path: vllm_command(speculator, "draft_model", path)),
        "mlp": Route("fms"),
    },
    "sglang": {
        "mtp": Route("mtp", mtp_format.sglang_command),
        "eagle3": Route("sglang"),
        "dflash": Route("sglang"),
        "llama": Route("transformers", partial(sglang.chain_command, "STANDALONE")),
    },
    "llama.cpp": {"eagle3": Route("gguf"), "dflash": Route("gguf"), "llama": Route("gguf")},
    "transformers": {"llama": Route("transformers")},
}


def families_served(engine: str, base_config: Any) -> list[str]:
    return [family for family in ENGINES[engine] if gives_hidden_states(engine, family, base_config)]


def check_family(engine: str, family: str, base_config: Any) -> None:
    served = families_served(engine, base_config)
    if family in served:
        return
    if family in ENGINES[engine]:
        fault = f"{RELEASES[engine]} cannot give the hidden states of {base_config.architectures[0]} to {family}"
    else:
        fault = f"--engine={engine} serves no {family} drafter"
    flags = " or ".join(f"--drafter={name}" for name in served if name != "mtp")
    raise UserError(f"{fault}. Train with {flags}, or without --engine.")


def check_servable(engine: str, family: str, shape: Any, base_config: Any) -> None:
    check_family(engine, family, base_config)
    variants = BY_NAME[ENGINES[engine][family].format][family].faults(shape, base_config)
    if faults := [fault for fault, present in variants.items() if present]:
        raise UserError(
            f"This {family} drafter {faults[0]}, which {engine} cannot run. Change that, choose another --drafter, or "
            "leave out --engine."
        )
