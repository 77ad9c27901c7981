"""A check, at load, that a cached pass over a tree gives the logits of a plain pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from fms_fsdp.base.cache import KVCache
from fms_fsdp.base.model import BaseModel
from fms_fsdp.base.trace import FINAL
from fms_fsdp.errors import UserError

# Of the logits' spread. Rounding stays well below, and a wrong mask, position or scale lands well above.
TOLERANCES = {torch.float32: 0.005, torch.float16: 0.05, torch.bfloat16: 0.2}
PREFIX, DECOY, BRANCH = 3, 6, 5


@torch.no_grad()
def probe(base: BaseModel, plain_logits: Callable[[Tensor], Tensor]) -> None:
    """Refuse a model on which a branch, verified behind a decoy, differs from the same text read plainly."""
    slots = torch.arange(PREFIX + DECOY + BRANCH)
    tokens = torch.randint(len(base.embedding), (1, len(slots)), generator=torch.Generator().manual_seed(0))
    decoy = (slots >= PREFIX) & (slots < PREFIX + DECOY)
    positions = torch.where(slots < PREFIX + DECOY, slots, slots - DECOY)[None]
    visible = (slots[:, None] >= slots) & (decoy[:, None] | ~decoy)
    cure = "Drafts cannot be verified on it: use a model of another architecture."
    try:
        expected = plain_logits(tokens[:, ~decoy].to(base.device))[0, PREFIX:].float()
        cache = KVCache(len(slots))
        base.run(tokens[:, :PREFIX], positions[:, :PREFIX], None, cache)
        hidden = base.run(tokens[:, PREFIX:], positions[:, PREFIX:], visible[None, PREFIX:], cache)[FINAL]
        found = base.logits(hidden[:, DECOY:])[0]
        # The median, since rounding can send a token to another expert.
        error = float(((found - expected).std(-1) / expected.std(-1)).median())
    except (torch.OutOfMemoryError, torch.distributed.DistError):
        raise
    except Exception as failure:  # the model's code is not ours, and can fail in any way
        reason = f"{type(failure).__name__}: {str(failure).partition(chr(10))[0]}"
        raise UserError(f"{base.name} cannot run a masked pass on a static cache ({reason}). {cure}") from None
    dtype = base.embedding.dtype
    if base.layout.world.any(not error <= TOLERANCES[dtype]):
        if dtype != torch.float32:
            cure = f"If that is {dtype}'s rounding or overflow, --base_dtype=fp32 cures it. Otherwise {cure.lower()}"
        raise UserError(
            f"{base.name}'s logits in a cached pass over a tree are {error:.1%} off those of a plain pass: it treats "
            f"positions, masks or its output layer in a way of its own. {cure}"
        )
