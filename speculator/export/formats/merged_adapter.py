"""What a LoRA adapter changes in the checkpoint under it, for an export that engines serve as the model itself."""

import hashlib
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from fms_fsdp.base.loading.adapters import MERGE_IT, apply_adapter
from fms_fsdp.base.loading.files import ModelFiles
from fms_fsdp.base.loading.pretrained import empty_model, explaining, load_config
from fms_fsdp.base.loading.quantized import method_of
from fms_fsdp.errors import UserError


def check_mergeable(name: str, config: Any) -> None:
    if method_of(config) not in (None, "fp8") and ModelFiles.named(name).adapted_model():
        raise UserError(
            f"An mtp export is the whole model, and the adapter {name} cannot be merged into {method_of(config)} "
            f"weights. {MERGE_IT} Or train with --drafter=eagle3."
        )


def merged_weights(
    name: str, model_files: ModelFiles, dtype: torch.dtype, trust_remote_code: bool
) -> dict[str, Tensor]:
    """The tensors that the adapter `name` changes, a vision tower's too, by the checkpoint's names."""
    check_mergeable(name, load_config(name, trust_remote_code))
    empty = empty_model(name, dtype, trust_remote_code)
    with explaining(name):
        arguments = model_files.arguments | {"config": empty.config, "dtype": dtype, "use_safetensors": True}
        model = type(empty).from_pretrained(model_files.repository, **arguments)
        before = {key: _digest(tensor) for key, tensor in model.state_dict().items()}
        model = apply_adapter(model, ModelFiles.named(name))
    changed = {key: tensor for key, tensor in model.state_dict().items() if _digest(tensor) != before.get(key)}
    head = model.get_output_embeddings().weight
    if head is model.get_input_embeddings().weight:
        changed.pop("lm_head.weight", None)
    elif getattr(empty.config, "tie_word_embeddings", False):  # the adapter has parted them
        changed["lm_head.weight"] = head.detach()
    return revert_weight_conversion(model, changed)


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.flatten().view(torch.uint8).numpy().data).digest()
