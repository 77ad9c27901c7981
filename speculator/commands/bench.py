"""`speculator bench`: measure a running server."""

from contextlib import ExitStack, closing

from fms_fsdp.data.prompts import read_prompts
from fms_fsdp.errors import UserError
from fms_fsdp.folders import write_json
from speculator.commands.outputs import output_file
from speculator.evaluation.measure import BUILT_IN_PROMPTS
from speculator.evaluation.sections import bench_section
from speculator.evaluation.stored_figures import is_bench
from speculator.server.connection import Connection, root_url
from speculator.server.load import LoadedServer
from speculator.server.race import race
from speculator.settings.commands import BenchConfig


def bench(config: BenchConfig) -> None:
    prompts = read_prompts(config.prompts or str(BUILT_IN_PROMPTS), config.col_name, config.max_prompts)
    output = output_file(config.output, is_bench) if config.output else None
    urls = {"--server": config.server}
    if config.baseline_server:
        urls["--baseline_server"] = config.baseline_server
    if len({root_url(url, flag) for flag, url in urls.items()}) < len(urls):
        raise UserError("--baseline_server is the same as --server. Start a second server, with no drafter.")
    with ExitStack() as stack:
        connections = (closing(Connection(url, config.server_timeout, flag)) for flag, url in urls.items())
        servers = [LoadedServer(stack.enter_context(each), config.server_model) for each in connections]
        result = race(servers, prompts, config)
    print(bench_section(result))
    if output:
        write_json(output, result.model_dump())
