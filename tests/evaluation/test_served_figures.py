"""Sampling as an engine does, and the acceptance length."""

import json
import shutil

import numpy as np
import pytest
import torch
from drafting import decoded_logits, make_drafter, random_tokens
from scipy.stats import chisquare
from tiny import tiny_base, tiny_tokenizer
from transformers import TopKLogitsWarper, TopPLogitsWarper

import speculator
from fms_fsdp.base.generation.sampling import sample_top_k
from fms_fsdp.data.prompts import read_prompts
from speculator.cli import main
from speculator.decoding.decoder import Sampling
from speculator.drafters.draft_cache import DraftCache
from speculator.evaluation.figures import Answer, chain_figures, ratio_interval
from speculator.storage.locate import find_mlp


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.8), (5, 1.0), (7, 0.9)])
def test_both_samplers_have_the_distribution_of_transformers_warpers(top_k, top_p):
    logits, draws = torch.randn(1, 32, generator=torch.manual_seed(0)), 2000
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 32)(None, logits.double() / 0.7))[0]
    sampling = Sampling(temperature=0.7, top_k=top_k, top_p=top_p)
    decoded = torch.tensor([sampling.picker(logits, [position])(0) for position in range(draws)])
    batched = sample_top_k(logits.expand(draws, -1), torch.full((draws,), 0.7), torch.rand(draws), top_k or 32, top_p)
    for tokens in decoded, batched:
        counts = tokens.bincount(minlength=32)
        assert torch.equal(counts > 0, kept := warped.isfinite())
        assert chisquare(counts[kept], draws * warped.softmax(0)[kept]).pvalue > 1e-3


def test_the_chain_by_position_and_by_context():
    answers = [Answer([], 0, 58, [4, 1, 2, 1], 0), Answer([], 0, 300, [1, 1, 2, 4], 0)]
    figures = chain_figures(answers, 3)
    assert figures["acceptance_by_position"] == [0.5, 0.25, 0.25]
    assert [tuple(row.values()) for row in figures["context_lengths"]] == [(64, 3, 7 / 3), (256, 1, 1), (1024, 4, 2)]


def test_an_interval_holds_the_true_ratio_nineteen_times_in_twenty(monkeypatch):
    monkeypatch.setattr("speculator.evaluation.figures.RESAMPLES", 200)
    random = np.random.default_rng(0)
    passes = random.integers(20, 80, (100, 60))
    intervals = [ratio_interval(row * random.normal(1.6, 0.3, 60), row) for row in passes]
    assert 86 <= sum(low < 1.6 < high for low, high in intervals) <= 99


@pytest.mark.parametrize("timed", [True, False])
def test_evaluate_follows_its_flags_and_the_models_config(timed, finished_run, tiny_folder, tmp_path, capsys):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    own = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1, "eos_token_id": 0}
    (model / "generation_config.json").write_text(json.dumps(own))

    def evaluate(*flags):
        fixed = [f"--speculator_path={finished_run}", f"--model_path={model}", f"--output={tmp_path}/out.json"]
        main(["evaluate", *fixed, "--max_prompts=3", "--max_new_tokens=8", "--tree_size=2", f"--timed={timed}", *flags])
        result = json.loads((tmp_path / "out.json").read_text())
        return result, ["".join(text for text, _ in answer["spans"]) for answer in result["answers"]]

    greedy, texts = evaluate("--draft_tokens=5")
    assert len(greedy["acceptance_by_position"]) == 5
    assert 1 + sum(greedy["acceptance_by_position"]) == pytest.approx(greedy["chain_acceptance_length"])
    assert "temperature=0.6, top_k=20" in capsys.readouterr().out
    followed, sampled = evaluate("--generation_config")
    assert (followed["temperature"], followed["top_k"]) == (0.6, 20) and sampled != texts
    assert followed["generation_config_left_out"] == {"repetition_penalty": 1.1}
    assert evaluate("--generation_config", "--top_k=1")[1] == evaluate("--temperature=2", "--top_p=1e-6")[1] == texts


def test_the_python_decoder_takes_top_p(finished_run):
    decoder = speculator.load(finished_run, max_new_tokens=8, tree_size=2, draft_tokens=1)
    assert decoder.generate("Hi", temperature=5, top_p=1e-6) == decoder.generate("Hi")


def test_a_prompt_is_the_whole_conversation_up_to_the_turn_that_is_asked_for(tmp_path):
    roles = "system", "user", "assistant", "user"
    chat = [{"role": role, "content": f"text {number}"} for number, role in enumerate(roles)]
    rows = [{"messages": chat}, {"messages": [*chat, {"role": "assistant", "content": "x"}]}, {"turns": ["a", "b"]}]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokenizer, expected = tiny_tokenizer(), [chat, chat, [{"role": "user", "content": "a"}]]
    assert [prompt.tokens(tokenizer) for prompt in read_prompts(str(tmp_path / "chats.jsonl"))] == [
        tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"] for messages in expected
    ]


@torch.no_grad()
def test_the_chains_that_vllm_gets_in_a_batch_are_those_of_our_decoder(finished_run):
    base = tiny_base()
    drafter, features, tokens = make_drafter("mlp", base), torch.randn(5, 32), random_tokens(5)
    for state, token, chain in zip(features, tokens, drafter.greedy_chains(features, tokens, 3)):
        logits = decoded_logits(drafter, DraftCache(), token[None], state[None], chain[None, :2])[0]
        assert torch.equal(drafter.vocabulary[logits.argmax(-1)], chain)
    with pytest.raises(speculator.UserError, match="another size"):
        find_mlp(str(finished_run), None, tiny_base(hidden_size=64).config)
