"""Pair each ego clip with the exo clips that share most of its verbs and nouns.

No ego x exo matrix is formed. Every subset of an ego action's classes gets a shortlist of the k
shortest exo captions that contain it. A best partner is always on the shortlist of the classes that
it shares, since any k captions ahead of it there share as much and are no longer. So the result is
exact, and takes time linear in the number of clips.
"""

from itertools import chain

import numpy as np
import pandas as pd

from egokit.utils.jit import compile_kernel

MAX_CLASSES = 10  # An ego caption with more has too many subsets, and scans its scenario instead.
KEY_STRIDE = 0x9E3779B1  # Above any class, and odd: a dict hashes on the low bits of its keys.
Ragged = tuple[np.ndarray, np.ndarray]  # Row i is `values[offsets[i] : offsets[i + 1]]`.


@compile_kernel
def _find_subset_nodes(
    trie: dict, row: np.ndarray, first_noun_id: int, insert: bool, stack: np.ndarray
) -> list[int]:
    """Return the trie's nodes for the subsets of `row` that have a verb and a noun.

    A row is a scenario, then verbs, then nouns, each ascending. A path is a subset in that order.
    """
    nodes, size = [0][:0], 1
    stack[0, 0], stack[0, 1] = 0, -1
    while size:
        size -= 1
        node, last = stack[size, 0], stack[size, 1]
        for index in range(last + 1, 1 if last < 0 else len(row)):
            if last == 0 and row[index] >= first_noun_id:
                break
            key = node * KEY_STRIDE + row[index]
            if insert and key not in trie:
                trie[key] = len(trie)
            if key in trie:
                child = trie[key]
                stack[size, 0], stack[size, 1] = child, index
                size += 1
                if index and row[index] >= first_noun_id:
                    nodes.append(child)
    return nodes


@compile_kernel
def _count_shared_classes(ego_row: np.ndarray, exo_row: np.ndarray, first_noun_id: int) -> int:
    """Return 0 unless the rows have a scenario, a verb and a noun in common."""
    verbs, nouns, i, j = 0, 0, 1, 1
    while ego_row[0] == exo_row[0] and i < len(ego_row) and j < len(exo_row):
        if ego_row[i] == exo_row[j]:
            nouns += ego_row[i] >= first_noun_id
            verbs += ego_row[i] < first_noun_id
        i, j = i + (ego_row[i] <= exo_row[j]), j + (exo_row[j] <= ego_row[i])
    return verbs + nouns if verbs and nouns else 0


@compile_kernel
def _find_best_partners(ego: Ragged, exo: Ragged, first_noun_id: int, k: int) -> np.ndarray:
    """Return each ego row's k best exo rows and their overlaps. Earlier exo rows win ties."""
    (ego_offsets, ego_values), (exo_offsets, exo_values) = ego, exo
    ego_count, exo_count = len(ego_offsets) - 1, len(exo_offsets) - 1
    trie, stack = {-1: 0}, np.empty((len(ego_values) + 2, 2), np.int64)
    for i in range(ego_count):
        row = ego_values[ego_offsets[i] : ego_offsets[i + 1]]
        if len(row) <= MAX_CLASSES + 1:
            _find_subset_nodes(trie, row, first_noun_id, True, stack)
    shortlists, shortlist_sizes = np.empty((len(trie), k), np.int32), np.zeros(len(trie), np.int32)
    for j in np.arange(exo_count):
        for node in _find_subset_nodes(
            trie, exo_values[exo_offsets[j] : exo_offsets[j + 1]], first_noun_id, False, stack
        ):
            if shortlist_sizes[node] < k:
                shortlists[node, shortlist_sizes[node]] = j
                shortlist_sizes[node] += 1

    best, last_visitor = np.zeros((ego_count, k, 2), np.int32), np.full(exo_count, -1, np.int32)
    for i in range(ego_count):
        row = ego_values[ego_offsets[i] : ego_offsets[i + 1]]
        if len(row) <= MAX_CLASSES + 1:
            nodes = _find_subset_nodes(trie, row, first_noun_id, False, stack)
            candidates = [
                np.int64(j) for node in nodes for j in shortlists[node, : shortlist_sizes[node]]
            ]
        else:
            candidates = list(np.arange(exo_count))
        keys = []
        for j in candidates:
            if last_visitor[j] != i:
                last_visitor[j] = i
                shared = _count_shared_classes(
                    row, exo_values[exo_offsets[j] : exo_offsets[j + 1]], first_noun_id
                )
                if shared:
                    keys.append(j - (shared << 32))
        keys.sort()
        for index, key in enumerate(keys[:k]):
            best[i, index, 0], best[i, index, 1] = key & 0xFFFFFFFF, -(key >> 32)
    return best


