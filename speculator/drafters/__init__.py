"""The families of drafters. A new one is a file here and a line below."""

from speculator.drafters.interface import Drafter
from speculator.drafters.mlp import MLP

FAMILIES: dict[str, type[Drafter]] = {
    "mlp": MLP,
}


def family_of(drafter: Drafter) -> str:
    return next(name for name, family in FAMILIES.items() if isinstance(drafter, family))
