"""Hub data sets, through the real `datasets` library and a mock of the hub on loopback."""

import hashlib
import json
import shutil
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from data_fixtures import TOKENIZER, marked_documents, settings

from fms_fsdp.data.prepare.preparation import prepare
from fms_fsdp.data.prompts import read_prompts
from fms_fsdp.data.read.files import source_files
from fms_fsdp.errors import UserError

datasets = pytest.importorskip("datasets")

COMMIT = "a" * 40
SPLITS = {"data/train-0.jsonl": ["One.", "Two."], "data/train-1.jsonl": ["Three."], "data/test-0.jsonl": ["Four."]}
FILES = {name: "".join(json.dumps({"text": t}) + "\n" for t in texts).encode() for name, texts in SPLITS.items()}
FILES["README.md"] = b"""---
configs:
- config_name: main
  data_files:
  - {split: train, path: data/train-*}
  - {split: test, path: data/test-*}
---
"""
TRAINED = ["«One.<end>»", "«Two.<end>»", "«Three.<end>»"]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = self.content(path)
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound" if "owner/name" in path else "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(body if body and self.command != "HEAD" else b"")

    do_HEAD = do_POST = do_GET

    def content(self, path):
        entries = [{"type": "file", "path": name, "size": len(body), "oid": name} for name, body in FILES.items()]
        entries.append({"type": "directory", "path": "data", "oid": "data"})
        match path.strip("/").split("/"):
            case ["datasets", "owner", "name", "resolve", _, *name]:
                return FILES.get("/".join(name))
            case ["api", "datasets", "owner", "name", "tree", _, *folder]:
                whole = "recursive=true" in self.path.lower()
                value = [e for e in entries if e["path"].split("/")[:-1] == folder or (whole and not folder)]
            case ["api", "datasets", "owner", "name", "paths-info", _]:
                value = entries
            case ["api", "datasets", "owner", "name", *_]:
                value = {"id": "owner/name", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            case _:
                return None
        return json.dumps(value).encode()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, url = [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    resolve = socket.getaddrinfo

    def only_the_mock(host, port, *rest, **options):
        assert (host, port) == server.server_address
        return resolve(host, port, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    for module, values in {
        huggingface_hub.constants: {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache/hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        },
        datasets.config: {
            "HF_ENDPOINT": url,
            "HF_DATASETS_CACHE": tmp_path / "cache/datasets",
            "DOWNLOADED_DATASETS_PATH": tmp_path / "cache/downloads",
            "HF_HUB_OFFLINE": False,
            # These two would ask other hosts.
            "HF_UPDATE_DOWNLOAD_COUNTS": False,
            "USE_PARQUET_EXPORT": False,
        },
    }.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    huggingface_hub.close_session()
    yield server
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


def fetched(hub):
    return {name for name in SPLITS for method, path in hub.requests if method == "GET" and path.endswith(name)}


def run(source, folder):
    return prepare(source, folder, TOKENIZER, **settings())


def test_only_the_wanted_split_is_downloaded_and_a_restart_needs_no_hub(hub, tmp_path):
    run("owner/name", tmp_path / "out")
    assert marked_documents(tmp_path / "out") == TRAINED
    assert fetched(hub) == {"data/train-0.jsonl", "data/train-1.jsonl"}
    hub.requests.clear()
    shutil.rmtree(tmp_path / "cache")
    assert run("owner/name", tmp_path / "out").reused and not hub.requests
    assert not run("owner/name:main:test", tmp_path / "out").reused
    assert marked_documents(tmp_path / "out") == ["«Four.<end>»"] and fetched(hub) == {"data/test-0.jsonl"}


def test_the_first_rows_of_a_split_need_only_their_files(hub):
    assert [prompt.text for prompt in read_prompts("owner/name::train[:1]")] == ["One."]
    assert fetched(hub) == {"data/train-0.jsonl"}


def test_a_data_set_that_is_in_the_cache_whole_is_read_there_also_offline(hub, monkeypatch):
    """The first release loaded it so, and knows it by the checksums of those files."""
    cached = [file["filename"] for file in datasets.load_dataset("owner/name")["train"].cache_files]
    for offline in False, True:
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", offline)
        assert list(map(str, source_files("owner/name"))) == cached


def test_what_the_hub_lacks_is_named(hub, monkeypatch):
    with pytest.raises(UserError, match="has the splits train, test"):
        read_prompts("owner/name:main:dev")
    for source in "owner/name:absent", "owner/absent":
        with pytest.raises(UserError, match=r"the hub did not give it .*absent"):
            read_prompts(source)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match="pip install"):
        read_prompts("owner/name")
