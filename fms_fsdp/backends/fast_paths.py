"""A fast path must first give the eager path's numbers on a small input."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

log = logging.getLogger(__name__)
# Of the result's norm. Rounding to 16 bits stays well below, and a wrong mask or scale lands well above.
TOLERANCE = 0.05


def agrees(
    name: str, fast: Callable[[], Sequence[Tensor]], plain: Callable[[], Sequence[Tensor]], tolerance: float = TOLERANCE
) -> bool:
    """Whether to take the fast path. If not, one line says why."""
    expected = plain()
    try:
        pairs = zip(fast(), expected, strict=True)
        error = float(torch.stack([_error(found.float(), right.float()) for found, right in pairs]).max())
    except Exception as failure:  # kernels and drivers can fail in any way
        report_failure(name, failure)
        return False
    if not error <= tolerance:
        _report(name, f"is {error:.0%} off the eager path")
    return error <= tolerance


def report_failure(name: str, failure: Exception) -> None:
    _report(name, f"failed ({type(failure).__name__}: {first_line(failure)})")


def first_line(failure: Exception) -> str:
    return str(failure).partition("\n")[0]


def _report(name: str, problem: str) -> None:
    log.warning("%s %s, so the slower eager path is used.", name, problem)


def _error(found: Tensor, right: Tensor) -> Tensor:
    """The mean over vectors, since rounding can send one token to another expert."""
    return ((found - right).norm(dim=-1) / (right.norm(dim=-1) + 1e-3 * right.norm(dim=-1).mean())).mean()
