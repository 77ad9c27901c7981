"""`speculator generate`: stream an answer, decoded speculatively."""

import logging

import torch
from transformers import TextStreamer

from fms_fsdp.backends.timing import now
from fms_fsdp.data.prompts import Prompt
from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.read.images import Image
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import join_world
from speculator.commands.opening import open_speculator
from speculator.decoding.decoder import decode, speculative_strategy
from speculator.decoding.drafting import Strategy
from speculator.decoding.model_sampling import left_out, left_out_sentence, sampling_for
from speculator.settings.commands import GenerateConfig

log = logging.getLogger(__name__)


def generate(config: GenerateConfig) -> None:
    asked = Prompt.from_text(config.prompt, images=[_image(name) for name in config.images])
    with join_world(config.device) as world:
        base, speculator = open_speculator(config, world)
        prompt, base = asked.tokens(base.tokenizer, config.raw), base.seeing(asked.has_images)
        base.encode_images(prompt)
        sampling = sampling_for(config, base.name)
        if config.generation_config and (ignored := left_out(base.name, sampling)):
            log.warning("%s", left_out_sentence(ignored))
        strategies = {"Plain": Strategy()} if config.compare else {}
        strategies["Speculative"] = speculative_strategy(
            base, speculator.drafter, config.tree_size, config.draft_tokens
        )
        for name, strategy in strategies.items():
            streamer = TextStreamer(base.tokenizer, skip_special_tokens=True) if world.leader else None
            start, counts = now(base.device), []
            for made in decode(base, strategy, prompt, sampling):
                counts.append(len(made.tokens))
                if streamer:
                    streamer.put(torch.tensor(made.tokens))
            if streamer:
                streamer.end()
            if config.compare:
                rate = sum(counts) / (now(base.device) - start)
                log.info("\n%s: %.1f tokens/s, %d tokens in %d passes.\n", name, rate, sum(counts), len(counts))


def _image(name: str) -> Image:
    try:
        (image := Image(name, may_fetch=True)).size  # noqa: B018
    except BadRow as fault:
        raise UserError(f"--images {fault}. Name another.") from None
    return image
