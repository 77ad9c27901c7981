"""x86-64 processors, on our C kernels."""

from torch import Tensor

from fms_fsdp.backends.graphs import CpuGraphs, Graphs
from fms_fsdp.backends.plain import Linear, Plain
from fms_fsdp.backends.x86.linear import Int8Linear, panel_linear, suits_int8


class X86(Plain):
    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return panel_linear(weight.detach().contiguous(), bias) or super().linear(weight, bias)

    def has_int8(self, weight: Tensor) -> bool:
        return suits_int8(weight)

    def rounded_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return Int8Linear(weight.detach(), bias) if self.has_int8(weight) else self.linear(weight, bias)

    def capture(self, name: str) -> Graphs:
        return CpuGraphs(name)
