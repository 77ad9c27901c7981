import json

import pytest
import torch

from speculator.drafters import FAMILIES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("flags", [{}, {"use_torch_compile": True}, {"param_dtype": "fp16"}], ids=str)
def test_mixed_precision_on_a_gpu_follows_float32_on_the_cpu(family, flags, train, tmp_path):
    common = {"drafter": family, "use_dummy_dataset": True}
    _, cpu = train(tmp_path / "cpu", base_dtype="fp32", param_dtype="fp32", **common)
    _, gpu = train(tmp_path / "gpu", device="cuda", **common, **flags)
    assert [line["loss"] for line in gpu[:8]] == pytest.approx([line["loss"] for line in cpu[:8]], rel=0.05)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_run_on_a_gpu_is_lossless(family, train, tmp_path):
    train(tmp_path, device="cuda", drafter=family, base_dtype="fp32", evaluate=True, eval_prompts=3, eval_tokens=32)
    assert json.loads((tmp_path / "evaluation.json").read_text())["mismatches"] == 0
