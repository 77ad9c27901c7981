"""What several formats tell vLLM alike."""

import json
import shlex

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from speculator.drafters.stored import Speculator


def base_architectures(speculator: Speculator) -> list[str]:
    config = speculator.base_config
    usual = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    return list(config.architectures or ([usual] if usual else []))


def vllm_command(speculator: Speculator, method: str, path: str) -> str:
    options = {"method": method, "model": path, "num_speculative_tokens": speculator.drafter.shape.depth}
    revision = [f"--revision={speculator.base_revision}"] if speculator.base_revision else []
    return shlex.join(["vllm", "serve", speculator.base_model, *revision, "--speculative-config", json.dumps(options)])
