"""The demo's point estimates are those of version 0.2.0."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

pytestmark = pytest.mark.slow

PINNED_PATH = Path(__file__).parents[1] / "stored/0.2.0/demo_results.csv.gz"
KEY_COLUMNS = ["benchmark", "model", "seed", "subset", "metric", "protocol", "tags"]


def join_with_pinned(demo, model):
    pinned = pd.read_csv(PINNED_PATH).query("notebook == benchmark and model == @model")
    actual = demo.evaluate(pinned.benchmark.unique(), model).results.replace("", np.nan)
    # Version 0.2.0 trained the captioner with seed 0 only, and did not label it.
    tables = [table.assign(seed=table.seed.astype(float).fillna(0)) for table in (pinned, actual)]
    joined = pd.merge(*tables, "left", KEY_COLUMNS, suffixes=("", "_actual"), validate="1:1")
    assert len(joined) and joined.signature.tolist() == joined.signature_actual.tolist()
    return joined


@pytest.mark.parametrize("model", ["chance", "ridge", "nearest"])
def test_baseline_reproduces_pinned_values(demo, model):
    joined = join_with_pinned(demo, model)
    np.testing.assert_allclose(joined.value_actual, joined.value, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("model", ["retriever", "captioner"])
def test_trained_model_stays_within_pinned_intervals(demo, model):
    # Training rounds differently on each CPU.
    joined = join_with_pinned(demo, model)
    assert joined.value_actual.between(joined.ci_low - 1e-6, joined.ci_high + 1e-6).all()
