"""Settings as a dataclass: defaults < YAML file < flags, each value coerced to its field's type and checked."""

import dataclasses
import json
import math
import re
import textwrap
import types
import typing
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml

from fms_fsdp.errors import UserError, suggest

Settings = TypeVar("Settings")
FORMAT_VERSION = 1
LARGEST_FILE = 64 * 1024
_NOTHING = ("", "none", "null", "~")
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def option(
    default: Any,
    help: str,
    *,
    choices: Collection[str] = (),
    low: float = -math.inf,
    high: float = math.inf,
    above: float = -math.inf,
    **notes: Any,
) -> Any:
    """A field, with its help text and its allowed values."""
    metadata = {"help": help, "choices": choices, "low": low, "high": high, "above": above, **notes}
    return dataclasses.field(default=default, metadata=metadata)


def parse(kind: type[Settings], flags: Mapping[str, Any], presets: Mapping[str, Path] | None = None) -> Settings:
    return kind(**read_values(kind, flags, presets))


def read_values(kind: Any, flags: Mapping[str, Any], presets: Mapping[str, Path] | None = None) -> dict[str, Any]:
    """The settings that are stated: by flags, over those of the YAML file or the preset that `config` names."""
    given = dict(flags)
    _check_values_are_there(kind, given)
    values = {}
    if name := str(given.pop("config", "")):
        values = _coerced(kind, read_yaml((presets or {}).get(name, Path(name).expanduser())), f"{name}: ")
    values |= _coerced(kind, given, "--")
    for field in fields(kind):
        if field.default is dataclasses.MISSING and field.name not in values:
            raise UserError(f"--{field.name} is needed: {field.metadata['help']}")
    return values


def _check_values_are_there(kind: Any, flags: Mapping[str, Any]) -> None:
    """A value is mostly missing because a shell variable is not set, and the default is then not what was meant."""
    known, hints = {field.name: field for field in fields(kind)}, typing.get_type_hints(kind)
    for given, value in flags.items():
        name = _normalised(given)
        if name not in (*known, "config") or bool in (hints.get(name), *typing.get_args(hints.get(name))):
            continue
        may_be_empty = name in known and (known[name].default == () or known[name].metadata.get("may_be_empty"))
        if isinstance(value, bool) or (isinstance(value, str) and not value.strip() and not may_be_empty):
            raise UserError(f"--{name} has no value. Write --{name}=VALUE, and check any shell variable in it.")


def fields(kind: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(kind)


def subset(settings: Any, kind: type[Settings]) -> Settings:
    """The narrower settings `kind`, from the fields of the same names that are set."""
    values = {field.name: getattr(settings, field.name, None) for field in fields(kind)}
    return kind(**{name: value for name, value in values.items() if value is not None})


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


def _coerced(kind: Any, values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    known, hints = {field.name: field for field in fields(kind)}, typing.get_type_hints(kind)
    coerced = {}
    for given, value in values.items():
        name = _normalised(given)
        if name not in known:
            raise UserError(f"{prefix}{given} is not a setting.{suggest(name, known)} --help lists them all.")
        try:
            coerced[name] = _convert(value, hints[name], known[name].metadata)
        except ValueError as error:
            raise UserError(f"{prefix}{name} must be {error}, not {value!r}.") from None
    return coerced


def _convert(value: Any, hint: Any, limits: Mapping[str, Any]) -> Any:
    """Raises ValueError with a phrase for what the value must be."""
    text = str(value).strip()
    if isinstance(hint, types.UnionType):
        unset = text.lower() in _NOTHING and text.lower() not in limits["choices"]
        return None if unset else _convert(value, typing.get_args(hint)[0], limits)
    if typing.get_origin(hint) is tuple:
        # sbatch scripts quote lists twice, and the shell leaves the quotes in.
        items = value if isinstance(value, list | tuple) else text.strip("\"'[]()").split(",")
        stripped = (str(item).strip("\"' ") for item in items)
        return tuple(_convert(item, typing.get_args(hint)[0], limits) for item in stripped if item)
    if isinstance(value, list | tuple):
        raise ValueError("one value")
    if hint is bool:
        if text.lower() not in _BOOLEANS:
            raise ValueError("true or false")
        return _BOOLEANS[text.lower()]
    if hint in (int, float):
        return _number(text, hint, limits)
    if limits["choices"] and text.lower() not in limits["choices"]:
        raise ValueError(f"one of {', '.join(limits['choices'])}")
    return text.lower() if limits["choices"] else str(value)


def _number(text: str, kind: type, limits: Mapping[str, Any]) -> Any:
    words = {"low": "at least", "above": "above", "high": "at most"}
    bounds = " and ".join(f"{word} {limits[key]:.12g}" for key, word in words.items() if math.isfinite(limits[key]))
    wanted = ValueError(f"{'a whole number' if kind is int else 'a number'}{', ' if bounds else ''}{bounds}")
    if kind is int and re.fullmatch(r"[1-9]\d{0,2}\.000", text):  # a thousands separator, in much of the world
        raise wanted
    try:
        number = float(text)
    except ValueError:
        raise wanted from None
    inside = limits["low"] <= number <= limits["high"] and number > limits["above"] and math.isfinite(number)
    if not inside or kind(number) != number:
        raise wanted
    return kind(number)


def explain(field: dataclasses.Field[Any]) -> str:
    """One setting's help, with its choices and defaults."""
    notes = [field.metadata["help"]]
    if field.metadata["choices"]:
        notes.append(f"One of {', '.join(field.metadata['choices'])}.")
    if field.default not in (None, (), dataclasses.MISSING):
        notes.append(f"Default: {field.default}.")
    if "recipe" in field.metadata:
        notes.append(f"In the fms_fsdp recipe: {field.metadata['recipe']}.")
    return " ".join(notes)


def help_text(kind: Any) -> str:
    lines = []
    for field in fields(kind):
        if "section" in field.metadata:
            lines += ["", f"{field.metadata['section']}:"]
        lines += [
            f"  --{field.name}",
            *textwrap.wrap(explain(field), 100, initial_indent=" " * 6, subsequent_indent=" " * 6),
        ]
    return "\n".join(lines)
