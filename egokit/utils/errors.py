"""Errors that a user can fix, and helpers for their messages."""

import difflib
import logging
from collections.abc import Iterable

log = logging.getLogger("egokit")


class InputError(ValueError):
    """Invalid input. The message names the file, the item and how to fix it."""


class MissingDataError(InputError):
    """A required file is not on disk. The message says how to get it."""


class UnsupportedError(InputError):
    """A model cannot be evaluated on a benchmark."""


# A study skips the evaluations that raise these, and continues.
SKIPPABLE_ERRORS = (MissingDataError, UnsupportedError)


class JavaError(RuntimeError):
    """The Java process of a caption metric exited or returned malformed output."""


def format_items(items: Iterable[object], max_count: int = 10) -> str:
    """Quote the first `max_count` items, and count the others."""
    quoted = [repr(str(item)[:120]) for item in items]
    suffix = f" and {len(quoted) - max_count:,} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix


def make_unknown_name_error(category: str, name: object, valid_names: Iterable[str]) -> InputError:
    """Return the error for an unknown name, suggesting the closest known one."""
    names = list(dict.fromkeys(valid_names))
    matches = difflib.get_close_matches(str(name), names, n=1, cutoff=0.5)
    hint = f"Did you mean {matches[0]!r}? " if matches else ""
    options = format_items(names, 30) or "none"
    return InputError(f"Unknown {category} {name!r}. {hint}Known: {options}.")
