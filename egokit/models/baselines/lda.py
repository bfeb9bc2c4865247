"""The models `lda` and `bayes`. SciPy is slow to import, so it is imported only to fit them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pandas as pd

from egokit.benchmarks.base import Benchmark
from egokit.benchmarks.matching import Matching
from egokit.datasets.clips import ClipSet
from egokit.datasets.features import Features
from egokit.models.baselines.base import FittedModel
from egokit.models.baselines.settings import BayesSettings, ContextSettings
from egokit.models.baselines.tfidf import NgramSimilarity, TfidfVectorizer
from egokit.models.embedding import l2_normalize
from egokit.models.protocols import check_features
from egokit.utils import storage
from egokit.utils.errors import UnsupportedError

if TYPE_CHECKING:
    from egokit.models.baselines.discriminant import CaptionClassifier, Hyperparameters

FIT_SAMPLES = 32
MAX_SINGLETON_FRACTION = 0.1  # With more unique captions, class means are too noisy to use alone.
SHORTLIST_SIZE = 100  # The most probable captions, which are both candidates and pseudo-references.
DURATION_WEIGHT = 0.2  # Of the log-duration, relative to unit-length features.
LENGTH_PENALTY_SIGMA = 6  # CIDEr's, in words.


def _has_times(clips: pd.DataFrame) -> bool:
    return "start" in clips and bool(clips.start.notna().all())


def get_video_scenarios(clip_sets: Mapping[str, ClipSet]) -> dict[str, str]:
    tables = [clips.get_columns("video_id", "scenario") for clips in clip_sets.values()]
    return dict(row for table in tables if "scenario" in table for row in table.to_numpy())


class Lda(FittedModel["CaptionClassifier"]):
    """Classifies a clip's mean features, with a class for each distinct training caption.

    If the benchmark matches one view with texts, a similarity is the text's log-probability.
    Otherwise a clip is embedded as the expected TF-IDF vector of its caption.
    """

    names: ClassVar[tuple[str, ...]] = ("lda",)
    settings_class = ContextSettings
    settings: ContextSettings
    samples = FIT_SAMPLES

    @cached_property
    def benchmark(self) -> Benchmark | None:
        return self.context.benchmark if self.context.benchmark_name else None

    @cached_property
    def text_view(self) -> str | None:
        """The benchmark's only view, if it matches clips with texts."""
        if not isinstance(self.benchmark, Matching) or not len(self.benchmark.texts):
            return None
        views = self.benchmark.clips["view"].unique()
        return str(views[0]) if len(views) == 1 else None

    @property
    def similarity(self) -> str:
        return "dot" if self.text_view else "cosine"

    @property
    def has_video_context(self) -> bool:
        return self.settings.context == "video"

    @property
    def reads_clip_table(self) -> bool:
        return self.has_video_context

    @property
    def labels(self) -> dict[str, object]:
        return {"context": self.settings.context}

    @property
    def notes(self) -> list[str]:
        note = "A model with video context also saw the other clips of each video."
        return super().notes + [note] * self.has_video_context

    def validate(self) -> None:
        super().validate()
        benchmark = self.benchmark
        if self.has_video_context and benchmark is not None and benchmark.clips.video_id.is_unique:
            raise UnsupportedError(
                f"No two clips of {benchmark.name} share a `video_id`, so none has a context."
            )

    def get_cache_inputs(self) -> object:
        return [super().get_cache_inputs(), self.text_view]

    def _prepare_inputs(
        self, means: np.ndarray, clips: pd.DataFrame | None
    ) -> tuple[np.ndarray, pd.DataFrame | None]:
        """Return the classifier's input vectors, and the clips with the times that order them."""
        if clips is None or not self.has_video_context:
            return means, clips
        video_means = pd.DataFrame(means).groupby(clips.video_id.to_numpy()).transform("mean")
        return np.hstack([means, video_means.to_numpy(np.float32)]), clips

    def _select_hyperparameters(self, vectors: np.ndarray, clips: pd.DataFrame) -> Hyperparameters:
        from egokit.models.baselines.discriminant import Hyperparameters

        singleton_fraction = (clips.text.value_counts() == 1).sum() / len(clips)
        is_sparse = singleton_fraction > MAX_SINGLETON_FRACTION
        return Hyperparameters("smoothed" if is_sparse else "means")

    def fit_view(self, clip_set: ClipSet) -> CaptionClassifier:
        from egokit.models.baselines import discriminant

        means = clip_set.features.compute_means(clip_set.clips, FIT_SAMPLES)
        vectors, clips = self._prepare_inputs(means, clip_set.clips)
        parameters = self._select_hyperparameters(vectors, clips)
        classes = discriminant.ClassStatistics(vectors, clips)
        model = discriminant.Discriminant(classes, parameters.centroids, parameters.shrinkage)
        return discriminant.CaptionClassifier(model, parameters)

    @cached_property
    def vectorizer(self) -> TfidfVectorizer:
        """Defines the space that both views share."""
        return TfidfVectorizer(list(dict.fromkeys(self.corpus)))

    def compute_means(self, clips: pd.DataFrame, features: Features) -> np.ndarray:
        check_features(self, clips["view"].iloc[0], features)
        return features.compute_means(clips, self.samples)

    def embed_means(self, means: np.ndarray, view: str, clips: pd.DataFrame | None) -> np.ndarray:
        """Return the embeddings of the view's classifier. This never reads the clips' texts."""
        if clips is not None:
            clips = clips.filter(["clip_id", "video_id", "view", "start", "end"])
        elif self.reads_clip_table:
            raise UnsupportedError(
                f"{self.name} also reads the clips' times. Call `embed_together(clips, features)`."
            )
        return self.get_fit(view).embed_clips(*self._prepare_inputs(means, clips))

    def compute_expected_terms(
        self, clip_embeddings: np.ndarray, caption_embeddings: np.ndarray, view: str
    ) -> np.ndarray:
        """Average the TF-IDF vectors of the view's training captions by their probabilities."""
        from egokit.models.baselines.discriminant import iter_probabilities

        terms = self.vectorizer.transform(self.get_fit(view).captions)
        blocks = iter_probabilities(clip_embeddings, caption_embeddings)
        return np.vstack([probabilities @ terms for probabilities in blocks])

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        if self.text_view:
            return self.get_fit(self.text_view).embed_texts(texts)
        return np.asarray(self.vectorizer.transform(texts).toarray())

    def embed_clips(
        self, frames: np.ndarray, view: str, clips: pd.DataFrame | None = None
    ) -> np.ndarray:
        embeddings = self.embed_means(frames.mean(1), view, clips)
        if self.text_view:
            return embeddings
        return self.compute_expected_terms(embeddings, self.get_fit(view).caption_embeddings, view)

    def embed_together(self, clips: pd.DataFrame, features: Features) -> np.ndarray:
        frames = self.compute_means(clips, features)[:, None]
        return self.embed_clips(frames, clips["view"].iloc[0], clips)

    def create_decoder(self, captions: list[str]) -> Callable[[np.ndarray], str]:
        """Return a function from one clip's probabilities of `captions` to its prediction."""
        return lambda probabilities: captions[probabilities.argmax()]

    def caption(self, frames: np.ndarray, clips: pd.DataFrame) -> list[str]:
        from egokit.models.baselines.discriminant import iter_probabilities

        classifier = self.get_fit(view := clips["view"].iloc[0])
        embeddings = self.embed_means(frames.mean(1), view, clips)
        decode = self.create_decoder(classifier.captions)
        blocks = iter_probabilities(embeddings, classifier.caption_embeddings)
        return [decode(probabilities) for block in blocks for probabilities in block]

    def caption_together(self, clips: pd.DataFrame, features: Features) -> list[str]:
        return self.caption(self.compute_means(clips, features)[:, None], clips)


