"""How a model is trained: its optimizer, its precision and its sharding."""

from dataclasses import dataclass

from fms_fsdp.options import curing, option, per_launch

PRECISIONS = ("fp32", "tf32", "bf16", "fp16")


@dataclass(frozen=True)
class ReplicaOptions:
    optimizer: str = option(
        None,
        "AdamW, or Muon for the matrices with AdamW for the rest. Unset: muon.",
        choices=("adamw", "muon"),
        section="Optimizer",
        fms_fsdp="adamw",
    )
    muon_blocks: bool = option(None, "Muon orthogonalises a matrix in blocks, sized for the step. Unset: yes.")
    learning_rate: float = curing(None, "Peak learning rate. Unset: the drafter family's.", above=0, fms_fsdp=3e-4)
    grad_clip_thresh: float = option(1.0, "Largest gradient norm.", above=0)
    mixed_precision: bool = option(True, "Compute in bfloat16 where the device is fast at it. Weights stay float32.")
    param_dtype: str | None = curing(None, "Compute precision, overriding --mixed_precision.", choices=PRECISIONS)
    reduce_dtype: str = option("fp32", "Precision in which ranks sum their gradients.", choices=PRECISIONS)
    speculator_sharding: str = per_launch(
        "no_shard", "How the drafter is sharded.", choices=("no_shard", "sdp", "fsdp", "hybrid", "hybrid_zero2")
    )
    backward_prefetch: bool = per_launch(True, "Gather a sharded drafter's next block during the backward pass.")

    def shards(self, world_size: int, ranks_per_node: int) -> int:
        """How many ranks share one copy."""
        return {"no_shard": 1, "sdp": world_size, "fsdp": world_size}.get(self.speculator_sharding, ranks_per_node)
