"""The result columns that tell one evaluation from another."""

import os
from collections.abc import Mapping
from pathlib import Path

from egokit.benchmarks.scores import Scores
from egokit.models.base import Model
from egokit.models.torch_modules import unwrap_model
from egokit.utils.plugins import to_json_value

CONTEXT_SUFFIX = " (video context)"


def get_model_name(model: object) -> str:
    """Return the default name in tables of a model name, path or object."""
    return str(model) if isinstance(model, str | Path) else type(unwrap_model(model)).__name__


def get_display_name(name: str, scores: Scores) -> str:
    """Add to `name` what makes a model's task easier than the paper's, or its method different."""
    results = scores.results.reindex(columns=["context", "classifier"])
    if results.classifier.dropna().astype(bool).any() and "hybrid" not in name.casefold():
        name = name.removesuffix(CONTEXT_SUFFIX) + " (hybrid)"
    if results.context.eq("video").any():
        name = name.removesuffix(CONTEXT_SUFFIX) + CONTEXT_SUFFIX
    return name


def format_label(value: object) -> object:
    """Return a setting's value as a scalar."""
    value = to_json_value(value)
    return str(value) if isinstance(value, list | dict) else value


def describe_settings(model: Model) -> dict[str, object]:
    """Return the resolved settings of a model and its retriever, named as in a study's `--set`."""
    section, retrievers = "model", model.get_dependencies()
    if model.output_types == ("captions",) and "references" in dict(model.settings):
        section = "captioner"
        if model.is_trainable and not retrievers:  # Its training still used the study's retriever.
            retrievers = [model.context.create_model("retriever")]
    elif model.is_trainable:
        section = "retriever"
    settings = flatten_settings({section: model.settings})
    for retriever in retrievers:
        settings |= flatten_settings({"retriever": retriever.settings})
    return settings


def flatten_settings(settings: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Return JSON values under dotted keys, with absolute paths made relative."""
    flat_settings: dict[str, object] = {}
    for key, setting in settings.items():
        value = to_json_value(setting)
        if isinstance(value, dict):
            flat_settings |= flatten_settings(value, f"{prefix}{key}.")
        else:
            flat_settings[prefix + key] = make_relative(value) if isinstance(value, str) else value
    return flat_settings


def make_relative(text: str) -> str:
    """Keep absolute paths out of results, which are shared with other machines."""
    return os.path.relpath(text) if os.path.isabs(text) else text
