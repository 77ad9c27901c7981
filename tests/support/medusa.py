"""A whole family in one file: Medusa's heads, each of which guesses one later token from the final hidden state."""

import torch
import torch.nn.functional as F
from torch import nn

from fms_fsdp.base.trace import FINAL
from speculator.drafters.interface import Drafter, FamilyShape


class Medusa(Drafter):
    learning_rate = 1e-2
    aux_layers = (FINAL,)

    def __init__(self, shape):
        super().__init__(shape)
        self.guesses = nn.Linear(shape.width, shape.depth * shape.width)
        self.register_buffer("head", torch.empty(shape.draft_vocab_size, shape.width))

    @classmethod
    def shape_for(cls, config, settings):
        return FamilyShape(**settings.common(config), width=config.hidden_size)

    def initialize(self, embedding, head):
        self.head = head.detach()
        return self

    def heads(self):
        return [self.head]

    def unroll(self, trace, anchors):
        return self._outputs(anchors.pick(self.features(trace.states)))[:, :, : anchors.tokens.shape[-1]]

    def begin(self, cache, tokens, features):
        return self.advance(cache, {"outputs": self._outputs(features[-1:])}, tokens[-1:], 0)

    def advance(self, cache, state, tokens, depth):
        return {"outputs": state["outputs"], "output": state["outputs"][:, depth]}

    def _outputs(self, hidden):
        return hidden[..., None, :] + F.silu(self.guesses(hidden)).unflatten(-1, (self.shape.depth, -1))
