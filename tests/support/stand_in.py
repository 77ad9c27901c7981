"""A stand-in for `vllm serve` on loopback, which runs a real model through transformers.

It follows the source of vLLM 0.35: the completions API (entrypoints/openai/completion), the rules for stopping
(v1/core/sched/utils.py) and the files of hidden states (example_hidden_states_connector.py). SGLang 1.0 takes and gives
the same fields for token ids. As a script, it takes vLLM's command line.
"""

import argparse
import fcntl
import json
import sys
import threading
import time
import uuid
from contextlib import ExitStack
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

OPENAI_FIELDS = {"model", "prompt", "max_tokens", "temperature", "seed", "top_p", "presence_penalty"}
OPENAI_FIELDS |= {"frequency_penalty"}
ENGINE_FIELDS = {"top_k", "min_p", "repetition_penalty", "return_token_ids", "stop_token_ids", "kv_transfer_params"}
WRITE_SECONDS = 0.01


class Reply(Exception):
    """Raised to answer with this instead. A status of None drops the connection."""

    def __init__(self, status, body="", headers=None):
        self.status, self.body, self.headers = status, body, headers or {}


def parse_command(words):
    parser = argparse.ArgumentParser()
    parser.add_argument("serve", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--host", choices=["127.0.0.1"], default="127.0.0.1")
    parser.add_argument("--no-enable-prefix-caching", action="store_true")
    for name, kind, default in (
        ("port", int, 0),
        ("served-model-name", str, None),
        ("max-model-len", int, None),
        ("tensor-parallel-size", int, 1),
        ("api-key", str, None),
        ("speculative-config", json.loads, None),
        ("kv-transfer-config", json.loads, None),
    ):
        parser.add_argument(f"--{name}", type=kind, default=default)
    return parser.parse_args(words)


@cache
def load(path):
    return AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager"), AutoTokenizer.from_pretrained(path)


@torch.no_grad()
def residual_stream(model, tokens):
    """What enters each block, and then what leaves the last, before the final norm."""
    decoder, before_norm = model.base_model, []
    norm = decoder.ln_f if hasattr(decoder, "ln_f") else decoder.norm
    with norm.register_forward_pre_hook(lambda _, given: before_norm.append(given[0])):
        states = decoder(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return [state[0] for state in (*states[:-1], *before_norm)]


class StandIn(ThreadingHTTPServer):
    """A test may set `before(request)`, `after(reply)` and `spoil(tensors)` to make it misbehave."""

    request_queue_size = 512
    gives_output, metrics = True, ""  # as a release that knows `include_output_tokens`, and has no drafter

    def __init__(self, *words, fields=OPENAI_FIELDS | ENGINE_FIELDS):
        self.options, self.fields = parse_command(list(map(str, words))), fields
        super().__init__((self.options.host, self.options.port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model, self.tokenizer = load(self.options.model)
        self.name = self.options.served_model_name or self.options.model
        self.context = self.options.max_model_len or self.model.config.max_position_embeddings
        self.cards = [{"id": self.name, "root": self.options.model, "owned_by": "vllm", "max_model_len": self.context}]
        self.before = self.after = self.spoil = lambda _: None
        self.requests, self.running = [], threading.Lock()
        self.layers = self.folder = None
        if speculative := self.options.speculative_config:
            transfer = self.options.kv_transfer_config
            assert (speculative["method"], speculative["num_speculative_tokens"]) == ("extract_hidden_states", 1)
            assert (transfer["kv_connector"], transfer["kv_role"]) == ("ExampleHiddenStatesConnector", "kv_producer")
            ids = speculative["draft_model_config"]["hf_config"]["eagle_aux_hidden_state_layer_ids"]
            self.layers = sorted(set(ids))
            self.folder = Path(transfer["kv_connector_extra_config"]["shared_storage_path"])

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), ConnectionError):  # a client may leave
            super().handle_error(*arguments)

    def complete(self, request):
        self.before(request)
        prompt = request["prompt"]
        if unknown := request.keys() - self.fields:
            raise Reply(400, f"Unknown fields: {sorted(unknown)}")
        if request["model"] != self.name:
            raise Reply(404, f"The model `{request['model']}` does not exist.")
        if len(prompt) + request["max_tokens"] > self.context:
            raise Reply(400, f"This model's maximum context length is {self.context} tokens.")
        name = f"cmpl-{uuid.uuid4().hex}"
        with self.running:
            self.requests.append(request)
            tokens, reason = self._sample(request)
            with_output = request.get("kv_transfer_params", {}).get("include_output_tokens") and self.gives_output
            saved = prompt + tokens[:-1] if with_output else prompt
            stream = residual_stream(self.model, saved) if self.layers else None
        with_ids = request.get("return_token_ids")
        choice = {
            "text": self.tokenizer.decode(tokens, skip_special_tokens=True),
            "finish_reason": reason,
            "token_ids": tokens if with_ids else None,
            "prompt_token_ids": prompt if with_ids else None,
        }
        reply = {
            "id": name,
            "model": self.name,
            "choices": [choice],
            "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)},
            "kv_transfer_params": {"hidden_states_path": self._save(name, saved, stream)} if stream else None,
        }
        self.after(reply)
        return reply

    @torch.no_grad()
    def _sample(self, request):
        stops = {self.model.config.eos_token_id, *request.get("stop_token_ids", ())}
        random, tokens = torch.Generator().manual_seed(request["seed"]), []
        while len(tokens) < request["max_tokens"]:
            logits = self.model(torch.tensor([request["prompt"] + tokens]), use_cache=False).logits[0, -1]
            top_k = request.get("top_k", -1) if request["temperature"] else 1
            best, ids = logits.topk(top_k if top_k > 0 else len(logits))
            probabilities = (best / (request["temperature"] or 1)).softmax(0)
            tokens.append(int(ids[torch.multinomial(probabilities, 1, generator=random)]))
            if tokens[-1] in stops:
                return tokens, "stop"
        return tokens, "length"

    def _save(self, name, prompt, stream):
        """The lock is taken before the response is sent, and the file is written after."""
        path = self.folder / f"{name}-0.safetensors"
        tensors = {"hidden_states": torch.stack([stream[k] for k in self.layers], 1), "token_ids": torch.tensor(prompt)}
        self.spoil(tensors)
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = ExitStack()
        fcntl.flock(lock.enter_context(open(f"{path}.lock", "w")), fcntl.LOCK_EX)  # noqa: SIM115

        def write():
            with lock:
                time.sleep(WRITE_SECONDS)
                if tensors:  # a failed write is only logged
                    save_file(tensors, path)

        threading.Thread(target=write).start()
        return str(path)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        models = {"object": "list", "data": self.server.cards}
        self._answer({"/health": dict, "/v1/models": lambda: models, "/metrics": lambda: self.server.metrics})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._answer({"/v1/completions": lambda: self.server.complete(request)})

    def _answer(self, routes):
        key, given = self.server.options.api_key, self.headers.get("Authorization")
        try:
            if key and self.path.startswith("/v1") and given != f"Bearer {key}":
                raise Reply(401, f"Unauthorized: {given}")  # vLLM does not quote it, but gateways do
            body = routes[self.path]() if self.path in routes else None
            reply = (
                Reply(404, "Not Found") if body is None else Reply(200, body if type(body) is str else json.dumps(body))
            )
        except Reply as instead:
            reply = instead
        if reply.status:
            self.send_response(reply.status)
            for name, value in {"Content-Length": len(reply.body.encode()), **reply.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body.encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    StandIn(*sys.argv[1:]).serve_forever()
