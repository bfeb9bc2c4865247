"""The report: one self-contained HTML page with every table and figure of a run."""

import base64
import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Protocol

import jinja2
import pandas as pd
import yaml

from egokit.benchmarks.scores import SCORE_COLUMNS, describe_split, select_default_protocol
from egokit.evaluation.context import ModelSetup
from egokit.reporting.display import Table
from egokit.reporting.findings import VERDICT_RULE
from egokit.reporting.formatting import Score, format_benchmark, format_score_name
from egokit.reporting.paper import make_paper_table
from egokit.utils.plugins import to_json_value

LIBRARIES = "ego-instructor-eval numpy pandas torch transformers pycocoevalcap papermill".split()
# The notebooks that test the paper's claims.
CLAIM_NOTEBOOKS = {
    "table2": "Table 2: what both views, refined text and the loss add to retrieval",
    "table3": "Table 3: whether the full method's gain holds for each frozen encoder",
    "table4": "Table 4: whether references improve captions",
    "table5": "Table 5: whether they do so on unseen data",
}
# A benchmark's primary score is the first of these that it has, or else its first score.
PRIMARY_SCORES = ["v2t R@1", "ego2exo mean recall", "ego2exo nDCG", "mean mAP", "all CIDEr"]
DOWNLOAD_FORMATS = {".tex": "LaTeX", ".csv": "CSV", ".pdf": "PDF"}
MEDIA_TYPES = {".png": "image/png", ".pdf": "application/pdf", ".csv": "text/csv"}


class ReportedStudy(Protocol):
    name: str

    @property
    def origin(self) -> str: ...
    @property
    def benchmarks(self) -> list[str]: ...
    @property
    def spec(self) -> ModelSetup: ...


class NotebookRecord(Protocol):
    name: str
    title: str
    blocks: list[dict]
    hashes: dict[str, str]


def _make_data_url(name: str, content: bytes) -> str:
    media_type = MEDIA_TYPES.get(Path(name).suffix, "application/octet-stream")
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _make_downloads(files: Iterable[tuple[str, bytes]]) -> list[dict[str, str]]:
    return [
        {"name": Path(name).name, "format": label, "url": _make_data_url(name, content)}
        for name, content in files
        if (label := DOWNLOAD_FORMATS.get(Path(name).suffix))
    ]


def _get_provenance(
    study: ReportedStudy, records: Sequence[NotebookRecord], results: pd.DataFrame
) -> dict[str, str]:
    devices = set(results.get("device", pd.Series()).dropna()) - {""}
    return {
        "study": study.name,
        "seeds": ", ".join(map(str, study.spec.seeds)),
        "devices": ", ".join(sorted(devices)) or "no network ran",
        "python": f"{platform.python_version()} on {platform.system()} ({platform.machine()})",
        **{name: version(name) for name in LIBRARIES},
        **{name: value for record in records for name, value in record.hashes.items()},
    }


def _get_primary_score(rows: pd.DataFrame) -> Score:
    scores = {f"{s} {m}": (b, s, m) for b, s, m in rows[SCORE_COLUMNS].to_numpy()}
    return next(scores[name] for name in [*PRIMARY_SCORES, *scores] if name in scores)


def _make_summary(results: pd.DataFrame) -> Table | None:
    """Tabulate the primary score of each model in the benchmarks' notebooks, except oracles."""
    if results.empty or (rows := results[results.notebook == results.benchmark]).empty:
        return None
    primary_scores = [_get_primary_score(group) for _, group in rows.groupby("benchmark")]
    rows = select_default_protocol(rows[~rows.model.str.endswith("(oracle)")])
    rows = rows[rows.set_index(SCORE_COLUMNS).index.isin(primary_scores)].astype({"value": float})
    means = rows.groupby(["model", *SCORE_COLUMNS], sort=False, as_index=False).agg(
        {"value": "mean", "origin": "first", "note": "first"}
    )
    return make_paper_table(means.assign(name=means.model))


def _find_unselected(study: ReportedStudy, notebooks: Iterable[str], names: set[str]) -> list[str]:
    """Return the study's notebooks that `--only` has excluded from this run so far."""
    stems = [Path(notebook).stem for notebook in notebooks]
    missing = [stem for stem in stems if not any(name.endswith(stem) for name in names)]
    return [name for name in study.benchmarks if name not in names] + missing


def render(
    study: ReportedStudy,
    records: Sequence[NotebookRecord],
    results: pd.DataFrame,
    left_out: list[str],
    failures: list[str],
    command: str,
    directory: Path,
) -> str:
    """Return the report's HTML. The files that the records' blocks name are in `directory`."""
    results = results[results.origin != "published"]
    titles = {format_benchmark(name): spec.title for name, spec in study.spec.benchmarks.items()}

    def add_title(text: str) -> str:
        """Replace the benchmark's name at the start of `text` by its title in the study file."""
        benchmark, separator, rest = text.partition(": ")
        return (titles.get(benchmark) or benchmark) + separator + rest

    benchmarks = {
        name: {
            "title": add_title(format_benchmark(name)),
            "split": "the study's own" if name in study.spec.benchmarks else describe_split(rows),
            "models": rows.model[rows.notebook == name].unique(),
            "primary_score": format_score_name(_get_primary_score(rows)),
        }
        for name, rows in results.groupby("benchmark", sort=False)
    }
    claims = [(record, block) for record in records for block in record.blocks if "claims" in block]
    tested = {record.name for record, _ in claims}
    summary, spec = _make_summary(results), dict(study.spec)
    exports = summary.export() if summary else {}
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return environment.get_template("page.html").render(
        study=study,
        spec=spec,
        sections=[record for record in records if record.blocks],
        benchmarks=benchmarks,
        summary=summary,
        summary_files=_make_downloads(
            (f"scores.{s}", text.encode()) for s, text in exports.items()
        ),
        claims=claims,
        verdict_rule=VERDICT_RULE,
        untested=[text for name, text in CLAIM_NOTEBOOKS.items() if name not in tested],
        unselected=_find_unselected(study, spec["notebooks"], {r.name for r in records}),
        left_out=left_out,
        failures=failures,
        command=command,
        provenance=_get_provenance(study, records, results),
        settings=yaml.safe_dump(
            to_json_value(study.spec.model_dump(exclude_defaults=True)), sort_keys=False
        ),
        add_title=add_title,
        read_data_url=lambda name: _make_data_url(name, (directory / name).read_bytes()),
        read_downloads=lambda names: _make_downloads(
            (name, (directory / name).read_bytes()) for name in names
        ),
    )
