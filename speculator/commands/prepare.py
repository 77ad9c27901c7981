"""`speculator prepare`: turn the user's data into shards, or show what they would hold."""

import sys
from functools import cache, partial
from pathlib import Path
from typing import Any

from fms_fsdp.base.loading.fingerprint import model_version
from fms_fsdp.base.loading.pretrained import load_config
from fms_fsdp.data.chat.template import Template
from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.prepare.conversion import Answerer, Converter
from fms_fsdp.data.prepare.preparation import prepare as prepare_shards
from fms_fsdp.data.prepare.summary import marked
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World, join_world
from speculator.commands.opening import choose_runner, describe_base, open_base, open_server, open_tokenizer
from speculator.server.completions import Server
from speculator.settings.commands import PrepareConfig
from speculator.training.corpus.answerer import answerer
from speculator.training.corpus.prompts import REASONING_FACTOR

ANSWER_LENGTH = 512


def prepare(config: PrepareConfig) -> None:
    if not config.output and not config.show:
        raise UserError("--output is needed: the folder to write. Or give --show=N to print N documents.")
    name, tokenizer = config.base_name(), open_tokenizer(config)
    model_config = load_config(name, config.trust_remote_code)
    context_length = getattr(model_config, "max_position_embeddings", None) or sys.maxsize
    length = config.answer_length or ANSWER_LENGTH * (REASONING_FACTOR if Template(tokenizer).reasons else 1)
    with open_server(config) as server, join_world(config.device) as world:
        if config.show:
            report = _show(config, config.show, tokenizer, context_length)
        else:
            summary = prepare_shards(
                config.input,
                Path(str(config.output)).expanduser(),
                tokenizer,
                col_name=config.col_name,
                fetch_images=config.fetch_images,
                regenerate=config.regenerate,
                answer=_answerer(config, server, world, context_length, length),
                answerer_identity=f"{name} {model_version(name)} {length} {config.seed}",
                context_length=context_length,
                world=world,
            )
            report = str(summary)
        if world.leader:
            print(report)


def _answerer(config: PrepareConfig, server: Server | None, world: World, context_length: int, length: int) -> Answerer:
    """No weights are read until a prompt needs an answer. With a server they only show that it has this model."""
    load = partial(open_base, config, world)

    @cache
    def checked() -> Answerer:
        if server:
            choose_runner(config, server, load, world, describe_base(config, world)).check(())
        return answerer(choose_runner(config, server, load, world), context_length, length, config.seed)

    return lambda prompts, first: checked()(prompts, first)


def _show(config: PrepareConfig, count: int, tokenizer: Any, context_length: int) -> str:
    """The model is not loaded, so a remark stands where it would answer."""
    remark = [*tokenizer.encode("(the model's answer)", add_special_tokens=False), tokenizer.eos_token_id or 0]
    options = DataOptions(config.input, col_name=config.col_name, fetch_images=config.fetch_images)
    converter = Converter(options, tokenizer, lambda asked, _: [remark] * len(asked), context_length, config.regenerate)
    documents, summary = converter.preview(count)
    if not documents:
        raise UserError(f"{config.input} has no row with anything to train on.\n{summary.notes()}")
    shown = [
        f"Document {number}, of {len(document['tokens']):,} tokens:\n{marked(document, tokenizer, whole=True)}"
        for number, document in enumerate(documents, 1)
    ]
    summary.answered = 0
    return "\n\n".join([*shown, summary.notes()])
