"""The base model's own checkpoint, with a fine-tuned MTP head in the place of its own, and any adapter merged in."""

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import get_relative_import_files

from fms_fsdp.base.loading.adapters import MERGE_IT, apply_adapter
from fms_fsdp.base.loading.files import CONFIG, ModelFiles
from fms_fsdp.base.loading.pretrained import empty_model, explaining, load_config
from fms_fsdp.base.loading.quantized import method_of
from fms_fsdp.errors import UserError
from fms_fsdp.folders import CHECKSUMS, check_replaceable, read_json, replacing_folder, write_json
from speculator.drafters.mtp.checkpoint import StoredHead, find_head
from speculator.drafters.mtp.head import stored_head
from speculator.drafters.stored import INDEX, Speculator
from speculator.export.card import write_card
from speculator.export.formats.common import HEAD

log = logging.getLogger(__name__)
# What loaders read beside the weights, and the terms. Anything else in a model's folder may be private.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tiktoken.model", "*.tiktoken", "chat_template.jinja", "chat_template.json"),
)
MODEL_FILES = (
    *(CONFIG, INDEX, "generation_config.json", "*processor_config.json", "hf_quant_config.json"),
    *("quantize_config.json", "LICEN[CS]E*", "NOTICE*"),
)


def write(speculator: Speculator, output: Path) -> None:
    drafter: Any = speculator.drafter
    # The commit that it was trained on, since the hub's model may have changed.
    commit = speculator.base_commit
    name = f"{speculator.base_model}@{commit}" if commit else speculator.base_name
    stored = stored_head(name)
    source, shards = _folder(stored.files), sorted(set(stored.shards.values()))
    if output.exists() and output.samefile(source):
        raise UserError(f"{output} is the base model itself. Choose another --output.")
    check_replaceable(output, lambda folder: _is_export_of(folder, source, shards))
    changes, files = stored.changed(drafter.own_weights()), _own_files(source)
    if ModelFiles.named(name).adapted_model():
        changes |= _adapter_changes(name, stored, speculator.trust_remote_code)
    # The tokenizer of training, or an adapter's own: fine-tuning often changes the chat template.
    if (of_tokenizer := ModelFiles.named(speculator.tokenizer_path or name)).find("tokenizer_config.json"):
        files = [file for file in files if not any(map(file.match, TOKENIZER_FILES))]
        files += _matching(_folder(of_tokenizer), TOKENIZER_FILES)
    places = {HEAD: shards[-1]} | stored.shards
    rewritten = {places[name] for name in changes}
    with replacing_folder(output) as partial:
        for file in files:
            shutil.copyfile(file, partial / file.name)  # not linked, since users edit these
        if HEAD in changes.keys() - stored.shards.keys():
            _untie(partial, places[HEAD])
        for shard in shards:
            if shard in rewritten:
                _rewrite(stored.path(shard), partial / shard, {k: x for k, x in changes.items() if places[k] == shard})
            else:
                _link(stored.path(shard).resolve(), partial / shard)
        write_card(speculator, "mtp", partial)
    log.info("Changed %d tensors, in %d of %d shards.", len(changes), len(rewritten), len(shards))
    if any((output / shard).is_symlink() for shard in shards):
        log.info("The other shards are symbolic links into %s. To move the export, copy it with `cp -rL`.", source)


def _folder(files: ModelFiles) -> Path:
    """Without the weights, which are fetched one by one."""
    if Path(files.repository).is_dir():
        return Path(files.repository)
    wanted = [*MODEL_FILES, *TOKENIZER_FILES, "*.py"]
    with explaining(files.repository):
        return Path(
            snapshot_download(files.repository, revision=files.revision, allow_patterns=wanted, ignore_patterns="*/*")
        )


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]


