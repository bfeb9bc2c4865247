"""`egokit compare`: of two prediction files, and of saved results."""

import json

import numpy as np
from job import Job, TimedFunction
from scoring import Ek100


class Predictions(Ek100):
    """Two models on EK100. The peer gives only their differences, and egokit also intervals."""

    max_scale = 1.0

    @property
    def files(self) -> list[str]:
        return [f"{self.directory}/{name}.npy" for name in ("scores", "other")]

    def prepare(self) -> None:
        super().prepare()
        scores = np.load(self.files[0])
        steps = np.random.default_rng(1).integers(-200, 200, scores.shape, np.int16)
        np.save(self.files[1], scores + 1024 * steps.astype(np.float32))

    def load_peer(self) -> TimedFunction:
        relevance, score_direction = np.load(self.directory / "relevance.npy"), self.get_scorer()

        def compute_differences() -> list[float]:
            first, second = (
                [*score_direction(scores, relevance), *score_direction(scores.T, relevance.T)]
                for scores in map(np.load, self.files)
            )
            return np.subtract(second, first).tolist()

        return compute_differences

    def load_egokit(self) -> TimedFunction:
        import egokit

        super().load_egokit()

        def compute_differences() -> list[float]:
            rows = egokit.compare(*self.files, benchmark="ek100_mir", data=self.directory)
            return rows.value[rows.model == "other"].tolist()

        return compute_differences

    def get_command(self) -> list[str]:
        return ["compare", *self.files, "--benchmark=ek100_mir", f"--data={self.directory}"]


class Saved(Job):
    """The `--json` output of 20 models, each with 54 scores, as the nine benchmarks have."""

    peer_name = "SciPy's paired t-test on the per-video scores"
    tolerance = 1e-4

    def prepare(self) -> None:
        import pandas as pd

        from egokit import Scores
        from egokit.metrics.intervals import estimate_mean
        from egokit.reporting.results import encode_scores, to_records

        values = np.random.default_rng(0).random((round(20 * self.scale), 54, 100))
        np.save(self.directory / "values.npy", values)
        estimates = [estimate_mean(row, np.arange(100)) for row in values.reshape(-1, 100)]
        results = pd.DataFrame(
            {"benchmark": f"benchmark {index % 54 // 6}", "metric": f"R@{index % 6 + 1}"}
            | {"model": f"model {index // 54}", **estimate.summarize()}
            for index, estimate in enumerate(estimates)
        ).assign(subset="all", signature="v:1", n=100, origin="synthetic", interval="jackknife")
        rows = to_records(encode_scores(Scores(results, pd.DataFrame(), estimates)))
        (self.directory / "results.json").write_text(json.dumps(rows))

    def load_peer(self) -> TimedFunction:
        """Only the arithmetic, and so a lower bound: it reads no table and checks no signature."""
        from scipy.stats import ttest_rel

        def compute_lower_limits() -> list[float]:
            values = np.load(self.directory / "values.npy")
            return ttest_rel(values[1:], values[:1], 2).confidence_interval().low.T.ravel().tolist()

        return compute_lower_limits

    def load_egokit(self) -> TimedFunction:
        from egokit import compare

        return lambda: (
            compare(self.directory / "results.json").dropna(subset="p_value").ci_low.tolist()
        )

    def get_command(self) -> list[str]:
        return ["compare", f"{self.directory}/results.json"]
