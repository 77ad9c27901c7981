"""The MTP head inside a model's checkpoint: finding its tensors, reading them, and giving them new values."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from fms_fsdp.arithmetic import ceil_div
from fms_fsdp.base.loading.files import CONFIG, ModelFiles
from fms_fsdp.base.loading.pretrained import explaining
from fms_fsdp.errors import UserError
from fms_fsdp.folders import read_json
from speculator.drafters.stored import INDEX, name_mismatch, tensor_files

# Each layout's names for the parts of our module. They follow a prefix: `mtp.` for Qwen, and for DeepSeek and GLM that
# of one more layer than the model has.
LAYOUTS = {
    r"mtp\.": {
        "enorm": "pre_fc_norm_embedding.",
        "hnorm": "pre_fc_norm_hidden.",
        "eh_proj": "fc.",
        "layer": "layers.0.",
        "norm": "norm.",
    },
    r"(?:\w+\.)*layers\.\d+\.": {
        "enorm": "enorm.",
        "hnorm": "hnorm.",
        "eh_proj": "eh_proj.",
        "layer": "",
        "norm": "shared_head.norm.",
    },
}
# Never read or changed: copies of the embedding and LM head, in whose place engines put the model's own, and the
# indexer of sparse attention.
UNUSED = re.compile(r"\.(embed_tokens|shared_head\.head|indexer)\.")
# DeepSeek-V3 stores a matrix in FP8, and under its name with this ending one scale for each block.
SCALES = "_scale_inv"
FP8, MANTISSA_BITS = torch.float8_e4m3fn, 3
Block = tuple[int, int]
PLAIN_TYPES = torch.float32, torch.bfloat16, torch.float16


@dataclass(frozen=True)
class StoredHead:
    """`weights` are those of our module, by our names, without the embedding and the LM head."""

    model: str
    files: ModelFiles
    shards: dict[str, str]  # the file of each tensor in the checkpoint
    prefix: str
    parts: dict[str, str]
    _paths: dict[str, Path | None] = field(default_factory=dict)  # a mixture's head has thousands of tensors

    def read(self, weights: Mapping[str, Tensor]) -> None:
        """Into these weights. Where they are on the meta device, this only checks that it can."""
        for name, piece in self._checked_pieces(weights).items():
            piece.copy_(self._values(name, piece.shape))

    def changed(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The checkpoint's tensors that these weights change, under its names and in its types."""
        return self.as_stored(self._checked_pieces(weights).items())

    def as_stored(self, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """Those of these tensors that differ from the checkpoint's of the same name, in its types."""
        changes = {}
        for name, piece in tensors:
            piece, before = piece.cpu(), self._values(name, piece.shape)
            if torch.equal(piece, before.to(piece.dtype)):
                continue
            if name + SCALES in self.shards:
                changes[name], changes[name + SCALES] = requantized(piece, self.tensor(name + SCALES), self._block())
            else:
                changes[name] = piece.to(before.dtype, copy=True).contiguous()
                if not changes[name].isfinite().all():
                    raise UserError(f"The trained {name} is not finite in {before.dtype}. Use a lower --learning_rate.")
        return changes

    def tensor(self, name: str) -> Tensor:
        with explaining(self.model), safe_open(self.path(self.shards[name]), "pt") as shard:
            return shard.get_tensor(name)

    def path(self, filename: str) -> Path:
        with explaining(self.model):
            found = self._paths[filename] = self._paths.get(filename) or self.files.find(filename)
        if found is None:
            raise UserError(f"{self.model} lacks {filename}, which its {INDEX} names. Download the model again.")
        return found

    def _checked_pieces(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        pieces = dict(self._pieces(weights))
        held = {name for name in self.shards if name.startswith(self.prefix) and not UNUSED.search(name)}
        if fault := name_mismatch(pieces.keys(), held - {name + SCALES for name in pieces}):
            raise self.unusable(fault)
        return pieces

    def _pieces(self, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Each tensor of the checkpoint, with the view of ours that holds it. We stack the experts; most do not."""
        for ours, tensor in weights.items():
            part, _, rest = ours.partition(".")
            name = self.prefix + self.parts[part] + rest
            if tensor.ndim < 3 or name in self.shards:
                yield name, tensor
                continue
            experts, _, matrix = name.rpartition(".")
            matrices = ("gate_proj", "up_proj") if matrix == "gate_up_proj" else (matrix,)
            for number, expert in enumerate(tensor):
                for matrix, piece in zip(matrices, expert.chunk(len(matrices))):
                    yield f"{experts}.{number}.{matrix}.weight", piece

    def _values(self, name: str, shape: torch.Size) -> Tensor:
        stored = self.tensor(name)
        if stored.shape != shape:
            raise self.unusable(f"has {name} of {list(stored.shape)} where {list(shape)} is needed")
        if name + SCALES in self.shards:
            scales, block = self.tensor(name + SCALES), self._block()
            blocks = tuple(map(ceil_div, shape, block))
            if stored.dtype != FP8 or stored.ndim != 2 or scales.shape != blocks or scales.dtype not in PLAIN_TYPES:
                raise self.unusable(f"has {name} with scales, but not in FP8 blocks of {list(block)}")
            stored = dequantized(stored, scales, block)
        if stored.dtype not in PLAIN_TYPES or not stored.isfinite().all():
            raise self.unusable(f"has {name} quantized or not finite")
        return stored

    def _block(self) -> Block:
        config = read_json(self.path(CONFIG))
        rows, columns = (config.get("quantization_config") or {}).get("weight_block_size") or (128, 128)
        return rows, columns

    def unusable(self, fault: str) -> UserError:
        return UserError(
            f"The MTP head of {self.model} {fault}. We read a head of one layer like the model's own, unquantized or "
            "in FP8 blocks. Give such a checkpoint of the model, or train another family, such as --drafter=eagle3."
        )


def find_head(model: str) -> StoredHead | None:
    """The head in a model's checkpoint, or in that of the model which an adapter goes on."""
    with explaining(model):
        files = ModelFiles.named(model)
        if adapted := files.adapted_model():
            return find_head(adapted)
        files = files.pinned()
        shards = {} if files.gguf_file else tensor_files(files)
    for prefix, parts in LAYOUTS.items():
        projection = re.compile(f"({prefix}){re.escape(parts['eh_proj'])}")
        heads = sorted({found[1] for name in shards if (found := projection.match(name))})
        if heads:
            head = StoredHead(model, files, shards, heads[0], parts)
            if len(heads) > 1:
                raise head.unusable(f"has {len(heads)} layers")
            return head
    return None


def dequantized(values: Tensor, scales: Tensor, block: Block) -> Tensor:
    return values.float() * _spread(scales, block, values.shape)


def requantized(matrix: Tensor, scales: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    """The values and scales of a matrix that was fine-tuned from one with these `scales`.

    Fine-tuning moves most weights by less than half of FP8's step, so rounding to the nearest would undo it. Rounding
    up or down at random, by how near each is, keeps it on average.
    """
    matrix, limits = matrix.float(), torch.finfo(FP8)
    largest = F.max_pool2d(matrix.abs()[None], block, ceil_mode=True)[0]
    # A block that outgrew its scale doubles it, which leaves its other values on the grid, and a power of two as one.
    growth = (largest / (limits.max * scales.float())).nan_to_num(1).clamp(min=1).log2().ceil().exp2()
    scales = (scales * growth).to(scales.dtype)
    values = (matrix / _spread(scales, block, matrix.shape)).nan_to_num(0).double()
    step = (values.abs().clamp(min=limits.tiny).log2().floor() - MANTISSA_BITS).exp2()
    chance = torch.rand(values.shape, generator=torch.Generator().manual_seed(0), dtype=values.dtype)
    return ((values / step + chance).floor() * step).clamp(limits.min, limits.max).to(FP8), scales


def _spread(scales: Tensor, block: Block, shape: torch.Size) -> Tensor:
    return scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]
