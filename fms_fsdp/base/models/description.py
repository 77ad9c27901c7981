"""All of the base model that a learner needs, which is all but its blocks."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fms_fsdp.base.loading.files import ModelFiles
from fms_fsdp.base.loading.fingerprint import model_fingerprint


@dataclass(frozen=True)
class Head:
    """The LM head, whole on every rank, with whatever the model does to its logits."""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.finish(F.linear(hidden.to(self.weight.dtype), self.weight, self.bias))

    def finish(self, logits: Tensor) -> Tensor:
        logits = logits.float() if self.scale == 1 else logits.float() * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    def restrict(self, vocabulary: Tensor) -> "Head":
        return Head(self.weight[vocabulary], None if self.bias is None else self.bias[vocabulary], self.scale, self.cap)


@dataclass(eq=False)
class BaseDescription:
    name: str  # a hub name or an absolute path
    config: Any  # transformers' config of the text model
    tokenizer: Any
    end_tokens: frozenset[int]
    embedding: Tensor  # whole on every rank
    head: Head
    final_norm: nn.Module | None = None  # between the last block and the head

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def context_length(self) -> int:
        return getattr(self.config, "max_position_embeddings", None) or 2**31

    @cached_property
    def fingerprint(self) -> str:
        return model_fingerprint(self.name)

    @cached_property
    def config_fingerprint(self) -> str:
        """The same weights give other states under another config, such as one with YaRN switched on."""
        files = ModelFiles.named(self.name)
        path = ModelFiles.named(files.adapted_model() or self.name).find("config.json")
        values = json.loads(path.read_bytes()) if path else {}  # a GGUF file holds its own
        values = {key: value for key, value in values.items() if key not in ("_name_or_path", "transformers_version")}
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]
