"""A study suite for Retrieval-Augmented Egocentric Video Captioning (EgoInstructor, CVPR 2024)."""

import ast
from pathlib import Path

__version__ = "0.4.0"

# Each name is imported on first use, so that `import egokit` and `egokit --help` are instant.
_EXPORTS = {
    alias.asname: (statement.module, alias.name)
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> object:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'egokit' has no attribute {name!r}")
    module, attribute = _EXPORTS[name]
    return getattr(__import__(module, fromlist=[attribute]), attribute)


def __dir__() -> list[str]:
    return __all__
