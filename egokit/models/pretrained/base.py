"""The base class of models that are named by a Hugging Face repository or directory."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from egokit.models.base import Model, ModelContext
from egokit.models.embedding import l2_normalize
from egokit.utils import cache, cache_keys, hub
from egokit.utils.precision import ResolvedPrecision, get_requested_precision, resolve_precision

HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+(@[\w./-]*)?")
MIN_COSINE = 0.999  # Between mixed-precision and float32 features, for the "auto" precision.


class HubModel(Model):
    @classmethod
    def matches_name(cls, name: str, context: ModelContext) -> bool:
        path = context.find_nearby(name)
        is_model = path.is_dir() if path else bool(HUB_NAME.fullmatch(name))
        return is_model and cls.is_in_family(context.resolve_model_source(name))

    @staticmethod
    def is_in_family(source: str, /) -> bool:
        return True

    @cached_property
    def source(self) -> str:
        """The repository name with any revision, or an absolute directory."""
        return self.context.resolve_model_source(self.name)

    @cached_property
    def revision(self) -> str:
        return hub.get_revision(self.source)

    @property
    def labels(self) -> dict[str, object]:
        return {"revision": self.revision}

    def get_cache_inputs(self) -> object:
        return [self.source, self.input_type, self.labels]

    def select_precision(
        self, setting: str | None, embed_probe: Callable[[ResolvedPrecision], np.ndarray]
    ) -> ResolvedPrecision:
        """Resolve `setting`. "auto" gives bfloat16 only if `embed_probe` agrees with float32.

        The comparison is cached for each model.
        """
        precision = resolve_precision(setting, default="auto")
        if precision == "float32" or get_requested_precision(setting) != "auto":
            return precision

        def compare_precisions(names: list[str]) -> Iterator[dict[str, str]]:
            products = l2_normalize(embed_probe("float32")) * l2_normalize(embed_probe("bfloat16"))
            yield {names[0]: str(products.sum(1).min())}

        key = cache_keys.make_key(type(self), self.revision)
        (cosine,) = cache.get_or_compute_many("answers", key, ["cosine"], compare_precisions)
        return "bfloat16" if float(cosine) >= MIN_COSINE else "float32"


def make_probe_videos(frame_count: int) -> np.ndarray:
    """Return four (frames, 224, 224, 3) videos of random color blocks at several scales."""
    rng = np.random.default_rng(0)
    layers = [
        rng.integers(64, size=(4, frame_count, size, size, 3), dtype=np.uint8)
        .repeat(224 // size, axis=2)
        .repeat(224 // size, axis=3)
        for size in (2, 7, 28, 112)
    ]
    return np.sum(layers, axis=0, dtype=np.uint8)
