"""The GPU tests can fail."""

import pytest
import torch
from gpus import counting_waits, on_gpu
from tiny import SMALL_RUN

from speculator.cli import main
from speculator.drafters.mlp import MLP


def train_with_a_host_tensor(model, folder):
    unroll = MLP.unroll
    MLP.unroll = lambda *arguments: unroll(*arguments) + torch.zeros(1)
    flags = {**SMALL_RUN, "model_path": model, "ckpt_save_path": folder, "device": "cuda", "use_dummy_dataset": True}
    main(["train", *(f"--{name}={value}" for name, value in flags.items())])


def test_a_planted_host_tensor_stops_a_run(tiny_folder, tmp_path):
    with pytest.raises(AssertionError, match="Expected all tensors to be on the same device"):
        on_gpu(train_with_a_host_tensor, tiny_folder, tmp_path)


def count_waits():
    values, host = torch.ones(4, device="cuda"), torch.arange(2)
    actions = {
        "arithmetic": lambda: values * 2 + values,
        "upload in the background": lambda: host.pin_memory().to("cuda", non_blocking=True),
        "upload": lambda: host.to("cuda"),
        "item": lambda: float(values.sum()),
        "tolist": lambda: values.tolist(),
        "host index": lambda: values[host],
        "boolean index": lambda: values[values > 0],
    }
    counts = {}
    for name, action in actions.items():
        with counting_waits() as waits:
            action()
        counts[name] = waits.total()
    return counts


def test_waits_for_the_device_are_counted():
    counts = on_gpu(count_waits)
    assert counts.pop("arithmetic") == counts.pop("upload in the background") == 0
    assert set(counts.values()) == {1}
