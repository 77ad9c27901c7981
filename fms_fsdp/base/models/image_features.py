"""What a model's vision tower makes of each image. That is computed once, and kept beside the image or in memory."""

import inspect
import shutil
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from fms_fsdp.data.chat.vision import Vision
from fms_fsdp.data.read.images import Image
from fms_fsdp.data.stream.images import STORE
from fms_fsdp.folders import replacing_file

# By their places in a nest: `output.*` is the tower's, `sizes.*` the processor's account of the image, and `spared` how
# many fewer positions than tokens it takes.
Encoded = dict[str, Tensor]
# Past these an image is encoded again when it comes again.
IN_MEMORY, ON_DISK = 1e9, 20e9
_UNUSED = "last_hidden_state", "hidden_states", "attentions"


class Features:
    def __init__(self, body: Any, vision: Vision, identity: str) -> None:
        """`identity` stands for all that they depend on, besides the image."""
        self._body, self.vision, self._identity = body, vision, identity
        self._recent: OrderedDict[int, Encoded] = OrderedDict()
        self._spared: dict[int, int] = {}
        self._written, self.has_axes = 0, hasattr(body, "get_rope_index")

    def __getitem__(self, key: int) -> Encoded:
        if key not in self._recent:
            path = (image := STORE.path(key)) and image.with_suffix(f".{self._identity}.safetensors")
            self._recent[key] = self._stored(path) or self._kept(self._encoded(key), path)
            while len(self._recent) > 1 and sum(map(_size, self._recent.values())) > IN_MEMORY:
                self._recent.popitem(last=False)
        self._recent.move_to_end(key)
        return self._recent[key]

    def spared(self, key: int) -> int:
        """Each decoding pass asks, so these outlast the features."""
        if key not in self._spared:
            self._spared[key] = int(self[key]["spared"])
        return self._spared[key]

    def inputs(self, pixels: Any, then: str = "") -> dict[str, Tensor]:
        """The processor's, on the device."""
        given, body = self.vision.inputs(pixels, then), self._body
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        return {name: x.to(body.device, body.dtype if x.is_floating_point() else None) for name, x in tensors.items()}

    def rope_index(self, tokens: Tensor, is_image: Tensor, sizes: Any, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The positions on each axis, and by how much each row's next one lies past its count of tokens."""
        types = is_image.int()
        return self._body.get_rope_index(tokens, mm_token_type_ids=types, attention_mask=mask, **vars(sizes))

    @torch.no_grad()
    def _encoded(self, key: int) -> Encoded:
        inputs, encode = self.inputs(Image(STORE[key]).pixels()), self._body.get_image_features
        wanted = inspect.signature(encode).parameters
        output = encode(**{name: x for name, x in inputs.items() if name in wanted}, return_dict=True)
        encoded = _flat({"output": {name: x for name, x in output.items() if name not in _UNUSED}})
        if self.has_axes:
            sizes = {name: x for name, x in inputs.items() if name.startswith("image_")}
            past = self.rope_index(inputs["input_ids"], inputs["mm_token_type_ids"], SimpleNamespace(**sizes), None)[1]
            encoded |= _flat({"sizes": sizes, "spared": -past.flatten().cpu()})
        return encoded

    def _stored(self, path: Path | None) -> Encoded | None:
        with suppress(OSError, SafetensorError):
            if path and path.exists():
                return {name: x if name == "spared" else x.to(self._body.device) for name, x in load_file(path).items()}
        return None

    def _kept(self, encoded: Encoded, path: Path | None) -> Encoded:
        with suppress(OSError, SafetensorError):  # the folder may be another user's
            if path and self._written < min(ON_DISK, shutil.disk_usage(path.parent).free):
                with replacing_file(path) as partial:
                    save_file({name: x.cpu().clone().contiguous() for name, x in encoded.items()}, partial)
                self._written += _size(encoded)
        return encoded


def joined(images: list[Encoded]) -> dict[str, Any]:
    """As the tower and the processor give them for all these together."""
    nests = [_nested(each) for each in images]
    parts = nests[0].keys() - {"spared"}
    return {
        part: SimpleNamespace(**{x: _join([nest[part][x] for nest in nests]) for x in nests[0][part]}) for part in parts
    }


def _join(values: list[Any]) -> Any:
    """A list of tensors has one for each image, and a list of lists has such a list for each layer."""
    if isinstance(values[0], Tensor):
        return torch.cat(values)
    lists = [[value[str(place)] for place in range(len(value))] for value in values]
    return (
        [x for each in lists for x in each] if isinstance(lists[0][0], Tensor) else [_join([*x]) for x in zip(*lists)]
    )


def _flat(nest: Any, name: str = "") -> Encoded:
    if isinstance(nest, Tensor):
        return {name: nest}
    items = nest.items() if isinstance(nest, dict) else enumerate(nest)
    return {path: x for key, value in items for path, x in _flat(value, f"{name}.{key}".lstrip(".")).items()}


def _nested(flat: Encoded) -> dict[str, Any]:
    nest: dict[str, Any] = {}
    for name, tensor in flat.items():
        *parents, last = name.split(".")
        place = nest
        for parent in parents:
            place = place.setdefault(parent, {})
        place[last] = tensor
    return nest


def _size(encoded: Encoded) -> int:
    return sum(tensor.nbytes for tensor in encoded.values())
