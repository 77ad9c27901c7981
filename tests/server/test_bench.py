"""`speculator bench`, against a real llama.cpp and against servers that misbehave."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

import forked
import pytest
from llama_cpp import LlamaServer, printed
from serving import flags, save_ascii_model
from stand_in import Handler, Reply

from fms_fsdp.data.prompts import read_prompts
from speculator.cli import main

PROMPTS = [f"Question {number}: {'why ' * number}?" for number in range(8)]
METRICS = """# TYPE vllm:spec_decode_num_drafts_total counter
vllm:spec_decode_num_drafts_total{{engine="0",model_name="a \\"b\\" c"}} {0}.0
vllm:spec_decode_num_drafts_total{{engine="1",model_name="m"}} {0}.0
vllm:spec_decode_num_drafts_created{{engine="0",model_name="m"}} 1.7e+09
vllm:spec_decode_num_draft_tokens_total{{engine="0",model_name="m"}} {1}.0
vllm:spec_decode_num_accepted_tokens_total{{engine="0",model_name="m"}} {2}.0
vllm:spec_decode_num_accepted_tokens_per_pos_total{{engine="0",model_name="m",position="0"}} {3}.0
vllm:spec_decode_num_accepted_tokens_per_pos_total{{engine="0",model_name="m",position="1"}} {4}.0
"""


class Chatting(Handler):
    """Each request takes 4 passes of 2 drafts, which accept 2, 1, 0 and 0 of them."""

    def do_GET(self):
        server = self.server
        server.seen.append((self.path, self.headers.get("Authorization")))
        counts = [len(server.requests) * count + 100 for count in (2, 8, 3, 2, 1)]

        def metrics():
            raise Reply(200, METRICS.format(*counts) if server.drafts and server.owner == "vllm" else "")

        card = {"id": server.model, "owned_by": server.owner}
        self._answer({"/v1/models": lambda: {"data": [card]}, "/metrics": metrics})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))

        def chat():
            self.server.before(request)
            self.server.requests.append(request)
            details = {"spec_verify_ct": 4, "spec_num_proposed_drafts": 8, "spec_num_correct_drafts": 3}
            details["spec_correct_drafts_histogram"] = [2, 1, 1]
            own = {"sglext": {"spec_tokens_details": details}} if request.get("return_spec_tokens_details") else {}
            choice = {"message": self.server.message, "finish_reason": "length"}
            return {"choices": [choice], "usage": {"completion_tokens": 8}} | own

        self._answer({"/v1/chat/completions": chat})


@contextmanager
def chatting(owner="vllm", drafts=True, before=lambda _: None, model="m", **message):
    with ThreadingHTTPServer(("127.0.0.1", 0), Chatting) as server:
        server.owner, server.drafts, server.before, server.requests = owner, drafts, before, []
        server.model, server.message, server.seen = model, message or {"content": "Because."}, []
        server.options, server.url = type("Options", (), {"api_key": None}), f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bench(tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))

    def run(server, **more):
        given = {"prompts": tmp_path / "prompts.txt", "output": tmp_path / "bench.json", "concurrency": 1} | more
        main(["bench", *flags(server=server, **given)])
        return json.loads(given["output"].read_text())

    return run


def failing_on(text, reply):
    def before(request):
        if text in request["messages"][-1]["content"]:
            raise reply

    return before


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
def test_the_engines_counters_are_read_for_our_requests_alone(owner, bench):
    with chatting(owner) as server:
        result = bench(server.url, concurrency="4,1", temperature=0.7, top_p=0.9)
    assert [level["concurrency"] for level in result["concurrencies"]] == [1, 4]
    for level in result["concurrencies"]:
        assert level["counters"] == {"drafts": 32, "draft_tokens": 64, "accepted_tokens": 24}
        assert (level["acceptance_length"], level["acceptance_by_position"]) == (1.75, [0.5, 0.25])
    sent = {"temperature": 0.7, "top_p": 0.9, "top_k": -1, "repetition_penalty": 1}
    assert server.requests[-1].items() >= sent.items()


def test_a_slower_drafter_is_said_not_to_pay(bench, capsys):
    with chatting(before=lambda _: threading.Event().wait(0.1)) as slow, chatting(drafts=False) as plain:
        result = bench(slow.url, baseline_server=plain.url, max_prompts=4)
    assert result["speedup_ends_at"] == 1 and "does not pay" in capsys.readouterr().out
    assert [request["messages"] for request in slow.requests] == [request["messages"] for request in plain.requests]


def test_a_saved_baseline_takes_the_place_of_a_second_server(bench, refusal, tmp_path, capsys):
    saved, many = tmp_path / "plain.json", tmp_path / "many.txt"
    many.write_text("\n".join(f"Why {number}?" for number in range(12)))
    with chatting(drafts=False) as plain:
        (theirs,) = bench(plain.url, prompts=many, output=saved)["concurrencies"]
    assert "speed-up was not measured" in capsys.readouterr().out
    with chatting() as server, chatting(model="other") as other:
        (level,) = bench(server.url, prompts=many, baseline=saved, concurrency=None)["concurrencies"]
        low, high = level["intervals"]["speedup"]
        assert low <= level["speedup"] <= high
        assert level["speedup"] == pytest.approx(level["tokens_per_second"] / theirs["tokens_per_second"])

        asked, mistakes = (
            len(server.requests),
            {
                "--max_new_tokens=128, not 9": {"max_new_tokens": 9},
                "no whole measurement at --concurrency=2": {"concurrency": 2},
                "of a server that drafts": {"baseline": tmp_path / "bench.json", "output": tmp_path / "new.json"},
                "would replace --baseline": {"output": saved},
            },
        )
        for message, mistake in mistakes.items():
            assert message in refusal(bench, server.url, **{"prompts": many, "baseline": saved} | mistake)
        assert "is of m, not other" in refusal(bench, other.url, prompts=many, baseline=saved)
        many.write_text(many.read_text().replace("Why", "How"))
        assert "of other prompts" in refusal(bench, server.url, prompts=many, baseline=saved)
        assert len(server.requests) == asked


def test_a_conversation_is_sent_whole_with_its_tools(bench, tmp_path):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "One?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "1", "tool_call_id": "c1"},
    ]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    row = {"messages": [*messages, {"role": "assistant", "content": "It is 1."}], "tools": tools}
    (tmp_path / "chat.jsonl").write_text(json.dumps(row))
    with chatting() as server:
        bench(server.url, prompts=tmp_path / "chat.jsonl", generation_config=True)
    request = server.requests[-1]
    assert (request["messages"], request["tools"]) == (messages, tools) and "temperature" not in request
    assert request["tool_choice"] == "none"  # vLLM refuses its default without a tool parser


@pytest.mark.parametrize("reply", [Reply(None), Reply(500), Reply(400, "too long"), Reply(200, "{}")])
def test_a_dropped_request_is_counted_and_its_round_left_out_for_both(reply, bench, capsys):
    with chatting() as server, chatting(drafts=False, before=failing_on("Question 6", reply)) as plain:
        result = bench(server.url, baseline_server=plain.url)
    (level,) = result["concurrencies"]
    assert level["prompts_left_out"] == 4 and level["counters"]["drafts"] == 16
    assert "leave out 4 of 8 prompts" in (said := capsys.readouterr().out) and "prompt 7" in said


def test_what_cannot_be_measured_gives_no_figure(bench, refusal, tmp_path):
    down = f"127.0.0.1:{forked.free_port()}"
    with chatting() as server, chatting() as other, chatting(before=failing_on("Question", Reply(None))) as broken:
        assert "Check --server, and that it is up" in refusal(bench, down)
        assert "Check --baseline_server" in refusal(bench, server.url, baseline_server=down)
        assert "same as --server" in refusal(bench, server.url, baseline_server=f"http://{server.url}/v1")
        assert "so it is no baseline" in refusal(bench, server.url, baseline_server=other.url)
        assert "no figure is given" in refusal(bench, broken.url)
        assert "needs as many prompts" in refusal(bench, server.url, concurrency=9)
        assert "is not an earlier output" in refusal(bench, server.url, output=tmp_path / "prompts.txt")
    assert not (tmp_path / "bench.json").exists()


def test_each_server_gets_its_own_key_alone(bench, refusal, monkeypatch):
    monkeypatch.setenv("SPECULATOR_API_KEY", "first")
    with chatting() as server, chatting(drafts=False) as plain:
        server.options.api_key, plain.options.api_key = "first", "second"
        assert "SPECULATOR_BASELINE_API_KEY" in refusal(bench, server.url, baseline_server=plain.url)
        monkeypatch.setenv("SPECULATOR_BASELINE_API_KEY", "second")
        bench(server.url, baseline_server=plain.url, max_prompts=1)
    assert [{key for _, key in x.seen} for x in (server, plain)] == [{"Bearer first"}, {None, "Bearer second"}]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"model": "n"}, "under one name"),
        ({"content": "Better not."}, "different greedy text"),
        ({"reasoning": "Let me see.", "content": "Because."}, "different greedy text"),
    ],
)
def test_two_models_give_no_speed_up(bench, refusal, other, message):
    with chatting() as server, chatting(drafts=False, **other) as plain:
        assert message in refusal(bench, server.url, baseline_server=plain.url, temperature=1)
    assert all(request["temperature"] == 0 for request in plain.requests)


def test_one_model_may_lie_elsewhere_and_round_otherwise(bench):
    with chatting(model="org/M") as server, chatting(drafts=False, model="/models/m/", content="Because!") as plain:
        assert bench(server.url, baseline_server=plain.url, max_prompts=1)["concurrencies"][0]["differing_answers"] == 1


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "0.0.0.0", "alias.test", "elsewhere.test"])
def test_a_proxy_is_only_for_other_machines(bench, refusal, monkeypatch, host):
    def resolve(name, *rest, real=socket.getaddrinfo, **named):
        name = name.decode() if isinstance(name, bytes) else name
        if name == "elsewhere.test":
            raise socket.gaierror
        return real("127.0.0.1" if name == "alias.test" else name, *rest, **named)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    with chatting() as server, chatting() as proxy:
        for name in "http_proxy", "all_proxy", "no_proxy":
            for spelled in name, name.upper():
                monkeypatch.setenv(spelled, "" if name == "no_proxy" else f"http://{proxy.url}")
        url = f"http://{host}:{server.server_port}"
        if host == "elsewhere.test":
            assert "404" in refusal(bench, url) and proxy.seen == [(f"{url}/v1/models", None)]
        else:
            assert bench(url, max_prompts=1) and not proxy.seen


def test_llama_cpp_with_and_without_a_drafter(train, bench, tmp_path, capsys):
    run = tmp_path / "run"
    train(run, model_path=save_ascii_model(tmp_path / "model"), engine="llama.cpp", drafter="llama", num_steps=8)
    command = capsys.readouterr().out
    with printed(command) as server, LlamaServer(run / "gguf/base.gguf") as plain:
        (level, _) = bench(
            server.url, baseline_server=plain.url, max_new_tokens=24, concurrency="1,2", output=run / "bench.json"
        )["concurrencies"]
        assert level["acceptance_length"] >= 1 and level["differing_answers"] == 0 and level["speedup"] > 0
        assert bench(plain.url, max_new_tokens=4)["concurrencies"][0]["acceptance_length"] is None
    assert "it has no drafter" in capsys.readouterr().out
    main(["report", str(run), f"--bench={tmp_path}/bench.json"])
    page = (run / "report.html").read_text()
    assert page.count("Measured in llama.cpp") == 2 and f"{level['tokens_per_second']:.1f}" in page


def test_a_prompt_is_known_whatever_else_its_row_holds(tmp_path):
    """As in MT-Bench. A saved baseline names its prompts so."""
    rows = {"turns": ["Why?"]}, {"question_id": 1, "turns": ["Why?"], "reference": ["So."], "judge": "any"}
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    plain, fuller = (prompt.content for prompt in read_prompts(str(tmp_path / "prompts.jsonl")))
    assert len(fuller.unread) > 1 and repr(plain) == repr(fuller)
