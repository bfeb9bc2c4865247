"""Atomic writes, locks and content hashes."""

import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
DISK_FULL_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# NumPy reports a short write without an error code.
DISK_FULL = re.compile("|".join([*map(os.strerror, DISK_FULL_CODES), r"requested and \d+ written"]))


def get_package_data(name: str) -> Path:
    """Locate `notebooks` or `data_manifests`: in the package of a wheel, or else beside it."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


def get_cache_directory() -> Path:
    """Return `EGOKIT_CACHE`, or else the user's cache directory."""
    if directory := os.environ.get("EGOKIT_CACHE"):
        return Path(directory).absolute()
    from platformdirs import user_cache_path

    return user_cache_path("egokit")


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Add `path` to a disk-full error, which libraries raise with various types and no filename."""
    try:
        yield
    except Exception as error:
        if not (match := DISK_FULL.search(str(error))):
            raise
        code = next((c for c in DISK_FULL_CODES if os.strerror(c) == match[0]), errno.ENOSPC)
        raise OSError(code, os.strerror(code), str(path)) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or new directory, and rename it to `path` on success."""
    temporary_path = path.with_name(f".draft-{uuid.uuid4().hex[:8]}{path.suffix[:16]}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with wrap_write_errors(path):
            yield temporary_path
            temporary_path.replace(path)
    finally:
        remove(temporary_path)


def remove(path: Path) -> None:
    """Delete a file or directory, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


@contextmanager
def lock_path(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold an inter-process lock on `path`, which a killed process releases.

    Without `wait`, raises `TimeoutError` if another process holds the lock.
    """
    from filelock import FileLock  # Slow to import, and a warm cache never needs it.

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock"), blocking=wait):
        yield


def hash_values(*values: object) -> str:
    """Return a short hash of JSON-serialisable values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_file_stats(paths: Iterable[Path]) -> str:
    """Return a hash that changes whenever one of the files is modified, without reading any."""
    stats = ((str(path.absolute()), path.stat()) for path in paths)
    return hash_values([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats])


def hash_contents(paths: Iterable[Path]) -> str:
    """Return a hash of the files' bytes, which are read again only after their stats change."""
    paths = list(paths)
    return get_or_compute_text(
        hash_file_stats(paths), lambda: hash_values([hash_file(path) for path in paths])
    )


def get_or_compute_text(key: str, compute: Callable[[], str]) -> str:
    """Memoise a short text on disk, with a checksum. An unwritable cache only costs time."""
    path = get_cache_directory() / "hashes" / hash_values(key)
    with suppress(OSError):
        checksum, _, text = path.read_text("utf-8", "replace").partition(" ")
        if checksum == hash_values(text):
            return text
    text = compute()
    with suppress(OSError):
        write_text(path, f"{hash_values(text)} {text}")
    return text
