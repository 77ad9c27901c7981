"""Our decoder as the decoding method of transformers' `generate`: the same result, or an error that names why not."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin

from fms_fsdp.base.loading.probe import choose_path
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.models.static import StaticModel
from fms_fsdp.errors import UserError
from fms_fsdp.isolation import Turns
from speculator.decoding.decoder import Sampling, decode, speculative_strategy
from speculator.decoding.drafting import Strategy
from speculator.storage.locate import check_fit, find_speculator

NO_TOKEN = -1  # which no draft holds, so that a pass ends there
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CONTENTS = "_parameters", "_buffers", "_modules"


class GenerateHook:
    def __init__(self, speculator_path: str, tree_size: int | None) -> None:
        self.speculator_path, self.tree_size = speculator_path, tree_size
        self.ready: WeakKeyDictionary[nn.Module, tuple[Any, BaseModel, Strategy]] = WeakKeyDictionary()
        self.turns = Turns()
        _receive_every_argument()

    def __reduce__(self) -> tuple[Any, ...]:
        """Callers copy `generate`'s arguments. A copy makes its own decoder."""
        return GenerateHook, (self.speculator_path, self.tree_size)

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        **more: Any,
    ) -> Tensor:
        if refused := [*_unsupported_settings(generation_config, more), *_unsupported_inputs(model, input_ids, more)]:
            raise UserError(
                f"This decoder cannot take {', '.join(refused)}. It takes the tokens of one unpadded sequence, with no "
                "beams, and returns tokens alone. Leave that out, or call generate without custom_generate."
            )
        text = _Text(input_ids, logits_processor, stopping_criteria, generation_config.do_sample, more.get("streamer"))
        sampling = Sampling(generation_config.max_length - input_ids.shape[1])
        with self.turns.take():
            base, strategy = self._ready_for(model)
            for _ in decode(base, strategy, input_ids[0].tolist(), sampling, text.picker):
                if text.finished:
                    break
        if text.streamer is not None:
            text.streamer.end()
        if not text.finished:
            raise UserError(
                f"The text has reached the model's context of {base.context_length} tokens, where this decoder ends. "
                "Lower max_new_tokens or max_length."
            )
        return text.tokens.clone()  # which is no longer an inference tensor

    def _ready_for(self, model: Any) -> tuple[BaseModel, Strategy]:
        """We decode with a copy that has packed weights, so any change to the model calls for a new one."""
        state = _state_of(model)
        if model not in self.ready or self.ready[model][0] != state:
            self.ready.pop(model, None)
            base = choose_path(StaticModel.sharing_weights(model))
            base.end_tokens = frozenset()  # the stopping criteria decide
            speculator = find_speculator(self.speculator_path, base)
            check_fit(speculator, base)
            self.ready[model] = state, base, speculative_strategy(base, speculator.drafter, self.tree_size)
        return self.ready[model][1:]


@dataclass
class _Text:
    """Grows as in transformers' own loop: processors, criteria, streamer and random state see the same calls."""

    tokens: Tensor
    processors: Any
    criteria: Any
    sampled: bool | None
    streamer: Any
    finished: bool = False

    def picker(self, logits: Tensor, positions: list[int]) -> Callable[[int], int]:
        return lambda node: self._extend(logits[node])

    def _extend(self, logits: Tensor) -> int:
        if self.finished:
            return NO_TOKEN
        scores = self.processors(self.tokens, logits[None].to(self.tokens.device, torch.float32, copy=True))
        token = scores.softmax(-1).multinomial(1)[:, 0] if self.sampled else scores.argmax(-1)
        self.tokens = torch.cat([self.tokens, token[:, None]], dim=1)
        self.finished = bool(self.criteria(self.tokens, None).all())
        if self.streamer is not None:
            self.streamer.put(token.cpu())
        return int(token)


@cache
def _receive_every_argument() -> None:
    """transformers drops `streamer`, `tokenizer` and the like on their way to a custom method, with no word.

    Have it treat ours as it treats its own, and tell it what else the caller gave. Other calls are as they were.
    """
    stock = GenerationMixin._extract_generation_mode_kwargs

    def extract(model: Any, custom_generate: Any, kwargs: dict[str, Any], *others: Any, **named: Any) -> dict[str, Any]:
        if not isinstance(custom_generate, GenerateHook):
            return stock(model, custom_generate, kwargs, *others, **named)
        return stock(model, None, kwargs, *others, **named) | {"given": dict(kwargs)}

    GenerationMixin._extract_generation_mode_kwargs = extract  # type: ignore[method-assign, assignment]


def _unsupported_settings(config: GenerationConfig, more: dict[str, Any]) -> Iterator[str]:
    settings = vars(config) | {name: more.get(name) for name in ("assistant_model", "synced_gpus")}
    yield from (name for name in ("num_beams", "num_return_sequences") if (settings[name] or 1) > 1)
    names = ["return_dict_in_generate", "synced_gpus", "is_assistant", "assistant_ensemble_weight"]
    names += ["constraints", "force_words_ids", "dola_layers"]
    # Another drafter changes no greedy text, but it changes which random numbers go to which token.
    drafters = ["assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp"]
    names += drafters if config.do_sample else ["penalty_alpha"]
    yield from (name for name in names if settings.get(name))
    if config.cache_implementation == "quantized":
        yield "cache_implementation='quantized'"


def _unsupported_inputs(model: Any, input_ids: Tensor, more: dict[str, Any]) -> Iterator[str]:
    """Of the model's inputs beside the tokens, only those pass that say what it would assume anyway."""
    assumed: dict[str, Any] = {"position_ids": torch.arange(input_ids.shape[1]), "mm_token_type_ids": 0}
    if model.config.get_text_config() is not model.config:  # where the type tells text from images
        assumed["token_type_ids"] = 0
    known = {*vars(GenerationConfig()), "input_ids", "attention_mask", "logits_to_keep"}
    for name, value in more.get("given", {}).items():
        if name in known or value is None:
            continue
        if name not in assumed or not (value.cpu() == assumed[name]).all():
            yield name
    if more.get("attention_mask") is not None and not more["attention_mask"].all():
        yield "an attention_mask with padding"
    if torch.is_autocast_enabled(model.device.type) and torch.get_autocast_dtype(model.device.type) != model.dtype:
        yield "torch.autocast to another dtype than the model's"
    if len(input_ids) > 1:
        yield f"a batch of {len(input_ids)} input_ids"


def _state_of(model: Any) -> list[Any]:
    """Differs after any change of a weight, a module, a hook or a setting. It costs about two decoding steps.

    torch's version counters would be cheaper, but an edit through `.data` leaves them as they are.
    """
    sums = [part.to(model.device) for weight in (*model.parameters(), *model.buffers()) for part in _row_sums(weight)]
    settings = [
        (id(module), name, repr(value))
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, bool | int | float | str | list | dict) and name not in _CONTENTS
    ]
    return [torch.cat(sums).cpu().numpy().tobytes(), settings, model.config.to_dict()]


def _row_sums(weight: Tensor) -> Iterator[Tensor]:
    """As bytes. A sum of bits shows the smallest edit, and a weighted sum shows one of order, sign or scale."""
    rows = torch.atleast_2d(weight.detach()).flatten(0, -2)
    bits = rows.view(_INTEGERS[rows.element_size()])
    yield bits.sum(1, dtype=bits.dtype).view(torch.uint8)
    if rows.is_floating_point() and rows.element_size() > 1:
        yield (rows @ torch.arange(1, rows.shape[1] + 1, device=rows.device).sin().to(rows.dtype)).view(torch.uint8)
