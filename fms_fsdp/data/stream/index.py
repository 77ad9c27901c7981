"""Where each document of a data set lies, worked out once and kept as memory-mapped arrays.

The index is a cache. Each of its files ends with a checksum, and one that does not match is built again.
"""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock, Timeout
from tqdm import tqdm

from fms_fsdp.data.stream.images import with_placeholders
from fms_fsdp.data.stream.packing import drafted
from fms_fsdp.data.stream.shards import Document, Shard, digest
from fms_fsdp.errors import UserError
from fms_fsdp.folders import replacing_file

# Part of every cache file's name, so a release with another layout builds its own.
FORMAT_VERSION = 4
_CHECKSUM_BYTES = 8
KEY = 7  # the row of a scan


@dataclass(frozen=True)
class Part:
    """The training or the held-out documents of a data set, laid end to end. Those with no target are left out."""

    shards: np.ndarray
    numbers: np.ndarray
    keys: np.ndarray  # which the documents of one conversation share
    chats: np.ndarray  # whether a document has tokens that are not targets
    ends: np.ndarray  # counted in tokens
    target_ends: np.ndarray

    def __len__(self) -> int:
        return len(self.ends)

    @property
    def tokens(self) -> int:
        return int(self.ends[-1]) if len(self) else 0

    @property
    def targets(self) -> int:
        return int(self.target_ends[-1]) if len(self) else 0


@dataclass(frozen=True)
class Index:
    training: Part
    held_out: Part
    fingerprint: str
    columns: frozenset[str]
    provenances: list[str]  # of the shards' hidden states, each once
    stored_tokens: int  # of the documents that are not held out
    cut_chats: int  # those that go past the model's context
    longest_chat: int
    latest_answer: int  # the latest position in any document at which an answer starts
    longest_text: int  # the length of the longest document without an answer


def answer_starts(document: Document) -> np.ndarray:
    """The positions at which the loss mask turns on."""
    mask = document.get("mask", np.ones(0, bool))
    return np.flatnonzero(mask[1:] & ~mask[:-1]) + 1


class Indexer:
    """Builds indexes in `folder`. `reading` stands for every setting that changes what `open_shard` gives."""

    def __init__(
        self, folder: Path, open_shard: Callable[[Path], Shard], vocab_size: int, context_length: int, reading: str
    ):
        self._folder, self._open, self._reading = folder, open_shard, f"{reading} {vocab_size} {context_length}"
        self._vocab_size, self._context_length = vocab_size, context_length
        folder.mkdir(parents=True, exist_ok=True)

    def index(self, paths: Sequence[Path], held_out_share: float) -> Index:
        scans = [self._scan_path(path) for path in paths]
        record = self._folder / f"dataset-{digest([[scan.name for scan in scans], held_out_share])}.record"
        parts = [record.with_suffix(".training.npy"), record.with_suffix(".held_out.npy")]
        if not all(map(_is_intact, (record, *parts))):
            self._scan_all(paths, scans)
            with FileLock(record.with_suffix(".lock")):
                if not all(map(_is_intact, (record, *parts))):
                    _write_parts(scans, held_out_share, parts)
                    with _checksummed(record) as partial:
                        partial.write_text(json.dumps(self._describe(paths, scans, held_out_share)))
        stored = json.loads(record.read_bytes()[:-_CHECKSUM_BYTES])
        training, held_out = (Part(*_load(file)) for file in parts)
        return Index(training, held_out, **stored | {"columns": frozenset(stored["columns"])})

    def _scan_path(self, path: Path) -> Path:
        try:
            status = path.stat()
        except OSError as error:
            raise UserError(f"{path} cannot be read ({error.strerror}). Restore it or remove it.") from None
        key = [FORMAT_VERSION, self._reading, path.absolute(), status.st_size, status.st_mtime_ns]
        return self._folder / f"shard-{digest(key)}.npy"

    def _scan_all(self, paths: Sequence[Path], scans: Sequence[Path]) -> None:
        # Ranks share the work: each passes over shards that another is scanning, and waits for them afterwards.
        for timeout in 0, -1:
            missing = [(path, scan) for path, scan in zip(paths, scans) if not _is_intact(scan)]
            for path, scan in tqdm(missing, "Indexing", unit="shard", delay=2, leave=False, disable=None):
                with suppress(Timeout), FileLock(scan.with_suffix(".lock"), timeout=timeout):
                    if not _is_intact(scan):
                        with _checksummed(scan) as partial, partial.open("wb") as file:
                            np.save(file, self._scan(self._open(path)))

    def _scan(self, shard: Shard) -> np.ndarray:
        """A column for each document: its length, and checksums of its tokens and its mask; whether it is a chat;
        of its part within the model's context, the length, the targets and the last answer's start; and its key."""
        scan = np.zeros((8, len(shard)), np.int64)
        for number in range(len(shard)):
            document = shard.read(number)
            tokens = document["tokens"]
            # Seen as unsigned, a negative id is a huge one. But in our chats it is an image's.
            outside = (with_placeholders(tokens) if shard.masked else tokens).view(np.uint64) >= self._vocab_size
            if outside.any():
                raise UserError(
                    f"{shard.path}, document {number + 1}, holds token {tokens[outside][0]}, outside the model's "
                    f"vocabulary of {self._vocab_size}. Tokenize the data with this model's tokenizer."
                )
            mask = document.get("mask")
            scan[:3, number] = len(tokens), zlib.crc32(tokens.data), 0 if mask is None else zlib.crc32(mask.data)
            scan[KEY, number] = origin.conversation if (origin := shard.origin(number)) else scan[1, number]
            if mask is None or mask.all():
                scan[3:KEY, number] = False, len(tokens), len(tokens), 0
            else:
                mask = mask[: self._context_length]
                scan[3:KEY, number] = True, len(mask), len(drafted(mask)), answer_starts({"mask": mask}).max(initial=0)
        return scan

    def _describe(self, paths: Sequence[Path], scans: Sequence[Path], held_out_share: float) -> dict[str, object]:
        content, threshold = hashlib.sha256(), _threshold(scans, held_out_share)
        sums, largest = np.zeros(2, int), np.zeros(3, int)
        for scan in map(_load, scans):
            content.update(scan[:3].T.tobytes())
            lengths, _, _, chats, kept, targets, answers, keys = scan
            sums += lengths[keys >= threshold].sum(), (kept < lengths).sum()
            sizes = np.stack([kept * chats, answers, kept * (answers == 0)])
            largest = np.maximum(largest, sizes[:, targets > 0].max(1, initial=0))
        shards = [(shard.columns, shard.identity.get("states", "")) for shard in map(self._open, paths) if len(shard)]
        return {
            "fingerprint": content.hexdigest(),
            "columns": sorted(frozenset.intersection(*(columns for columns, _ in shards))) if shards else [],
            "provenances": sorted({provenance for _, provenance in shards}),
            **dict(zip(("stored_tokens", "cut_chats"), sums.tolist())),
            **dict(zip(("longest_chat", "latest_answer", "longest_text"), largest.tolist())),
        }


