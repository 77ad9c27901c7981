"""The base model's own answers to the user's prompts."""

import numpy as np

from fms_fsdp.base.generation import Request, Turn
from fms_fsdp.data.prepare.conversion import Answerer
from fms_fsdp.data.stream.prefixes import Prefixes
from speculator.training.corpus.prompts import TOP_K
from speculator.training.traces.runner import Runner

# Close to what the model says when it is served.
TEMPERATURE = 0.6


def answerer(runner: Runner, context_length: int, length: int, seed: int, temperature: float | None = None) -> Answerer:
    """A function from prompts, and the number of the first, to answers."""
    temperature = TEMPERATURE if temperature is None else temperature

    def answer(prompts: list[list[int]], first: int) -> list[list[int]]:
        turns = [Turn(prompt, max(min(length, context_length - len(prompt)), 1), temperature) for prompt in prompts]
        cuts = Prefixes(map(np.array, prompts)).cuts
        requests = [Request([turn], [seed, 3, n], cuts(np.array(turn.given))) for n, turn in enumerate(turns, first)]
        trace = runner.generate(requests, (), TOP_K)
        return [tokens[mask].tolist() for tokens, mask in zip(trace.tokens, trace.mask)]

    return answer
