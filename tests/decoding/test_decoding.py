from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from tiny import ARCHITECTURES, tiny_base, tiny_model

from fms_fsdp.base.generation import Request, Turn, generate
from fms_fsdp.base.trace import FINAL
from fms_fsdp.data.prompts import Prompt
from speculator.decoding.decoder import Sampling, decode, replay, tokens_of
from speculator.decoding.drafting import Drafting, Strategy
from speculator.decoding.frozen_drafter import FrozenDrafter
from speculator.decoding.lookup import Lookup
from speculator.decoding.tree import Tree
from speculator.drafters import FAMILIES, FROM_SCRATCH
from speculator.evaluation.answers import chain_lengths
from speculator.evaluation.measure import evaluate
from speculator.settings.drafter import DrafterSettings
from speculator.settings.train import ObjectiveOptions
from speculator.training.objective.alignment import Objective, align, chain_passes

# So few tokens that even an untrained drafter's tree is often accepted, deep and off its first branch.
VOCABULARY = 8
PROMPT = [3, 4, 5, 3, 4, 6, 2, 3]


def drafter_for(base, family="mlp"):
    torch.manual_seed(0)
    kind = FAMILIES[family]
    return kind(kind.shape_for(base.config, DrafterSettings(speculator_width=32))).initialize(
        base.embedding, base.head.weight
    )


def wide_tree(base, family="mlp"):
    return Strategy(FrozenDrafter(drafter_for(base, family), base), lookup=True, costs=[1.0] * 41, min_probability=0.0)


def endless(architecture):
    base = tiny_base(architecture, vocab_size=VOCABULARY)
    base.end_tokens = frozenset()
    return base


@pytest.mark.parametrize("family", FROM_SCRATCH)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_speculation_gives_the_tokens_of_transformers(architecture, family):
    base, stock = endless(architecture), tiny_model(architecture, vocab_size=VOCABULARY)
    passes = list(decode(base, wide_tree(base, family), PROMPT, Sampling(40)))
    expected = stock.generate(torch.tensor([PROMPT]), max_new_tokens=40, do_sample=False, eos_token_id=None)
    assert tokens_of(passes) == expected[0, len(PROMPT) :].tolist()
    assert len(passes) < 30


def test_decoding_stops_at_an_end_token_inside_a_draft():
    base = endless("llama")
    sampling = Sampling(40, temperature=1.0)
    passes = list(decode(base, wide_tree(base), PROMPT, sampling))
    text = tokens_of(passes)
    for end in {token for made in passes for token in made.tokens[:-1]}:
        base.end_tokens = frozenset([end])
        assert tokens_of(decode(base, wide_tree(base), PROMPT, sampling)) == text[: text.index(end) + 1]


def test_a_seed_gives_one_sampled_text_with_any_draft():
    base = endless("gemma2")
    for seed in range(3):
        sampling = Sampling(30, 0.9, seed)
        plain = tokens_of(decode(base, Strategy(), PROMPT, sampling))
        assert tokens_of(decode(base, wide_tree(base), PROMPT, sampling)) == plain


def test_rounding_does_not_change_what_a_seed_samples_from_a_large_vocabulary():
    logits, rounding = torch.randn(2, 50_000, generator=torch.Generator().manual_seed(0))
    both = torch.stack([2 * logits, 2 * logits + 1e-4 * rounding])
    picks = (Sampling(temperature=1.0).picker(both, [at, at]) for at in range(300))
    assert all(pick(0) == pick(1) for pick in picks)


@torch.no_grad()
def chance_of_samples(family):
    """The chi-square p-value of the second and third sampled tokens, against the stock model's exact distribution."""
    changes = {"vocab_size": VOCABULARY, "num_hidden_layers": 1}
    base, stock = tiny_base("llama", **changes), tiny_model("llama", **changes)
    base.end_tokens, samples = frozenset(), 300
    pairs = torch.cartesian_prod(*[torch.arange(VOCABULARY)] * 2)
    chances = stock(torch.cat([torch.tensor(PROMPT).expand(len(pairs), -1), pairs], 1)).logits[:, -3:].softmax(-1)
    reach = chances[:, :2].gather(2, pairs[..., None]).prod(1)
    expected = (reach * chances[:, 2]).view(VOCABULARY, -1).sum(0).double().numpy() * samples
    strategy = Strategy(FrozenDrafter(drafter_for(base, family), base), lookup=True, costs=[1.0] * 4)
    drawn = [tokens_of(decode(base, strategy, PROMPT, Sampling(3, 1.0, seed))) for seed in range(samples)]
    observed = np.bincount([second * VOCABULARY + third for _, second, third in drawn], minlength=VOCABULARY**2)
    rare = expected < 5
    observed, expected = ([*counts[~rare], counts[rare].sum()] for counts in (observed, expected))
    return chisquare(observed, np.array(expected) * samples / sum(expected)).pvalue


@pytest.mark.parametrize("family", FROM_SCRATCH)
def test_sampled_speculation_has_the_models_distribution(family):
    assert chance_of_samples(family) > 0.001


