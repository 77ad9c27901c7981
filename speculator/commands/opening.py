"""From a command's settings to a loaded base model, the speculator that goes with it, and a server of it."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from transformers import GenerationConfig

from fms_fsdp.backends import backend_of
from fms_fsdp.base.loading.files import ModelFiles
from fms_fsdp.base.loading.load import load_base, load_description
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.base.loading.pretrained import explaining, find_end_tokens, load_config, load_tokenizer
from fms_fsdp.base.loading.towers import vision_of
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.data.chat.template import Template
from fms_fsdp.data.chat.vision import Vision
from fms_fsdp.data.chat_options import ChatOptions, chat_options, set_chat_options
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from speculator.drafters import FAMILIES
from speculator.drafters.model_card import KWARGS_FILES
from speculator.drafters.mtp.checkpoint import find_head
from speculator.drafters.mtp.head import MTP
from speculator.drafters.stored import Speculator
from speculator.engines.support import warn_if_unservable
from speculator.server.completions import Server
from speculator.server.connection import TIMEOUT, Connection
from speculator.server.extraction import ExtractingServerRunner
from speculator.server.server_runner import CONCURRENCY, TextServerRunner
from speculator.settings.commands import DecodeSettings, PrepareConfig
from speculator.settings.model import ModelSettings, ServerSettings
from speculator.settings.train import TrainConfig
from speculator.storage.locate import base_name_of, check_fit, find_ours, find_speculator, shipped_speculator
from speculator.training.traces.runner import LocalRunner, Runner

Settings = TypeVar("Settings", bound=ModelSettings)
Base = TypeVar("Base", bound=BaseDescription)


def check_base(config: TrainConfig) -> None:
    """What can be said of the model and the family together, before any work."""
    model_config = load_config(config.base_name(), config.trust_remote_code)
    if not config.init_from:
        FAMILIES[config.family].check_model(config.base_name(), model_config)
        if not config.engine:
            warn_if_unservable(config.family, model_config)


def open_base(config: ModelSettings, world: World) -> BaseModel:
    return _opened(load_base, config, world)


def describe_base(config: ModelSettings, world: World) -> BaseDescription:
    return _opened(load_description, config, world)


def open_tokenizer(config: ModelSettings) -> Any:
    """The tokenizer, set to render chats as the server does. No weights are read."""
    name = config.base_name()
    model_config = load_config(name, config.trust_remote_code)
    tokenizer = load_tokenizer(config.tokenizer_path or name, config.trust_remote_code)
    with explaining(name):
        found = ModelFiles.named(ModelFiles.named(name).adapted_model() or name).find("generation_config.json")
        ends = find_end_tokens(GenerationConfig.from_pretrained(found.parent) if found else model_config, tokenizer)
    template = config.template_text(tokenizer.chat_template)
    set_chat_options(tokenizer, template, config.template_kwargs(), ends, model_config.vocab_size, _vision(config))
    if template or config.template_kwargs():
        Template(tokenizer).check()
    return tokenizer


def _vision(config: ModelSettings) -> Vision:
    return vision_of(config.base_name(), config.trust_remote_code, config.processor_kwargs())


def _opened(load: Callable[[BaseOptions, World], Base], config: ModelSettings, world: World) -> Base:
    config.base_name()  # a missing name, or a mistake in the chat settings, is found before the weights are read
    given = config.chat_template or config.chat_template_kwargs
    chat = chat_options(open_tokenizer(config)) if given else ChatOptions()
    base = load(config, world)
    set_chat_options(
        base.tokenizer, chat.template, chat.kwargs, base.end_tokens, base.config.vocab_size, _vision(config)
    )
    return base


def for_decoding(config: Settings, world: World) -> Settings:
    """In bfloat16 a tree rounds differently from one token, which changes the text at near-ties. A CPU is spared that
    for nothing: a forward pass over a few tokens takes the time to read the weights, and those stay in 16 bits."""
    return (
        config if backend_of(world.device).has_own_memory else replace(config, base_dtype=config.base_dtype or "fp32")
    )


def open_speculator(config: DecodeSettings, world: World) -> tuple[BaseModel, Speculator]:
    if config.speculator_path is None:
        return _open_own_head(config, world)
    ours = find_ours(config.speculator_path)
    name = config.model_path or (ours.base_name if ours else base_name_of(config.speculator_path))
    try:
        base = open_base(for_decoding(replace(_with_chat_of(ours, config), model_path=name), world), world)
    except UserError as error:
        if ours and ours.tokenizer_path and ours.tokenizer_path in str(error) and not config.tokenizer_path:
            raise UserError(
                f"{error} The speculator names that tokenizer; if it has moved, give --tokenizer_path."
            ) from None
        if config.model_path or "--chat_template" in str(error):
            raise
        raise UserError(
            f"{error} The speculator names {name} as its base model; if that has moved, give --model_path."
        ) from None
    speculator = ours or find_speculator(config.speculator_path, base)
    check_fit(speculator, base)
    return base, speculator


def _open_own_head(config: DecodeSettings, world: World) -> tuple[BaseModel, Speculator]:
    if not config.model_path or not find_head(config.base_name()):
        raise UserError("--speculator_path is needed, unless --model_path names a model that has an MTP head.")
    MTP.check_model(config.base_name(), load_config(config.base_name(), config.trust_remote_code))
    base = open_base(for_decoding(config, world), world)
    return base, shipped_speculator(base.name, base)


def _with_chat_of(speculator: Speculator | None, config: Settings) -> Settings:
    """Chats are rendered and tokenized as they were in training, unless the flags say otherwise."""
    trained = speculator.chat if speculator else {}
    kwargs: dict[str, Any] = {
        name: getattr(config, name) or json.dumps(trained[name]) for name in KWARGS_FILES if trained.get(name)
    }
    return replace(
        config,
        tokenizer_path=config.tokenizer_path or (speculator.tokenizer_path if speculator else None),
        chat_template=config.chat_template or trained.get("chat_template"),
        **kwargs,
    )


def decodes(base: BaseModel) -> bool:
    """One rank decodes, unless the model is spread over them all."""
    return base.layout.world.leader or base.layout.lockstep


@contextmanager
def open_server(config: TrainConfig | PrepareConfig) -> Iterator[Server | None]:
    """The server that --server names, if any, once it has answered. No weights are needed for this."""
    if not config.server:
        usual = {"server_concurrency": CONCURRENCY, "server_timeout": TIMEOUT}  # as stored configs have it
        defaults = vars(ServerSettings()).items()
        if given := [name for name, x in defaults if getattr(config, name) not in (x, usual.get(name, x))]:
            raise UserError(f"--{given[0]} needs the URL of a server. Give --server too.")
        yield None
        return
    with closing(Connection(config.server, config.server_timeout)) as connection:
        name = config.base_name()
        model_config = load_config(name, config.trust_remote_code)
        server = Server(connection, name, model_config, open_tokenizer(config), config.server_model)
        if config.server_layers and not server.extracts:
            raise UserError(
                f"--server_layers is given, but the server at {connection.url} extracts no hidden states. Leave it "
                "out, or start the server with the command that `speculator vllm` prints."
            )
        yield server


def choose_runner(
    config: TrainConfig | PrepareConfig,
    server: Server | None,
    load: Callable[[], BaseModel],
    world: World,
    base: BaseDescription | None = None,
) -> Runner:
    """`load` brings the model into this process, and is called only if that is needed. Hidden states need `base`."""
    if server is None:
        return LocalRunner(load)
    if server.extracts and base:
        return ExtractingServerRunner(server, config, world, base)
    return TextServerRunner(server, config.server_concurrency, world, base, LocalRunner(load))
