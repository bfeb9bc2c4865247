"""Finding and loading Hugging Face models, from a directory or by `name` or `name@revision`."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from egokit.utils import storage
from egokit.utils.errors import InputError, format_items

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The configuration files of transformers, open_clip and sentence-transformers.
CONFIG_FILES = ("config.json", "open_clip_config.json", "modules.json")
TRANSFORMERS_CONFIG, OPEN_CLIP_CONFIG, SENTENCE_MODULES = CONFIG_FILES

# On a GPU, transformers downloads and runs compiled kernels by default. A model's configuration
# can also name such a kernel for its attention or its experts.
NO_REMOTE_KERNELS = {
    "use_kernels": False,
    "attn_implementation": None,
    "experts_implementation": None,
}
TRAINING_ONLY_WEIGHTS = ("mask_token", "masked_spec_embed", "num_batches_tracked", "logit_scale")
CLASS_TOKEN_MODELS = ("vit", "deit", "vivit")  # Model types that work without a pooler.
MAX_TIMEOUT_SECONDS = 24 * 3600


def limit_hub_timeouts() -> None:
    """Cap huggingface_hub's timeouts, since its HTTP client overflows above about 24 days."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)


@contextmanager
def wrap_load_errors(name: str) -> Iterator[None]:
    """Convert a library's failure to load the model `name` to a one-line `InputError`."""
    limit_hub_timeouts()
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        cause = " ".join(line.strip() for line in str(error).strip().splitlines()[:2])[:400]
        raise InputError(
            f"Cannot load {name!r} as a Hugging Face model or model directory: {cause}"
        ) from error


def get_repository(name: str) -> str:
    """Return `name` without its revision."""
    return name if Path(name).is_dir() else name.partition("@")[0]


def _parse_revision(name: str) -> str | None:
    _, separator, revision = name.partition("@")
    if separator and not revision:
        raise ValueError("a branch, a tag or a commit must follow the @.")
    return revision or None


