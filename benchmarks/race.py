"""Our drafter against the `speculators` package's: one corpus with its hidden states, equal minutes, one evaluator.

The package's model, loss, optimizer and schedule are its own defaults, but for what `_settings` changes.
"""

import argparse
import itertools
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch

import speculator
from benchmarks.scoring import answers, predicted_chain
from benchmarks.setting import Setting
from fms_fsdp.backends.devices import fast_dtype
from fms_fsdp.base.stored_traces import known_states, state_columns, text_of
from fms_fsdp.base.trace import FINAL, Trace, positions_in_documents
from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.stream.corpus import Corpus
from fms_fsdp.data.stream.packing import pack
from fms_fsdp.data.stream.rows import Stream
from fms_fsdp.optim.muon import orthogonalised
from speculator.drafters.draft_vocabulary import commonest_tokens
from speculator.drafters.interface import Drafter
from speculator.drafters.layers.shapes import late_layers
from speculator.settings.drafter import LONG_DEPTH
from speculator.storage.locate import find_speculator

# Each learning rate is tried for this share of the minutes, which does not count against the package.
TUNING_SHARE = 0.25
MOST_RATES = 6
WARM_UP_SHARE = 0.01
# As many layers as ours, and as many slots in a step. Its own five layers and 3,072 anchors would leave it few steps.
DSPARK = {"num_layers": 2, "block_size": LONG_DEPTH, "max_anchors": 192, "mask_token_id": 0}


def race(
    setting: Setting,
    run: str,
    drafter: str = "eagle3",
    minutes: float = 12,
    seeds: Sequence[int] = (1, 2),
    their_rates: Sequence[float] = (3e-3, 1e-2, 3e-2),
    vocabulary: int = 8192,
) -> dict[str, Any]:
    """`run` is a run folder with a corpus, and `drafter` is eagle3 or dspark. The package must be importable."""
    base, folder = setting.decoding_base, Path(run) / "corpus"
    corpus = Corpus(
        DataOptions(str(folder), validation_share=0.02), base.tokenizer, len(base.embedding), setting.folder
    )
    theirs, tried = _Package(setting, corpus, drafter, vocabulary), {}
    rates, best = list(their_rates[: len(their_rates) * (len(their_rates) > 1)]), their_rates[0]
    while rates:
        rate = rates.pop(0)
        tried[rate] = predicted_chain(theirs.train(rate, minutes * TUNING_SHARE, 0), base, theirs.held_out())
        best = max(tried, key=tried.__getitem__)
        if not rates and len(tried) < MOST_RATES:  # the grid grows until the best rate lies inside it
            rates = [best / 3] * (best == min(tried)) + [best * 3] * (best == max(tried))
    traces, chains = answers(base, setting.prompt_tokens, theirs.aux_layers), dict[str, list[float]](theirs=[], ours=[])
    flags = {"data_path": folder, "stage2_share": 0, "evaluate": False, "smoke_test": "none", "drafter": drafter}
    flags |= {"minutes": minutes, "draft_vocab_size": vocabulary, "ckpt_save_path": setting.folder / "ours"}
    for seed in seeds:
        chains["theirs"].append(predicted_chain(theirs.train(best, minutes, seed), base, traces))
        shutil.rmtree(setting.folder / "ours", ignore_errors=True)
        ours = find_speculator(str(speculator.train(setting.model_path, seed=seed, **flags)), base).drafter
        chains["ours"].append(predicted_chain(ours.to(base.device), base, traces))
    gains = {name: fmean(lengths) - 1 for name, lengths in chains.items()}
    return {"held_out_chain_by_rate": tried, "chain": chains, "gain_ratio": gains["ours"] / gains["theirs"]}


