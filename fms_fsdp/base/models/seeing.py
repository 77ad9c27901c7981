"""The model for texts with images: its decoder inside transformers' own wrapper, on the general path.

The wrapper does all that is particular to a model, such as feeding image features to later layers or letting an image's
tokens see each other. For that it needs an image whole, so a prompt is never run in parts.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fms_fsdp.backends.devices import upload
from fms_fsdp.base.models.general import CACHE_NAMES, GeneralModel
from fms_fsdp.base.models.general_cache import Batch, GeneralCache
from fms_fsdp.base.models.image_features import Features, joined
from fms_fsdp.base.models.interface import Layout, States
from fms_fsdp.data.stream.images import keys_in, with_placeholders

TOKEN_TYPES = "token_type_ids", "mm_token_type_ids"


class SeeingModel(GeneralModel):
    splits_prompts = refills = False

    def __init__(self, text: GeneralModel, body: Any, features: Features, layout: Layout) -> None:
        """`body` is the wrapper without its head, around the decoder of `text`."""
        super().__init__(text.name, text.model, text.tokenizer, layout)
        self.body, self.features, self.kernels = body, features, text.kernels
        self.embedding, self.head, self.fingerprint = text.embedding, text.head, text.fingerprint
        self._parameters = inspect.signature(type(body).forward).parameters
        self._cache_name = next(name for name in CACHE_NAMES if name in self._parameters)
        self._takes_positions = True

    @property
    def continues_cache(self) -> bool:  # type: ignore[override]
        return False

    def encode_images(self, prompt: Sequence[int]) -> None:
        for key in keys_in(torch.tensor(prompt)):
            self.features[key]

    def stock_generate(self, *_: Any, **__: Any) -> None:  # type: ignore[override]
        """It would encode the images each time, which our passes do not."""

    def _positions(self, positions: Tensor, batch: Batch, cache: GeneralCache) -> Tensor:
        """Under multi-axis RoPE an image takes fewer positions than tokens, and all that follows it moves up."""
        positions = super()._positions(positions, batch, cache)
        if not self.features.has_axes:
            return positions
        history = cache.tokens[batch.index(self.device), batch.start : batch.length]
        spared = [sum(self.features.spared(key) for key in keys_in(row)) for row in history.cpu()]
        return positions - upload(torch.tensor(spared), self.device)[:, None]

    def _pass(self, tokens: Tensor, layers: set[int], **arguments: Any) -> tuple[States, Any]:
        """A pass with images is the first of its rows."""
        if not (keys := keys_in(tokens.cpu())):
            return super()._pass(tokens, layers, **arguments)
        images, is_image, plain = joined([self.features[key] for key in keys]), tokens < 0, with_placeholders(tokens)
        # A placeholder that stands for no image, as one that the model wrote, would take another's features.
        plain = plain * (is_image | (plain != -2 - tokens[is_image].max()))
        types = {name: is_image.long() for name in TOKEN_TYPES if name in self._parameters}
        if self.features.has_axes:
            mask = arguments.get("attention_mask")
            arguments["position_ids"] = self.features.rope_index(plain, is_image, images["sizes"], mask)[0]
        return super()._pass(plain, layers, **arguments, **types, mm_encoder_outputs={"image": images["output"]})
