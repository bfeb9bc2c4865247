"""Published scores. They are shown with measured scores only for an official split."""

import re
from collections.abc import Iterable

import pandas as pd

from egokit.utils import storage


def read_published(source: str = "") -> pd.DataFrame:
    """Return the published scores whose `source` column ends with `source`."""
    rows = pd.read_csv(
        storage.get_package_data("data_manifests") / "published.csv", keep_default_na=False
    )
    return rows[rows.source.str.endswith(source)].assign(origin="published")


def get_published_results(benchmarks: Iterable[str]) -> pd.DataFrame:
    """Return the scores of other models and of the paper's full method, without its ablations."""
    rows = read_published()
    is_ablation = rows.source.str.endswith("Table 2") | rows.setting.str.startswith("baseline")
    rows = rows[rows.benchmark.isin(list(benchmarks)) & ~is_ablation]
    is_default = rows.setting.isin(["", "quoted", "zero-shot", "full method"])
    setting = (", " + rows.setting).mask(is_default, "")
    return rows.assign(model=rows.model + setting + " [" + rows.source + "]")


def get_published_table(benchmarks: Iterable[str], table: int) -> pd.DataFrame:
    """Return one of the paper's tables, with its settings as columns."""
    rows = read_published(f"Table {table}")
    rows = rows[rows.benchmark.isin(list(benchmarks))]
    settings = [dict(re.findall(r"(\w[\w ]*)=([^;]*)", setting)) for setting in rows.setting]
    return rows.join(pd.DataFrame(settings, rows.index))
