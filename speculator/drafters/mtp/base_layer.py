"""One decoder layer of the base model's own architecture, from transformers, made fit to draft with.

transformers computes the projections, norms, rotations and routing. Its attention and its experts call back here.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModel
from transformers.integrations.moe import ExpertsInterface

from fms_fsdp.base.taps import Tap, tapping
from speculator.drafters.interface import Anchors
from speculator.drafters.layers.attention import Visibility, attend

IMPLEMENTATION = "speculator_drafts"
# What a layer may ask of its attention, and ours does not do.
ATTENTION_VARIANTS = "sliding_window", "softcap", "s_aux"


@dataclass
class DraftAttention:
    """The attention of one call of the layer, which keeps the keys and values that the call made.

    Without `own`, the inputs are text, and become `shared`. With it, each input is the next token of a path.
    """

    shared: Any
    own: Any
    visible: Visibility | Tensor
    store: Callable[[Tensor], Tensor] | None = None  # adds the inputs to an earlier text, and gives it all
    anchors: Anchors | None = None  # if given, only these attend

    def attend(self, query: Tensor, keys_values: Tensor) -> Tensor:
        if self.own is not None:
            self.own = torch.cat([self.own, keys_values[:, :, None]], dim=2)
        else:
            self.shared = self.store(keys_values) if self.store else keys_values
        asking = self.anchors.pick(query) if self.anchors else query
        attended = attend(asking[:, :, None], self.shared, self.own, self.visible).squeeze(2)
        return self.anchors.put_back(attended, query.shape[1]) if self.anchors else attended


def run_layer(layer: nn.Module, rotary: nn.Module, hidden: Tensor, positions: Tensor, attention: Any) -> Tensor:
    if hasattr(rotary, "mrope_section"):  # made for images too, it takes a position along each of three axes
        positions = positions.expand(3, -1, -1)

    def anchors_only(side: str, values: Tensor) -> Tensor:
        return attention.anchors.pick(values) if side == "in" else attention.anchors.put_back(values, hidden.shape[1])

    feed_forward = layer.get_submodule("mlp")
    taps = {"in": Tap(feed_forward, input=True), "out": Tap(feed_forward)} if attention.anchors else {}
    with tapping(taps, anchors_only):
        output = layer(
            hidden,
            attention_mask=hidden.new_empty(0, 1, 0, 0),  # `attention` knows what is visible
            position_embeddings=rotary(hidden, positions),
            draft_attention=attention.attend,  # not the dataclass, of which FSDP would hand on a copy
        )
    return output[0] if isinstance(output, tuple) else output


def config_values(config: Any) -> dict[str, Any]:
    """As JSON values, and without what tells only how the model was stored or loaded."""
    left_out = "_name_or_path", "architectures", "dtype", "quantization_config", "transformers_version"
    return json.loads(json.dumps({key: value for key, value in config.to_dict().items() if key not in left_out}))


def new_layer(values: dict[str, Any]) -> nn.Module:
    """A layer like the model's last one of full attention."""
    model = _skeleton(json.dumps(values))
    index = max(number for number, layer in enumerate(model.layers) if hasattr(layer, "self_attn"))
    layer = type(model.layers[index])(model.config, index)
    if hasattr(layer.self_attn, "indexer"):
        layer.self_attn.indexer = _NoIndexer()
    return layer


def new_norm(values: dict[str, Any]) -> nn.Module:
    model = _skeleton(json.dumps(values))
    return type(model.norm)(model.config.hidden_size, eps=model.config.rms_norm_eps)


def new_rotary(values: dict[str, Any]) -> nn.Module:
    model = _skeleton(json.dumps(values))
    with torch.device("cpu"):  # its frequencies are never stored, so a drafter on the meta device needs them too
        return type(model.rotary_emb)(config=model.config)


@cache
def _skeleton(values: str) -> Any:
    """The model without weights, which knows the classes of its parts."""
    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.for_model(**json.loads(values)))
    model.config._attn_implementation = model.config._experts_implementation = IMPLEMENTATION
    return model


class _NoIndexer(nn.Module):
    """Sparse attention picks its keys with an indexer, which has no gradient. We attend to all keys, which is the same
    for as long as the text has no more than the indexer would pick."""

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden_states.new_zeros(*hidden_states.shape[:2], 1, dtype=torch.long)


def _attention(
    _module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: Any, *, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    if asked := [name for name in ATTENTION_VARIANTS if options.get(name) is not None]:
        raise NotImplementedError(f"attention with {asked[0]}")
    # Latent attention has keys and values of different widths, and a scale of its own.
    value_width, width = value.shape[-1], max(key.shape[-1], value.shape[-1])
    query, key, value = (
        F.pad(heads.to(value.dtype), (0, width - heads.shape[-1])).transpose(1, 2)
        for heads in (query * (scaling * width**0.5), key, value)
    )
    mixed = options["draft_attention"](query, torch.cat([key, value], dim=-1))
    return mixed.unflatten(-1, (-1, width))[..., :value_width], None


@torch.compiler.disable
def _experts(module: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Two grouped matmuls over the tokens sorted by expert. transformers' own version ignores autocast, and its
    gradients add up in no fixed order."""
    if module.has_bias or module.is_transposed:
        raise NotImplementedError("experts with biases or transposed weights")
    if hidden.is_meta:  # where the operator takes no other type
        dtype = torch.bfloat16
    else:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    experts, order = chosen.flatten().sort(stable=True)
    every = torch.arange(len(module.down_proj), device=hidden.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    inputs = hidden.to(dtype).repeat_interleave(chosen.shape[1], dim=0)[order]
    inner = module._apply_gate(F.grouped_mm(inputs, module.gate_up_proj.to(dtype).mT, offs=ends))
    outputs = F.grouped_mm(inner, module.down_proj.to(dtype).mT, offs=ends)[order.argsort()]
    return (outputs.unflatten(0, chosen.shape) * weights[..., None]).sum(dim=1).to(hidden.dtype)


AttentionInterface.register(IMPLEMENTATION, _attention)
ExpertsInterface.register(IMPLEMENTATION, _experts)
