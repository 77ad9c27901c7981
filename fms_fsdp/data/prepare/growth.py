"""A source that grows, as a folder of logs does: which of its files the shards that were made earlier have not read."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel

from fms_fsdp.data.read.files import format_of
from fms_fsdp.data.stream.shards import DamagedFile, digest
from fms_fsdp.folders import checksum


class Reading(BaseModel, extra="forbid"):
    """The local files that were read."""

    source: str = ""
    files: dict[str, str] = {}  # each one's checksum, by a hash of its path, size and times

    @classmethod
    def of(cls, source: str, files: Iterable[Path]) -> "Reading":
        """To be taken before they are read, so that one which grows meanwhile is read again."""
        return cls(source=_absolute(source), files={digest(stamp(path)): content(path) for path in files})

    def is_of(self, source: str, files: Sequence[Path]) -> bool:
        """Whether these are that source's files as they are now, though it may have moved."""
        return self.source == _absolute(source) or len(unread(files, [self])) < len(files)


def unread(files: Sequence[Path], earlier: Sequence[Reading]) -> list[Path]:
    """A file that has only been renamed, as logs are, is opened for its checksum. One that is as it was is not."""
    known = {name: checksum for reading in earlier for name, checksum in reading.files.items()}
    contents = set(known.values())
    return [path for path in files if digest(stamp(path)) not in known and content(path) not in contents]


def stamp(path: Path) -> tuple[object, ...]:
    try:
        status = path.stat()
    except OSError as error:
        raise DamagedFile(path, error) from None
    return path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def content(path: Path) -> str:
    try:
        return format_of(path) + checksum(path)
    except OSError as error:
        raise DamagedFile(path, error) from None


def _absolute(source: str) -> str:
    return os.path.abspath(os.path.expanduser(source))
