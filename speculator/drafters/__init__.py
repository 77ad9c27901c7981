"""The families of drafters. A new one is a file here and a line below."""

from speculator.drafters.dflash import DFlash
from speculator.drafters.eagle3 import Eagle3
from speculator.drafters.interface import Drafter
from speculator.drafters.llama import Llama
from speculator.drafters.mlp import MLP

FAMILIES: dict[str, type[Drafter]] = {
    "mlp": MLP,
    "eagle3": Eagle3,
    "dflash": DFlash,
    "llama": Llama,
}


def family_of(drafter: Drafter) -> str:
    return next(name for name, family in FAMILIES.items() if isinstance(drafter, family))