def _encode_rows(clips: pd.DataFrame, scenarios: np.ndarray, classes: list[pd.Index]) -> Ragged:
    """Encode each clip as its scenario, verbs and nouns. Nouns are numbered after verbs."""
    counts = [
        np.fromiter(map(len, clips[column]), np.int64, len(clips)) for column in ("verbs", "nouns")
    ]
    offsets = np.r_[0, np.cumsum(1 + counts[0] + counts[1])]
    values = np.empty(offsets[-1], np.int32)
    values[offsets[:-1]] = scenarios
    starts, first = offsets[:-1] + 1, 0
    for column, count, class_index in zip(("verbs", "nouns"), counts, classes, strict=True):
        flat = np.fromiter(chain.from_iterable(clips[column]), np.int64, count.sum())
        indices = np.arange(len(flat)) + np.repeat(starts - (np.cumsum(count) - count), count)
        values[indices] = first + class_index.get_indexer(flat)
        starts, first = starts + count, first + len(class_index)
    return offsets, values


def mine_pairs(
    ego: pd.DataFrame, exo: pd.DataFrame, k: int = 15, by_scenario: bool = True, seed: int = 0
) -> pd.DataFrame:
    """Find each ego clip's partners: the exo clips that share a verb and a noun with it.

    Partners are ranked by the number of shared classes, then by having fewer other classes, and
    then at random.

    Args:
        ego: A table with sorted class ids in `verbs` and `nouns`, as from `taxonomy.label`.
        exo: Another such table.
        k: The maximum number of partners for each ego clip.
        by_scenario: Whether partners need the same `scenario`, if both tables have that column.
        seed: Breaks ties.

    Returns:
        A row for each pair, sorted by ego clip and then by rank. `ego` and `exo` are row positions
        in the two tables, and `shared` is the number of shared classes.
    """
    scenarios = np.zeros(len(ego) + len(exo), np.int32)
    if by_scenario and "scenario" in ego and "scenario" in exo:
        scenarios, _ = pd.factorize(pd.concat([ego.scenario, exo.scenario]).str.casefold())
    ego, exo = ego[["verbs", "nouns"]], exo[["verbs", "nouns"]]
    classes = [
        pd.Index(sorted(set(chain.from_iterable(chain(ego[column], exo[column])))), np.int64)
        for column in ("verbs", "nouns")
    ]
    sizes = np.fromiter((len(v) + len(n) for v, n in exo.to_numpy()), np.int64, len(exo))
    order = np.argsort(sizes + np.random.default_rng(seed).random(len(exo))).astype(np.int32)
    # Clips with the same action have the same partners.
    actions = ego.groupby([scenarios[: len(ego)], "verbs", "nouns"], sort=False).ngroup().to_numpy()
    distinct = np.unique(actions, return_index=True)[1]
    best = _find_best_partners(
        _encode_rows(ego.iloc[distinct], scenarios[distinct], classes),
        _encode_rows(exo.iloc[order], scenarios[len(ego) + order], classes),
        len(classes[0]),
        k,
    )[actions]
    is_match = best[:, :, 1] > 0
    ego_indices = np.repeat(np.arange(len(ego), dtype=np.int32), is_match.sum(1))
    partners, shared = best[is_match].T
    return pd.DataFrame({"ego": ego_indices, "exo": order[partners], "shared": shared})
