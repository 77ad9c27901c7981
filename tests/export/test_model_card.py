"""The model card, as a Markdown renderer reads it."""

import json
import shlex

import huggingface_hub.constants
import pytest
import yaml
from drafting import make_drafter
from markdown_it import MarkdownIt
from tiny import TEMPLATE, save_tiny, tiny_base

from speculator.cli import main
from speculator.drafters.stored import Speculator, read_speculator, write_speculator
from speculator.export import export, exported_base_name, serving_command

COMMIT = "a" * 40
MARKUP = [
    "a`<b>x</b>`",
    "``` <i>",
    "a\n\n<script>x</script>",
    "a\n```\n<img src=x>",
    "a|<b>",
    "\n---\n# [x](y)",
    "\r\r<b>",
]


def card_in(folder):
    _, header, body = (folder / "README.md").read_bytes().decode().split("---\n", 2)
    blocks = MarkdownIt().enable("table").parse(body)
    return yaml.safe_load(header), [token for block in blocks for token in (block, *(block.children or ()))]


def texts(tokens, kind):
    return [token.content for token in tokens if token.type == kind]


@pytest.mark.parametrize("text", MARKUP)
def test_what_a_user_typed_stays_text(tmp_path, text):
    base = tiny_base()
    for folder, word in ("plain", "word"), ("marked", text):
        chat = {"chat_template": word, "chat_template_kwargs": {word: word}}
        speculator = Speculator(make_drafter("eagle3", base), f"/{word}", base.config, {"device": word}, chat, word)
        export(speculator, "speculators", tmp_path / folder)
    (_, plain), (header, marked) = card_in(tmp_path / "plain"), card_in(tmp_path / "marked")
    assert [token.type for token in marked] == [token.type for token in plain]
    assert header == {"pipeline_tag": "text-generation", "tags": ["speculative-decoding", "eagle3"]}
    command, _, variables = texts(marked, "fence")
    assert json.loads(variables) == {text: text}
    assert shlex.split(command, comments=True)[2] == f"/{text}".replace("\r", "\n")  # as Markdown reads any line end
    assert (tmp_path / "marked/trained_chat_template.jinja").read_bytes() == text.encode()


def test_a_run_records_its_chat_settings_and_the_commit_of_its_model(train, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--owner--model"
    save_tiny(repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    template = "{{ greeting }}" + TEMPLATE
    (tmp_path / "chat.jinja").write_text(template)
    chat = {"chat_template": tmp_path / "chat.jinja", "chat_template_kwargs": '{"greeting": "Hi"}'}
    train(tmp_path / "run", model_path="owner/model", num_steps=1, use_dummy_dataset=True, **chat)

    stored = read_speculator(tmp_path / "run/speculator")
    assert stored.chat == {"chat_template": template, "chat_template_kwargs": {"greeting": "Hi"}}
    main(["export", f"--speculator_path={tmp_path}/run/checkpoints", "--format=fms", f"--output={tmp_path}/out"])
    for folder in tmp_path / "run/speculator", tmp_path / "out":
        header, tokens = card_in(folder)
        assert header["base_model"] == "owner/model" and COMMIT in texts(tokens, "code_inline")
        assert json.loads(texts(tokens, "fence")[-1]) == {"greeting": "Hi"}
        assert (folder / "trained_chat_template.jinja").read_text() == template


@pytest.mark.parametrize(
    ("variant", "format"), [("mlp", "fms"), ("eagle3", "speculators"), ("dflash", "sglang"), ("llama", "transformers")]
)
def test_engines_get_the_revision_apart_from_the_name(tmp_path, variant, format):
    base, name = tiny_base(), f"owner/model@{COMMIT}"
    speculator = Speculator(make_drafter(variant, base), name, base.config)
    export(speculator, format, tmp_path)
    command = serving_command(speculator, format, "x")
    assert "revision" in command and COMMIT in command
    assert "@" not in command + (tmp_path / "config.json").read_text() + (tmp_path / "README.md").read_text()
    assert exported_base_name(tmp_path) == name


def test_a_card_for_the_models_own_chat_format_asks_for_no_settings(tmp_path):
    base = tiny_base()
    write_speculator(Speculator(make_drafter("mlp", base), "owner/model", base.config), tmp_path)
    assert "template" not in (tmp_path / "README.md").read_text() and not list(tmp_path.glob("*.jinja"))