class Bayes(Lda):
    """`Lda` with cross-validated, calibrated probabilities and minimum-Bayes-risk captions."""

    names = ("bayes",)
    settings_class = BayesSettings
    settings: BayesSettings
    similarity = "dot"  # Across views, this is the expected overlap of two captions.

    @cached_property
    def timed_views(self) -> set[str]:
        """The views whose training clips and benchmark clips all have times."""
        tables = [(view, clips.get_columns("start")) for view, clips in self.training_clips.items()]
        if self.benchmark is not None:
            tables += list(self.benchmark.clips.groupby("view"))
        return set(self.training_clips) - {view for view, t in tables if not _has_times(t)}

    @property
    def duration_views(self) -> set[str]:
        # The release trains and tests on different datasets, whose durations are not comparable.
        is_comparable = self.benchmark is None or not self.context.is_release_benchmark
        return self.timed_views if self.settings.length and is_comparable else set()

    @property
    def reads_clip_table(self) -> bool:
        return self.has_video_context or bool(self.duration_views)

    @property
    def uses_taxonomy(self) -> bool:
        return not self.text_view and getattr(self.benchmark, "graded", False)

    @cached_property
    def scenarios(self) -> dict[str, str]:
        """The scenario of each training video, if the benchmark tests unseen scenarios."""
        context = self.context
        return get_video_scenarios(
            context.get_training_clips() if context.held_out_scenarios else {}
        )

    @property
    def notes(self) -> list[str]:
        notes = super().notes
        if self.duration_views:
            notes.append("The model also reads each clip's duration, unless `length` is false.")
        if self.uses_taxonomy:
            notes.append("The model ranks by the verbs and nouns that define relevance.")
        return notes

    def validate(self) -> None:
        super().validate()
        views = set() if self.benchmark is None else set(self.benchmark.clips["view"])
        if self.has_video_context and self.settings.order and views - self.timed_views:
            raise UnsupportedError(
                "The clips have no `start` and `end`, so their order is unknown. Add those "
                "columns, or set `order: false`."
            )

    def get_cache_inputs(self) -> object:
        taxonomy = self.uses_taxonomy and storage.hash_contents(self.context.taxonomy_files)
        views = [sorted(self.timed_views), sorted(self.duration_views)]
        return [super().get_cache_inputs(), taxonomy, views, self.scenarios]

    def _prepare_inputs(
        self, means: np.ndarray, clips: pd.DataFrame | None
    ) -> tuple[np.ndarray, pd.DataFrame | None]:
        vectors = l2_normalize(means)
        if clips is None:
            return vectors, clips
        if (view := clips["view"].iloc[0]) in self.duration_views:
            log_durations = np.log1p((clips.end - clips.start).to_numpy(np.float32))
            vectors = np.column_stack([vectors, DURATION_WEIGHT * log_durations])
        if self.has_video_context and not (self.settings.order and view in self.timed_views):
            # A pseudo-random order keeps co-occurrence and removes the sequence.
            clips = clips.assign(start=clips.clip_id.map(storage.hash_values), end=0)
        return super()._prepare_inputs(vectors, clips)

    def _select_hyperparameters(self, vectors: np.ndarray, clips: pd.DataFrame) -> Hyperparameters:
        from egokit.models.baselines.tuning import tune_hyperparameters

        groups = clips.video_id.map(lambda video_id: self.scenarios.get(video_id) or video_id)
        # In an unseen scenario every caption is unseen, so only its words generalise.
        return tune_hyperparameters(
            vectors,
            clips,
            groups,
            "words" if self.scenarios else "smoothed",
            self.has_video_context,
        )

    @cached_property
    def vectorizer(self) -> TfidfVectorizer:
        if not self.uses_taxonomy:
            return super().vectorizer
        classify = cache(self.context.taxonomy.classify_text)
        analyzers = [lambda text: classify(text)[0], lambda text: classify(text)[1]]
        return TfidfVectorizer(list(dict.fromkeys(self.corpus)), analyzers, use_idf=False)

    def create_decoder(self, captions: list[str]) -> Callable[[np.ndarray], str]:
        """Select the caption with the highest expected CIDEr, as `NgramSimilarity` estimates it."""
        ngram_vectors = NgramSimilarity(captions).transform(captions).astype(np.float64)
        lengths = np.array([len(caption.split()) for caption in captions])

        def decode(probabilities: np.ndarray) -> str:
            shortlist = np.argsort(-probabilities, kind="stable")[:SHORTLIST_SIZE]
            vectors = ngram_vectors[shortlist]
            gaps = np.subtract.outer(lengths[shortlist], lengths[shortlist]) / LENGTH_PENALTY_SIGMA
            similarities = (vectors @ vectors.T).toarray() * np.exp(-0.5 * gaps**2)
            return captions[shortlist[np.argmax(similarities @ probabilities[shortlist])]]

        return decode
