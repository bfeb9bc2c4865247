"""Captioning: a model describes each clip, and is scored against its ground-truth captions."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from egokit.benchmarks import diagnostics
from egokit.benchmarks.base import Benchmark, Evaluation, Predictions, Subset
from egokit.benchmarks.readers.captions import (
    read_authors_results,
    read_caption_items,
    read_predictions,
    read_respacing,
    strip_trailing_blanks,
    validate_caption,
)
from egokit.benchmarks.readers.rows import FORMAT_VERSION
from egokit.benchmarks.readers.source import PredictionSource, get_labelled_values, is_null
from egokit.datasets.clips import hash_table
from egokit.io.tables import ColumnRoles
from egokit.metrics import CaptionItem
from egokit.metrics.captions import PROTOCOLS, compute_caption_statistics, tokenize
from egokit.metrics.intervals import assign_clusters
from egokit.metrics.tags import strip_markup, strip_tags
from egokit.utils import storage
from egokit.utils.errors import InputError, format_items, make_unknown_name_error

METRICS = ["BLEU-4", "METEOR", "ROUGE-L", "CIDEr"]
UNDEFINED_CIDER_NOTE = (
    "CIDEr is undefined: it weighs words by rarity, so the ground-truth captions must differ."
)
PROMPT_PREFIX = re.compile(r"\s*(?:\S+\s+){2,}\S*[.:?!]\s")  # At least three words.


@dataclass(frozen=True, kw_only=True)
class Captioning(Benchmark):
    """Each item has a `clip_id`, a `video_id`, and its ground-truth captions as `references`."""

    needs = "captions"

    items: pd.DataFrame
    protocol: str = "paper"
    partners: pd.DataFrame | None = None  # The exo clips that the items' `partners` name.
    respacing: Mapping[str, str] = field(default_factory=dict)  # Set by `apply_respacing`.
    for_oracle: bool = False  # The ground truth selects the model's reference clips.

    def __post_init__(self) -> None:
        if self.protocol not in PROTOCOLS:
            raise make_unknown_name_error("protocol", self.protocol, PROTOCOLS)
        is_blank = [not all(map(str.strip, captions)) for captions in self.items.references]
        if any(is_blank):
            ids = format_items(self.items.clip_id[is_blank])
            raise InputError(f"{self.name}: {ids} lack a ground-truth caption.")

    @classmethod
    def from_references(
        cls,
        paths: Sequence[Path],
        protocol: str = "coco",
        columns: ColumnRoles = None,
        video_ids: Path | None = None,
    ) -> Self:
        """Build a benchmark from a user's files of ground-truth captions."""
        items, notes = read_caption_items(paths, columns, video_ids)
        return cls(name="captions", items=items, protocol=protocol, notes=tuple(notes))

    def __len__(self) -> int:
        return len(self.items)

    @property
    def clips(self) -> pd.DataFrame:
        """The clips, without any column that could leak their captions."""
        return self.items.filter(["clip_id", "video_id", "view", "start", "end"])

    @property
    def metrics(self) -> list[str]:
        return list(METRICS)

    @property
    def headline(self) -> list[tuple[str, str]]:
        return [("all", metric) for metric in reversed(METRICS)]

    def describe(self) -> str:
        return f"Caption {len(self):,} clips from {self.items.video_id.nunique():,} videos."

    def preview(self, rows: int = 5) -> pd.DataFrame:
        items = self.items.head(rows)
        return items.filter(["clip_id", "start", "end"]).assign(truth=items.references.str[0])

    def _compute_hash(self) -> str:
        captions = [sorted(" ".join(t.split()) for t in texts) for texts in self.items.references]
        items = self.items.assign(references=captions).sort_values("clip_id")
        return hash_table(items, ["clip_id", "video_id", "references"])

    def keep(self, clip_ids: set[str]) -> Self:
        items = self.items[self.items.clip_id.isin(clip_ids)]
        return self._make_partial(items=items.reset_index(drop=True))

    def apply_respacing(self, first_captions: Sequence[str]) -> Self:
        """Replace each first ground-truth caption by one that differs only in its spacing.

        The authors' tokenizer turns `pan , slowly` into `pan, slowly`, and they score against that.
        """
        captions, changes = [], {}
        items = zip(self.items.clip_id, self.items.references, first_captions, strict=True)
        for name, (first, *others), respaced in items:
            if _remove_spacing(respaced) != _remove_spacing(first):
                raise InputError(f"The ground truth of {name!r} is {first!r}, not {respaced!r}.")
            if respaced.split() != first.split():
                first = changes[name] = respaced
            captions.append((first, *others))
        if not changes:
            return self
        note = f"{len(changes):,} ground-truth captions have the spacing of the authors' tokenizer."
        return replace(
            self,
            items=self.items.assign(references=captions),
            respacing={**self.respacing, **changes},
            notes=(*self.notes, note),
        )

    def _evaluate(self, predictions: Predictions) -> Evaluation:
        """Score under this protocol first. `coco` follows `paper`, and a version without
        narration tags or markup follows one that has them."""
        if len(predictions) != len(self):
            raise InputError(f"{len(predictions):,} captions were given for {len(self):,} clips.")
        table, ids = self.items.reset_index(drop=True), self.items.clip_id.tolist()
        captions = [validate_caption(*x, self.name) for x in zip(predictions, ids, strict=True)]
        pairs = list(zip(captions, table.references, strict=True))
        diagnostics.validate_repetition(pairs, ids)
        versions, notes = _make_versions(pairs)
        if self.protocol != "character":
            notes += diagnostics.diagnose_segmentation(pairs)
        notes += diagnostics.diagnose_empty_captions(versions.get("removed", pairs))
        if not self.for_oracle:  # An oracle may be perfect, and its labels say what it is.
            notes += diagnostics.diagnose_copied_captions(pairs)
        protocols = ["paper", "coco"] if self.protocol == "paper" else [self.protocol]
        rules = [{"protocol": name, "tags": tags} for tags in versions for name in protocols]
        with ThreadPoolExecutor(len(rules)) as pool:  # Each thread waits for a Java process.
            corpora = list(pool.map(lambda r: tokenize(versions[r["tags"]], r["protocol"]), rules))
        statistics = compute_caption_statistics(corpora, assign_clusters(table.video_id))
        subsets = [Subset("all", table, *x) for x in zip(statistics, rules, strict=True)]
        results = [
            replace(result, note=UNDEFINED_CIDER_NOTE)
            if np.isnan(result.estimate.value)
            else result
            for subset in subsets
            for result in subset.compute_results()
        ]
        items = {
            "subset": "all",
            "id": table.clip_id,
            "group": table.video_id,
            **table.filter(["video_id", "start", "end", "scenario"]),
            "truth": table.references.str[0].astype(str),
            "answer": captions,
            "ROUGE-L": statistics[0].rouge,
            "CIDEr": statistics[0].cider,
        }
        return Evaluation(subsets[:1], results, pd.DataFrame(items), notes)

    def _read_files(self, source: PredictionSource) -> tuple[Self, Predictions]:
        entries = [read_authors_results(path) for path in source.files]
        if any(entries):
            if not all(entries):
                raise InputError(f"{source.name} mixes the authors' results with other files.")
            return self._align_authors_results([x for file in entries for x in file or ()], source)
        ids, captions = read_predictions(source, self.items)
        if ids is None:
            ids, captions = self.items.clip_id.tolist(), strip_trailing_blanks(captions, len(self))
            if len(captions) != len(self):
                raise InputError(
                    f"{source.name} has {len(captions):,} captions for {len(self):,} items. A file "
                    "without ids needs one for each item, in order."
                )
        subset, captions = self._align_captions(ids, captions, source)
        if respacing := read_respacing(source.files[0]):
            items = zip(subset.items.clip_id, subset.items.references, strict=True)
            subset = subset.apply_respacing([respacing.get(x, texts[0]) for x, texts in items])
        return subset, captions

    def _read_memory(
        self, predictions: Predictions, source: PredictionSource
    ) -> tuple[Self, Predictions]:
        if labelled := get_labelled_values(predictions):
            return self._align_captions(*labelled, source)
        if len(predictions) == len(self) and any(map(is_null, predictions)):
            return self._align_captions(self.items.clip_id.tolist(), list(predictions), source)
        return self, predictions

    def _align_captions(
        self, ids: Sequence[str], captions: Sequence[object], source: PredictionSource
    ) -> tuple[Self, list[object]]:
        rows = source.index_ids(ids, captions, self.items.clip_id.tolist())
        subset = self.keep(set(rows))
        return subset, [captions[rows[name]] for name in subset.items.clip_id.tolist()]

    def _align_authors_results(
        self, entries: Sequence[tuple[str, str]], source: PredictionSource
    ) -> tuple[Self, list[str]]:
        """Return the benchmark as the authors' script scored it, with one item per entry.

        The script draws items with replacement and writes no ids, so each entry is matched by its
        ground truth. That text has been through a tokenizer, and is scored against as written.
        """
        rows_by_text = defaultdict(list)
        for row, captions in enumerate(self.items.references):
            rows_by_text[_remove_spacing(captions[0])].append(row)
        row_cycles = {key: cycle(rows) for key, rows in rows_by_text.items()}
        rows, is_ambiguous = [], False
        for index, (truth, _) in enumerate(entries):
            if (key := _remove_spacing(truth)) not in row_cycles:
                raise InputError(
                    f"{source.name}: the GT of item {index}, {truth!r}, is not in {self.name}."
                )
            rows.append(next(row_cycles[key]))
            is_ambiguous |= len(rows_by_text[key]) > 1
        if len(rows) < len(self) and not source.partial:
            raise InputError(
                f"{source.name} has {len(rows):,} lines for {len(self):,} items. Add --partial to "
                "score them."
            )
        notes, marks = list(self.notes), dict(self.marks)
        if (distinct_count := len(set(rows))) < len(rows):
            marks["resample"] = f"{distinct_count}/{len(self)}"
            notes.append(
                f"The {len(rows):,} lines are a resample, drawn with replacement: they hold "
                f"{'at most ' * is_ambiguous}{distinct_count:,} distinct items of {len(self):,}."
            )
        truths, predictions = zip(
            *map(entries.__getitem__, np.argsort(rows, kind="stable")), strict=True
        )
        resample = replace(
            self,
            items=self.items.iloc[sorted(rows)].reset_index(drop=True),
            partial_of=len(self) if len(rows) < len(self) else None,
            marks=marks,
            notes=tuple(notes),
        )
        return resample.apply_respacing(truths), list(predictions)

    def save(self, predictions: Predictions, stem: Path) -> Path:
        captions = dict(zip(self.items.clip_id, predictions, strict=True))
        content = {"format_version": FORMAT_VERSION, "captions": captions}
        if self.respacing:
            content["references"] = dict(self.respacing)
        path = stem.with_name(f"{stem.name}.json")
        storage.write_text(path, json.dumps(content, indent=1))
        return path


