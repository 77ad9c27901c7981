"""`speculator capture`: store the outputs of the base model's modules."""

import logging
from pathlib import Path

from safetensors import safe_open

from fms_fsdp.base.module_outputs import capture as capture_modules
from fms_fsdp.base.module_outputs import save_capture
from fms_fsdp.data.prompts import read_prompts
from fms_fsdp.mesh import join_world
from speculator.commands.opening import open_base
from speculator.commands.outputs import output_file
from speculator.settings.commands import CaptureConfig

log = logging.getLogger(__name__)


def capture(config: CaptureConfig) -> None:
    prompts = read_prompts(config.prompts, config.col_name, config.max_prompts)
    output = output_file(config.output, _is_capture)
    with join_world(config.device) as world:
        base = open_base(config, world)
        tokens = [prompt.tokens(base.tokenizer, config.raw) for prompt in prompts]
        captured = capture_modules(base, tokens, list(config.modules))
        if world.leader:
            save_capture(captured, output)
        log.info("Wrote %s.", output)


def _is_capture(path: Path) -> bool:
    with safe_open(path, "pt") as stored:
        names = stored.keys()
        return "format_version" in (stored.metadata() or {}) and all("/" in name for name in names)
