"""The command line: read the flags, start the ranks, run the command, and put any failure in the user's terms."""

import inspect
import os
import re
import sys
import textwrap
import time
from dataclasses import fields
from importlib import import_module
from importlib.metadata import version
from itertools import pairwise
from typing import Any

import fire
from fire.decorators import SetParseFn

from fms_fsdp.errors import NotBetter, UserError, suggest
from fms_fsdp.options import explain, read_values, sections
from fms_fsdp.terminal import take_terminal
from speculator.settings.commands import (
    COMMANDS,
)
from speculator.settings.train import PRESETS
from speculator.settings.unused import without_unused

# sysexits.h's "try again": the run stopped on request with a checkpoint, and is not finished.
STOPPED = 75
NOT_BETTER = 3
QUIET_SECONDS = 3
HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"
FLAG = re.compile("--|-[a-zA-Z]")


def main(arguments: list[str] | None = None) -> None:
    name, *flags = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    take_terminal("fms_fsdp", "speculator")
    try:
        if {"--help", "-h"} & {name, *flags}:
            print(usage(name))
        elif name == "--version":
            print(f"speculator {version('speculator')}")
        elif name not in COMMANDS:
            raise UserError(f"{name} is not a command.{suggest(name, COMMANDS)} The commands: {', '.join(COMMANDS)}.")
        else:
            positional = next((f.name for f in fields(COMMANDS[name]) if "positional" in f.metadata), None)
            _run(name, read_values(COMMANDS[name], read_flags(flags, positional), PRESETS), [name, *flags])
    except UserError as error:
        _fail(str(error))
    except NotBetter as verdict:
        print(verdict, file=sys.stderr)
        sys.exit(NOT_BETTER)
    except OSError as error:
        _fail(f"{error}. Check the path, its permissions and the free space, then run the command again.")
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to go on.", file=sys.stderr)
        sys.exit(130)


def usage(name: str) -> str:
    if name not in COMMANDS:
        listed = "\n".join(f"  {command:10}{_first_sentence(kind)}" for command, kind in COMMANDS.items())
        return f"Usage: speculator COMMAND --flag=value ...\n\n{listed}\n\nCOMMAND --help explains its flags."
    lines = [f"Usage: speculator {name} [--config=FILE.yaml] --flag=value ...", "", str(inspect.getdoc(COMMANDS[name]))]
    lines.append("Flags win over the settings in the --config file.")
    for heading, settings in sections(COMMANDS[name]).items():
        lines += ["", f"{heading}:"]
        for setting in settings:
            lines += [f"  --{setting.name}", textwrap.indent(textwrap.fill(explain(setting), 94), " " * 6)]
    return "\n".join(lines)


def _first_sentence(kind: Any) -> str:
    return re.split(r"(?<=\.)\s", kind.__doc__)[0]


def read_flags(arguments: list[str], positional: str | None = None) -> dict[str, Any]:
    """The flags, each as the text that was typed: left to itself, fire would make a number of the prompt `123`."""
    given: dict[str, Any] = {}

    @SetParseFn(str)
    def collect(*words: str, **flags: str) -> None:
        if words and positional:
            given[positional] = words
        elif words:
            raise UserError(f"{words[0]!r} belongs to no flag. Write --name=value, and quote a value that has spaces.")
        given.update(flags)

    if stray := {"-", "--"} & set(arguments):  # fire's own separators
        raise UserError(f"{stray.pop()!r} belongs to no flag. Write --name=value.")
    fire.Fire(collect, arguments)
    # fire gives a flag with no value the text "True", which only a switch may take for one.
    for word, following in pairwise([*arguments, "--"]):
        if FLAG.match(word) and "=" not in word and FLAG.match(following):
            name = word.lstrip("-").replace("-", "_")
            given |= {name: True} if name in given else {name.removeprefix("no"): False}
    return given


def _load_torch() -> None:
    """On huge pages, where a CPU reads a large cache sooner. An engine that we start must not inherit the setting."""
    is_ours = HUGE_PAGES not in os.environ
    os.environ.setdefault(HUGE_PAGES, "1")
    import_module("torch").empty(1)  # its first allocation reads it
    if is_ours:
        del os.environ[HUGE_PAGES]


def _run(name: str, values: dict[str, Any], arguments: list[str]) -> None:
    _load_torch()  # only now: it takes seconds, and mistakes in the flags should not wait for it
    from fms_fsdp.signals import Stopped
    from speculator.commands.launch import follow_launcher, launch

    if name == "train":
        values = import_module("speculator.training.plan.resume").with_forgotten(values)
    config = COMMANDS[name](**values)
    try:
        if name not in ("plan", "vllm") and getattr(config, "nproc", 1) > 1 and "LOCAL_RANK" not in os.environ:
            launch(config, arguments)
        else:
            follow_launcher()
            getattr(import_module(f"speculator.commands.{name}"), name)(without_unused(config))
    except Stopped as stop:
        if os.environ.get("RANK", "0") == "0":
            print(stop, file=sys.stderr)
        sys.exit(STOPPED)
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory", str(error)):
            raise
        raise UserError(
            "There is too little memory. Lower --batch_size, --seq_length, --generation_batch_size or "
            "--speculator_width, use --base_dtype=bf16, or spread the model over ranks with --sharding_strategy. "
            "`speculator plan` estimates what a run needs."
        ) from None


def _fail(message: str) -> None:
    rank = os.environ.get("RANK", "0")
    if rank != "0":
        time.sleep(QUIET_SECONDS)  # if the first rank fails too, torchrun ends this one before it says the same
    print(f"Error{f' on rank {rank}' if rank != '0' else ''}: {message}", file=sys.stderr)
    sys.exit(2)
