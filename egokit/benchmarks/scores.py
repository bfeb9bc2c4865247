"""Scores with their sampling errors and the per-item statistics behind them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from egokit.metrics.intervals import RESAMPLE_COUNT, Estimate, average_seeds
from egokit.utils.errors import InputError

COLUMNS = ["benchmark", "subset", "metric", "value", "ci_low", "ci_high", "n", "signature"]
SCORE_COLUMNS = ["benchmark", "subset", "metric"]
PROTOCOL_COLUMNS = ["protocol", "tags"]  # The variants in which one set of captions is scored.
NON_LABEL_COLUMNS = [
    *COLUMNS,
    *PROTOCOL_COLUMNS,
    *["origin", "note", "interval", "result_id", "estimate", "predictions", "resamples"],
    *["prompt_tokens", "completion_tokens", "total_tokens"],
]
OPAQUE_LABELS = ["settings", "fingerprint"]  # Shown only if no other label tells results apart.
ONE_SEED_NOTE = "With one seed, the interval leaves out training variance."


@dataclass(frozen=True)
class Scores:
    """The scores of one or more models. `Scores()` is empty, and `a + b` holds both.

    Labels, such as `model` and `seed`, are columns of both tables.

    Attributes:
        results: One row per score, with its value, 95% interval and signature.
        items: One row per query, with its prediction and its own scores.
        estimates: The error terms of each row of `results`, for paired differences.
    """

    results: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=COLUMNS))
    items: pd.DataFrame = field(default_factory=pd.DataFrame)
    estimates: Sequence[Estimate] = field(default=(), repr=False)

    def __bool__(self) -> bool:
        return not self.results.empty

    @property
    def draws(self) -> np.ndarray:
        """For each row of `results`, its value and then 1,000 resamples."""
        draws = [estimate.draw_resamples() for estimate in self.estimates]
        return np.reshape(draws, (-1, 1 + RESAMPLE_COUNT))

    def labelled(self, **labels: object) -> Scores:
        """Return these scores with added columns, in `results` and in `items`.

        Args:
            **labels: The value of each column, by its name.
        """
        return Scores(self.results.assign(**labels), self.items.assign(**labels), self.estimates)

    def add_notes(self, notes: Iterable[str]) -> Scores:
        note = (self.results.note + " " + " ".join(notes)).str.strip()
        return replace(self, results=self.results.assign(note=note))

    def select(self, mask: pd.Series | np.ndarray) -> Scores:
        """Keep the rows of `results` where `mask` is true, and all items."""
        return self._take(np.flatnonzero(mask))

    def _take(self, rows: Sequence[int] | np.ndarray) -> Scores:
        results = self.results.iloc[rows].reset_index(drop=True)
        return Scores(results, self.items, tuple(self.estimates[row] for row in rows))

    def encode_results(self) -> pd.DataFrame:
        """Return `results` with a text column `estimate`, from which `decode` restores them."""
        return self.results.assign(estimate=[estimate.encode() for estimate in self.estimates])

    @classmethod
    def decode(cls, results: pd.DataFrame, items: pd.DataFrame | None = None) -> Scores:
        return cls(
            results.drop(columns="estimate").reset_index(drop=True),
            pd.DataFrame() if items is None else items,
            tuple(map(Estimate.decode, results.estimate)),
        )

    def __add__(self, other: Scores) -> Scores:
        """Concatenate. A rerun, with the same model, labels and signature, replaces its rows."""
        if not (self and other):
            return self or other
        results = pd.concat([self.results, other.results], ignore_index=True)
        keys = results.reindex(columns=[*SCORE_COLUMNS, "signature", *get_label_columns(results)])
        # Without a model's name, only identical results are a rerun.
        identity = results.reindex(columns=["model", "result_id"])
        groups = _number_groups(
            keys.assign(result_id=identity.result_id.where(identity.model.isna()))
        )
        is_earlier = results.index < len(self.results)
        is_replaced = is_earlier & groups.isin(groups[~is_earlier])
        items = self.items
        if is_replaced.any() and len(items):
            columns = [name for name in results if name in items]
            runs = _number_groups(pd.concat([items[columns], results.loc[is_replaced, columns]]))
            items = items[~runs.iloc[: len(items)].isin(runs.iloc[len(items) :])]
        items = pd.concat([items, other.items], ignore_index=True)
        order = groups[~is_replaced].sort_values(kind="stable").index.to_numpy()
        return Scores(results, items, (*self.estimates, *other.estimates))._take(order)

    def summary(self, by: Sequence[str] = ("model",), every_protocol: bool = False) -> pd.DataFrame:
        """Average each score over the seeds of each model.

        Args:
            by: Labels to show first. Results that differ in any other label stay separate rows,
                and that label is shown too.
            every_protocol: Include the caption protocols after each benchmark's first.

        Returns:
            One row per score, with `value`, `ci_low`, `ci_high`, `seeds`, `seed_sd` and `note`.

        Raises:
            InputError: There are no scores.
        """
        if not self:
            raise InputError(
                "There are no scores. The notes name the skipped models and the cause."
            )
        results = self.results if every_protocol else select_default_protocol(self.results)
        labels = [name for name in by if name != "model" or name in results]
        columns = list(dict.fromkeys([*labels, *SCORE_COLUMNS, *PROTOCOL_COLUMNS, "origin"]))
        keys = _get_model_keys(results).assign(**results[columns])
        groups = _number_groups(keys)
        columns += _find_distinguishing_columns(keys, columns)
        rows = []
        for _, seeds in results.groupby(groups):
            first = seeds.iloc[0]
            is_single_seed = len(seeds) == 1 and str(first.get("seed")).partition(".")[0].isdigit()
            note = (
                first.note.replace(ONE_SEED_NOTE, "").strip() + f" {ONE_SEED_NOTE}" * is_single_seed
            )
            rows.append(
                first[columns].to_dict()
                | average_seeds([self.estimates[row] for row in seeds.index]).summarize()
                | {"seeds": len(seeds), "seed_sd": seeds.value.std(), "note": note.strip()}
            )
        return pd.DataFrame(rows)

    def to_dict(self) -> dict[str, float]:
        """Return each value under a flat name, such as `ek100_mir/v2t/mAP`, for a logger.

        Labels that tell results apart are prefixed as `model=ridge/`. A caption protocol
        other than the default is appended as `/coco/removed`.
        """
        if not self:
            return {}
        results = self.results
        names = results.benchmark + "/" + results.subset + "/" + results.metric
        variants = names + "/" + results.protocol + "/" + results.tags
        names = names.where(results.index.isin(select_default_protocol(results).index), variants)
        keys = results.reindex(columns=[*get_label_columns(results), "result_id"]).assign(
            name=names
        )
        for label in reversed(_find_distinguishing_columns(keys, ["name"])):
            names = (f"{label}=" + keys[label].astype(str) + "/").fillna("") + names
        return dict(zip(names, results.value.tolist(), strict=True))

    def get_estimate(self, rows: pd.DataFrame) -> Estimate:
        """Return the mean of these rows of `results`, which must be one model's seeds."""
        if len(rows) > 1:
            keys = _get_model_keys(rows).astype(str)
            differing = [name for name in keys if keys[name].nunique(dropna=False) > 1]
            if differing or not ("seed" in rows and rows.seed.is_unique):
                raise InputError(
                    f"These results differ in {differing or ['result_id']}, so they are not seeds "
                    "of one model. Name those labels too, or give each model its own name."
                )
        return average_seeds([self.estimates[row] for row in rows.index])

    def compute_difference(
        self, score: Sequence[str], labels: Mapping[str, object], other_labels: Mapping[str, object]
    ) -> dict[str, float] | None:
        """Subtract two variants' (benchmark, subset, metric). None if either was not scored."""
        results = filter_by_labels(
            select_default_protocol(self.results), dict(zip(SCORE_COLUMNS, score, strict=True))
        )
        rows, other_rows = (filter_by_labels(results, x) for x in (labels, other_labels))
        if rows.empty or other_rows.empty:
            return None
        return compute_paired_difference(self.get_estimate(rows), self.get_estimate(other_rows))


