"""A quantized drafter's weights as plain numbers: FP8, 8-bit and 4-bit integers and NVFP4, as vLLM loads them."""

import torch
from torch import Tensor

from fms_fsdp.arithmetic import ceil_div
from speculator.export.source import Fields, Source

METHODS = "fp8", "compressed-tensors", "modelopt", "gptq", "awq"
# Those of activations and of the cache, which change no weight.
OTHER_SCALES = ".input_scale", ".input_global_scale", ".input_zero_point", ".k_scale", ".v_scale"
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


def dequantize(source: Source) -> None:
    settings, tensors = source.config.section("quantization_config"), source.tensors
    settings.expect("quant_method", *METHODS)
    if settings.get("quant_method") == "awq":
        settings.expect("version", "gemm", "GEMM")
    if settings.get("transform_config"):
        settings.expect("transform_config")
    for name in [name for name in tensors if name.endswith(OTHER_SCALES)]:
        del tensors[name]
    scales = (name.rpartition(".") for name in tensors)
    for module in {module for module, _, part in scales if part in ("weight_scale", "weight_scale_inv", "scales")}:
        parts = {name.rpartition(".")[2]: name for name in tensors if name.rpartition(".")[0] == module}
        own = {part: tensors.pop(name) for part, name in parts.items() if part != "bias"}
        try:
            tensors[f"{module}.weight"] = _by_groups(own, settings) if "scales" in own else _scaled(own, settings)
        except (LookupError, RuntimeError, ValueError) as error:
            raise source.damaged(f"has {module} quantized in a way that cannot be read ({error})") from None
        tensors |= {parts[part]: tensor for part, tensor in own.items()}  # what is left is refused by its name


def _scaled(parts: dict[str, Tensor], settings: Fields) -> Tensor:
    """One scale for the matrix, or for each row, group or block."""
    values = parts.pop("weight_packed" if "weight_packed" in parts else "weight")
    scale = parts.pop("weight_scale" if "weight_scale" in parts else "weight_scale_inv").float()
    if values.dtype == torch.uint8 and {"weight_global_scale", "weight_scale_2"} & parts.keys():
        values = FP4[_unpacked(values, 4)]
        scale = scale * parts.pop("weight_scale_2", 1) / parts.pop("weight_global_scale", 1)
    elif values.dtype == torch.int32:
        columns = int(parts.pop("weight_shape")[1])
        bits = 32 // ceil_div(columns, values.shape[1])
        values = _unpacked(values, bits)[:, :columns] - 2 ** (bits - 1)
    elif values.dtype == torch.uint8:
        raise ValueError("its bytes are of no known format")
    scale = scale.view(-1, 1) if scale.ndim < 2 else scale
    block = settings.get("weight_block_size") or map(ceil_div, values.shape, scale.shape)
    for axis, size in enumerate(block):
        scale = scale.repeat_interleave(size, axis).narrow(axis, 0, values.shape[axis])
    return values.float() * scale


def _by_groups(parts: dict[str, Tensor], settings: Fields) -> Tensor:
    """GPTQ packs a matrix along its inputs, and AWQ along its outputs. Both store it transposed."""
    bits, scales = settings.read("bits", int, 4), parts.pop("scales").float()
    values, zeros = parts.pop("qweight"), _unpacked(parts.pop("qzeros"), bits)
    if settings.get("quant_method") == "awq":
        values, zeros = (x.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1) for x in (_unpacked(values, bits), zeros))
    else:
        values, zeros = _unpacked(values.T, bits).T, zeros + (settings.get("checkpoint_format") != "gptq_v2")
    groups = parts.pop("g_idx", torch.arange(len(values)) * len(scales) // len(values)).long()
    return ((values - zeros[groups]) * scales[groups]).T


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Along the rows, the lowest bits first."""
    return ((words[..., None].int() >> torch.arange(0, 8 * words.itemsize, bits).int()) & (2**bits - 1)).flatten(1)
