"""A notebook's part of a run: the scores, tables and figures that it saves in the run's directory.

Each replaces an earlier one with the same name or labels. Outside a run they are only displayed.
"""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import pandas as pd

from egokit.benchmarks.base import Benchmark
from egokit.evaluation.evaluate import Outcome
from egokit.io import data_root
from egokit.reporting.display import Table
from egokit.reporting.findings import Claims
from egokit.reporting.results import embed_in_notebook, to_records
from egokit.study.inputs import InputTracker
from egokit.study.run_directory import Record, RunDirectory
from egokit.utils import storage
from egokit.utils.errors import InputError, log

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LABELS_IN_FILE_NAMES = ["bank", "references", "shots", "samples", "seed"]


class Section:
    def __init__(self, directory: RunDirectory, record: Record) -> None:
        self.directory, self.record = directory, record
        self.results: dict[str, list[dict[str, Any]]] = {}  # By a hash of their labels.
        self.prediction_stems: dict[str, str] = {}  # By the same hash.
        self.blocks: dict[tuple[str, str], dict[str, Any]] = {}
        self.dependencies: set[Path] = set()
        self.input_tracker = InputTracker(directory.path)
        self.start_time_ns = time.time_ns()

    def save(self) -> None:
        self.record.results = [row for rows in self.results.values() for row in rows]
        self.record.blocks = list(self.blocks.values())
        self._record_inputs()
        self.directory.save_record(self.record)

    def _record_inputs(self) -> None:
        tracker, recorded = self.input_tracker, {(d, name) for d, name, _ in self.record.inputs}
        for path, name in sorted({*data_root.SEARCHES, *((p, ".") for p in self.dependencies)}):
            if Path(name).is_absolute():
                path, name = Path(name), "."
            lookup = tracker.make_relative(path), name
            if lookup in recorded or path.is_relative_to(storage.get_cache_directory().resolve()):
                continue
            self.record.inputs.append([*lookup, tracker.hash_state(*lookup)])
            # A file that changed after the start may have been read in its earlier state.
            change_times = (file.stat().st_ctime_ns for file in tracker.find_files(*lookup))
            self.record.repeatable &= max(change_times, default=0) < self.start_time_ns

    def _write_file(self, file: str) -> AbstractContextManager[Path]:
        if file not in self.record.files:
            self.record.files.append(file)
        return self.directory.write_file(file)

    def _choose_stem(self, labels: Mapping[str, object], benchmark: str, identity: str) -> str:
        words = [str(labels["model"])]
        words += [
            f"{k} {labels[k]}" for k in LABELS_IN_FILE_NAMES if labels.get(k) not in (None, "")
        ]
        name = re.sub(r"[^\w.]+", "-", " ".join(words)).strip("-.")[:80]
        stem = "/".join(["predictions", *dict.fromkeys([self.record.name, benchmark]), name])
        used = [other.casefold() for key, other in self.prediction_stems.items() if key != identity]
        if not name or stem.casefold() in used:
            stem += f"-{identity[:6]}"
        self.prediction_stems[identity] = stem
        return stem

    def add_outcome(
        self, outcome: Outcome, benchmark: Benchmark, labels: Mapping[str, object]
    ) -> None:
        scores = outcome.scores
        first_row = to_records(scores.results.head(1))[0]
        labels = {**labels, "seed": first_row["seed"]}
        identity = storage.hash_values(
            [benchmark.name, first_row["signature"], first_row.get("settings")],
            {name: str(value) for name, value in labels.items()},
        )
        stem = self._choose_stem(labels, benchmark.name, identity)
        with self._write_file(f"{stem}.items.parquet") as temporary_path:
            scores.items.to_parquet(temporary_path)
        with TemporaryDirectory(dir=self.directory.records_path) as scratch_directory:
            saved_path = outcome.save_predictions(Path(scratch_directory, "predictions"))
            predictions_file = stem + saved_path.suffix
            with self._write_file(predictions_file) as temporary_path:
                saved_path.replace(temporary_path)
        results = scores.encode_results().assign(predictions=predictions_file)
        self.results[identity] = to_records(results)
        self.dependencies |= outcome.dependencies
        self.record.repeatable &= outcome.repeatable
        self.record.hashes |= {
            f"{benchmark.name} annotations": benchmark.data_hash,
            **outcome.hashes,
        }

    def add_block(self, name: str, content: str | Table | Figure, caption: str) -> None:
        stem = f"{self.record.name}_{name}" if name else self.record.name
        if isinstance(content, str):
            self.blocks["text", name] = {"text": content, "name": name}
        elif isinstance(content, Table):
            texts = {f"tables/{stem}.{suffix}": text for suffix, text in content.export().items()}
            for file, text in texts.items():
                with self._write_file(file) as temporary_path:
                    temporary_path.write_text(text, encoding="utf-8")
            self.blocks["table", name] = {"table": content._repr_html_(), "files": list(texts)}
            if isinstance(content, Claims):
                self.blocks["table", name] |= {"claims": content.verdicts, "rule": content.note}
        else:
            files = [f"figures/{stem}.{suffix}" for suffix in ("png", "pdf")]
            for file in files:
                with self._write_file(file) as temporary_path:
                    content.savefig(temporary_path, dpi=200, bbox_inches="tight")
            self.blocks["figure", name] = {"figure": files[0], "caption": caption, "files": files}


current: Section | None = None  # Set in the kernels that a run starts.


def record_outcome(outcome: Outcome, benchmark: Benchmark, labels: Mapping[str, object]) -> None:
    embed_in_notebook(outcome.scores)
    if current:
        current.add_outcome(outcome, benchmark, labels)


def record_published(results: pd.DataFrame) -> None:
    if current:
        rows = to_records(results)
        current.results[storage.hash_values(rows)] = rows


def record_skipped(name: str, reason: object) -> None:
    text = f"{name}: {reason}"
    log.warning("Left out %s", text)
    if current and text not in current.record.left_out:
        current.record.left_out.append(text)


def show(name: str, content: Any, caption: str, origin: str) -> None:
    """Display text, a table, a DataFrame, or anything with a matplotlib `figure`."""
    from IPython.display import display

    from egokit.reporting import plots

    if not re.fullmatch(r"[\w-]*", name):
        raise InputError(f"{name!r} becomes a file name. Use only letters, digits, - and _.")
    if isinstance(content, pd.DataFrame):
        content = Table(caption, content.assign(origin=content.get("origin", origin)))
    if isinstance(content, str):
        print(content)
    elif isinstance(content, Table):
        display(content)
    else:
        content = plots.finalize_figure(content.figure, origin)
        display(content)
        print(caption)
    if current:
        current.add_block(name, content, caption)
