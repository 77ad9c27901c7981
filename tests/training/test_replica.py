import pytest
import torch
from torch import nn

from fms_fsdp.mesh import World
from fms_fsdp.optim.options import ReplicaOptions
from fms_fsdp.optim.replica import WEIGHT_DECAY, Replica

RATE = 0.01
FACTORS = {"bias": 10, "0.": 0.5}


def replica_of(optimizer, factors):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    return Replica(module, ReplicaOptions(optimizer, mixed_precision=False), World(), rate_factors=factors)


def stepped(replica, seed=0):
    """What each weight moved by, its decay aside."""
    before = replica.own_part()
    replica.backward(replica(torch.randn(16, 8, generator=torch.Generator().manual_seed(seed))).square().mean())
    replica.step(RATE)
    return {name: x - (1 - RATE * WEIGHT_DECAY) * before[name] for name, x in replica.own_part().items()}


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_weight_moves_by_its_first_factor_and_decays_as_the_others(optimizer):
    plain, scaled = stepped(replica_of(optimizer, {})), stepped(replica_of(optimizer, FACTORS))
    for name, factor in {"0.weight": 0.5, "0.bias": 10, "1.weight": 1, "1.bias": 10}.items():
        torch.testing.assert_close(scaled[name], factor * plain[name], atol=2e-6, rtol=0)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_each_weight_gets_its_own_moments_back_whatever_the_factors_were(optimizer):
    first, second = replica_of(optimizer, {}), replica_of(optimizer, {"1.": 2})
    stepped(first)
    second.load({name: x.clone() for name, x in first.state().items()})
    plain, scaled = stepped(first, seed=1), stepped(second, seed=1)
    for name in plain:
        torch.testing.assert_close(scaled[name], (2 if name.startswith("1.") else 1) * plain[name], atol=2e-6, rtol=0)
