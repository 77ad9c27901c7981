"""What a user reads when the hub refuses a model or cannot be reached. The hub here is a server on loopback."""

import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest


@pytest.mark.parametrize(
    ("code", "cure"), [("GatedRepo", "accept its licence"), ("RepoNotFound", "check the name"), (None, "the network")]
)
def test_a_model_that_the_hub_does_not_give_gets_one_message(code, cure, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def refuse(self):
            if code:  # otherwise the connection just drops
                self.send_response(401)
                self.send_header("X-Error-Code", code)
                self.end_headers()

        do_HEAD = do_GET = refuse

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        where = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}
        done = subprocess.run(
            [sys.executable, "-m", "speculator", "train", "--model_path=owner/model"],
            env={**os.environ, **where, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        hub.shutdown()
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1 and cure in done.stderr
    assert not (tmp_path / "runs").exists()
