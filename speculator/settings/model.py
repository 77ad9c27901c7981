"""Which base model to load, and how to lay it over the ranks."""

from dataclasses import dataclass

from fms_fsdp.base.loading.names import canonical_name
from fms_fsdp.errors import UserError
from fms_fsdp.options import option
from speculator.settings.chat import ChatSettings


@dataclass(frozen=True, kw_only=True)
class ModelSettings(ChatSettings):
    model_path: str | None = option(
        None, "The base model: a hub name, a folder, a LoRA adapter or a GGUF file.", section="Base model"
    )
    revision: str | None = option(None, "A branch, tag or commit of the hub model. The speculator remembers it.")
    tokenizer_path: str | None = option(
        None, "The tokenizer, if not the model's own; may be a tokenizer.model file. The speculator remembers it."
    )
    model_arch: str | None = option(
        None, "Load the model through ibm-fms.", choices=("embedllama", "embedmixtral", "embedgpt_bigcode")
    )
    model_variant: str | None = option(None, "ibm-fms's name for the size, such as 7b. The config gives the shape.")
    base_dtype: str | None = option(
        None,
        "Precision of the base model. Unset: what the device is fast at, and fp32 for decoding on a CPU.",
        choices=("fp32", "bf16", "fp16"),
    )
    device: str = option("auto", "Where to run; auto takes CUDA if there is one.", choices=("auto", "cpu", "cuda"))
    trust_remote_code: bool = option(False, "Run Python code that comes with the model.")
    general_path: bool = option(False, "Use transformers' own cache and masks, even where the fast path is right.")
    sharding_strategy: str | None = option(
        None,
        "How the base model lies over the ranks. Unset: ddp.",
        choices=("ddp", "fsdp", "hsdp", "tp"),
        recipe="hsdp",
    )
    tp_size: int | None = option(None, "Ranks in a tensor-parallel group. Unset: a node's ranks.", low=1, recipe=8)
    low_cpu_fsdp: bool = option(False, "Build the model on the meta device, so that no node holds a copy per rank.")
    cpu_offload: bool = option(False, "Keep the sharded base model in host memory between uses.")
    forward_prefetch: bool = option(False, "Gather the base model's next block while this one runs.")
    nproc: int = option(1, "Start this many ranks on this machine.", low=1, high=1024)

    def required_model_path(self) -> str:
        if not self.model_path:
            raise UserError(
                "--model_path is needed: a hub name such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder."
            )
        return self.model_path

    def base_name(self) -> str:
        """The name that loads the model at its revision, from any working directory."""
        return canonical_name(self.required_model_path(), self.revision)