def _find_cached_file(name: str, filename: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(get_repository(name), filename, revision=_parse_revision(name))
    return Path(path) if isinstance(path, str) else None


@cache
def get_model_file(name: str, filename: str) -> Path:
    """Return a repository's file. A cached copy is used without contacting the hub."""
    from huggingface_hub import hf_hub_download

    with wrap_load_errors(name):
        return _find_cached_file(name, filename) or Path(
            hf_hub_download(get_repository(name), filename, revision=_parse_revision(name))
        )


@cache
def _get_snapshot_directory(name: str) -> Path:
    for filename in CONFIG_FILES:
        with wrap_load_errors(name):
            if path := _find_cached_file(name, filename):
                return path.parent
    errors = []
    for filename in CONFIG_FILES:
        try:
            return get_model_file(name, filename).parent
        except InputError as error:
            errors.append(error)
    raise errors[0]


def get_model_directory(name: str) -> Path:
    """Return the model's directory, or its snapshot in the hub's cache, which may be partial."""
    return Path(name) if Path(name).is_dir() else _get_snapshot_directory(name)


def _has_file(name: str, filename: str) -> bool:
    if not Path(name).is_dir():
        with suppress(InputError):
            get_model_file(f"{get_repository(name)}@{get_revision(name)}", filename)
    return (get_model_directory(name) / filename).is_file()


def read_config(name: str) -> dict[str, Any]:
    """Return the transformers configuration, which is empty for another library's model."""
    directory = get_model_directory(name)
    if (directory / TRANSFORMERS_CONFIG).is_file():
        with wrap_load_errors(name):
            return dict(json.loads((directory / TRANSFORMERS_CONFIG).read_bytes()))
    if not any((directory / filename).is_file() for filename in CONFIG_FILES):
        raise InputError(
            f"{name} is not a Hugging Face model directory: it has no {TRANSFORMERS_CONFIG}."
        )
    return {}


def is_vision_language_model(name: str) -> bool:
    config = read_config(name)
    classes = " ".join(config.get("architectures") or ())
    has_vision = "vision_config" in config
    return "ForConditionalGeneration" in classes or (has_vision and "ForCausalLM" in classes)


def is_dual_encoder(name: str) -> bool:
    """Return whether transformers loads the model as a text tower and a vision tower."""
    return "vision_config" in read_config(name) and not is_vision_language_model(name)


def is_open_clip(name: str) -> bool:
    """Return whether the model is published for open_clip, and not also for transformers."""
    return "model_type" not in read_config(name) and _has_file(name, OPEN_CLIP_CONFIG)


def is_sentence_transformer(name: str) -> bool:
    """Return whether the model is published for sentence-transformers, and may read pixels."""
    config, directory = read_config(name), get_model_directory(name)
    if config and "vision" not in str(config):
        return False
    if is_dual_encoder(name) and any(directory.glob("*.safetensors")):
        return (directory / SENTENCE_MODULES).is_file()  # A downloaded model must work offline.
    return _has_file(name, SENTENCE_MODULES)


def get_revision(name: str) -> str:
    """Return the model's commit on the hub, or a hash of its directory."""
    if not (directory := Path(name)).is_dir():
        return _get_snapshot_directory(name).name
    paths = list(directory.iterdir())
    if (directory / SENTENCE_MODULES).is_file():  # Each module has a numbered subdirectory.
        paths += directory.glob("[0-9]*/**/*")
    return storage.hash_contents(sorted(path for path in paths if path.is_file()))


def get_model_identity(name: str) -> str:
    """Return an identifier that is the same however the revision was named."""
    if Path(name).is_dir():
        return get_revision(name)
    return f"{get_repository(name)}@{get_revision(name)[:12]}"


def get_revision_options(name: str) -> dict[str, Any]:
    """Return the keyword arguments that load `get_repository(name)` at `get_revision(name)`."""
    return {} if Path(name).is_dir() else {"revision": get_revision(name)}


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Hide transformers' load reports and progress bars, and restore its settings afterwards."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(
        lambda factory, arguments, options: factory(*arguments, **options | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def validate_not_quantised(name: str) -> None:
    if read_config(name).get("quantization_config"):
        raise InputError(
            f"{name} is quantised, and transformers may download and run code for such weights. "
            "Name the unquantised model instead."
        )


def validate_weights_loaded(
    name: str, missing_keys: Iterable[str], unused_prefixes: tuple[str, ...] = ()
) -> None:
    """Raise `InputError` if inference needs a missing weight, which transformers left random."""
    required_keys = sorted(
        key
        for key in missing_keys
        if not key.startswith(unused_prefixes) and not key.endswith(TRAINING_ONLY_WEIGHTS)
    )
    if required_keys:
        raise InputError(
            f"{name} lacks weights that this task needs, so its output would be random: "
            f"{format_items(required_keys, 3)}. Name a complete checkpoint for this task."
        )


def _call_from_pretrained(auto_class: str, name: str, **options: object) -> Any:
    with wrap_load_errors(name), suppress_logging():
        import transformers

        loader = getattr(transformers, auto_class)
        options |= get_revision_options(name)
        return loader.from_pretrained(get_repository(name), trust_remote_code=False, **options)


def load_with_missing_keys(auto_class: str, name: str, **options: object) -> tuple[Any, set[str]]:
    """Return a model and its missing weights. The caller must call `validate_weights_loaded`."""
    validate_not_quantised(name)
    model, loading_info = _call_from_pretrained(
        auto_class, name, output_loading_info=True, **NO_REMOTE_KERNELS, **options
    )
    return model, set(loading_info["missing_keys"])


def load_pretrained(auto_class: str, name: str, **options: object) -> Any:
    """Load `transformers.<auto_class>` at `get_revision(name)`, without running remote code."""
    if not auto_class.startswith("AutoModel"):
        return _call_from_pretrained(auto_class, name, **options)
    model, missing_keys = load_with_missing_keys(auto_class, name, **options)
    validate_weights_loaded(name, missing_keys)
    return model


def escape_special_tokens(text: str, tokenizer: PreTrainedTokenizerBase) -> str:
    """Insert spaces into any special token that `text` spells, so that it is tokenized as text."""
    for token in tokenizer.added_tokens_decoder.values():
        if token.special:
            text = text.replace(token.content, " ".join(token.content))
    return text
