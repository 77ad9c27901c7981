"""The commands, on chats with images."""

import json
import shutil

import forked
import pytest
from data_fixtures import assistant, user, write_jsonl
from safetensors.torch import load_file
from serving import flags
from stand_in import StandIn
from tiny import SMALL_RUN
from tiny_vision import part, picture, save_seeing, stock, stock_inputs, text

from fms_fsdp.base.models.image_features import Features
from fms_fsdp.data.prompts import read_prompts
from speculator.cli import main
from speculator.engines.images import difference
from speculator.server.load import _as_sent

SMALLER = '{"size": {"shortest_edge": 256, "longest_edge": 512}}'
RUN = SMALL_RUN | {"drafter": "eagle3", "n_speculator_heads": 3, "speculator_width": None, "corpus_tokens": None}
RUN |= {"num_steps": 6, "stage2_start_step": 4, "recipe": "tuned", "answer_length": 10, "base_dtype": "fp32"}
CHATS = [[user([part(picture(n % 12)), text(f"What is at {n}?")] if n % 4 else f"Count to {n}")] for n in range(32)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_seeing("qwen3_vl", tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "chats.jsonl", CHATS)


@pytest.fixture(scope="module")
def run(model, data, tmp_path_factory):
    folder, encoded, real = tmp_path_factory.mktemp("seen") / "run", [], Features._encoded
    settings = {"model_path": model, "data_path": data, "ckpt_save_path": folder, "mm_processor_kwargs": SMALLER}
    settings |= {"engine": "vllm", "evaluate": True, "eval_tokens": 8, "validation_share": 0.4, "replay_tokens": 10**6}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fms_fsdp.base.models.image_features.IN_MEMORY", 0)
        patch.setattr(Features, "_encoded", lambda self, key: encoded.append(key) or real(self, key))
        main(["train", *flags(**RUN | settings)])
    assert len(encoded) == len(set(encoded)) == 9 + 1  # and the one that checks the model
    return folder


def test_a_run_answers_trains_and_measures_with_and_without_images(run):
    figures = json.loads((run / "evaluation.json").read_text())
    assert figures["categories"].keys() == {"with images", "without images"} and figures["prompts"] > 5
    assert "--mm-processor-kwargs" in (run / "speculators/README.md").read_text()


def test_evaluate_checks_its_answers_and_generate_gives_transformers_text(run, model, data, tmp_path, capsys):
    common = [f"--speculator_path={run}/speculators", "--max_new_tokens=10", "--tree_size=3"]
    main(["evaluate", *common, f"--prompts={data}", "--max_prompts=3", f"--output={tmp_path}/figures.json"])
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["mismatches"] == 0 and figures["categories"]["with images"]["prompts"] == 2
    (tmp_path / "one.png").write_bytes(picture(1))
    capsys.readouterr()
    main(["generate", *common, "--prompt=What is at 1?", f"--images={tmp_path}/one.png", "--mm_processor_kwargs={}"])
    reference, processor = stock(model)
    inputs = stock_inputs(processor, CHATS[1])
    answer = reference.generate(**inputs, max_new_tokens=10, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert capsys.readouterr().out == processor.tokenizer.decode(answer, skip_special_tokens=True) + "\n"


def test_a_prepared_folder_needs_its_images_and_nothing_else(model, refusal, tmp_path):
    source = write_jsonl(tmp_path / "rows.jsonl", [[user([part(picture(99)), text("?")]), assistant("Old answer")]])
    main(
        [
            "prepare",
            f"--model_path={model}",
            f"--input={source}",
            f"--output={tmp_path}/a",
            "--regenerate",
            "--answer_length=9",
        ]
    )
    source.unlink()
    (tmp_path / "a").rename(tmp_path / "moved")
    words = ["train", *flags(**RUN | {"model_path": model, "data_path": tmp_path / "moved/shards"})]
    main([*words, f"--ckpt_save_path={tmp_path}/run"])
    shutil.rmtree(tmp_path / "moved/images")
    assert "missing or damaged" in refusal(main, [*words, f"--ckpt_save_path={tmp_path}/again"])


@pytest.mark.parametrize("strategy", ["fsdp", *(pytest.param(x, marks=pytest.mark.slow) for x in ("ddp", "tp"))])
def test_two_ranks_train_the_weights_of_one(model, tmp_path, strategy):
    rows = [[*chat, assistant(f"It is number {n}.")] for n, chat in enumerate(CHATS[:8])]
    settings = RUN | {
        "model_path": model,
        "data_path": write_jsonl(tmp_path / "rows.jsonl", rows),
        "global_batch_size": 2,
    }
    settings |= {"num_steps": 3, "stage2_start_step": 2, "mixed_precision": False, "replay_tokens": 0, "seq_length": 12}
    main(["train", *flags(**settings, ckpt_save_path=tmp_path / "one")])
    words = ["train", *flags(**settings, ckpt_save_path=tmp_path / "two", sharding_strategy=strategy)]
    assert forked.finish(forked.start(2, main, words), 120) == [0, 0]
    one, two = (load_file(tmp_path / name / "speculator/model.safetensors")["fc.weight"] for name in ("one", "two"))
    assert (one - two).norm() < 1e-3 * one.norm()


def test_a_server_answers_the_chats_without_images(model, data, tmp_path, monkeypatch):
    reference, processor = stock(model)
    reference.config.eos_token_id = 0
    monkeypatch.setattr("stand_in.load", lambda _: (reference, processor.tokenizer))
    with StandIn("serve", model, "--max-model-len", 512) as server:
        settings = {"model_path": model, "data_path": data, "server": server.url, "ckpt_save_path": tmp_path / "run"}
        main(["train", *flags(**RUN | settings)])
    asked = [processor.tokenizer.decode(request["prompt"]) for request in server.requests]
    assert sum("Count to" in prompt for prompt in asked) >= 8 and not any("What is" in prompt for prompt in asked)


def test_bench_and_tune_send_an_image_as_the_log_had_it(data):
    assert [_as_sent(message) for message in read_prompts(str(data))[1].content.messages] == CHATS[1]


def test_an_engine_that_feeds_images_otherwise_is_named_before_training(model, data, tmp_path, capsys):
    settings = {"model_path": model, "data_path": data, "ckpt_save_path": tmp_path / "run", "engine": "sglang"}
    main(["train", *flags(**RUN | settings)])
    said = capsys.readouterr().err
    assert said.index("embeddings of the image itself") < said.index("Prepared")
    config = stock(model)[0].config.text_config
    assert difference("sglang", "dspark", config) is None and "V2" in difference("vllm", "eagle3", config)
