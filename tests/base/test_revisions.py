"""A hub model at a revision. The hub here is its cache on disk, read offline."""

import shutil
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import torch
from tiny import save_tiny, tiny_model

from fms_fsdp.base.loading.files import ModelFiles
from fms_fsdp.base.loading.fingerprint import model_fingerprint, model_version
from fms_fsdp.base.loading.load import load_base, load_description
from fms_fsdp.base.loading.names import canonical_name, split_revision
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World

NAME, OLD, NEW = "owner/model", "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The tag v1 has other weights, another depth and no chat template."""
    repository = tmp_path / "hub/models--owner--model"
    old = save_tiny(repository / "snapshots" / OLD, chat=False, seed=1, num_hidden_layers=2)
    new = save_tiny(repository / "snapshots" / NEW)
    (repository / "refs").mkdir()
    (repository / "refs/v1").write_text(OLD)
    (repository / "refs/main").write_text(NEW)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return SimpleNamespace(old=old, new=new, refs=repository / "refs")


def test_an_unpinned_name_can_be_resolved_to_its_commit(hub):
    assert ModelFiles.named(NAME).pinned() == ModelFiles(NAME, NEW)
    assert ModelFiles.named(hub.old).pinned() == ModelFiles(hub.old)


@pytest.mark.parametrize("load", [load_base, load_description])
def test_a_revision_pins_the_config_the_weights_the_tokenizer_and_the_fingerprint(hub, load):
    base = load(BaseOptions(NAME, revision="v1", base_dtype="fp32"), World())
    assert base.name == f"{NAME}@{OLD}"
    assert base.config.num_hidden_layers == 2 and base.tokenizer.chat_template is None
    assert torch.equal(base.embedding, tiny_model(seed=1, num_hidden_layers=2).get_input_embeddings().weight)
    assert base.fingerprint == model_fingerprint(hub.old) != model_fingerprint(hub.new)


def test_without_a_revision_the_name_stays_plain(hub):
    base = load_description(BaseOptions(NAME), World())
    assert (base.name, base.fingerprint) == (NAME, model_fingerprint(hub.new))


def test_the_version_of_a_hub_model_is_its_commit_and_needs_no_weights(hub):
    (hub.refs.parent / "snapshots" / NEW / "model.safetensors").unlink()
    assert (model_version(NAME), model_version(f"{NAME}@v1")) == (NEW, OLD)


def test_a_folder_has_no_revision_whatever_its_name(tmp_path):
    folder = save_tiny(tmp_path / "model@v1")
    assert split_revision(canonical_name(folder)) == (folder, None)
    with pytest.raises(UserError, match="--revision is for hub models"):
        canonical_name(folder, "v1")


def test_a_fingerprint_is_the_one_that_stored_runs_hold(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes(bytes(range(251)) * 4000)
    assert model_fingerprint(str(tmp_path)) == model_fingerprint(str(shutil.copytree(tmp_path, tmp_path / "copy")))
    assert model_fingerprint(str(tmp_path)) == "eb1f2185e1a2"
