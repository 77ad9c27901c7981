"""A model's own multi-token prediction head (DeepSeek-V3, arXiv 2412.19437): one more layer of its architecture.

Engines give it the model's final state and the next token, and then run it on its own normed outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from fms_fsdp.backends.devices import upload
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.trace import FINAL, Trace
from fms_fsdp.errors import UserError
from speculator.drafters import FROM_SCRATCH
from speculator.drafters.draft_cache import DraftCache
from speculator.drafters.interface import Anchors, Drafter, FamilyShape, State
from speculator.drafters.layers.attention import Visibility
from speculator.drafters.mtp.base_layer import DraftAttention, config_values, new_layer, new_norm, new_rotary, run_layer
from speculator.drafters.mtp.checkpoint import StoredHead, find_head
from speculator.settings.drafter import DrafterSettings

BORROWED = "vocabulary", "embedding", "head"


@dataclass(frozen=True, kw_only=True)
class MTPShape(FamilyShape):
    architecture: dict[str, Any]  # the base model's config
    freeze_experts: bool = False

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"freeze_experts": self.freeze_experts}


class MTP(Drafter):
    Shape = MTPShape
    learning_rate = 1e-4
    reduces_vocabulary = False  # engines give it the model's own LM head
    aux_layers = (FINAL,)

    embedding: Tensor
    head: Tensor

    def __init__(self, shape: MTPShape) -> None:
        super().__init__(shape)
        for name in "embedding", "head":
            self.register_buffer(name, torch.empty(shape.vocab_size, shape.width))
        self.enorm, self.hnorm, self.norm = (new_norm(shape.architecture) for _ in range(3))
        self.eh_proj = nn.Linear(2 * shape.width, shape.width, bias=False)
        self.layer = new_layer(shape.architecture)
        self.rotary = new_rotary(shape.architecture)
        if shape.freeze_experts:
            _freeze_experts(self.layer)
        routed = shape.architecture.get("num_experts_per_tok", 1)
        stacks = [weight for weight in self.parameters() if weight.ndim == 3]
        self.idle_parameters = sum(stack.shape[1:].numel() * (len(stack) - routed) for stack in stacks)

    @classmethod
    def shape_for(cls, config: Any, settings: DrafterSettings) -> MTPShape:
        return MTPShape(
            **settings.common(config),
            width=config.hidden_size,
            architecture=config_values(config),
            freeze_experts=settings.freeze_experts,
        )

    @classmethod
    def check_model(cls, model: str, config: Any) -> None:
        stored = stored_head(model)
        try:
            with torch.device("meta"):
                drafter = cls(cls.shape_for(config, DrafterSettings()))
                cache, features = DraftCache(), torch.zeros(1, config.hidden_size)
                cache.move_to(2, features)
                drafter.begin(cache, torch.zeros(2, dtype=torch.long), features)
        except Exception as error:  # another architecture's code may raise any kind
            raise stored.unusable(f"is a {config.model_type} layer that cannot be run here ({error})") from None
        stored.read(drafter.own_weights())

    @classmethod
    def pretrained(cls, base: BaseDescription, shape: MTPShape) -> Self | None:
        stored = find_head(base.name)
        return cls.read(stored, base, shape) if stored else None

    @classmethod
    def read(cls, stored: StoredHead, base: BaseDescription, shape: MTPShape) -> Self:
        """On the base model's device."""
        with torch.device("meta"):
            drafter = cls(shape)
        weights = {}
        for name, blank in drafter.own_weights().items():
            frozen = shape.freeze_experts and blank.ndim == 3
            dtype = base.embedding.dtype if frozen else torch.float32
            weights[name] = torch.empty(blank.shape, dtype=dtype, device=base.device)
        stored.read(weights)
        vocabulary = torch.arange(shape.vocab_size, device=base.device)
        drafter.load_state_dict(weights | {"vocabulary": vocabulary}, strict=False, assign=True)
        return drafter.initialize(base.embedding, base.head.weight).to(base.device)

    def initialize(self, embedding: Tensor, head: Tensor) -> Self:
        self.embedding, self.head = embedding.detach(), head.detach()
        return self

    def tuning_rate(self) -> float:
        return self.peak_rate()  # it never has other weights than trained ones

    def own_weights(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.state_dict().items() if name not in BORROWED}

    def heads(self) -> list[Tensor]:
        return [self.head]

    def unroll(self, trace: Trace, anchors: Anchors) -> Tensor:
        tokens, visible = upload(trace.tokens, anchors.positions.device), Visibility(trace, anchors.positions)
        # Every position is a key, but only the anchors go through the rest of the layer.
        positions, text = visible.positions, DraftAttention(None, None, visible, anchors=anchors)
        outputs = [anchors.pick(self._step(self.features(trace.states), tokens.roll(-1, dims=1), positions, text))]
        paths = DraftAttention(text.shared, _no_keys(text.shared, anchors.positions.shape[1]), visible)
        for depth in range(1, anchors.tokens.shape[-1]):
            outputs.append(self._step(outputs[-1], anchors.tokens[..., depth], anchors.pick(positions) + depth, paths))
        return torch.stack(outputs, dim=2)

    def begin(self, cache: DraftCache, tokens: Tensor, features: Tensor) -> State:
        text = DraftAttention(None, None, cache.up_to(cache.anchors), partial(cache.write, 0, cache.anchors))
        output = self._step(features[None], tokens[None, 1:], cache.anchors, text)
        return {"output": output[:, -1], "own": _no_keys(text.shared, 1)[0]}

    def advance(self, cache: DraftCache, state: State, tokens: Tensor, depth: int) -> State:
        last = cache.anchors[:, -1:]
        positions = (last + depth).expand(1, len(tokens))
        paths = DraftAttention(cache.read(0), state["own"][None], cache.up_to(last))
        output = self._step(state["output"][None], tokens[None], positions, paths)
        return {"output": output[0], "own": paths.own[0]}

    def _step(self, hidden: Tensor, tokens: Tensor, positions: Tensor, attention: DraftAttention) -> Tensor:
        inputs = torch.cat([self.enorm(self.embedding[tokens].to(hidden.dtype)), self.hnorm(hidden)], dim=-1)
        return self.norm(run_layer(self.layer, self.rotary, self.eh_proj(inputs), positions, attention))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """RoPE's frequencies and the router's biases stay float32 whatever the drafter is cast to, as in engines."""
        vectors = [
            (module, name, buffer)
            for module in self.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.ndim == 1
        ]
        super()._apply(fn, recurse)
        for module, name, exact in vectors:
            if (cast := getattr(module, name)).dtype != exact.dtype:
                setattr(module, name, exact.to(cast.device))
        return self


def stored_head(model: str) -> StoredHead:
    if stored := find_head(model):
        return stored
    *others, last = (f"--drafter={name}" for name in FROM_SCRATCH)
    raise UserError(
        f"The checkpoint of {model} has no MTP head in the layout of Qwen, DeepSeek or GLM. Give one that has, in "
        f"safetensors (some copies drop it), or train a new drafter with {', '.join(others)} or {last}."
    )


def _no_keys(shared: Tensor, paths: int) -> Tensor:
    return shared.new_empty(len(shared), paths, 0, *shared.shape[2:])


def _freeze_experts(layer: nn.Module) -> None:
    """As buffers, they have no gradient, no optimizer state and no float32 copy."""
    stacks = [(name.rpartition("."), weight) for name, weight in layer.named_parameters() if weight.ndim == 3]
    if not stacks:
        raise UserError("This model's MTP head has no experts. Leave out --freeze_experts.")
    for (owner, _, name), weight in stacks:
        experts = layer.get_submodule(owner)
        delattr(experts, name)
        experts.register_buffer(name, weight.detach().bfloat16())
