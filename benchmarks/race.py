"""Our EAGLE-3 against the `speculators` package's: one corpus with its hidden states, equal minutes, one evaluator.

The package's model, loss, optimizer and schedule are its own defaults, but for what `_settings` changes.
"""

import argparse
import itertools
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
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
from speculator.drafters.eagle3 import eagle3_layers
from speculator.drafters.interface import Drafter
from speculator.storage.locate import find_speculator

# Each learning rate is tried for this share of the minutes, which does not count against the package.
TUNING_SHARE = 0.25
WARM_UP_SHARE = 0.01


def race(
    setting: Setting,
    run: str,
    minutes: float = 12,
    their_rates: Sequence[float] = (1e-3, 3e-3, 1e-2),
    their_vocabulary: int = 8192,
) -> dict[str, Any]:
    """`run` is a run folder with a corpus. The package must be importable."""
    base, folder = setting.decoding_base, Path(run) / "corpus"
    corpus = Corpus(
        DataOptions(str(folder), validation_share=0.02), base.tokenizer, len(base.embedding), setting.folder
    )
    theirs = _Package(setting, corpus, their_vocabulary)
    tried = {
        rate: predicted_chain(theirs.train(rate, minutes * TUNING_SHARE), base, theirs.held_out())
        for rate in their_rates[: len(their_rates) * (len(their_rates) > 1)]
    }
    rate = max(tried, key=tried.__getitem__, default=their_rates[0])
    drafters = {"theirs": theirs.train(rate, minutes)}
    for name, budget in ("ours", minutes), ("ours_in_a_third", minutes / 3):
        shutil.rmtree(setting.folder / name, ignore_errors=True)
        flags = {"data_path": folder, "stage2_share": 0, "evaluate": False, "smoke_test": "none", "engine": "vllm"}
        path = speculator.train(setting.model_path, minutes=budget, ckpt_save_path=setting.folder / name, **flags)
        drafters[name] = find_speculator(str(path), base).drafter
    traces = answers(
        base, setting.prompt_tokens, {layer for drafter in drafters.values() for layer in drafter.aux_layers}
    )
    chains = {name: predicted_chain(drafter.to(base.device), base, traces) for name, drafter in drafters.items()}
    return {
        "held_out_chain_by_rate": tried,
        "chain": chains,
        "gain_ratio": (chains["ours"] - 1) / (chains["theirs"] - 1),
    }


class _Package:
    def __init__(self, setting: Setting, corpus: Corpus, vocabulary: int) -> None:
        self.setting, self.corpus, self.base = setting, corpus, setting.decoding_base
        self.aux_layers = eagle3_layers(self.base.config.num_hidden_layers)
        self.vocabulary = commonest_tokens(corpus.token_counts(), vocabulary)
        fingerprint = next(name for name in corpus.columns if name.startswith("state_")).rpartition("_")[2]
        self.columns = state_columns({FINAL, *self.aux_layers}, fingerprint)

    def held_out(self) -> list[Trace]:
        stream = self._stream(held_out=True)
        return [self._trace(stream, row) for row in range(stream.rows_per_epoch)]

    def train(self, rate: float, minutes: float) -> Drafter:
        from speculators.models.eagle3.core import Eagle3DraftModel
        from speculators.train.cli import build_draft_model
        from speculators.train.optimizers import build_optimizers

        torch.manual_seed(0)
        settings, device, size = self._settings(rate), self.base.device, len(self.vocabulary)
        kept = torch.zeros(len(self.base.embedding), dtype=torch.bool).index_fill(0, self.vocabulary, True)
        model = build_draft_model(settings, Eagle3DraftModel, kept, self.vocabulary - torch.arange(size), size)
        model = model.to(device, torch.float32).train()
        norm, model.verifier_norm = model.verifier_norm, torch.nn.Identity()  # our final states have passed it
        optimizers, (options, _) = build_optimizers(model, settings), model.get_trainer_kwargs(**vars(settings))
        stream, dtype, start = self._stream(), fast_dtype(device), time.perf_counter()
        # torch's Muon iterates in bfloat16, which most CPUs emulate.
        with patch("torch.optim._muon._zeropower_via_newtonschulz", lambda update, *_: orthogonalised(update, dtype)):
            for row in itertools.count():
                if (done := (time.perf_counter() - start) / (60 * minutes)) >= 1:
                    break
                trace = self._trace(stream, row)
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    model(*self._inputs(trace), **options)[1].backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                for optimizer in optimizers:
                    optimizer.param_groups[0]["lr"] = rate * min(done / WARM_UP_SHARE, 1 - done)
                    optimizer.step()
                model.zero_grad()
        model.verifier_norm = norm
        model.save_pretrained(self.setting.folder / "theirs")
        return find_speculator(str(self.setting.folder / "theirs"), self.base).drafter.to(device)

    def _settings(self, rate: float) -> argparse.Namespace:
        from speculators.train.config import TrainConfig

        flags = {"verifier_name_or_path": self.setting.model_path, "speculator_type": "eagle3", "lr": rate}
        if self.base.device.type == "cpu":  # its own attention and its fused loss need a GPU
            flags |= {"draft_attn_impl": "sdpa", "loss_implementation": "eager"}
        return argparse.Namespace(
            **TrainConfig.from_flat(flags | {"target_layer_ids": list(self.aux_layers)}).flatten()
        )

    def _stream(self, held_out: bool = False) -> Stream:
        """A step has as many tokens as ours. Its default of 8,192 would leave it few steps."""
        config = self.setting.config()
        return Stream(self.corpus, config.seq_length * config.batch_size, 0, self.columns, held_out)

    def _trace(self, stream: Stream, row: int) -> Trace:
        """The package knows no shared prefixes."""
        pieces = [replace(piece, cuts=()) for piece in stream.row(row)]
        return replace(text_of([pack(pieces)]), states=known_states([pieces])).to(self.base.device)

    def _inputs(self, trace: Trace) -> tuple[torch.Tensor, ...]:
        features = torch.cat([trace.states[layer] for layer in self.aux_layers], dim=-1)[:, :-1].float()
        same = trace.documents[:, 1:] == trace.documents[:, :-1]
        ids = (
            trace.tokens[:, 1:],
            trace.documents[:, :-1].long(),
            trace.mask[:, 1:] & same,
            positions_in_documents(trace.documents)[:, 1:],
        )
        return features, *(x.to(features.device) for x in ids), trace.states[FINAL][:, 1:].float()
