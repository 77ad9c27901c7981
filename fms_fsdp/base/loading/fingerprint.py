"""Telling one model's weights from another's without reading them all."""

import hashlib
from pathlib import Path

from fms_fsdp.base.loading.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, WEIGHTS, ModelFiles
from fms_fsdp.folders import read_json

SAMPLES = 256


def model_fingerprint(name: str, every_file: bool = False) -> str:
    """A hash of blocks spread over a downloaded model's weights. A copy keeps it; fine-tuning does not."""
    files, digest = ModelFiles.named(name), hashlib.sha256()
    folder = files.folder()
    if adapted := files.adapted_model():
        digest.update(model_fingerprint(adapted, every_file).encode() + (folder / ADAPTER_CONFIG).read_bytes())
    weights = folder.glob("*.safetensors") if every_file else _loaded_files(folder)
    for path in [folder / files.gguf_file] if files.gguf_file else sorted(weights):
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(SAMPLES):
                file.seek(size * sample // SAMPLES)
                digest.update(file.read(1024))
    return digest.hexdigest()[:12]


def _loaded_files(folder: Path) -> list[Path]:
    """Those that transformers reads. An engine may download others beside them, such as consolidated.safetensors."""
    named = read_json(folder / CONFIG).get("transformers_weights") if (folder / CONFIG).exists() else None
    first = named or next((name for name in WEIGHTS if (folder / name).exists()), WEIGHTS[0])
    names = set(read_json(folder / first)["weight_map"].values()) if first.endswith(".json") else {first}
    if (folder / ADAPTER_CONFIG).exists():
        names.add(ADAPTER_WEIGHTS)
    return [folder / name for name in names if (folder / name).exists()]


def model_version(name: str) -> str:
    """Changes when the weights do, and downloads none: a hub model's commit, or the fingerprint of one's own files."""
    files = ModelFiles.named(name)
    if adapted := files.adapted_model():
        weights = files.find(ADAPTER_WEIGHTS)
        own = hashlib.sha256(b"".join(path.read_bytes() for path in (files.find(ADAPTER_CONFIG), weights) if path))
        return f"{own.hexdigest()[:12]} {model_version(adapted)}"
    return model_fingerprint(name) if Path(files.repository).is_dir() else files.folder().name
