"""The layout of the `speculators` package, for vLLM. Layer `k` is the input of block `k`, as it is for us."""

from typing import Any

from speculator.drafters.interface import Drafter
from speculator.drafters.stored import Speculator
from speculator.export.converter import Contents, Converter
from speculator.export.formats.dflash_config import dspark_config, read_dflash
from speculator.export.formats.eagle3_config import eagle3_config, read_eagle3
from speculator.export.formats.layers import layer_config
from speculator.export.formats.vllm_options import base_architectures, vllm_command
from speculator.export.formats.vocabulary import vocabulary_maps
from speculator.export.source import MOST_STEPS, Fields, Source

ARCHITECTURES = {"eagle3": "Eagle3DraftModel", "dflash": "DFlashDraftModel", "dspark": "DSparkDraftModel"}


def base_name(config: Fields) -> Any:
    return config.section("speculators_config").section("verifier").get("name_or_path")


def _contents(speculator: Speculator, method: str, layers: dict[str, Any], settings: dict[str, Any]) -> Contents:
    drafter = speculator.drafter
    config = {
        "architectures": [ARCHITECTURES[method]],
        "speculators_model_type": method,
        "speculators_config": {
            "algorithm": method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafter.shape.depth}],
            "verifier": {"name_or_path": speculator.base_model, "architectures": base_architectures(speculator)},
        },
        "transformer_layer_config": layers,
        "dtype": "float32",
        **settings,
    }
    return config, drafter.exported_weights() | vocabulary_maps(drafter)


def _method_in(config: Fields) -> str | None:
    config.expect("speculators_model_type", *ARCHITECTURES)
    return config.get("speculators_model_type")


def _eagle3(speculator: Speculator) -> Contents:
    shape = speculator.drafter.shape
    # vLLM sizes `fc` by this, not by the list of layers.
    layers = layer_config(speculator) | {"num_aux_hidden_states": len(shape.taps)}
    return _contents(speculator, "eagle3", layers, eagle3_config(shape))


def _load_eagle3(source: Source) -> Drafter:
    config, layers = source.config, source.config.section("transformer_layer_config")
    # Required, since vLLM and the package take its absence in opposite ways.
    config.flag("norm_before_residual")
    proposals = config.section("speculators_config").items("proposal_methods", dict) or [{}]
    depth = Fields(proposals[0], config.file).count("speculative_tokens", most=MOST_STEPS)
    return read_eagle3(source, layers, config, config.items("eagle_aux_hidden_state_layer_ids", int), depth)


def _dflash_method(speculator: Speculator) -> str:
    return "dspark" if speculator.drafter.shape.previous_token_rank else "dflash"


def _dflash(speculator: Speculator) -> Contents:
    shape = speculator.drafter.shape
    settings = {
        "draft_vocab_size": shape.draft_vocab_size,
        "aux_hidden_state_layer_ids": list(shape.taps),
        "block_size": shape.block,
        "mask_token_id": shape.mask_token,
        "sample_from_anchor": shape.sample_from_anchor,
        # Where it is false, vLLM makes the block causal in every layer, sliding or not.
        "sliding_window_non_causal": not shape.causal_layers,
        **dspark_config(shape),
    }
    # vLLM reads the type here alone. Only bfloat16 keeps it out of a base model's float16, where it may overflow.
    layers = layer_config(speculator) | {"dtype": "bfloat16"}
    return _contents(speculator, _dflash_method(speculator), layers, settings)


def _load_dflash(source: Source) -> Drafter:
    config, layers = source.config, source.config.section("transformer_layer_config")
    taps = config.items("aux_hidden_state_layer_ids", int)
    causal = False if config.flag("sliding_window_non_causal", False) else None
    return read_dflash(source, layers, config, taps, _method_in(config) == "dspark", causal)


def _dflash_faults(shape: Any, base_config: Any) -> dict[str, bool]:
    return {"has a causal block in a layer that does not slide": shape.causal_layers not in ((), shape.sliding_layers)}


CONVERTERS = {
    "eagle3": Converter(
        _eagle3,
        command=lambda speculator, path: vllm_command(speculator, "eagle3", path),
        recognises=lambda config: _method_in(config) == "eagle3",
        load=_load_eagle3,
    ),
    "dflash": Converter(
        _dflash,
        command=lambda speculator, path: vllm_command(speculator, _dflash_method(speculator), path),
        recognises=lambda config: _method_in(config) in ("dflash", "dspark"),
        load=_load_dflash,
        faults=_dflash_faults,
    ),
}
