"""A speculator's README.md, for the hub. Names, templates and commands are users' text, and stay text in it."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from fms_fsdp.base.loading.names import split_revision
from fms_fsdp.folders import read_json, write_json

FIGURES = {
    "chain_acceptance_length": "Acceptance length, drafting one chain as a serving engine does",
    "acceptance_by_position": "Acceptance rate at each draft position",
    "acceptance_length": "Tokens per forward pass, with our tree and lookup",
    "speedup": "Speed-up over plain decoding, with our tree and lookup",
    "mismatches": "Greedy answers that differ from plain decoding",
    "prompts": "Prompts",
    "on": "Measured on",
    "temperature": "Temperature",
    "device": "Device",
}
# Not chat_template.jinja, which a tokenizer copied beside an export would bring along, and would load.
TEMPLATE_FILE = "trained_chat_template.jinja"
# By flag: what a card calls them.
KWARGS = {"chat_template_kwargs": "chat template variables", "mm_processor_kwargs": "settings of the image processor"}
KWARGS_FILES = {flag: f"trained_{flag}.json" for flag in KWARGS}
# Among the figures: the `engine` that `tune` ran, its `outcome` in words, and this drafter's best `settings` there.
TUNED = "tuned"
CARD, STARTS = "README.md", "started_from"
IN_THIS_FOLDER = "# In this folder:"


def write_model_card(description: dict[str, Any], folder: Path, command: str, tune: str | None = None) -> None:
    """From what `Speculator.describe` gives, with the commands that use and tune the speculator in that folder."""
    model, pinned = split_revision(description["base_model_name_or_path"])
    commit, chat = pinned or description["base_commit"], description["chat"]
    # The hub refuses a card whose base model is not one of its own.
    on_hub = {"base_model": model} if re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", model) else {}
    revision = f" at revision {_code(commit)}" if commit else ""
    metadata = {"pipeline_tag": "text-generation", "tags": ["speculative-decoding", description["drafter"]]}
    metadata |= {STARTS: description["starts"]} if description["starts"] else {}
    tuned = description["figures"].get(TUNED)
    paragraphs = [
        f"---\n{yaml.safe_dump(on_hub | metadata)}---",
        f"# {description['drafter']} speculator",
        *([_text(tuned["outcome"])] if tuned else []),
        f"Drafts up to {description['shape']['depth']} tokens ahead for {_code(model)}{revision}.",
        *map(_credit, description["starts"]),
        _table(description["figures"]),
        _code_block(f"{IN_THIS_FOLDER}\n{command}", "sh"),
    ]
    if tune:
        state = "Another machine may differ" if tuned else "That command is not measured, and may be slower than none"
        paragraphs += [f"{state}. This finds the fastest one where you serve:", _code_block(tune, "sh")]
    if template := chat.get("chat_template"):
        (folder / TEMPLATE_FILE).write_bytes(template.encode())
        paragraphs.append(f"It was trained on chats rendered with `{TEMPLATE_FILE}`, and is to be served with that.")
    for flag in filter(chat.get, KWARGS):
        write_json(folder / KWARGS_FILES[flag], chat[flag])
        paragraphs += [
            f"It was trained with these {KWARGS[flag]}, and is to be served with them:",
            _code_block(json.dumps(chat[flag]), "json"),
        ]
    (folder / CARD).write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")


def trained_chat(folder: Path) -> dict[str, Any]:
    """What a card's folder holds of `Speculator.chat`."""
    template = folder / TEMPLATE_FILE
    chat = {"chat_template": template.read_bytes().decode("utf-8-sig", "replace")} if template.exists() else {}
    return chat | {flag: read_json(folder / name) for flag, name in KWARGS_FILES.items() if (folder / name).exists()}


def start_entry(name: str, card: Path | None) -> dict[str, Any]:
    """What a card says of the model or drafter with this name and this card of its own. It has no local path."""
    metadata, path = _metadata(card), Path(name).expanduser()
    license = metadata.get("license_name") or metadata.get("license")
    license = ", ".join(map(str, license)) if isinstance(license, list) else license and str(license)
    return {"name": path.resolve().name if path.exists() else name, "license": license}


def earlier_starts(card: Path | None) -> list[dict[str, Any]]:
    entries = _metadata(card).get(STARTS)
    named = [x for x in entries if isinstance(x, dict) and x.get("name")] if isinstance(entries, list) else []
    return [{"name": str(x["name"]), "license": x.get("license") and str(x["license"])} for x in named]


def _metadata(card: Path | None) -> dict[str, Any]:
    with suppress(OSError, TypeError, ValueError, yaml.YAMLError):
        if card and (block := REGEX_YAML_BLOCK.search(card.read_text("utf-8-sig", "replace"))):
            return dict(yaml.safe_load(block[2]))
    return {}


def _credit(start: dict[str, Any]) -> str:
    terms = f"whose licence is {_code(start['license'])}" if start["license"] else "which states no licence"
    return f"It was made from {_code(start['name'])}, {terms}."


def _table(figures: dict[str, Any]) -> str:
    rows = [f"| {label} | {_cell(figures[key])} |" for key, label in FIGURES.items() if figures.get(key) is not None]
    return "\n".join(["| Measured | |", "| --- | --- |", *rows]) if rows else "It has not been evaluated."


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    if isinstance(value, int | float):
        return f"{value:.2f}" if isinstance(value, float) else str(value)
    return _code(str(value)).replace("|", r"\|")


def printable(text: str) -> str:
    """On one line, since a line break could start a new block."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&~#|]", r"\\\g<0>", printable(text))


def _code(text: str) -> str:
    text = printable(text)
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}" if "`" in text else f"`{text}`"


def _code_block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _fence(text: str, shortest: int) -> str:
    """More backticks than any run of them in the text, which then cannot close it."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
