"""What families write and read alike: the base model's name, the draft vocabulary, and what is borrowed."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from speculator.drafters.interface import Drafter
from speculator.drafters.stored import Speculator
from speculator.export.formats.layers import layer_config
from speculator.export.serving import method_of
from speculator.export.source import Count, Source

Contents = tuple[dict[str, Any], dict[str, Tensor]]  # config.json, and the tensors
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
SPECULATORS_CLASSES = {
    "eagle3": "Eagle3DraftModel",
    "dflash": "DFlashDraftModel",
    "dspark": "DSparkDraftModel",
    "dflash2": "DFlash2DraftModel",
}


def plain_config(speculator: Speculator, architecture: str) -> dict[str, Any]:
    """What a config starts with in every format but `speculators`."""
    return {"architectures": [architecture], "base_model_name_or_path": speculator.base_model, **_revision(speculator)}


def speculators_contents(speculator: Speculator, settings: dict[str, Any], layers: dict[str, Any]) -> Contents:
    """The layout of the `speculators` package, for vLLM. Layer `k` is the input of block `k`, as it is for us."""
    drafter, method = speculator.drafter, method_of(speculator)
    config: dict[str, Any] = {
        "architectures": [SPECULATORS_CLASSES[method]],
        "speculators_model_type": method,
        "speculators_config": {
            "algorithm": method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafter.shape.depth}],
            "verifier": {"name_or_path": speculator.base_model, "architectures": base_architectures(speculator)},
        },
        "transformer_layer_config": layer_config(speculator) | layers,
        "dtype": "float32",
    }
    config |= settings | base_width(drafter.shape) | _revision(speculator)
    return config, drafter.exported_weights() | vocabulary_maps(drafter)


def base_width(shape: Any) -> dict[str, int]:
    return {"target_hidden_size": shape.base_width} if shape.base_width else {}


def base_architectures(speculator: Speculator) -> list[str]:
    config = speculator.base_config
    usual = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    return list(config.architectures or ([usual] if usual else []))


def _revision(speculator: Speculator) -> dict[str, str]:
    return {"base_model_revision": speculator.base_revision} if speculator.base_revision else {}


def vocabulary_maps(drafter: Drafter) -> dict[str, Tensor]:
    """`d2t` holds offsets from draft ids to base ids, and `t2d` marks the base ids that are kept."""
    vocabulary, whole = drafter.vocabulary.cpu(), torch.arange(drafter.shape.vocab_size)
    if len(vocabulary) == len(whole):
        return {}
    return {"d2t": vocabulary - torch.arange(len(vocabulary)), "t2d": torch.isin(whole, vocabulary)}


def whole_head(drafter: Drafter, head: Tensor) -> Tensor:
    """For a format without those maps. A token that was left out gets the mean logit, which never beats the best of the
    others. A zero might."""
    whole = head.float().mean(dim=0).to(head.dtype).repeat(drafter.shape.vocab_size, 1)
    whole[drafter.vocabulary] = head
    return whole


def build_with_aux_layers(source: Source, family: type[Drafter], shape: Any, may_borrow_head: bool) -> Drafter:
    """An EAGLE-3 or a block drafter. The base model gives the embedding and LM head that the folder leaves out."""
    source.check_base(hidden_size=(width := source.config.read("target_hidden_size", Count, shape.width)))
    shape = replace(shape, base_width=None if width == shape.width else width)
    count, layers = source.base_config.num_hidden_layers, list(shape.taps)
    if not layers or layers != sorted(set(layers)) or layers[0] < 0 or layers[-1] >= count:
        raise source.damaged(f"reads the inputs of layers {layers}, which must ascend and lie among the base's {count}")
    source.rename(lambda name: family.export_name(name.removeprefix("model.")))
    # Some trainers leave in their copies of the teacher's last layers.
    for name in "verifier_lm_head.weight", "verifier_norm.weight":
        source.tensors.pop(name, None)
    vocabulary = _take_vocabulary(source, shape.draft_vocab_size, shape.vocab_size)
    if EMBEDDING not in source.tensors:
        source.tensors[EMBEDDING] = source.base_matrices()[0]
    if HEAD not in source.tensors and may_borrow_head and not source.config.read("has_own_lm_head", bool, False):
        source.tensors[HEAD] = source.base_matrices()[1][vocabulary]
    return source.build(family, shape, vocabulary)


def _take_vocabulary(source: Source, size: int, whole: int) -> Tensor:
    offsets, kept = source.tensors.pop("d2t", None), source.tensors.pop("t2d", None)
    if offsets is None and size == whole:
        return torch.arange(size)
    if offsets is None or offsets.shape != (size,) or offsets.dtype not in (torch.int32, torch.int64):
        raise source.damaged(f"lacks a d2t of {size} whole numbers, which its draft_vocab_size calls for")
    vocabulary = torch.arange(size) + offsets
    if vocabulary[0] < 0 or vocabulary[-1] >= whole or (vocabulary.diff() <= 0).any():
        raise source.damaged("has a d2t that does not give ascending tokens of the base model")
    if kept is not None and not torch.equal(kept.bool().flatten().nonzero()[:, 0], vocabulary):
        raise source.damaged("has a d2t and a t2d that keep different tokens")
    return vocabulary
