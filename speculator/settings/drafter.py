"""Which drafter to train, and its shape."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from fms_fsdp.options import changeable, option
from speculator.drafters import REGISTRY

SPECULATOR_PATH = "A run folder, a checkpoint, a speculator folder, or a speculator in a format that we export."
# Tokens drafted ahead: as in fms-fsdp, and by the families that are trained for long drafts.
DEPTH, LONG_DEPTH = 3, 7
shaping = partial(option, resume="shape")


@dataclass(frozen=True, kw_only=True)
class DrafterSettings:
    """A family obeys those that its shape's `settings` lists."""

    engine: str | None = changeable(
        None,
        "The engine that will serve it. This chooses the family and its settings, and the run ends with the export.",
        choices=("vllm", "sglang", "llama.cpp", "transformers"),
        section="Drafter",
    )
    drafter: str | None = shaping(None, "The family. Unset: the best that --engine serves, or mlp.", choices=REGISTRY)
    init_from: str | None = option(
        None, f"Fine-tune this one, with its family and shape, and a draft vocabulary for this data. {SPECULATOR_PATH}"
    )
    n_speculator_heads: int | None = shaping(
        None,
        f"Tokens drafted ahead. Unset: what suits --engine, or {LONG_DEPTH}; {DEPTH} for mlp, llama and mtp.",
        low=1,
        high=64,
        fms_fsdp=3,
    )
    speculator_width: int | None = shaping(None, "Hidden size.", low=1, high=65536, fms_fsdp=4096)
    speculator_layers: int | None = shaping(
        None, "Transformer layers. Unset: 1 for eagle3, or else 2. A llama in --init_from is cut to so many.", low=1
    )
    speculator_attention_heads: int | None = shaping(None, "Attention heads of a transformer drafter.", low=1)
    speculator_units: int | None = shaping(
        None, "Most feed-forward units of a transformer drafter. Unset: on a CPU 1,024, but not for llama.", low=1
    )
    speculator_tie_weights: bool = shaping(True, "Share an MLP's weights among its heads.")
    speculator_scale_input: bool = shaping(True, "Normalise an MLP's input.")
    speculator_tables: str = shaping(
        "base", "Derive the embedding and LM head from the base model's, or learn them.", choices=("base", "random")
    )
    draft_vocab_size: int = option(None, "Draft only this many commonest tokens; 0 is all.", low=0, fms_fsdp=0)
    previous_token_rank: int = shaping(
        0, "Rank of a block drafter's Markov head or selector. 0: none for dflash, or else up to 256.", low=0
    )
    confidence_head: bool = shaping(False, "Give DSpark its confidence head.")
    sliding_window: int | None = shaping(
        None,
        "An eagle3 or a block drafter attends to only this many of the text's last tokens; 0 is all. Unset: 4,096 for "
        "a block drafter.",
        low=0,
        high=2**24,
    )
    fc_norm: bool | None = shaping(
        None, "Norm an eagle3 drafter's output, and each auxiliary layer apart. Unset: yes, but not for llama.cpp."
    )
    freeze_experts: bool = shaping(False, "Train all of an MTP head but its routed experts, in far less memory.")

    @property
    def family(self) -> str:
        return self.drafter or "mlp"

    @property
    def layers(self) -> int:
        return self.speculator_layers or 2

    def common(self, config: Any) -> dict[str, Any]:
        """The fields of a FamilyShape, but for its width."""
        return {
            "depth": self.n_speculator_heads or DEPTH,
            "vocab_size": config.vocab_size,
            "draft_vocab_size": min(self.draft_vocab_size or config.vocab_size, config.vocab_size),
        }
