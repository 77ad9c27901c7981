"""Asking a server that is strange, faulty or slow."""

import itertools
import threading
import time

import pytest
import torch
from serving import extracting, runner_of
from stand_in import OPENAI_FIELDS, Reply, StandIn
from tiny import tiny_tokenizer

from fms_fsdp.base.generation import Request, Turn
from fms_fsdp.errors import UserError
from speculator.server.connection import KEY_VARIABLE, root_url

PATIENCE = 60


def requests(numbers, limit=3):
    return [Request([Turn([1, 40 + number], limit)], [number]) for number in numbers]


def answer(runner, layers=()):
    return runner.generate(requests([0]), layers, 10).tokens.tolist()


def failing(*faults):
    """Raises each of these once."""
    remaining = list(faults)

    def fail(_):
        if remaining:
            raise remaining.pop(0)

    return fail


@pytest.fixture
def server(tiny_folder):
    with StandIn("serve", tiny_folder) as running:
        yield running


@pytest.mark.parametrize("start", ["http://", "", " HTTP://"])
@pytest.mark.parametrize("end", ["", "/", "/v1", "/v1/ ", "/v1/completions", "/v1/chat/completions", "/v1/models"])
def test_an_address_is_understood_as_it_is_commonly_written(start, end):
    assert root_url(f"{start}localhost:8000{end}") == "http://localhost:8000"
    assert root_url(f"https://localhost/team{end}") == "https://localhost/team"


@pytest.mark.parametrize(
    "typed",
    ["8000", "ftp://localhost", "localhost:port", "localhost:99999", "me:secret@localhost", "localhost?k=secret"],
)
def test_what_is_no_address_or_holds_a_secret_is_refused(typed):
    with pytest.raises(UserError, match="--server") as refused:
        root_url(typed)
    assert "secret" not in str(refused.value)


def test_a_server_that_is_not_there_is_reported_at_once_and_leaves_no_folder(tiny_folder, train, refusal, tmp_path):
    with StandIn("serve", tiny_folder) as gone:
        pass
    assert "Check --server" in refusal(train, tmp_path / "run", server=gone.url)
    assert not (tmp_path / "run").exists()


def test_a_rejected_key_is_not_repeated(tiny_folder, train, refusal, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "wrong-sesame\n")
    with StandIn("serve", tiny_folder, "--api-key", "right") as server:
        message = refusal(train, tmp_path / "run", server=server.url)
    assert "401" in message and KEY_VARIABLE in message and "sesame" not in message


def test_among_several_models_ours_is_found_or_asked_for(tiny_folder):
    with StandIn("serve", tiny_folder, "--served-model-name", "chat") as server:
        server.cards.insert(0, {"id": "other"})
        with runner_of(tiny_folder, server.url) as runner:
            expected = answer(runner)
        del server.cards[1]["root"]
        with pytest.raises(UserError, match="--server_model: other, chat"), runner_of(tiny_folder, server.url):
            pass
        with runner_of(tiny_folder, server.url, server_model="chat") as runner:
            assert answer(runner) == expected


def test_a_server_with_another_vocabulary_is_refused(tiny_folder, server):
    server.after = lambda reply: reply["choices"][0].update(text="the Volga, the Danube and the Ural")
    with pytest.raises(UserError, match=r"does not serve.*spell"), runner_of(tiny_folder, server.url):
        pass


def test_without_token_ids_the_text_is_encoded_again(tiny_folder, caplog):
    with StandIn("serve", tiny_folder, fields=OPENAI_FIELDS) as server, runner_of(tiny_folder, server.url) as runner:
        server.after = lambda reply: reply["choices"][0].update(text="Hi", finish_reason="stop")
        assert answer(runner) == [[1, 40, *tiny_tokenizer().encode("Hi"), 0]]
        server.after = lambda reply: reply["choices"][0].update(text="Hello", finish_reason="length")
        assert answer(runner) == [[1, 40, *tiny_tokenizer().encode("Hel")]]
    assert "gives no token ids" in caplog.text


def test_passing_faults_are_retried_and_change_nothing(tiny_folder, server):
    with runner_of(tiny_folder, server.url) as runner:
        expected = answer(runner)
        for fault in Reply(None), Reply(502), Reply(503), Reply(408), Reply(429):
            server.before = failing(fault)
            assert answer(runner) == expected
        reasons = itertools.chain(["abort"], itertools.repeat("length"))
        server.after = lambda reply: reply["choices"][0].update(finish_reason=next(reasons))
        assert answer(runner) == expected and server.requests[-1] == server.requests[-2]
        server.before, start = failing(Reply(429, headers={"Retry-After": 1})), time.monotonic()
        assert answer(runner) == expected and time.monotonic() - start >= 1


