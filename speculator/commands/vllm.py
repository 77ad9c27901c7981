"""`speculator vllm`: print the command that starts a vLLM for `train --server` to take hidden states from."""

from dataclasses import replace
from pathlib import Path

from fms_fsdp.base.loading.pretrained import load_config
from fms_fsdp.base.trace import FINAL
from fms_fsdp.mesh import World
from speculator.commands.opening import describe_base
from speculator.drafters.layers.shapes import most_ranks_within
from speculator.engines.support import check_extraction
from speculator.server.state_files import layer_id, serve_command
from speculator.settings.commands import VllmConfig
from speculator.training.plan.drafter_flags import for_engine, new_shape
from speculator.training.plan.recipes import with_defaults
from speculator.training.start import Start, choose_start


def vllm(config: VllmConfig) -> None:
    config, name = for_engine(config), config.base_name()
    model_config = load_config(name, config.trust_remote_code)
    check_extraction(model_config)
    # The layers depend neither on the device nor on the ranks.
    alone = with_defaults(replace(config, sharding_strategy="ddp"), World())
    if config.init_from or config.ckpt_load_path:
        start = choose_start(describe_base(alone, World()), alone, config)
    else:  # which needs no weights
        start = Start(config.family, new_shape(model_config, alone))
    ids = [layer_id(layer, model_config.num_hidden_layers) for layer in (FINAL, *start.aux_layers)]
    command = serve_command(
        name, ids, Path(config.hidden_states_path).expanduser().absolute(), config.trust_remote_code
    )
    if config.server_gpus:
        command += f" --tensor-parallel-size {most_ranks_within(model_config, config.server_gpus)}"
    print(command)
