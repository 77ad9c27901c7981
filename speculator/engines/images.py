"""What each engine feeds a drafter at an image's tokens, by its source.

We train on the base model's hidden states there, the embedding of the placeholder token, and positions that count
tokens. That is what vLLM's V2 runner gives, and SGLang a block drafter.
"""

import logging
from typing import Any

from speculator.drafters import BLOCK_DRAFTERS
from speculator.engines.support import ENGINES, RELEASES, families_served
from speculator.engines.vllm import V2_RUNNER

log = logging.getLogger(__name__)
UNLIKE = "It is trained on the placeholder's, so it will accept less there than is measured here."
OWN_EMBEDDINGS = f"gives it the embeddings of the image itself. {UNLIKE}"


def difference(engine: str, family: str, config: Any) -> str | None:
    """To complete a sentence about the engine. None where it drafts after an image as we do."""
    has_axes = "mrope_section" in (getattr(config, "rope_parameters", None) or {})
    if engine == "transformers":
        return "cannot draft after one with it, since it gives the image to the drafter too."
    if family not in families_served(engine, config):
        return f"cannot serve it for {config.architectures[0]}."
    if family == "mlp":  # which reads one state and one token
        return None
    if engine == "llama.cpp":
        if family == "eagle3" or (has_axes and family in BLOCK_DRAFTERS):
            return "shows it none of the image's tokens, so it drafts without the image, after a gap in its positions."
        return f"gives it zeros or the image's own embeddings. {UNLIKE}" if family == "llama" else None
    if family == "mtp" or (engine == "sglang" and family == "eagle3"):
        return f"{OWN_EMBEDDINGS}{' It feeds --drafter=dspark as we do.' * (family == 'eagle3')}"
    if engine == "vllm" and has_axes:
        return f"gives it other positions in its V1 runner: those of RoPE's first axis. Serve with {V2_RUNNER}."
    return None


def warn_of_images(engine: str | None, family: str, config: Any) -> None:
    """Of the run's engine, or of each that has this family."""
    for name in [engine] if engine else [name for name in RELEASES if family in ENGINES[name]]:
        if found := difference(name, family, config):
            log.warning("The data has images, and the drafter is %s. %s %s", family, RELEASES.get(name, name), found)
