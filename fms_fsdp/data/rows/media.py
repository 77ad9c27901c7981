"""Where a chat's images are: in parts of its messages, or in a column of their own."""

import re
from typing import Any

from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.images import Image
from fms_fsdp.data.rows.examples import Message
from fms_fsdp.data.rows.values import as_fields, first, unquoted

IMAGES = "images", "image"
IMAGE_PARTS = "image", "image_url", "input_image"
_SOURCES = "bytes", "data", "base64", "image_url", "source", "image", "url", "path"
# As LLaVA and LLaMA-Factory mark an image's place. The line end belongs to the mark.
_MARK = re.compile(r"<image>\n?|\n<image>$")
_DEEPEST = 3


def image_in(value: Any) -> Image:
    """Of a part of OpenAI's, Anthropic's or transformers', or of a cell."""
    for _ in range(_DEEPEST):
        value = first(as_fields(value), *_SOURCES) if isinstance(value, dict) else value
    if not isinstance(value, str | bytes | None):
        raise BadRow("has a value of the wrong type", f"{type(value).__name__} where an image belongs")
    return Image(value.strip() if isinstance(value, str) else value)


def images_in(cell: Any) -> list[Image]:
    cell = unquoted(cell)
    return [image_in(value) for value in (cell if isinstance(cell, list) else [cell]) if value]


def with_media(message: Message, media: list[str | Image]) -> Message:
    if message["role"] == "assistant":
        raise BadRow("has an image in an answer")
    media = [part for part in media if part != ""]
    return message | {"content": "\n".join(part for part in media if isinstance(part, str)), "media": media}


def with_images(messages: list[Message], images: list[Image]) -> list[Message]:
    """A column's images go to the parts that lack one, to the marks in the text, or else before the first question."""
    empty = [x for m in messages for x in m.get("media", ()) if isinstance(x, Image) and not x.source]
    asked = [turn for turn, m in enumerate(messages) if m["role"] != "assistant" and "media" not in m]
    texts = {turn: _MARK.split(messages[turn]["content"]) for turn in asked}
    if (places := len(empty) or sum(len(own) - 1 for own in texts.values())) not in (0, len(images)):
        raise BadRow("has another number of images than places for them", f"{len(images)} for {places}")
    if empty:
        for part, image in zip(empty, images):
            part.source = image.source
        return messages
    left, placed = iter(images), list(messages)
    for turn, (start, *rest) in texts.items():
        if rest:
            placed[turn] = with_media(messages[turn], [start, *(x for text in rest for x in (next(left), text))])
    if not places and (turn := next((turn for turn in asked if messages[turn]["role"] == "user"), -1)) >= 0:
        placed[turn] = with_media(messages[turn], [*images, messages[turn]["content"]])
    return placed
