"""The same text or a refusal, whatever else the program does to torch or to our objects."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from drafting import make_drafter
from safetensors.torch import load_file
from tiny import SMALL_RUN, tiny_model, tiny_tokenizer

import speculator
from fms_fsdp.base.models.static import StaticModel
from fms_fsdp.isolation import torch_defaults
from speculator.drafters.stored import Speculator, write_speculator

PROMPTS, TOKENS = ["ab ab ab", "hello", "one two one", "z"], 24


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


STATES = {
    "float16": partial(default_dtype, torch.float16),
    "float64": partial(default_dtype, torch.float64),
    "meta": partial(torch.device, "meta"),
    "autocast": partial(torch.autocast, "cpu"),
    "inference": torch.inference_mode,
}


@pytest.fixture(scope="module")
def model():
    """One that takes our kernels and is recorded."""
    return tiny_model(head_dim=16, num_hidden_layers=4).bfloat16().float()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("isolation")
    for part in model, tiny_tokenizer():
        part.save_pretrained(folder / "model")
    base = StaticModel.sharing_weights(model)
    write_speculator(Speculator(make_drafter("eagle3", base), str(folder / "model"), base.config), folder / "drafter")
    return folder / "drafter"


def generate(model, prompt, **more):
    tokens = torch.tensor([tiny_tokenizer().encode(prompt)])
    answer = model.generate(tokens, max_new_tokens=TOKENS, **more)[0, tokens.shape[1] :]
    return tiny_tokenizer().decode(answer, skip_special_tokens=True)


@pytest.fixture(scope="module")
def expected(model):
    return [generate(model, prompt) for prompt in PROMPTS]


def load(folder):
    return speculator.load(folder, tree_size=5, raw=True, max_new_tokens=TOKENS, base_dtype="fp32", device="cpu")


@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
def test_torchs_state_changes_no_text(state, folder, expected):
    used = load(folder)
    used.generate(PROMPTS[0], max_new_tokens=2)
    with state():
        loaded_within = load(folder)
        assert [used.generate(prompt) for prompt in PROMPTS] == expected
    assert [used.generate(PROMPTS[0]), loaded_within.generate(PROMPTS[1])] == expected[:2]


def test_torchs_state_changes_no_training(tiny_folder, tmp_path):
    def weights(name):
        settings = SMALL_RUN | {"num_steps": 2, "stage2_start_step": 1, "corpus_tokens": 100}
        run = speculator.train(tiny_folder, **settings, ckpt_save_path=tmp_path / name)
        return load_file(run / "speculator/model.safetensors")

    with STATES["float16"](), STATES["autocast"](), STATES["inference"]():
        within = weights("within")
    torch.testing.assert_close(within, weights("plain"), atol=0, rtol=0)


def test_overlapping_calls_keep_float32_until_the_last_has_ended():
    first, second = torch_defaults(), torch_defaults()
    with default_dtype(torch.float16), ThreadPoolExecutor(1) as other:
        with first:
            other.submit(second.__enter__).result()
        assert torch.get_default_dtype() == torch.float32
        other.submit(second.__exit__, None, None, None).result()


def test_the_hook_gives_generates_text_or_refuses(folder, model, expected):
    hook = speculator.custom_generate(folder, tree_size=5)
    with STATES["float16"](), STATES["inference"]():
        assert generate(copy.deepcopy(model), PROMPTS[0], custom_generate=hook) == expected[0]
    with torch.autocast("cpu"), pytest.raises(speculator.UserError, match="autocast"):
        generate(model, PROMPTS[0], custom_generate=hook)


def test_threads_take_turns(folder, model, expected):
    hook = speculator.custom_generate(folder, tree_size=5)
    for answer in load(folder).generate, partial(generate, model, custom_generate=hook):
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(answer, PROMPTS * 2)) == expected * 2


def test_a_used_decoder_is_not_copied_and_a_used_hook_is(folder, model, expected):
    decoder, hook = load(folder), speculator.custom_generate(folder, tree_size=5)
    assert decoder.generate(PROMPTS[0]) == generate(model, PROMPTS[0], custom_generate=hook)
    for duplicate in copy.deepcopy, lambda used: pickle.loads(pickle.dumps(used)):
        with pytest.raises(speculator.UserError, match="cannot be copied"):
            duplicate(decoder)
        assert generate(model, PROMPTS[1], custom_generate=duplicate(hook)) == expected[1]
    assert decoder.generate(PROMPTS[1]) == expected[1]
