"""Ranked lists: for each query, the ids of its best candidates, the best first."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from egokit.benchmarks.readers.source import PredictionSource
from egokit.io.tables import (
    ColumnRoles,
    Records,
    parse_integers,
    read_table,
    read_values,
    validate_column,
)
from egokit.utils.errors import InputError, format_items

COLUMNS = {"query_id": ["query"], "candidate_id": ["candidate"], "rank": []}
type ListsByDirection = dict[str, list[tuple[str, list[str] | None]]]


@dataclass(frozen=True)
class RankedLists:
    """Rows of scores that order each query's listed candidates, and tie the others below them."""

    lists: list[list[int]]
    candidate_count: int

    @property
    def is_truncated(self) -> bool:
        return any(len(candidates) < self.candidate_count - 1 for candidates in self.lists)

    def __getitem__(self, rows: slice) -> np.ndarray:
        scores = np.zeros((len(self.lists[rows]), self.candidate_count), np.float32)
        for row, candidates in zip(scores, self.lists[rows], strict=True):
            row[candidates] = np.arange(len(candidates), 0, -1)
        return scores


def read_ranked_lists(source: PredictionSource, directions: Sequence[str]) -> ListsByDirection:
    """Return (query id, candidate ids) pairs for each direction that the files cover."""
    merged: ListsByDirection = defaultdict(list)
    for path in source.files:
        content = read_values(path) if path.suffix.lower() == ".json" else []
        is_table = isinstance(content, list) and all(isinstance(row, dict) for row in content)
        if is_table or isinstance(content, Records):
            content = _read_rank_table(path, directions, source.columns)
        for direction, pairs in parse_ranked_lists(content, directions, path).items():
            merged[direction] += pairs
    return merged


def parse_ranked_lists(
    content: object, directions: Sequence[str], where: object
) -> ListsByDirection:
    """Parse `{direction: {query id: ids}}`, or `{query id: ids}` for the first direction."""
    if not (isinstance(content, Mapping) and content and set(content) <= set(directions)):
        content = {directions[0]: content}
    parsed: ListsByDirection = defaultdict(list)
    for direction in filter(content.__contains__, directions):
        if not isinstance(lists := content[direction], Mapping) or not lists:
            raise InputError(
                f"{where} should map each query's id to a list of ids, best first, or "
                f"{' and '.join(directions)} to such mappings. Save a matrix of scores as .npy."
            )
        for name, candidates in lists.items():
            if not isinstance(candidates, list | None):
                raise InputError(f"{where}: {name!r} has {candidates!r:.100}, not a list of ids.")
            parsed[direction].append((str(name), candidates and list(map(str, candidates))))
    return parsed


def validate_candidates(lists: Mapping[str, list[str]], known_ids: set[str], where: str) -> None:
    for query, candidates in lists.items():
        if len(known_ids.intersection(candidates)) < len(candidates):
            unknown = [name for name in candidates if name not in known_ids]
            repeated = [name for name, count in Counter(candidates).items() if count > 1]
            problem = "has unknown ids" if unknown else "repeats"
            raise InputError(
                f"{where}: the list of {query!r} {problem} {format_items(unknown or repeated)}. "
                f"Use the benchmark's ids, such as {min(known_ids)!r}, each once."
            )


def _read_rank_table(
    path: Path, directions: Sequence[str], columns: ColumnRoles
) -> dict[str, dict[str, list[str]]]:
    table = read_table(path, COLUMNS, columns=columns or {})
    table["rank"] = parse_integers(table["rank"], path)
    direction = pd.Series(directions[0], table.index)
    for name in table.columns.drop(list(COLUMNS)):
        if table[name].str.lower().isin(directions).all():
            direction = table[name].str.lower()
    table = table.assign(direction=direction).sort_values("rank", kind="stable")
    table = table.drop_duplicates(["direction", *COLUMNS])
    is_repeated = table.duplicated(["direction", "query_id", "rank"])
    validate_column(is_repeated, table.query_id, path, "has one rank twice")
    # A table of the correct candidates' ranks would otherwise read as lists that start with them.
    expected = table.groupby(["direction", "query_id"]).cumcount() + min(1, table["rank"].min())
    problem = "has a gap in its ranks. List each query's candidates from the best down"
    validate_column(table["rank"] != expected, table.query_id, path, problem)
    return {
        name: dict(rows.groupby("query_id").candidate_id.agg(list))
        for name, rows in table.groupby("direction")
    }
