"""Writing a speculator in a serving engine's format, and reading one back."""

from speculator.export.formats import FORMATS, export, exported_base_name, load_exported, serving_command

__all__ = ["FORMATS", "export", "exported_base_name", "load_exported", "serving_command"]
