"""Which ways of laying the frozen model over the ranks can work, judged from its config alone."""

import math
import re
from typing import Any

from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.base.loading.quantized import method_of, stays_packed
from fms_fsdp.base.models.architecture import expert_count, first_number
from fms_fsdp.base.models.ibm_config import translate
from fms_fsdp.base.parallel.tensor_parallel import block_plan
from fms_fsdp.errors import UserError

MOST_RANKS = 64  # that a message suggests for tensor parallelism


def mesh_shape(options: BaseOptions, world_size: int, ranks_per_node: int) -> tuple[int, int]:
    """How many copies of the model there are, and how many ranks share each."""
    tp_size = _tp_size(options, ranks_per_node)
    sharing = {"fsdp": world_size, "hsdp": ranks_per_node, "tp": tp_size}.get(str(options.sharding_strategy), 1)
    return world_size // sharing, sharing


def _tp_size(options: BaseOptions, ranks_per_node: int) -> int:
    return ranks_per_node if options.tp_size is None else options.tp_size


def check_layout(options: BaseOptions, config: Any, world_size: int, ranks_per_node: int) -> None:
    """Refuse what cannot work, before any weights load. `config` is that of the text model."""
    strategy = options.sharding_strategy
    if options.model_arch and options.general_path:
        raise UserError("--general_path runs on transformers, and --model_arch on ibm-fms. Leave out one of them.")
    if options.model_arch:
        translate(options.model_arch, config)
    spread = world_size > 1 and (strategy not in (None, "ddp") or options.low_cpu_fsdp)
    if stays_packed(config) and (spread or options.cpu_offload or options.model_arch):
        raise UserError(
            f"{method_of(config)} weights stay packed for their own kernels, so each rank must hold them whole. Use "
            "--sharding_strategy=ddp, without --low_cpu_fsdp, --cpu_offload and --model_arch."
        )
    if strategy == "hsdp" and world_size % ranks_per_node:
        raise UserError(
            f"hsdp needs as many ranks on every node, but this node has {ranks_per_node} of {world_size}. "
            "Start as many on each, or use --sharding_strategy=fsdp."
        )
    if strategy == "tp" and (size := _tp_size(options, ranks_per_node)) != 1:
        _check_tensor_parallel(options, config, size, world_size)


def _check_tensor_parallel(options: BaseOptions, config: Any, size: int, world_size: int) -> None:
    plan = block_plan(config)
    if not (options.model_arch or plan or expert_count(config)):
        through_fms = ", or --model_arch=embedgpt_bigcode" if config.model_type == "gpt_bigcode" else ""
        raise UserError(
            f"{config.model_type} models have no tensor-parallel plan that can be followed here. "
            f"Use --sharding_strategy=fsdp{through_fms}."
        )
    settings = {
        "feed-forward units": ("intermediate_size", "n_inner"),
        "units in an expert": ("moe_intermediate_size",),
    }
    # Some plans leave attention whole, or gather its projections.
    divided = " ".join(name for name, style in plan.items() if style == "colwise")
    if options.model_arch or re.search("attn|attention|q_proj", divided):
        settings = {"attention heads": ("num_attention_heads",), "key-value heads": ("num_key_value_heads",)} | settings
    counts = {
        name: math.gcd(*(first_number(layer, *keys) for layer in config.per_layer_config))
        for name, keys in settings.items()
    }

    def misfits(size: int) -> list[str]:
        return [
            f"the model's {count} {name}"
            for name, count in counts.items()
            # ibm-fms gives a key-value head to several ranks when there are too few to go round.
            if count and count % size and not (options.model_arch and name == "key-value heads" and size % count == 0)
        ]

    if size < 1:
        reason = "is not a number of ranks"
    elif misfits(size):
        reason = f"does not divide {' or '.join(misfits(size))}"
    elif world_size % size:
        reason = f"does not divide the number of ranks, {world_size}"
    else:
        return
    sizes = [size for size in range(1, MOST_RANKS + 1) if not misfits(size)]
    here = [size for size in sizes if world_size % size == 0]
    raise UserError(
        f"--tp_size={size} {reason}. This model takes a --tp_size of {_either(sizes)}, on a multiple of that many "
        f"ranks (--nproc). On {world_size}, use {_either(here)}."
    )


def _either(numbers: list[int]) -> str:
    *others, last = map(str, numbers)
    return f"{', '.join(others)} or {last}" if others else last
