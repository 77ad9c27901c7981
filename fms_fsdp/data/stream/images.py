"""Images in a stream of tokens.

Where a model's processor gives an image a run of one placeholder token, ours are negative. The first two are the hash
of the image, and the others say which the placeholder is. So all that hashes, packs, shares or stores tokens tells
images apart with no code of its own, and only the base model looks them up.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np
import xxhash

from fms_fsdp.errors import UserError
from fms_fsdp.folders import replacing_file

FOLDER = "images"  # beside a folder of shards
# The halves of a key lie below -FIRST_KEY, within 32 bits. The placeholder lies above it, and below -1.
FIRST_KEY, KEY_BITS, FEWEST_TOKENS = 2**30, 30, 3


def tokens_for(key: int, placeholder: int, count: int) -> list[int]:
    return [*(-FIRST_KEY - half for half in divmod(key, 2**KEY_BITS)), *[-2 - placeholder] * (count - 2)]


def keys_in(tokens: Any) -> list[int]:
    """Of the images in an array, row by row."""
    halves = (-FIRST_KEY - tokens[tokens <= -FIRST_KEY]).tolist()
    return [high << KEY_BITS | low for high, low in zip(halves[::2], halves[1::2])]


def has_images(tokens: Any) -> bool:
    return bool(np.min(tokens, initial=0) < 0)


def with_placeholders(tokens: Any) -> Any:
    """An array or a list of tokens as the model's processor gives them, which is what an engine feeds a drafter."""
    if isinstance(tokens, list):
        return with_placeholders(np.array(tokens)).tolist() if has_images(tokens) else tokens
    if not (is_image := tokens < 0).any():
        return tokens
    return tokens * ~is_image + (-2 - tokens[is_image].max()) * is_image


def key_of(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) % 4**KEY_BITS


class Image(Protocol):
    @property
    def data(self) -> bytes: ...


class Store:
    """Images by their keys: those of chats that are in memory, and the files in any folder that it is told of."""

    def __init__(self) -> None:
        self._held: WeakValueDictionary[tuple[int, int], Image] = WeakValueDictionary()
        self._folders: dict[Path, None] = {}
        self._writes_to: Path | None = None

    def look_in(self, folder: Path) -> None:
        self._folders[folder] = None

    @contextmanager
    def writing_to(self, folder: Path) -> Iterator[None]:
        """For the images that are added meanwhile."""
        self.look_in(folder)
        self._writes_to = folder
        try:
            yield
        finally:
            self._writes_to = None

    def add(self, image: Image) -> int:
        self._held[(key := key_of(image.data)), id(image)] = image
        if self._writes_to and not (path := self._writes_to / f"{key:015x}").exists():
            path.parent.mkdir(exist_ok=True)
            # Another rank may be writing the same image, and then takes this one's file.
            with suppress(FileNotFoundError), replacing_file(path) as partial:
                partial.write_bytes(image.data)
        return key

    def path(self, key: int) -> Path | None:
        return next(filter(Path.is_file, (folder / f"{key:015x}" for folder in reversed(self._folders))), None)

    def __contains__(self, key: int) -> bool:
        return bool(self.path(key)) or any(held == key for held, _ in self._held)

    def __getitem__(self, key: int) -> bytes:
        path = self.path(key)
        held = (image.data for (own, _), image in self._held.items() if own == key)
        data = path.read_bytes() if path else next(held, b"")
        if key_of(data) != key:
            raise UserError(
                f"The image {path or f'{key:015x}'} of the shards is missing or damaged. Restore the folder `{FOLDER}` "
                "beside them, or delete both and repeat the command that made them."
            )
        return data


# One for the process: a key follows from its image alone, so no two users of it can disagree.
STORE = Store()
