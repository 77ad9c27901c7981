"""Where the files of a named model are."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers.utils import cached_file, has_file

from fms_fsdp.base.loading.names import canonical_name, split_revision
from fms_fsdp.errors import UserError
from fms_fsdp.folders import read_json

CONFIG, WEIGHTS = "config.json", ("model.safetensors", "model.safetensors.index.json")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class ModelFiles:
    repository: str  # a hub name or a folder
    revision: str | None = None
    gguf_file: str | None = None

    @classmethod
    def named(cls, name: str) -> "ModelFiles":
        model, revision = split_revision(name)
        path = Path(model)
        if path.suffix == ".gguf" and path.is_file():
            return cls(str(path.parent), None, path.name)
        if path.suffix == ".gguf" and not path.is_absolute() and len(path.parts) > 2:
            return cls("/".join(path.parts[:2]), revision, "/".join(path.parts[2:]))
        return cls(model, revision)

    @property
    def arguments(self) -> dict[str, Any]:
        """For transformers' `from_pretrained`, after the repository."""
        return {"revision": self.revision} | ({"gguf_file": self.gguf_file} if self.gguf_file else {})

    def find(self, filename: str) -> Path | None:
        """Downloads it, if need be."""
        optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        found = cached_file(self.repository, filename, revision=self.revision, **optional)
        return Path(found) if found else None

    def folder(self) -> Path:
        """For a hub model, its snapshot in the cache. That is named after the commit, and may lack the weights."""
        for filename in [self.gguf_file] if self.gguf_file else [CONFIG, ADAPTER_CONFIG]:
            if found := self.find(filename):
                return found.parents[filename.count("/")]
        raise UserError(f"{self.repository} has no {self.gguf_file or CONFIG}. Check the name.")

    def pinned(self) -> "ModelFiles":
        """At the commit that its revision stands for now. A file that is cached then costs no request."""
        return self if Path(self.repository).is_dir() else replace(self, revision=self.folder().name)

    def adapted_model(self) -> str | None:
        """If these files are an adapter alone, the name of the model that it goes on."""
        adapter = None if self.gguf_file else self.find(ADAPTER_CONFIG)
        if adapter is None or any(has_file(self.repository, name, self.revision) for name in WEIGHTS):
            return None
        settings = read_json(adapter)
        if not settings.get("base_model_name_or_path"):
            raise UserError(f"{adapter} does not name the adapter's model. Set its base_model_name_or_path.")
        return canonical_name(settings["base_model_name_or_path"], settings.get("revision"))


def pinned_name(name: str) -> str:
    """The name, with the commit in place of a branch or a tag, which could move."""
    model, revision = split_revision(name)
    return f"{model}@{ModelFiles.named(name).folder().name}" if revision else name