class _Package:
    def __init__(self, setting: Setting, corpus: Corpus, family: str, vocabulary: int) -> None:
        self.setting, self.corpus, self.family, self.base = setting, corpus, family, setting.decoding_base
        self.aux_layers = late_layers(self.base.config.num_hidden_layers)
        self.vocabulary = commonest_tokens(corpus.token_counts(), vocabulary)
        fingerprint = next(name for name in corpus.columns if name.startswith("state_")).rpartition("_")[2]
        self.columns = state_columns({FINAL, *self.aux_layers}, fingerprint)

    def held_out(self) -> list[Trace]:
        stream = self._stream(held_out=True)
        return [self._trace(stream, row) for row in range(stream.rows_per_epoch)]

    def train(self, rate: float, minutes: float, seed: int) -> Drafter:
        from speculators import SpeculatorModel
        from speculators.train.cli import build_draft_model
        from speculators.train.optimizers import build_optimizers

        torch.manual_seed(seed)
        settings, device, size = self._settings(rate), self.base.device, len(self.vocabulary)
        kept = torch.zeros(len(self.base.embedding), dtype=torch.bool).index_fill(0, self.vocabulary, True)
        kind = SpeculatorModel.registry[self.family]
        model = build_draft_model(settings, kind, kept, self.vocabulary - torch.arange(size), size)
        model = model.to(device, torch.float32).train()
        norm, model.verifier_norm = model.verifier_norm, torch.nn.Identity()  # our final states have passed it
        optimizers, (options, _) = build_optimizers(model, settings), model.get_trainer_kwargs(**vars(settings))
        stream, dtype, start = self._stream(seed=seed), fast_dtype(device), time.perf_counter()
        # torch's Muon iterates in bfloat16, which most CPUs emulate.
        with patch("torch.optim._muon._zeropower_via_newtonschulz", lambda update, *_: orthogonalised(update, dtype)):
            for row in itertools.count():
                if (done := (time.perf_counter() - start) / (60 * minutes)) >= 1:
                    break
                trace = self._trace(stream, row)
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    model(**self._inputs(trace), **options)[1].backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                for optimizer in optimizers:
                    optimizer.param_groups[0]["lr"] = rate * min(done / WARM_UP_SHARE, 1 - done)
                    optimizer.step()
                model.zero_grad()
        model.verifier_norm = norm
        model.save_pretrained(self.setting.folder / "theirs")
        drafter = find_speculator(str(self.setting.folder / "theirs"), self.base).drafter
        drafter.shape = replace(drafter.shape, depth=LONG_DEPTH)
        return drafter.to(device)

    def _settings(self, rate: float) -> argparse.Namespace:
        from speculators.train.config import TrainConfig

        flags = {"verifier_name_or_path": self.setting.model_path, "speculator_type": self.family, "lr": rate}
        flags |= DSPARK if self.family == "dspark" else {}
        if self.base.device.type == "cpu":  # its own attention and its fused loss need a GPU
            flags |= {"draft_attn_impl": "sdpa", "loss_implementation": "eager"}
        return argparse.Namespace(
            **TrainConfig.from_flat(flags | {"target_layer_ids": list(self.aux_layers)}).flatten()
        )

    def _stream(self, held_out: bool = False, seed: int = 0) -> Stream:
        """A step has as many tokens as ours. Its default of 8,192 would leave it few steps."""
        config = self.setting.config()
        return Stream(self.corpus, config.seq_length * config.batch_size, seed, self.columns, held_out)

    def _trace(self, stream: Stream, row: int) -> Trace:
        """The package knows no shared prefixes."""
        pieces = [replace(piece, cuts=()) for piece in stream.row(row)]
        return replace(text_of([pack(pieces)]), states=known_states([pieces])).to(self.base.device)

    def _inputs(self, trace: Trace) -> dict[str, torch.Tensor]:
        """Its EAGLE-3 takes each position's states beside the next one's token."""
        own, fed = (slice(-1), slice(1, None)) if self.family == "eagle3" else (slice(None), slice(None))
        inputs = {
            "hidden_states": torch.cat([trace.states[layer] for layer in self.aux_layers], dim=-1)[:, own].float(),
            "verifier_last_hidden_states": trace.states[FINAL][:, fed].float(),
            "input_ids": trace.tokens[:, fed],
            "document_ids": trace.documents[:, own].long(),
            "loss_mask": trace.mask[:, fed] & (trace.documents[:, fed] == trace.documents[:, own]),
            "position_ids": positions_in_documents(trace.documents)[:, fed],
        }
        return {name: tensor.to(self.base.device) for name, tensor in inputs.items()}
