"""`speculator bench`: measure a running server."""

from contextlib import ExitStack, closing
from pathlib import Path

from fms_fsdp.data.prompts import read_prompts
from fms_fsdp.errors import UserError
from fms_fsdp.folders import write_json
from speculator.commands.outputs import output_file
from speculator.evaluation.engine_sections import bench_section
from speculator.evaluation.measure import BUILT_IN_PROMPTS
from speculator.evaluation.stored_figures import is_bench, read_bench
from speculator.server.connection import Connection, root_url
from speculator.server.load import LoadedServer
from speculator.server.race import race
from speculator.settings.commands import BenchConfig


def bench(config: BenchConfig) -> None:
    prompts = read_prompts(
        config.prompts or str(BUILT_IN_PROMPTS), config.col_name, config.max_prompts, config.fetch_images
    )
    output = output_file(config.output, is_bench) if config.output else None
    saved = read_bench(Path(config.baseline).expanduser()) if config.baseline else None
    if saved and output and output.exists() and output.samefile(Path(str(config.baseline)).expanduser()):
        raise UserError("--output would replace --baseline. Give another file.")
    urls = {"--server": config.server}
    if config.baseline_server:
        urls["--baseline_server"] = config.baseline_server
    if len({root_url(url, flag) for flag, url in urls.items()}) < len(urls):
        raise UserError("--baseline_server is the same as --server. Start a second server, with no drafter.")
    with ExitStack() as stack:
        connections = (closing(Connection(url, config.server_timeout, flag)) for flag, url in urls.items())
        servers = [
            LoadedServer(each, each.model_card(config.server_model)) for each in map(stack.enter_context, connections)
        ]
        result = race(servers, prompts, config, saved)
    print(bench_section(result))
    if output:
        write_json(output, result.model_dump())
