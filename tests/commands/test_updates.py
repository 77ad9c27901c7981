"""One command on a folder of logs, week after week: what it reads, when the export changes, and what a kill leaves."""

import json
import random
import shutil
from contextlib import suppress
from unittest.mock import patch

import forked
import pytest
import torch
from bot_logs import call
from data_fixtures import user, write_jsonl
from kills import Killed, dying, kill_at
from serving import flags, save_ascii_model
from tiny import SMALL_RUN, tiny_tokenizer
from transformers import AutoModelForCausalLM

from fms_fsdp import folders
from fms_fsdp.data.rows import records
from fms_fsdp.data.stream.shards import read_shard
from speculator.cli import main
from speculator.evaluation.html_report import write_report
from speculator.storage.updates import Update
from speculator.training.trainer import Trainer

SECRET = "pw-hunter2"
RUN = SMALL_RUN | {"engine": "vllm", "drafter": "eagle3", "n_speculator_heads": 2, "speculator_width": None}
RUN |= {"corpus_tokens": None, "validation_share": 0.3, "eval_tokens": 24, "eval_prompts": 12, "seq_length": 256}
RUN |= {"report_interval": 100, "checkpoint_interval": 20, "base_dtype": "fp32", "learning_rate": 0.02}


class Team:
    def __init__(self, folder, model):
        self.folder, self.model, self.logs, self.run = folder, model, folder / "logs", folder / "run"

    def log(self, week, count=60, answer=None):
        """Its answers are the model's own."""
        tokenizer, chance = tiny_tokenizer(), random.Random(week)
        chats = [[user(f"{SECRET} {week} {chance.randrange(10**5, 10**6)}")] for _ in range(count)]
        prompts = torch.tensor(tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"])
        made = AutoModelForCausalLM.from_pretrained(self.model).generate(prompts, max_new_tokens=24, do_sample=False)
        answers = [answer(chance) if answer else tokenizer.decode(row[prompts.shape[1] :], True) for row in made]
        write_jsonl(self.logs / f"{week}.jsonl", [call(chat, text, "length") for chat, text in zip(chats, answers)])

    def words(self, steps=40, **changes):
        paths = {"model_path": self.model, "data_path": self.logs, "ckpt_save_path": self.run}
        return ["train", *flags(**RUN | paths | {"num_steps": steps, "stage2_start_step": steps} | changes)]

    def train(self, steps=40, **changes):
        try:
            main(self.words(steps, **changes))
        except SystemExit as stop:
            return stop.code
        return 0

    def export(self, folder="."):
        path = self.run / folder / "speculators"
        return {name: (path / name).read_bytes() for name in ("config.json", "model.safetensors")}

    def outcomes(self):
        return [json.loads(path.read_text())["outcome"] for path in sorted(self.run.glob("updates/*/update.json"))]


@pytest.fixture(scope="module")
def first_week(tmp_path_factory):
    """Barely trained, so that an update can win."""
    folder = tmp_path_factory.mktemp("team")
    team = Team(folder / "own", save_ascii_model(folder / "model"))
    team.log("week1")
    with patch("speculator.commands.train.tuning_of", lambda _: None):
        assert team.train(1, evaluate=True) == 0
    return team


@pytest.fixture
def team(first_week, tmp_path):
    shutil.copytree(first_week.folder, tmp_path / "own")
    return Team(tmp_path / "own", first_week.model)


def test_a_run_is_judged_on_conversations_that_it_was_not_trained_on(first_week):
    figures = json.loads((first_week.run / "evaluation.json").read_text())
    prompts = [json.loads(line)["input_ids"] for line in (first_week.run / "held_out.jsonl").read_text().splitlines()]
    assert figures["on"] == "held-out conversations" and figures["prompts"] == min(len(prompts), 12) > 8
    assert [each["baseline"] for each in figures["comparisons"]] == ["lookup alone"]
    logged = [document["tokens"].tolist() for document in read_shard(first_week.run / "prepared/shards/0000000.arrow")]
    assert all(any(text[: len(prompt)] == prompt for text in logged) for prompt in prompts)


def test_week_after_week(team, monkeypatch, capsys):
    first, opened, rows = team.export(), set(), records._rows
    monkeypatch.setattr(records, "_rows", lambda path, *rest: opened.add(path.name) or rows(path, *rest))
    monkeypatch.setattr("speculator.commands.train.write_report", write_report)
    team.log("week2")
    assert team.train() == 0 and team.export() != first == team.export("updates/previous")
    assert {name for name in opened if "week" in name} == {"week2.jsonl"}
    second, figures = team.export(), json.loads((team.run / "evaluation.json").read_text())
    compared = [(each["on"].split()[0], each["baseline"]) for each in figures["comparisons"]]
    assert compared == [
        ("held-out", "its start"),
        ("held-out", "lookup alone"),
        ("earlier", "its start"),
        ("built-in", "its start"),
    ]

    assert team.train() == 3 and "nothing new" in capsys.readouterr().err
    (team.logs / "week1.jsonl").unlink()
    team.log("week3")
    assert team.train(2, learning_rate=1e-9) == 3
    team.log("week4", 2, lambda _: "")
    (team.logs / "week4.jsonl").write_bytes(b"{ not a log\n\xff\n" * 50)
    assert team.train() == 3
    team.log("week5", answer=lambda chance: "".join(chance.choices("éøñü", k=12)))
    assert team.train() == 3
    assert team.outcomes() == ["served", "served", "not better", "too little", "junk"]
    assert (team.export(), team.export("updates/previous")) == (second, first) and not any(
        team.run.glob("updates/*/.work")
    )

    main(["rollback", str(team.run)])
    assert team.export() == first and team.outcomes()[1] == "rolled back"
    report = (team.run / "report.html").read_text()
    assert "Acceptance length by update" in report and "junk" in report and SECRET not in report
    for path in *team.run.glob("**/speculator*/*"), team.run / "evaluation.json":
        assert SECRET.encode() not in path.read_bytes()


def test_an_update_trains_on_as_much_of_the_old_as_of_the_new_and_on_nothing_held_out(team, monkeypatch):
    team.log("week2", 30)
    seen, step = set(), Trainer.step

    def noting(trainer, parts, *rest):
        seen.update(
            tuple(part.text.tokens.flatten()[span.slots].tolist()) for part in parts for span in part.text.spans()
        )
        return step(trainer, parts, *rest)

    monkeypatch.setattr(Trainer, "step", noting)
    earlier = (team.run / "held_out.jsonl").read_text()
    assert team.train() == 0
    texts, lines = list(map(tiny_tokenizer().decode, seen)), earlier + (team.run / "held_out.jsonl").read_text()
    questions = [{text.split("<|end|>")[0] for text in texts if week in text} for week in ("week1", "week2")]
    assert 0.5 < len(questions[0]) / len(questions[1]) < 2
    held_out = [tiny_tokenizer().decode(json.loads(line)["input_ids"]) for line in lines.splitlines()]
    assert len(held_out) > 15 and not any(text.startswith(prompt) for text in texts for prompt in held_out)


def test_a_few_new_conversations_wait_for_more(team):
    for week in range(2, 12):
        team.log(f"day{week}", 6)
        if team.train() == 0:
            break
    assert team.outcomes()[1] == "too little" and team.outcomes()[-1] == "served"


def test_a_kill_at_any_write_leaves_a_whole_export_and_the_same_command_ends_the_update(team, monkeypatch):
    """Each try dies one write later than the last got to, so the update moves on between the kills."""
    first, seen, real = team.export(), [], folders.flush
    team.log("week2")
    for tries in range(200):
        with monkeypatch.context() as patched, suppress(Killed):
            patched.setattr(folders, "flush", dying(real, 1 + 3 * tries))
            assert team.train(20, eval_prompts=12) == 0 or team.outcomes()[-1] == "served"
            break
        seen.append(team.export())
        team.log(f"later{tries}", 1)
        if team.outcomes()[1:] == ["served"]:
            break
    assert tries > 5 and team.outcomes() == ["served", "served"] and team.export("updates/previous") == first
    assert team.export() != first and all(each in (first, team.export()) for each in seen) and seen[4] == first


def test_a_kill_between_the_win_and_the_export_loses_neither_drafter(team, monkeypatch):
    first = team.export()
    team.log("week2")
    with monkeypatch.context() as patched, pytest.raises(Killed):
        patched.setattr(Update, "end", dying(Update.end, 3))
        team.train()
    won = team.export()
    assert team.outcomes()[-1] == "won" and team.train() == 0
    assert team.export() == won != first == team.export("updates/previous")


def test_a_first_run_that_was_killed_resumes_on_the_logs_that_it_began_with(team, monkeypatch):
    shutil.rmtree(team.run)
    kill_at(2, monkeypatch, lambda _: team.train(3, checkpoint_interval=1), None)
    team.log("week2")
    assert team.train(3, checkpoint_interval=1) == 0 and team.outcomes() == []
    assert team.train() == 0 and team.outcomes() == ["served", "served"]


def test_what_an_update_cannot_obey_is_refused(team, refusal, tmp_path):
    team.log("week2")
    assert "--validation_share" in refusal(main, team.words(validation_share=0.1))
    assert "other weights" in refusal(main, team.words(model_path=save_ascii_model(tmp_path / "other", seed=1)))
    assert "No update" in refusal(main, ["rollback", str(team.run)])


def test_two_ranks_make_an_update(team):
    first = team.export()
    team.log("week2")
    assert forked.finish(forked.start(2, main, team.words(global_batch_size=2))) == [0, 0] and team.export() != first
    assert forked.finish(forked.start(2, main, team.words(global_batch_size=2))) == [3, 0]
