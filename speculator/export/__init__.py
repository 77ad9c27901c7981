"""Writing a speculator in a serving engine's format, and reading one back."""

from speculator.export.registry import (
    export,
    exported_base_name,
    formats_for,
    is_export,
    load_exported,
    serving_command,
)

__all__ = ["export", "exported_base_name", "formats_for", "is_export", "load_exported", "serving_command"]
