"""What the parts of the benchmark share: the device, the model in its forms, and the prompts."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from fms_fsdp.backends.devices import fast_dtype
from fms_fsdp.base.loading.pretrained import load_model, load_tokenizer
from fms_fsdp.base.models.static import StaticModel
from fms_fsdp.data.prompts import Prompt, read_prompts
from fms_fsdp.mesh import World
from fms_fsdp.options import parse
from speculator.settings.train import TrainConfig
from speculator.training.plan.recipes import with_defaults

RANDOM = "random-8b"
LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


@dataclass
class Setting:
    model_path: str
    device: torch.device
    folder: Path
    prompts_path: str

    def load(self, name: str, dtype: torch.dtype) -> Any:
        """A stock transformers model."""
        if name != RANDOM:
            return load_model(name, dtype).to(self.device).requires_grad_(False)
        with self.device:
            return AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_8B), dtype=dtype).eval().requires_grad_(False)

    @cached_property
    def tokenizer(self) -> Any:
        return None if self.model_path == RANDOM else load_tokenizer(self.model_path)

    @cached_property
    def stock(self) -> Any:
        return self.load(self.model_path, fast_dtype(self.device))

    @cached_property
    def base(self) -> StaticModel:
        """As training runs it."""
        base = StaticModel.sharing_weights(self.stock, self.tokenizer)
        base.compile()
        return base

    @cached_property
    def decoding_stock(self) -> Any:
        return self.load(self.model_path, torch.float32) if self.device.type == "cpu" else self.stock

    @cached_property
    def decoding_base(self) -> StaticModel:
        if self.device.type == "cuda":
            return self.base
        return StaticModel.sharing_weights(self.decoding_stock, self.tokenizer)

    @cached_property
    def prompts(self) -> list[Prompt]:
        return read_prompts(self.prompts_path)

    @cached_property
    def prompt_tokens(self) -> list[list[int]]:
        return [prompt.tokens(self.tokenizer) for prompt in self.prompts]

    def config(self, **flags: Any) -> TrainConfig:
        """The settings of a run on this device with these flags."""
        return with_defaults(parse(TrainConfig, {"model_path": self.model_path, **flags}), World(self.device))
