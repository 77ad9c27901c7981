"""Fine-tuning an MTP head and writing it back, through the command line."""

import errno
import json
import os
import shutil
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
from drafting import random_tokens, read, unrolled_logits
from mtp_models import (
    INDEX,
    LAYERS,
    mtp_model_logits,
    opened,
    read_checkpoint,
    read_shards,
    save_shards,
    save_with_head,
    stock_model,
)
from peft import LoraConfig, get_peft_model
from tiny import save_tiny, tiny_tokenizer

from fms_fsdp.errors import UserError
from speculator.cli import main
from speculator.drafters.mtp.checkpoint import FP8, dequantized, requantized
from speculator.drafters.mtp.head import MTP, stored_head
from speculator.drafters.stored import Speculator, read_speculator
from speculator.export import export
from speculator.export.formats.mtp import check_mergeable

HEAD = "mtp.", f"model.layers.{LAYERS}."
PREFIX = HEAD[1]
MTP_RUN = {"drafter": "mtp", "speculator_width": None, "learning_rate": 0.01}


def tuned(folder, **settings):
    """The head of a checkpoint, with every weight that training changes moved."""
    base, drafter = opened(folder, **settings)
    with torch.no_grad():
        for parameter in drafter.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return Speculator(drafter, base.name, base.config)


def differing(first, second):
    first, second = read_checkpoint(first), read_checkpoint(second)
    assert {k: (x.dtype, x.shape) for k, x in first.items()} == {k: (x.dtype, x.shape) for k, x in second.items()}
    return {name for name in first if not torch.equal(first[name].view(torch.uint8), second[name].view(torch.uint8))}


def edit_shards(folder, edit):
    shards = read_shards(folder)
    edit(shards)
    save_shards(folder, shards)


def chain_length(output, *flags):
    main(["evaluate", *flags, "--max_prompts=3", "--max_new_tokens=24", "--timed=false", f"--output={output}"])
    return json.loads(output.read_text())["chain_acceptance_length"]


@pytest.fixture
def model(tmp_path):
    save_with_head(tmp_path / "model", "deepseek_v3")
    return tmp_path / "model"


@torch.no_grad()
def assert_transformers_agrees(folder, drafter):
    base, tokens = opened(folder)[0], random_tokens(1, 12)
    ours = unrolled_logits(drafter, read(base, drafter, tokens), [8])[0, 0]
    torch.testing.assert_close(ours, mtp_model_logits(folder, tokens, 8), atol=2e-4, rtol=1e-4)
    return ours


def test_a_run_reports_before_and_after_and_transformers_loads_what_it_trained(model, train, tmp_path, capsys):
    run, output, figures = tmp_path / "run", tmp_path / "tuned", tmp_path / "figures.json"
    # The last token then all but decides the next, which a head can learn in a few steps.
    edit_shards(model, lambda shards: shards[0]["model.embed_tokens.weight"].mul_(100))
    flags = {"num_steps": 30, "stage2_start_step": 28, "checkpoint_interval": 30, "eval_prompts": 3, "eval_tokens": 24}
    _, metrics = train(run, model_path=model, evaluate=True, base_dtype="fp32", **flags, **MTP_RUN)
    result = json.loads((run / "evaluation.json").read_text())
    assert metrics[27]["loss"] < 0.8 * metrics[0]["loss"]
    before_it = f"from {result['chain_acceptance_length_before']:.2f} at its start"
    assert before_it in capsys.readouterr().out
    main(["report", str(run)])
    assert before_it in (run / "report.html").read_text()

    main(["export", f"--speculator_path={run}", "--format=mtp", f"--output={output}"])
    before = assert_transformers_agrees(model, opened(model)[1])
    after = assert_transformers_agrees(output, read_speculator(run / "speculator").drafter)
    assert not torch.allclose(before, after, atol=0.1)
    assert chain_length(figures, f"--model_path={model}") == result["chain_acceptance_length_before"]
    assert chain_length(figures, f"--speculator_path={output}") == result["chain_acceptance_length"]
    assert result["chain_acceptance_length"] > result["chain_acceptance_length_before"]


