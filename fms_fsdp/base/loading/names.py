"""A model's name: a folder, `owner/model` or `owner/model@revision`, or the path of a GGUF file in one of those."""

from pathlib import Path

from fms_fsdp.errors import UserError


def canonical_name(model_path: str, revision: str | None = None) -> str:
    """A name that finds the model again from any working directory."""
    path = Path(model_path).expanduser()
    if not path.exists():
        return f"{split_revision(model_path)[0]}@{revision}" if revision else model_path
    if revision:
        raise UserError(f"--revision is for hub models, and {path} is on this machine. Leave it out.")
    # In the hub's cache, a file is a link to one that has neither its name nor its neighbours.
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)


def split_revision(name: str) -> tuple[str, str | None]:
    """A hub name has no @, but a folder's may."""
    model, _, revision = name.partition("@")
    return (name, None) if Path(name).is_absolute() or Path(name).exists() else (model, revision or None)
