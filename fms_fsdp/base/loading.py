"""From options to a frozen model that is ready to run."""

from transformers import AutoModelForCausalLM

from fms_fsdp.base.huggingface import TransformersModel
from fms_fsdp.base.model import BaseModel, Layout
from fms_fsdp.base.options import BaseOptions
from fms_fsdp.base.pretrained import canonical_name, explaining, load_config, load_tokenizer
from fms_fsdp.mesh import DTYPES, World, fast_dtype


def load_base(options: BaseOptions, world: World) -> BaseModel:
    name = canonical_name(options.model_path)
    load_config(name, options.trust_remote_code)
    tokenizer = load_tokenizer(options.tokenizer_path or name, options.trust_remote_code)
    dtype = DTYPES[options.base_dtype] if options.base_dtype else fast_dtype(world.device)
    with explaining(name):
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, use_safetensors=True, trust_remote_code=options.trust_remote_code
        )
    return TransformersModel(name, model.to(world.device), tokenizer, Layout(world))