def compute_paired_difference(estimate: Estimate, baseline: Estimate) -> dict[str, float]:
    """Return the `value`, `ci_low`, `ci_high` and `p_value` of `estimate - baseline`.

    Scores of different numbers of items cannot be paired, and give no interval.
    """
    difference = estimate - baseline
    if estimate.count != baseline.count:
        difference = Estimate(difference.value)
    return difference.summarize() | {"p_value": difference.compute_p_value()}


def get_label_columns(results: pd.DataFrame) -> list[str]:
    labels = [name for name in results.columns if name not in NON_LABEL_COLUMNS]
    return sorted(labels, key=OPAQUE_LABELS.__contains__)


def _get_model_keys(results: pd.DataFrame) -> pd.DataFrame:
    """Return the columns in which seeds of one model agree. A row without a seed is its own."""
    labels = [name for name in get_label_columns(results) if name not in ("seed", "file")]
    keys = results.reindex(columns=[*labels, "file", "signature", "result_id", "seed"])
    has_seed = pd.to_numeric(keys.pop("seed"), errors="coerce").notna()
    return keys.assign(file=keys.file.mask(has_seed), result_id=keys.result_id.mask(has_seed))


def _number_groups(keys: pd.DataFrame) -> pd.Series:
    """Number the distinct rows in order of first occurrence."""
    return keys.astype(str).groupby(list(keys), sort=False, dropna=False).ngroup()


def _find_distinguishing_columns(keys: pd.DataFrame, columns: list[str]) -> list[str]:
    """Return the further columns that are needed to tell the distinct rows of `keys` apart."""
    selected, group_count = list(columns), _number_groups(keys[columns]).nunique()
    total = _number_groups(keys).nunique()
    for name in keys.columns.drop(columns):
        if (
            group_count < total
            and (count := _number_groups(keys[[*selected, name]]).nunique()) > group_count
        ):
            selected, group_count = [*selected, name], count
    return selected[len(columns) :]


def filter_by_labels(results: pd.DataFrame, labels: Mapping[str, object]) -> pd.DataFrame:
    return results[(results.reindex(columns=list(labels)) == list(labels.values())).all(axis=1)]


def is_unofficial(results: pd.DataFrame) -> pd.Series:
    """Return which rows' signatures mark anything other than a whole official split."""
    return results.signature.str.contains(r"\|(?:split|partial|resample):", na=False)


def describe_split(results: pd.DataFrame) -> str:
    """Name the split on which one of the paper's benchmarks was scored."""
    if (results.origin == "synthetic").any():
        return "synthetic"
    for mark, name in {"split:val": "validation", "split:": "not the official one"}.items():
        if results.signature.str.contains(f"|{mark}", regex=False).any():
            return name
    return "part of the official one" if is_unofficial(results).any() else "official"


def select_default_protocol(results: pd.DataFrame) -> pd.DataFrame:
    """Return the rows under each benchmark's first protocol."""
    first = results.groupby("benchmark")[PROTOCOL_COLUMNS].transform("first")
    return results[(results[PROTOCOL_COLUMNS] == first).all(axis=1)]
