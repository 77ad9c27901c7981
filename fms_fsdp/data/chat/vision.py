"""An image's part of a prompt, as the model's own processor makes it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.images import Image
from fms_fsdp.data.stream.images import FEWEST_TOKENS, STORE, tokens_for

KEPT_SIZES = 4096


def _blind() -> tuple[Any, int]:
    raise BadRow("has an image, and the model reads none")


class Vision:
    def __init__(self, load: Callable[[], tuple[Any, int]] = _blind, kwargs: dict[str, Any] | None = None) -> None:
        """`load` gives the processor and the placeholder token, and is called when the first image comes."""
        self._load, self.kwargs = load, kwargs or {}
        self._by_size: dict[tuple[int, int], tuple[str, int]] = {}

    @cached_property
    def _loaded(self) -> tuple[Any, int]:
        return self._load()

    def inputs(self, pixels: Any, then: str = "") -> dict[str, Any]:
        """The model's arguments for this image, and any text after it."""
        processor = self._loaded[0]
        text, settings = processor.image_token + then, {"add_special_tokens": False, "return_tensors": "pt"}
        try:
            return dict(processor(text=[text], images=[[pixels]], **settings, **self.kwargs))
        except (ValueError, TypeError) as error:
            raise BadRow("has an image that the model's processor refuses", error) from None

    def expanded(self, text: str, images: Sequence[Image]) -> str:
        """A rendered chat, where the template has left one mark for each image."""
        start, *rest = text.split(self._loaded[0].image_token)
        if len(rest) > len(images):
            raise BadRow("has images, and the model's mark for one in its text", self._loaded[0].image_token)
        if len(rest) < len(images):
            raise BadRow("has an image that the chat template leaves out: give the processor's as --chat_template")
        return start + "".join(self._expansion(image)[0] + after for image, after in zip(images, rest))

    def keyed(self, tokens: Any, images: Sequence[Image]) -> np.ndarray:
        """The tokens of such a text, or of its first turns, with each image's own in place of its placeholders."""
        tokens, placeholder = np.array(tokens, np.int32), self._loaded[1]
        places, counts = np.flatnonzero(tokens == placeholder), [self._expansion(image)[1] for image in images]
        if len(places) not in accumulate(counts, initial=0):
            raise BadRow("has images, and the model's token for one in its text")
        own = [x for image, count in zip(images, counts) for x in tokens_for(STORE.add(image), placeholder, count)]
        tokens[places] = own[: len(places)]
        return tokens

    def _expansion(self, image: Image) -> tuple[str, int]:
        """Its text, and the placeholders in that. They follow from its size."""
        if (size := image.size) not in self._by_size:
            if len(self._by_size) >= KEPT_SIZES:
                self._by_size.clear()
            (processor, placeholder), ids = self._loaded, self.inputs(image.pixels())["input_ids"][0]
            if (count := int((ids == placeholder).sum())) < FEWEST_TOKENS:
                raise BadRow(f"has an image of under {FEWEST_TOKENS} tokens")
            self._by_size[size] = processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False), count
        return self._by_size[size]
