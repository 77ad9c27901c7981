"""A printed command serves the model and the chat format that the drafter was trained for."""

import json
import shlex
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from drafting import make_drafter
from gguf import GGUFReader, quants
from llama_cpp import printed, write_gguf
from peft import LoraConfig, get_peft_model
from serving import flags, save_ascii_model
from tiny import save_tiny, tiny_base, tiny_model
from transformers import AutoConfig

from speculator.cli import main
from speculator.drafters.model_card import trained_chat
from speculator.drafters.stored import Speculator
from speculator.engines import SERVERS
from speculator.engines.served import Draft, Served
from speculator.export import export, method_and_format
from speculator.export.gguf.file import bits_per_weight, requantize
from speculator.export.serving import serving_command
from speculator.settings.commands import SamplingSettings
from speculator.tuning.deployment import Deployment
from speculator.tuning.work_folder import WorkFolder

CHAT = {"chat_template": "{{ hello }}{{ messages[0].content }}", "chat_template_kwargs": {"hello": "It's "}}


def speculator_for(name, variant="eagle3", **rest):
    base = tiny_base()
    return Speculator(make_drafter(variant, base), str(name), base.config, **rest)


def values(command):
    """Each flag's value, in the last line."""
    words = [
        part for x in shlex.split(command.splitlines()[-1]) for part in (x.split("=", 1) if x[:2] == "--" else [x])
    ]
    return {word: following for word, following in zip(words, [*words[1:], None]) if word.startswith("--")}


@pytest.mark.parametrize("format", ["speculators", "sglang"])
def test_the_chat_format_and_remote_code_are_in_the_command(format, tiny_folder, tmp_path):
    speculator = speculator_for(tiny_folder, chat=CHAT, trust_remote_code=True, tokenizer_path="owner/tokenizer")
    export(speculator, format, tmp_path)
    found = values(serving_command(speculator, format, tmp_path))
    with open(found["--chat-template"]) as file:
        assert file.read() == CHAT["chat_template"]
    assert json.loads(found["--default-chat-template-kwargs"]) == CHAT["chat_template_kwargs"]
    assert "--trust-remote-code" in found and "owner/tokenizer" in found.values()
    assert trained_chat(tmp_path) == CHAT
    assert "trust" not in serving_command(speculator_for(tiny_folder), format, "x")


def test_llama_cpp_renders_chats_as_they_were_trained(train, tmp_path, capsys):
    chat = CHAT | {"chat_template_kwargs": json.dumps(CHAT["chat_template_kwargs"])}
    chat["chat_template"] = "{{ hello }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    model = save_ascii_model(tmp_path / "model")
    train(tmp_path / "run", model_path=model, drafter="llama", num_steps=1, use_dummy_dataset=True, **chat)
    main(["export", *flags(speculator_path=tmp_path / "run", format="gguf", output=tmp_path / "out")])
    said = capsys.readouterr()
    assert (
        "Not measured" in said.err
        and f"speculator tune --engine=llama.cpp --speculator_path={tmp_path}/out" in said.err
    )
    with printed(said.out) as server:
        assert server.rendered("me").startswith("It's me")


def test_the_gguf_command_converts_the_revision_that_was_trained_for(tmp_path):
    command = serving_command(speculator_for("owner/model@abc"), "gguf", tmp_path / "a b")
    stubs = "".join(f'{name}() {{ echo {name} "$@"; }}\n' for name in ("hf", "python", "llama-server"))
    fetch, convert, serve = subprocess.check_output(["bash", "-c", stubs + command], text=True).splitlines()
    assert fetch == f"hf download owner/model --revision=abc --local-dir {tmp_path}/a b/base"
    assert convert == f"python convert_hf_to_gguf.py {tmp_path}/a b/base --outfile {tmp_path}/a b/base.gguf"
    assert serve.startswith(f"llama-server --model {tmp_path}/a b/base.gguf")


def test_an_adapter_is_served_on_its_model(tmp_path, capsys):
    base, lora = save_tiny(tmp_path / "base", num_hidden_layers=8), str(tmp_path / "lora")
    adapted = get_peft_model(tiny_model(num_hidden_layers=8), LoraConfig(target_modules=["q_proj"], r=20))
    adapted.peft_config["default"].base_model_name_or_path = base
    adapted.save_pretrained(lora)
    main(["vllm", *flags(model_path=lora, hidden_states_path=tmp_path / "states")])
    for command in serving_command(speculator_for(lora), "speculators", "x"), capsys.readouterr().out:
        found = values(command)
        assert shlex.split(command)[:3] == ["vllm", "serve", base] and "--enable-lora" in found
        assert json.loads(found["--lora-modules"]) == {"name": lora, "path": lora} and found["--max-lora-rank"] == "32"
    found = values(serving_command(speculator_for(lora), "sglang", "x"))
    assert (found["--model-path"], found["--lora-paths"]) == (base, f"{lora}={lora}")
    assert f"convert_lora_to_gguf.py {lora} --base {base}" in serving_command(speculator_for(lora), "gguf", "x")