@pytest.mark.parametrize("architecture", ["deepseek_v32", "qwen3_next", "qwen3_5"])
def test_only_the_heads_tensors_change_and_other_shards_are_linked(architecture, tmp_path):
    model, output = Path(save_with_head(tmp_path / "model", architecture, torch.bfloat16)), tmp_path / "out"
    (model / "LICENSE").write_text("terms")
    (model / "pytorch_model.bin").write_text("the old head, too")
    stock, speculator = read_checkpoint(model), tuned(model)
    export(speculator, "mtp", output)

    untrained = "embed_tokens", "shared_head.head", "indexer", "e_score_correction_bias"
    assert differing(model, output) == {x for x in stock if x.startswith(HEAD) and not any(y in x for y in untrained)}
    assert [file.samefile(output / file.name) for file in sorted(model.glob("*.safetensors"))] == [True, False, False]
    for name in "config.json", INDEX, "tokenizer.json", "LICENSE":
        assert (output / name).read_bytes() == (model / name).read_bytes() and not (output / name).samefile(
            model / name
        )
    assert not (output / "pytorch_model.bin").exists()
    torch.testing.assert_close(read_checkpoint(model), stock, atol=0, rtol=0)
    again = opened(output)[1].own_weights()
    torch.testing.assert_close(again, speculator.drafter.own_weights(), atol=0, rtol=2**-8)


def test_experts_that_a_checkpoint_stacks_are_read_and_written_stacked(tmp_path):
    model = Path(save_with_head(tmp_path / "model", "qwen3_5_moe"))
    apart = opened(model)[1].own_weights()

    def stack(shards):
        shards[2] = {name: x for name, x in shards[2].items() if ".experts." not in name}
        shards[2] |= {name.replace("layer.", "mtp.layers.0."): x for name, x in apart.items() if x.ndim == 3}

    edit_shards(model, stack)
    torch.testing.assert_close(opened(model)[1].own_weights(), apart, atol=0, rtol=0)
    export(tuned(model), "mtp", tmp_path / "out")
    assert "mtp.layers.0.mlp.experts.gate_up_proj" in differing(model, tmp_path / "out")


