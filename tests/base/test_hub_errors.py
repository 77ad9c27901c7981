"""What a user reads when the hub refuses a model or cannot be reached. The hub here is a server on loopback."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants

from speculator.cli import main


@pytest.mark.parametrize(
    ("code", "cure"), [("GatedRepo", "accept its licence"), ("RepoNotFound", "check the name"), (None, "the network")]
)
def test_a_model_that_the_hub_does_not_give_gets_one_message(code, cure, tmp_path, monkeypatch, refusal):
    class Hub(BaseHTTPRequestHandler):
        def refuse(self):
            if code:  # otherwise the connection just drops
                self.send_response(401)
                self.send_header("X-Error-Code", code)
                self.end_headers()

        do_HEAD = do_GET = refuse

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        said = refusal(main, ["train", "--model_path=owner/model"])
        hub.shutdown()
    assert len(said.splitlines()) == 1 and cure in said
    assert not (tmp_path / "runs").exists()
