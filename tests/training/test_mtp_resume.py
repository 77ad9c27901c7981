import pytest
import torch
from mtp_models import save_with_head
from runs import Workspace


@pytest.mark.parametrize(("architecture", "freeze_experts"), [("deepseek_v3", False), ("qwen3_next", True)])
def test_a_killed_mtp_run_resumes_to_the_weights_of_an_unbroken_one(architecture, freeze_experts, tmp_path):
    space, model = Workspace(tmp_path), save_with_head(tmp_path / "with head", architecture)
    flags = {"model_path": model, "drafter": "mtp", "speculator_width": None, "freeze_experts": freeze_experts}
    flags |= {"data_path": None, "corpus_tokens": 300, "answer_length": 16}
    space.train("unbroken", **flags)
    space.train("killed", mishap=("SIGKILL", 4, 0), expect=-9, **flags)
    assert "Resuming" in space.train("killed", **flags)
    torch.testing.assert_close(space.weights("killed"), space.weights("unbroken"), atol=0, rtol=0)
