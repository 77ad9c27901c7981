"""Killing a run midway, and comparing what its resume gives."""

from itertools import count

import pytest
import torch

from speculator.training.trainer import Trainer


class Killed(BaseException):
    pass


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def kill_at(step, monkeypatch, train, folder, **flags):
    """Dies in the middle of this step, with no chance to save."""
    real, steps = Trainer.step, iter(range(1, 1000))

    def dying(*arguments):
        if next(steps) == step:
            raise Killed
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Trainer, "step", dying)
        train(folder, **flags)


BUDGETED = dict.fromkeys(["num_steps", "stage2_start_step", "corpus_tokens", "report_interval", "checkpoint_interval"])


def dying(function, fatal_call):
    calls = count(1)

    def call(*arguments):
        if next(calls) == fatal_call:
            raise Killed
        return function(*arguments)

    return call
