import json
import math
import shlex
import subprocess

import pytest
import torch
import torch.nn.functional as F
from drafting import VARIANTS, make_drafter, random_tokens, read, unrolled_logits
from safetensors.torch import load_file
from tiny import ARCHITECTURES, VOCAB_SIZE, save_tiny, tiny_base, tiny_model
from transformers import AutoModelForCausalLM

from fms_fsdp.base.trace import FINAL
from fms_fsdp.errors import UserError
from speculator.drafters import FROM_SCRATCH
from speculator.drafters.stored import Speculator, write_speculator
from speculator.export import export, exported_base_name, formats_for, load_exported, serving_command


def safetensors_formats(family):
    return [format for format in formats_for(family) if format != "gguf"]  # which test_gguf.py reads back


PAIRS = [(variant, format) for variant, (family, _) in VARIANTS.items() for format in safetensors_formats(family)]
PAIRS.remove(("eagle3-one-norm-sliding", "sglang"))  # SGLang's EAGLE-3 has no window
PAIRS.remove(("eagle3-two-layers", "sglang"))


def exported(folder, variant, format, base=None, **sizes):
    base = base or tiny_base()
    drafter = make_drafter(variant, base, **sizes)
    export(Speculator(drafter, base.name, base.config), format, folder)
    return drafter, json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def assert_drafts_alike(drafter, logits, other_vocabulary, other_logits):
    """The same logits for the tokens that the drafter knows, and the same first choice among all."""
    kept = torch.searchsorted(other_vocabulary, drafter.vocabulary)
    torch.testing.assert_close(other_logits[..., kept], logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(other_vocabulary[other_logits.argmax(-1)], drafter.vocabulary[logits.argmax(-1)])


@torch.no_grad()
def check_round_trip(folder, variant, format, base, **sizes):
    drafter, _, _ = exported(folder, variant, format, base, **sizes)
    again = load_exported(folder, lambda: (base.embedding, base.head.weight), base.config)
    assert (again.aux_layers, again.shape.depth) == (drafter.aux_layers, drafter.shape.depth)
    assert exported_base_name(folder) == base.name
    trace = read(base, drafter, random_tokens(2, 20))
    assert_drafts_alike(drafter, unrolled_logits(drafter, trace), again.vocabulary, unrolled_logits(again, trace))


@pytest.mark.parametrize(("variant", "format"), PAIRS)
# With three tokens, all of a drafter's logits are often negative, and a row of zeros would win.
@pytest.mark.parametrize(("draft_vocab_size", "depth"), [(3, 4), (VOCAB_SIZE, 1)])
def test_an_export_read_back_drafts_the_same(tmp_path, variant, format, draft_vocab_size, depth):
    check_round_trip(tmp_path / "out", variant, format, tiny_base(), draft_vocab_size=draft_vocab_size, depth=depth)


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name != "llama"])
def test_every_base_architecture_exports(tmp_path, architecture):
    for family in FROM_SCRATCH:
        for format in safetensors_formats(family):
            check_round_trip(tmp_path / "out", family, format, tiny_base(architecture))


