"""Prints docs/options.md from the settings' own descriptions."""

import inspect

from fms_fsdp.options import explain, sections
from speculator.cli import COMMANDS

print("""# Options

`speculator COMMAND --help` shows the same as this page, which `python scripts/options_page.py` prints.

A flag wins over the YAML file that `--config` names, which wins over the defaults. The file holds `name: value` lines,
unnested, up to 64 KiB. `--config` also takes the name of a preset in configs/, such as `fms_fsdp`. Lists are separated
by commas, and `none` unsets a flag. [Training](training.md#recipes) says how unset values are sized.""")

shown = []
for command, kind in COMMANDS.items():
    print(f"\n## speculator {command}\n\n{inspect.getdoc(kind)}")
    shared = [
        f"[{name}](#{name.lower().replace(' ', '-')})" for name, flags in sections(kind).items() if flags in shown
    ]
    if shared:
        print(f"\nIt also takes the flags under {', '.join(shared)}.")
    for name, flags in sections(kind).items():
        if flags not in shown:
            shown.append(flags)
            rows = (f"| `--{flag.name}` | {explain(flag)} |" for flag in flags)
            print("", f"### {name}", "", "| Flag | Meaning |", "| --- | --- |", *rows, sep="\n")
