"""A run's checkpoints: lasting ones on disk, and more frequent ones in each node's shared memory.

They are written behind training, which pauses only for the copy to host memory.
"""

import shutil
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from fms_fsdp.backends import backend_of
from fms_fsdp.checkpoint.format import (
    Checkpoint,
    is_checkpoint_file,
    newest_first,
    read_newest,
    seal,
    step_of,
    write_part,
)
from fms_fsdp.errors import UserError
from fms_fsdp.folders import partial_path, publish, remove_folder, remove_partials
from fms_fsdp.mesh import World, host_group

SHARED_MEMORY = Path("/dev/shm")


def has_checkpoints(folder: Path, run_id: str) -> bool:
    """On disk or in this node's memory, whole or not."""
    return bool(newest_first([folder, _memory_folder(folder, run_id)]))


def _memory_folder(folder: Path, run_id: str) -> Path:
    place = zlib.crc32(bytes(folder.resolve()))  # a copy of a run folder has the same id
    return SHARED_MEMORY / f"speculator-{run_id}-{place:08x}"


class Checkpoints:
    def __init__(self, folder: Path, run_id: str, keep: int, world: World) -> None:
        self.world = world
        self.disk = CheckpointWriter(folder, keep, world)
        self.memory = CheckpointWriter(_memory_folder(folder, run_id), 1, world, per_node=True)

    def save(self, step: int, tensors: dict[str, Tensor], state: dict[str, Any], lasting: bool) -> None:
        (self.disk if lasting else self.memory).save(step, tensors, state)

    def check(self) -> None:
        """Raise the error of a write that has failed, without waiting for one that is under way."""
        for writer in self.disk, self.memory:
            if writer.pending and writer.pending.done():
                writer.wait()

    def newest(self) -> Checkpoint | None:
        """The latest checkpoint that every rank can read whole. A new node has none in its memory."""
        paths = newest_first([self.memory.folder, self.disk.folder])
        while True:
            found = read_newest(paths)
            steps = self.world.gather((step_of(found.path) or 0) if found else -1)
            if len(set(steps)) == 1:
                break
            paths = [path for path in paths if (step_of(path) or 0) <= min(steps)]
        if found is None and newest_first([self.disk.folder]):
            raise UserError(
                f"No checkpoint in {self.disk.folder} can be read. Restore one, move that folder away to repeat their "
                "steps, or give another --ckpt_save_path. fms-fsdp's checkpoints hold pickles, which are never opened."
            )
        return found

    def close(self) -> None:
        """Finish writing. Call once the newest checkpoint is on disk: the one in memory is then dropped."""
        self.memory.wait()
        self.disk.wait()
        shutil.rmtree(self.memory.folder, ignore_errors=True)


class CheckpointWriter:
    """The ranks that see `folder` share the writing: all of them, or with `per_node` those of each node."""

    def __init__(self, folder: Path, keep: int, world: World, per_node: bool = False) -> None:
        self.folder, self.keep = folder, keep
        # A group of its own: the writing thread's collectives must not interleave with training's.
        self.world = replace(world, control=host_group()) if world.size > 1 else world
        self.team = [rank for rank, node in enumerate(world.gather(world.node)) if node == world.node or not per_node]
        self.copies: dict[str, Tensor] = {}
        self.thread = ThreadPoolExecutor(1)
        self.pending: Future[None] | None = None

    def save(self, step: int, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
        """All ranks call this together, with the same whole tensors."""
        self.wait()
        mine = sorted(tensors, key=lambda name: -tensors[name].nbytes)[
            self.team.index(self.world.rank) :: len(self.team)
        ]
        for name in mine:
            if name not in self.copies:  # kept, since fresh pages cost more than the copy
                self.copies[name] = torch.empty_like(
                    tensors[name], device="cpu", pin_memory=backend_of(tensors[name].device).has_own_memory
                )
            self.copies[name].copy_(tensors[name].detach())
        self.pending = self.thread.submit(self._write, step, {name: self.copies[name] for name in mine}, state)

    def wait(self) -> None:
        """Finish the write under way, and raise its error if it failed."""
        pending, self.pending = self.pending, None
        if pending:
            pending.result()

    def _write(self, step: int, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
        final = self.folder / f"step_{step}_ckp"
        partial = partial_path(final)
        leads = self.world.rank == self.team[0]
        try:
            self._together(lambda: self._clear(partial) if leads else None)
            parts = self._together(lambda: write_part(partial, self.world.rank, tensors))
            checksums = {name: checksum for rank in self.team for name, checksum in parts[rank].items()}
            self._together(lambda: self._publish(partial, final, checksums, state) if leads else None)
        finally:
            if leads:
                shutil.rmtree(partial, ignore_errors=True)

    def _together(self, action: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If the action fails on one, it fails on all."""
        outcome: tuple[Any, str | None]
        try:
            outcome = action(), None
        except (OSError, SafetensorError) as error:
            outcome = None, str(error)
        results, errors = zip(*self.world.gather(outcome))
        if reason := next(filter(None, errors), None):
            raise UserError(
                f"Cannot write a checkpoint in {self.folder}: {reason}. Earlier checkpoints are unharmed. "
                "Free some space or lower --keep_checkpoints, then run the command again."
            )
        return list(results)

    def _clear(self, partial: Path) -> None:
        remove_partials(self.folder)
        partial.mkdir(parents=True)

    def _publish(self, partial: Path, final: Path, checksums: dict[str, str], state: dict[str, Any]) -> None:
        seal(partial, checksums, state)
        # Any at this step or later were passed over as damaged, and must not count among those kept.
        for path in newest_first([self.folder]):
            if (step_of(path) or 0) >= (step_of(final) or 0):
                remove_folder(path, is_checkpoint_file)
        publish(partial, final)
        for path in newest_first([self.folder])[self.keep :]:
            remove_folder(path, is_checkpoint_file)
