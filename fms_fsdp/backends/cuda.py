"""NVIDIA's GPUs."""

import torch

from fms_fsdp.backends.graphs import CudaGraphs, Graphs
from fms_fsdp.backends.plain import Plain


class Cuda(Plain):
    label = "GPU"
    collectives = "cpu:gloo,cuda:nccl"
    has_own_memory = True
    is_compute_bound = False
    is_asynchronous = True

    runtime_bytes = 1.5e9  # the context, and the collectives' buffers
    held_states_bytes = 8e9

    matmul_rows = 4096
    elementwise_block = 2**31
    loss_copies = 6
    attention_queries = 4096
    drops_hidden_keys = False  # finding them would be a host sync
    few_queries = 64
    overlapped_tokens = 4096

    prefill_tokens = 4096
    prefix_cache_bytes = 4e9
    generation_bytes = 32e9  # enough for 256 rows of an 8B model
    cache_bucket = 256
    draft_cache_bucket = 512
    tree_sizes = (0, 15, 47)

    def describe(self, device: torch.device) -> str:
        return torch.cuda.get_device_name(device)

    def packs(self, dtype: torch.dtype) -> bool:
        return False

    def capture(self, name: str) -> Graphs:
        return CudaGraphs(name)
