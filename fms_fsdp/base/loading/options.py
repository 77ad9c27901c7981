"""Which frozen model to load, and how to lay it over the ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BaseOptions:
    model_path: str
    revision: str | None = None
    tokenizer_path: str | None = None
    model_arch: str | None = None  # given: load through ibm-fms
    model_variant: str | None = None
    base_dtype: str | None = None  # fp32, bf16 or fp16; None: what the device is fast at
    trust_remote_code: bool = False
    general_path: bool = False
    compile_blocks: bool = False
    sharding_strategy: str = "ddp"
    tp_size: int = 1
    low_cpu_fsdp: bool = False
    cpu_offload: bool = False
    forward_prefetch: bool = False
