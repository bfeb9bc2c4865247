"""The size of the cache, as a table."""

import pandas as pd

from egokit.reporting.display import Table
from egokit.utils import cache, storage


def _format_megabytes(byte_count: float) -> str:
    return f"{byte_count / 1e6:,.1f} MB"


def make_cache_table(older_than: float | None = None) -> Table:
    """Return the size of each namespace, after deleting entries unused for `older_than` days."""
    notes = []
    if older_than is not None:
        notes.append(f"Deleted {_format_megabytes(cache.prune(older_than))}.")
    entries = [(entry.parent.name, cache.get_entry_size(entry)) for entry in cache.list_entries()]
    sizes = pd.DataFrame(entries, columns=["namespace", "bytes"])
    rows = [
        (namespace, len(group), _format_megabytes(group.bytes.sum()), cache.NAMESPACES[namespace])
        for namespace, group in sizes.groupby("namespace")
    ]
    notes.append(f"Total: {_format_megabytes(sizes.bytes.sum())}.")
    cells = pd.DataFrame(rows, columns=["directory", "entries", "size", "contents"])
    return Table(str(storage.get_cache_directory()), cells, " ".join(notes))
