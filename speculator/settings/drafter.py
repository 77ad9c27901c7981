"""Which drafter to train, and its shape."""

from dataclasses import dataclass

from fms_fsdp.options import option
from speculator.drafters import REGISTRY

SPECULATOR_PATH = "A run folder, a checkpoint, a speculator folder, or a speculator in a format that we export."


@dataclass(frozen=True, kw_only=True)
class DrafterSettings:
    """A family's own `Settings` say which of these it obeys, and its defaults. Here they need no torch to be listed."""

    engine: str | None = option(
        None,
        "The engine that will serve it. This chooses the family and its settings, and the run ends with the export.",
        choices=("vllm", "sglang", "llama.cpp", "transformers"),
        section="Drafter",
    )
    drafter: str | None = option(None, "The family. Unset: the best that --engine serves, or mlp.", choices=REGISTRY)
    init_from: str | None = option(
        None, f"Fine-tune this one, with its family and shape, and a draft vocabulary for this data. {SPECULATOR_PATH}"
    )
    n_speculator_heads: int | None = option(None, "Tokens drafted ahead.", low=1, high=64, recipe=3)
    speculator_width: int | None = option(
        None, "Hidden size. An MLP's is 4096 in the fms_fsdp recipe.", low=1, high=65536
    )
    speculator_layers: int | None = option(None, "Transformer layers of a dflash or llama drafter.", low=1)
    speculator_attention_heads: int | None = option(None, "Attention heads of a transformer drafter.", low=1)
    speculator_tie_weights: bool = option(True, "Share an MLP's weights among its heads.")
    speculator_scale_input: bool = option(True, "Normalise an MLP's input.")
    speculator_tables: str = option(
        "base", "Derive the embedding and LM head from the base model's, or learn them.", choices=("base", "random")
    )
    draft_vocab_size: int | None = option(None, "Draft only this many commonest tokens; 0 is all.", low=0, recipe=0)
    previous_token_rank: int = option(0, "Rank of a dflash drafter's Markov head, which makes it DSpark.", low=0)
    confidence_head: bool = option(False, "Give a dflash drafter DSpark's confidence head.")
    sliding_window: int | None = option(
        None, "An eagle3 or dflash drafter attends to only this many of the text's last tokens.", low=1, high=2**24
    )
    fc_norm: bool | None = option(
        None, "Norm an eagle3 drafter's output, and each layer that it reads apart. Unset: yes, but not for llama.cpp."
    )
    freeze_experts: bool = option(False, "Train all of an MTP head but its routed experts, in far less memory.")

    @property
    def family(self) -> str:
        return self.drafter or "mlp"
