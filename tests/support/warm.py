"""What a run would import or build on first use. The fork server does it once for all."""

import gc
from contextlib import suppress
from importlib import import_module

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

for name in "runs", "gpus", "speculator.commands.launch", "pytest", "fms_fsdp.base.models.ibm_fms", "pandas":
    with suppress(ImportError):
        import_module(name)
import_module("transformers.models.llama.modeling_llama")
get_checkpoint_conversion_mapping("llama")
gc.freeze()  # or a collection in a rank would copy every page that it shares with the server
