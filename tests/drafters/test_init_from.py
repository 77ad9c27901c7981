"""Starting from a trained speculator: its vocabulary follows the data, and each drafter flag is obeyed or refused."""

import json
import shutil
from dataclasses import fields, replace

import numpy as np
import pytest
import torch
import yaml
from drafting import VARIANTS, make_drafter, random_tokens, read, unrolled_logits
from tiny import VOCAB_SIZE, tiny_base, tiny_tokenizer

from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from speculator.cli import main
from speculator.drafters import FAMILIES
from speculator.drafters.draft_vocabulary import commonest_tokens, weights_for_vocabulary
from speculator.drafters.stored import Speculator, write_speculator
from speculator.settings.drafter import DrafterSettings
from speculator.settings.train import TrainConfig
from speculator.training.plan.recipes import SMALL_STEPS, with_defaults
from speculator.training.start import choose_start

SHORT = {"num_steps": 2, "stage2_start_step": 2, "speculator_width": None, "batch_size": 4}
REDUCING = [variant for variant, (family, _) in VARIANTS.items() if FAMILIES[family].reduces_vocabulary]


def moved(drafter, vocabulary, base):
    other = type(drafter)(replace(drafter.shape, draft_vocab_size=len(vocabulary)))
    other.load_state_dict(weights_for_vocabulary(drafter, vocabulary, base.head.weight))
    return other


@pytest.mark.parametrize("variant", REDUCING)
@pytest.mark.parametrize("size", [1, 40, 100, VOCAB_SIZE])
@torch.no_grad()
def test_a_token_that_stays_keeps_its_logits(variant, size):
    base = tiny_base()
    drafter = make_drafter(variant, base)
    trace, vocabulary = read(base, drafter, random_tokens(2, 12)), torch.randperm(VOCAB_SIZE)[:size].sort().values
    before, after = unrolled_logits(drafter, trace), unrolled_logits(moved(drafter, vocabulary, base), trace)
    stay, stayed = torch.isin(drafter.vocabulary, vocabulary), torch.isin(vocabulary, drafter.vocabulary)
    torch.testing.assert_close(after[..., stayed], before[..., stay], atol=1e-4, rtol=1e-4)
    assert after.isfinite().all()


