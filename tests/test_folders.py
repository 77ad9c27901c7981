"""We delete or replace only what we wrote."""

import itertools
import os
import shutil
import sys

import pytest
from safetensors import SafetensorError

from fms_fsdp import folders
from fms_fsdp.errors import UserError
from fms_fsdp.folders import CHECKSUMS, changed_files, remove_folder, remove_partials, replace_text, replacing_folder


def write(folder, **files):
    with replacing_folder(folder) as partial:
        for name, text in files.items():
            (partial / name).write_text(text)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != CHECKSUMS)
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_added_and_edited_files_are_kept(tmp_path):
    write(tmp_path / "a", card="1", weights="1")
    (tmp_path / "a/notes").write_text("mine")
    (tmp_path / "a/card").write_text("edited")
    assert changed_files(tmp_path / "a") == ["card"]
    write(tmp_path / "a", card="2", weights="2")
    assert contents(tmp_path) == {"a/card": "2", "a/weights": "2", "a/notes": "mine", "a/card.kept": "edited"}
    assert not changed_files(tmp_path / "a")


def test_a_failed_write_leaves_the_folder_as_it_was(tmp_path):
    write(tmp_path / "a", weights="1")
    with pytest.raises(UserError, match=r"No space left.*free space"), replacing_folder(tmp_path / "a") as partial:
        (partial / "weights").write_text("half")
        raise SafetensorError("No space left on device")
    assert contents(tmp_path) == {"a/weights": "1"}


def test_removing_a_folder_spares_what_was_added(tmp_path):
    write(tmp_path / "a", weights="1")
    (tmp_path / "a/notes").write_text("mine")
    remove_folder(tmp_path / "a", lambda path: path.name != "notes")
    assert contents(tmp_path) == {"a.kept/notes": "mine"}


def test_without_checksums_whatever_differs_is_kept(tmp_path):
    write(tmp_path / "a", card="edited", weights="1")
    (tmp_path / "a" / CHECKSUMS).unlink()
    write(tmp_path / "a", card="2", weights="1")
    assert contents(tmp_path) == {"a/card": "2", "a/weights": "1", "a/card.kept": "edited"}


def test_a_shell_in_the_folder_sees_the_new_files(tmp_path, monkeypatch):
    write(tmp_path / "a", weights="1", stale="1")
    monkeypatch.chdir(tmp_path / "a")
    write(tmp_path / "a", weights="2")
    assert set(os.listdir()) == {"weights", CHECKSUMS}


def killed(work, step):
    """Whether `work`, in a process that dies before its `step`th change to the disk, was cut short."""
    if not (child := os.fork()):
        steps = itertools.count()
        changes = "os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir", "ctypes.dlopen"
        sys.addaudithook(lambda event, _: event in changes and next(steps) == step and os._exit(9))
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_step_leaves_the_old_folder_or_the_new(tmp_path, monkeypatch, can_exchange):
    folder = tmp_path / "a"
    if not can_exchange:
        monkeypatch.setattr(folders, "_exchange_at_once", lambda *folders: False)
    elif not folders._exchange_at_once(tmp_path, tmp_path) or sys.platform != "linux":
        pytest.skip("this system cannot exchange folders")
    old = {"config": "1", "weights": "1", "card": "edited", "notes/today": "mine"}
    new = {"config": "2", "weights": "2", "card": "2", "card.kept": "edited", "notes/today": "mine"}
    seen = []
    for step in itertools.count():
        write(folder, config="1", weights="1", card="1")
        (folder / "card").write_text("edited")
        (folder / "notes").mkdir()
        (folder / "notes/today").write_text("mine")
        if not killed(lambda: write(folder, config="2", weights="2", card="2"), step):
            break
        seen.append(contents(folder))
        assert seen[-1] in ([old, new] if can_exchange else [old, new, {}])
        write(folder, config="2", weights="2", card="2")
        assert contents(folder) == new and os.listdir(tmp_path) == ["a"]
        shutil.rmtree(folder)
    assert old in seen and new in seen


@pytest.mark.parametrize("clear", [lambda path: replace_text(path, "2"), lambda path: remove_partials(path.parent)])
def test_what_a_killed_write_left_is_removed(tmp_path, clear):
    replace_text(tmp_path / "shard", "1")
    assert killed(lambda: replace_text(tmp_path / "shard", "lost"), 1) and len(os.listdir(tmp_path)) == 2
    clear(tmp_path / "shard")
    assert os.listdir(tmp_path) == ["shard"]
