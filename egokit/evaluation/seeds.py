"""Evaluates a model for each seed of a study, and labels the outcomes."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace

from egokit.benchmarks.captioning import Captioning
from egokit.benchmarks.scores import ONE_SEED_NOTE, Scores
from egokit.evaluation.context import StudyContext
from egokit.evaluation.evaluate import Outcome, evaluate
from egokit.evaluation.labels import describe_settings, flatten_settings
from egokit.models.base import Model
from egokit.models.custom import CustomModel
from egokit.models.torch_modules import sum_weights
from egokit.utils import distributed, storage
from egokit.utils.plugins import to_json_value


def evaluate_seeds(
    context: StudyContext,
    name: object,
    settings: Mapping[str, object],
    samples: int | None,
    by: str | None,
    study_overrides: Mapping[str, object],
) -> Iterator[Outcome]:
    """Yield one outcome per seed, or a single one if the model's training is not random."""
    model, benchmark = context.create_model(name, settings), context.benchmark
    seeds = context.setup.seeds[: model.seed_count if model.is_seeded else 1]
    if isinstance(benchmark, Captioning) and dict(model.settings).get("references") == "oracle":
        benchmark = replace(benchmark, for_oracle=True)

    def describe_call() -> object:
        weight_sums = sum_weights(model.load()) if isinstance(model, CustomModel) else []
        return to_json_value(
            [model.name, settings, benchmark.data_hash, samples, seeds, by, weight_sums]
        )

    is_collective = distributed.is_collective_call(describe_call)
    for seed in seeds:
        if seed != model.context.seed:
            model = replace(context, seed=seed).create_model(name, settings)
        with distributed.use_single_process(not is_collective):
            outcome = evaluate(model, benchmark, samples, by)
        scores = _label_scores(outcome, model, context, study_overrides)
        if model.is_seeded and len(seeds) == 1:
            scores = scores.add_notes([ONE_SEED_NOTE])
        plugins = [] if isinstance(model, CustomModel) else context.plugins.values()
        paths = context.resolved_paths.union(*(plugin.files for plugin in plugins))
        yield replace(outcome, scores=scores, dependencies=frozenset(paths))


def _label_scores(
    outcome: Outcome, model: Model, context: StudyContext, study_overrides: Mapping[str, object]
) -> Scores:
    """Add `seed`, `settings`, and a `fingerprint` of whatever else may tell two results apart."""
    settings = describe_settings(model) | flatten_settings(study_overrides)
    inputs: object
    if isinstance(model, CustomModel):  # Only its results show that its weights have changed.
        inputs = outcome.scores.results.result_id.iloc[0]
    else:
        plugin_identities = sorted({plugin.identity for plugin in context.plugins.values()})
        inputs = [outcome.hashes, to_json_value(context.setup.clips), plugin_identities]
    scores = outcome.scores.labelled(
        seed=model.context.seed if model.is_seeded else None,
        fingerprint=storage.hash_values(settings, inputs)[:8],
    )
    # Too long to repeat in every row of `items`.
    results = scores.results.assign(settings=json.dumps(settings, sort_keys=True))
    return replace(scores, results=results)
