"""Telling one model's weights from another's without reading them all."""

import hashlib
from pathlib import Path

from transformers.utils import cached_file

SAMPLES = 256


def model_fingerprint(name: str) -> str:
    """A hash of blocks spread over a downloaded model's weights. A copy keeps it; fine-tuning does not."""
    folder = Path(name) if Path(name).is_dir() else Path(cached_file(name, "config.json", local_files_only=True)).parent
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(SAMPLES):
                file.seek(size * sample // SAMPLES)
                digest.update(file.read(1024))
    return digest.hexdigest()[:12]