def _make_versions(items: list[CaptionItem]) -> tuple[dict[str, list[CaptionItem]], list[str]]:
    """Return the corpus for each applicable value of `tags`, and notes."""
    predictions = [prediction for prediction, _ in items]
    texts = {*predictions, *(text for _, ground_truths in items for text in ground_truths)}
    unmarked = {text: strip_markup(text) for text in texts}
    # Without role markers, an echoed prompt is a sentence that starts every prediction.
    answers = [unmarked[text] for text in set(predictions)]
    prefix = os.path.commonprefix(answers)  # noqa: RUF071 (These are not paths.)
    if len(answers) > 2 and (prompt := PROMPT_PREFIX.match(prefix)):
        unmarked |= {text: unmarked[text][prompt.end() :] for text in set(predictions)}
    untagged = {text: strip_tags(answer) for text, answer in unmarked.items()}
    has_tags = any(untagged[x].split() != unmarked[x].split() for x in texts if "#" in x)
    has_markup = any(answer != text for text, answer in unmarked.items())

    def replace_texts(mapping: dict[str, str]) -> list[CaptionItem]:
        return [(mapping[x], tuple(map(mapping.__getitem__, truths))) for x, truths in items]

    versions, notes = {"kept": items}, []
    if has_tags or has_markup:
        versions["removed"] = replace_texts(untagged)
    if has_tags and has_markup:
        versions["narration only"] = replace_texts(unmarked)
    if has_markup:
        notes.append(
            "Some captions hold an echoed prompt or a model's markup, such as <think> or </s>: "
            "the rows with tags `removed` score them without it."
        )
    return versions, notes


def _remove_spacing(text: str) -> str:
    """Return the part of a text that the authors' tokenizer and clean-up leave unchanged."""
    return "".join(unicodedata.normalize("NFC", text).split()).strip('"')
