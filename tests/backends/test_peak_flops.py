"""A GPU gets its own rated speed, or a measured one."""

from unittest.mock import Mock

import pytest
import torch

from fms_fsdp.backends import timing

MEASURED = 2 * 8192**3


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("L4", 121e12),
        ("L40S", 362e12),
        ("H100 80GB HBM3", 989e12),
        ("A100-SXM4-80GB", 312e12),
        ("A100 80GB PCIe", 312e12),
        *((name, MEASURED) for name in ("L40", "RTX A1000", "GB200", "H100 PCIe", "H200 NVL", "H200 MIG 1g.18gb")),
    ],
)
def test_only_the_whole_name_matches(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: f"NVIDIA {name}")
    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.eye(1))
    monkeypatch.setattr(timing, "now", Mock(side_effect=range(6)))
    assert timing.peak_flops(torch.device("cuda"), torch.bfloat16) == peak
