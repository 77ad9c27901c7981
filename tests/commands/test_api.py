import pytest
import torch
from tiny import SMALL_RUN, stock_answer, tiny_model, tiny_tokenizer

import speculator


def test_train_load_generate_and_evaluate(tiny_folder, tmp_path):
    run = speculator.train(tiny_folder, **SMALL_RUN, ckpt_save_path=tmp_path)
    decoder = speculator.load(run, base_dtype="fp32", max_new_tokens=12)
    assert decoder.generate("hello", max_new_tokens=20) == stock_answer("hello", 20)
    assert decoder.evaluate(["one", "two"])["mismatches"] == 0
    with pytest.raises(speculator.UserError, match="temperature must be"):
        decoder.generate("hello", temperature=-1)


@pytest.mark.parametrize(
    "settings", [{}, {"repetition_penalty": 1.5}, {"do_sample": True, "top_k": 5, "temperature": 0.7}], ids=str
)
def test_generate_gives_its_own_tokens_through_our_decoder(settings, finished_run):
    model, prompt = tiny_model(), torch.tensor([[5, 6, 7, 5, 6]])
    outputs = []
    for decoder in {"custom_generate": speculator.custom_generate(finished_run, tree_size=20)}, {}:
        torch.manual_seed(0)
        outputs.append(model.generate(prompt, max_new_tokens=30, **settings, **decoder).tolist())
    assert outputs[0] == outputs[1]
    assert all(weight.requires_grad for weight in model.parameters())


def test_capture_gives_a_modules_output(tiny_folder):
    captured = speculator.capture(tiny_folder, ["abc"], ["model.layers.1"], raw=True, base_dtype="fp32", device="cpu")
    states = tiny_model()(torch.tensor([tiny_tokenizer().encode("abc")]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(captured["model.layers.1"][0], states[2][0], atol=1e-4, rtol=1e-4)
