"""The small Llama as an ordinary transformers model, for assisted generation and engines that take a draft model."""

import logging
from pathlib import Path

import torch

from fms_fsdp.base.loading.pretrained import SentencePiece
from fms_fsdp.errors import UserError
from speculator.drafters.interface import Drafter
from speculator.drafters.llama import Llama, LlamaShape
from speculator.drafters.stored import Speculator
from speculator.export.converter import Contents, Converter
from speculator.export.formats.layers import layer_config, read_layers
from speculator.export.formats.vocabulary import whole_head
from speculator.export.source import MOST_STEPS, Fields, Source
from speculator.settings.drafter import DEPTH

log = logging.getLogger(__name__)
ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PROGRAM = """
from transformers import AutoModelForCausalLM, AutoTokenizer
base, revision, draft = {base!r}, {revision!r}, {draft!r}
tokenizer = AutoTokenizer.from_pretrained(base, revision=revision)
model = AutoModelForCausalLM.from_pretrained(base, revision=revision)
assistant = AutoModelForCausalLM.from_pretrained(draft, dtype=model.dtype)
prompt = tokenizer("The sky is blue because", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, assistant_model=assistant, max_new_tokens=64)[0]))
"""


def contents(speculator: Speculator) -> Contents:
    drafter = speculator.drafter
    layers = layer_config(speculator)
    config = {
        "architectures": [ARCHITECTURES[layers["model_type"]]],
        "base_model_name_or_path": speculator.base_model,
        "speculative_tokens": drafter.shape.depth,
        "dtype": "float32",
        **layers,
    }
    tensors = drafter.exported_weights()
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


def command(speculator: Speculator, path: str) -> str:
    program = PROGRAM.format(base=speculator.base_model, revision=speculator.base_revision, draft=path)
    return f"python - <<'END'{program}END"


def recognises(config: Fields) -> bool:
    return bool(set(config.items("architectures", str)) & set(ARCHITECTURES.values()))


def load(source: Source) -> Drafter:
    depth = source.config.count("speculative_tokens", DEPTH, most=MOST_STEPS)
    shape = LlamaShape(depth=depth, **read_layers(source, source.config))
    if shape.sliding_layers:
        raise source.damaged("has sliding-window layers, which a llama drafter cannot have")
    if source.config.flag("tie_word_embeddings", False) and EMBEDDING in source.tensors:
        source.tensors.setdefault(HEAD, source.tensors[EMBEDDING])
    # Old checkpoints hold RoPE's frequencies, which follow from the config.
    for name in [name for name in source.tensors if name.endswith("rotary_emb.inv_freq")]:
        del source.tensors[name]
    return source.build(Llama, shape, torch.arange(shape.vocab_size))


CONVERTERS = {"llama": Converter(contents, command, recognises, load, add_files=add_tokenizer)}
