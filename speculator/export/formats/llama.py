"""The small Llama as an ordinary transformers model, for assisted generation and engines that take a draft model."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from fms_fsdp.base.loading.pretrained import SentencePiece
from fms_fsdp.errors import UserError
from speculator.drafters.interface import Drafter
from speculator.drafters.llama import Llama, LlamaShape
from speculator.drafters.stored import Speculator
from speculator.export.formats.common import HEAD, Contents, plain_config, whole_head
from speculator.export.formats.layers import layer_config, read_layers
from speculator.export.source import Count, Few, Positive, Source
from speculator.settings.drafter import DEPTH

log = logging.getLogger(__name__)
ARCHITECTURES = LLAMA, QWEN3, *_ = "LlamaForCausalLM", "Qwen3ForCausalLM", "Qwen2ForCausalLM"
# Models with one tokenizer pad their vocabularies differently, by up to so many rows.
PADDING = 128
EMBEDDING = "model.embed_tokens.weight"


def for_transformers(speculator: Speculator) -> Contents:
    drafter, tensors = speculator.drafter, speculator.drafter.exported_weights()
    config = plain_config(speculator, QWEN3 if drafter.shape.qk_norm else LLAMA)
    config |= {"speculative_tokens": drafter.shape.depth, "dtype": "float32", **layer_config(speculator)}
    return config, tensors | {HEAD: whole_head(drafter, tensors[HEAD])}


def add_tokenizer(speculator: Speculator, folder: Path) -> None:
    try:
        tokenizer = speculator.tokenizer()
        if isinstance(tokenizer, SentencePiece):  # its config would name a class of ours
            tokenizer.save_vocabulary(str(folder))
        else:
            tokenizer.save_pretrained(folder)
    except UserError as error:
        log.warning("The export has no tokenizer. %s Or give the base model as --model_path.", error)


def load(source: Source) -> Drafter:
    config, size = source.config, source.base_config.vocab_size
    if 0 < abs(config.read("vocab_size", Count) - size) <= PADDING:
        config |= {"vocab_size": size}
        for name in {EMBEDDING, HEAD} & source.tensors.keys():
            rows = source.tensors[name][:size]
            source.tensors[name] = torch.cat([rows, rows.float().mean(dim=0).to(rows).expand(size - len(rows), -1)])
        source = replace(source, config=config)
    shape = LlamaShape(depth=config.read("speculative_tokens", Few, DEPTH), **read_layers(source, config))
    if shape.sliding_layers:
        raise source.damaged("has sliding-window layers, which a llama drafter cannot have")
    if source.config.read("tie_word_embeddings", bool, False) and EMBEDDING in source.tensors:
        source.tensors.setdefault(HEAD, source.tensors[EMBEDDING])
    source.scale(HEAD, config.read("logit_scale", Positive, 1))
    # Old checkpoints hold RoPE's frequencies, which follow from the config.
    for name in [name for name in source.tensors if name.endswith("rotary_emb.inv_freq")]:
        del source.tensors[name]
    return source.build(Llama, shape, torch.arange(shape.vocab_size))
