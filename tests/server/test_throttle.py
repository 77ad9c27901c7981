"""Giving way to a server's users. The servers here are formulas, on a clock that the test moves."""

import asyncio
import heapq
import itertools
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from serving import runner_of
from stand_in import StandIn

from fms_fsdp.base.generation import Request, Turn
from fms_fsdp.errors import UserError
from speculator.server import connection, throttle
from speculator.server.throttle import Throttle


def in_flight(monkeypatch, seconds, answers=3000, most=256):
    """How many requests were in flight at each answer. `seconds` is a request's time, by those and its number."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(throttle, "time", clock)

    async def play():
        own, running, counts, order = (
            Throttle(SimpleNamespace(submit=lambda work: work.close())),
            [],
            [],
            itertools.count(),
        )
        for number in range(answers):
            while len(running) < min(int(own.limit), most):
                start = await (place := AsyncExitStack()).enter_async_context(own.place())
                heapq.heappush(running, (clock.now + seconds(len(running) + 1, number), next(order), start, place))
            counts.append(len(running))
            clock.now, _, start, place = heapq.heappop(running)
            own.answered(start, 100, 100)
            await place.aclose()
        return counts

    return asyncio.run(play())


def test_a_gpu_with_no_users_is_kept_full(monkeypatch):
    assert min(in_flight(monkeypatch, lambda ours, _: 1 + ours / 150)[300:]) == 256


def test_a_server_of_four_slots_gets_a_short_queue_and_never_idles(monkeypatch):
    counts = in_flight(monkeypatch, lambda ours, _: max(ours / 4, 1))[300:]
    assert min(counts) >= 4 and max(counts) <= 16


def test_we_give_way_while_its_users_slow_it_and_come_back_after(monkeypatch):
    counts = in_flight(monkeypatch, lambda ours, number: 1 + ours / 150 + 2.5 * (1000 < number < 1900), 6000)
    assert counts[900] == 256 and min(counts[1000:2000]) <= 4 and counts[-1] == 256


@pytest.mark.parametrize(
    "line",
    ['vllm:num_requests_waiting{engine="0"} 7.0', 'sglang:num_queue_reqs{a="b c"} 7', "llamacpp:requests_deferred 7"],
)
def test_a_queue_in_the_servers_metrics_brings_us_down_to_one_request(tiny_folder, monkeypatch, line):
    monkeypatch.setattr(throttle, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(throttle, "SLOWER", float("inf"))
    requests = [Request([Turn([1, 40 + number], 4)], [number]) for number in range(40)]
    with StandIn("serve", tiny_folder) as server, runner_of(tiny_folder, server.url) as runner:
        server.metrics = f"# HELP {line}\n{line.replace('7', '0')}\n"
        calm = runner.generate(requests, (), 10).tokens
        assert runner.server.throttle.limit > 8
        server.metrics = f"{line}\n"
        assert runner.generate(requests * 3, (), 10).tokens[:40].equal(calm) and runner.server.throttle.limit == 1


def test_a_server_that_dies_is_given_up_sooner_than_one_that_is_slow(tiny_folder, monkeypatch):
    monkeypatch.setattr(connection, "DOWN_TIMEOUT", 0.3)
    with (server := StandIn("serve", tiny_folder)), runner_of(tiny_folder, server.url) as runner:
        server.__exit__()
        with pytest.raises(UserError, match=r"has failed for 0\.3 s"):
            runner.generate([Request([Turn([1, 40], 4)], [0])], (), 10)
        assert runner.server.connection.timeout == 600
