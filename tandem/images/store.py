"""Reads the images that rows and tools give, and keeps each once, in a file that is named by its number."""

import base64
import binascii
import hashlib
import io
import os
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from tandem.images.tokens import CONTINUED
from tandem.system import storage
from tandem.system.errors import InputError

MAX_BYTES, MAX_PIXELS, MAX_RATIO = 12 << 20, 40_000_000, 200
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
NUMBERS = range(1 - CONTINUED, 1 << 31)
MAX_PATH = 4096
BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "_9j_", "UklGR", "R0lGOD", "Qk", "SUkqA", "TU0AK")
"""How the formats' files begin in base64, which is the form of Parquet's bytes once a row has been read."""


class ImageStore:
    def __init__(self, folder: Path | None = None) -> None:
        """Without a folder, as in a dry run, it keeps only the latest images, in memory."""
        self.folder, self.in_memory = folder, dict[int, bytes]()

    def add(self, content: bytes) -> int:
        """Returns the number of an image that `read_image` gave. It comes from a digest, or is the next free one."""
        number = NUMBERS[int.from_bytes(hashlib.sha256(content).digest()) % len(NUMBERS)]
        while not self._claim(number, content):
            number = NUMBERS[(NUMBERS.index(number) + 1) % len(NUMBERS)]
        return number

    def path(self, number: int) -> Path:
        assert self.folder
        return self.folder / f"{number}.image"

    def content(self, number: int) -> bytes:
        try:
            if self.folder and not self.path(number).exists():
                storage.reload(self.folder)
            return self.path(number).read_bytes() if self.folder else self.in_memory[number]
        except (OSError, KeyError):
            raise InputError(f"The run has no image {number}, or it was removed from {self.folder}.") from None

    def _claim(self, number: int, content: bytes) -> bool:
        if not self.folder:
            self.in_memory = dict([*self.in_memory.items()][-255:])
            return self.in_memory.setdefault(number, content) == content
        if not (path := self.path(number)).exists():
            self.folder.mkdir(exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder, prefix=".") as draft, suppress(FileExistsError):
                draft.write(content)
                draft.flush()
                os.fchmod(draft.fileno(), self.folder.stat().st_mode & 0o666)
                os.fsync(draft.fileno())
                os.link(draft.name, path)  # Unlike a rename, it leaves another process's image of this number alone.
            storage.commit(self.folder)
        return path.read_bytes() == content


def decoded(content: bytes) -> Image.Image:
    return Image.open(io.BytesIO(content), formats=FORMATS)


def read_image(given: Any, base: Path | None) -> bytes:
    """Returns a whole, upright RGB image's file. A relative path is below `base`, and without that no path is read.

    A ValueError's message begins "has an image".
    """
    content, name = _content(given, base)
    if len(content) > MAX_BYTES:
        raise ValueError(f"has an image{name} that is over the limit of {MAX_BYTES >> 20} MiB")
    width = height = 0
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of a size that is refused here.
            width, height = (image := decoded(content)).size
        if width * height > MAX_PIXELS or max(width, height) > MAX_RATIO * min(width, height):
            raise Image.DecompressionBombError
        image.load()
    except Image.DecompressionBombError:
        is_thin = 0 < width * height <= MAX_PIXELS
        limit = f"{MAX_RATIO} for its aspect ratio" if is_thin else f"{MAX_PIXELS // 10**6} million pixels"
        size = f", at {width} by {height}" * bool(width)
        raise ValueError(f"has an image{name} that is over the limit of {limit}{size}") from None
    except (OSError, ValueError, SyntaxError):
        fault = "damaged" if width else f"damaged, or is none of {', '.join(FORMATS)}"
        raise ValueError(f"has an image{name} that is {fault}") from None
    if image.mode == "RGB" and image.getexif().get(Image.ExifTags.Base.Orientation, 1) == 1:
        return content
    # Libraries differ in how they turn a photo and fill transparency, so that is done once, here.
    upright = ImageOps.exif_transpose(image).convert("RGBA")
    return _png(Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB"))


def _content(given: Any, base: Path | None) -> tuple[bytes, str]:
    """Returns the bytes, and how a message names them."""
    match given:
        case bytes():
            return given, ""
        case Image.Image():
            return _png(given if given.mode in ("RGB", "L") else given.convert("RGBA")), ""
        case {"bytes": str(text)} | {"data": str(text)}:
            return _from_base64(text), ""
        case dict() if keys := [x for x in ("bytes", "image", "image_url", "url", "path", "source") if given.get(x)]:
            return _content(given[keys[0]], base)
        case str() if given.startswith("data:"):
            return _from_base64(given.partition(",")[2]), ""
        case str() if given.startswith(("http://", "https://")):
            raise ValueError(f"has an image at {given:.100}, but Tandem downloads none. Give a path or its bytes")
        case str() if given.startswith(BASE64_STARTS) and "." not in given and len(given) > 40:
            return _from_base64(given), ""
        case str() | Path() if base and len(str(given)) < MAX_PATH:
            return _from_file(base / Path(str(given).removeprefix("file://")).expanduser())
    raise ValueError(f"has an image that should be {'a path, ' * bool(base)}bytes or a data URL, but is {given!r:.60}")


def _from_file(path: Path) -> tuple[bytes, str]:
    try:
        if not path.is_file():
            raise ValueError(f"has an image, {path}, that doesn't exist")
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1), f", {path},"
    except OSError as error:
        raise ValueError(f"has an image, {path}, that can't be read: {error.strerror}") from None


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(f"{text}==", altchars=b"-_")
    except (binascii.Error, ValueError):
        raise ValueError("has an image whose bytes are not base64") from None


def _png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()
