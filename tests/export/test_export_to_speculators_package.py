"""Exports in the loader of the `speculators` package, which scripts/test.sh installs apart from our own libraries."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from drafting import anchors_at, enliven, make_drafter, random_tokens, read, unrolled_logits
from safetensors.torch import load_file, save_file
from tiny import VOCAB_SIZE, save_tiny, tiny_base

from fms_fsdp.base.trace import FINAL
from speculator.drafters.stored import Speculator
from speculator.export import export, load_exported

INSTALLED = Path(__file__).parents[2] / ".venv/speculators"
SLIDING = {"sliding_window": 6, "sliding_layers": (0,)}

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
CASES = {
    "eagle3": ("eagle3", {}),
    "eagle3-whole-vocabulary": ("eagle3-own-head", {"draft_vocab_size": VOCAB_SIZE}),
    "eagle3-as-in-the-paper": ("eagle3", {"fc_norm": False, "norm_output": False, "rope_scaling": LLAMA3}),
    "eagle3-other-norms": (
        "eagle3",
        {"fc_norm": False, "norm_before_fc": True, "norm_before_residual": True, "qk_norm": True},
    ),
    "dflash": ("dflash", {}),
    "dflash-whole-vocabulary": ("dflash", {"draft_vocab_size": VOCAB_SIZE, "key_heads": 1, "rope_theta": 500.0}),
    "dspark": ("dspark", {}),
    "dspark-masks-only": ("dspark", {"sample_from_anchor": False}),
    "eagle3-sliding": ("eagle3", SLIDING),
    "dflash-sliding": ("dflash-sliding", {}),
    "dflash-causal-where-sliding": ("dflash", SLIDING | {"causal_layers": (0,)}),
    "dspark-as-published": ("dspark", {"rescaled": False, "causal_layers": (), "attention_bias": True}),
    "dflash2": ("dflash2", {}),
    "dflash2-as-published": ("dflash2", {"rescaled": False, "causal_layers": (), "conv_kernel_size": 3}),
    "eagle3-two-layers": ("eagle3-two-layers", {}),
    "dspark-causal": ("dspark", SLIDING | {"sliding_layers": (0, 1), "causal_layers": (0, 1)}),
}
TOKENS, DOCUMENTS = random_tokens(1, 40), torch.tensor([[0] * 15 + [1] * 25])
# Anchors with a token before them, and a block after them, in their own document.
ANCHORS = torch.tensor([[False] + [True] * 10 + [False] * 5 + [True] * 19 + [False] * 5])


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    if not (python := os.environ.get("SPECULATORS_PYTHON")) and not (INSTALLED / "speculators").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("scripts/test.sh has not installed `speculators`.")
    root, base = tmp_path_factory.mktemp("peer"), tiny_base(num_hidden_layers=12)
    name, cases = save_tiny(root / "base", num_hidden_layers=12), {}
    for case, (variant, changes) in CASES.items():
        drafter = make_drafter(variant, base)
        drafter = enliven(type(drafter)(replace(drafter.shape, **changes)), base)
        export(Speculator(drafter, name, base.config), "speculators", root / case / "export")
        trace = read(base, drafter, TOKENS, DOCUMENTS)
        given = {"tokens": TOKENS, "documents": DOCUMENTS, "mask": ANCHORS, "final": trace.states[FINAL]}
        save_file({**given, "features": drafter.features(trace.states)}, root / case / "given.safetensors")
        cases[case] = base, drafter, trace, root / case
    peer = [
        python or sys.executable,
        Path(__file__).parents[1] / "support/speculators_peer.py",
        *(root / case for case in CASES),
    ]
    path = {} if python else {"PYTHONPATH": str(INSTALLED)}
    subprocess.run(peer, check=True, env={**os.environ, **path, "HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"})
    return cases


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_the_package_loads_every_tensor_and_gives_our_logits(loaded, case):
    _, drafter, trace, folder = loaded[case]
    report = json.loads((folder / "report.json").read_text())
    assert report == {"missing": [], "unexpected": [], "layers": list(drafter.aux_layers)}

    theirs = load_file(folder / "results.safetensors")
    kept = ANCHORS[0, theirs["positions"] + 1]
    positions = theirs["positions"][kept]
    assert len(positions) >= 12
    torch.testing.assert_close(unrolled_logits(drafter, trace, positions)[0], theirs["logits"][kept], atol=1e-4, rtol=0)
    if drafter.needs_acceptance:
        confidence = drafter.confidence(drafter.unroll(trace, anchors_at(TOKENS, positions, 3)))[0, ..., 0]
        torch.testing.assert_close(confidence, theirs["confidence"][kept, -3:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_we_read_what_the_package_writes(loaded, case):
    base, drafter, trace, folder = loaded[case]
    again = load_exported(folder / "resaved", lambda: (base.embedding, base.head.weight), base.config)
    torch.testing.assert_close(unrolled_logits(again, trace), unrolled_logits(drafter, trace), atol=1e-4, rtol=0)
