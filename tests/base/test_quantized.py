"""Quantized checkpoints are the model that their numbers stand for. Each format is written here by its formula."""

from importlib.util import find_spec
from pathlib import Path

import gguf
import pytest
import torch
from agreement import load
from quantizing import FORMATS, as_awq, as_gptq, assert_is, declare, save_quantized
from safetensors.torch import save_file
from tiny import save_tiny, tiny_model, tiny_tokenizer

from fms_fsdp.base.loading import quantized
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.base.parallel.layout import check_layout
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from fms_fsdp.options import parse
from speculator.export.gguf.writing import write_base
from speculator.settings.train import TrainConfig
from speculator.training.plan.estimate import BASE, Estimate

if find_spec("gptqmodel"):  # no extra of ours, since it needs a newer torch than we do
    FORMATS["gptq"] = as_gptq, {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
    FORMATS["awq"] = as_awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_quantized_checkpoint_gives_the_logits_of_its_rounded_weights(tmp_path, kind):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "initializer_range": 0.08}
    stock = tiny_model(**sizes)
    assert_is(save_quantized(save_tiny(tmp_path, **sizes), stock, kind), stock)


def test_mxfp4_experts(tmp_path):
    changes = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
    stock = tiny_model("gpt_oss", **changes).requires_grad_(False)
    tensors, values = stock.state_dict(), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        weight = tensors.pop(name).transpose(1, 2)
        codes = torch.randint(16, weight.shape).unflatten(2, (-1, 32))
        exponents = torch.randint(121, 124, codes.shape[:-1])
        weight.copy_((torch.cat([values, -values])[codes] * 2.0 ** (exponents[..., None] - 127)).flatten(2))
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        tensors[f"{name}_scales"] = exponents.byte()
    save_file(tensors, Path(save_tiny(tmp_path, "gpt_oss", **changes), "model.safetensors"), {"format": "pt"})
    assert_is(declare(tmp_path, {"quant_method": "mxfp4"}), stock)


def test_a_gguf_file(tmp_path):
    stock, kind = tiny_model().requires_grad_(False), gguf.GGMLQuantizationType.Q8_0
    for weight in (weight for weight in stock.parameters() if weight.dim() == 2):
        weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))

    source, tokenizer = save_tiny(tmp_path / "source"), tiny_tokenizer()
    tokenizer.add_tokens(["[PAD]", "[PAD][PAD]"])  # for the one merge that the file must have
    write_base(source, tokenizer, tmp_path / "model.gguf", "Q8_0")
    assert_is(tmp_path / "model.gguf", stock)


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"quant_method": "gptq", "bits": 4}, "pip install gptqmodel optimum"),
        ({"quant_method": "awq", "bits": 4}, "pip install gptqmodel"),
        (FORMATS["compressed-fp8"][1], "pip install compressed-tensors"),
        ({"quant_method": "gptq", "bits": 4, "lm_head": True}, "LM head.*quantized from"),
        ({"quant_method": "exl2"}, "exl2.*cannot load.*quantized from"),
        ({"quant_method": "eetq"}, "eetq.*quantized from"),
    ],
)
def test_a_format_that_cannot_load_here_is_named_with_its_cure(tmp_path, monkeypatch, settings, cure):
    monkeypatch.setattr(quantized, "find_spec", lambda name: name == "accelerate")
    with pytest.raises(UserError, match=cure):
        load(declare(save_tiny(tmp_path), settings))


def test_weights_that_stay_packed_are_not_sharded():
    config = tiny_model().config
    config.quantization_config = {"quant_method": "gptq", "bits": 4}
    check_layout(BaseOptions("", sharding_strategy="hsdp"), config, 1, 1)
    with pytest.raises(UserError, match=r"gptq weights stay packed.*ddp"):
        check_layout(BaseOptions("", sharding_strategy="fsdp"), config, 2, 2)


def test_the_estimate_counts_weights_that_stay_packed_at_their_bits(tmp_path, monkeypatch):
    def base_bytes():
        settings = parse(TrainConfig, {"model_path": str(tmp_path), "base_dtype": "bf16"})
        return Estimate(settings, World(torch.device("cuda")), 80e9).held()[BASE]

    monkeypatch.setattr(quantized, "find_spec", lambda name: True)
    save_tiny(tmp_path)
    plain, in_blocks = base_bytes(), sum(weight.numel() for weight in tiny_model().model.layers.parameters())
    declare(tmp_path, {"quant_method": "gptq", "bits": 4})
    assert plain - base_bytes() == pytest.approx(1.5 * in_blocks, rel=0.05)
