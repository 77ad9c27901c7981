"""Prints docs/options.md from the settings' own descriptions."""

import inspect

from fms_fsdp.options import explain, fields
from speculator.cli import COMMANDS
from speculator.settings.model import ModelSettings

INTRODUCTION = """# Options

`python scripts/options_page.py > docs/options.md` writes this page, and `speculator COMMAND --help` shows the same.

A flag wins over the YAML file that `--config` names, which wins over the defaults. The file holds `name: value` lines,
unnested, up to 64 KiB. `--config` also takes the name of a preset in configs/, such as `fms_fsdp`. Lists are separated
by commas. [Training](training.md) says how unset values are sized.

## The base model

These belong to every command but `export` and `report`.
"""


def table(settings: list) -> str:
    rows = (f"| `--{field.name}` | {explain(field)} |" for field in settings)
    return "\n".join(["| Flag | Meaning |", "| --- | --- |", *rows])


print(INTRODUCTION, table(list(fields(ModelSettings))), sep="\n")
for command, kind in COMMANDS.items():
    inherited = fields(COMMANDS["train"] if command == "plan" else ModelSettings)
    note = " It takes all the flags of `train`." * (command == "plan")
    own = [field for field in fields(kind) if field not in inherited]
    print(f"\n## speculator {command}\n\n{inspect.getdoc(kind)}{note}\n\n{table(own)}")