def _write_parts(scans: Sequence[Path], share: float, files: Sequence[Path]) -> None:
    threshold = _threshold(scans, share)

    def members(shard: int, held_out: bool) -> np.ndarray:
        _, _, _, chats, lengths, targets, _, keys = _load(scans[shard])
        columns = np.stack([np.full_like(keys, shard), np.arange(len(keys)), keys, chats, lengths, targets])
        return columns[:, (targets > 0) & ((keys < threshold) == held_out)]

    for held_out, file in zip((False, True), files):
        size = sum(members(shard, held_out).shape[1] for shard in range(len(scans)))
        with _checksummed(file) as partial:
            table, filled = np.lib.format.open_memmap(partial, "w+", np.int64, (6, size)), 0
            for columns in (members(shard, held_out) for shard in range(len(scans))):
                table[:, filled : filled + columns.shape[1]] = columns
                filled += columns.shape[1]
            table[4:].cumsum(1, out=table[4:])
            table.flush()


def _threshold(scans: Sequence[Path], share: float) -> int:
    """Documents whose key is below this are held out, so no conversation and no duplicate falls on both sides."""
    lowest, highest = 2**32, 0
    for scan in scans:
        lengths, keys = _load(scan)[[0, KEY]]
        lowest, highest = keys[lengths > 0].min(initial=lowest), keys[lengths > 0].max(initial=highest)
    # Clamped so that a small data set has a document on each side.
    return int(min(max(share * 2**32, lowest + 1), highest)) if share else 0


@contextmanager
def _checksummed(path: Path) -> Iterator[Path]:
    with replacing_file(path) as partial:
        yield partial
        with partial.open("r+b") as file:
            file.write(hashlib.file_digest(file, xxhash.xxh3_64).digest())  # type: ignore[arg-type]


def _is_intact(path: Path) -> bool:
    try:
        content = np.memmap(path, mode="r")
    except (OSError, ValueError):  # missing or empty
        return False
    return xxhash.xxh3_64_digest(content[:-_CHECKSUM_BYTES].data) == content[-_CHECKSUM_BYTES:].tobytes()


def _load(path: Path) -> np.ndarray:
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
