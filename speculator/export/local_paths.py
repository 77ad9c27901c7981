"""An export's files as they may leave the machine: with no local path in them."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from speculator.drafters.model_card import printable

BASE_MODEL = "BASE_MODEL"  # stands for a local base model. No hub model has this name.
# Their strings are tokens, which may look like anything.
VOCABULARIES = "tokenizer.json", "vocab.json", "added_tokens.json", "tekken.json"
TOKEN_KEY = re.compile(r"(^content|_tokens?)$")
PATH = re.compile(r"(~|\.\.?|/[^/\s][^/\n]*)/[^\n]+")


def without_local_paths(file: Path, base_model: str, folder: Path) -> Path:
    """The file itself if it holds none, or else a copy in `folder`."""
    copy = folder / file.name
    if file.suffix == ".safetensors":
        return _weights(file, copy)
    if file.suffix != ".json" or file.name in VOCABULARIES:
        return file
    values = json.loads(file.read_bytes())
    if (public := _public(values, base_model)) == values:
        return file
    copy.write_text(json.dumps(public, indent=2) + "\n")
    return copy


def card_without_local_paths(card: str, base_model: str) -> str:
    """A card spells the base model as text, in a shell's quotes or in Python's."""
    if not Path(base_model).is_absolute():
        return card
    spellings = printable(base_model), base_model.replace("'", "'\"'\"'"), repr(base_model)[1:-1]
    return re.sub("|".join(map(re.escape, spellings)), BASE_MODEL, card)


def _public(value: Any, base_model: str, key: str = "") -> Any:
    """Paths also come with the base model's files, from whatever trained or quantized it."""
    if TOKEN_KEY.search(key):
        return value
    if isinstance(value, dict):
        return {name: _public(item, base_model, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_public(item, base_model, key) for item in value]
    if value == base_model:
        return BASE_MODEL if Path(base_model).is_absolute() else value
    is_path = isinstance(value, str) and (PATH.fullmatch(value) or key.endswith("name_or_path"))
    return Path(value).name if is_path else value


def _weights(file: Path, copy: Path) -> Path:
    """A safetensors file is the length of a JSON header, the header, and the tensors."""
    with file.open("rb") as source:
        header = json.loads(source.read(int.from_bytes(source.read(8), "little")))
        notes = header.get("__metadata__") or {}
        if (public := {key: text for key, text in notes.items() if "/" not in text}) == notes:
            return file
        text = json.dumps(header | {"__metadata__": public}).encode()
        text += b" " * (-len(text) % 8)  # which keeps the tensors aligned
        with copy.open("wb") as target:
            target.write(len(text).to_bytes(8, "little") + text)
            shutil.copyfileobj(source, target)
    return copy
