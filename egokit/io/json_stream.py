"""Streaming of a JSON object that is too large for memory."""

import codecs
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from egokit.io.text import wrap_memory_errors
from egokit.utils.errors import InputError
from egokit.utils.progress import make_progress_bar

CHUNK_BYTES = 1 << 18


class _NanAsNull:
    """A reader that replaces each bare `NaN`, which Python writes and JSON forbids, by `null`."""

    def __init__(self, file: BinaryIO, on_read: Callable[[int], object]) -> None:
        self.file, self.on_read = file, on_read
        self.quote_count = 0  # Odd while the position is inside a string.

    def read(self, size: int) -> bytes:
        chunk = self.file.read(size)
        while chunk.endswith((b"\\", b"N", b"Na")) and (next_byte := self.file.read(1)):
            chunk += next_byte
        self.on_read(len(chunk))
        segments = []
        for index, segment in enumerate(chunk.split(b"NaN")):
            if index:
                segments.append(b"NaN" if self.quote_count % 2 else b"null")
            segments.append(segment)
            self.quote_count += segment.replace(b"\\\\", b"").replace(b'\\"', b"").count(b'"')
        return b"".join(segments)


def stream_entries(path: Path, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each key and value of the top-level object, or of its member named `prefix`."""
    import ijson

    with (
        path.open("rb") as file,
        wrap_memory_errors(path),
        make_progress_bar(f"Reading {path.name}", path.stat().st_size) as bar,
    ):
        if file.read(3) != codecs.BOM_UTF8:
            file.seek(0)
        try:
            source = _NanAsNull(file, bar.update)
            yield from ijson.kvitems(source, prefix, use_float=True, buf_size=CHUNK_BYTES)
        except (ijson.JSONError, UnicodeDecodeError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"{path} is not valid JSON ({cause}), near byte {file.tell():,}. Download it again."
            ) from None
