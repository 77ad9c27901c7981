"""The layout of the `speculators` package, for vLLM. Layer `k` is the input of block `k`, as it is for us."""

from typing import Any

from torch import Tensor

from speculator.drafters import family_of
from speculator.drafters.interface import Drafter
from speculator.drafters.stored import Speculator
from speculator.export.engines import base_architectures, vllm_command
from speculator.export.layers import layer_config
from speculator.export.source import MOST_STEPS, Fields, Source
from speculator.export.tapping import dspark_config, eagle3_config, engine_tensors, read_dflash, read_eagle3
from speculator.export.vocabulary import vocabulary_maps

FAMILIES = ("eagle3", "dflash")
ARCHITECTURES = {"eagle3": "Eagle3DraftModel", "dflash": "DFlashDraftModel", "dspark": "DSparkDraftModel"}


def contents(speculator: Speculator) -> tuple[dict[str, Any], dict[str, Tensor]]:
    drafter, shape, method = speculator.drafter, speculator.drafter.shape, _method(speculator.drafter)
    layers = layer_config(speculator)
    if method == "eagle3":
        settings = eagle3_config(shape)
        # vLLM sizes `fc` by this, not by the list of layers.
        layers["num_aux_hidden_states"] = len(shape.taps)
    else:
        settings = {
            "draft_vocab_size": shape.draft_vocab_size,
            "aux_hidden_state_layer_ids": list(shape.taps),
            "block_size": shape.block,
            "mask_token_id": shape.mask_token,
            "sample_from_anchor": shape.sample_from_anchor,
            # Were it false, vLLM would make the block causal in every layer, sliding or not.
            "sliding_window_non_causal": True,
            **dspark_config(shape),
        }
    config = {
        "architectures": [ARCHITECTURES[method]],
        "speculators_model_type": method,
        "speculators_config": {
            "algorithm": method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": shape.depth}],
            "verifier": {"name_or_path": speculator.base_name, "architectures": base_architectures(speculator)},
        },
        "transformer_layer_config": layers,
        "dtype": "float32",
        **settings,
    }
    return config, engine_tensors(drafter) | vocabulary_maps(drafter)


def command(speculator: Speculator, path: str) -> str:
    return vllm_command(speculator, _method(speculator.drafter), path)


def recognises(config: Fields) -> bool:
    return config.get("speculators_model_type") is not None


def base_name(config: Fields) -> Any:
    return config.section("speculators_config").section("verifier").get("name_or_path")


def load(source: Source) -> Drafter:
    config = source.config
    config.expect("speculators_model_type", *ARCHITECTURES)
    method, layers = config.get("speculators_model_type"), config.section("transformer_layer_config")
    if method != "eagle3":
        return read_dflash(source, layers, config, config.items("aux_hidden_state_layer_ids", int), method == "dspark")
    # Required, since vLLM and the package take its absence in opposite ways.
    config.flag("norm_before_residual")
    proposals = config.section("speculators_config").items("proposal_methods", dict) or [{}]
    depth = Fields(proposals[0], config.file).count("speculative_tokens", most=MOST_STEPS)
    return read_eagle3(source, layers, config, config.items("eagle_aux_hidden_state_layer_ids", int), depth)


def _method(drafter: Drafter) -> str:
    return "dspark" if getattr(drafter.shape, "previous_token_rank", 0) else family_of(drafter)