def test_a_server_that_hangs_or_keeps_failing_is_given_up(tiny_folder, server):
    released = threading.Event()
    with runner_of(tiny_folder, server.url) as runner:
        runner.server.connection.timeout = 0.2
        server.before = failing(*[Reply(429, headers={"Retry-After": 10**9})] * 100)
        with pytest.raises(UserError, match=r"has failed for 0.2 s.*--server_timeout"):
            answer(runner)
        server.before = lambda _: released.wait(PATIENCE)
        with pytest.raises(UserError, match=r"no answer in 0\.2 s"):
            answer(runner)
        released.set()


def test_each_response_is_checked(tiny_folder, server):
    faults = {
        "other tokens than were sent": lambda reply: reply["choices"][0]["prompt_token_ids"].insert(0, 1),
        "read 3 tokens of a prompt of 2": lambda reply: reply["usage"].update(prompt_tokens=3),
        "gave 2 tokens and counted 3": lambda reply: reply["choices"][0]["token_ids"].pop(),
        "outside the vocabulary": lambda reply: reply["choices"][0].update(token_ids=[5, 264, 5]),
        "missing or malformed": lambda reply: reply.update(choices=[]),
        "now serves other": lambda reply: reply.update(model="other"),
        "HTTP 200.*<html>": failing(Reply(200, "<html>Sign in</html>")),
        "HTTP 400.*too long": failing(Reply(400, "too long")),
    }
    with runner_of(tiny_folder, server.url) as runner:
        for message, server.after in faults.items():
            with pytest.raises(UserError, match=message):
                answer(runner)


def test_each_file_of_hidden_states_is_checked(tiny_folder, tmp_path):
    faults = {
        "not finite": lambda tensors: tensors["hidden_states"][1, 0, 3].fill_(torch.nan),
        "all zero": lambda tensors: tensors["hidden_states"][-1].zero_(),
        r"shape \(\d+, 1, 32\)": lambda tensors: tensors.update(hidden_states=tensors["hidden_states"][1:]),
        "of other tokens": lambda tensors: tensors["token_ids"].add_(1),
    }
    with extracting(tiny_folder, tmp_path) as server, runner_of(tiny_folder, server.url) as runner:
        expected = runner.generate(requests([0]), {-1}, 10).states
        for message, server.spoil in faults.items():
            with pytest.raises(UserError, match=message):
                answer(runner, {-1})
        writes = itertools.count()
        server.spoil = lambda tensors: next(writes) % 2 or tensors.clear()  # every other write fails
        torch.testing.assert_close(runner.generate(requests([0]), {-1}, 10).states, expected)
        server.spoil, runner.server.connection.timeout = dict.clear, 0.5
        with pytest.raises(UserError, match="it failed to write hidden states"):
            answer(runner, {-1})


def test_layers_that_are_not_what_they_are_said_to_be_are_refused(tiny_folder, tmp_path):
    with extracting(tiny_folder, tmp_path) as server:
        server.folder = tmp_path / "by hand"
        with runner_of(tiny_folder, server.url) as runner, pytest.raises(UserError, match="does not say which layers"):
            runner.check(())
        with runner_of(tiny_folder, server.url, server_layers="4") as runner:
            runner.check(())
            server.layers = [1]
            with pytest.raises(UserError, match="another last layer"):
                runner.check(())


def test_as_many_requests_as_allowed_are_in_flight_and_no_more(tiny_folder, server, monkeypatch):
    monkeypatch.setattr("speculator.server.throttle.FIRST_LIMIT", 8)  # as once it has grown on an idle server
    monkeypatch.setattr("speculator.server.throttle.SLOWER", float("inf"))
    together, flying, counts = threading.Barrier(4, timeout=PATIENCE), [], []

    def arrive(request):
        flying.append(request)
        counts.append(len(flying))
        together.wait()

    with runner_of(tiny_folder, server.url, server_concurrency=4) as runner:
        server.before, server.after = arrive, lambda _: flying.pop()
        assert len(runner.generate(requests(range(12)), (), 10).tokens) == 12
    assert max(counts) == 4 and len(counts) == 12


def test_the_next_requests_are_sent_unasked_and_once(tiny_folder, server):
    arrived = threading.Semaphore(0)
    with runner_of(tiny_folder, server.url) as runner:
        expected, server.after = runner.generate(requests([2, 3]), (), 10), lambda _: arrived.release()
        runner.generate(requests([0, 1]), (), 10, then=requests([2, 3]))
        assert all(arrived.acquire(timeout=PATIENCE) for _ in range(4))
        server.before = failing(Reply(400))
        assert torch.equal(runner.generate(requests([2, 3]), (), 10).tokens, expected.tokens)


def test_abandoned_requests_leave_no_file_of_hidden_states(tiny_folder, tmp_path):
    closing = threading.Event()
    with extracting(tiny_folder, tmp_path) as server:
        with runner_of(tiny_folder, server.url) as runner:
            arrived = threading.Event()
            server.after = lambda _: (arrived.set(), closing.wait(PATIENCE))
            runner.generate([], (), 10, then=requests([0]))
            assert arrived.wait(PATIENCE) and list(server.folder.iterdir())
            threading.Timer(0.2, closing.set).start()
        assert not list(server.folder.iterdir())
