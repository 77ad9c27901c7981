"""Finding the parts of any transformers model: its decoder, blocks, final norm, head, and a wrapper's towers."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fms_fsdp.backends.layers import with_forwards
from fms_fsdp.base.models.description import Head
from fms_fsdp.errors import UserError

# Logits so small that a cap leaves them alone, and so large that it gives itself.
TINY, HUGE = 2.0**-40, 2.0**60


def decoder_of(model: Any) -> Any:
    """The language model without its head."""
    inner = (model.get_decoder(), model.base_model, getattr(model, "model", None))
    decoder = next(part for part in inner if part is not model and isinstance(part, PreTrainedModel))
    return decoder if decoder.get_output_embeddings() is None else decoder_of(decoder)


def body_of(model: Any) -> Any:
    """All that comes before the head: the decoder, within its wrapper if it has one."""
    body = model.base_model
    return body if isinstance(body, PreTrainedModel) and body.get_output_embeddings() is None else decoder_of(model)


def blocks_of(model: Any) -> list[nn.Module]:
    layers = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", None)
    lists = (module for module in decoder_of(model).modules() if isinstance(module, nn.ModuleList))
    blocks = next((list(modules) for modules in lists if len(modules) == layers), None)
    if blocks is None:
        raise UserError(f"{model.name_or_path} is not one stack of blocks. Use a model of another architecture.")
    return blocks


def final_norm_of(model: Any) -> nn.Module | None:
    width = model.get_output_embeddings().weight.shape[1]
    norms = [module for module in decoder_of(model).children() if "Norm" in type(module).__name__]
    return next((norm for norm in reversed(norms) if all(len(p) == width for p in norm.parameters())), None)


def towers_of(model: Any) -> list[str]:
    """The names of the models for images and sound inside a multimodal wrapper."""
    decoder = decoder_of(model)
    return _outermost(
        name
        for name, module in model.named_modules()
        if isinstance(module, PreTrainedModel)
        and decoder not in module.modules()
        and module.config.model_type != decoder.config.model_type
    )


def placeholder_tokens(model: Any) -> set[int]:
    """Those that stand for an image or a sound. A wrapper treats them itself, and text has none."""
    names = (f"{medium}_token_{word}" for medium in ("image", "video", "audio") for word in ("id", "index"))
    return {token for name in names if isinstance(token := getattr(model.config, name, None), int)}


def outside_description(model: Any) -> list[str]:
    """The names of the modules with weights that a description does not need."""
    parts = [
        part for part in (model.get_input_embeddings(), final_norm_of(model), model.get_output_embeddings()) if part
    ]
    needed = {module for part in parts for module in part.modules()}
    return _outermost(
        name for name, module in model.named_modules() if needed.isdisjoint(module.modules()) and module.state_dict()
    )


def _outermost(names: Iterable[str]) -> list[str]:
    """`names` must list a module before those inside it, and those before the next one."""
    kept: list[str] = []
    for name in names:
        if not kept or not name.startswith(f"{kept[-1]}."):
            kept.append(name)
    return kept


def head_of(model: Any) -> Head:
    """Granite divides its logits, Cohere multiplies them and Gemma caps them, each by a setting of its own. So the
    scale and the cap are measured, in the model's own forward pass around stand-ins for its body and its head."""
    output = model.get_output_embeddings()
    scale, cap = 1.0, None
    ones = _BodyOutput(torch.ones(1, 1, 1, dtype=torch.float64))
    stand_ins: dict[nn.Module, Callable[..., Any]] = {
        body_of(model): lambda *_, **__: ones,
        decoder_of(model): lambda *_, **__: ones,
        output: lambda hidden: hidden.double() * torch.tensor([TINY, HUGE], dtype=torch.float64),
    }
    # A model that cannot run like this is taken to leave its logits alone, which the probe then checks.
    with suppress(AttributeError, TypeError, ValueError, RuntimeError), with_forwards(stand_ins), torch.no_grad():
        tokens = torch.zeros(1, 1, dtype=torch.long, device=output.weight.device)
        small, large = model(input_ids=tokens).logits.flatten().tolist()
        scale, cap = small / TINY, large if large < HUGE**0.5 else None
    return Head(output.weight.detach(), None if output.bias is None else output.bias.detach(), scale, cap)


class _BodyOutput:
    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        """Caches, attentions, router logits and whatever else a model passes on."""
        if name.startswith("_"):
            raise AttributeError(name)
