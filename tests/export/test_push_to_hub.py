"""Through the real huggingface_hub library, to a mock of the hub on loopback."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
from drafting import make_drafter
from huggingface_hub import ModelCard, constants, get_token
from mtp_models import opened, read_checkpoint, save_with_head
from safetensors.torch import load_file, save_file
from tiny import save_tiny, tiny_base

from fms_fsdp.folders import changed_files
from speculator.cli import main
from speculator.drafters.stored import Speculator, write_speculator


class Hub(BaseHTTPRequestHandler):
    """It has room for one repository, me/drafter, whose `files` are None until it is made."""

    def do_GET(self):
        body = self.content(
            unquote(urlsplit(self.path).path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        )
        body = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(404 if body is None else 200)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(body if body and self.command != "HEAD" else b"")

    do_HEAD = do_POST = do_GET

    def content(self, path, sent):
        hub, url = self.server, f"{constants.ENDPOINT}/me/drafter"
        match path.strip("/").split("/"):
            case ["api", "whoami-v2"]:
                return {"name": "me"}
            case ["api", "validate-yaml"]:
                return {}
            case ["api", "repos", "create"]:
                hub.files, hub.created = hub.files or {}, json.loads(sent)
                return {"url": url}
            case _ if hub.files is None:
                return None
            case ["me", "drafter", "resolve", _, name]:
                return hub.files[name]
            case ["api", "models", "me", "drafter", "tree", *_]:
                return [{"type": "file", "path": name, "size": 1, "oid": name} for name in hub.files]
            case ["api", "models", "me", "drafter", "preupload", _]:
                return {
                    "files": [x | {"uploadMode": "regular", "shouldIgnore": False} for x in json.loads(sent)["files"]]
                }
            case ["api", "models", "me", "drafter", "commit", _]:
                for line in map(json.loads, sent.splitlines()):
                    if line["key"] == "file":
                        hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                    elif line["key"] == "deletedFile":
                        del hub.files[line["value"]["path"]]
                return {"commitUrl": f"{url}/commit/a", "commitOid": "a"}
            case ["api", "models", "me", "drafter"]:
                return {"id": "me/drafter", "sha": "a" * 40}

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, url = None, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {"ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (settings | {"HF_TOKEN_PATH": str(tmp_path / "token")}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pushed") / "run"
    train(folder, drafter="llama", num_steps=2, stage2_start_step=2, evaluate=True, eval_prompts=1, eval_tokens=4)
    return folder


def push(run, format, *flags, name="drafter"):
    main(["export", f"--speculator_path={run}", f"--format={format}", f"--push_to_hub={name}", *flags])


def test_the_export_goes_up_with_its_card_and_replaces_only_an_earlier_one(hub, run, tmp_path):
    push(run, "transformers", f"--output={tmp_path}/out")
    assert hub.files["model.safetensors"] == (tmp_path / "out/model.safetensors").read_bytes()
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    card = ModelCard(hub.files["README.md"].decode())
    assert "speculative-decoding" in card.data.tags and card.data.pipeline_tag == "text-generation"
    assert "hf download me/drafter" in card.text and "drafting one chain" in card.text

    hub.files["LICENSE"] = b"Mine."
    push(run, "gguf")
    assert hub.files.keys() == {"LICENSE", "README.md", "config.json", "model.gguf", ".checksums.json"}


def test_a_push_that_cannot_work_is_refused_before_the_export(hub, run, refusal, tmp_path, monkeypatch):
    hub.files, output = {"model.safetensors": b"The user's own model."}, f"--output={tmp_path}/out"
    assert "is not an earlier export" in refusal(push, run, "gguf", output)
    assert "Write OWNER/NAME" in refusal(push, run, "gguf", output, name="a/b/c")
    monkeypatch.delenv("HF_TOKEN")
    assert get_token() is None and "hf auth login" in refusal(push, run, "gguf", output)
    assert len(hub.files) == 1 and not (tmp_path / "out").exists()


def downloaded(hub, folder):
    """What went up, which must be whole, and name no folder of this machine."""
    folder.mkdir()
    for name, content in hub.files.items():
        assert b"secret" not in content and folder.parent.name.encode() not in content, name
        (folder / name).write_bytes(content)
    assert not changed_files(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "format"),
    [("mlp", "fms"), ("mlp", "arctic"), ("dflash", "speculators"), ("eagle3", "sglang")]
    + [("llama", format) for format in ("transformers", "gguf")],
)
def test_no_local_path_goes_up(family, format, hub, tmp_path):
    model, base = save_tiny(tmp_path / 'Bob\'s "é" \\ secret' / "model"), tiny_base()
    write_speculator(Speculator(make_drafter(family, base), model, base.config), tmp_path / "secret run")
    push(tmp_path / "secret run", format, f"--output={tmp_path}/out")
    assert "BASE_MODEL" in (downloaded(hub, tmp_path / "down") / "README.md").read_text()
    assert "secret" in (tmp_path / "out/config.json").read_text()


def test_no_path_goes_up_with_the_files_of_a_whole_model(hub, tmp_path):
    model = tmp_path / "secret"
    base, head = opened(save_with_head(model, "glm4_moe"))
    write_speculator(Speculator(head, base.name, base.config), tmp_path / "run")
    left_by_tools = {
        "config.json": {"_name_or_path": "secret/checkpoint-5", "calibration": {"data": ["/secret/chats.jsonl"]}},
        "tokenizer_config.json": {"tokenizer_file": "~/secret/tokenizer.json", "pad_token": "/no/think"},
    }
    for name, more in left_by_tools.items():
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | more))
    shard = min(model.glob("*.safetensors"))
    save_file({k: x.clone() for k, x in load_file(shard).items()}, shard, {"format": "pt", "args": "--in /secret/x"})
    (model / "serve.env").write_text("KEY=secret")
    push(tmp_path / "run", "mtp")
    torch.testing.assert_close(read_checkpoint(downloaded(hub, tmp_path / "down")), read_checkpoint(model))
    assert b"/no/think" in hub.files["tokenizer_config.json"] and b"secret" in shard.read_bytes()
