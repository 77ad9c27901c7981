"""Which weights a path stands for, and what damage to them does."""

import random
import shutil

import pytest
import torch
from drafting import make_drafter
from safetensors import SafetensorError
from safetensors.torch import load_file
from tiny import save_tiny, tiny_base

from fms_fsdp.errors import UserError
from fms_fsdp.folders import CHECKSUMS
from speculator.cli import main
from speculator.drafters import stored
from speculator.drafters.stored import Speculator, write_speculator
from speculator.export import export
from speculator.storage.locate import find_ours, find_speculator
from speculator.training.trainer import Trainer


def example(variant="eagle3", name="tiny-llama"):
    return Speculator(make_drafter(variant, tiny_base()), name, tiny_base().config)


def damages(whole, flips):
    yield from (b"", whole[: len(whole) // 2], whole[:-2])
    places = random.Random(0)
    for number in range(flips):
        at = places.randrange(len(whole) if number % 2 else min(len(whole), 2000))  # a header is a small part
        yield whole[:at] + bytes([whole[at] ^ 1 << places.randrange(8)]) + whole[at + 1 :]


def same_weights(drafter, other):
    return all(torch.equal(tensor, other.state_dict()[name]) for name, tensor in drafter.state_dict().items())


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("path", ["", "speculator"])
def test_damage_is_named_with_its_cure(tmp_path, name, path):
    write_speculator(example(), tmp_path / "speculator")
    file = tmp_path / "speculator" / name
    for damaged in *damages(file.read_bytes(), 40), None:
        file.unlink() if damaged is None else file.write_bytes(damaged)
        with pytest.raises(UserError, match=f"{name} is missing or damaged.*run its training command again"):
            find_ours(str(tmp_path / path))


@pytest.mark.parametrize("name", ["README.md", CHECKSUMS])
def test_damage_beside_the_weights_changes_none_of_them(tmp_path, name):
    write_speculator(speculator := example(), tmp_path)
    for damaged in damages((tmp_path / name).read_bytes(), 20):
        (tmp_path / name).write_bytes(damaged)
        try:
            assert same_weights(speculator.drafter, find_ours(str(tmp_path)).drafter)
        except UserError as error:
            assert name == CHECKSUMS and f"delete {tmp_path / CHECKSUMS}" in str(error)


def test_one_from_before_checksums_opens_and_a_damaged_config_gives_no_traceback(tmp_path):
    write_speculator(speculator := example(), tmp_path)
    (tmp_path / CHECKSUMS).unlink()
    assert same_weights(speculator.drafter, find_ours(str(tmp_path)).drafter)
    for damaged in damages((tmp_path / "config.json").read_bytes(), 100):
        (tmp_path / "config.json").write_bytes(damaged)
        try:
            assert same_weights(speculator.drafter, find_ours(str(tmp_path)).drafter)
        except UserError as error:
            assert str(tmp_path) in str(error)


def test_a_flipped_bit_in_an_export_is_named(tmp_path):
    export(example(), "sglang", tmp_path)
    whole = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(whole[:-1000] + bytes([whole[-1000] ^ 1]) + whole[-999:])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged.*Export it again"):
        find_speculator(str(tmp_path), tiny_base())


def test_a_full_disk_is_named_and_leaves_the_earlier_speculator(tmp_path, monkeypatch):
    write_speculator(earlier := example(), tmp_path / "speculator")

    def fail(weights, path):
        path.write_bytes(b"half")
        raise SafetensorError("No space left on device")

    monkeypatch.setattr(stored, "save_file", fail)
    with pytest.raises(UserError, match=r"No space left.*free space"):
        write_speculator(example("mlp"), tmp_path / "speculator")
    assert same_weights(earlier.drafter, find_ours(str(tmp_path)).drafter)


def test_a_run_stopped_during_an_extension_exports_its_newest_weights(train, tmp_path, monkeypatch, capsys):
    run, flags = tmp_path / "run", {"use_dummy_dataset": True, "stage2_start_step": 0, "checkpoint_interval": 2}
    finished, _ = train(run, **flags, num_steps=2)
    steps = [Trainer.step] * 2

    def step(*arguments):
        if not steps:
            raise KeyboardInterrupt
        return steps.pop()(*arguments)

    monkeypatch.setattr(Trainer, "step", step)
    with pytest.raises(SystemExit):
        train(run, **flags, num_steps=8)

    def exported(path):
        capsys.readouterr()
        main(["export", f"--speculator_path={path}", "--format=fms", f"--output={tmp_path}/out"])
        return load_file(tmp_path / "out/model.safetensors")["speculator.ln.0.bias"], capsys.readouterr().err

    newest = load_file(run / "checkpoints/step_4_ckp/part_00000.safetensors")["model.drafter.ln.0.bias"]
    assert not torch.equal(newest, finished["ln.0.bias"])
    weights, said = exported(run)
    assert torch.equal(weights, newest) and "step_4_ckp" in said
    assert torch.equal(exported(run / "speculator")[0], finished["ln.0.bias"])
    shutil.rmtree(run / "checkpoints/step_4_ckp")
    weights, said = exported(run)
    assert torch.equal(weights, finished["ln.0.bias"]) and "no whole checkpoint is newer" in said


def test_an_export_whose_model_has_moved_says_what_to_give(tmp_path, refusal, monkeypatch):
    export(example(name=str(tmp_path / "gone")), "sglang", tmp_path / "first")
    command = ["export", f"--speculator_path={tmp_path}/first", "--format=speculators", f"--output={tmp_path}/second"]
    assert "if that has moved, give --model_path" in refusal(main, command)
    monkeypatch.chdir(tmp_path)
    save_tiny("moved")
    main([*command, "--model_path=moved"])
    assert f"vllm serve {tmp_path}/moved " in (tmp_path / "second/README.md").read_text()