def test_that_test_catches_a_verifier_that_favours_the_draft(monkeypatch):
    honest, random = Tree.verify, np.random.default_rng(0)

    def biased(tree, next_token):
        lenient = len(tree.tokens) > 1 and random.random() < 0.4
        return honest(tree, lambda node: tree.tokens[1] if lenient and node == 0 else next_token(node))

    monkeypatch.setattr(Tree, "verify", biased)
    assert chance_of_samples("mlp") < 0.001


@pytest.mark.parametrize("family", FROM_SCRATCH)
def test_passes_counted_from_an_answer_are_those_that_decoding_makes(family):
    base, sampling = endless("llama"), Sampling(40, 1.0)
    tree = wide_tree(base, family)
    passes = list(decode(base, tree, PROMPT, sampling))
    features = torch.cat([made.features for made in passes])
    for other in tree, Strategy.chain(tree.drafter), Strategy(lookup=True, costs=[1.0] * 6):
        decoded = list(decode(base, other, PROMPT, sampling))
        replayed = replay(other, PROMPT, tokens_of(passes), features)
        assert [made.tokens for made in replayed] == [made.tokens for made in decoded]


@pytest.mark.parametrize("family", FROM_SCRATCH)
@torch.no_grad()
def test_validation_predicts_the_chain_that_decoding_drafts(family, monkeypatch):
    monkeypatch.setattr("fms_fsdp.backends.plain.Plain.packs", lambda *_: False)  # rounding changes some drafts
    base = endless("llama")
    drafter = drafter_for(base, family)
    trace = generate(base, [Request([Turn(PROMPT, 200)], [0])], {FINAL, *drafter.aux_layers})
    batch = align(trace, 3)
    _, _, hits = Objective(drafter, base.head, ObjectiveOptions())(batch, torch.ones(3))
    tokens, passes = chain_passes(batch, hits)
    answer = trace.tokens[0, len(PROMPT) :].tolist()
    chain = Strategy.chain(FrozenDrafter(drafter, base))
    features = drafter.features(trace.states)[0]
    assert tokens > passes == len(list(replay(chain, PROMPT, answer, features))) - 1
    lengths = chain_lengths(drafter, PROMPT, answer, features)
    assert (sum(lengths), len(lengths)) == (tokens, passes)


@pytest.mark.parametrize("timed", [True, False])
@torch.no_grad()
def test_the_acceptance_length_is_of_the_weights_as_exported(timed, tiny_folder):
    """A large row added to all of the LM head's changes no draft, but leaves nothing of the head in 16 bits or 8."""
    base = endless("llama")
    base.name, drafter = tiny_folder, drafter_for(base, "eagle3")

    def measured():
        strategy = Strategy.chain(FrozenDrafter(drafter, base))
        result = evaluate(base, strategy, [Prompt(tuple(PROMPT))], Sampling(100, 1.0), timed=timed)
        return result["chain_acceptance_length"], result["acceptance_length"]

    exact, rounded = measured()
    (head,) = drafter.heads()
    head += 1000 * head.abs().max() * torch.randn(head.shape[1])
    exact_after, rounded_after = measured()
    assert exact_after == exact > 1 and rounded_after != rounded


def test_lookup_follows_the_longest_match_as_a_plain_search_does():
    random = np.random.default_rng(0)
    for _ in range(200):
        text = random.integers(3, size=random.integers(2, 30)).tolist()
        lookup = Lookup()
        lookup.extend(text)
        suffixes = (text[-length:] for length in range(len(text) - 1, 0, -1))
        ends = range(len(text) - 1, 0, -1)
        following = (text[end] for suffix in suffixes for end in ends if text[:end][-len(suffix) :] == suffix)
        assert next(iter(lookup.guesses(lookup.matches)), None) == next(following, None)


def test_the_tree_shrinks_to_nothing_where_verifying_is_dear():
    text, features = [1, 2, 3] * 6, torch.zeros(17, 0)
    cheap, dear = (Strategy(lookup=True, costs=[1 + step * size for size in range(8)]) for step in (0.01, 1.0))
    assert Drafting(cheap).propose(text, features, 20).tokens == [3, 1, 2, 3, 1, 2, 3, 1]
    assert Drafting(dear).propose(text, features, 20).tokens == [3]


def test_a_drafter_that_keeps_missing_is_asked_less_often_and_still_reads_all_the_text():
    base = tiny_base()
    frozen = FrozenDrafter(drafter_for(base), base)
    frozen.module.vocabulary = torch.zeros_like(frozen.module.vocabulary)
    answer, features = [1] * 81 + [0] * 20, torch.randn(120, base.config.hidden_size)
    with patch.object(frozen, "guesser", wraps=frozen.guesser) as guesser:
        list(replay(Strategy(frozen, costs=[1.0]), PROMPT, answer, features))
    asked = [len(call.args[1]) - len(PROMPT) for call in guesser.call_args_list]
    assert asked == [*range(1, 9), *range(16, 89, 8), *range(89, 101)]
    assert torch.equal(torch.cat([call.args[2] for call in guesser.call_args_list]), features[: len(PROMPT) + 99])
