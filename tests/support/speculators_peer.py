"""Runs in an environment with the `speculators` package: loads each export in a folder and saves what it computes."""

import json
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from speculators import SpeculatorModel, SpeculatorModelConfig


def recording(module):
    outputs = []
    module.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    return outputs


def run_eagle3(model, given, depth):
    logits = recording(model.lm_head)
    model(given["features"][:, :-1], given["tokens"][:, 1:], given["documents"][:, :-1], ttt_steps=depth)
    return {"positions": torch.arange(logits[0].shape[1]), "logits": torch.stack(logits, dim=2)[0]}


def run_dflash(model, given, depth):
    module, caught, anchors = sys.modules[type(model).__module__], {}, 12
    backbone, metrics = model._backbone_forward, module.compute_metrics

    def backbone_noting_anchors(*args, **kwargs):
        results = backbone(*args, **kwargs)
        caught["positions"] = results[-1][:: model.block_size] - 1
        return results

    def metrics_noting_logits(*args, **kwargs):
        logits = args[0] if args else kwargs["unary_logits"]
        if not args:  # DFlash2, whose training swaps the target in among the candidates
            tokens = logits.topk(model.candidate_selector.top_k).indices
            scores = select(logits, *selecting[-1][1:3], tokens)
            logits = torch.full_like(logits, -torch.inf).scatter(-1, tokens, scores)
        caught["logits"] = logits.view(anchors, model.block_size, -1)[:, -depth:]
        return metrics(*args, **kwargs)

    if selector := getattr(model, "candidate_selector", None):
        select, selecting = selector.score_candidates, []
        selector.score_candidates = lambda *args: selecting.append(args) or select(*args)

    model._backbone_forward, module.compute_metrics = backbone_noting_anchors, metrics_noting_logits
    confidence = recording(model.confidence_head) if getattr(model, "confidence_head", None) else None
    losses, _ = model.get_trainer_kwargs(loss_fn="kl_div", loss_implementation="eager", max_anchors=anchors)
    model(given["features"], given["tokens"], given["mask"], given["final"], given["documents"], **losses)
    module.compute_metrics = metrics
    return caught | ({"confidence": confidence[0]} if confidence else {})


@torch.no_grad()
def main(case):
    config = SpeculatorModelConfig.from_pretrained(case / "export")
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.from_pretrained(case / "export", config=config).eval()
    depth = config.speculators_config.proposal_methods[0].speculative_tokens
    run = run_eagle3 if config.speculators_model_type == "eagle3" else run_dflash
    results = run(model, load_file(case / "given.safetensors"), depth)
    save_file({name: tensor.contiguous() for name, tensor in results.items()}, case / "results.safetensors")
    with safe_open(case / "export" / "model.safetensors", "pt") as weights:
        written = set(weights.keys())
    # The package's copies of the teacher's last layers come from the base model.
    wanted = {name for name in model.state_dict() if not name.startswith("verifier_")}
    report = {
        "missing": sorted(wanted - written),
        "unexpected": sorted(written - wanted),
        "layers": model.target_layer_ids,
    }
    (case / "report.json").write_text(json.dumps(report))
    model.save_pretrained(case / "resaved")


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        main(Path(folder))
