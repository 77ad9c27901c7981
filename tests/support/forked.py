"""Ranks forked from a server that has imported everything, so that a launch takes no time."""

import multiprocessing
import os
import socket
import sys
import time
from multiprocessing import forkserver
from unittest.mock import patch

import torch

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["warm"])


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _rank(environment, log, function, arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    if log:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
    function(*arguments)


def start(size, function, *arguments, per_node=None, log=None):
    """Start `function` on each rank, with the environment that torchrun would give it."""
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # the server does not inherit sys.path
        forkserver.ensure_running()
    per_node = per_node or size
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    common |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": per_node}
    ranks = []
    for rank in range(size):
        environment = {
            key: str(value) for key, value in {**common, "RANK": rank, "LOCAL_RANK": rank % per_node}.items()
        }
        ranks.append(_CONTEXT.Process(target=_rank, args=(environment, log, function, arguments)))
        ranks[-1].start()
    return ranks


def finish(ranks, patience=600):
    """The exit codes. None stands for a rank that hung, and was killed."""
    deadline = time.monotonic() + patience
    for rank in ranks:
        rank.join(max(0, deadline - time.monotonic()))
    codes = [rank.exitcode for rank in ranks]
    for rank in ranks:
        rank.kill()
    return codes
