"""Loading a drafter that reads the base model's auxiliary hidden states, and may borrow its embedding and LM head."""

from typing import Any

from speculator.drafters.interface import Drafter
from speculator.export.formats.vocabulary import take_vocabulary
from speculator.export.source import Source

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


def build_drafter(source: Source, family: type[Drafter], shape: Any, may_borrow_head: bool) -> Any:
    source.check_base(hidden_size=shape.width)
    source.config.expect("target_hidden_size", shape.width)
    layers, taps = source.base_config.num_hidden_layers, list(shape.taps)
    if not taps or taps != sorted(set(taps)) or taps[0] < 0 or taps[-1] >= layers:
        raise source.damaged(f"reads the inputs of layers {taps}, which must ascend and lie among the base's {layers}")
    source.rename(lambda name: family.export_name(name.removeprefix("model.")))
    # Some trainers leave in their copies of the teacher's last layers.
    for name in "verifier_lm_head.weight", "verifier_norm.weight":
        source.tensors.pop(name, None)
    vocabulary = take_vocabulary(source, shape.draft_vocab_size, shape.vocab_size)
    if EMBEDDING not in source.tensors:
        source.tensors[EMBEDDING] = source.base_tables()[0]
    if HEAD not in source.tensors and may_borrow_head and not source.config.flag("has_own_lm_head", False):
        source.tensors[HEAD] = source.base_tables()[1][vocabulary]
    return source.build(family, shape, vocabulary)
