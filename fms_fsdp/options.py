"""Settings as a dataclass: defaults < YAML file < flags, each value coerced to its field's type and checked."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import MISSING, Field, field, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import yaml

from fms_fsdp.errors import UserError, suggest

Settings = TypeVar("Settings")
FORMAT_VERSION = 1
LARGEST_FILE = 64 * 1024
UNSET = ("", "none", "null", "~")
BOUNDS = {"low": "at least", "above": "above", "high": "at most"}


def option(default: Any, help: str, *, choices: Collection[str] = (), resume: str = "fixed", **notes: Any) -> Any:
    """A field with its help text. A default of None is unset. `notes` may hold BOUNDS, the `section` that it opens,
    and its value in the `fms_fsdp` recipe.

    `resume` says when a run may change it: never if fixed, or at each launch, freely, within the drafter's shape, in an
    extension or after a failure. Until a run has weights, it is bound only by the settings that are noted `of_text`.
    """
    return field(default=default, metadata={"help": help, "choices": choices, "resume": resume, **notes})


per_launch = partial(option, resume="launch")  # not even kept
changeable = partial(option, resume="freely")
curing = partial(option, resume="failure")  # a loss that is not finite, or a lack of memory


def needless(reason: str) -> Any:
    return changeable(None, f"Accepted from fms-fsdp scripts, and needless here: {reason}.", needless=reason)


def parse(kind: type[Settings], flags: Mapping[str, Any], presets: Mapping[str, Path] | None = None) -> Settings:
    return kind(**read_values(kind, flags, presets))


def read_values(kind: Any, flags: Mapping[str, Any], presets: Mapping[str, Path] | None = None) -> dict[str, Any]:
    """The settings that are stated: by flags, over those of the YAML file or the preset that `config` names."""
    known, given = {setting.name: setting for setting in fields(kind)}, dict(flags)
    for name, value in given.items():
        if setting := known.get(_normalised(name)):
            _check_is_there(setting.name, value, setting)
    values = {}
    if "config" in given:
        _check_is_there("config", file := given.pop("config"))
        values = _coerced(known, read_yaml((presets or {}).get(str(file), Path(file).expanduser())), f"{file}: ")
    values |= _coerced(known, given, "--")
    for name, setting in known.items():
        if setting.default is MISSING and name not in values:
            raise UserError(f"--{name} is needed: {setting.metadata['help']}")
    return values


def _check_is_there(name: str, value: Any, setting: Field[Any] | None = None) -> None:
    """A value is mostly missing because a shell variable is not set, and the default is then not what was meant."""
    if setting and _item_type(setting) is bool:
        return
    may_be_empty = setting and (setting.default == () or setting.metadata.get("may_be_empty"))
    if isinstance(value, bool) or not (may_be_empty or str(value).strip()):
        raise UserError(f"--{name} has no value. Write --{name}=VALUE, and check any shell variable in it.")


def to_yaml(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump({"format_version": FORMAT_VERSION, **settings}, sort_keys=False)


def read_yaml(path: Path) -> dict[str, Any]:
    """A flat file of settings, with every value still text: YAML's own guesses (1e3 a string, no a boolean) mislead."""
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise UserError(f"{path} is over {LARGEST_FILE // 1024} KiB, too large for a file of settings.")
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"Cannot read --config {path}: {error.strerror}. Check the path.") from None
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"{path} is not valid YAML: {reason}. Save it as UTF-8, with `name: value` lines.") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold `name: value` lines, with a space after each colon.")
    values: dict[str, Any] = {}
    for key, node in root.value if root else ():
        if isinstance(node, yaml.MappingNode) and str(key.value).endswith("_kwargs"):
            node = yaml.ScalarNode("", _as_json(node, path))
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        where = f"{path}, line {key.start_mark.line + 1}"
        if not all(isinstance(item, yaml.ScalarNode) for item in (key, *items)):
            raise UserError(f"{where}: settings are not nested. Write `name: value` at the start of a line.")
        if _normalised(key.value) in values:
            raise UserError(f"{where}: {key.value} is set twice. Remove one.")
        values[_normalised(key.value)] = [item.value for item in items] if items is node.value else node.value
    if (version := values.pop("format_version", str(FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise UserError(
            f"{path} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade speculator."
        )
    return values


def _as_json(node: yaml.MappingNode, path: Path) -> str:
    """Arguments that are passed on to other code keep YAML's types."""
    try:
        text = yaml.serialize(node, Dumper=yaml.SafeDumper)
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):  # which can expand without bound
            raise yaml.YAMLError("it repeats a value by an alias")
        return json.dumps(yaml.safe_load(text), default=str)
    except (yaml.YAMLError, RecursionError, TypeError, ValueError) as error:
        raise UserError(f"{path}, line {node.start_mark.line + 1}: {error}. Write plain `name: value` pairs.") from None


def _normalised(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_").lower()


def _coerced(known: Mapping[str, Field[Any]], values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    coerced = {}
    for given, value in values.items():
        if (name := _normalised(given)) not in known:
            raise UserError(f"{prefix}{given} is not a setting.{suggest(name, known)} --help lists them all.")
        try:
            coerced[name] = _value(value, known[name])
        except ValueError:
            raise UserError(f"{prefix}{name} must be {_wanted(known[name])}, not {value!r}.") from None
    return coerced


def _value(value: Any, setting: Field[Any]) -> Any:
    text = str(value).strip()
    if setting.default is None and text.lower() in UNSET and text.lower() not in setting.metadata["choices"]:
        return None
    if get_origin(setting.type) is tuple:
        # sbatch scripts quote lists twice, and the shell leaves the quotes in.
        items = value if isinstance(value, list | tuple) else text.strip("\"'[]()").split(",")
        return tuple(_item(bare, setting) for item in items if (bare := str(item).strip("\"' ")))
    if isinstance(value, list | tuple):
        raise ValueError
    return _item(str(value), setting)


def _item(text: str, setting: Field[Any]) -> Any:
    import pydantic  # which --help should not wait for

    kind, notes = _item_type(setting), setting.metadata
    if notes["choices"] or kind is bool:
        words: Any = Literal[*notes["choices"]] if notes["choices"] else bool
        return pydantic.TypeAdapter(words).validate_python(text.strip().lower())
    if kind is str:
        return text
    if kind is int and re.fullmatch(r"[1-9]\d{0,2}\.000", text.strip()):  # a thousands separator, in much of the world
        raise ValueError
    bounds = pydantic.Field(ge=notes.get("low"), gt=notes.get("above"), le=notes.get("high"), allow_inf_nan=False)
    number: Any = Annotated[kind, bounds]
    return pydantic.TypeAdapter(number).validate_python(float(text))


def _item_type(setting: Field[Any]) -> Any:
    return next(iter(get_args(setting.type)), setting.type)


def _wanted(setting: Field[Any]) -> str:
    notes = setting.metadata
    if notes["choices"]:
        return f"one of {', '.join(notes['choices'])}"
    kind = {str: "one value", bool: "true or false", int: "a whole number", float: "a number"}[_item_type(setting)]
    bounds = " and ".join(f"{words} {notes[key]:.12g}" for key, words in BOUNDS.items() if key in notes)
    return f"{kind}, {bounds}" if bounds else kind


def explain(setting: Field[Any]) -> str:
    """One setting's help, with its choices and its defaults."""
    notes = [setting.metadata["help"]]
    if setting.metadata["choices"]:
        notes.append(f"One of {', '.join(setting.metadata['choices'])}.")
    if setting.default not in (None, (), MISSING):
        notes.append(f"Default: {setting.default}.")
    if "fms_fsdp" in setting.metadata:
        notes.append(f"In the fms_fsdp recipe: {setting.metadata['fms_fsdp']}.")
    return " ".join(notes)


def sections(kind: Any) -> dict[str, list[Field[Any]]]:
    """The settings under their headings."""
    found: dict[str, list[Field[Any]]] = {}
    heading = "Flags"
    for setting in fields(kind):
        heading = setting.metadata.get("section", heading)
        found.setdefault(heading, []).append(setting)
    return found
