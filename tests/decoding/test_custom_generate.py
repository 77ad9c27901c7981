"""`custom_generate` gives what `generate` gives, for every argument, or an error that names the argument."""

import inspect

import pytest
import torch
from tiny import VOCAB_SIZE, tiny_model, tiny_tokenizer
from transformers import (
    DynamicCache,
    GenerationConfig,
    GenerationMixin,
    LlamaForCausalLM,
    LogitsProcessorList,
    MaxLengthCriteria,
    StoppingCriteriaList,
    SuppressTokensLogitsProcessor,
    WatermarkingConfig,
)

import speculator

PROMPT = torch.tensor([[5, 6, 7, 5, 6]])
SAMPLING = {"do_sample": True}
# The random model is made to repeat itself, so that drafts are accepted.
REPEATING = {"sequence_bias": [[[5, 6], 20.0], [[6, 7], 20.0], [[7, 5], 20.0]]}


def stock_tokens():
    return tiny_model().generate(PROMPT, max_new_tokens=12)[0, PROMPT.shape[1] :].tolist()


def obeyed():
    """For each argument, a value that changes the result."""
    first, second, third, *_ = stock_tokens()
    tokenizer = tiny_tokenizer()
    greedy = {
        "max_new_tokens": 3,
        "max_time": 0.0,
        "repetition_penalty": 0.01,
        "encoder_repetition_penalty": 100.0,
        "bad_words_ids": [[second]],
        "forced_eos_token_id": 9,
        "exponential_decay_length_penalty": (1, 50.0),
        "suppress_tokens": [third],
        "begin_suppress_tokens": [first],
        "guidance_scale": 5.0,
        "watermarking_config": WatermarkingConfig(bias=10.0),
        "eos_token_id": third,
        "generation_config": GenerationConfig(suppress_tokens=[second]),
        "logits_processor": LogitsProcessorList([SuppressTokensLogitsProcessor([second])]),
        "prefix_allowed_tokens_fn": lambda row, tokens: [8, 9],
        "inputs": PROMPT[:, :2],
    }
    sampled = {"temperature": 0.2, "top_k": 3, "top_p": 0.3, "min_p": 0.5, "top_h": 0.2, "typical_p": 0.2}
    sampled |= {"epsilon_cutoff": 0.02, "eta_cutoff": 0.9}
    guided = {"guidance_scale": 5.0, "negative_prompt_ids": PROMPT[:, 1:3]}
    # Each with the arguments that it needs beside it.
    return {
        **{name: (value, {}) for name, value in greedy.items()},
        **{name: (value, SAMPLING) for name, value in sampled.items()},
        "do_sample": (True, {}),
        "max_length": (9, {"max_new_tokens": None}),
        "min_length": (12, {"eos_token_id": second}),
        "min_new_tokens": (5, {"eos_token_id": second}),
        "sequence_bias": (REPEATING["sequence_bias"], {}),
        "no_repeat_ngram_size": (2, REPEATING),
        "encoder_no_repeat_ngram_size": (2, REPEATING),
        "forced_bos_token_id": (9, {"inputs": PROMPT[:, :1]}),
        "bos_token_id": (9, {"inputs": None}),
        "stop_strings": (tokenizer.decode([5, 6, 7]), REPEATING | SAMPLING | {"tokenizer": tokenizer}),
        "stopping_criteria": (StoppingCriteriaList([MaxLengthCriteria(9)]), REPEATING),
        "negative_prompt_ids": (PROMPT[:, 1:3], {"guidance_scale": 5.0}),
        "negative_prompt_attention_mask": (torch.tensor([[0, 1]]), guided),
    }


def refused():
    return {
        "num_beams": (2, {}),
        "num_return_sequences": (2, SAMPLING),
        "return_dict_in_generate": (True, {}),
        "synced_gpus": (True, {}),
        "is_assistant": (True, {"num_assistant_tokens": 2}),
        "penalty_alpha": (0.6, {"top_k": 4}),
        "dola_layers": ("low", {}),
        "force_words_ids": ([[9]], {}),
        "constraints": ([object()], {}),
        "assistant_model": (tiny_model(seed=1), SAMPLING),
        "prompt_lookup_num_tokens": (3, SAMPLING),
        "assistant_early_exit": (1, SAMPLING),
        "use_mtp": (True, SAMPLING),
        "assistant_ensemble_weight": (0.5, {}),
        "input_ids": (PROMPT.repeat(2, 1), {"inputs": None}),
        "attention_mask": (torch.tensor([[0, 1, 1, 1, 1]]), {}),
        "position_ids": (torch.tensor([[0, 2, 4, 6, 8]]), {}),
        "inputs_embeds": (torch.ones(1, 5, 32), {}),
        "labels": (PROMPT, {}),
        **{name: (DynamicCache(), {}) for name in {"past_key_values", "cache"} & arguments()},
    }


