"""From options to a frozen model that is ready to run."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from fms_fsdp.backends.devices import fast_dtype
from fms_fsdp.base.loading.adapters import untie_head
from fms_fsdp.base.loading.files import pinned_name
from fms_fsdp.base.loading.fingerprint import model_fingerprint
from fms_fsdp.base.loading.names import canonical_name
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.base.loading.pretrained import (
    empty_model,
    find_end_tokens,
    load_config,
    load_model,
    load_tokenizer,
    whole_config,
)
from fms_fsdp.base.loading.probe import choose_path, probe
from fms_fsdp.base.loading.towers import with_towers
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.models.parts import blocks_of, decoder_of, final_norm_of, head_of
from fms_fsdp.base.models.static import StaticModel
from fms_fsdp.base.parallel.layout import check_layout
from fms_fsdp.base.parallel.sharding import distribute
from fms_fsdp.base.parallel.tensor_parallel import block_plan, split_block
from fms_fsdp.base.trace import FINAL
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import DTYPES, World


def load_base(options: BaseOptions, world: World) -> BaseModel:
    """Every rank calls this together."""
    name, config, tokenizer, dtype = _prepare(options, world)
    through = _through_fms if options.model_arch else _through_transformers
    base = through(name, tokenizer, dtype, options, world)
    base.config.architectures = config.architectures
    base.fingerprint = _fingerprint(name, world)
    if options.compile_blocks:
        base.compile()
    return base


def load_description(options: BaseOptions, world: World) -> BaseDescription:
    """Reads a few tensors of the checkpoint, and no block. Every rank calls this together."""
    name, config, tokenizer, dtype = _prepare(options, world)
    model = _stock_model(name, dtype, options, world, blocks=False)
    distribute(model, model, [], lambda *_: None, replace(options, sharding_strategy="ddp"), world)
    head, end_tokens = head_of(model), find_end_tokens(model.generation_config, tokenizer)
    embedding = model.get_input_embeddings().weight.detach()
    description = BaseDescription(name, config, tokenizer, end_tokens, embedding, head, final_norm_of(model))
    description.fingerprint = _fingerprint(name, world)
    return description


def _fingerprint(name: str, world: World) -> str:
    """The first rank's, since under --low_cpu_fsdp other nodes may never download the weights."""
    return world.from_leader(model_fingerprint(name) if world.leader else "")


def _prepare(options: BaseOptions, world: World) -> tuple[str, Any, Any, torch.dtype]:
    """The model's name, config, tokenizer and dtype, once all is checked that can be without its weights."""
    name = canonical_name(options.model_path, options.revision)
    config = load_config(name, options.trust_remote_code)
    name = world.from_leader(pinned_name(name))
    check_layout(options, config, world.size, world.ranks_per_node)
    if options.model_arch and not find_spec("fms"):
        raise UserError(
            "--model_arch loads through ibm-fms, which is not installed. Run `pip install 'speculator[fms]'` (it "
            "needs Python below 3.13), or leave out --model_arch to load through transformers."
        )
    if options.base_dtype and options.base_dtype not in DTYPES:
        raise UserError(f"There is no --base_dtype={options.base_dtype}. Use fp32, bf16 or fp16.")
    tokenizer = load_tokenizer(options.tokenizer_path or name, options.trust_remote_code)
    dtype = DTYPES[options.base_dtype] if options.base_dtype else fast_dtype(world.device)
    return name, config, tokenizer, dtype


def _stock_model(name: str, dtype: torch.dtype, options: BaseOptions, world: World, blocks: bool = True) -> Any:
    if world.leader or not options.low_cpu_fsdp:
        model = load_model(name, dtype, options.trust_remote_code, blocks, world.device)
    else:
        model = empty_model(name, dtype, options.trust_remote_code, blocks)
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    # This also waits for the slowest reader on the host, where no watchdog of a GPU collective runs out.
    model.generation_config, leader_tied = world.from_leader((model.generation_config, tied))
    if tied and not leader_tied:  # by an adapter, or by a checkpoint that has both
        untie_head(model)
    return model


def _through_transformers(
    name: str, tokenizer: Any, dtype: torch.dtype, options: BaseOptions, world: World
) -> BaseModel:
    model = _stock_model(name, dtype, options, world)
    split = partial(split_block, plan=block_plan(model.config.get_text_config(decoder=True)))
    layout = distribute(model, decoder_of(model), blocks_of(model), split, options, world)
    base = StaticModel(name, model, tokenizer, layout)
    chosen = choose_path(base, options.general_path)
    if hasattr(whole_config(name, options.trust_remote_code), "vision_config"):
        chosen.load_twin = partial(with_towers, trust_remote_code=options.trust_remote_code)
    return chosen


def _through_fms(name: str, tokenizer: Any, dtype: torch.dtype, options: BaseOptions, world: World) -> BaseModel:
    from fms_fsdp.base.models import ibm_fms

    model = _stock_model(name, dtype, options, world)
    config, end_tokens = model.config, find_end_tokens(model.generation_config, tokenizer)
    model = ibm_fms.convert(model, str(options.model_arch))  # the same name, so that the stock model is freed
    layout = distribute(model, model.base_model, model.base_model.layers, ibm_fms.split_block, options, world)
    base = ibm_fms.FmsModel(name, model, config, tokenizer, end_tokens, layout)
    probe(base, lambda tokens: base.head(base.run(tokens, torch.arange(tokens.shape[1])[None])[FINAL]))
    return base
