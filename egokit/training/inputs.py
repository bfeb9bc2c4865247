"""The data that a study's trained models depend on."""

from collections.abc import Mapping

import numpy as np

from egokit.datasets.clips import ClipSet
from egokit.models.base import ModelContext
from egokit.models.config import OptimizerConfig
from egokit.utils import cache_keys, hub, storage
from egokit.utils.precision import resolve_precision


def hash_training_inputs(
    config: OptimizerConfig, clip_sets: Mapping[str, ClipSet], context: ModelContext
) -> str:
    """Hash what the weights of any trained model depend on, besides its code and settings."""
    clip_hashes = [clip_set.content_hash for clip_set in clip_sets.values()]
    taxonomy_hash = storage.hash_contents(context.taxonomy_files)
    precision = resolve_precision(config.precision)
    return storage.hash_values(clip_hashes, taxonomy_hash, context.seed, precision)


def get_refiner_identity(context: ModelContext, clip_sets: Mapping[str, ClipSet]) -> str | None:
    """Identify the model that will write the exo clips' `refined` column, if one has to."""
    if "exo" not in clip_sets or not context.refiner:
        return None
    columns = clip_sets["exo"].take(np.arange(1)).get_columns("refined", "transcript")
    if "refined" in columns or "transcript" not in columns:
        return None
    identity = hub.get_model_identity(context.resolve_model_source(context.refiner))
    precision = resolve_precision()
    return cache_keys.make_key("egokit.retrieval.refine.refine", identity, precision)


def add_refined_text(context: ModelContext, clip_sets: Mapping[str, ClipSet]) -> dict[str, ClipSet]:
    """Return the clips with the exo column `refined`, if the study's refiner can write it."""
    if get_refiner_identity(context, clip_sets) is None:
        return dict(clip_sets)
    from egokit.retrieval.refine import refine  # It imports torch, which is slow to import.

    exo = clip_sets["exo"]
    refined = refine(exo.clips, context.resolve_model_source(str(context.refiner))).refined
    clips = exo.clips.assign(refined=refined.reindex(exo.clips.index, fill_value=""))
    return {**clip_sets, "exo": ClipSet(clips, exo.features, exo.notes)}