@pytest.mark.parametrize("variant", ["mlp", "mlp-untied"])
@pytest.mark.parametrize("format", formats_for("mlp"))
@torch.no_grad()
def test_the_papers_formula_on_the_exported_mlp_gives_our_logits(tmp_path, variant, format):
    drafter, config, tensors = exported(tmp_path, variant, format)
    trace = read(tiny_base(), drafter, random_tokens(1, 12))

    def weight(kind, head, part="weight"):
        index = min(head, kind == "proj") if config["tie_weights"] else head
        return tensors[f"speculator.{kind}.{int(index)}.{part}"]

    def normalised(x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    state_weight = 0.5 ** (0.5 / config["n_predict"])
    token_weight = math.sqrt((1 - state_weight**2) * config["inner_dim"] / 2)
    state, logits = trace.states[FINAL][0, :9], []
    state = normalised(state) / math.sqrt(2) if config["scale_input"] else state
    for head in range(config["n_predict"]):
        token = weight("emb", head)[trace.tokens[0, head + 1 : head + 10]]
        state = normalised(state @ weight("proj", head).T + token * token_weight / state_weight)
        state = F.gelu(state * weight("ln", head) + weight("ln", head, "bias"))
        logits.append(state @ weight("head", head).T)
    assert_drafts_alike(drafter, unrolled_logits(drafter, trace)[0], torch.arange(VOCAB_SIZE), torch.stack(logits, 1))
    assert len(config["top_k_tokens_per_head"]) == config["n_predict"]
    assert config.get("base_model_archs") == (["LlamaForCausalLM"] if format == "arctic" else None)


@pytest.mark.parametrize("variant", ["llama", "llama-own-tables"])
@torch.no_grad()
def test_transformers_loads_the_llama_and_gives_our_logits(tmp_path, variant):
    drafter, _, _ = exported(tmp_path, variant, "transformers")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    trace = read(tiny_base(), drafter, random_tokens(2, 20))
    ours = unrolled_logits(drafter, trace, depth=1)[:, :, 0]
    assert_drafts_alike(drafter, ours, torch.arange(VOCAB_SIZE), model(trace.tokens).logits[:, 1:])


def test_the_llama_assists_transformers_generate(tmp_path):
    exported(tmp_path, "llama", "transformers")
    model, assistant, passes = tiny_model(), AutoModelForCausalLM.from_pretrained(tmp_path), []
    assistant.register_forward_hook(lambda *_: passes.append(1))
    options = {"inputs": random_tokens(1, 6), "max_new_tokens": 12, "do_sample": False}
    assert torch.equal(model.generate(**options, assistant_model=assistant), model.generate(**options))
    assert passes


def test_the_command_on_the_llamas_card_runs(tmp_path, monkeypatch, capsys):
    base, name = tiny_base(), save_tiny(tmp_path / "it's the base")
    export(Speculator(make_drafter("llama", base), name, base.config), "transformers", tmp_path / "out")
    command = (tmp_path / "out" / "README.md").read_text().split("```sh")[1].split("```")[0]
    # The shell says what python would be given, which then runs here, where torch is imported already.
    program = subprocess.run(f"python() {{ cat; }}\n{command}", shell=True, capture_output=True, check=True).stdout
    monkeypatch.chdir(tmp_path / "out")
    exec(program, {})
    assert capsys.readouterr().out.startswith("The sky is blue because")


def test_each_engine_gets_its_own_numbering_of_layers_and_tokens(tmp_path):
    base = tiny_base(num_hidden_layers=16)
    drafter, config, tensors = exported(tmp_path, "eagle3", "sglang", base)
    assert config["eagle_aux_hidden_state_layer_ids"] == [2, 10, 15]
    assert config["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == [1, 9, 14]
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"]
    assert torch.equal(tensors["d2t"] + torch.arange(100), drafter.vocabulary)
    assert torch.equal(tensors["embed_tokens.weight"], base.embedding)
    assert tensors["midlayer.self_attn.q_proj.weight"].shape == (32, 64)
    assert "--speculative-num-draft-tokens=4" in serving_command(Speculator(drafter, "m", base.config), "sglang", "x")

    _, config, _ = exported(tmp_path, "dflash", "sglang", base)
    assert (config["dflash_config"]["target_layer_ids"], config["block_size"]) == ([1, 9, 14], 4)
    _, config, _ = exported(tmp_path, "dflash", "speculators", base)
    assert (config["aux_hidden_state_layer_ids"], config["block_size"]) == ([2, 10, 15], 4)
    assert config["speculators_config"]["proposal_methods"][0]["speculative_tokens"] == 3
    assert config["sliding_window_non_causal"] is False


def test_the_card_holds_the_figures_and_a_command_that_a_shell_splits_rightly(tmp_path):
    base = tiny_base()
    speculator = Speculator(make_drafter("dspark", base), "my model", base.config, {"chain_acceptance_length": 1.654})
    export(speculator, "speculators", tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "1.65" in card and serving_command(speculator, "speculators", ".") in card
    *words, options = shlex.split(serving_command(speculator, "speculators", "it's here"))
    assert words[2:] == ["vllm", "serve", "my model", "--speculative-config"]
    assert json.loads(options) == {"method": "dspark", "model": "it's here", "num_speculative_tokens": 3}


@pytest.mark.parametrize(
    ("variant", "format", "message"),
    [
        ("eagle3", "fms", "holds mlp drafters.*--format=speculators or --format=sglang"),
        ("mlp", "sglang", "--format=fms or --format=arctic"),
        ("llama", "transformer", "Did you mean transformers"),
    ],
)
def test_a_wrong_format_names_the_right_ones(tmp_path, variant, format, message):
    with pytest.raises(UserError, match=message):
        exported(tmp_path / "out", variant, format)
    assert not list(tmp_path.iterdir())


def test_an_export_replaces_only_what_an_export_wrote(tmp_path):
    out = tmp_path / "out"
    exported(out, "mlp", "fms")
    (out / "notes.txt").write_text("mine")
    (out / "README.md").write_text("my card")
    assert "base_model_archs" in exported(out, "mlp", "arctic")[1]
    assert ((out / "notes.txt").read_text(), (out / "README.md.kept").read_text()) == ("mine", "my card")

    base = tiny_base()
    tiny_model().save_pretrained(tmp_path / "model")
    write_speculator(Speculator(make_drafter("mlp", base), base.name, base.config), tmp_path / "speculator")
    exported(tmp_path / "tuned", "llama", "transformers")
    tiny_model().save_pretrained(tmp_path / "tuned")
    before = {file: file.read_bytes() for file in tmp_path.glob("*/*")}
    for taken in "out/notes.txt", "model", "model/model.safetensors", "speculator", "tuned", ".":
        with pytest.raises(UserError, match="not an earlier output"):
            exported(tmp_path / taken, "mlp", "fms")
    with pytest.raises(UserError, match="Cannot write"):
        exported(out / "notes.txt/below", "mlp", "fms")
    assert before == {file: file.read_bytes() for file in tmp_path.glob("*/*")}
