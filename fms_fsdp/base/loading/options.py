"""Which frozen model to load, and how to lay it over the ranks."""

from dataclasses import dataclass

from fms_fsdp.options import changeable, needless, per_launch


@dataclass(frozen=True)
class BaseOptions:
    # Files may move, so a resume compares what they hold.
    model_path: str = changeable(None, "A hub name, a folder, a LoRA adapter or a GGUF file.", section="Base model")
    revision: str | None = changeable(None, "A branch, tag or commit of the hub model. The speculator remembers it.")
    tokenizer_path: str | None = changeable(
        None, "The tokenizer, if not the model's own; may be a tokenizer.model file. The speculator remembers it."
    )
    model_arch: str | None = changeable(
        None, "Load the model through ibm-fms.", choices=("embedllama", "embedmixtral", "embedgpt_bigcode")
    )
    model_variant: str | None = needless("the model's config gives its shape")
    base_dtype: str | None = changeable(
        None,
        "Precision of the base model. Unset: what the device is fast at, and fp32 for decoding on a CPU.",
        choices=("fp32", "bf16", "fp16"),
    )
    trust_remote_code: bool = per_launch(False, "Run Python code that comes with the model.")
    general_path: bool = per_launch(False, "Use transformers' own KV cache and masks, even where ours would serve.")
    sharding_strategy: str | None = per_launch(
        None,
        "How the base model is sharded. Unset: ddp, a copy on each rank.",
        choices=("ddp", "fsdp", "hsdp", "tp"),
        fms_fsdp="hsdp",
    )
    tp_size: int = per_launch(None, "Ranks in a tensor-parallel group. Unset: a node's ranks.", low=1, fms_fsdp=8)
    low_cpu_fsdp: bool = per_launch(False, "Build the model on the meta device, so that no node holds a copy per rank.")
    cpu_offload: bool = per_launch(False, "Keep the sharded base model in host memory between uses.")
    forward_prefetch: bool = per_launch(False, "Gather the base model's next block while this one runs.")

    @property
    def compile_blocks(self) -> bool:
        """Only a training run can be long enough for that to pay."""
        return False
