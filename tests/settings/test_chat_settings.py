"""--chat_template and --chat_template_kwargs, through the commands."""

import json

import pytest
import yaml
from safetensors.torch import load_file
from tiny import tiny_tokenizer

import speculator
from fms_fsdp.data.chat.template import Template
from fms_fsdp.data.stream.index import answer_starts
from fms_fsdp.data.stream.shards import read_shard
from speculator.cli import main

TEMPLATE = (
    "{{ mood }}{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>{% if enable_thinking is false %}<mull></mull>{% endif %}{% endif %}"
)
KWARGS = {"mood": "Calm.", "enable_thinking": False}
CUE = "<|end|><|start|><mull></mull>"
TOKENIZER = tiny_tokenizer()


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "served.jinja"
    path.write_text(TEMPLATE)
    return {"chat_template": path, "chat_template_kwargs": json.dumps(KWARGS)}


@pytest.fixture(scope="module")
def run(train, chat, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat") / "run"
    train(folder, **chat, num_steps=3, stage2_start_step=2, corpus_tokens=300)
    return folder


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that is made."""
    made, original = [], Template.prompt

    def prompt(self, chat):
        made.append(TOKENIZER.decode(tokens := original(self, chat)))
        return tokens

    monkeypatch.setattr(Template, "prompt", prompt)
    return made


def command(name, **flags):
    main([name, *(f"--{flag}={value}" for flag, value in {"device": "cpu", **flags}.items())])


def contexts(folder):
    """The text before the first trained token of each document."""
    documents = [document for path in sorted(folder.rglob("*.arrow")) for document in read_shard(path)]
    return [TOKENIZER.decode(document["tokens"][: answer_starts(document)[0]]) for document in documents]


def test_the_corpus_is_rendered_with_them_and_stage_2_starts_at_an_answer(run):
    texts = contexts(run / "corpus")
    assert texts and all(text.startswith("Calm.<|start|>") and text.endswith(CUE) for text in texts)


def test_they_are_recorded_with_the_run_and_on_the_model_card(run, chat, train, refusal):
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert config["chat_template"] == str(chat["chat_template"])
    assert json.loads(config["chat_template_kwargs"]) == KWARGS
    assert (run / "speculator/trained_chat_template.jinja").read_text() == TEMPLATE
    card = (run / "speculator/README.md").read_text()
    assert "chat_template.jinja" in card and '"mood": "Calm."' in card
    assert "chat_template_kwargs was" in refusal(train, run, **chat | {"chat_template_kwargs": '{"mood": "Wild."}'})


def test_decoding_takes_those_of_training_unless_told_otherwise(run, prompts, tmp_path):
    (tmp_path / "prompts.txt").write_text("q\n")
    command("generate", speculator_path=run, prompt="q", max_new_tokens=2, tree_size=2)
    command("evaluate", speculator_path=run, prompts=tmp_path / "prompts.txt", max_new_tokens=2, tree_size=2)
    assert set(prompts) == {f"Calm.<|start|>q{CUE}"} and len(prompts) >= 2
    speculator.load(run, chat_template_kwargs={"mood": "Wild."}, tree_size=2).generate("q", max_new_tokens=2)
    assert prompts[-1] == "Wild.<|start|>q<|end|><|start|>"


def test_prepare_and_capture_take_them(tiny_folder, chat, tmp_path):
    (source := tmp_path / "prompts.txt").write_text("q\n")
    command("prepare", model_path=tiny_folder, input=source, output=tmp_path / "out", answer_length=4, **chat)
    assert contexts(tmp_path / "out") == [prompt := f"Calm.<|start|>q{CUE}"]
    output = tmp_path / "states.safetensors"
    command("capture", model_path=tiny_folder, prompts=source, modules="model.norm", output=output, **chat)
    assert {len(states) for states in load_file(output).values()} == {len(TOKENIZER.encode(prompt))}


def test_a_model_that_reasons_gets_room_for_whole_answers(train, chat, tmp_path):
    def chosen(name, **flags):
        train(tmp_path / name, use_dummy_dataset=True, num_steps=1, corpus_tokens=None, answer_length=None, **flags)
        return yaml.safe_load((tmp_path / name / "config.yaml").read_text())["answer_length"]

    assert chosen("on", chat_template=chat["chat_template"]) == 12 * chosen("off", **chat)


def test_show_prints_documents_and_writes_nothing(tiny_folder, chat, tmp_path, capsys):
    rows = [{"prompt": "a", "answer": "b" * 450, "tool_choice": "none"}, {"prompt": "c"}, {"prompt": "unseen"}]
    (source := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command("prepare", model_path=tiny_folder, input=source, output=tmp_path / "out", show=2, **chat)
    printed = capsys.readouterr().out
    assert f"Calm.<|start|>a{CUE}⟦{'b' * 450}<|end|>⟧" in printed and f"c{CUE}⟦(the model's answer)" in printed
    assert "unseen" not in printed and "'tool_choice' (1)" in printed
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"chat_template": "missing.jinja"}, "Cannot read --chat_template"),
        ({"chat_template": "{% for %}"}, "refused by the model's chat template"),
        ({"chat_template": "{{ 1 }}"}, "not shown once"),
        ({"chat_template_kwargs": "{enable_thinking: false}"}, "must be a JSON object"),
        ({"chat_template_kwargs": '{"tokenize": true}'}, "cannot set tokenize"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_is_written(train, refusal, tmp_path, flags, message):
    assert message in refusal(train, tmp_path / "run", **flags)
    assert not (tmp_path / "run").exists()
