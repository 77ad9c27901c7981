"""The base model's own checkpoint, with a fine-tuned MTP head in the place of its own, and any adapter merged in."""

import json
import logging
import re
import shlex
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.dynamic_module_utils import get_relative_import_files

from fms_fsdp.base.loading.adapters import MERGE_IT
from fms_fsdp.base.loading.files import CONFIG, ModelFiles
from fms_fsdp.base.loading.pretrained import explaining
from fms_fsdp.errors import UserError
from fms_fsdp.folders import CHECKSUMS, check_replaceable, read_json, replacing_folder, write_json
from speculator.drafters.model_card import write_model_card
from speculator.drafters.mtp.checkpoint import INDEX, StoredHead, find_head
from speculator.drafters.mtp.head import stored_head
from speculator.drafters.stored import Speculator
from speculator.export.converter import Writer
from speculator.export.formats.merged_adapter import merged_weights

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
HEAD = "lm_head.weight"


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
        write_model_card(speculator.describe(), partial, command(speculator, "."))
    log.info("Changed %d tensors, in %d of %d shards.", len(changes), len(rewritten), len(shards))
    if any((output / shard).is_symlink() for shard in shards):
        log.info("The other shards are symbolic links into %s. To move the export, copy it with `cp -rL`.", source)


def vllm_command(speculator: Speculator, path: str) -> str:
    options = {"method": "mtp", "num_speculative_tokens": speculator.drafter.shape.depth}
    return shlex.join(["vllm", "serve", path, "--speculative-config", json.dumps(options)])


def sglang_command(speculator: Speculator, path: str) -> str:
    depth = speculator.drafter.shape.depth
    # SGLang counts the token that the draft starts from.
    options = {"algorithm": "NEXTN", "num-steps": depth, "eagle-topk": 1, "num-draft-tokens": depth + 1}
    flags = [f"--model-path={path}", *(f"--speculative-{name}={value}" for name, value in options.items())]
    return shlex.join(["python", "-m", "sglang.launch_server", *flags])


def command(speculator: Speculator, path: str) -> str:
    return f"{vllm_command(speculator, path)}\n# or\n{sglang_command(speculator, path)}"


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


def _adapter_changes(name: str, stored: StoredHead, trust_remote_code: bool) -> dict[str, Tensor]:
    dtype = stored.tensor(f"{stored.prefix}{stored.parts['norm']}weight").dtype  # a norm is never quantized
    merged = merged_weights(name, stored.files, dtype, trust_remote_code)
    new = {key: merged.pop(key) for key in merged.keys() - stored.shards.keys()}
    if strays := new.keys() - {HEAD}:
        raise UserError(f"The adapter {name} changes {min(strays)}, which its model's checkpoint lacks. {MERGE_IT}")
    return stored.as_stored(merged.items()) | new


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


CONVERTERS = {"mtp": Writer(write, command)}