def test_dspark_gets_vllms_second_runner():
    assert serving_command(speculator_for("a/b", "dspark"), "speculators", "x").startswith(
        "env VLLM_USE_V2_MODEL_RUNNER=1 vllm serve a/b"
    )


@pytest.mark.parametrize(("model_type", "needed"), [("deepseek_v3", True), ("llama", False)])
def test_in_sglang_a_drafter_does_not_inherit_latent_attention(model_type, needed):
    speculator = replace(speculator_for("a/b"), base_config=AutoConfig.for_model(model_type))
    assert ("--speculative-draft-attention-backend" in serving_command(speculator, "sglang", "x")) == needed


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_yarn_by_a_flag_reaches_the_model_and_not_the_drafter(name, tiny_folder, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
    kind = SERVERS[name]
    engine = kind((*kind.usual_words, kind.overrides_flag, json.dumps({"rope_parameters": yarn})))
    served = Served(tiny_folder, config=tiny_base().config)
    deployment = Deployment(engine, served, WorkFolder(tmp_path), SamplingSettings())
    assert all(kind.overrides_flag in deployment.command(draft) for draft in (None, Draft("llama", "small")))
    found = values(shlex.join(words := deployment.command(Draft("eagle3", "drafter"))))
    folder = found.get("--model-path", words[2])
    assert kind.overrides_flag not in found and found["--served-model-name"] == tiny_folder
    assert type(tiny_model()).from_pretrained(folder).config.rope_parameters == yarn
    assert AutoConfig.from_pretrained(tiny_folder).rope_parameters["rope_type"] == "default"


@pytest.mark.parametrize(
    ("name", "typed", "model", "expected"),
    [
        ("vllm", "sh --enforce-eager", None, "sh serve M --enforce-eager --trust-remote-code"),
        ("vllm", "A=1 sh serve x/y \\\n --trust_remote_code", "x/y", "env A=1 sh serve M --trust_remote_code"),
        ("vllm", "sh serve --model=x/y -tp 2", "x/y", "sh serve M -tp 2 --trust-remote-code"),
        ("llama.cpp", "sh -m q4.gguf -t 4", "q4.gguf", "sh -t 4 --model M"),
        ("llama.cpp", "sh -hf x/y:Q4_K_M", None, "sh -hf x/y:Q4_K_M"),
        ("sglang", "python3 -m a --model-path x/y", "x/y", "python3 -m a --model-path=M --trust-remote-code"),
    ],
)
def test_a_users_own_command_is_taken_as_it_is_pasted(name, typed, model, expected):
    engine, named = SERVERS[name].typed(typed).taking_model()
    assert named == model and shlex.join(engine.command(Served("M", trust_remote_code=True))) == expected


@pytest.mark.parametrize(
    ("variant", "format"),
    [
        *(
            (variant, format)
            for variant in ("eagle3", "dflash", "dspark", "dflash2")
            for format in ("speculators", "sglang")
        ),
        ("mlp", "fms"),
        ("llama", "transformers"),
        ("llama", "gguf"),
    ],
)
def test_an_export_tells_its_method_and_format(variant, format, tiny_folder, tmp_path):
    export(speculator_for(tiny_folder, variant), format, tmp_path)
    assert method_and_format(tmp_path) == (variant, format)


def test_a_requantized_file_has_the_same_fields_and_nearly_the_same_weights(tmp_path):
    model = save_ascii_model(tmp_path / "model", hidden_size=64)
    write_gguf(model, tmp_path / "f16.gguf", "F16")
    requantize(before := GGUFReader(tmp_path / "f16.gguf"), tmp_path / "q4.gguf", "Q4_0")
    after = GGUFReader(tmp_path / "q4.gguf")
    assert {key: x.contents() for key, x in after.fields.items()} == {
        key: x.contents() for key, x in before.fields.items()
    }
    assert bits_per_weight(after) < 0.6 * bits_per_weight(before)
    for old, new in zip(before.tensors, after.tensors, strict=True):
        weights = old.data.astype(np.float32)
        assert np.abs(quants.dequantize(new.data, new.tensor_type) - weights).max() <= np.abs(weights).max() / 7
