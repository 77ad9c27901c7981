"""A multimodal model's processor and vision tower, which load when the first image comes."""

import inspect
import logging
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fms_fsdp.base.loading.files import ModelFiles
from fms_fsdp.base.loading.pretrained import explaining, load_tokenizer, load_towers, whole_config
from fms_fsdp.base.loading.probe import LENIENT, TOLERANCES, find_abilities
from fms_fsdp.base.models.general import GeneralModel
from fms_fsdp.base.models.image_features import Features
from fms_fsdp.base.models.parts import body_of, placeholder_tokens
from fms_fsdp.base.models.seeing import SeeingModel
from fms_fsdp.base.trace import FINAL
from fms_fsdp.data.chat.vision import Vision
from fms_fsdp.data.chat_options import chat_options
from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.images import Image
from fms_fsdp.data.stream.shards import digest
from fms_fsdp.errors import UserError

log = logging.getLogger(__name__)
# For the check: a GIF of a blue square on red, and a question.
SAMPLE = (
    "R0lGODdhCAAIAIEAAP8AAAAA/wAAAAAAACwAAAAACAAIAAAIGQADCAwAoCCAgQQNIjR4cCDDhQwjSpwYMSAAOw==",
    "What is this?",
)


def vision_of(name: str, trust_remote_code: bool, kwargs: dict[str, Any] | None) -> Vision:
    return Vision(partial(_processor, name, trust_remote_code), kwargs)


def _processor(name: str, trust_remote_code: bool) -> tuple[Any, int]:
    """For images alone. Those for video and sound would need torchvision and more."""
    from transformers import PROCESSOR_MAPPING  # only now, since a run on text need not wait for these
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    config, files = whole_config(name, trust_remote_code), ModelFiles.named(name)
    if type(config) not in PROCESSOR_MAPPING or getattr(config, "image_token_id", None) is None:
        raise BadRow("has an image, and the model reads none")
    files, kind = ModelFiles.named(files.adapted_model() or name), PROCESSOR_MAPPING[type(config)]
    arguments = files.arguments | {"trust_remote_code": trust_remote_code}
    with explaining(f"the image processor of {name}"):
        parts = {
            "image_processor": AutoImageProcessor.from_pretrained(files.repository, **arguments),
            "tokenizer": load_tokenizer(name, trust_remote_code),
        }
        stored, _ = kind.get_processor_dict(files.repository, **files.arguments)
        wanted = inspect.signature(kind.__init__).parameters.keys() - {"chat_template"}
        settings = {key: x for key, x in stored.items() if key in wanted} | dict.fromkeys(kind.get_attributes()) | parts
        lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
        return lenient(**settings), config.image_token_id


def with_towers(text: GeneralModel, trust_remote_code: bool) -> SeeingModel:
    """Under a sharded model all ranks call this together. Otherwise each does when it needs to."""
    log.info("Loading the vision tower. Texts with images take the general path.")
    whole = load_towers(text.name, text.embedding.dtype, trust_remote_code, text.decoder, text.device)
    body, vision, layout = body_of(whole), chat_options(text.tokenizer).vision, text.layout
    if "mm_encoder_outputs" not in inspect.signature(type(body).forward).parameters:
        raise UserError(
            f"This transformers cannot give {text.name} an image's features. Upgrade it, or leave out images."
        )
    if not layout.lockstep:
        layout = replace(layout, world=replace(layout.world, rank=0, size=1))
    identity = digest([text.fingerprint, text.config_fingerprint, text.embedding.dtype, vision.kwargs])[:12]
    model = SeeingModel(text, body, Features(body, vision, identity), layout)
    find_abilities(model, placeholder_tokens(whole))
    model.refills = False
    _check(model, vision)
    return model


@torch.no_grad()
def _check(model: SeeingModel, vision: Vision) -> None:
    """A prompt and then a token on the cache must have the states of the wrapper's own pass over the pixels."""
    image = Image(SAMPLE[0])
    inputs = model.features.inputs(image.pixels(), SAMPLE[1])
    expected = model.body(**inputs, use_cache=False)[0][0, -2:].float()
    tokens = torch.from_numpy(vision.keyed(inputs["input_ids"][0].tolist(), [image])).long()[None]
    cache, positions = model.new_cache(tokens.shape[1]), torch.arange(tokens.shape[1])[None]
    parts = [model.run(tokens[:, at], positions[:, at], None, cache)[FINAL] for at in (slice(-1), slice(-1, None))]
    error = float((torch.cat(parts, dim=1)[0, -2:] - expected).std() / expected.std())
    if not error <= max(TOLERANCES[model.embedding.dtype], LENIENT):
        raise UserError(f"After an image our pass of {model.name} is {error:.0%} off its own. Leave out the images.")
