"""Putting an export on the Hugging Face hub, with no local path in it."""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HFValidationError, LocalTokenNotFoundError
from huggingface_hub.utils import validate_repo_id

from fms_fsdp.errors import UserError
from fms_fsdp.folders import CHECKSUMS, checksum, read_json, recorded_checksums, write_json
from speculator.drafters.model_card import CARD, IN_THIS_FOLDER, KWARGS_FILES, printable
from speculator.drafters.stored import Speculator
from speculator.export.serving import BASE_GGUF, served_by

log = logging.getLogger(__name__)
BASE_MODEL = "BASE_MODEL"  # stands for a local base model. No hub model has this name.
# Their strings are tokens, which may look like anything.
VOCABULARIES = "tokenizer.json", "vocab.json", "added_tokens.json", "tekken.json"
TOKEN_KEY = re.compile(r"(^content|_tokens?)$")
PATH = re.compile(r"(~|\.\.?|/[^/\s][^/\n]*)/[^\n]+")


def check_repository(name: str) -> str:
    """Before any work: the full name of a repository that is new, empty or an earlier export."""
    with _explaining(name):
        validate_repo_id(name)
        user = HfApi().whoami()["name"]
        name = name if "/" in name else f"{user}/{name}"
        if (files := _files(name)) and CHECKSUMS not in files:
            raise UserError(
                f"{name} on the hub is not an earlier export, and its files would be replaced. Give --push_to_hub "
                "another name."
            )
    return name


def push(folder: Path, name: str, speculator: Speculator) -> None:
    """Only the files of this export go up, and those of an earlier one that it lacks are removed."""
    with _explaining(name), TemporaryDirectory() as temporary:
        contents = _contents(folder, name, speculator, Path(temporary))
        hub, there = HfApi(), _files(name)
        earlier = read_json(Path(hub.hf_hub_download(name, CHECKSUMS))).get("sha256", {}) if there else {}
        added = [CommitOperationAdd(file, content) for file, content in contents.items()]
        removed = [CommitOperationDelete(file) for file in sorted(there & set(earlier) - contents.keys())]
        # A drafter can give away the text that it was trained on.
        url = hub.create_repo(name, private=True, exist_ok=True)
        hub.create_commit(name, [*added, *removed], commit_message="Upload a speculator")
    log.info("Pushed to %s. A new repository is private until you publish it in its settings.", url)


def _contents(folder: Path, name: str, speculator: Speculator, copies: Path) -> dict[str, Path]:
    """Each file as it goes up. Those that differ from the export's are written to `copies`."""
    checksums, base_model = recorded_checksums(folder), speculator.base_model
    checksums.pop(BASE_GGUF, None)  # which is not the user's to publish
    for file in checksums:
        if file.endswith(".safetensors"):
            _copy_if_header_has_paths(folder / file, copies / file)
        elif file.endswith(".json") and file not in (*VOCABULARIES, *KWARGS_FILES.values()):
            values = json.loads((folder / file).read_bytes())
            if (public := _public(values, base_model)) != values:
                write_json(copies / file, public)
    card = (folder / CARD).read_bytes().decode()
    served = served_by(speculator, ".")
    stand_ins = {served.tokenizer or "": "TOKENIZER", served.model: "ADAPTED_MODEL", base_model: BASE_MODEL}
    for path in sorted(filter(os.path.isabs, stand_ins), key=len, reverse=True):
        # A card spells a path as text, in a shell's quotes, in Python's or in JSON's.
        texts = path, printable(path), repr(path)[1:-1], json.dumps(path)[1:-1]
        spellings = [*texts, *(text.replace("'", "'\"'\"'") for text in texts)]
        card = re.sub("|".join(map(re.escape, spellings)), stand_ins[path], card)
    # The card's commands run in the export's folder, which on the hub must be fetched first.
    fetch = f"hf download {name} --local-dir {name.split('/')[1]} && cd {name.split('/')[1]}"
    (copies / CARD).write_bytes(card.replace(IN_THIS_FOLDER, fetch, 1).encode())
    checksums |= {file.name: checksum(file) for file in copies.iterdir()}
    write_json(copies / CHECKSUMS, read_json(folder / CHECKSUMS) | {"sha256": checksums})
    return {file: folder / file for file in checksums} | {file.name: file for file in copies.iterdir()}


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


def _copy_if_header_has_paths(file: Path, copy: Path) -> None:
    """A safetensors file is the length of a JSON header, the header, and the tensors."""
    with file.open("rb") as source:
        header = json.loads(source.read(int.from_bytes(source.read(8), "little")))
        notes = header.get("__metadata__") or {}
        if (public := {key: text for key, text in notes.items() if "/" not in text}) == notes:
            return
        text = json.dumps(header | {"__metadata__": public}).encode()
        text += b" " * (-len(text) % 8)  # which keeps the tensors aligned
        with copy.open("wb") as target:
            target.write(len(text).to_bytes(8, "little") + text)
            shutil.copyfileobj(source, target)


def _files(name: str) -> set[str]:
    hub = HfApi()
    return set(hub.list_repo_files(name)) - {".gitattributes"} if hub.repo_exists(name) else set()


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except HFValidationError:
        raise UserError(f"--push_to_hub={name} is not a repository's name. Write OWNER/NAME.") from None
    except LocalTokenNotFoundError:
        raise UserError("--push_to_hub needs a token that may write. Run `hf auth login`, or set HF_TOKEN.") from None
    except (OSError, httpx2.HTTPError) as error:
        raise UserError(
            f"Cannot push to {name}: {' '.join(str(error).split())} Check the network, and that your token may write "
            "there."
        ) from None
