"""Packed rows reach the flash kernel, with each layer's window."""

from importlib.util import find_spec
from unittest.mock import patch

import torch
from gpus import on_gpu
from tiny import VOCAB_SIZE, save_tiny

from fms_fsdp.backends.flash import PackedRows
from fms_fsdp.base.loading.load import load_base
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.base.trace import FINAL
from fms_fsdp.mesh import join_world

WINDOWS = {"head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}


def read_packed(models):
    tokens = torch.randint(VOCAB_SIZE, (1, 40), generator=torch.Generator().manual_seed(0))
    documents, results = (torch.arange(40) >= 12).long()[None], []
    with join_world("cuda") as world:
        for folder, model_arch in models:
            base = load_base(BaseOptions(folder, model_arch=model_arch, base_dtype="fp16"), world)
            base.read(tokens, documents, documents >= 0)
            with patch.object(PackedRows, "attend", autospec=True, side_effect=PackedRows.attend) as attend:
                packed = base.read(tokens, documents, documents >= 0).states[FINAL][:, 12:].float()
            alone = base.run(tokens[:, 12:], torch.arange(28)[None])[FINAL].float()
            results.append((attend.call_count, float((packed - alone).norm() / alone.norm())))
    return results


def test_packed_rows_go_to_the_flash_kernel(tmp_path):
    llama = save_tiny(tmp_path / "llama")
    models = [(llama, None), (save_tiny(tmp_path / "gemma", "gemma3_text", **WINDOWS), None)]
    for calls, error in on_gpu(read_packed, models + [(llama, "embedllama")] * bool(find_spec("fms"))):
        assert calls == 4 and error < 0.02