@pytest.mark.parametrize("variant", ["mlp", "eagle3", "dflash", "llama"])
@torch.no_grad()
def test_a_frozen_head_gives_a_token_that_returns_the_logits_that_it_had(variant):
    """Even from fewer tokens than the head has columns."""
    base = tiny_base()
    drafter = make_drafter(variant, base)
    again = moved(moved(drafter, drafter.vocabulary[::10].clone(), base), drafter.vocabulary, base)
    trace = read(base, drafter, random_tokens(2, 12))
    torch.testing.assert_close(unrolled_logits(again, trace), unrolled_logits(drafter, trace), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_learned_head_gives_a_new_token_the_row_that_the_others_imply():
    base = tiny_base()
    drafter, rule = make_drafter("eagle3-own-head", base), torch.randn(32, 32)
    drafter.lm_head.weight.copy_(base.head.weight[drafter.vocabulary] @ rule + 1)
    rows, expected = moved(drafter, torch.arange(VOCAB_SIZE), base).lm_head.weight, base.head.weight @ rule + 1
    assert (rows - expected).std() < 0.05 * expected.std()


def test_tokens_that_the_new_data_lacks_stay_before_any_others_come():
    counts = np.array([0, 0, 5, 0, 0, 1, 0, 0])
    assert commonest_tokens(counts, 4).tolist() == [0, 1, 2, 5]
    assert commonest_tokens(counts, 4, known=torch.tensor([3, 4, 6, 7])).tolist() == [2, 3, 4, 5]


def text_of(path, letters, seed):
    random = np.random.default_rng(seed)
    lines = ({"text": "".join(random.choice(list(letters), 60))} for _ in range(40))
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def ids(letters):
    return set(tiny_tokenizer().convert_tokens_to_ids(list(letters)))


@pytest.fixture(scope="module")
def on_letters(train, tmp_path_factory):
    """An EAGLE-3 that drafts four of the eight letters of its data."""
    folder = tmp_path_factory.mktemp("letters")
    data = text_of(folder / "letters.jsonl", "abcdefgh", 0)
    return folder / "run", *train(folder / "run", **SHORT, drafter="eagle3", data_path=data, draft_vocab_size=4)


def test_a_run_reports_the_share_of_its_targets_outside_the_vocabulary(on_letters, finished_run):
    _, weights, metrics = on_letters
    assert set(weights["vocabulary"].tolist()) < ids("abcdefgh")
    assert np.mean([line["outside_vocabulary"] for line in metrics]) == pytest.approx(0.5, abs=0.1)
    whole = map(json.loads, (finished_run / "metrics.jsonl").read_text().splitlines())
    assert {line["outside_vocabulary"] for line in whole} == {0}


@pytest.mark.parametrize("size", [None, 9])
def test_init_from_chooses_the_vocabulary_for_the_new_data(on_letters, train, tmp_path, capsys, size):
    earlier, before, _ = on_letters
    flags = {**SHORT, "init_from": earlier, "data_path": text_of(tmp_path / "digits.jsonl", "1234", 1)}
    after, metrics = train(tmp_path / "run", **flags, draft_vocab_size=size, learning_rate=1e-9)
    end_and_letters = {0, *before["vocabulary"].tolist()} if size else set()
    assert set(after["vocabulary"].tolist()) == ids("1234") | end_and_letters
    assert max(line["outside_vocabulary"] for line in metrics) < 0.05
    assert "of the targets are outside the draft vocabulary" in capsys.readouterr().err
    torch.testing.assert_close(after["fc.weight"], before["fc.weight"])

    recorded = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (recorded["drafter"], recorded["speculator_width"], recorded["draft_vocab_size"]) == (
        "eagle3",
        32,
        size or 4,
    )
    main(["train", f"--config={tmp_path}/run/config.yaml", f"--ckpt_save_path={tmp_path}/again"])
    assert len({(tmp_path / run / "speculator/model.safetensors").read_bytes() for run in ("run", "again")}) == 1


def test_a_resume_keeps_the_vocabulary_that_it_chose(on_letters, train, tmp_path):
    flags = {**SHORT, "init_from": on_letters[0], "data_path": text_of(tmp_path / "digits.jsonl", "123", 1)}
    flags |= {"draft_vocab_size": 6, "n_speculator_heads": 5, "checkpoint_interval": 1}
    unbroken, metrics = train(tmp_path / "run", **flags)
    assert len(metrics[0]["loss_by_depth"]) == 5
    for made_later in "speculator", "checkpoints/step_2_ckp":
        shutil.rmtree(tmp_path / "run" / made_later)
    resumed, _ = train(tmp_path / "run", **flags)
    assert all(torch.equal(resumed[name], unbroken[name]) for name in unbroken)


def start_with(trained=None, **flags):
    given = TrainConfig(model_path="tiny", **flags)
    return choose_start(tiny_base(), with_defaults(given, World()), given, trained)


def saved(folder, variant, **changes):
    base = tiny_base()
    write_speculator(Speculator(make_drafter(variant, base, **changes), base.name, base.config), folder)
    return str(folder)


OTHER_VALUES = {
    "n_speculator_heads": 2,
    "speculator_width": 16,
    "speculator_layers": 3,
    "speculator_attention_heads": 2,
    "speculator_units": 64,
    "speculator_tie_weights": False,
    "speculator_scale_input": False,
    "speculator_tables": "random",
    "draft_vocab_size": 50,
    "previous_token_rank": 2,
    "confidence_head": True,
    "sliding_window": 7,
    "fc_norm": False,
    "freeze_experts": True,
}


@pytest.mark.parametrize("family", sorted({family for family, _ in VARIANTS.values()}))
@pytest.mark.parametrize("existing", [False, True])
def test_every_drafter_flag_changes_the_shape_or_says_why_not(tmp_path, caplog, family, existing):
    assert {field.name for field in fields(DrafterSettings)} == {"engine", "drafter", "init_from", *OTHER_VALUES}
    origin = {"init_from": saved(tmp_path, family, confidence_head=False)} if existing else {"drafter": family}
    plain, obeyed = start_with(**origin).shape, set()
    for name, value in OTHER_VALUES.items():
        try:
            start = start_with(**origin, **{name: value})
        except UserError as error:
            assert "--" in str(error)
            continue
        if f"--{name} has no effect with --drafter={family}" in caplog.text:
            assert start.shape == plain and start.settings[name] == getattr(DrafterSettings, name)
        else:
            assert start.shape != plain and start.shape.settings()[name] == value, name
            obeyed.add(name)
    assert "n_speculator_heads" in obeyed and ("draft_vocab_size" in obeyed) == FAMILIES[family].reduces_vocabulary


def test_a_flag_that_the_weights_rule_out_is_named(tmp_path):
    with pytest.raises(UserError, match=r"--drafter=dflash cannot be obeyed, since .* has drafter=mlp"):
        start_with(init_from=saved(tmp_path, "mlp-untied"), drafter="dflash")
    with pytest.raises(UserError, match="--n_speculator_heads=4 cannot be obeyed"):
        start_with(init_from=str(tmp_path), n_speculator_heads=4)


def test_a_run_whose_recorded_flags_were_never_obeyed_still_resumes(tmp_path):
    flags = {"init_from": saved(tmp_path, "eagle3"), "speculator_width": 4096, "draft_vocab_size": 0}
    start = start_with({"depth": 3, "draft_vocab_size": 100}, **flags)
    assert start.shape == start.existing.shape


def test_a_run_of_a_dflash_keeps_the_shape_that_its_release_chose():
    sizes = {"depth": 3, "taps": [1, 2, 3], "rope_theta": 1e6, "sliding_window": None, "sliding_layers": []}
    shape = start_with(sizes | {"causal_layers": []}, drafter="dflash", previous_token_rank=4).shape
    assert (shape.depth, shape.taps, shape.rope_theta, shape.window(0)) == (3, (1, 2, 3), 1e6, None)
    assert not shape.rescaled and not shape.causal_layers


def test_a_start_from_the_whole_vocabulary_says_what_is_faster(finished_run, train, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(SMALL_STEPS, "draft_vocab_size", 50)
    main(["export", f"--speculator_path={finished_run}", "--format=fms", f"--output={tmp_path}/fms"])
    flags = {**SHORT, "init_from": tmp_path / "fms", "use_dummy_dataset": True}
    train(tmp_path / "slow", **flags)
    assert "drafts from all 264 tokens. With --draft_vocab_size=50" in capsys.readouterr().err
    assert len(train(tmp_path / "fast", **flags, draft_vocab_size=50)[0]["head.0.weight"]) == 50
