"""The outputs of any modules of the frozen model, however it lies over the ranks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from fms_fsdp.arithmetic import round_up
from fms_fsdp.base.models.interface import BaseModel
from fms_fsdp.base.parallel.tensor_parallel import joined, share
from fms_fsdp.base.taps import Tap, tapping
from fms_fsdp.base.trace import FINAL
from fms_fsdp.data.stream.images import has_images
from fms_fsdp.errors import UserError, suggest

FORMAT_VERSION = 1
Edit = Callable[[str, Tensor], Tensor | None]


def capture(
    base: BaseModel, prompts: list[list[int]], modules: list[str], edit: Edit | None = None
) -> dict[str, list[Tensor]]:
    """For each module, its output on each prompt: on the host, in prompt order, without the batch dimension.

    `edit(name, output)` sees one prompt's whole output, as a batch of one; what it returns takes the output's place
    in the pass. Every rank calls this with the same arguments, and gets the same result.
    """
    base = base.seeing(any(map(has_images, prompts)))
    taps = {name: Tap(_find(base.module, name)) for name in modules}
    for number, prompt in enumerate(prompts, 1):
        if not 0 < len(prompt) <= base.context_length:
            raise UserError(f"Prompt {number} has {len(prompt)} tokens. Give it from 1 to {base.context_length}.")
    world, tp_size = base.layout.world, base.layout.tp_size
    copies, copy = world.size // tp_size, world.rank // tp_size
    mine = {}
    for index in range(copy, round_up(len(prompts), copies), copies):
        if index < len(prompts):
            mine[index] = _capture_one(base, prompts[index], taps, edit)
        elif base.layout.lockstep and tp_size == 1:  # the other ranks need this one's shards
            base.run(torch.zeros(1, 1).long(), torch.zeros(1, 1).long())
    shares = world.gather(mine if world.rank % tp_size == 0 else {})
    outputs = {index: seen for part in shares for index, seen in part.items()}
    for name in taps:
        if any(name not in seen for seen in outputs.values()):
            raise UserError(f"{name} gave no tensor in the pass. Name a module inside it, or the one around it.")
    return {name: [outputs[index][name] for index in range(len(prompts))] for name in taps}


def save_capture(captured: dict[str, list[Tensor]], path: str | Path) -> None:
    """Write a safetensors file whose keys are `<module>/<number of the prompt, from 0>`."""
    tensors = {f"{name}/{index}": output for name, outputs in captured.items() for index, output in enumerate(outputs)}
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, path, metadata={"format_version": str(FORMAT_VERSION)})
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {path} ({error}). Choose another --output.") from None


def _find(model: nn.Module, name: str) -> nn.Module:
    known = {key: module for key, module in model.named_modules() if key}
    if name not in known:
        endings = [key for key in known if key.endswith(f".{name}")][:3]
        near = f" Did you mean {' or '.join(endings)}?" if endings else suggest(name, known)
        outermost = ", ".join(key for key in known if key.count(".") < 2)
        raise UserError(f"The model has no module {name}.{near or f' Its outermost ones are {outermost}.'}")
    if vars(known[name]).get("split_over", True) is None:
        raise UserError(
            f"Under tensor parallelism no rank holds the output of {name}. Name the module around it, or use "
            "--sharding_strategy=fsdp."
        )
    return known[name]


def _capture_one(base: BaseModel, prompt: list[int], taps: dict[str, Tap], edit: Edit | None) -> dict[str, Tensor]:
    outputs = {}

    def observe(name: str, output: Any) -> Tensor | None:
        if not isinstance(output, Tensor):
            return None
        group = vars(taps[name].module).get("split_over")
        dim = _split_dimension(output, len(prompt))
        whole = joined(output, dim, group) if group else output
        edited = edit(name, whole) if edit else None
        whole = whole if edited is None else edited
        unbatched = whole.squeeze(0) if whole.dim() > 2 else whole
        outputs[name] = unbatched.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return share(whole, dim, group) if group else whole

    with torch.no_grad(), tapping(taps, observe):
        hidden = base.run(torch.tensor([prompt]), torch.arange(len(prompt))[None])[FINAL]
        for name, tap in taps.items():  # a pass stops short of the head
            if name not in outputs and tap.module is base.output_layer:
                tap.module(hidden)
    return outputs


def _split_dimension(output: Tensor, tokens: int) -> int:
    """Features, or else heads: they come before or after the tokens, and lie closer together in memory."""
    if output.dim() < 4:
        return -1
    return min((dim for dim in (1, 2) if output.shape[3 - dim] == tokens), key=output.stride, default=-1)
