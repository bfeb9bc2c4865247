"""Rescore a run's predictions, and compare the scores and the inputs with those that it reports."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from egokit.benchmarks.scores import PROTOCOL_COLUMNS, SCORE_COLUMNS
from egokit.datasets import controls
from egokit.io.tables import read_table
from egokit.study.provenance import RunManifest, hash_input, read_provenance
from egokit.study.run_directory import is_contained
from egokit.study.study import Study
from egokit.utils.errors import InputError, UnsupportedError, format_items, log
from egokit.utils.progress import make_progress_bar

TOLERANCE = 1e-6
SCORE_KEYS = [*SCORE_COLUMNS, *PROTOCOL_COLUMNS]
COMPARED_COLUMNS = ["value", "ci_low", "ci_high", "n"]


def _compare_inputs(manifest: RunManifest, study: Study) -> Iterator[str]:
    hashes = {name: hash_input(study.root, name) for name in manifest.inputs}
    for name, actual in hashes.items():
        if actual not in (None, manifest.inputs[name]):
            yield f"The input {name} differs: expected hash {manifest.inputs[name]}, got {actual}."
    # Rescoring needs only the annotations, and fails by itself without those.
    if missing_names := [name for name, actual in hashes.items() if actual is None]:
        log.warning(
            "Not under %s, so not compared: %s.", study.root.path, format_items(missing_names)
        )


def _rescore(studies: list[Study], path: Path, reported: pd.DataFrame) -> pd.DataFrame:
    """Score a file on the benchmark of that name whose signature is the reported one, if any."""
    name, signature = reported.benchmark.iloc[0], reported.signature.iloc[0]
    benchmarks = []
    for study in (study for study in studies if name in study.benchmarks):
        with suppress(UnsupportedError):  # It has no such split.
            benchmarks.append(study.benchmark(name))
    if not benchmarks:
        raise InputError(f"The benchmark {name} is not in the run's study file.")
    is_validation = "split:val" in signature
    benchmarks.sort(key=lambda benchmark: (benchmark.split == "val") != is_validation)
    return benchmarks[0].score_file(path, partial="partial:" in signature).results


def _compare_scores(reported: pd.DataFrame, rescored: pd.DataFrame) -> Iterator[str]:
    rescored_rows = {tuple(row[SCORE_KEYS]): row for _, row in rescored.iterrows()}
    for _, expected in reported.iterrows():
        score = f"{expected.metric} ({expected.subset}) of {expected.model} on {expected.benchmark}"
        actual = rescored_rows.get(tuple(expected[SCORE_KEYS]))
        if actual is None:
            yield f"{score} is reported, but its predictions give no such score."
        elif actual.signature != expected.signature:
            yield f"{score}: expected the signature {expected.signature}, got {actual.signature}."
        else:
            for column in COMPARED_COLUMNS:
                before, now = np.array([expected[column], actual[column]], float)
                if not np.isclose(before, now, rtol=0, atol=TOLERANCE, equal_nan=True):
                    yield f"{score}: {column} is reported as {before:.7g}, and is {now:.7g}."


def verify(run: str | Path, data: str | Path | None = None) -> int:
    """Check that a run's predictions give the scores in its `results.csv`, without any model.

    Args:
        run: The run's directory.
        data: The data directory. The default is where the run found it, relative to `run`.

    Returns:
        The number of scores that were verified.

    Raises:
        InputError: A score or an input differs. The message names each one.
    """
    run_path = Path(run)
    manifest, study_path = read_provenance(run_path)
    studies = [Study(study_path, data, {"split": split}) for split in ("test", "val")]
    differences = list(_compare_inputs(manifest, studies[0]))
    columns = [*SCORE_KEYS, *COMPARED_COLUMNS, "signature", "model", "origin", "predictions"]
    results = read_table(run_path / "results.csv", dict.fromkeys(columns, ()))
    results = results[results.origin != "published"]
    results[COMPARED_COLUMNS] = results[COMPARED_COLUMNS].apply(pd.to_numeric, errors="coerce")
    if not set(results.benchmark) <= set(studies[0].benchmarks):
        studies.append(Study(controls.study_file()))
    groups = results.groupby(["benchmark", "predictions"], sort=False)
    with make_progress_bar("Verifying", len(groups)) as bar:
        for (benchmark, file), reported in groups:
            try:
                if not (file and is_contained(file)):
                    raise InputError("It is not a file in the run's directory.")
                differences += _compare_scores(
                    reported, _rescore(studies, run_path / file, reported)
                )
            except (InputError, OSError) as error:
                differences.append(f"{file!r} cannot be rescored on {benchmark}: {error}")
            bar.update()
    if differences:
        raise InputError("\n".join([f"{run_path} does not verify.", *differences]))
    return len(results)