def _own_files(folder: Path) -> list[Path]:
    """With the code that the configs name, and the code that it imports."""
    files = _matching(folder, MODEL_FILES + TOKENIZER_FILES)
    maps = json.dumps([read_json(file).get("auto_map") for file in files if file.name.endswith(CONFIG)])
    code = _matching(folder, {f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', maps)})
    with explaining(str(folder)):
        return [*files, *code, *(Path(imported) for file in code for imported in get_relative_import_files(file))]


def _untie(folder: Path, shard: str) -> None:
    """For an LM head that an adapter has parted from the embedding."""
    config = read_json(folder / CONFIG)
    for part in config, config.get("text_config", {}):
        part["tie_word_embeddings"] = False
    write_json(folder / CONFIG, config)
    if (folder / INDEX).exists():
        index = read_json(folder / INDEX)
        index["weight_map"][HEAD] = shard
        write_json(folder / INDEX, index)


def is_export(folder: Path) -> bool:
    return (folder / CHECKSUMS).exists() and find_head(str(folder)) is not None


def _is_export_of(folder: Path, source: Path, shards: list[str]) -> bool:
    """Of this same checkpoint, so that no shard of another is left behind."""
    return (
        is_export(folder)
        and _settings(read_json(folder / CONFIG)) == _settings(read_json(source / CONFIG))
        and sorted(file.name for file in folder.glob("*.safetensors")) == shards
    )


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """All but what `_untie` changes."""
    parts = {key: _settings(value) if isinstance(value, dict) else value for key, value in config.items()}
    return parts | {"tie_word_embeddings": None}


def _rewrite(shard: Path, target: Path, changes: dict[str, Tensor]) -> None:
    with safe_open(shard, "pt") as stored:
        kept = {name: stored.get_tensor(name) for name in set(stored.keys()) - changes.keys()}
        save_file(kept | changes, target, stored.metadata())


def _link(shard: Path, target: Path) -> None:
    """A hard link outlives the original, but cannot cross file systems. Some of those have no links at all."""
    for link in target.hardlink_to, target.symlink_to:
        with suppress(OSError):
            return link(shard)
    shutil.copyfile(shard, target)


def check_mergeable(name: str, config: Any) -> None:
    if method_of(config) not in (None, "fp8") and ModelFiles.named(name).adapted_model():
        raise UserError(
            f"An mtp export is the whole model, and the adapter {name} cannot be merged into {method_of(config)} "
            f"weights. {MERGE_IT} Or train with --drafter=eagle3."
        )


def _adapter_changes(name: str, stored: StoredHead, trust_remote_code: bool) -> dict[str, Tensor]:
    """The tensors that the adapter `name` changes, a vision tower's too, as the checkpoint holds them."""
    dtype = stored.tensor(f"{stored.prefix}{stored.parts['norm']}weight").dtype  # a norm is never quantized
    check_mergeable(name, load_config(name, trust_remote_code))
    empty = empty_model(name, dtype, trust_remote_code)
    with explaining(name):
        arguments = stored.files.arguments | {"config": empty.config, "dtype": dtype, "use_safetensors": True}
        model = type(empty).from_pretrained(stored.files.repository, **arguments)
        before = {key: _digest(tensor) for key, tensor in model.state_dict().items()}
        model = apply_adapter(model, ModelFiles.named(name))
    changed = {key: tensor for key, tensor in model.state_dict().items() if _digest(tensor) != before.get(key)}
    head = model.get_output_embeddings().weight
    if head is model.get_input_embeddings().weight:
        changed.pop(HEAD, None)
    elif getattr(empty.config, "tie_word_embeddings", False):  # the adapter has parted them
        changed[HEAD] = head.detach()
    merged = revert_weight_conversion(model, changed)
    new = {key: merged.pop(key) for key in merged.keys() - stored.shards.keys()}
    if strays := new.keys() - {HEAD}:
        raise UserError(f"The adapter {name} changes {min(strays)}, which its model's checkpoint lacks. {MERGE_IT}")
    return stored.as_stored(merged.items()) | new


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.flatten().view(torch.uint8).numpy().data).digest()
