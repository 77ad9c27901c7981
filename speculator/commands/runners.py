"""Choosing what runs the base model for a command."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from fms_fsdp.base.loading.pretrained import load_config
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from speculator.commands.opening import open_tokenizer
from speculator.server.completions import Server
from speculator.server.connection import Connection
from speculator.server.extraction import ExtractingServerRunner
from speculator.server.server_runner import TextServerRunner
from speculator.settings.commands import PrepareConfig
from speculator.settings.model import ServerSettings
from speculator.settings.train import TrainConfig
from speculator.training.traces.runner import LocalRunner, Runner


@contextmanager
def open_server(config: TrainConfig | PrepareConfig) -> Iterator[Server | None]:
    """The server that --server names, if any, once it has answered. No weights are needed for this."""
    if not config.server:
        if given := [name for name, default in vars(ServerSettings()).items() if getattr(config, name) != default]:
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
