"""Exports in real engines, started with the printed command. Their own counters must agree with `evaluate`.

conda-forge's llama.cpp serves only the small Llama. For the rest, set LLAMA_CPP_BIN to the folder of a newer
llama-server, and VLLM to the `vllm` program of an environment that also has this package.
DSpark and DFlash2 need a vLLM with Triton, and the MLP needs 0.34 or later.
"""

import json
import os
import shlex

import forked
import httpx2
import pytest
from llama_cpp import LlamaServer, printed, serves
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from serving import flags, save_ascii_model
from transformers import AutoModelForCausalLM

from speculator.cli import main
from speculator.engines.support import ENGINES

DRAFTERS = {
    "llama": {"drafter": "llama"},
    "eagle3": {"drafter": "eagle3"},
    "dflash": {"drafter": "dflash"},
    "dflash-sliding": {"drafter": "dflash", "sliding_window": 32},
    "dspark": {"drafter": "dspark"},
    "dspark-unwindowed": {"drafter": "dspark", "sliding_window": 0, "confidence_head": True},
    "dflash2": {"drafter": "dflash2", "draft_vocab_size": None},
    "eagle3-two-layers": {"drafter": "eagle3", "speculator_layers": 2},
    "mlp": {"drafter": "mlp"},
}
SERVED = [(x, name) for x in ("llama.cpp", "vllm") for name in DRAFTERS if DRAFTERS[name]["drafter"] in ENGINES[x]]
SERVED.remove(("llama.cpp", "eagle3-two-layers"))
RUN = {"num_steps": 60, "stage2_start_step": 60, "corpus_tokens": 3000, "speculator_width": None, "recipe": "tuned"}
RUN |= {"checkpoint_interval": 60, "report_interval": 60, "draft_vocab_size": 96, "learning_rate": 1e-2}


class Vllm(LlamaServer):
    start_seconds = 600

    def __init__(self, command, folder, dtype="float32"):
        port = forked.free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", folder / "vllm.log"
        self.command = [os.environ["VLLM"] if word == "vllm" else word for word in shlex.split(command)]
        self.command += ["--host=127.0.0.1", f"--port={port}"]
        self.command += ["--enforce-eager", f"--dtype={dtype}", "--max-num-seqs=16"]

    def kill(self):
        self.process.terminate()  # so that it ends its workers
        self.process.wait()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its text is varied, but so easy to predict that a few steps teach a drafter some of it."""
    heads = {"hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = save_ascii_model(tmp_path_factory.mktemp("ascii"), num_hidden_layers=8, **heads)
    weights = load_file(f"{folder}/model.safetensors")
    for name, weight in weights.items():
        weight *= 3 if "lm_head" in name else 0.006 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(("engine", "variant"), SERVED)
def test_the_engine_accepts_what_evaluate_says(engine, variant, model, train, tmp_path, capsys):
    if engine == "vllm" and not os.environ.get("VLLM"):
        pytest.skip("VLLM is not set.")
    if engine == "llama.cpp" and variant != "llama" and not serves("draft-dflash"):  # EAGLE-3 is listed before it loads
        pytest.skip("This llama.cpp does not serve it.")
    train(tmp_path / "run", model_path=model, engine=engine, **RUN | DRAFTERS[variant])
    command = capsys.readouterr().out
    (tmp_path / "prompts.txt").write_text("".join(f"Prompt {n}: {'ab' * (n % 5)}{chr(65 + n)}\n" for n in range(16)))
    shared = flags(prompts=tmp_path / "prompts.txt", max_new_tokens=96)
    (exported,) = (path.parent for path in (tmp_path / "run").glob("*/README.md") if path.parent.name != "speculator")
    main(["evaluate", *shared, *flags(speculator_path=exported, timed=False, output=tmp_path / "ours.json")])
    with Vllm(command, tmp_path) if engine == "vllm" else printed(command) as server:
        main(["bench", *shared, *flags(server=server.url, concurrency=4, output=tmp_path / "theirs.json")])
    ours = json.loads((tmp_path / "ours.json").read_text())["chain_acceptance_length"]
    (theirs,) = json.loads((tmp_path / "theirs.json").read_text())["concurrencies"]
    print(f"{variant} in {engine}: {theirs['acceptance_length']:.3f}, and {ours:.3f} by evaluate")
    assert ours > 1.2  # so that misread weights would show
    assert theirs["acceptance_length"] == pytest.approx(ours, rel=0.03)


@pytest.mark.skipif(not os.environ.get("VLLM"), reason="VLLM is not set.")
def test_vllm_serves_an_adapter_in_its_chat_format_and_answers_chats_with_tools(model, train, tmp_path, capsys):
    lora = str(tmp_path / "lora")
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), LoraConfig(target_modules=["q_proj"])).save_pretrained(
        lora
    )
    template = "{{ hello }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    chat = {"chat_template": template, "chat_template_kwargs": '{"hello": "Ahoy"}'}
    train(tmp_path / "run", model_path=lora, engine="vllm", **RUN, **chat)
    row = {"messages": [{"role": "user", "content": "Hi"}]}
    (tmp_path / "chat.jsonl").write_text(json.dumps(row | {"tools": [{"type": "function", "function": {"name": "f"}}]}))
    with Vllm(capsys.readouterr().out, tmp_path, "bfloat16") as server:
        tokens = httpx2.post(f"{server.url}/tokenize", json=row | {"model": lora}).json()["tokens"]
        assert httpx2.post(f"{server.url}/detokenize", json={"tokens": tokens}).json()["prompt"].startswith("AhoyHi")
        main(
            [
                "bench",
                *flags(
                    server=server.url, server_model=lora, prompts=tmp_path / "chat.jsonl", output=tmp_path / "out.json"
                ),
            ]
        )
    assert json.loads((tmp_path / "out.json").read_text())["concurrencies"][0]["counters"]["drafts"]
