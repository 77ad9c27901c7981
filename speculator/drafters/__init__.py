"""The families of drafters. A new one is a file here and a line below."""

from collections import UserDict
from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from speculator.drafters.interface import Drafter

# Imported on first use, so that the command line can offer the names without waiting for torch.
REGISTRY = {
    "mlp": "speculator.drafters.mlp:MLP",
    "eagle3": "speculator.drafters.eagle3:Eagle3",
    "dflash": "speculator.drafters.dflash:DFlash",
    "dspark": "speculator.drafters.dflash:DSpark",
    "dflash2": "speculator.drafters.dflash2:DFlash2",
    "llama": "speculator.drafters.llama:Llama",
    "mtp": "speculator.drafters.mtp.head:MTP",
}
# Those that suit any model. An MTP head must come with the model.
FROM_SCRATCH = [name for name in REGISTRY if name != "mtp"]
# Those that draft a whole block in one forward pass.
BLOCK_DRAFTERS = "dflash", "dspark", "dflash2"


class _Families(UserDict):
    def __getitem__(self, name: str) -> "type[Drafter]":
        return resolve_name(self.data[name])


FAMILIES = _Families()
FAMILIES.data = REGISTRY


def family_of(drafter: "Drafter") -> str:
    """The name of its own class. A subclass has other weights or other arithmetic, so it needs its own line."""
    for name, family in FAMILIES.items():
        if type(drafter) is family:
            return name
    raise LookupError(f"{type(drafter).__name__} is not in speculator.drafters.REGISTRY.")
