"""Quantized checkpoints, written by each format's own formula."""

import json
from pathlib import Path

import torch
from agreement import TEXT, assert_close, load, plain_pass
from safetensors.torch import save_file

from fms_fsdp.base.loading.load import load_description
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.base.trace import FINAL
from fms_fsdp.mesh import World

FP8 = torch.float8_e4m3fn


def in_fp8_blocks(weight):
    blocks = weight.unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    rounded = (blocks / scale).to(FP8)
    return {"weight": rounded.view(weight.shape), "weight_scale_inv": scale[:, 0, :, 0]}, rounded.float() * scale


def in_fp8_rows(weight):
    scale = weight.abs().amax(1, keepdim=True) / 448
    rounded = (weight / scale).to(FP8)
    return {"weight": rounded, "weight_scale": scale}, rounded.float() * scale


def four_bits(weight):
    """Codes from 0 to 15, a scale for each 32 of them, and the weights that they stand for."""
    groups = weight.unflatten(1, (-1, 32))
    scale = (groups.abs().amax(2, keepdim=True) / 7).bfloat16().float()
    rounded = (groups / scale).round()
    return (rounded.long() + 8).view(weight.shape), scale[..., 0], rounded * scale


def packed(codes, order=(0, 1, 2, 3, 4, 5, 6, 7)):
    return (codes.unflatten(1, (-1, 8))[..., order] << 4 * torch.arange(8)).sum(2).int()


def in_int4_groups(weight):
    codes, scale, rounded = four_bits(weight)
    return {"weight_packed": packed(codes), "weight_scale": scale, "weight_shape": torch.tensor(weight.shape)}, rounded


def as_gptq(weight):
    codes, scale, rounded = four_bits(weight)
    zeros, groups = packed(torch.full(scale.T.shape, 7)), torch.arange(weight.shape[1]).int() // 32
    return {"qweight": packed(codes).T, "scales": scale.T.half(), "qzeros": zeros, "g_idx": groups}, rounded


def as_awq(weight):
    codes, scale, rounded = four_bits(weight)
    weights, zeros = packed(codes.T, (0, 2, 4, 6, 1, 3, 5, 7)), packed(torch.full(scale.T.shape, 8))
    return {"qweight": weights, "scales": scale.T.half(), "qzeros": zeros}, rounded


def compressed(layout, **weights):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"all": {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}},
    }


FORMATS = {
    "fp8": (in_fp8_blocks, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}),
    "compressed-fp8": (in_fp8_rows, compressed("float-quantized", num_bits=8, type="float", strategy="channel")),
    "compressed-int4": (
        in_int4_groups,
        compressed("pack-quantized", num_bits=4, type="int", strategy="group", group_size=32),
    ),
}


def save_quantized(folder, stock, kind):
    """Over a saved copy of `stock`, whose own weights become the rounded ones."""
    quantize, settings = FORMATS[kind]
    tensors = {}
    for name, weight in stock.requires_grad_(False).named_parameters():
        if name.endswith("proj.weight"):
            stored, rounded = quantize(weight)
            weight.copy_(rounded.view(weight.shape))
            tensors |= {name.removesuffix("weight") + key: value.contiguous() for key, value in stored.items()}
        else:
            tensors[name] = weight
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    return declare(folder, settings)


def declare(folder, settings):
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))
    return folder


def assert_is(name, stock):
    base, described = load(name), load_description(BaseOptions(str(name), base_dtype="fp32"), World())
    final = base.run(torch.tensor([TEXT[:20]]), torch.arange(20)[None])[FINAL][0]
    assert base.fast_path
    for logits in base.logits(final), described.head(final):
        assert_close(logits, plain_pass(stock, TEXT[:20])[0])
    torch.testing.assert_close(described.embedding, stock.get_input_embeddings().weight)