def harmless():
    return {
        "use_cache": False,
        "cache_implementation": "static",
        "prefill_chunk_size": 2,
        "renormalize_logits": True,
        "remove_invalid_values": True,
        "pad_token_id": 3,
        "logits_to_keep": 1,
        "position_ids": torch.arange(5)[None],
        "attention_mask": torch.ones_like(PROMPT),
        "prompt_lookup_num_tokens": 3,
    }


# Arguments that act only through another, which is tested.
THROUGH_ANOTHER = {
    "num_beams": "early_stopping length_penalty diversity_penalty num_beam_groups low_memory",
    "return_dict_in_generate": "output_attentions output_hidden_states output_scores output_logits",
    "assistant_model": "num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold "
    "assistant_lookbehind target_lookbehind speculation_type",
    "prompt_lookup_num_tokens": "max_matching_ngram_size",
    "cache_implementation": "cache_config max_cache_len compile_config disable_compile continuous_batching_config",
    "inputs": "token_healing decoder_start_token_id",
}


def arguments():
    signatures = map(inspect.signature, (GenerationMixin.generate, LlamaForCausalLM.forward))
    names = {*vars(GenerationConfig()), *(name for signature in signatures for name in signature.parameters)}
    return {name for name in names if name[0] != "_"} - {"self", "kwargs", "custom_generate", "transformers_version"}


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")


def outcome(model, **given):
    """The tokens, and the next random number."""
    torch.manual_seed(0)
    return model.generate(**{"inputs": PROMPT, "max_new_tokens": 12, **given}).tolist(), torch.rand(1).item()


@pytest.fixture(scope="module")
def ours(finished_run):
    return {"custom_generate": speculator.custom_generate(finished_run, tree_size=8)}


def test_no_argument_is_left_out_of_these_tests():
    tested = {*obeyed(), *refused(), *harmless(), "streamer"}
    assert tested >= THROUGH_ANOTHER.keys()
    assert not arguments() - tested - set(" ".join(THROUGH_ANOTHER.values()).split())


def test_an_argument_is_obeyed(ours):
    model = tiny_model()
    for name, (value, others) in obeyed().items():
        expected = outcome(model, **others, **{name: value})
        assert expected[0] != outcome(model, **others)[0], f"{name} changes nothing"
        assert outcome(model, **others, **ours, **{name: value}) == expected, name
    for name, value in harmless().items():
        assert outcome(model, **ours, **{name: value}) == outcome(model, **{name: value}), name


def test_an_argument_that_cannot_be_obeyed_is_named(ours):
    model = tiny_model()
    for name, (value, others) in refused().items():
        if name in arguments():
            with pytest.raises(speculator.UserError, match=f"cannot take [^.]*{name}"):
                outcome(model, **others, **ours, **{name: value})
    with pytest.raises(speculator.UserError, match=r"context of 512 .* max_new_tokens"):
        outcome(model, inputs=PROMPT.repeat(1, 102), **REPEATING, **ours)


def test_images_are_refused_by_name(ours):
    class Seeing(LlamaForCausalLM):
        def forward(self, input_ids, pixel_values=None, **others):
            raise AssertionError

    with pytest.raises(speculator.UserError, match="cannot take pixel_values"):
        outcome(Seeing(tiny_model().config), pixel_values=torch.ones(1, 3, 4, 4), **ours)


@pytest.mark.parametrize("settings", [{}, REPEATING | {"eos_token_id": 6}], ids=["to the end", "stopped in a draft"])
def test_a_streamer_gets_the_same_calls(settings, ours):
    model, streamers = tiny_model(), (Recorder(), Recorder())
    outcome(model, streamer=streamers[0], **settings)
    outcome(model, streamer=streamers[1], **settings, **ours)
    assert streamers[0].calls == streamers[1].calls and streamers[1].calls[-1] == "end"


def test_any_change_to_the_model_is_followed(ours):
    model = tiny_model()
    head, mlp = model.lm_head.weight, model.model.layers[1].mlp
    changes = [
        lambda: model.load_state_dict(tiny_model(seed=1).state_dict()),
        lambda: head.data.copy_(head.data[torch.arange(VOCAB_SIZE).roll(1)]),
        lambda: mlp.up_proj.weight.data.copy_(mlp.up_proj.weight.data.roll(1, 1)),
        lambda: mlp.down_proj.weight.data.neg_(),
        lambda: mlp.register_forward_hook(lambda module, inputs, output: -output),
        lambda: setattr(model.model.layers[0].self_attn, "scaling", 3.0),
    ]
    before = outcome(model, **ours)
    prepared = ours["custom_generate"].ready[model]
    assert outcome(model, **ours) == before and ours["custom_generate"].ready[model] is prepared
    for change in changes:
        change()
        assert before != (before := outcome(model)) == outcome(model, **ours)
