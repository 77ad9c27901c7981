"""An image as a row names it: inline, as a file beside the data, or by a URL. It is read only once it is needed."""

import base64
import binascii
import io
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import httpx2
import xxhash

from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.errors import UserError

MOST_BYTES, MOST_PIXELS, FETCH_SECONDS = 32 << 20, 64_000_000, 30
# Pillow opens others by running programs, such as Ghostscript.
FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"
# How these begin in base64, which Ollama sends bare.
_BASE64 = "iVBORw0K", "/9j/", "UklGR", "R0lGOD"


@dataclass(eq=False, repr=False)
class Image:
    source: str | bytes | None  # None until the row's column of images has given it
    folder: Path | None = None  # which its path may not leave. None for one that the user typed
    may_fetch: bool = False

    def __repr__(self) -> str:
        source = self.source if isinstance(self.source, bytes) else repr(self.source).encode()
        return f"<image {xxhash.xxh3_64_hexdigest(source)}>"

    @cached_property
    def data(self) -> bytes:
        source = self.source
        if not source:
            raise BadRow("has an image with no data, path or URL")
        if isinstance(source, str):
            scheme = source[:8].lower()
            is_remote = scheme.startswith(("http://", "https://"))
            is_inline = scheme.startswith("data:") or source.startswith(_BASE64)
            source = self._fetched(source) if is_remote else _decoded(source) if is_inline else self._file(source)
        if len(source) > MOST_BYTES:
            raise BadRow(f"has an image of over {MOST_BYTES >> 20} MiB")
        return source

    @cached_property
    def size(self) -> tuple[int, int]:
        """Finding it shows that the image is whole."""
        return self.pixels().size

    def pixels(self) -> Any:
        """As vLLM has them: upright, and in RGB over white."""
        try:
            from PIL import Image as Pillow
            from PIL import ImageOps
        except ImportError:
            raise UserError("The data has images. Run `pip install 'speculator[images]'`.") from None
        data, too_large = self.data, BadRow(f"has an image of over {MOST_PIXELS // 10**6} million pixels")
        try:
            opened = Pillow.open(io.BytesIO(data), formats=FORMATS)
            if opened.width * opened.height > MOST_PIXELS:
                raise too_large
            upright = ImageOps.exif_transpose(opened).convert("RGBA")
        except Pillow.DecompressionBombError:
            raise too_large from None
        except (OSError, ValueError, SyntaxError, EOFError):
            raise BadRow(f"has an image that is damaged, or is none of {', '.join(FORMATS)}") from None
        return Pillow.alpha_composite(Pillow.new("RGBA", upright.size, "white"), upright).convert("RGB")

    def data_url(self) -> str:
        from PIL import Image as Pillow

        kind = Pillow.open(io.BytesIO(self.data), formats=FORMATS).get_format_mimetype()
        return f"data:{kind};base64,{base64.b64encode(self.data).decode()}"

    def _file(self, name: str) -> bytes:
        name = unquote(name[7:]) if name.lower().startswith("file://") else name.replace("\\", "/")
        try:
            path = (self.folder / name if self.folder else Path(name).expanduser()).resolve()
            if self.folder and not path.is_relative_to(self.folder.resolve()):
                raise BadRow("has an image outside its file's folder", name)
            if path.is_file():
                with path.open("rb") as file:
                    return file.read(MOST_BYTES + 1)
        except (OSError, ValueError, RuntimeError):
            pass
        raise BadRow("has an image that is missing or cannot be read", name)

    def _fetched(self, url: str) -> bytes:
        shown = url.partition("?")[0].rpartition("@")[2]  # which may hold a key
        if not self.may_fetch:
            raise BadRow("has an image at a URL, which is fetched only with --fetch_images", shown)
        data = bytearray()
        try:
            with httpx2.stream("GET", url, follow_redirects=True, timeout=FETCH_SECONDS) as response:
                for part in response.raise_for_status().iter_bytes():
                    data += part
                    if len(data) > MOST_BYTES:
                        break
        except (httpx2.HTTPError, httpx2.InvalidURL):
            raise BadRow("has an image that could not be fetched", shown) from None
        return bytes(data)


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text.rpartition(",")[2])
    except (binascii.Error, ValueError):
        raise BadRow("has an image that is not valid base64") from None