def in_fp8(model, block=(8, 12), shard=2, part="proj"):
    """Its head's matrices as DeepSeek-V3 stores them. Blocks do not divide them, as there."""

    def quantize(shards):
        for name, matrix in list(shards[shard].items()):
            if part in name:
                blocks = [row.split(block[1], dim=1) for row in matrix.split(block[0])]
                shards[shard][f"{name}_scale_inv"] = torch.tensor(
                    [[x.abs().max() / 448 for x in row] for row in blocks]
                )
                rows = [torch.cat([x / (x.abs().max() / 448) for x in row], dim=1) for row in blocks]
                shards[shard][name] = torch.cat(rows).to(FP8)

    edit_shards(model, quantize)
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block}
    (model / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("freeze_experts", [False, True])
def test_a_head_in_fp8_is_read_and_written_in_fp8(freeze_experts, model, tmp_path):
    base, exact = opened(model, freeze_experts=freeze_experts)
    in_fp8(model)
    drafter = MTP.pretrained(base, exact.shape)
    torch.testing.assert_close(drafter.own_weights(), exact.own_weights(), atol=1e-4, rtol=2**-4)
    export(Speculator(drafter, base.name, base.config), "mtp", tmp_path / "out")
    assert differing(model, tmp_path / "out") == set()

    with torch.no_grad():
        for parameter in drafter.parameters():
            parameter.mul_(1.5)
    export(Speculator(drafter, base.name, base.config), "mtp", tmp_path / "out")
    assert any(".experts." in name for name in differing(model, tmp_path / "out")) != freeze_experts
    again = MTP.read(stored_head(str(tmp_path / "out")), base, exact.shape)
    torch.testing.assert_close(again.own_weights(), drafter.own_weights(), atol=1e-4, rtol=2**-3)


def save_adapter(folder, model, **settings):
    """Gives peft's own model."""
    torch.manual_seed(0)
    adapted = get_peft_model(stock_model(model), LoraConfig(r=4, **{"target_modules": ["o_proj"], **settings}))
    for weight in adapted.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained(folder)
    return adapted.eval()


def tie(model):
    edit_shards(model, lambda shards: shards[1].pop("lm_head.weight"))
    config = json.loads((model / "config.json").read_text())
    config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"] = True
    (model / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("architecture", "tied", "settings"),
    [
        ("glm4_moe", False, {"use_dora": True, "modules_to_save": ["lm_head"]}),
        ("qwen3_next", False, {"target_parameters": ["mlp.experts.down_proj"]}),
        ("qwen3_5", True, {"target_modules": ["o_proj", "qkv"]}),  # the second is in the vision tower
        ("qwen3_5", True, {"target_modules": ["q_proj", "lm_head"]}),
    ],
)
@torch.no_grad()
def test_an_export_for_an_adapter_is_the_fine_tuned_model(architecture, tied, settings, tmp_path):
    model, output = Path(save_with_head(tmp_path / "model", architecture)), tmp_path / "out"
    if tied:
        tie(model)
    adapted, tokens = save_adapter(tmp_path / "lora", model, **settings), random_tokens(1, 12)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "The adapter's."
    tokenizer.save_pretrained(tmp_path / "lora")
    speculator, logits = tuned(tmp_path / "lora"), adapted(tokens).logits
    assert not torch.allclose(stock_model(model)(tokens).logits, logits, atol=0.01)
    for _ in "a first export", "and one in its place":
        export(speculator, "mtp", output)

    torch.testing.assert_close(stock_model(output)(tokens).logits, logits, atol=1e-4, rtol=1e-4)
    base, head = opened(output)
    torch.testing.assert_close(head.own_weights(), speculator.drafter.own_weights())
    assert base.tokenizer.chat_template == "The adapter's." and not list(output.glob("adapter*"))
    if "qkv" in settings.get("target_modules", ()):
        assert "model.visual.blocks.0.attn.qkv.weight" in differing(model, output)


def test_an_adapter_is_merged_into_fp8_and_refused_on_packed_weights(tmp_path):
    model, name = Path(save_with_head(tmp_path / "model", "glm4_moe")), "model.layers.0.self_attn.o_proj.weight"
    merged = save_adapter(tmp_path / "lora", model, layers_to_transform=0).merge_and_unload().state_dict()[name]
    speculator, stock = tuned(tmp_path / "lora"), read_checkpoint(model)[name]
    in_fp8(model, (8, 8), shard=0, part=name)
    export(speculator, "mtp", tmp_path / "out")
    written = read_checkpoint(tmp_path / "out")
    change = dequantized(written[name], written[f"{name}_scale_inv"], (8, 8)) - stock
    assert float((change * (merged - stock)).sum() / (merged - stock).square().sum()) == pytest.approx(1, abs=0.1)

    speculator.base_config.quantization_config = {"quant_method": "awq"}
    with pytest.raises(UserError, match="cannot be merged into awq"):
        check_mergeable(speculator.base_name, speculator.base_config)


def test_an_export_holds_only_the_models_own_files(model, tmp_path):
    speculator, stock = tuned(model), {file.name for file in model.iterdir()}
    config = json.loads((model / "config.json").read_text()) | {"auto_map": {"AutoModel": "modeling.Model"}}
    own = {"config.json": json.dumps(config), "modeling.py": "from .layers import Layer", "layers.py": "", "NOTICE": ""}
    private = ["chats.jsonl", "serve.env", "train.py", "trainer_state.json", "my_config.json", "notes.txt"]
    for name, text in (own | dict.fromkeys(private, "{}")).items():
        (model / name).write_text(text)
    export(speculator, "mtp", tmp_path / "out")
    assert {file.name for file in (tmp_path / "out").iterdir()} == {*stock, *own, "README.md", ".checksums.json"}


def test_changes_far_smaller_than_a_step_of_fp8_survive_on_average():
    random, scales = torch.Generator().manual_seed(0), torch.full((2, 3), 2.0**-10)
    values = (100 * torch.randn(256, 300, generator=random)).clamp(-400, 400).to(FP8)
    stock, change = dequantized(values, scales, (128, 128)), 3e-4 * torch.randn(256, 300, generator=random)

    def kept(matrix):
        return float(((matrix - stock) * change).sum() / change.square().sum())

    assert kept(dequantized(((stock + change) / 2.0**-10).to(FP8), scales, (128, 128))) < 0.2
    assert kept(dequantized(*requantized(stock + change, scales, (128, 128)), (128, 128))) == pytest.approx(1, abs=0.05)


def test_a_hub_model_is_written_at_the_commit_that_was_trained_on(tmp_path, monkeypatch):
    repository, old, new = tmp_path / "hub/models--owner--model", "a" * 40, "b" * 40
    save_with_head(repository / "snapshots" / old, "glm4_moe")
    save_with_head(repository / "snapshots" / new, "glm4_moe", moe_intermediate_size=8)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(old)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    speculator = Speculator.trained_on(*opened("owner/model"))
    (repository / "refs/main").write_text(new)
    export(speculator, "mtp", tmp_path / "out")
    assert differing(repository / "snapshots" / old, tmp_path / "out") == set()


def test_an_export_can_be_trained_further_and_exported_again(model, train, tmp_path):
    export(tuned(model), "mtp", tmp_path / "first")
    flags = {"num_steps": 1, "stage2_start_step": 1, "corpus_tokens": 100, "learning_rate": 1e-6}
    weights, _ = train(tmp_path / "run", model_path=model, init_from=tmp_path / "first", speculator_width=None, **flags)
    first = read_checkpoint(tmp_path / "first")[f"{PREFIX}eh_proj.weight"]
    torch.testing.assert_close(weights["eh_proj.weight"], first, atol=1e-5, rtol=0)
    main(
        [
            "export",
            f"--speculator_path={tmp_path / 'first'}",
            f"--model_path={model}",
            "--format=mtp",
            f"--output={tmp_path / 'second'}",
        ]
    )
    assert differing(tmp_path / "first", tmp_path / "second") == set()


def test_across_file_systems_shards_are_symbolic_links(model, tmp_path, monkeypatch):
    def cross_device(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", cross_device)
    for _ in "a first export", "and one in its place":
        export(tuned(model), "mtp", tmp_path / "out")
        assert [file.is_symlink() for file in sorted((tmp_path / "out").glob("*.safetensors"))] == [True, False, False]


def test_an_export_replaces_only_an_earlier_one_of_the_same_model(model, tmp_path):
    stock, speculator, output = read_checkpoint(model), tuned(model), tmp_path / "out"
    export(Speculator(opened(model)[1], speculator.base_name, speculator.base_config), "mtp", output)  # all linked
    (output / "notes.txt").write_text("mine")
    export(speculator, "mtp", output)
    assert differing(model, output) and (output / "notes.txt").read_text() == "mine"

    export(tuned(save_with_head(tmp_path / "other", "glm4_moe")), "mtp", tmp_path / "of another")
    for taken in model, shutil.copytree(model, tmp_path / "copy"), tmp_path / "of another":
        with pytest.raises(UserError, match="another --output"):
            export(speculator, "mtp", taken)
    with pytest.raises(UserError, match="the base model itself"):
        export(tuned(output), "mtp", output)
    torch.testing.assert_close(read_checkpoint(model), stock, atol=0, rtol=0)


def test_a_model_without_a_head_is_refused_with_the_families_that_would_work(train, refusal, tiny_folder, tmp_path):
    families = "--drafter=eagle3, --drafter=dflash, --drafter=dspark, --drafter=dflash2 or --drafter=llama"
    assert families in refusal(train, tmp_path / "run", **MTP_RUN) and not (tmp_path / "run").exists()
    assert families in refusal(main, ["plan", f"--model_path={tiny_folder}", "--drafter=mtp"])
    assert "MTP head" in refusal(main, ["evaluate", f"--model_path={tiny_folder}"])


DAMAGE = {
    "lacks model.layers.2.hnorm.weight": lambda shards: shards[1].pop(f"{PREFIX}hnorm.weight"),
    "has the unexpected model.layers.2.self_attn.o_proj.qzeros": lambda shards: shards[2].update(
        {f"{PREFIX}self_attn.o_proj.qzeros": torch.zeros(2)}
    ),
    "has 2 layers": lambda shards: shards[2].update({"model.layers.3.eh_proj.weight": torch.zeros(32, 64)}),
    "of [31] where [32] is needed": lambda shards: shards[1].update({f"{PREFIX}hnorm.weight": torch.ones(31)}),
    "quantized or not finite": lambda shards: shards[1][f"{PREFIX}hnorm.weight"].fill_(torch.nan),
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_a_head_that_we_cannot_read_is_refused_before_any_work(fault, model, train, refusal, tmp_path):
    edit_shards(model, DAMAGE[fault])
    assert fault in refusal(train, tmp_path / "run", model_path=model, **MTP_RUN)
    assert not (tmp_path / "run").exists()


def test_a_head_on_an_architecture_whose_attention_differs_is_refused(train, refusal, tmp_path):
    save_tiny(tmp_path / "model", "gemma2")
    (whole,) = read_shards(tmp_path / "model")
    (tmp_path / "model/model.safetensors").unlink()
    save_shards(tmp_path / "model", [whole, {"mtp.fc.weight": torch.zeros(32, 64)}])
    assert "attention with softcap" in refusal(train, tmp_path / "run", model_path=tmp_path / "model", **MTP_RUN)


def test_a_draft_vocabulary_is_refused(model, train, refusal, tmp_path):
    assert "--draft_vocab_size" in refusal(train, tmp_path / "run", model_path=model, draft_vocab_size=100, **MTP_RUN)
