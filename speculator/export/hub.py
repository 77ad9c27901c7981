"""Putting an export on the Hugging Face hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HFValidationError, LocalTokenNotFoundError
from huggingface_hub.utils import validate_repo_id

from fms_fsdp.errors import UserError
from fms_fsdp.folders import CHECKSUMS, checksum, read_json, recorded_checksums, write_json
from speculator.drafters.model_card import IN_THIS_FOLDER
from speculator.export.gguf.drafter import BASE_FILE
from speculator.export.local_paths import card_without_local_paths, without_local_paths

log = logging.getLogger(__name__)
CARD = "README.md"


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


def push(folder: Path, name: str, base_model: str) -> None:
    """Only the files of this export go up, and those of an earlier one that it lacks are removed."""
    with _explaining(name), TemporaryDirectory() as temporary:
        contents = _contents(folder, name, base_model, Path(temporary))
        hub, there = HfApi(), _files(name)
        earlier = read_json(Path(hub.hf_hub_download(name, CHECKSUMS))).get("sha256", {}) if there else {}
        added = [CommitOperationAdd(file, content) for file, content in contents.items()]
        removed = [CommitOperationDelete(file) for file in sorted(there & set(earlier) - contents.keys())]
        # A drafter can give away the text that it was trained on.
        url = hub.create_repo(name, private=True, exist_ok=True)
        hub.create_commit(name, [*added, *removed], commit_message="Upload a speculator")
    log.info("Pushed to %s. A new repository is private until you publish it in its settings.", url)


def _contents(folder: Path, name: str, base_model: str, copies: Path) -> dict[str, Path]:
    """Each file as it goes up. Those that differ from the export's are written to `copies`."""
    checksums = recorded_checksums(folder)
    checksums.pop(BASE_FILE, None)  # which is not the user's to publish
    contents = {file: without_local_paths(folder / file, base_model, copies) for file in checksums}
    card = card_without_local_paths((folder / CARD).read_bytes().decode(), base_model)
    # The card's commands run in the export's folder, which on the hub must be fetched first.
    fetch = f"hf download {name} --local-dir {name.split('/')[1]} && cd {name.split('/')[1]}"
    (copies / CARD).write_bytes(card.replace(IN_THIS_FOLDER, fetch, 1).encode())
    checksums |= {file.name: checksum(file) for file in copies.iterdir()}
    write_json(copies / CHECKSUMS, read_json(folder / CHECKSUMS) | {"sha256": checksums})
    return contents | {file: copies / file for file in (CARD, CHECKSUMS)}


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
