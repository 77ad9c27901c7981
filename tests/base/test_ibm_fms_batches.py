"""ibm-fms in a batch, where padding must stay hidden."""

import pytest
import torch
from tiny import save_tiny, tiny_model

from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.loading.load import load_base
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.mesh import World


def test_prompts_of_uneven_length_get_transformers_tokens(tmp_path):
    pytest.importorskip("fms")
    base = load_base(BaseOptions(save_tiny(tmp_path), model_arch="embedllama", base_dtype="fp32"), World())
    stock, prompts = tiny_model(), [[5 + row] * (1 + row % 5) for row in range(16)]
    trace = generate(base, [Request([Turn(prompt, 6)], [0]) for prompt in prompts], top_k=1)
    expected = [stock.generate(torch.tensor([p]), max_new_tokens=6, do_sample=False)[0, len(p) :] for p in prompts]
    assert [tokens[mask].tolist() for tokens, mask in zip(trace.tokens, trace.mask)] == [x.tolist() for x in expected]
