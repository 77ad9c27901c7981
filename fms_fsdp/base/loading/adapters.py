"""A LoRA adapter as the base model: peft puts it on the model that it names, and merges it into the weights."""

import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from fms_fsdp.base.loading.files import ADAPTER_WEIGHTS, ModelFiles
from fms_fsdp.base.loading.quantized import stays_packed
from fms_fsdp.errors import UserError

MERGE_IT = "Merge it with peft's merge_and_unload, and give the saved model."


def adapter_weights(files: ModelFiles) -> Path:
    if not find_spec("peft"):
        raise UserError(f"{files.repository} is an adapter. To load it, run `pip install peft`.")
    if not (weights := files.find(ADAPTER_WEIGHTS)):
        raise UserError(f"{files.repository} has no {ADAPTER_WEIGHTS}, and pickled files are never opened. {MERGE_IT}")
    return weights


def is_for_wrapper(files: ModelFiles) -> bool:
    """Whether its tensors are named for a whole multimodal model, rather than for the language model alone."""
    with safe_open(adapter_weights(files), "pt") as file:
        return any(".language_model." in name for name in file.keys())  # noqa: SIM118


def apply_adapter(model: Any, files: ModelFiles) -> Any:
    """Modules that are still on the meta device stay there."""
    from peft import PeftConfig, PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    folder = str(adapter_weights(files).parent)
    settings = PeftConfig.from_pretrained(folder)
    if settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None):
        raise UserError(f"The adapter {files.repository} acts on the prompt, and cannot be merged. Use a LoRA adapter.")
    settings.inference_mode = True
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    if tied:  # otherwise what is merged into one would reach the other
        untie_head(model)
    with warnings.catch_warnings(action="ignore"):
        try:
            adapted = PeftModel(model, settings)
            report = adapted.load_adapter(folder, "default", torch_device="cpu")
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:300]
            raise UserError(f"The adapter {files.repository} does not fit its model ({reason}). {MERGE_IT}") from None
        if strays := [*report.missing_keys, *report.unexpected_keys]:  # peft would go on without them
            raise UserError(f"The adapter {files.repository} does not fit its model at {strays[0]}. {MERGE_IT}")
        if stays_packed(model.config):  # merging would round it away; but the embedding and the head are not packed
            model = adapted.get_base_model()
            for table in model.get_input_embeddings(), model.get_output_embeddings():
                if isinstance(table, BaseTunerLayer):
                    table.merge()
        else:
            model = adapted.merge_and_unload()
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if tied and torch.equal(head.weight, embedding.weight):
        head.weight = embedding.weight
    return model


def untie_head(model: Any) -> None:
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach().clone())
