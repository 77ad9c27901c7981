"""Hidden states from a vLLM that extracts them, so that no block of the model is loaded here."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from fms_fsdp.backends.devices import upload
from fms_fsdp.base.generation import Turn
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.base.stored_traces import padded_rows, text_of
from fms_fsdp.base.trace import FINAL, Trace
from fms_fsdp.data.stream.packing import Row
from fms_fsdp.mesh import World
from speculator.server.completions import Server
from speculator.server.connection import ServerError
from speculator.server.server_runner import Prefetcher, ServerRunner, Text
from speculator.server.state_files import layer_id, layers_named_by, serve_command
from speculator.settings.commands import PrepareConfig
from speculator.settings.train import TrainConfig

# A text, the first position whose states are wanted, and the places of the wanted layers in vLLM's files.
Job = tuple[tuple[int, ...], int, tuple[int, ...]]


class ExtractingServerRunner(ServerRunner):
    base: BaseDescription
    flops_per_token, reads_locally = 0.0, False
    tokens_per_read = 2**15

    def __init__(
        self, server: Server, config: TrainConfig | PrepareConfig, world: World, base: BaseDescription
    ) -> None:
        super().__init__(server, config.server_concurrency, world, base)
        assert server.states_folder is not None
        self.folder, self.trust_remote_code = server.states_folder, config.trust_remote_code
        self.named, self.stated = layers_named_by(self.folder), tuple(sorted(set(config.server_layers)))
        self.ids = self.named or self.stated  # in the order of the files
        self.needed = set(self.ids)
        # Apart from generation, whose prefetched requests would hold these up.
        self._extracting = Prefetcher(server.connection, self.concurrency, self._extract)
        self._zero_embedding = ~base.embedding.any(1).cpu()  # as a padding token may have

    def start(self) -> None:
        """Nothing is loaded."""

    def check(self, layers: Iterable[int]) -> None:
        self.needed = {layer_id(layer, self.base.config.num_hidden_layers) for layer in (FINAL, *layers)}
        if not self.ids:
            raise self._restart("does not say which layers it extracts. List them in --server_layers if you know")
        if self.stated not in ((), self.ids):
            raise self._restart(f"extracts layers {list(self.ids)}, not those in --server_layers")
        if not self.needed <= set(self.ids):
            raise self._restart(f"extracts layers {list(self.ids)}, and this drafter needs {sorted(self.needed)}")
        super().check(layers)

    def gives(self, layers: Iterable[int]) -> bool:
        return all(layer_id(layer, self.base.config.num_hidden_layers) in self.ids for layer in layers)

    def check_lengths(self, read: int, generated: int) -> None:
        self.server.check_context(max(read, generated))

    def read(self, rows: Sequence[Row], layers: Iterable[int], then: Iterable[Row] = ()) -> Trace:
        places = self._places(layers)
        parts = self._results(self._extracting.take(_jobs(rows, places), _jobs(islice(then, len(rows)), places)))
        states = self._by_layer(torch.cat(parts), layers)
        lengths = [len(row["tokens"]) for row in rows]
        padded = {layer: padded_rows([[row] for row in x.split(lengths)]) for layer, x in states.items()}
        return replace(text_of(rows), states=padded)

    def _states_of(self, texts: list[Text], layers: tuple[int, ...]) -> list[dict[int, Tensor]]:
        """A release that knows no `include_output_tokens` gives only the prompt's, and is then sent the text again."""
        given = [text.last.states if text.last else None for text in texts]
        if not layers or self.world.any(any(x is None or len(x) < len(t.tokens) - 1 for x, t in zip(given, texts))):
            return super()._states_of(texts, layers)
        places = list(self._places(layers))
        known = [(x[: len(text.tokens) - 1], text.tokens[:-1]) for x, text in zip(given, texts) if x is not None]
        checked = self._results(
            [self.server.connection.submit(asyncio.to_thread(self._validated, *x, places)) for x in known]
        )
        return [self._by_layer(F.pad(states, (0, 0, 0, 0, 0, 1)), layers) for states in checked]

    def _places(self, layers: Iterable[int]) -> tuple[int, ...]:
        count = self.base.config.num_hidden_layers
        return tuple(self.ids.index(layer_id(layer, count)) for layer in sorted({FINAL, *layers}))

    @torch.no_grad()
    def _by_layer(self, joined: Tensor, layers: Iterable[int]) -> dict[int, Tensor]:
        base = self.base
        states = dict(zip(sorted({FINAL, *layers}), upload(joined, base.device).to(base.embedding.dtype).unbind(1)))
        return states | {FINAL: base.final_norm(states[FINAL])} if base.final_norm else states

    async def _extract(self, job: Job) -> Tensor:
        document, start, places = job
        # The server needs room to generate a token. Nothing is predicted from a document's last state.
        prompt = document[:-1] if len(document) == self.server.context_length else document
        made = await self.server.complete(Turn(prompt, 1, temperature=0), 1, [0], with_states=True)
        if made.states is None or made.states_file is None or made.states_file.parent != self.folder:
            raise self._restart("no longer extracts the same hidden states")
        states = await asyncio.to_thread(self._validated, made.states, list(prompt), list(places))
        return F.pad(states[start:], (0, 0, 0, 0, 0, len(document) - len(prompt)))

    def _validated(self, states: Tensor, prompt: list[int], places: list[int]) -> Tensor:
        expected = len(prompt), len(self.ids), self.base.config.hidden_size
        if states.shape != expected:
            raise self._restart(f"gave hidden states of shape {tuple(states.shape)}, not {expected}")
        states = states[:, places]
        largest = states.abs().amax(-1)
        if not largest.isfinite().all():
            raise self._restart("gave hidden states that are not finite, as float16 can. Add --dtype bfloat16")
        if ((largest == 0).any(1) & ~self._zero_embedding[prompt]).any():
            raise self._restart("gave hidden states that are all zero, as older releases did for hybrid models")
        return states

    def _disagreement(self, evidence: str) -> ServerError:
        return self._restart(f"has another model than {self.base.name}, or another last layer: {evidence}")

    def _restart(self, fault: str) -> ServerError:
        folder = self.folder.parent if self.named else self.folder
        command = serve_command(self.base.name, self.needed, folder, self.trust_remote_code)
        return ServerError(f"The server at {self.server.connection.url} {fault}. This run needs:\n\n  {command}\n")


def _jobs(rows: Iterable[Row], places: tuple[int, ...]) -> list[Job]:
    """Whose wanted states, one after another, fill the rows. The server is sent a shared prefix with each chat."""
    jobs = []
    for text in (text_of([row]) for row in rows):
        filled = 0
        for span in filter(lambda span: not span.is_prefix, text.spans()):
            jobs.append((tuple(text.tokens[0, span.slots].tolist()), int((span.slots < filled).sum()), places))
            filled = span.own.stop
    return jobs
