"""Quantized checkpoints, through transformers' own quantizers.

Where a quantizer can, it unpacks the weights as they load. The model then shards like any other, and needs no kernel.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from fms_fsdp.backends.devices import is_out_of_memory
from fms_fsdp.errors import UserError

USE_THE_ORIGINAL = "Train for the model that it was quantized from: the speculator drafts for both."
# What each format needs, by the name that it is imported by. transformers names the others' packages as they load.
PACKAGES = {
    "compressed-tensors": ["compressed_tensors"],
    "fp8": ["accelerate"],
    "gguf": ["gguf", "accelerate"],
    "gptq": ["gptqmodel", "optimum"],
    "awq": ["gptqmodel", "accelerate"],
    "bitsandbytes_4bit": ["bitsandbytes", "accelerate"],
    "bitsandbytes_8bit": ["bitsandbytes", "accelerate"],
}
# These pack the linear layers of the blocks, and leave the rest as it is.
BLOCKS_ONLY = {"gptq", "awq", "bitsandbytes_4bit", "bitsandbytes_8bit"}


def require_packages(name: str, method: str) -> None:
    if missing := [package.replace("_", "-") for package in PACKAGES.get(method, ()) if not find_spec(package)]:
        raise UserError(f"{name} is in the {method} format. To load it, run `pip install {' '.join(missing)}`.")


def quantization_of(config: Any) -> dict[str, Any] | None:
    """A wrapper may keep it in its own config or in its text model's."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config(decoder=True)))
    settings = next(filter(None, found), None)
    return settings if settings is None or isinstance(settings, dict) else settings.to_dict()


def method_of(config: Any) -> str | None:
    if not (settings := quantization_of(config)):
        return None
    bits = [bits for bits in (4, 8) if settings.get(f"load_in_{bits}bit")]
    method = f"bitsandbytes_{bits[0]}bit" if bits else settings.get("quant_method") or "unnamed"
    return getattr(method, "value", method)


def stays_packed(config: Any) -> bool:
    """Whether the weights stay in their format, for its own kernels. Those are laid out for one device."""
    settings = AUTO_QUANTIZATION_CONFIG_MAPPING.get(method_of(config))
    return settings is not None and "dequantize" not in inspect.signature(settings.__init__).parameters


def packed_bytes(config: Any) -> float:
    """About what a weight that stays packed takes, with its share of the scales."""
    settings = quantization_of(config) or {}
    bits = settings.get("bits") or settings.get("w_bit") or (8 if settings.get("load_in_8bit") else 4)
    return (bits + 0.25) / 8


def prepare_quantized(name: str, config: Any) -> None:
    """Check that the format can load here, and have `config` ask for unpacked weights where that can be."""
    if not (method := method_of(config)):
        return
    if method not in AUTO_QUANTIZATION_CONFIG_MAPPING:  # transformers would read the weights without their scales
        raise UserError(
            f"{name} is in the {method} quantized format, which transformers cannot load. {USE_THE_ORIGINAL}"
        )
    if (quantization_of(config) or {}).get("lm_head"):
        raise UserError(f"The LM head of {name} is packed too, and training must read it. {USE_THE_ORIGINAL}")
    require_packages(name, method)
    if not stays_packed(config):
        config.quantization_config = (quantization_of(config) or {}) | {"dequantize": True}


@contextmanager
def explaining_format(name: str, config: Any) -> Iterator[None]:
    """A quantizer says what it lacks, a package or a GPU, in an error of any kind."""
    try:
        yield
    except (ImportError, RuntimeError, ValueError) as error:
        if not method_of(config) or is_out_of_memory(error):
            raise
        reason = " ".join(str(error).split()).rstrip(".")[:400]
        raise UserError(
            f"{name} is in the {method_of(config)} format, which does not load here: {reason}. Install what it names, "
            f"or use --device=cuda if it needs a GPU. Otherwise: {USE_THE_ORIGINAL}"
        ) from None
