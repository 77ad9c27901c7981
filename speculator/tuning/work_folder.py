"""The files that an engine is given and the user does not have. Each is named after what it was made from, so a later
`tune` finds it again, and a command that was printed earlier goes on serving the same."""

import hashlib
import logging
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import torch
from gguf import GGUFReader
from huggingface_hub import snapshot_download

from fms_fsdp.base.loading.files import CONFIG, ModelFiles
from fms_fsdp.base.loading.fingerprint import model_version
from fms_fsdp.base.loading.names import split_revision
from fms_fsdp.base.loading.pretrained import explaining, load_config, load_tokenizer
from fms_fsdp.data.stream.shards import digest
from fms_fsdp.errors import UserError
from fms_fsdp.folders import (
    check_replaceable,
    discard,
    partial_path,
    publish,
    read_json,
    replace_text,
    replacing_file,
    write_json,
)
from speculator.drafters import family_of
from speculator.drafters.stored import Speculator
from speculator.export import export
from speculator.export.gguf.file import requantize
from speculator.export.gguf.writing import can_convert, write_base, write_drafter

log = logging.getLogger(__name__)
MARK = ".tune"
NOT_FOR_ENGINES = "*/*", "*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx", "*.h5", "*.msgpack"


class WorkFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        check_replaceable(self.path, lambda folder: (folder / MARK).exists(), "choose another --work_path")
        self._logs = count()

    def _place(self, name: str) -> Path:
        """The folder appears only now, so that a refusal leaves none."""
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / MARK).touch()
        return self.path / name

    def _named(self, stem: str, source: Any, suffix: str = "") -> Path:
        return self._place(f"{stem}-{digest(source)[:8]}{suffix}")

    def _gguf(self, stem: str, source: Any, write: Callable[[Path], object]) -> str:
        if not (path := self._named(stem, source, ".gguf")).exists():
            log.info("Writing %s.", path)
            with replacing_file(path) as partial:
                write(partial)
        return str(path)

    def next_log(self) -> Path:
        return self._place(f"engine-{next(self._logs)}.log")

    def template(self, text: str) -> str:
        replace_text(path := self._named("chat_template", text, ".jinja"), text)
        return str(path)

    def converted(self, name: str, precision: str, tokenizer_path: str | None = None) -> str:
        """A model as GGUF."""
        tokenizer = convertible_tokenizer(name, tokenizer_path)
        source = model_version(name), tokenizer.chat_template, tokenizer_path
        stem = f"{Path(split_revision(name)[0]).name}-{precision}"
        return self._gguf(stem, source, lambda path: write_base(name, tokenizer, path, precision))

    def requantized(self, file: str, precision: str) -> str:
        stem = f"{Path(file).stem}-{precision}"
        return self._gguf(stem, model_version(file), lambda path: requantize(GGUFReader(file), path, precision))

    def exported(self, speculator: Speculator, format: str) -> str:
        weights, family = hashlib.sha256(), family_of(speculator.drafter)
        for tensor in speculator.drafter.state_dict().values():
            weights.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        source = weights.hexdigest(), speculator.describe() | {"figures": None}
        if format == "gguf":
            return self._gguf(family, source, lambda path: write_drafter(speculator, path))
        if not (path := self._named(f"{family}-{format}", source)).exists():
            export(speculator, format, path)
        return str(path)

    def overridden(self, name: str, overrides: dict[str, Any]) -> str:
        """Links to a model's files, beside a config.json that has these changes."""
        source = downloaded(name)
        if not (path := self._named(Path(split_revision(name)[0]).name, (str(source), overrides))).exists():
            discard(partial := partial_path(path))
            partial.mkdir()
            for file in set(source.iterdir()) - {source / CONFIG}:
                (partial / file.name).symlink_to(file)
            publish(partial, path)
        write_json(path / CONFIG, _merged(read_json(source / CONFIG), overrides))
        return str(path)


def _merged(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """As engines do it: a nested config is updated, and any other value replaced."""
    nested = [key for key in overrides if key.endswith("_config") and isinstance(config.get(key), dict)]
    return config | overrides | {key: _merged(config[key], overrides[key]) for key in nested}


def convertible_tokenizer(name: str, tokenizer_path: str | None = None) -> Any:
    """Refuses a model that we cannot write as GGUF."""
    config, tokenizer = load_config(name), load_tokenizer(tokenizer_path or name)
    if not can_convert(config, tokenizer):
        raise UserError(
            f"llama.cpp needs {name} as a GGUF file, which we cannot write for this model. Download or convert one, "
            "and name it: as --served_model for the base model, and in --candidates for another."
        )
    return tokenizer


def downloaded(name: str) -> Path:
    """Its folder, or its file if it is GGUF. An engine that downloaded it would seem to hang."""
    files = ModelFiles.named(name)
    with explaining(name):
        if files.gguf_file:
            return files.folder() / files.gguf_file
        if Path(files.repository).is_dir():
            return Path(files.repository).absolute()
        return Path(snapshot_download(files.repository, revision=files.revision, ignore_patterns=list(NOT_FOR_ENGINES)))
