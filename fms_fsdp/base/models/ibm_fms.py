"""The frozen model through ibm-fms. Importing this needs the `fms` extra."""

from typing import Any

import torch
import torch.distributed as dist
from fms.models.gpt_bigcode import GPTBigCode, GPTBigCodeConfig
from fms.models.llama import LLaMA, LLaMAConfig
from fms.models.mixtral import Mixtral, MixtralConfig
from fms.modules.attention import register_attention_op
from fms.utils.serialization import get_adapted
from torch import Tensor

from fms_fsdp.backends.flash import PackedRows
from fms_fsdp.base.models.cache import KVCache
from fms_fsdp.base.models.description import Head
from fms_fsdp.base.models.fast_path import FastPathModel, Visible, additive, attention, pages_of
from fms_fsdp.base.models.ibm_config import translate
from fms_fsdp.base.models.interface import Layout
from fms_fsdp.base.parallel.tensor_parallel import mark_split, split_experts

ATTENTION = "static_cache"
CLASSES = {
    "llama": (LLaMA, LLaMAConfig),
    "mixtral": (Mixtral, MixtralConfig),
    "gpt_bigcode": (GPTBigCode, GPTBigCodeConfig),
}
EXPERT_NAMES = {
    "mlp.gate.weight": "ff_sub_layer.gate.weight",
    "mlp.experts.gate_up_proj": "ff_sub_layer.cond_ffn.w13",
    "mlp.experts.down_proj": "ff_sub_layer.cond_ffn.w2",
}


def _store(keys: Tensor, values: Tensor, layer: Any, _: Any, /, *, cache: KVCache | None, **__: Any) -> tuple[Any, ...]:
    """Write to our cache. Where ibm-fms would pass a layer's past keys, we pass its number."""
    keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    return *((keys, values) if cache is None else cache.write(layer, keys, values)), None, None


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, *_: Any, mask: Tensor | None, rows: PackedRows | None, **given: Any
) -> Tensor:
    """ibm-fms's own attention guesses the mask and the keys' layout from their shapes, and can guess wrong."""
    return attention(
        None, queries.transpose(1, 2), keys, values, mask, packed_rows=rows, pages=pages_of(given["cache"])
    )[0]


register_attention_op(ATTENTION, _store, _attend)


def convert(stock: Any, model_arch: str) -> Any:
    """An ibm-fms model with a transformers model's weights. Its own loader leaves missing weights as garbage."""
    kind = stock.config.model_type
    model_class, config_class = CLASSES[kind]
    config = config_class(**translate(model_arch, stock.config))
    with torch.device("meta"):
        model = model_class(config)
    if kind == "mixtral":  # its adapter reads only a pre-release layout; but for the experts, the names are Llama's
        kind, config = "llama", LLaMAConfig(emb_dim=config.dim, nheads=config.nheads)
    weights = get_adapted(kind, "hf", stock.state_dict(), {"model_config": config})
    for old, new in EXPERT_NAMES.items():
        weights = {name.replace(old, new): weight for name, weight in weights.items()}
    model.load_state_dict(weights, assign=True)
    if stock.config.tie_word_embeddings:
        model.head.weight = model.base_model.embedding.weight
    return model


def split_block(block: Any, group: dist.ProcessGroup) -> None:
    """Swap in ibm-fms's tensor-parallel layers."""
    for name in "attn", "ff_sub_layer":
        whole = getattr(block, name)
        if hasattr(whole, "cond_ffn"):  # its own tensor-parallel experts cannot be called
            split_experts(whole.cond_ffn, group, "w13", "w2")
            continue
        like = next(whole.parameters())
        with torch.device("meta"):
            part = whole.to_tp(group).to(like.dtype).eval().requires_grad_(False)
        part.to_empty(device=like.device).load_weights(whole.state_dict())
        for inner in list(part.modules())[1:]:
            mark_split(inner, None)
        setattr(block, name, part)


class FmsModel(FastPathModel):
    def __init__(
        self, name: str, model: Any, config: Any, tokenizer: Any, end_tokens: frozenset[int], layout: Layout
    ) -> None:
        self.name, self.config, self.tokenizer, self.layout = name, config, tokenizer, layout
        self.module, self.decoder, self.end_tokens = model, model.base_model, end_tokens
        self.blocks = list(self.decoder.layers)
        self.embedding = self.decoder.embedding.weight.detach()
        self.head = Head(model.head.weight.detach())
        self.output_layer = model.head

    def _forward(self, tokens: Tensor, positions: Tensor, visible: Visible, cache: KVCache | None) -> Tensor:
        mask = additive(visible, self.embedding.dtype) if isinstance(visible, Tensor) else None
        rows = visible if isinstance(visible, PackedRows) else None
        layers = [(layer, None) for layer in range(len(self.blocks))]
        return self.decoder(tokens, positions, layers, True, attn_name=ATTENTION, cache=cache, mask=mask, rows=rows)[0]
