"""Time an EAGLE-3 training step, ours against the `speculators` package's, at equal shapes and from equal weights.

    python scripts/benchmark_eagle3_step.py --speculators_python=/path/to/its/bin/python

A step is the forward and backward pass of the KL loss at every depth, with the teacher's logits, on random features.
The package keeps its head frozen; ours learns a projection before it, which is a little more work.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

WARM_UP = 2
Step = Callable[[], float]  # takes one step, and gives its seconds


def timed(loss: Callable[[], torch.Tensor], module: torch.nn.Module, options: argparse.Namespace) -> Step:
    def step() -> float:
        module.zero_grad()
        start = time.perf_counter()
        with torch.autocast(options.device, torch.bfloat16, enabled=options.dtype == "bfloat16"):
            total = loss()
        total.backward()
        if options.device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return step


def ours(options: argparse.Namespace, folder: Path) -> Step:
    """Also leaves the drafter and its inputs in `folder`, for the package."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    from fms_fsdp.base.models.description import Head
    from fms_fsdp.base.trace import FINAL, Trace
    from speculator.drafters.eagle3 import Eagle3
    from speculator.drafters.stored import Speculator
    from speculator.export import export
    from speculator.training.objective.alignment import Objective, ObjectiveOptions

    torch.manual_seed(0)
    # Only its tables are used, so its layers are as small as they can be.
    small = {"intermediate_size": 8, "num_attention_heads": 1, "head_dim": 8, "num_hidden_layers": 8}
    config = LlamaConfig(vocab_size=options.vocab_size, hidden_size=options.width, **small)
    base = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    base.save_pretrained(folder / "base")
    settings = Eagle3.Settings(n_speculator_heads=options.depth, draft_vocab_size=options.draft_vocab_size)
    drafter = Eagle3(Eagle3.shape_for(config, settings))
    drafter.initialize(base.get_input_embeddings().weight, base.lm_head.weight[drafter.vocabulary])
    export(Speculator(drafter, str(folder / "base"), config), "speculators", folder / "drafter")

    tokens = torch.randint(options.draft_vocab_size, (1, options.length))
    states = {k: torch.randn(1, options.length, options.width, device=options.device) for k in (*drafter.taps, FINAL)}
    trace = Trace(tokens, torch.zeros_like(tokens), tokens >= 0, states)
    save_file({"tokens": tokens, "features": drafter.features(states), "final": states[FINAL]}, folder / "inputs")

    head = Head(base.lm_head.weight.to(options.device))
    objective = Objective(drafter.to(options.device), head, ObjectiveOptions(use_torch_compile=options.device != "cpu"))

    def loss() -> torch.Tensor:
        batch = objective.align(trace, [[0]])
        return objective(batch, batch.valid.sum((0, 1)))[0]

    return timed(loss, drafter, options)


def theirs(options: argparse.Namespace, folder: Path) -> Step:
    from speculators import SpeculatorModel, SpeculatorModelConfig

    config = SpeculatorModelConfig.from_pretrained(folder / "drafter")
    # Its default attention and its fused loss need a GPU.
    if options.device == "cpu":
        config.transformer_layer_config._attn_implementation = "sdpa"
    model = SpeculatorModel.from_pretrained(folder / "drafter", config=config).to(options.device).train()
    settings, _ = model.get_trainer_kwargs(
        loss_fn="kl_div",
        loss_implementation="eager" if options.device == "cpu" else "fused",
        ttt_steps=options.depth,
        ttt_step_loss_decay=1.0,
    )
    given = load_file(folder / "inputs", device=options.device)
    tokens = given["tokens"]
    inputs = given["features"], tokens, torch.zeros_like(tokens), tokens >= 0, None, given["final"]
    return timed(lambda: model(*inputs, **settings)[1], model, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--speculators_python", required=True, help="the python of an environment with that package")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"], help="of both sides' products")
    sizes = {"width": 576, "vocab_size": 49152, "draft_vocab_size": 4096, "depth": 3, "length": 2048, "steps": 8}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--peer_folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer_folder:
        step = theirs(options, options.peer_folder)
        for _ in sys.stdin:
            print(step(), flush=True)
        return

    settings = {name: value for name, value in vars(options).items() if name != "peer_folder"}
    with tempfile.TemporaryDirectory() as folder:
        step = ours(options, Path(folder))
        flags = [f"--{name}={value}" for name, value in settings.items()]
        command = [settings.pop("speculators_python"), __file__, *flags, f"--peer_folder={folder}"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
            # In turn, since a machine's speed drifts.
            seconds = [(step(), _ask(peer)) for _ in range(WARM_UP + options.steps)][WARM_UP:]
    our_rate, their_rate = (options.length * options.steps / sum(side) for side in zip(*seconds))
    rates = {"our_tokens_per_second": our_rate, "their_tokens_per_second": their_rate, "ratio": our_rate / their_rate}
    print(json.dumps({**settings, **rates}, indent=2))


def _ask(peer: subprocess.Popen) -> float:
    """The seconds of one step in the other process."""
    assert peer.stdin and peer.stdout
    print(file=peer.stdin, flush=True)
    return float(peer.stdout.readline())


if __name__ == "__main__":
    main()
