"""A script that takes llama-server's flags or vLLM's, and answers in the time that a formula gives. It loads nothing.

A plain step takes TOKEN seconds, and one with k drafts (1 + k * --draft-cost) times that. A draft token is accepted
with the probability --rate. Each start and each request is noted in the --journal.
"""

import argparse
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN, PREFILL = 0.002, 0.01


def acceptance_length(rate, drafts):
    return sum(rate**position for position in range(drafts + 1))


def note(**facts):
    with open(flags.journal, "a") as journal:
        print(json.dumps({"pid": os.getpid(), "drafts": drafts, **facts}), file=journal)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, value):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def do_GET(self):
        self.reply(404 if self.path == "/metrics" else 200, {"data": [{"id": "m", "owned_by": "llamacpp"}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        tokens, prompt = request["max_tokens"], request["messages"][-1]["content"]
        note(prompt=prompt, model=request["model"], temperature=request["temperature"])
        if fault == "dies-later" and not prompt.startswith("Count"):
            print("CUDA error: out of memory", flush=True)
            os._exit(1)
        if fault == "hangs-later" and not prompt.startswith("Count"):
            time.sleep(1000)
        steps = round((tokens - 1) / acceptance_length(flags.rate, drafts))
        time.sleep(PREFILL + steps * TOKEN * (1 + drafts * flags.draft_cost))
        choice = {"message": {"content": prompt}, "finish_reason": "length"}
        timings = {"predicted_n": tokens, "draft_n": steps * drafts, "draft_n_accepted": tokens - 1 - steps}
        self.reply(200, {"choices": [choice], "usage": {"completion_tokens": tokens}, "timings": timings})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in "journal", "host", "fault", "plain-fault", "speculative-config", "lock":
        parser.add_argument(f"--{name}")
    for name in "port", "spec-draft-n-max":
        parser.add_argument(f"--{name}", type=int, default=0)
    for name, default in ("rate", 0.8), ("draft-cost", 0.1):
        parser.add_argument(f"--{name}", type=float, default=default)
    flags = parser.parse_known_args()[0]
    config = json.loads(flags.speculative_config or "{}")
    drafts = flags.spec_draft_n_max or (config["num_speculative_tokens"] if "model" in config else 0)
    fault = flags.fault if drafts else flags.plain_fault
    worker = subprocess.Popen(["sleep", "1000"])
    note(worker=worker.pid, words=sys.argv[1:], environment=sorted(os.environ))
    print("INFO loading the model", flush=True)
    if flags.lock:
        fcntl.flock(os.open(flags.lock, os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    if fault == "dies":
        sys.exit("E llama_model_load: error loading model: unknown architecture\nexiting")
    if fault == "hangs":
        time.sleep(1000)
    if fault == "deaf":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if fault == "ignores":
        print("E failed to initialize speculative decoding context: vocab mismatch\nINFO listening", flush=True)
        drafts = 0
    ThreadingHTTPServer((flags.host, flags.port), Handler).serve_forever(0.01)
