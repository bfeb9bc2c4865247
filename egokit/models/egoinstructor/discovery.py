"""Locates the released checkpoints, and the base model and tokenizers that they need."""

from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer

from egokit.datasets.manifests import get_download_hint, open_data_root
from egokit.io.data_root import DataRoot, get_unique_file
from egokit.io.text import read_json, read_text
from egokit.models.egoinstructor.checkpoints import SUFFIXES
from egokit.utils.errors import InputError, MissingDataError
from egokit.utils.hub import get_model_file

BASE_MODEL = "OTTER-MPT1B-RPJama-Init"
CAPTIONER_TOKENIZER = "gpt-neox-20b"
CLIP_TOKENIZER = "microsoft/xclip-base-patch32"  # Its tokenizer files are CLIP's.
RETRIEVER = "retrieval_checkpoint_best.pt"
RETRIEVER_SAMPLES = 32  # Feature vectors per clip.
ENCODERS = {"ego": "videomae_L14_checkpoint_best.pth", "exo": "InternVideo-MM-L-14.ckpt"}
# In transformers' order of preference. An index file lists a sharded model's files.
WEIGHT_FILES = """
    model.safetensors model.safetensors.index.json pytorch_model.bin pytorch_model.bin.index.json
""".split()


def is_checkpoint_name(name: str | Path) -> bool:
    return Path(name).suffix.lower() in SUFFIXES and not Path(name).is_dir()


def find_checkpoint(name: str | Path, root: DataRoot, beside: Path | None = None) -> Path:
    """Resolve `name` as a path, else under `root`, else in the directory of the file `beside`."""
    path = Path(name).expanduser()
    if path.is_file():
        return path.absolute()
    if beside and not root.find_all(str(name)) and (beside.parent / name).is_file():
        return beside.parent / name
    return root.find(str(name))


def relocate_checkpoint(path: str, root: DataRoot) -> Path:
    """Return `path` if it still exists, else the file of the same name under `root`."""
    return Path(path) if Path(path).is_file() else root.find(Path(path).name)


def _find_model_file(
    repository: str,
    name: str,
    predicate: Callable[[Path], bool] | None,
    checkpoint: Path,
    root: DataRoot | None,
) -> Path:
    """Return `repository/name`, else a file `name` that satisfies `predicate`."""
    root = root or open_data_root(None)
    for search_root in (root, DataRoot(checkpoint.parent)):
        paths = search_root.find_all(f"{repository}/{name}")
        if predicate and not paths:
            paths = list(filter(predicate, search_root.find_all(name)))
        if paths:
            return get_unique_file(paths, f"the {name} of {repository}")
    hint = get_download_hint(repository, root.path) or get_download_hint(
        f"{repository}/{name}", root.path
    )
    raise MissingDataError(
        f"{checkpoint.name} needs the {name} of {repository}, which is not under {root.path} "
        f"or beside it. {hint}"
    )


def _is_otter_config(config: Path) -> bool:
    return b'"otter"' in config.read_bytes()


def _is_gpt_neox_tokenizer(tokenizer: Path) -> bool:
    return b'"<|padding|>"' in tokenizer.read_bytes()


def find_base_directory(checkpoint: Path, root: DataRoot | None) -> Path:
    return _find_model_file(BASE_MODEL, "config.json", _is_otter_config, checkpoint, root).parent


def find_captioner_tokenizer(checkpoint: Path, root: DataRoot | None) -> Path:
    return _find_model_file(
        CAPTIONER_TOKENIZER, "tokenizer.json", _is_gpt_neox_tokenizer, checkpoint, root
    )


def find_retriever_tokenizer(checkpoint: Path, root: DataRoot | None) -> Path:
    """Prefer a copy on disk, which needs no network, to the hub's."""
    try:
        return _find_model_file(Path(CLIP_TOKENIZER).name, "tokenizer.json", None, checkpoint, root)
    except MissingDataError as missing_error:
        try:
            return get_model_file(CLIP_TOKENIZER, "tokenizer.json")
        except InputError:
            raise missing_error from None


def read_tokenizer(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(
            f"{path} is not a tokenizer: {error}. Delete it and fetch again."
        ) from None


def list_weight_files(base: Path) -> list[Path]:
    """Return the single weight file or the shards, in safetensors or torch format."""
    hint = "Delete the directory, and run `egokit data fetch captioners`."
    path = next((base / name for name in WEIGHT_FILES if (base / name).is_file()), None)
    if path is None:
        raise InputError(f"{base} has no weights, such as {WEIGHT_FILES[-1]}. {hint}")
    if path.suffix != ".json":
        return [path]
    index = read_json(path)
    if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
        raise InputError(f"{path} has no weight_map. {hint}")
    shards = sorted({base / Path(str(name)).name for name in index["weight_map"].values()})
    for shard in shards:
        if not shard.is_file():
            raise InputError(f"{base} lacks {shard.name}. {hint}")
    return shards
